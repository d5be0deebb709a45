"""Distances in the embedding and their gradients, for inlining in the sampled kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numba
import numpy as np

from lowdim._core.arrays import Floats
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SIMD_WIDTH, SimdVector, allocate_scratch, load, splat, store

type OutputMetric = Callable[[Floats, Floats, Floats, int, int, Any], SimdVector]
"""`metric(x, y, directions, first, component_count, data)` returns 16 squared distances.

`x` and `y` hold one SIMD vector for each component. Half the gradient with respect to `x` is
written to `directions[first:]`. For the named metrics, `data` is the space's `length_scale`.
"""

_MAX_CUSTOM_VALUE = 1e15  # Its square is still finite in float32.


@inline_in_kernel
def measure_euclidean(
    x: Floats, y: Floats, directions: Floats, first: int, component_count: int, scale: float
) -> SimdVector:
    """The Euclidean distance."""
    squared = splat(0)
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        difference = load(x, offset) - load(y, offset)
        store(directions, first + offset, difference)
        squared += difference * difference
    return squared


@inline_in_kernel
def _convert_chord_to_arc(
    squared_chord: SimdVector, curvature: float
) -> tuple[SimdVector, SimdVector]:
    """Return an arc's squared length, and its derivative with respect to `squared_chord`.

    The arc is bisected three times, after which a short power series is accurate.
    """
    segment = squared_chord
    for _ in range(3):
        segment = segment / (2 + math.sqrt(max(4 - curvature * segment, 0)))
    squared = 64 * segment * (1 + curvature * segment * (1 / 12 + curvature * segment / 90))
    squared_cosine = max(1 - curvature * squared_chord / 4, 1e-3)
    return squared, math.sqrt((squared + 1e-12) / ((squared_chord + 1e-12) * squared_cosine))


@inline_in_kernel
def _compute_squared_norm(x: Floats, component_count: int) -> SimdVector:
    squared = splat(0)
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        squared += load(x, offset) * load(x, offset)
    return squared


@inline_in_kernel
def measure_spherical(
    x: Floats, y: Floats, directions: Floats, first: int, component_count: int, scale: float
) -> SimdVector:
    """The great-circle distance between the projections onto a sphere of radius 1 / `scale`."""
    x_factor = 1 / (scale * math.sqrt(_compute_squared_norm(x, component_count) + 1e-30))
    y_factor = 1 / (scale * math.sqrt(_compute_squared_norm(y, component_count) + 1e-30))
    squared_chord = splat(0)
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        difference = load(x, offset) * x_factor - load(y, offset) * y_factor
        store(directions, first + offset, difference)
        squared_chord += difference * difference
    squared, derivative = _convert_chord_to_arc(squared_chord, scale * scale)
    radial_factor = squared_chord * (scale * scale / 2) * x_factor
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        tangent = load(directions, first + offset) - radial_factor * load(x, offset)
        store(directions, first + offset, tangent * derivative)
    return squared


@inline_in_kernel
def measure_hyperbolic(
    x: Floats, y: Floats, directions: Floats, first: int, component_count: int, scale: float
) -> SimdVector:
    """The distance on the hyperboloid of curvature -`scale`², whose height is implicit."""
    x_squared = _compute_squared_norm(x, component_count)
    y_squared = _compute_squared_norm(y, component_count)
    x_height = math.sqrt(x_squared + 1 / (scale * scale))
    y_height = math.sqrt(y_squared + 1 / (scale * scale))
    height_difference = (x_squared - y_squared) / (x_height + y_height)
    euclidean = measure_euclidean(x, y, directions, first, component_count, scale)
    squared_chord = max(euclidean - height_difference * height_difference, 0)
    squared, derivative = _convert_chord_to_arc(squared_chord, -scale * scale)
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        tangent = load(directions, first + offset) - height_difference / x_height * load(x, offset)
        store(directions, first + offset, tangent * derivative)
    return squared


@functools.lru_cache(maxsize=16)
def make_custom_metric(function: Callable[..., tuple[float, Floats]]) -> OutputMetric:
    """Wrap a compiled `function(x, y, *options)` that returns a distance and its gradient.

    The metric's data is the length scale followed by the options. It evaluates one lane at a time.
    """

    @numba.njit(_nrt=True)  # Unlike a kernel, `function` may allocate.
    def measure_lanes(
        x: Floats, y: Floats, directions: Floats, component_count: int, data: Any, squared: Floats
    ) -> None:
        x_row, y_row = np.empty(component_count, np.float32), np.empty(component_count, np.float32)
        scale = data[0]
        for lane in range(SIMD_WIDTH):
            for c in range(component_count):
                x_row[c] = x[c * SIMD_WIDTH + lane] * scale
                y_row[c] = y[c * SIMD_WIDTH + lane] * scale
            distance, gradient = function(x_row, y_row, *data[1:])
            distance = distance / scale if abs(distance) < _MAX_CUSTOM_VALUE else _MAX_CUSTOM_VALUE
            squared[lane] = distance * distance
            for c in range(component_count):
                is_finite = abs(gradient[c]) < _MAX_CUSTOM_VALUE
                directions[c * SIMD_WIDTH + lane] = distance * gradient[c] if is_finite else 0

    @inline_in_kernel
    def measure_custom(
        x: Floats, y: Floats, directions: Floats, first: int, component_count: int, data: Any
    ) -> SimdVector:
        squared = allocate_scratch(SIMD_WIDTH)
        measure_lanes(x, y, directions[first:], component_count, data, squared)
        return load(squared, 0)

    return measure_custom
