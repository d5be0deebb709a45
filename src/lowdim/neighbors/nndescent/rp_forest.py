"""Random projection trees (Dasgupta and Freund 2008) for any metric, split by two pivots.

A node draws two of its rows, and splits on the difference of the distances to them. Under the
Euclidean metric, that approximates a projection on the line through both. The line follows the
data, so a leaf contains more neighbors than with a random direction.
"""

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints, Longs, invert_permutation
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.topk import INVALID_INDEX
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.trees.builder import build_tree

# A split is at the median of this many rows. More balance a tree, but make the trees more alike.
_THRESHOLD_SAMPLE_SIZE = 5


class PivotTree:
    """A random projection tree over the positions of `dataset`."""

    def __init__(self, dataset: IndexedDataset, leaf_size: int, rng: np.random.Generator) -> None:
        self._dataset, self._leaf_size = dataset, leaf_size
        splits, queries = [], dataset.make_self_queries()

        def split_nodes(rows: Ints, offsets: Longs, nodes: Array) -> Array:
            starts, sizes = offsets[:-1, None], np.diff(offsets)[:, None]
            labels = np.repeat(np.arange(len(sizes)), sizes[:, 0])
            pivot_ranks = rng.integers(sizes - np.array([0, 1]))
            pivot_ranks[:, 1] += pivot_ranks[:, 1] >= pivot_ranks[:, 0]
            pivots = rows[starts + pivot_ranks]
            values = self._compute_split_values(queries[rows], pivots[labels])
            sample = starts + rng.integers(sizes, size=(len(sizes), _THRESHOLD_SAMPLE_SIZE))
            thresholds = np.sort(values[sample])[:, _THRESHOLD_SAMPLE_SIZE // 2]
            splits.append((nodes, pivots, thresholds))
            is_right = values > thresholds[labels]
            ties = np.flatnonzero(values == thresholds[labels])
            is_right[ties] = rng.integers(2, size=len(ties))
            is_right[starts + pivot_ranks] = False, True  # Neither child is empty.
            return is_right

        self.tree = build_tree(len(dataset), leaf_size, split_nodes)
        self._pivots = np.zeros((len(self.tree.left), 2), np.int32)
        self._thresholds = np.zeros(len(self.tree.left))
        for nodes, pivots, thresholds in splits:
            self._pivots[nodes], self._thresholds[nodes] = pivots, thresholds

    def _compute_split_values(self, queries: Queries, pivots: Ints) -> Doubles:
        values, dataset = np.empty(len(queries)), self._dataset

        def fill_block(start: int, stop: int) -> None:
            distances = dataset.compute_candidate_distances(queries[start:stop], pivots[start:stop])
            distances = np.minimum(distances, 1e300)  # The difference of infinities would be NaN.
            values[start:stop] = distances[:, 0] - distances[:, 1]

        block_size = compute_block_size(int(dataset.pair_cost), 1 << 20)
        run_parallel_blocks(len(queries), block_size, fill_block)
        return values

    def sort_dataset_by_leaf(self) -> IndexedDataset:
        """Renumber the positions leaf by leaf, for memory locality, and return that dataset."""
        self._dataset = self._dataset.select_rows(self.tree.order)
        self._pivots = invert_permutation(self.tree.order)[self._pivots]
        self.tree.order[:] = np.arange(len(self._dataset))
        return self._dataset

    def find_leaf_members(self, queries: Queries) -> Ints:
        """Return the positions in each query's leaf, padded with `INVALID_INDEX`."""

        def is_right(query_indices: Ints, nodes: Longs) -> Array:
            values = self._compute_split_values(queries[query_indices], self._pivots[nodes])
            return values > self._thresholds[nodes]

        leaves = self.tree.find_leaves(len(queries), is_right)
        slots = self.tree.starts[leaves, None] + np.arange(self._leaf_size)
        members = self.tree.order.take(slots, mode="clip")
        return np.where(slots < self.tree.stops[leaves, None], members, np.int32(INVALID_INDEX))
