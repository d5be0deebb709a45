"""Estimate the recall of a search from exact search for a sample of its queries.

Recall is measured as users see the result: each duplicate of a row counts, and a row that ties with
the last true neighbor is a true neighbor.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Doubles, Longs
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.progress import pause_progress
from lowdim.neighbors.dataset import IndexedDataset, Queries

LOW_RECALL = 0.9  # Below this, over one edge in ten is wrong. Default targets are 0.95 or more.
# The sample grows until the estimate has this standard error. The cost is its inverse square.
_STANDARD_ERROR = 0.007
# The initial sample estimates the variance. A recall has a variance of at most 1/4, which needs
# 5,102 queries, so the maximum only bounds the number of random draws.
_INITIAL_SAMPLE_SIZE, _MAX_SAMPLE_SIZE = 128, 8192
_SCREENING_SAMPLE_SIZE = 32  # One panel: fewer queries would not make exact search faster.
# The miss rate that is assumed of a `ReferenceSample`, in addition to its observed misses. Measured
# rates are under 0.005. A higher value only sends more fits to exact search.
_REFERENCE_MISS_RATE = 0.025
_TIE_TOLERANCE = 1e-6  # The relative difference of equal distances: a few float32 rounding errors.


def warn_if_low_recall(recall: float, remedy: str) -> None:
    """Warn if the measured `recall` of a fit's kNN graph is below `LOW_RECALL`."""
    if recall < LOW_RECALL:
        warnings.warn(
            f"The neighbor search has a measured recall of {recall:.1%}, so the graph lacks many "
            f"true neighbors. {remedy}, or reduce the dimension of X with PCA first.",
            stacklevel=3,
        )


def _get_multiplicities(neighbors: NeighborLists, multiplicities: Array) -> Array:
    return np.where(neighbors.indices >= 0, multiplicities[neighbors.indices], 1)


def _mark_within_radii(distances: Doubles, radii: Doubles) -> Array:
    return distances <= (radii + _TIE_TOLERANCE * np.abs(radii))[:, None]


def _compute_lower_confidence_bound(recalls: Doubles) -> float:
    """Return the mean of `recalls`, less two standard errors."""
    return float(recalls.mean() - 2 * recalls.std() / np.sqrt(len(recalls)))


def compute_true_radii(
    ground_truth: NeighborLists, multiplicities: Array, k: int | Array
) -> Doubles:
    """Return the distance at which each list of `ground_truth` reaches `k` rows.

    Index `p` in a list represents `multiplicities[p]` rows. `k` may differ between the lists.
    """
    row_counts = np.cumsum(_get_multiplicities(ground_truth, multiplicities), axis=1)
    ranks = (row_counts < np.reshape(k, (-1, 1))).sum(axis=1)
    return ground_truth.distances[np.arange(len(ranks)), np.minimum(ranks, row_counts.shape[1] - 1)]


def count_true_neighbors(
    neighbors: NeighborLists, multiplicities: Array, radii: Doubles, duplicate_counts: Array, k: int
) -> Longs:
    """Count the rows within each query's true radius, up to `k`.

    `duplicate_counts` are the queries' own duplicates, which `neighbors` do not list.
    """
    is_true = _mark_within_radii(neighbors.distances, radii)
    hit_counts = (is_true * _get_multiplicities(neighbors, multiplicities)).sum(axis=1)
    return np.minimum(duplicate_counts + hit_counts, k)


@dataclass(frozen=True)
class ReferenceSample:
    """Nearly exact neighbor `distances` of random `positions`, from the calibration of an index."""

    positions: Array
    distances: Doubles

    def compute_min_recall(self, neighbors: NeighborLists) -> float:
        """Return a lower confidence bound on the recall of `neighbors`, from `search_self`."""
        k = min(neighbors.indices.shape[1], self.distances.shape[1])
        actual, expected = neighbors.distances[self.positions, :k], self.distances[:, :k]
        recalls = _mark_within_radii(actual, expected[:, -1]).mean(axis=1)
        observed_miss_rate = 1 - float(_mark_within_radii(expected, actual[:, -1]).mean())
        return _compute_lower_confidence_bound(recalls) - observed_miss_rate - _REFERENCE_MISS_RATE


class RecallEstimator:
    """Estimates the recall at `k` of results for `queries`. It caches the sample's ground truth."""

    def __init__(
        self,
        dataset: IndexedDataset,
        queries: Queries,
        search_exact: Callable[[Queries, int, Doubles], NeighborLists],
        k: int,
        rng: np.random.Generator,
    ) -> None:
        self.k, self._queries, self._search_exact = k, queries, search_exact
        self._multiplicities = dataset.multiplicities
        weights = np.where(queries.self_indices >= 0, self._multiplicities[queries.self_indices], 1)
        rows = rng.choice(total := weights.sum(), min(total, _MAX_SAMPLE_SIZE), replace=False)
        self._sampling_order = np.searchsorted(np.cumsum(weights), rows, side="right")
        self._duplicate_counts = weights[self._sampling_order] - 1
        self._true_radii = np.empty(0)

    @property
    def sample(self) -> Array:
        """The indices of the queries whose ground truth is known."""
        return self._sampling_order[: len(self._true_radii)]

    def estimate_recall(self, neighbors: NeighborLists) -> float:
        """Estimate the recall of all queries' `neighbors`, to within `_STANDARD_ERROR`.

        Misses concentrate where the radius is large, and the radius of every result is known. Its
        rank therefore serves as a control variate, which reduces the sampling variance.
        """
        sample_size = max(len(self._true_radii), _INITIAL_SAMPLE_SIZE)
        radii = neighbors.distances[self._sampling_order, -1]
        radius_ranks = np.searchsorted(np.sort(radii), radii)
        while True:
            self.extend_sample(neighbors, sample_size)
            recalls = self.compute_query_recalls(neighbors.take(self.sample))
            ranks = (radius_ranks - radius_ranks.mean())[: len(recalls)]
            slope = np.mean((recalls - recalls.mean()) * ranks) / (ranks.var() or 1)
            corrected = recalls - slope * ranks
            required_size = min(int(corrected.var() / _STANDARD_ERROR**2), len(radii))
            if required_size <= len(recalls):
                return float(np.clip(corrected.mean(), 0, 1))
            sample_size = max(required_size, sample_size + _INITIAL_SAMPLE_SIZE // 2)

    def is_significantly_above(self, neighbors: NeighborLists, threshold: float) -> bool:
        """Test whether the recall of a small sample exceeds `threshold` by two standard errors."""
        self.extend_sample(neighbors, _SCREENING_SAMPLE_SIZE)
        recalls = self.compute_query_recalls(neighbors.take(self.sample))
        return _compute_lower_confidence_bound(recalls) > threshold

    def extend_sample(self, neighbors: NeighborLists, size: int = _INITIAL_SAMPLE_SIZE) -> None:
        """Extend the sample to `size` queries. The radii of `neighbors` prune the exact search."""
        added = slice(len(self._true_radii), size)
        if len(indices := self._sampling_order[added]):
            list_length = min(self.k, neighbors.indices.shape[1])
            upper_bounds = neighbors.distances[indices, list_length - 1]
            with pause_progress():
                ground_truth = self._search_exact(self._queries[indices], list_length, upper_bounds)
            other_counts = self.k - self._duplicate_counts[added]
            radii = compute_true_radii(ground_truth, self._multiplicities, other_counts)
            self._true_radii = np.append(self._true_radii, radii)

    def compute_query_recalls(self, sample_neighbors: NeighborLists) -> Doubles:
        """Return the recall of each query in `sample`, given the results of only those."""
        duplicate_counts = self._duplicate_counts[: len(self._true_radii)]
        hit_counts = count_true_neighbors(
            sample_neighbors, self._multiplicities, self._true_radii, duplicate_counts, self.k
        )
        return hit_counts / self.k
