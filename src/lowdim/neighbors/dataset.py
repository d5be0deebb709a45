"""The indexed dataset, the queries, and exact distances between the two (re-ranking).

An index reorders the distinct input rows for memory locality. Throughout this package, a "row"
indexes the input matrix, and a "position" indexes that order. A "radius" is the distance from a
query to its k-th neighbor.
"""

from dataclasses import dataclass, replace

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints, Longs, Matrix, is_sparse
from lowdim._core.neighbor_lists import (
    NeighborLists,
    allocate_neighbor_lists,
    merge_candidates,
    select_nearest,
)
from lowdim._core.topk import INVALID_INDEX
from lowdim.metrics.metric import Metric
from lowdim.metrics.pair_kernels import compute_pair_distances

# The cost model of `pair_cost`, in nanoseconds: for each pair, and for gathering ten sparse values.
# It only sizes blocks and compares algorithms, so the order of magnitude suffices.
_PAIR_OVERHEAD, _SPARSE_GATHER_COST = 10, 20


@dataclass(frozen=True)
class Queries:
    """Query `i` is `values[rows[i]]`. Its result excludes the position `self_indices[i]`."""

    values: Matrix
    rows: Ints
    self_indices: Ints

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, subset: Array | slice) -> Queries:
        return Queries(self.values, self.rows[subset], self.self_indices[subset])

    @property
    def dense_values(self) -> Array:
        """`values`, for an index of dense rows."""
        assert not is_sparse(self.values)
        return self.values


def make_queries(values: Matrix, rows: Array) -> Queries:
    """Return the preprocessed `values[rows]` as queries that exclude no position."""
    return Queries(values, rows.astype(np.int32), np.full(len(rows), INVALID_INDEX, np.int32))


def make_uniform_offsets(list_count: int, list_length: int) -> Longs:
    """Return the CSR offsets of `list_count` lists of equal length."""
    return np.arange(list_count + 1) * list_length


def merge_neighbor_lists(self_indices: Ints, source: NeighborLists, target: NeighborLists) -> None:
    """Keep in each list of `target` the nearest of its entries and those of `source`."""
    offsets = make_uniform_offsets(*source.indices.shape)
    merge_candidates(
        self_indices, offsets, source.indices.ravel(), source.distances.ravel(), *target
    )


@dataclass(frozen=True)
class IndexedDataset:
    """Distinct, preprocessed rows.

    Position `p` is `values[ids[p]]`, and represents `multiplicities[p]` input rows. Distances are
    raw: `Metric.postprocess` is not applied.
    """

    values: Matrix
    metric: Metric
    ids: Ints
    multiplicities: Ints
    is_finite: bool = True

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def dense_values(self) -> Array:
        """`values`, for an index of dense rows."""
        assert not is_sparse(self.values)
        return self.values

    @property
    def values_per_row(self) -> int:
        """The mean number of stored values in a row."""
        row_count, column_count = self.values.shape
        return int(1 + self.values.nnz // row_count if is_sparse(self.values) else column_count)

    @property
    def pair_cost(self) -> float:
        """The estimated time of one distance, in nanoseconds."""
        gather_cost = _SPARSE_GATHER_COST if is_sparse(self.values) else 0
        return _PAIR_OVERHEAD + (self.metric.cost + gather_cost) * self.values_per_row / 10

    def select_rows(self, positions: Array) -> IndexedDataset:
        """Return the dataset whose position `p` is this one's `positions[p]`, without a copy."""
        return replace(self, ids=self.ids[positions], multiplicities=self.multiplicities[positions])

    def make_self_queries(self) -> Queries:
        """Return one query for each position, which excludes that position."""
        return Queries(self.values, self.ids, np.arange(len(self), dtype=np.int32))

    def compute_distances(self, queries: Queries, offsets: Longs, positions: Ints) -> Doubles:
        """Return the distances from query `i` to `positions[offsets[i]:offsets[i + 1]]`."""
        pairs = (queries.rows, offsets, self.ids, positions)
        return compute_pair_distances(self.metric, queries.values, self.values, pairs)

    def compute_candidate_distances(self, queries: Queries, candidates: Ints) -> Doubles:
        """Return the distances from query `i` to the positions `candidates[i]`."""
        offsets = make_uniform_offsets(*candidates.shape)
        distances = self.compute_distances(queries, offsets, candidates.ravel())
        return distances.reshape(candidates.shape)

    def update_neighbors(
        self, queries: Queries, offsets: Longs, candidates: Ints, neighbors: NeighborLists
    ) -> None:
        """Merge `candidates[offsets[i]:offsets[i + 1]]` into list `i` of `neighbors`."""
        distances = self.compute_distances(queries, offsets, candidates)
        merge_candidates(queries.self_indices, offsets, candidates, distances, *neighbors)

    def rerank_candidates(self, queries: Queries, candidates: Ints, k: int) -> NeighborLists:
        """Return the top `k` of each query's row of `candidates`, by exact distance."""
        return self.rerank_with_distances(queries, candidates, k)[0]

    def rerank_with_distances(
        self, queries: Queries, candidates: Ints, k: int
    ) -> tuple[NeighborLists, Doubles]:
        """Re-rank, and also return every candidate's distance: infinity for the query itself."""
        neighbors = allocate_neighbor_lists(len(queries), k)
        is_self = candidates == queries.self_indices[:, None]
        candidates = np.where(is_self, np.int32(INVALID_INDEX), candidates)
        distances = self.compute_candidate_distances(queries, candidates)
        select_nearest(queries.self_indices, candidates, distances, *neighbors)
        return neighbors, distances
