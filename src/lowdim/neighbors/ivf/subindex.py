"""Search a large group of indexed rows with unreliable results in a separate index.

The center, scale, projection and parameters of that subindex are fitted to the group, so it
resolves near-duplicates and rare directions that the parent index cannot.
"""

from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Array
from lowdim._core.memory import require_additional_memory
from lowdim._core.neighbor_lists import NeighborLists
from lowdim.neighbors.dataset import IndexedDataset, merge_neighbor_lists
from lowdim.neighbors.index import Index
from lowdim.neighbors.ivf.reliability import HIGH_RESIDUAL, RELIABLE, UNRESOLVED
from lowdim.neighbors.ivf.store import VectorStore
from lowdim.neighbors.memory_estimates import estimate_subindex_memory
from lowdim.neighbors.vector_transform import compute_rounding_bounds

type SubindexBuilder = Callable[[IndexedDataset, int, np.random.Generator], Index]

_MIN_GROUP_SIZE = 256  # Exact search within a smaller group is faster than building a subindex.
_MAX_GROUP_FRACTION = 0.9  # A subindex is smaller than its parent, so the recursion ends.
_GROUP_RADIUS = 200  # In rounding bounds. A subindex of such a ball is 5,000 times as precise.


def _search_group(
    dataset: IndexedDataset,
    members: Array,
    build_subindex: SubindexBuilder,
    neighbors: NeighborLists,
) -> bool:
    """Merge into `neighbors` those of `members` among themselves. Return whether they are exact."""
    if (k := min(neighbors.indices.shape[1], len(members) - 1)) < 1:
        return True
    # Skipping the subindex for lack of memory would make the result depend on `max_memory`.
    if byte_count := estimate_subindex_memory(dataset.values, len(members), k + 1):
        operation = f"A separate index of {len(members):,} near-duplicates or outliers"
        require_additional_memory(byte_count, operation, "Fit a sample of the rows.")
    rng = np.random.default_rng(len(members))  # The order of `members` is seeded already.
    subindex = build_subindex(dataset.select_rows(rng.permutation(members)), k + 1, rng)
    group_neighbors = subindex.search_self(k)
    members = members[np.argsort(dataset.ids[members])]
    positions = members[np.searchsorted(dataset.ids[members], subindex.dataset.ids)]
    positions = positions.astype(np.int32)
    group_neighbors.indices[:] = positions[group_neighbors.indices]  # Padding stays at infinity.
    merged = neighbors.take(positions)
    merge_neighbor_lists(positions, group_neighbors, merged)
    neighbors.put(positions, merged)
    return subindex.is_exact


def refine_groups(
    store: VectorStore, build_subindex: SubindexBuilder, neighbors: NeighborLists, statuses: Array
) -> bool:
    """Improve the `neighbors` of groups of unreliable positions, and update their `statuses`.

    Return whether every subindex was exact.
    """
    dataset, max_size, is_exact = store.dataset, _MAX_GROUP_FRACTION * len(store.dataset), True
    for position in np.flatnonzero(statuses == UNRESOLVED)[:: _MIN_GROUP_SIZE // 2]:
        if statuses[position] == UNRESOLVED:
            center = store.vectors[position : position + 1]
            radius = _GROUP_RADIUS * float(compute_rounding_bounds(center)[0])
            members, distances = store.find_rows_within(center, radius)
            interior = members[distances <= radius / 2]  # All their neighbors are members.
            interior = interior[statuses[interior] == UNRESOLVED]
            if len(interior) >= _MIN_GROUP_SIZE and len(members) <= max_size:
                is_exact &= _search_group(dataset, members, build_subindex, neighbors)
                statuses[interior] = RELIABLE

    # Rows that share columns outside the projection are neighbors, wherever they are projected.
    # Other rows may be nearer still, so the statuses stay.
    if len(members := np.flatnonzero(statuses == HIGH_RESIDUAL)) <= max_size:
        is_exact &= _search_group(dataset, members, build_subindex, neighbors)
    return is_exact
