"""Convert neighbors among the distinct rows into neighbors among all the input rows."""

import numpy as np

from lowdim._core.arrays import Doubles, Ints, Longs, compute_prefix_sum
from lowdim._core.counting_sort import group_by_label
from lowdim._core.kernels import kernel
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.simd import prefetch_row
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.topk import INVALID_INDEX

_PREFETCH_DISTANCE = 8  # Output rows are scattered. Filling this many should hide a cache miss.


@kernel(writes="out_indices out_distances")
def _expand_lists(
    output_rows: Ints,
    source_lists: Ints,
    include_self: bool,
    indices: Ints,
    distances: Doubles,
    member_offsets: Longs,
    members: Ints,
    out_indices: Ints,
    out_distances: Doubles,
) -> None:
    k = out_indices.shape[1]
    for i in range(len(output_rows)):
        row, source, size = output_rows[i], source_lists[i], 0
        prefetch_row(out_indices[output_rows[min(i + _PREFETCH_DISTANCE, len(output_rows) - 1)]])
        prefetch_row(out_distances[output_rows[min(i + _PREFETCH_DISTANCE, len(output_rows) - 1)]])
        row_indices, row_distances = out_indices[row], out_distances[row]
        source_indices, source_distances = indices[source], distances[source]
        if include_self:
            row_indices[0], row_distances[0], size = row, 0, 1
        for rank in range(-1 if include_self else 0, len(source_indices)):
            position, distance = (
                (source_indices[rank], source_distances[rank]) if rank >= 0 else (source, 0.0)
            )
            if position == INVALID_INDEX:
                break
            for j in range(member_offsets[position], member_offsets[position + 1]):
                if size == k:
                    break
                row_indices[size], row_distances[size] = members[j], distance
                size += not (include_self and members[j] == row)
        for rank in range(size, k):
            row_indices[rank], row_distances[rank] = INVALID_INDEX, np.inf


class DuplicateExpander:
    """Maps each position to its input rows, given the position of each input row."""

    def __init__(self, row_positions: Ints) -> None:
        self._members, sizes = group_by_label(row_positions, int(row_positions.max()) + 1)
        self._member_offsets = compute_prefix_sum(sizes)

    def expand_self_neighbors(self, neighbors: NeighborLists, k: int) -> NeighborLists:
        """List `k` rows for each input row: itself, its duplicates, and then its `neighbors`."""
        sizes = np.diff(self._member_offsets)
        # Visiting the rows by position reads `neighbors` sequentially.
        source_lists = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
        return self._expand_neighbors(self._members, source_lists, True, neighbors, k)

    def expand_query_neighbors(self, neighbors: NeighborLists, k: int) -> NeighborLists:
        """List `k` input rows for each query."""
        query_indices = np.arange(len(neighbors.indices), dtype=np.int32)
        return self._expand_neighbors(query_indices, query_indices, False, neighbors, k)

    def _expand_neighbors(
        self, rows: Ints, source_lists: Ints, include_self: bool, neighbors: NeighborLists, k: int
    ) -> NeighborLists:
        result = NeighborLists(np.empty((len(rows), k), np.int32), np.empty((len(rows), k)))
        arguments = (include_self, *neighbors, self._member_offsets, self._members, *result)

        def expand_block(start: int, stop: int) -> None:
            _expand_lists(rows[start:stop], source_lists[start:stop], *arguments)

        run_parallel_blocks(len(rows), compute_block_size(k, 1 << 17), expand_block)
        return result
