"""Detect the queries for which an IVF scan probably missed neighbors.

The search parameters suit the average row. Re-ranking gives each query both the approximate scores
and the exact distances of its candidates, which shows whether they suit that query too.
"""

import math

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.topk import get_indices, get_scores
from lowdim.neighbors.ivf.params import IVFSearchParams, evaluate_probe_cost
from lowdim.neighbors.vector_transform import VectorTransform, compute_rounding_bounds

RELIABLE = 0
TRUNCATED = 1
"""Neighbors probably lie beyond the last candidate, or beyond the last probed list."""
HIGH_RESIDUAL = 2
"""The projection drops much more of the distance to the neighbors than it does for other rows."""
UNRESOLVED = 3
"""The last candidates are within the float32 rounding error of the query's coordinates."""

_TIE_TOLERANCE = 1e-6  # Relative, on squared distances: a few float32 rounding errors.
# Projection errors are skewed, so the normal model overestimates their lower tail by about this.
# Quantization errors are normal, and a few candidates underestimate their variance.
_PROJECTION_BIAS, _QUANTIZATION_BIAS = 4, 0.7
# A ball of a smaller radius, relative to the last centroid's distance, intersects few lists.
_MIN_RADIUS_FRACTION = 0.5
# In rounding bounds: the distance below which scores cannot rank rows, and one safely above it.
_UNRESOLVED_DISTANCE, _RESOLVED_DISTANCE = 8, 32


@inline_in_kernel
def _compute_normal_loss(z: float) -> float:
    """Return E[max(Z - z, 0)] for a standard normal Z."""
    if z > 6:  # Under 1e-9, and the usual case where the scores are accurate.
        return 0.0
    return math.exp(-z * z / 2) / math.sqrt(2 * math.pi) - z * math.erfc(z / math.sqrt(2)) / 2


@inline_in_kernel
def _estimate_miss_count(
    scores: Floats, distances: Doubles, radius: float, is_squared: bool
) -> float:
    count = tie_count = 0
    sum_x = sum_y = sum_xx = sum_xy = sum_yy = last_score = below_tie = 0.0
    median_score, inverse_radius = np.float64(scores[len(scores) // 2]), 1 / radius
    for j in range(len(scores)):
        if distances[j] < np.inf:
            ratio = min(distances[j] * inverse_radius, 1e50)
            x, y = scores[j] - median_score, ratio if is_squared else ratio * ratio
            tie_count += abs(y - 1) <= _TIE_TOLERANCE
            below_tie = max(below_tie, y if y < 1 - _TIE_TOLERANCE else 0.0)
            count, last_score, y = count + 1, x, y - 1
            sum_x, sum_y = sum_x + x, sum_y + y
            sum_xx, sum_xy, sum_yy = sum_xx + x * x, sum_xy + x * y, sum_yy + y * y
    # Among tied distances, only a row that is nearer than the tie would be a miss.
    threshold = below_tie - 1 if tie_count > 1 else 0.0
    if count < 3 or threshold == -1:
        return 0.0
    covariance = sum_xy - sum_x * sum_y / count
    if covariance <= 0 or last_score <= 0:
        return np.inf
    slope = covariance / (sum_xx - sum_x * sum_x / count)
    variance = (sum_yy - sum_y * sum_y / count - slope * covariance) / (count - 2)
    deviation = math.sqrt(max(variance, 1e-30))
    margin = sum_y / count + slope * (last_score - sum_x / count) - threshold
    density = len(scores) / 2 / last_score
    return density * deviation / slope * _compute_normal_loss(margin / deviation)


@kernel(writes="out", fastmath=True)
def _fill_miss_counts(
    scores: Floats, distances: Doubles, radii: Doubles, is_squared: bool, out: Doubles
) -> None:
    for i in range(len(out)):
        if 0 < radii[i] < np.inf and scores[i, -1] < np.inf:
            out[i] = _estimate_miss_count(scores[i], distances[i], radii[i], is_squared)


def estimate_miss_counts(
    scores: Floats, distances: Doubles, radii: Doubles, transform: VectorTransform
) -> Doubles:
    r"""Estimate for each query how many rows beyond its last candidate are within its radius.

    Regress the squared distances of the candidates on their sorted `scores`, with slope b and
    residual deviation :math:`\sigma`. If rows follow the last score s with density :math:`\rho`,

    .. math:: E[\text{misses}] = \rho \frac{\sigma}{b} L\left(\frac{a + b s - r^2}{\sigma}\right)

    where L is the normal loss function. Cosine `distances` and `radii` are squared already. An
    infinite distance is ignored, and a query whose top-k buffer is not full has no misses.
    """
    miss_counts, radii = np.zeros(len(radii)), np.ascontiguousarray(radii)
    _fill_miss_counts(scores, distances, radii, transform.is_angular, miss_counts)
    return miss_counts / (_QUANTIZATION_BIAS if transform.pca_axes is None else _PROJECTION_BIAS)


def classify_unresolved(
    vectors: Floats, radii: Doubles, last_distances: Doubles, last_scores: Floats, statuses: Array
) -> None:
    """Set the `statuses` of the queries whose `radii` are near the rounding error of `vectors`.

    If the last candidate is far beyond that error, both in exact distance and in score, then all
    the near-duplicates precede it, and re-ranking has ordered them.
    """
    bounds = compute_rounding_bounds(vectors)
    rows = np.flatnonzero(radii < _UNRESOLVED_DISTANCE * bounds)
    is_complete = last_distances[rows] > _RESOLVED_DISTANCE * bounds[rows]
    is_complete &= np.sqrt(last_scores[rows]) >= last_distances[rows] / 2
    statuses[rows] = np.where(is_complete, RELIABLE, UNRESOLVED)


@inline_in_kernel
def _compute_late_fraction(probe_lists: Ints, row_offsets: Longs, neighbors: Ints) -> float:
    """Return the fraction of a query's neighbors among the later half of its scanned rows."""
    total_count = scanned_count = late_count = 0
    for list_index in probe_lists:
        total_count += row_offsets[list_index + 1] - row_offsets[list_index]
    for list_index in probe_lists:
        start, stop = row_offsets[list_index], row_offsets[list_index + 1]
        if 2 * scanned_count + stop - start > total_count:
            for neighbor in neighbors:
                late_count += (start <= neighbor) & (neighbor < stop)
        scanned_count += stop - start
    return late_count / len(neighbors)


@kernel(writes="statuses")
def _mark_probe_limited(
    probe_lists: Ints,
    scores: Floats,
    row_offsets: Longs,
    neighbors: Ints,
    radii: Doubles,
    thresholds: tuple[float, float, float, float],
    statuses: Array,
) -> None:
    max_radius, max_probe_cost, min_last_probe_cost, max_miss_rate = thresholds
    for i in range(len(statuses)):
        if radii[i] > _MIN_RADIUS_FRACTION * np.sqrt(scores[i, -1]):
            last_cost = evaluate_probe_cost(scores[i, -1], scores[i, 0], scores.shape[1] - 1)
            if radii[i] > max_radius:
                statuses[i] = TRUNCATED
            elif last_cost <= max_probe_cost:
                late_fraction = _compute_late_fraction(probe_lists[i], row_offsets, neighbors[i])
                if last_cost < min_last_probe_cost or late_fraction**2 > max_miss_rate:
                    statuses[i] = TRUNCATED


def classify_probe_limited(
    nearest_centroids: Doubles,
    row_offsets: Longs,
    neighbors: Ints,
    radii: Doubles,
    params: IVFSearchParams,
    statuses: Array,
) -> None:
    """Set the `statuses` of queries that need more probes. `radii` are distances between vectors.

    Outliers do, since their neighbors are scattered over distant lists. So do queries that used
    every probe, if the last list is unusually near or many neighbors came from the later half. If
    the yield decays geometrically, the miss rate is about the square of that fraction.
    """
    lists, scores = get_indices(nearest_centroids), get_scores(nearest_centroids)
    thresholds = (
        params.max_radius,
        params.max_probe_cost,
        params.min_last_probe_cost,
        params.max_miss_rate,
    )
    _mark_probe_limited(lists, scores, row_offsets, neighbors, radii, thresholds, statuses)
