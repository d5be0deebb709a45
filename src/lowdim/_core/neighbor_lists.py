"""Fixed-length k-nearest-neighbor lists, kept sorted by exact distance with insertion sort.

Ties are broken by the cyclic offset of the neighbor's index from the query's own index. A list is
therefore independent of the insertion order, and ties do not make one row a hub.
"""

from typing import Any, NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.topk import INVALID_INDEX


class NeighborLists(NamedTuple):
    """Each query's neighbors, nearest first, padded with `INVALID_INDEX` at infinite distance."""

    indices: Ints
    distances: Doubles

    def take(self, queries: Array | slice) -> NeighborLists:
        """Return the lists of `queries`, like `numpy.take`. A slice returns views."""
        return NeighborLists(self.indices[queries], self.distances[queries])

    def put(self, queries: Array | slice, lists: NeighborLists) -> None:
        """Replace the lists of `queries`, like `numpy.put`."""
        self.indices[queries], self.distances[queries] = lists

    def copy_resized(self, k: int) -> NeighborLists:
        """Return a copy whose lists are truncated or padded to length `k`."""
        resized = allocate_neighbor_lists(len(self.indices), k)
        copy_count = min(k, self.indices.shape[1])
        resized.indices[:, :copy_count] = self.indices[:, :copy_count]
        resized.distances[:, :copy_count] = self.distances[:, :copy_count]
        return resized


def allocate_neighbor_lists(count: int, k: int) -> NeighborLists:
    """Return `count` empty lists of length `k`."""
    return NeighborLists(np.full((count, k), INVALID_INDEX, np.int32), np.full((count, k), np.inf))


@inline_in_kernel
def _is_closer(distance: float, offset: Any, other_distance: float, other_offset: Any) -> bool:
    return distance < other_distance or (distance == other_distance and offset < other_offset)


@inline_in_kernel
def insert_neighbor(
    indices: Ints, distances: Doubles, self_index: Any, index: Any, distance: float
) -> None:
    """Insert `index` into one list, unless it is `self_index` or farther than the last entry.

    Rounding can give one pair two distances; the list keeps the lower.
    """
    slot = last = len(indices) - 1
    if distance > distances[last] or distance == np.inf or index == self_index:
        return
    for j in range(last):  # Evict the existing entry for `index`, or else the first empty one.
        slot = min(slot, j if (indices[j] == index) | (indices[j] < 0) else last)
    offset = np.uint32(index - self_index)
    if not _is_closer(distance, offset, distances[slot], np.uint32(indices[slot] - self_index)):
        return
    while slot and _is_closer(
        distance, offset, distances[slot - 1], np.uint32(indices[slot - 1] - self_index)
    ):
        indices[slot], distances[slot] = indices[slot - 1], distances[slot - 1]
        slot -= 1
    indices[slot], distances[slot] = index, distance


@kernel(writes="indices distances")
def select_nearest(
    self_indices: Ints,
    candidates: Ints,
    candidate_distances: Doubles,
    indices: Ints,
    distances: Doubles,
) -> None:
    """Fill empty list `i` from `candidates[i]`, in which repeated indices have equal distances."""
    k, one = np.uint64(indices.shape[1]), np.uint64(1)
    for i in range(len(self_indices) if k else 0):
        row_indices, row_distances, size = indices[i], distances[i], np.uint64(0)
        for j in range(candidates.shape[1]):
            index, distance = candidates[i, j], candidate_distances[i, j]
            if distance > row_distances[k - one] or distance == np.inf:
                continue
            slot = size
            while slot and distance < row_distances[slot - one]:
                slot -= one
            is_tied = slot and distance == row_distances[slot - one]
            if is_tied:
                insert_neighbor(row_indices, row_distances, self_indices[i], index, distance)
                size += np.uint64(size < k and row_indices[size] >= 0)
                continue
            size = min(size + one, k)
            for target in range(slot, size):
                row_indices[target], index = index, row_indices[target]
                row_distances[target], distance = distance, row_distances[target]


@kernel(writes="indices distances")
def merge_candidates(
    self_indices: Ints,
    offsets: Longs,
    candidates: Ints,
    candidate_distances: Doubles,
    indices: Ints,
    distances: Doubles,
) -> None:
    """Insert `candidates[offsets[i]:offsets[i + 1]]` into list `i`."""
    for i in range(len(self_indices) if indices.shape[1] else 0):
        for j in range(offsets[i], offsets[i + 1]):
            insert_neighbor(
                indices[i], distances[i], self_indices[i], candidates[j], candidate_distances[j]
            )
