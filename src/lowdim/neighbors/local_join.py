"""The local join of NN-descent (Dong, Charikar and Li 2011), which the IVF index also uses.

All pairs within each candidate set are compared. Here each row first gathers its partners from all
its sets, so a pair that occurs in several is compared once. The result does not depend on the
order of the updates, and therefore not on the number of threads.
"""

import threading
from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints, Longs, compute_prefix_sum
from lowdim._core.counting_sort import count_group_sizes, run_by_target_range
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.neighbor_lists import NeighborLists, insert_neighbor
from lowdim._core.threads import run_parallel_blocks
from lowdim.neighbors.dataset import IndexedDataset

LOCAL_JOIN_NEIGHBOR_COUNTS = range(10, 33)
"""The k for which one join may follow an IVF search. Shorter lists yield too few candidates, and
the cost grows as k squared."""

# 64 KB for each thread, so it stays in cache. A collision only costs a repeated distance.
_VISITED_TABLE_SIZE = 1 << 13


class CandidateSets(NamedTuple):
    """Set `s` is `members[offsets[s]:offsets[s + 1]]`: first the new members, then the old ones.

    The old members, from `old_offsets[s]` on, were compared with each other in an earlier join.
    """

    members: Ints
    offsets: Longs
    old_offsets: Longs


@inline_in_kernel
def contains_item(items: Ints, item: int) -> bool:
    """Return `item in items`, by a loop without branches, which vectorizes."""
    has_match, key = False, np.int32(item)
    for j in range(len(items)):
        has_match |= items[j] == key
    return has_match


@inline_in_kernel
def _add_member(buffer: Ints, counts: Ints, member: int, is_old: bool) -> None:
    """Store new members from the front of a row's `buffer`, and old ones from the back."""
    buffer[len(buffer) - 1 - counts[1] if is_old else counts[0]] = member
    counts[int(is_old)] += 1


@kernel(writes="buffers counts one_way is_old")
def _add_forward_members(
    start: int,
    stop: int,
    indices: Ints,
    previous_indices: Ints,
    buffers: Ints,
    counts: Ints,
    one_way: Ints,
    is_old: Array,
) -> None:
    """Add each row's neighbors, and record in `one_way`, by rank, those that are not mutual."""
    for i in range(start, stop):
        for rank in range(indices.shape[1]):
            j = indices[i, rank]
            is_old[rank, i] = was_listed = contains_item(previous_indices[i], j)
            one_way[rank, i] = -1 if j < 0 or contains_item(indices[j], i) else j
            if j >= 0:
                _add_member(buffers[i], counts[i], j, was_listed)


@kernel(writes="buffers counts")
def _add_reverse_members(
    start: int, stop: int, one_way: Ints, is_old: Array, buffers: Ints, counts: Ints
) -> None:
    """Add each row's reverse neighbors, by ascending rank, until its buffer is full."""
    for rank in range(len(one_way)):
        for i in range(one_way.shape[1]):
            j = one_way[rank, i]
            if start <= j < stop and counts[j, 0] + counts[j, 1] < buffers.shape[1]:
                _add_member(buffers[j], counts[j], i, is_old[rank, i])


@kernel(writes="members")
def _compact_members(buffers: Ints, counts: Ints, offsets: Longs, members: Ints) -> None:
    for i in range(len(buffers)):
        new_count, size = counts[i, 0], counts[i, 0] + counts[i, 1]
        for j in range(size):
            slot = j if j < new_count else buffers.shape[1] - size + j
            members[offsets[i] + j] = buffers[i, slot]


def build_candidate_sets(indices: Ints, previous_indices: Ints | None = None) -> CandidateSets:
    """Return each row's k neighbors and its reverse neighbors, up to 2 k in total.

    A member is old if its edge is also in `previous_indices`.
    """
    row_count, k = indices.shape
    previous = np.empty((row_count, 0), np.int32) if previous_indices is None else previous_indices
    buffers, counts = np.empty((row_count, 2 * k), np.int32), np.zeros((row_count, 2), np.int32)
    edges = [np.empty((k, row_count), np.int32), np.empty((k, row_count), bool)]

    def add_forward_block(start: int, stop: int) -> None:
        _add_forward_members(start, stop, indices, previous, buffers, counts, *edges)

    def add_reverse_block(start: int, stop: int) -> None:
        _add_reverse_members(start, stop, edges[0], edges[1], buffers, counts)

    def compact_block(start: int, stop: int) -> None:
        _compact_members(buffers[start:stop], counts[start:stop], offsets[start:stop], members)

    run_parallel_blocks(row_count, 2048, add_forward_block)
    run_by_target_range(row_count, row_count * k, add_reverse_block)
    edges.clear()  # Lowers the peak memory.
    offsets = compute_prefix_sum(counts[:, 0] + counts[:, 1])
    members = np.empty(offsets[-1], np.int32)
    run_parallel_blocks(row_count, 8192, compact_block)
    return CandidateSets(members, offsets, offsets[:-1] + counts[:, 0])


@inline_in_kernel
def mark_if_unvisited(visited: Longs, row: int, other: int) -> bool:
    """Store a pair in a direct-mapped table of 2**n entries, and return whether it was absent."""
    slot, key = np.uint32(other) & np.uint32(len(visited) - 1), (np.int64(row + 1) << 32) + other
    previous_key, visited[slot] = visited[slot], key
    return bool(previous_key != key)


@kernel(writes="cursors memberships")
def _list_memberships(
    start: int, stop: int, sets: tuple[Ints, Longs, Longs], cursors: Longs, memberships: Ints
) -> None:
    """List the sets that contain each row, with the bits inverted where it is an old member."""
    members, offsets, old_offsets = sets
    for set_index in range(len(old_offsets)):
        for j in range(offsets[set_index], offsets[set_index + 1]):
            if start <= members[j] < stop:
                is_new = j < old_offsets[set_index]
                memberships[cursors[members[j]]] = set_index if is_new else ~set_index
                cursors[members[j]] += 1


@kernel(writes="visited pair_offsets partners")
def _gather_partners(
    start: int,
    sets: tuple[Ints, Longs, Longs],
    membership_offsets: Longs,
    memberships: Ints,
    current_indices: Ints,
    visited: Longs,
    pair_offsets: Longs,
    partners: Ints,
) -> None:
    """List for each row the higher rows that share a set with it, unless both are old."""
    (members, offsets, old_offsets), count = sets, 0
    for i in range(start, start + len(pair_offsets) - 1):
        for j in current_indices[i]:
            mark_if_unvisited(visited, i, j)
        for entry in memberships[membership_offsets[i] : membership_offsets[i + 1]]:
            set_index = entry if entry >= 0 else ~entry
            stop = offsets[set_index + 1] if entry >= 0 else old_offsets[set_index]
            for member in range(np.uint64(offsets[set_index]), np.uint64(stop)):
                j = members[member]
                partners[np.uint64(count)] = j
                count += mark_if_unvisited(visited, i, j) & (j > i)
        pair_offsets[i - start + 1] = count


@kernel(writes="pair_offsets partners pair_distances")
def _filter_pairs(
    start: int, radii: Doubles, pair_offsets: Longs, partners: Ints, pair_distances: Doubles
) -> None:
    """Keep only the pairs that are within the radius of either row."""
    count = first_pair = np.uint64(0)
    for i in range(len(pair_offsets) - 1):
        radius, stop_pair = radii[start + i], np.uint64(pair_offsets[i + 1])
        for pair in range(first_pair, stop_pair):
            partner, distance = partners[pair], pair_distances[pair]
            is_within = (distance <= radius) | (distance <= radii[np.uint32(partner)])
            partners[count], pair_distances[count] = partner, distance
            count += np.uint64(is_within)
        pair_offsets[i + 1], first_pair = count, stop_pair


@kernel(writes="indices distances radii")
def _insert_pairs(
    start: int,
    pair_offsets: Longs,
    partners: Ints,
    pair_distances: Doubles,
    indices: Ints,
    distances: Doubles,
    radii: Doubles,
) -> None:
    for i in range(start, start + len(pair_offsets) - 1):
        for pair in range(pair_offsets[i - start], pair_offsets[i - start + 1]):
            for row, other in ((np.int32(i), partners[pair]), (partners[pair], np.int32(i))):
                if pair_distances[pair] <= radii[row]:
                    insert_neighbor(indices[row], distances[row], row, other, pair_distances[pair])
                    radii[row] = distances[row, -1]


@kernel(writes="indices distances")
def _insert_reverse_edges(
    start: int,
    stop: int,
    edge_targets: Ints,
    edge_distances: Doubles,
    radii: Doubles,
    indices: Ints,
    distances: Doubles,
) -> None:
    for i in range(len(edge_targets)):
        for rank in range(edge_targets.shape[1]):
            j = edge_targets[i, rank]
            if start <= j < stop and edge_distances[i, rank] <= radii[j]:
                insert_neighbor(indices[j], distances[j], j, np.int32(i), edge_distances[i, rank])


def add_reverse_neighbors(neighbors: NeighborLists) -> None:
    """Merge each row into the lists of its `neighbors`, which needs no new distances."""
    indices, distances = neighbors
    snapshot = (indices.copy(), distances.copy(), distances[:, -1].copy())

    def insert_block(start: int, stop: int) -> None:
        _insert_reverse_edges(start, stop, *snapshot, indices, distances)

    run_by_target_range(len(indices), indices.size, insert_block)


def run_local_join(
    dataset: IndexedDataset, candidate_sets: CandidateSets, neighbors: NeighborLists
) -> int:
    """Update `neighbors` from the pairs within each set. Return the number of distances."""
    members, offsets, old_offsets = candidate_sets
    sets, row_count = (members, offsets, old_offsets), len(dataset)
    membership_offsets = compute_prefix_sum(count_group_sizes(members, row_count))
    memberships, cursors = np.empty_like(members), membership_offsets.copy()

    def list_block(start: int, stop: int) -> None:
        _list_memberships(start, stop, sets, cursors, memberships)

    run_by_target_range(row_count, len(memberships), list_block)
    current_indices, radii = neighbors.indices.copy(), neighbors.distances[:, -1].copy()
    queries, max_set_size = dataset.make_self_queries(), int(np.diff(offsets).max())
    lock, pair_counts = threading.Lock(), []

    def join_block(start: int, stop: int) -> None:
        capacity = int(membership_offsets[stop] - membership_offsets[start]) * max_set_size
        pair_offsets = np.zeros(stop - start + 1, np.int64)
        partners = np.empty(capacity + 1, np.int32)
        buffers = np.zeros(_VISITED_TABLE_SIZE, np.int64), pair_offsets, partners
        _gather_partners(start, sets, membership_offsets, memberships, current_indices, *buffers)
        partners = partners[: pair_offsets[-1]]
        distances = dataset.compute_distances(queries[start:stop], pair_offsets, partners)
        pair_counts.append(len(distances))
        _filter_pairs(start, radii, pair_offsets, partners, distances)
        with lock:
            _insert_pairs(start, pair_offsets, partners, distances, *neighbors, radii)

    block_size = int(np.clip(5e6 / (max_set_size * dataset.pair_cost), 1, 512))
    run_parallel_blocks(row_count, block_size, join_block)
    return sum(pair_counts)
