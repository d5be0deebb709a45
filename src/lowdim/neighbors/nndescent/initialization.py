"""Seed candidates for NN-descent, from a random projection forest or from a Euclidean IVF index."""

from dataclasses import replace

import numpy as np

from lowdim._core.arrays import Floats, Ints, is_sparse
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.progress import pause_progress
from lowdim._core.threads import run_parallel_blocks
from lowdim._core.topk import get_indices, get_scores
from lowdim.metrics.metric import Metric
from lowdim.metrics.vectors import euclidean
from lowdim.neighbors.brute import search_brute_force
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.index import RecallTarget
from lowdim.neighbors.ivf.index import build_ivf_index
from lowdim.neighbors.local_join import CandidateSets, add_reverse_neighbors, run_local_join
from lowdim.neighbors.nndescent.rp_forest import PivotTree

# More trees or larger leaves give better seeds, but each row is compared with all its leaves' rows.
_TREE_COUNT, _LEAF_SIZE = 4, 48
_QUERY_TREE_COUNT = 2  # A query needs only entry points into the graph.
# Euclidean seeds are used if this fraction of the neighbors agrees under both metrics, on a sample
# whose cost is that of 32 rows of NN-descent.
_MIN_AGREEMENT, _SAMPLE_ROW_COUNT, _SAMPLE_QUERY_COUNT, _SAMPLE_K = 0.5, 1000, 32, 10
_SEED_TARGET = RecallTarget(0.95)  # The metrics disagree on more neighbors than this misses.
_MAX_OVERESTIMATE = 1.2  # Quantization changes an ordinary distance by a few percent.


class RPForestSeeds:
    """Seeds for any metric. `dataset` is in the order of the first tree's leaves."""

    def __init__(self, dataset: IndexedDataset, k: int, rng: np.random.Generator) -> None:
        leaf_size = max(_LEAF_SIZE, k)
        self._trees = [PivotTree(dataset, leaf_size, rng)]
        self.dataset = self._trees[0].sort_dataset_by_leaf()
        self._trees += [PivotTree(self.dataset, leaf_size, rng) for _ in range(_TREE_COUNT - 1)]

    def initialize_neighbors(self, neighbors: NeighborLists) -> None:
        """Fill the list of each position, by a local join within the leaves."""
        row_count, trees = len(self.dataset), [pivot_tree.tree for pivot_tree in self._trees]
        stops = np.concatenate(
            [tree.get_leaf_offsets()[1:] + row_count * i for i, tree in enumerate(trees)]
        )
        members = np.concatenate([tree.order for tree in trees])
        run_local_join(self.dataset, CandidateSets(members, np.append(0, stops), stops), neighbors)

    def find_entry_points(self, queries: Queries) -> Ints:
        """Return the positions at which each query's beam search starts."""
        trees = self._trees[:_QUERY_TREE_COUNT]
        return np.hstack([tree.find_leaf_members(queries) for tree in trees])


class EuclideanSeeds:
    """Seeds for a metric that ranks roughly like the Euclidean, at a lower cost than a forest."""

    def __init__(self, dataset: IndexedDataset, k: int, rng: np.random.Generator) -> None:
        self._index = index = build_ivf_index(_as_euclidean(dataset), k + 1, _SEED_TARGET, rng)
        rerank_count = max(index.query_params.rerank_count, 3 * k)
        index.query_params = replace(index.query_params, rerank_count=rerank_count)
        self.dataset = replace(index.dataset, metric=dataset.metric)

    def initialize_neighbors(self, neighbors: NeighborLists) -> None:
        """Fill the list of each position, by re-ranking its Euclidean candidates."""
        dataset, vectors, k = self.dataset, self._index.store.vectors, neighbors.indices.shape[1]
        queries = dataset.make_self_queries()

        def fill_block(start: int, stop: int) -> None:
            block = slice(start, stop)
            candidates = self._select_candidates(queries[block], vectors[block], k, True)
            neighbors.put(block, dataset.rerank_candidates(queries[block], candidates, k))

        block_size = int(np.clip(1e8 / (k * dataset.pair_cost), 8, 2048))
        run_parallel_blocks(len(vectors), block_size, fill_block)
        self._index.release_cached_vectors()
        add_reverse_neighbors(neighbors)

    def find_entry_points(self, queries: Queries) -> Ints:
        """Return the positions at which each query's beam search starts."""
        vectors = self._index.store.transform(queries.dense_values, queries.rows)
        return self._select_candidates(queries, vectors, 2, False)

    def _select_candidates(
        self, queries: Queries, vectors: Floats, k: int, is_self_search: bool
    ) -> Ints:
        """Scan without re-ranking, but search in full where a candidate's score is inaccurate."""
        index, params = self._index, self._index.query_params
        entries = index.select_candidates(vectors, k, params, is_self_search)[0]
        candidates = get_indices(entries)
        distances = index.dataset.compute_candidate_distances(queries, candidates[:, k, None])
        exact = index.store.transform.convert_distances(distances[:, 0])
        estimated = np.sqrt(get_scores(entries)[:, k])
        is_inaccurate = estimated < np.sqrt(params.min_score_ratio) * exact
        is_inaccurate |= estimated > _MAX_OVERESTIMATE * exact
        if len(rows := np.flatnonzero(is_inaccurate)):
            count = min(candidates.shape[1], len(index.dataset) - 1)
            with pause_progress():
                candidates[rows, :count] = index.search(queries[rows], count).indices
        return candidates


def _as_euclidean(dataset: IndexedDataset) -> IndexedDataset:
    return replace(dataset, metric=Metric(euclidean))


def select_seed_strategy(
    dataset: IndexedDataset, k: int, rng: np.random.Generator
) -> RPForestSeeds | EuclideanSeeds:
    """Build Euclidean seeds if they suit the first rows of a shuffled `dataset`, else a forest."""
    if dataset.is_finite and not is_sparse(dataset.values):
        sample = dataset.select_rows(np.arange(min(_SAMPLE_ROW_COUNT, len(dataset))))
        queries = sample.make_self_queries()[:_SAMPLE_QUERY_COUNT]
        by_metric = search_brute_force(sample, queries, _SAMPLE_K).indices
        by_euclidean = search_brute_force(_as_euclidean(sample), queries, _SAMPLE_K).indices
        if (by_metric[:, :, None] == by_euclidean[:, None]).any(axis=2).mean() >= _MIN_AGREEMENT:
            return EuclideanSeeds(dataset, k, rng)
    return RPForestSeeds(dataset, k, rng)
