"""Overflow-safe statistics of the rows in one tree node: mean, split values and median.

A split compares a row's *split value* with a threshold. The split value is a coordinate, a
projection or a distance, so it is 1-Lipschitz: the search uses its differences as lower bounds on
distances.
"""

import math

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Longs
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.quickselect import select_rank
from lowdim._core.simd import SIMD_WIDTH, load, load_difference, reduce_sum, splat
from lowdim.metrics.vectors import euclidean

PLANE, SPHERE = -1, -2
"""Split kinds: by projection, and by distance from the mean. A kind from 0 up is a column index."""
_EMPTY_PARAMS = np.empty(0)
# Up to half a SIMD vector, a scalar loop costs less than a masked load and a horizontal sum.
_MAX_SCALAR_COLUMNS = 8
_MAX_PROJECTION = 8e307  # Under half the float64 maximum, so a difference of two is finite.


@inline_in_kernel
def compute_distance(x: Array, y: Array) -> float:
    """Return |x - y|."""
    squares = 0.0
    if len(x) <= _MAX_SCALAR_COLUMNS:
        for j in range(len(x)):
            squares += (np.float64(x[j]) - y[j]) ** 2
    return math.sqrt(squares) if 1e-280 < squares < 1e280 else euclidean(x, y, _EMPTY_PARAMS)


@inline_in_kernel
def compute_center_distance(x: Array, center: Doubles) -> float:
    """Return |x - center|, with the same rounding as the thresholds in saved models."""
    return euclidean(x, center, _EMPTY_PARAMS)


@inline_in_kernel
def project_row(x: Array, center: Doubles, direction: Floats) -> float:
    """Return `(x - center) @ direction`. `direction` is zero-padded to a multiple of 16."""
    products = splat(0)
    for offset in range(0, len(x), SIMD_WIDTH):
        differences = load_difference(x, center, offset, min(SIMD_WIDTH, len(x) - offset))
        products += differences * load(direction, offset)
    projection = np.float64(reduce_sum(products))
    if 1e-28 < abs(projection) < 1e37:
        return float(projection)
    scaled_sum = 0.0  # The sum is outside float32's range. Scaling prevents a float64 overflow.
    for j in range(len(x)):
        scaled_sum += (x[j] * 2.0**-16 - center[j] * 2.0**-16) * direction[j]
    return max(-_MAX_PROJECTION, min(scaled_sum * 2.0**16, _MAX_PROJECTION))


@inline_in_kernel
def compute_split_value(
    x: Array, node: int, kinds: Longs, centers: Doubles, directions: Floats
) -> float:
    """Return the split value of the row `x` at `node`."""
    if kinds[node] == PLANE:
        return project_row(x, centers[node], directions[node])
    if kinds[node] == SPHERE:
        return compute_center_distance(x, centers[node])
    return np.float64(x[kinds[node]])


@inline_in_kernel
def add_half_offsets(X: Array, rows: Ints, origin: Array, weight: float, sums: Doubles) -> None:
    """Add `weight * (x - origin) / 2` to `sums` for each row. Halving prevents overflow."""
    for row in rows:
        x = X[row]
        for j in range(len(x)):
            sums[j] += (0.5 * x[j] - 0.5 * origin[j]) * weight


@inline_in_kernel
def compute_lower_median(values: Doubles, scratch: Doubles) -> float:
    """Return the median, or the lower of the two middle values. Overwrites `scratch`."""
    for i in range(len(values)):
        scratch[i] = values[i]
    return select_rank(scratch[: len(values)], (len(values) - 1) // 2, 0)[1]
