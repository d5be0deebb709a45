"""Distances based on norms and angles.

Euclidean and cosine sums use float32 SIMD, and fall back to float64 where float32 would lose range
or precision."""

import math

import numpy as np

from lowdim._core.arrays import Array, Doubles
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SIMD_WIDTH, load_difference, load_masked, prefetch, reduce_sum, splat

_MIN_NORM = 1e-300  # Smaller norms are clamped, so that their inverse is finite.


@inline_in_kernel
def compute_inverse_norm(x: Array) -> float:
    """Return 1 / |x|, or 0 for a row of zeros."""
    squares = 0.0
    for j in range(len(x)):
        squares += np.float64(x[j]) * np.float64(x[j])
    if 1e-280 < squares < 1e280:
        return 1 / math.sqrt(squares)
    factor = 2.0**600 if squares < 1 else 2.0**-600
    squares = 0.0
    for j in range(len(x)):
        squares += np.float64(x[j] * factor) ** 2
    return min(factor / math.sqrt(squares), 1 / _MIN_NORM) if squares > 0 else 0.0


@inline_in_kernel
def euclidean(x: Array, y: Array, params: Array) -> float:
    r"""Return :math:`|x - y|`."""
    return compute_euclidean(x, y, None)


@inline_in_kernel
def compute_euclidean(x: Array, y: Array, upcoming: Array | None) -> float:
    """Return `euclidean`, and meanwhile prefetch the row `upcoming`."""
    even_sums = odd_sums = splat(0)
    offset = 0
    while offset + 2 * SIMD_WIDTH <= len(x):
        if upcoming is not None:
            prefetch(upcoming, offset)
            prefetch(upcoming, offset + SIMD_WIDTH)
        difference = load_difference(x, y, offset, SIMD_WIDTH)
        even_sums += difference * difference
        difference = load_difference(x, y, offset + SIMD_WIDTH, SIMD_WIDTH)
        odd_sums += difference * difference
        offset += 2 * SIMD_WIDTH
    while offset < len(x):
        difference = load_difference(x, y, offset, min(SIMD_WIDTH, len(x) - offset))
        even_sums += difference * difference
        offset += SIMD_WIDTH
    squares = np.float64(reduce_sum(even_sums + odd_sums))
    if 1e-28 < squares < 1e37:
        return math.sqrt(squares)
    norm = 0.0  # The float32 squares may have underflowed or overflowed.
    for j in range(len(x)):
        norm = math.hypot(norm, np.float64(x[j]) - np.float64(y[j]))
    return min(norm, 1.7e308)


@inline_in_kernel
def cosine(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`1 - x \cdot y / (|x| |y|)`; 1 if one row is zero, and 0 if both are."""
    return compute_cosine(x, y, None)


@inline_in_kernel
def compute_cosine(x: Array, y: Array, upcoming: Array | None) -> float:
    """Return `cosine`, and meanwhile prefetch the row `upcoming`."""
    products = x_squares = y_squares = splat(0)
    vector_stop = len(x) // SIMD_WIDTH * SIMD_WIDTH
    for offset in range(0, vector_stop, SIMD_WIDTH):
        if upcoming is not None:
            prefetch(upcoming, offset)
        a, b = load_masked(x, offset, SIMD_WIDTH), load_masked(y, offset, SIMD_WIDTH)
        products, x_squares, y_squares = products + a * b, x_squares + a * a, y_squares + b * b
    if vector_stop < len(x):
        a, b = (
            load_masked(x, vector_stop, len(x) - vector_stop),
            load_masked(y, vector_stop, len(x) - vector_stop),
        )
        products, x_squares, y_squares = products + a * b, x_squares + a * a, y_squares + b * b
    xx, yy = np.float64(reduce_sum(x_squares)), np.float64(reduce_sum(y_squares))
    if 1e-28 < xx < 1e37 and 1e-28 < yy < 1e37:
        distance = 1 - np.float64(reduce_sum(products)) / math.sqrt(xx * yy)
        if distance > 0.02:
            return float(min(distance, 2.0))
    # For nearly parallel rows, half the squared chord avoids the cancellation in 1 - cos.
    x_scale, y_scale = compute_inverse_norm(x), compute_inverse_norm(y)
    if x_scale == 0 or y_scale == 0:
        return 0.0 if x_scale == y_scale else 1.0
    squared_chord = 0.0
    for j in range(len(x)):
        squared_chord += (x[j] * x_scale - y[j] * y_scale) ** 2
    return squared_chord / 2 if squared_chord > 1e-29 else 0.0


@inline_in_kernel
def correlation(x: Array, y: Array, params: Doubles) -> float:
    """Return the cosine distance of implicitly centered rows, which preserves sparsity."""
    column_count, mean_x, mean_y = params[0], 0.0, 0.0
    for j in range(len(x)):
        mean_x += x[j] / column_count
        mean_y += y[j] / column_count
    zero_count = column_count - len(x)
    xy, xx, yy = zero_count * mean_x * mean_y, zero_count * mean_x**2, zero_count * mean_y**2
    for j in range(len(x)):
        a, b = x[j] - mean_x, y[j] - mean_y
        xy, xx, yy = xy + a * b, xx + a * a, yy + b * b
    is_x_constant, is_y_constant = (
        xx <= 1e-26 * column_count * mean_x**2,
        yy <= 1e-26 * column_count * mean_y**2,
    )
    if is_x_constant or is_y_constant:
        return 0.0 if is_x_constant == is_y_constant else 1.0
    return max(1 - xy / math.sqrt(xx) / math.sqrt(yy), 0.0)


@inline_in_kernel
def inner_product(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`-x \cdot y`."""
    product = 0.0
    for j in range(len(x)):
        product -= np.float64(x[j]) * y[j]
    return product


@inline_in_kernel
def poincare(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`2 \operatorname{arsinh}(|x - y| / \sqrt{(1 - |x|^2)(1 - |y|^2)})`."""
    denominator = (1 + inner_product(x, x, params)) * (1 + inner_product(y, y, params))
    return 2 * math.asinh(euclidean(x, y, params) / math.sqrt(denominator))


@inline_in_kernel
def tsss(x: Array, y: Array, params: Doubles) -> float:
    """Multiply the areas of a triangle and a sector (Heidarian and Dinneen 2016)."""
    a, b = math.sqrt(-inner_product(x, x, params)), math.sqrt(-inner_product(y, y, params))
    angle = math.acos(max(1 - cosine(x, y, params), -1.0)) + math.radians(10)
    sector = (euclidean(x, y, params) + abs(a - b)) ** 2 * angle / 2
    return a * b * abs(math.sin(angle)) / 2 * sector
