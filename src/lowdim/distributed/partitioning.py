"""Balanced, overlapping partitions, from a k-means coarse quantizer trained on a sample.

Adjacent centroids are merged into partitions by heavy-edge matching, and small partitions are then
bin-packed. As in the multi-probe search of `neighbors.ivf`, a row is assigned to its nearest
centroid and to those of low probe cost. It is replicated to the partitions of all of them, so that
most pairs of neighbors have a partition in common.
"""

import heapq
import warnings
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from lowdim._core.arrays import Array, Doubles, Floats, Ints, compute_prefix_sum
from lowdim.metrics.vectors import cosine
from lowdim.neighbors.dataset import IndexedDataset
from lowdim.neighbors.ivf.params import compute_probe_cost
from lowdim.neighbors.ivf.training import train_quantizer
from lowdim.neighbors.vector_transform import (
    TransformedVectors,
    VectorTransform,
    fit_pca_transform,
    fit_scaling_transform,
)
from lowdim.search.neighbors import NeighborIndex

# More rows estimate a centroid's load more accurately, but the caller holds the whole sample.
ROWS_PER_CENTROID = 24
# The nearest centroids to which a row can be assigned. More allow higher recall, at more replicas.
_N_PROBE = 16
# The two lower bounds on the overlap. Without them, a boundary that few ground-truth pairs cross
# would disconnect the graph; higher values replicate more rows. The second is the fraction of the
# pairs that cross a boundary, and that the overlap must cover.
_MIN_PROBE_COST = 0.1
_MIN_BOUNDARY_COVERAGE = 0.9
# Above this mean number of partitions per row, recall is traded for less transfer and search.
_MAX_REPLICATION_FACTOR = 3
# A row links its centroid to this many next nearest ones. More would link nonadjacent centroids.
_ADJACENT_CENTROID_COUNT = 3
# Each retry shrinks the partitions by at least this factor. Nearer to 1 takes more retries.
_SHRINK_FACTOR = 0.7
# Warn if more pairs than this cannot share a partition. It is above the default loss targets.
_WARNING_MISS_RATE = 0.02


@dataclass(frozen=True)
class CentroidDistances:
    """Each row's nearest centroids, and their `compute_probe_cost`, which is 0 for the first."""

    indices: Ints
    probe_costs: Floats

    def __getitem__(self, rows: Array) -> CentroidDistances:
        return CentroidDistances(self.indices[rows], self.probe_costs[rows])


@dataclass(frozen=True)
class PartitionPlan:
    """Centroid `c` is in partition `centroid_partitions[c]`, with rows up to `max_probe_cost`."""

    transform: VectorTransform
    centroids: Floats
    centroid_index: NeighborIndex
    centroid_partitions: Array
    max_probe_cost: float = 0.0

    def __len__(self) -> int:
        return int(self.centroid_partitions.max()) + 1

    def search_centroids(self, values: Array, ids: Ints) -> CentroidDistances:
        """Search for prepared rows. A result depends only on its row, so duplicates agree."""
        nearest = self.centroid_index.query(self.transform(values, ids))
        squared_distances = np.clip(np.square(nearest.distances), 1e-30, 1e30).astype(np.float32)
        return CentroidDistances(nearest.indices, compute_probe_cost(squared_distances))

    def assign_partitions(self, nearest: CentroidDistances) -> tuple[Array, Array]:
        """Return the row and the partition of each replica, sorted by row."""
        is_assigned = nearest.probe_costs <= self.max_probe_cost
        partitions = np.where(is_assigned, self.centroid_partitions[nearest.indices], -1)
        partitions.sort(axis=1)
        rows, ranks = np.nonzero(np.diff(partitions, prepend=-1))
        return rows, partitions[rows, ranks]

    def compute_required_costs(self, left: CentroidDistances, right: CentroidDistances) -> Doubles:
        """Return the minimum `max_probe_cost` at which each pair has a partition in common."""
        partitions = self.centroid_partitions
        is_common = partitions[left.indices][:, :, None] == partitions[right.indices][:, None]
        costs = np.maximum(left.probe_costs[:, :, None], right.probe_costs[:, None])
        return np.where(is_common, costs, np.inf).min(axis=(1, 2))


def train_centroids(sample: IndexedDataset, rng: np.random.Generator) -> PartitionPlan:
    """Return a single partition, with centroids that follow the density of a shuffled `sample`."""
    values, ids = sample.dense_values, sample.ids
    transform = fit_scaling_transform(values, ids, sample.metric.distance is cosine)
    transform = fit_pca_transform(transform, values, ids, rng) or transform
    points = transform(values, ids)
    centroids = points[:1]
    if len(points) >= 4 * ROWS_PER_CENTROID:
        lists = train_quantizer(
            TransformedVectors(transform, values, ids), ROWS_PER_CENTROID, False
        )
        list_offsets = compute_prefix_sum(lists.sizes)[:-1]
        sums = np.add.reduceat(points[lists.order], list_offsets, dtype=float)
        centroids = (sums / lists.sizes[:, None]).astype(np.float32)
    index = NeighborIndex(min(_N_PROBE, len(centroids)), random_state=0, n_jobs=1).fit(centroids)
    return PartitionPlan(transform, centroids, index, np.zeros(len(centroids), np.int32))


def plan_partitions(
    plan: PartitionPlan,
    sample: CentroidDistances,
    weights: Doubles,
    neighbor_pairs: tuple[CentroidDistances, CentroidDistances],
    sizes: tuple[float, float],
    miss_rates: tuple[float, float],
) -> tuple[PartitionPlan, float]:
    """Merge the centroids into partitions, and overlap those until few `neighbor_pairs` are split.

    Row `i` of the `sample` represents `weights[i]` rows. `sizes` are the initial size of a
    partition without overlap, and the maximum with it. `miss_rates` are the fractions of the pairs
    that may be split: by default, and above `_MAX_REPLICATION_FACTOR`. Return the plan, and the
    estimated size of its largest partition.
    """
    centroid_count, (base_size, max_size) = len(plan.centroids), sizes
    loads: Array = np.bincount(sample.indices[:, 0], weights, centroid_count)
    adjacent = sample.indices[:, 1 : 1 + _ADJACENT_CENTROID_COUNT]
    edges = np.repeat(sample.indices[:, 0], adjacent.shape[1]), adjacent.ravel()
    adjacency = sparse.coo_array((np.ones(adjacent.size), edges), (centroid_count, centroid_count))
    while True:
        groups = _merge_adjacent_centroids(adjacency, loads, base_size)
        plan = replace(plan, centroid_partitions=_pack_groups(groups, loads, base_size))
        required_costs = plan.compute_required_costs(*neighbor_pairs)
        boundary_costs = required_costs[(required_costs > 0) & (required_costs < np.inf)]
        for miss_rate in miss_rates:
            max_probe_cost = max(
                _MIN_PROBE_COST,
                _compute_quantile(required_costs, 1 - miss_rate),
                _compute_quantile(boundary_costs, _MIN_BOUNDARY_COVERAGE),
            )
            plan = replace(plan, max_probe_cost=max_probe_cost)
            rows, partitions = plan.assign_partitions(sample)
            if len(rows) <= _MAX_REPLICATION_FACTOR * len(weights):
                break
        largest_size = float(np.bincount(partitions, weights[rows]).max())
        if largest_size <= max_size or base_size < 2 * loads.mean():
            break
        base_size *= min(_SHRINK_FACTOR, max_size / largest_size)
    split_fraction = np.isinf(required_costs).sum() / max(len(required_costs), 1)
    if split_fraction > _WARNING_MISS_RATE:
        warnings.warn(
            f"{split_fraction:.0%} of the true neighbor pairs have no partition in common, even at "
            "the maximum overlap. Raise cell_size.",
            stacklevel=2,
        )
    return plan, largest_size


def _compute_quantile(values: Doubles, fraction: float) -> float:
    return float(np.quantile(values, fraction, method="higher")) if len(values) else 0.0


def _merge_adjacent_centroids(
    adjacency: sparse.coo_array, loads: Doubles, max_load: float
) -> Array:
    """Return each centroid's group, from repeated heavy-edge matching up to `max_load`."""
    groups = np.arange(len(loads))
    while True:
        group_loads = np.bincount(groups, loads)
        lower, upper = np.sort([groups[adjacency.row], groups[adjacency.col]], axis=0)
        shape = len(group_loads), len(group_loads)
        edges = sparse.csr_array((adjacency.data, (lower, upper)), shape).tocoo()
        a, b = edges.row, edges.col
        affinities = edges.data / np.maximum(np.minimum(group_loads[a], group_loads[b]), 1)
        allowed = np.flatnonzero((a != b) & (group_loads[a] + group_loads[b] <= max_load))
        if not len(allowed):
            return groups
        # The lighter half of the edges is deferred, since their groups may get heavier edges.
        order = allowed[np.argsort(-affinities[allowed], kind="stable")][: 1 + len(allowed) // 2]
        parents, matched = np.arange(len(group_loads)), set[int]()
        for pair in zip(a[order].tolist(), b[order].tolist(), strict=True):
            if matched.isdisjoint(pair):
                matched.update(pair)
                parents[pair[1]] = pair[0]
        groups = np.unique(parents, return_inverse=True)[1][groups]


def _pack_groups(groups: Array, loads: Doubles, max_load: float) -> Array:
    """Return each centroid's partition. Small groups are combined, to hold k neighbors per row."""
    heap = [(load, [group]) for group, load in enumerate(np.bincount(groups, loads).tolist())]
    heapq.heapify(heap)
    while len(heap) > 1 and (
        heap[0][0] < max_load / 4 or heap[0][0] + min(heap[1:3])[0] <= max_load
    ):
        (load_a, groups_a), (load_b, groups_b) = heapq.heappop(heap), heapq.heappop(heap)
        heapq.heappush(heap, (load_a + load_b, groups_a + groups_b))
    group_partitions = np.empty(groups.max() + 1, np.int32)
    for partition, (_, members) in enumerate(sorted(heap, reverse=True)):
        group_partitions[members] = partition
    return group_partitions[groups]
