"""Distances that compare rows one coordinate at a time."""

import math

import numpy as np

from lowdim._core.arrays import Array, Doubles
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SIMD_WIDTH, load_difference, reduce_max, reduce_sum, splat


@inline_in_kernel
def _compute_difference(x: Array, y: Array, j: int) -> float:
    return abs(np.float64(x[j]) - np.float64(y[j]))


@inline_in_kernel
def _compute_l1_and_linf(x: Array, y: Array) -> tuple[float, float]:
    sums = maxima = splat(0)
    vector_stop = len(x) // SIMD_WIDTH * SIMD_WIDTH
    for offset in range(0, vector_stop, SIMD_WIDTH):
        differences = abs(load_difference(x, y, offset, SIMD_WIDTH))
        sums, maxima = sums + differences, max(differences, maxima)
    if vector_stop < len(x):
        differences = abs(load_difference(x, y, vector_stop, len(x) - vector_stop))
        sums, maxima = sums + differences, max(differences, maxima)
    total, maximum = np.float64(reduce_sum(sums)), np.float64(reduce_max(maxima))
    if not 1e-28 < total < 1e37:  # The float32 sum may have underflowed or overflowed.
        total = maximum = np.float64(0)
        for j in range(len(x)):
            total, maximum = (
                total + _compute_difference(x, y, j),
                np.maximum(maximum, _compute_difference(x, y, j)),
            )
    return total, maximum


@inline_in_kernel
def manhattan(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`\sum |x_j - y_j|`."""
    return _compute_l1_and_linf(x, y)[0]


@inline_in_kernel
def chebyshev(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`\max |x_j - y_j|`."""
    return _compute_l1_and_linf(x, y)[1]


@inline_in_kernel
def minkowski(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`(\sum |x_j - y_j|^p)^{1/p}`, for p = `params[1]`."""
    p, maximum, power_sum = params[1], chebyshev(x, y, params), 0.0
    for j in range(len(x)):
        if x[j] != y[j]:
            power_sum += math.exp(p * math.log(_compute_difference(x, y, j) / maximum))
    return maximum * power_sum ** (1 / p)


@inline_in_kernel
def canberra(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`\sum |x_j - y_j| / (|x_j| + |y_j|)`, where 0 / 0 is 0."""
    total = 0.0
    for j in range(len(x)):
        denominator = abs(np.float64(x[j])) + abs(np.float64(y[j]))
        total += _compute_difference(x, y, j) / (denominator if denominator > 0 else 1.0)
    return total


@inline_in_kernel
def braycurtis(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`\sum |x_j - y_j| / \sum |x_j + y_j|`, or 0 if the denominator is 0."""
    denominator = 0.0
    for j in range(len(x)):
        denominator += abs(np.float64(x[j]) + np.float64(y[j]))
    return manhattan(x, y, params) / denominator if denominator > 0 else 0.0


@inline_in_kernel
def hamming(x: Array, y: Array, params: Doubles) -> float:
    """Return the fraction of coordinates that differ."""
    mismatch_count = 0
    for j in range(len(x)):
        mismatch_count += x[j] != y[j]
    return mismatch_count / params[0]


@inline_in_kernel
def nan_euclidean(x: Array, y: Array, params: Doubles) -> float:
    """Return the Euclidean distance over coordinates present in both rows, rescaled to all.

    A row consists of its values followed by its presence mask.
    """
    column_count, squares, present_count = len(x) // 2, 0.0, 0.0
    for j in range(column_count):
        is_present = x[column_count + j] * y[column_count + j]
        squares += is_present * _compute_difference(x, y, j) ** 2
        present_count += is_present
    return math.sqrt(squares * column_count / present_count) if present_count else np.inf


@inline_in_kernel
def levenshtein(x: Array, y: Array, params: Doubles) -> float:
    """Return the edit distance between zero-padded sequences. `params[1:]` is scratch space."""
    n, m, costs = len(x), len(y), params[1:]
    while n and x[n - 1] == 0:
        n -= 1
    while m and y[m - 1] == 0:
        m -= 1
    for j in range(m + 1):
        costs[j] = j
    for i in range(n):
        diagonal, costs[0] = costs[0], i + 1
        for j in range(m):
            edit_count = min(diagonal + (x[i] != y[j]), min(costs[j], costs[j + 1]) + 1)
            diagonal, costs[j + 1] = costs[j + 1], edit_count
    return costs[m]
