r"""Rows as points: their exact distances, and codes whose inner products estimate those.

A code is a centered, scaled and rounded point, followed by terms that make the product of a
query's code with a candidate's equal :math:`|x - y|^2 / 2` of the rounded points. The product is
accumulated in float32, so the rounding error of a distance is proportional to the points' norms,
not to their squares.
"""

from dataclasses import dataclass, replace
from typing import Any

import cupy as cp
import numpy as np
from cupy import floor, hypot, sqrt

from lowdim._core.arrays import Array, round_to_power_of_two
from lowdim.cuda.launch import DeviceArray, device_function, get_thread_index, int32, kernel
from lowdim.cuda.memory import get_scratch_size, upload

LANE_COUNT = 8
"""The threads that share a row. Together they read one 32-byte memory sector of float32 values."""

# Points are scaled to a typical norm, and clipped to a ball in which float16 holds every product.
# Clipping increases no distance.
_TYPICAL_NORM, _CLIP_RADIUS = 8, 128
_PADDING_SCORE = 60_000  # Above every score within the ball, and finite in float16.
_TERM_COUNT = 3  # Of the squared norm: two that are exact in float16, and the remainder.
_CODE_SIZE_MULTIPLE = 16  # Codes start on a memory sector, which tensor cores load fastest.
_SCALER_SAMPLE_SIZE = 63  # The scale need only be right within a factor of two.
# Sums of squares outside these bounds have lost precision or overflowed.
_MIN_SQUARED_NORM, _MAX_SQUARED_NORM = np.float64(1e-280), np.float64(1e280)
_MAX_OFFSET = np.float64(1e100)  # A sum of the squares of such values is finite.
_MAX_DISTANCE = np.float64(1.7e308)  # Finite, since infinity marks a missing neighbor.


@device_function
def sum_squares(
    x: DeviceArray, i: int, a: Any, y: DeviceArray, j: int, b: Any, first: int, step: int
) -> Any:
    """Sum the squares of `a * x[i] - b * y[j]` over every `step`-th column, in float64."""
    total = np.float64(0)
    for c in range(first, int32(x.shape[1]), step):
        difference = a * x[i, c] - b * y[j, c]
        total += difference * difference
    return total


@device_function
def sum_lanes(partial_sums: DeviceArray, index: int) -> Any:
    """Add the partial sums of the `LANE_COUNT` threads that shared item `index`."""
    total = np.float64(0)
    for lane in range(LANE_COUNT):
        total += partial_sums[index * LANE_COUNT + lane]
    return total


@device_function
def _take_root(total: Any, x: DeviceArray, i: int, a: Any, y: DeviceArray, j: int, b: Any) -> Any:
    norm = sqrt(total)
    if total < _MIN_SQUARED_NORM or total > _MAX_SQUARED_NORM:
        norm = np.float64(0)
        for c in range(int32(x.shape[1])):
            norm = hypot(norm, a * x[i, c] - b * y[j, c])
    return min(norm, _MAX_DISTANCE)


@device_function
def finish_distance(
    total: Any, x: DeviceArray, i: int, a: Any, y: DeviceArray, j: int, b: Any
) -> Any:
    """Turn the `total` of `sum_squares` into a distance. A zero row is orthogonal to the others."""
    if (a == 0) != (b == 0):
        total = np.float64(2)
    return _take_root(total, x, i, a, y, j, b)


@kernel
def _invert_norms(count: int, x: DeviceArray, angular: bool, factors: DeviceArray) -> None:
    i, one, zero = get_thread_index(), np.float64(1), np.float64(0)
    if i < count:
        norm = one
        if angular:
            norm = _take_root(sum_squares(x, i, one, x, i, zero, 0, 1), x, i, one, x, i, zero)
        factors[i] = min(one / norm, _MAX_DISTANCE) if norm > 0 else zero


@device_function
def _standardize_value(value: Any, center: Any, scale: Any) -> Any:
    return min(max((value - center) * scale, -_MAX_OFFSET), _MAX_OFFSET)


@kernel
def _sum_standardized_squares(
    count: int,
    values: DeviceArray,
    factors: DeviceArray,
    ids: DeviceArray,
    center: DeviceArray,
    scale: Any,
    partial_sums: DeviceArray,
) -> None:
    t = get_thread_index()
    if t < count:
        row, total = max(ids[t // LANE_COUNT], 0), np.float64(0)
        factor = factors[row]
        for c in range(t % LANE_COUNT, int32(values.shape[1]), LANE_COUNT):
            offset = _standardize_value(factor * values[row, c], center[c], scale)
            total += offset * offset
        partial_sums[t] = total


@kernel
def _write_standardized(
    count: int,
    values: DeviceArray,
    factors: DeviceArray,
    ids: DeviceArray,
    center: DeviceArray,
    scale: Any,
    partial_sums: DeviceArray,
    radius: Any,
    output: DeviceArray,
    rounded_sums: DeviceArray,
) -> None:
    """Write clipped points, padded with zeros, and sum the squares of the values as stored."""
    t = get_thread_index()
    if t < count:
        i, column_count, total = t // LANE_COUNT, int32(values.shape[1]), np.float64(0)
        row = max(ids[i], 0)
        factor, shrinkage = factors[row], radius / max(sqrt(sum_lanes(partial_sums, i)), radius)
        for c in range(t % LANE_COUNT, int32(output.shape[1]), LANE_COUNT):
            value = np.float64(0)
            if c < column_count:
                value = shrinkage * _standardize_value(factor * values[row, c], center[c], scale)
            output[i, c] = value
            total += np.float64(output[i, c]) * np.float64(output[i, c])
        rounded_sums[t] = total


@kernel
def _append_norm_terms(
    count: int,
    ids: DeviceArray,
    rounded_sums: DeviceArray,
    first_term: int,
    first_one: int,
    codes: DeviceArray,
    norms: DeviceArray,
) -> None:
    """Write half the squared norm as three terms, and three ones to multiply the other code's."""
    i = get_thread_index()
    if i < count:
        half_squared_norm = sum_lanes(rounded_sums, i) / 2
        norms[i] = (
            sqrt(2 * half_squared_norm) * 1.001
        )  # The norm before rounding is no larger than this.
        coarse = floor(half_squared_norm / 8) * 8
        fine = floor((half_squared_norm - coarse) * 128) / 128
        codes[i, first_term] = coarse if ids[i] >= 0 else np.float64(_PADDING_SCORE)
        codes[i, first_term + 1] = fine
        codes[i, first_term + 2] = half_squared_norm - coarse - fine
        for c in range(_TERM_COUNT):
            codes[i, first_one + c] = 1


@device_function
def bound_score(distance: Any, norm: Any, eps: Any, code_size: int) -> Any:
    """Bound the product of two codes of precision `eps` from above, given the query's `norm` and
    its true `distance` to the candidate."""
    norm_sum = 2 * norm + distance
    rounded = distance + 0.51 * eps * norm_sum
    accumulation_error = np.float64(code_size + 64) * 1.5e-8 * norm_sum * norm_sum
    return (rounded * rounded + accumulation_error + 0.012 * eps) * (1 + eps) / 2


@dataclass(frozen=True)
class Points:
    """Point `p` is `factors[row] * values[row]`, for the row `ids[p]`. An id of -1 is padding."""

    values: DeviceArray
    factors: DeviceArray
    ids: DeviceArray

    @classmethod
    def from_rows(cls, values: DeviceArray, angular: bool, ids: Array | None = None) -> Points:
        """Take the rows `ids`, or all of them; at unit norm if `angular`."""
        factors = cp.empty(len(values), np.float64)
        _invert_norms(len(values), values, angular, factors)
        return cls(
            values, factors, upload(np.arange(len(values)) if ids is None else ids, np.int32)
        )

    def __len__(self) -> int:
        return len(self.ids)

    def __getitem__(self, index: Array | slice) -> Points:
        selected = self.ids[index if isinstance(index, slice) else upload(index, np.int32)]
        return replace(self, ids=selected)

    @property
    def arrays(self) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """The arguments for a kernel."""
        return self.values, self.factors, self.ids


class RobustScaler:
    """A center and a scale for shuffled points, from quantiles that no outlier can move."""

    def __init__(self, points: Points, angular: bool) -> None:
        ids = points.ids[:_SCALER_SAMPLE_SIZE]
        sample = points.values[ids].get() * points.factors[ids].get()[:, None]
        center = np.sort(sample, axis=0)[len(sample) // 2]
        with np.errstate(over="ignore"):
            norms = np.sort(np.hypot.reduce(np.abs(sample / 2 - center / 2), axis=1))
        norms = norms[norms > 0]
        typical_norm = round_to_power_of_two(norms[len(norms) * 3 // 4]) if len(norms) else 1.0
        self.angular, self.center, self.scale = (
            angular,
            upload(center),
            _TYPICAL_NORM / 2 / typical_norm,
        )
        self.column_count = len(center)
        self.code_size = (
            -(-(len(center) + 2 * _TERM_COUNT) // _CODE_SIZE_MULTIPLE) * _CODE_SIZE_MULTIPLE
        )

    def _write(self, points: Points, sign: int, radius: float, output: DeviceArray) -> DeviceArray:
        thread_count = len(points) * LANE_COUNT
        sums, rounded_sums = (cp.empty(thread_count, np.float64) for _ in range(2))
        arguments = (*points.arrays, self.center, np.float64(sign * self.scale), sums)
        _sum_standardized_squares(thread_count, *arguments)
        _write_standardized(thread_count, *arguments, np.float64(radius), output, rounded_sums)
        return rounded_sums

    def split_blocks(self, points: Points) -> list[slice]:
        """Split points into blocks whose codes and partial sums fit in a scratch array."""
        size = max(1, get_scratch_size() // (4 * self.code_size + 16 * LANE_COUNT))
        return [slice(first, first + size) for first in range(0, len(points), size)]

    def standardize(self, points: Points) -> DeviceArray:
        """Return the points as float32, centered and scaled."""
        output = cp.empty((len(points), self.column_count), np.float32)
        self._write(points, 1, 1e12, output)
        return output

    def encode(self, points: Points, is_query: bool, codes: DeviceArray) -> DeviceArray:
        """Write the `codes` of queries or of candidates, and return a bound on each one's norm."""
        rounded_sums = self._write(points, -1 if is_query else 1, _CLIP_RADIUS, codes)
        columns = self.column_count, self.column_count + _TERM_COUNT
        norms = cp.empty(len(points), np.float64)
        term_columns = columns if is_query else columns[::-1]
        _append_norm_terms(len(points), points.ids, rounded_sums, *term_columns, codes, norms)
        return norms
