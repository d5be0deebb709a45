"""Top-k selection from a buffer of scores, by a threshold that is found in one streaming pass.

Each score is read once, to take the minimum of its group of `GROUP_SIZE`. A query's groups are
distributed over bins, and the r-th smallest of the bins' minima is a threshold that at least r
scores meet, and rarely many more. Only the groups that meet it are read again. A query with more
such scores than its candidate list holds, as under ties, falls back to a binary heap.

Scores are viewed as integers, which order like non-negative floats. A key holds a score's bits and
then the candidate's offset from the query's own position, so that ties are broken as on the CPU.
"""

from dataclasses import dataclass
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from lowdim.cuda.launch import DeviceArray, device_function, get_thread_index, int32, kernel

GROUP_SIZE = 16
"""Scores that share a minimum: one memory sector of float16."""
KEY_MASK = 0xFFFFFFFF
"""The bits of a key that hold the offset."""

_NO_SCORE = 0x7FFFFFFF  # Above the bits of every score.
_EMPTY_KEY = _NO_SCORE << 32
_BINS_PER_RANK = 4  # With r of 4 r bins under the threshold, about 1.15 r scores are.


@dataclass(frozen=True)
class ScoreLayout:
    """Where each query's scores lie in the buffer, and the candidate of each.

    Query `q` probes the lists `probes[q]`. List `l` covers the groups from `list_starts[l]` to
    `list_starts[l + 1]` of the candidates' `positions`, in which -1 is padding. Its scores start at
    group `tile_starts[l]` of the buffer, with a row for each query; that of `q` is `rows[q, p]`.
    """

    probes: DeviceArray
    rows: DeviceArray
    tile_starts: DeviceArray
    list_starts: DeviceArray
    positions: DeviceArray

    @property
    def arrays(self) -> tuple[DeviceArray, ...]:
        """The first four fields, as the arguments for a kernel."""
        return self.probes, self.rows, self.tile_starts, self.list_starts


@dataclass(frozen=True)
class CandidateLists:
    """Query `q` has the candidates `keys[q, :counts[q]]`. No other scores below `thresholds[q]`."""

    keys: DeviceArray
    counts: DeviceArray
    thresholds: DeviceArray


@device_function
def locate_scores(
    probes: DeviceArray,
    rows: DeviceArray,
    tile_starts: DeviceArray,
    list_starts: DeviceArray,
    q: int,
    p: int,
) -> tuple[Any, Any, Any]:
    """Return the first group of a probe in the buffer and among the candidates, and the count."""
    probed = probes[q, p]
    first, group_count = list_starts[probed], list_starts[probed + 1] - list_starts[probed]
    return tile_starts[probed] + rows[q, p] * group_count, first, group_count


@device_function
def get_position(key: Any, self_index: int) -> Any:
    """Return the candidate of a key."""
    return int32((key + self_index) & KEY_MASK)


@device_function
def _make_key(score: int, position: int, self_index: int) -> Any:
    return (np.int64(max(score, 0)) << 32) | (np.int64(position - self_index) & KEY_MASK)


@kernel
def _find_packed_minima(count: int, words: DeviceArray, minima: DeviceArray) -> None:
    """Take group minima of int16 scores, loaded four at a time as int64 `words`."""
    group = get_thread_index()
    if group < count:
        minimum = _NO_SCORE
        for offset in jit.range(GROUP_SIZE // 4, unroll=True):
            word = words[group * (GROUP_SIZE // 4) + offset]
            low, high = int32(word), int32(word >> 32)
            minimum = min(minimum, low, high, int32(low << 16), int32(high << 16))
        minima[group] = minimum >> 16


@kernel
def _find_minima(count: int, scores: DeviceArray, minima: DeviceArray) -> None:
    group = get_thread_index()
    if group < count:
        minimum = _NO_SCORE
        for offset in jit.range(GROUP_SIZE, unroll=True):
            minimum = min(minimum, scores[group * GROUP_SIZE + offset])
        minima[group] = minimum


@kernel
def _find_bin_minima(
    count: int,
    probes: DeviceArray,
    rows: DeviceArray,
    tile_starts: DeviceArray,
    list_starts: DeviceArray,
    minima: DeviceArray,
    bin_minima: DeviceArray,
) -> None:
    t, bin_count = get_thread_index(), int32(bin_minima.shape[0])
    if t < count:
        q, group, minimum = t // bin_count, t % bin_count, _NO_SCORE
        for p in range(int32(probes.shape[1])):
            start, _, group_count = locate_scores(probes, rows, tile_starts, list_starts, q, p)
            while group < group_count:
                minimum = min(minimum, int32(minima[start + group]))
                group += bin_count
            group -= group_count
        bin_minima[t % bin_count, q] = minimum


@kernel
def _find_thresholds(
    count: int,
    bin_minima: DeviceArray,
    rank: int,
    infinity: int,
    thresholds: DeviceArray,
    counts: DeviceArray,
) -> None:
    """Bisect for the `rank`-th smallest of each query's bins, and empty its candidate list."""
    q = get_thread_index()
    if q < count:
        low, high = 0, infinity
        while low < high:
            middle, count_below = low + ((high - low) >> 1), 0
            for first in range(0, int32(bin_minima.shape[0]), 32):
                for offset in jit.range(32, unroll=True):
                    count_below += int32(bin_minima[first + offset, q] <= middle)
            if count_below >= rank:
                high = middle
            else:
                low = middle + 1
        thresholds[q], counts[q] = high, 0


@kernel
def _collect_candidates(
    count: int,
    probes: DeviceArray,
    rows: DeviceArray,
    tile_starts: DeviceArray,
    list_starts: DeviceArray,
    positions: DeviceArray,
    scores: DeviceArray,
    minima: DeviceArray,
    bin_minima: DeviceArray,
    self_indices: DeviceArray,
    thresholds: DeviceArray,
    counts: DeviceArray,
    keys: DeviceArray,
) -> None:
    """Append every candidate that meets the threshold, in any order; count those that overflow."""
    t, bin_count = get_thread_index(), int32(bin_minima.shape[0])
    if t >= count:
        return
    q, group = t // bin_count, t % bin_count
    threshold = int32(thresholds[q])
    if bin_minima[group, q] > threshold:
        return
    for p in range(int32(probes.shape[1])):
        start, first, group_count = locate_scores(probes, rows, tile_starts, list_starts, q, p)
        while group < group_count:
            if int32(minima[start + group]) <= threshold:
                for offset in range(GROUP_SIZE):
                    score = int32(scores[(start + group) * GROUP_SIZE + offset])
                    if score <= threshold:
                        position = positions[(first + group) * GROUP_SIZE + offset]
                        if position >= 0 and position != self_indices[q]:
                            slot = jit.atomic_add(counts, q, 1)
                            if slot < keys.shape[1]:
                                keys[q, slot] = _make_key(score, position, self_indices[q])
            group += bin_count
        group -= group_count


@device_function
def _replace_heap_top(keys: DeviceArray, q: int, key: Any) -> Any:
    """Replace the largest key of the max-heap `keys[q]`, and return the new largest."""
    parent, child, size = 0, 1, int32(keys.shape[1])
    while child < size:
        left, right = keys[q, child], keys[q, min(child + 1, size - 1)]
        if max(left, right) < key:
            break
        keys[q, parent] = max(left, right)
        parent = child + 1 if right > left else child
        child = 2 * parent + 1
    keys[q, parent] = key
    return keys[q, 0]


@kernel
def _resolve_overflows(
    count: int,
    probes: DeviceArray,
    rows: DeviceArray,
    tile_starts: DeviceArray,
    list_starts: DeviceArray,
    positions: DeviceArray,
    scores: DeviceArray,
    minima: DeviceArray,
    self_indices: DeviceArray,
    thresholds: DeviceArray,
    counts: DeviceArray,
    keys: DeviceArray,
) -> None:
    """Refill an overflowed candidate list with the smallest keys."""
    q, size = get_thread_index(), int32(keys.shape[1])
    if q >= count:
        return
    if counts[q] <= size:
        return
    threshold, largest = int32(thresholds[q]), np.int64(_EMPTY_KEY)
    for slot in range(size):
        keys[q, slot] = largest
    for p in range(int32(probes.shape[1])):
        start, first, group_count = locate_scores(probes, rows, tile_starts, list_starts, q, p)
        for group in range(group_count):
            if int32(minima[start + group]) <= threshold:
                for offset in range(GROUP_SIZE):
                    score = int32(scores[(start + group) * GROUP_SIZE + offset])
                    if score <= threshold:
                        position = positions[(first + group) * GROUP_SIZE + offset]
                        key = _make_key(score, position, self_indices[q])
                        if key < largest and position >= 0 and position != self_indices[q]:
                            largest = _replace_heap_top(keys, q, key)
                            threshold = min(threshold, int32(largest >> 32))
    thresholds[q], counts[q] = threshold, size


def _get_threshold_rank(k: int) -> int:
    """More candidates cost exact distances; fewer leave more queries to a second pass."""
    return k + k // 8 + 7


def get_candidate_capacity(k: int) -> int:
    """Return the capacity of a candidate list for `k` neighbors. It rarely overflows."""
    return _get_threshold_rank(k) * 3 // 2 + 8


def select_candidates(
    scores: DeviceArray, layout: ScoreLayout, self_indices: DeviceArray, k: int
) -> CandidateLists:
    """Select the lowest `scores` of each query, except at its `self_indices` position."""
    query_count, rank = len(self_indices), _get_threshold_rank(k)
    bits = scores.view(f"i{scores.itemsize}")
    minima = cp.empty(len(scores) // GROUP_SIZE, bits.dtype)
    if scores.dtype == np.float16:
        _find_packed_minima(len(minima), scores.view(np.int64), minima)
    else:
        _find_minima(len(minima), bits, minima)
    bin_minima = cp.empty((-(-rank * _BINS_PER_RANK // 32) * 32, query_count), np.int32)
    _find_bin_minima(bin_minima.size, *layout.arrays, minima, bin_minima)
    thresholds, counts = cp.empty(query_count, bits.dtype), cp.empty(query_count, np.int32)
    infinity = int(np.array(np.inf, scores.dtype).view(bits.dtype))
    _find_thresholds(query_count, bin_minima, rank, infinity, thresholds, counts)
    keys = cp.empty((query_count, get_candidate_capacity(k)), np.int64)
    inputs = (*layout.arrays, layout.positions, bits, minima)
    _collect_candidates(
        bin_minima.size, *inputs, bin_minima, self_indices, thresholds, counts, keys
    )
    _resolve_overflows(query_count, *inputs, self_indices, thresholds, counts, keys)
    return CandidateLists(keys, counts, thresholds.view(scores.dtype))
