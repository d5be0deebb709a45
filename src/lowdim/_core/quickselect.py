"""Quickselect (Hoare 1961), with a branchless partition and a tolerance on the rank."""

import numpy as np

from lowdim._core.arrays import Doubles
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.rng import draw_bounded_integer


@inline_in_kernel
def _partition_below(values: Doubles, limit: float) -> int:
    """Move the values below `limit` to the front without branching, and return their count."""
    count = np.uint64(0)
    for i in range(len(values)):
        value = values[i]
        values[i] = values[count]
        values[count] = value
        count += np.uint64(value < limit)
    return int(count)


@inline_in_kernel
def select_rank(values: Doubles, rank: int, rank_tolerance: int) -> tuple[int, float]:
    """Return a rank from `rank` to `rank + rank_tolerance`, and its value.

    The values of lower rank are moved to the front. The expected time is linear, also with ties.
    """
    low, high, state = 0, len(values), np.uint64(0)
    while high - low > 1:
        state, pivot_offset = draw_bounded_integer(state, high - low)
        pivot = values[low + np.int64(pivot_offset)]
        split = low + np.int64(_partition_below(values[low:high], pivot))
        if rank <= split <= rank + rank_tolerance:
            return int(split), pivot
        if split == low:  # The pivot is the minimum, so partition off its duplicates.
            split += np.int64(_partition_below(values[low:high], np.nextafter(pivot, np.inf)))
            if rank < split or split == low:  # The second case arises only with NaN.
                return rank, pivot
        low, high = (low, split) if rank < split else (split, high)  # type: ignore[assignment]
    return rank, values[rank]
