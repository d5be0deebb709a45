"""Hierarchical k-means: Lloyd's algorithm, applied again within each cluster, level by level.

The caller supplies the assignment step, as faiss's `Clustering` takes an index. The number of
children of a cluster grows with its size, so the final clusters have similar sizes.
"""

import math
from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, compute_prefix_sum
from lowdim._core.counting_sort import group_by_label
from lowdim._core.kernels import kernel

type AssignmentStep = Callable[[Floats, Ints, Floats, Array], tuple[Ints, Floats]]
"""`assign(points, parents, centroids, child_counts)` returns each point's nearest centroid among
the children of its parent, and the squared distance. The children of a parent are consecutive."""

# More children give better clusters, but cost more for each point. This many fill one panel.
_BRANCHING_FACTOR = 32
_ITERATION_COUNT = 3  # For each level. The clusters need only be compact, not converged.
_MAX_IMBALANCE = 4  # A cluster of this many times the requested size causes one extra level.


@kernel(writes="sums")
def _sum_by_label(points: Floats, labels: Ints, sums: Floats) -> None:
    for i in range(len(points)):
        cluster_sum, point = sums[labels[i]], points[i]
        for j in range(len(cluster_sum)):
            cluster_sum[j] += point[j]


def compute_cluster_means(points: Floats, labels: Array, sizes: Array) -> Floats:
    """Return the mean of each cluster of `points`, or zero for an empty one."""
    sums = np.zeros((len(sizes), points.shape[1]), np.float32)
    _sum_by_label(points, np.ascontiguousarray(labels, np.int32), sums)
    sums /= np.maximum(sizes, 1)[:, None].astype(np.float32)
    return sums


def _split_clusters(
    points: Floats, parents: Ints, sizes: Array, child_counts: Array, assign: AssignmentStep
) -> tuple[Floats, Ints, Floats]:
    """Run k-means within each parent cluster, initialized with its first points."""
    order, _ = group_by_label(parents, len(sizes))
    ranks = np.arange(len(order)) - np.repeat(compute_prefix_sum(sizes)[:-1], sizes)
    centroids = points[order[ranks < np.repeat(child_counts, sizes)]]
    for _ in range(_ITERATION_COUNT):
        labels, squared_distances = assign(points, parents, centroids, child_counts)
        counts = np.bincount(labels, minlength=len(centroids))
        means = compute_cluster_means(points, labels, counts)
        centroids = np.where(counts[:, None] > 0, means, centroids)
    return centroids, np.ascontiguousarray(labels), squared_distances


def run_hierarchical_kmeans(
    points: Floats, cluster_size: int, assign: AssignmentStep
) -> tuple[Floats, Floats]:
    """Split shuffled `points` into clusters of about `cluster_size`.

    Return the centroids, and each point's squared distance in the last assignment step.
    """
    labels, sizes = np.zeros(len(points), np.int32), np.array([len(points)])
    level_count = max(1, math.ceil(math.log(len(points) / cluster_size, _BRANCHING_FACTOR)))
    for remaining_levels in range(level_count, -1, -1):
        leaf_counts = np.maximum(sizes / cluster_size, 1)
        if remaining_levels == 0 and leaf_counts.max() < _MAX_IMBALANCE:
            break
        branching = np.rint(leaf_counts ** (1 / max(remaining_levels, 1)))
        child_counts = np.minimum(branching, sizes).astype(np.int64)
        centroids, labels, squared_distances = _split_clusters(
            points, labels, sizes, child_counts, assign
        )
        sizes = np.bincount(labels, minlength=len(centroids))
    return centroids[sizes > 0], squared_distances
