"""Distances between binary rows. `params[0]` is the column count."""

import numpy as np

from lowdim._core.arrays import Array, Doubles
from lowdim._core.kernels import inline_in_kernel


@inline_in_kernel
def _count_contingency(x: Array, y: Array) -> tuple[float, float, float]:
    """Count the columns that are set in both rows, only in `x`, and only in `y`."""
    both = x_count = y_count = np.float32(0)
    for j in range(len(x)):
        both += x[j] * y[j]
        x_count += x[j]
        y_count += y[j]
    return np.float64(both), np.float64(x_count - both), np.float64(y_count - both)


@inline_in_kernel
def jaccard(x: Array, y: Array, params: Doubles) -> float:
    """Return the fraction of the union that is not in the intersection."""
    both, only_x, only_y = _count_contingency(x, y)
    return (only_x + only_y) / max(both + only_x + only_y, 1.0)


@inline_in_kernel
def kulsinski(x: Array, y: Array, params: Doubles) -> float:
    """Return (mismatches - both + columns) / (mismatches + columns), or 0 for equal rows."""
    both, only_x, only_y = _count_contingency(x, y)
    return 1 - both / (only_x + only_y + params[0]) if only_x + only_y else 0.0


@inline_in_kernel
def russellrao(x: Array, y: Array, params: Doubles) -> float:
    """Return the fraction of columns that are not set in both rows, or 0 for equal rows."""
    both, only_x, only_y = _count_contingency(x, y)
    return 1 - both / params[0] if only_x + only_y else 0.0


@inline_in_kernel
def yule(x: Array, y: Array, params: Doubles) -> float:
    """Return one minus Yule's coefficient of association."""
    both, only_x, only_y = _count_contingency(x, y)
    discordant, neither = only_x * only_y, params[0] - both - only_x - only_y
    return 2 * discordant / (both * neither + discordant) if discordant else 0.0
