"""Select and build the index that suits the dataset, the metric and the recall target."""

import numpy as np

from lowdim._core.arrays import Doubles, is_sparse
from lowdim._core.neighbor_lists import NeighborLists
from lowdim.metrics.vectors import cosine, euclidean
from lowdim.neighbors.brute import BruteForceIndex, PrecomputedIndex
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.index import Index, RecallTarget
from lowdim.neighbors.ivf.index import build_ivf_index
from lowdim.neighbors.kdtree import build_kdtree_index
from lowdim.neighbors.nndescent.index import NNDescentIndex
from lowdim.neighbors.sparse import SparseInvertedIndex, estimate_sparse_query_cost

# Roughly the distances that NN-descent computes for each row at k <= 30, so the row count up to
# which brute force is no slower.
_NNDESCENT_PAIRS_PER_ROW = 1000
# On sparse rows NN-descent needs several times as many, and the inverted index is also exact.
_SPARSE_NNDESCENT_PENALTY = 4
# Exact IVF search prunes by the radii of an approximate one. Nearly correct radii prune as well.
_PRUNING_TARGET = RecallTarget(0.9)


class ExactSearchWrapper(Index):
    """Answers every search with another index's `search_exact`."""

    def __init__(self, index: Index) -> None:
        super().__init__(index.dataset)
        self._index = index

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return self._index.search_exact(queries, k, radii)


def build_index(
    dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator
) -> Index:
    """Build an index that is tuned for `k` neighbors, counting the row itself.

    The dataset is shuffled first, so that ties are broken independently of the input order.
    """
    dataset = dataset.select_rows(rng.permutation(len(dataset)))
    is_exact, is_dense = target.recall == 1, not is_sparse(dataset.values)
    if dataset.metric.distance is None:
        return PrecomputedIndex(dataset)
    if is_dense and dataset.metric.distance in (euclidean, cosine):
        if (tree := build_kdtree_index(dataset, k, target)) is not None:
            return tree
        if is_exact:
            return ExactSearchWrapper(build_ivf_index(dataset, k, _PRUNING_TARGET, rng))
        return build_ivf_index(dataset, k, target, rng)
    brute_force_cost = len(dataset) * dataset.pair_cost
    nndescent_pairs = np.inf if is_exact else _NNDESCENT_PAIRS_PER_ROW * max(1, k / 30)
    nndescent_cost = nndescent_pairs * dataset.pair_cost
    max_sparse_cost = min(brute_force_cost, _SPARSE_NNDESCENT_PENALTY * nndescent_cost)
    if not is_dense and estimate_sparse_query_cost(dataset) < max_sparse_cost:
        return SparseInvertedIndex(dataset)
    if brute_force_cost <= nndescent_cost or len(dataset) <= 4 * max(k, 16):
        return BruteForceIndex(dataset)
    return NNDescentIndex(dataset, max(k - 1, 1), target, rng)
