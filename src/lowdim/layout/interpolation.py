"""Shepard interpolation with compact support, which makes `transform` continuous at training rows.

A training row returns its fitted point, but an optimizer that starts next to it ends elsewhere.
"""

from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints

# As a fraction of the distance to the farthest neighbor. Rounding and quantization errors lie well
# inside it, and the neighbors of an unrelated row in four or more dimensions outside.
_SUPPORT_RADIUS = 0.15


def blend_with_close_rows(
    points: Array,
    embedding: Array,
    neighbors: Ints,
    distances: Doubles,
    to_linear: Callable[[Array], Array] = np.asarray,
    from_linear: Callable[[Array], Array] = np.asarray,
) -> Array:
    r"""Move each of `points` toward the `embedding` of the `neighbors` that nearly equal its row.

    .. math:: y' = (y + \sum_j w_j y_j) / (1 + \sum_j w_j), \quad w_j = \max(R / d_j - 1, 0)^2

    The mean is taken in the coordinates that `to_linear` returns. `points` is modified in place.
    Negative distances, such as inner products, have no zero to approach and get no weight.
    """
    radii = _SUPPORT_RADIUS * np.where(np.isfinite(distances), distances, 0).max(axis=1)
    rows = np.flatnonzero((distances[:, 0] >= 0) & (distances[:, 0] < radii))
    clipped = np.clip(distances[rows], 1e-12 * radii[rows, None], radii[rows, None])
    weights = np.square(radii[rows, None] / clipped - 1)
    sums, totals = to_linear(points[rows]).astype(np.float64), np.ones((len(rows), 1))
    for indices, weight in zip(neighbors[rows].T, weights.T[:, :, None], strict=True):
        sums += weight * to_linear(embedding[indices])
        totals += weight
    points[rows] = from_linear(sums / totals)
    return points
