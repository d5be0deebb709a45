"""Streaming top-k selection of the lowest scores, with a threshold that skips most of them.

An entry packs a positive float32 score (high 32 bits) and an int32 index. Compared as float64,
entries sort by score and then by index. For a small k, the buffer stays sorted by branchless SIMD
insertion. For a large k, an oversized buffer only appends. When it is full, quickselect discards
the highest entries and lowers the threshold, so the amortized cost per entry does not depend on k.
"""

from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from lowdim._core.arrays import Doubles, Floats, Ints
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.llvm import LONG, define_intrinsic, emit_address, emit_broadcast, emit_shuffle
from lowdim._core.microkernels import PANEL_WIDTH
from lowdim._core.quickselect import select_rank
from lowdim._core.simd import (
    SIMD_WIDTH,
    allocate_scratch,
    compare_less_mask,
    count_bits,
    count_trailing_zeros,
    load,
    reduce_max,
    splat,
    store,
)

INVALID_INDEX = -1
"""The index in an unfilled entry."""

MIN_SCORE = 1e-35  # Scores are clamped to this, so a packed entry is a positive, normal float64.
_EMPTY_ENTRY = 0x7F800000FFFFFFFF  # An infinite score and INVALID_INDEX.
# Each step scans all scores. Stopping early only leaves a higher threshold, so more are appended.
_MAX_BISECTION_STEPS = 16
_MAX_SORTED_K = 64  # An insertion takes time in proportion to k. Above this, quickselect is faster.
_ENTRIES_PER_VECTOR = 4  # One AVX register. A sorted buffer holds a multiple of it.
_MAX_LANE_BOUND_K = 24  # Nearer to the 32 lanes of a panel, their minima give too loose a bound.
_RANK_BUFFER_SIZE = _MAX_LANE_BOUND_K + SIMD_WIDTH


class TopKBuffers(NamedTuple):
    """Buffer `i` accepts scores below `limits[i]`. If unsorted, it holds `sizes[i]` entries."""

    entries: Doubles
    sizes: Ints
    limits: Floats

    def sort_top_k(self, k: int) -> Doubles:
        """Sort each buffer in place, and return a view of its `k` lowest entries."""
        if k > _MAX_SORTED_K:
            self.entries.sort(axis=1)
        return self.entries[:, :k]


def allocate_topk_buffers(count: int, k: int) -> TopKBuffers:
    """Return `count` empty buffers. Capacity beyond `k` trades memory for fewer selections."""
    capacity = k * 3 // 2 + 4 if k > _MAX_SORTED_K else k + -k % _ENTRIES_PER_VECTOR
    entries = np.full((count, capacity), _EMPTY_ENTRY)
    limits = np.full(count, np.inf, np.float32)
    return TopKBuffers(entries.view(np.float64), np.zeros(count, np.int32), limits)


def get_indices(entries: Doubles) -> Ints:
    """Return a view of the indices in packed entries."""
    return entries.view(np.int32)[:, 0::2]


def get_scores(entries: Doubles) -> Floats:
    """Return a view of the scores in packed entries."""
    return entries.view(np.float32)[:, 1::2]


@define_intrinsic
def _insert_sorted(_: Any, entries: Any, entry: Any) -> Any:
    """Insert into a sorted buffer: `entries[i] = max(entries[i - 1], min(entries[i], entry))`."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        width = _ENTRIES_PER_VECTOR
        vector_type = ir.VectorType(ir.DoubleType(), width)
        inserted = emit_broadcast(builder, args[1], width)
        previous = cgutils.alloca_once_value(builder, ir.Constant(vector_type, None))
        length = context.make_array(entries)(context, builder, args[0]).nitems
        with cgutils.for_range_slice(builder, LONG(0), length, LONG(width)) as (offset, _):
            pointer = emit_address(context, builder, entries, args[0], offset, width, vector_type)
            current = builder.load(pointer, align=8)
            lanes = range(width - 1, 2 * width - 1)
            shifted = emit_shuffle(builder, builder.load(previous), current, lanes)
            lower = builder.select(builder.fcmp_ordered("<", current, inserted), current, inserted)
            result = builder.select(builder.fcmp_ordered(">", shifted, lower), shifted, lower)
            builder.store(result, pointer, align=8)
            builder.store(current, previous)

    return types.none(entries, types.float64), codegen


@inline_in_kernel
def _bound_by_lane_minima(scores: Floats, stop: int, k: int, limit: float) -> float:
    """Lower `limit` so that the minima of `k` panel lanes, and so `k` scores, are below it."""
    left = right = splat(np.inf)
    for offset in range(0, stop, PANEL_WIDTH):
        left, right = min(load(scores, offset), left), min(load(scores, offset + SIMD_WIDTH), right)
    if k == 1:
        low = -reduce_max(-min(left, right))
        return min(limit, low + abs(low) * np.float32(2e-7) + np.float32(MIN_SCORE))
    minima, bounds = allocate_scratch(PANEL_WIDTH), allocate_scratch(_RANK_BUFFER_SIZE)
    store(minima, 0, left)
    store(minima, SIMD_WIDTH, right)
    store(bounds, k, splat(np.inf))  # Ties leave some ranks without a lane.
    for lane in range(PANEL_WIDTH):
        rank = count_bits(_compute_panel_mask(minima, 0, minima[lane]))
        bounds[rank] = minima[lane]
    return min(limit, bounds[k] if bounds[k] < np.inf else -reduce_max(-load(bounds, k)))


@inline_in_kernel
def _bisect_limit(scores: Floats, stop: int, k: int, limit: float) -> float:
    """Lower `limit` until only slightly more than `k` of `scores[:stop]` are below it."""
    minima, maxima = splat(np.inf), splat(0)
    for offset in range(0, stop, SIMD_WIDTH):
        minima, maxima = min(load(scores, offset), minima), max(load(scores, offset), maxima)
    low = -reduce_max(-minima)
    high = min(reduce_max(maxima), limit)
    fraction = np.float32(0.5)
    for _ in range(_MAX_BISECTION_STEPS):
        middle, count = low + (high - low) * fraction, 0
        for offset in range(0, stop, SIMD_WIDTH):
            count += count_bits(compare_less_mask(load(scores, offset), middle))
        if count < k:
            low, fraction = middle, np.float32(0.5)
        else:
            high = limit = middle
            # A count far above k means that outliers widen the interval, so shrink it faster.
            fraction = fraction * np.float32(0.5) if count > 8 * k else np.float32(0.5)
            if count <= k + k // 4 + 2:
                break
    return limit


@inline_in_kernel
def pack_entry(score: Any, index: Any) -> float:
    """Return the entry of a float32 `score` and a non-negative `index`."""
    bits = np.float32(max(score, np.float32(MIN_SCORE))).view(np.int32)
    return float(np.int64(np.int64(bits) << 32 | index).view(np.float64))


@inline_in_kernel
def _unpack_score(entry: float) -> Any:
    return np.int32(np.float64(entry).view(np.int64) >> 32).view(np.float32)


@inline_in_kernel
def _compute_panel_mask(scores: Floats, offset: int, limit: float) -> int:
    """Return a bit for each of the `PANEL_WIDTH` scores from `offset` that is below `limit`."""
    return int(
        compare_less_mask(load(scores, offset), limit)
        | compare_less_mask(load(scores, offset + SIMD_WIDTH), limit) << SIMD_WIDTH
    )


@inline_in_kernel
def push_candidates(
    buffers: TopKBuffers, row: int, k: int, scores: Floats, count: int, first_index: int
) -> None:
    """Push `scores[:count]` into buffer `row`, with consecutive indices from `first_index`.

    `count` is a multiple of `PANEL_WIDTH`. NaN scores are skipped.
    """
    entries, size, limit = buffers.entries[row], int(buffers.sizes[row]), buffers.limits[row]
    if k + k // 2 < count and (limit == np.inf or k == 1):
        if k <= _MAX_LANE_BOUND_K:
            limit = _bound_by_lane_minima(scores, count, k, limit)
        else:
            limit = _bisect_limit(scores, count, k, limit)
    for start in range(0, count, 2 * PANEL_WIDTH):
        mask = _compute_panel_mask(scores, start, limit)
        if start + PANEL_WIDTH < count:
            mask |= _compute_panel_mask(scores, start + PANEL_WIDTH, limit) << PANEL_WIDTH
        while mask:
            offset = start + count_trailing_zeros(mask)
            mask &= mask - 1
            entry = pack_entry(scores[np.uint64(offset)], first_index + offset)
            if k <= _MAX_SORTED_K:
                _insert_sorted(entries, entry)
                continue
            entries[np.uint64(size)] = entry
            size += 1
            if size == len(entries):
                size, pivot = select_rank(entries, k, (size - k) // 4)
                limit = min(limit, _unpack_score(pivot))
        if k <= _MAX_SORTED_K:
            limit = min(limit, _unpack_score(entries[np.uint64(k - 1)]))
    buffers.sizes[row], buffers.limits[row] = size, limit
