"""Sums and extrema that stay on the device, reduced in a fixed order."""

from typing import NamedTuple

import cupy as cp
import numpy as np

from lowdim.cuda.launch import DeviceArray, get_thread_index, int32, kernel

_FAN_IN = 64  # Values per thread. Fewer need more launches; more make each a long serial loop.


class Reduction(NamedTuple):
    """The float64 sums and the float32 extrema of the even and of the odd elements."""

    sums: DeviceArray
    minima: DeviceArray
    maxima: DeviceArray


@kernel
def _reduce_strided(
    count: int,
    sums: DeviceArray,
    minima: DeviceArray,
    maxima: DeviceArray,
    new_sums: DeviceArray,
    new_minima: DeviceArray,
    new_maxima: DeviceArray,
) -> None:
    t = get_thread_index()
    if t < count:
        total, minimum, maximum = np.float64(0), np.inf, -np.inf
        for i in range(t, int32(len(sums)), count):
            total += sums[i]
            minimum, maximum = min(minimum, minima[i]), max(maximum, maxima[i])
        new_sums[t], new_minima[t], new_maxima[t] = total, minimum, maximum


def reduce_pairs(values: DeviceArray) -> Reduction:
    """Reduce float32 `values`. For points in the plane, the results are those of each axis."""
    result = Reduction(*[values.reshape(-1)] * 3)
    while True:
        count = 2 * -(-len(result.sums) // (2 * _FAN_IN))
        reduced = Reduction(*(cp.empty(count, dtype) for dtype in ("f8", "f4", "f4")))
        _reduce_strided(count, *result, *reduced)
        if len((result := reduced).sums) == 2:
            return result
