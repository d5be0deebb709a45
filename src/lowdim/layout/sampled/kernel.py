"""The sampled optimizer's kernel: attraction, repulsion and an Adam update for 16 points at a time.

The formulas of an `Objective` and the output metric are inlined at compile time. Unlike the
asynchronous SGD of umap-learn, a step reads one copy of the points and writes another, so the
result does not depend on the number of threads.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.rng import draw_bounded_integer, hash_splitmix64
from lowdim._core.simd import (
    SIMD_WIDTH,
    SimdVector,
    allocate_scratch,
    gather_pairs,
    load,
    prefetch,
    splat,
    store,
)
from lowdim._core.work_stealing import claim_block, finish_block
from lowdim.layout.objective import Formula
from lowdim.layout.sampled.output_metrics import OutputMetric

type PairSet = tuple[tuple[Longs, Ints, Floats], int, Longs, Floats, float]
"""An attraction: the `arrays` and the `minibatch_count` of its `SlicedEllpack`, the minibatch and
the weight of each round, and the formula's parameter."""

type NegativeSampling = tuple[Longs, Floats, int, int, Floats, float, Floats]
"""The repulsion: the start and length of each stratum, each stratum's fraction of the rows, the
number of rows, the seed, the weight of each round, the formula's parameter, and the row weights."""

# Consecutive slices share their random offsets, so that their negative samples are in cache, but a
# step has about this many independent streams. Fewer would correlate the noise of a whole region.
_RANDOM_STREAM_COUNT = 1024
# Prefetch distances. They must cover a memory access, yet stay within the first-level cache.
_PREFETCH_SLICES, _PREFETCH_SAMPLE_SLICES, _PREFETCH_LINES = 4, 2, 32
# The distances of a batch of pairs are computed before their forces, since one long dependency
# chain per pair stalls the processor. A batch's directions are this many vectors, or 8 KB.
_BATCH_VECTORS = 128


@inline_in_kernel
def _gather_points(
    points: Floats, column_indices: Ints, line: int, gathered: Floats, stride: int
) -> None:
    for c in range(0, stride, 2):
        x, y = gather_pairs(points, stride, c, column_indices, line * SIMD_WIDTH)
        store(gathered, c * SIMD_WIDTH, x)
        store(gathered, (c + 1) * SIMD_WIDTH, y)


@inline_in_kernel
def _accumulate_force(
    force: Floats, directions: Floats, first: int, factor: SimdVector, component_count: int
) -> None:
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        store(force, offset, load(force, offset) + load(directions, first + offset) * factor)


@inline_in_kernel
def _add_extra_term(
    force: Floats, points: Floats, coefficients: Floats, component_count: int
) -> None:
    stiffness = load(coefficients, component_count * SIMD_WIDTH)
    for offset in range(0, component_count * SIMD_WIDTH, SIMD_WIDTH):
        constant = load(force, offset) + load(coefficients, offset)
        store(force, offset, constant - stiffness * load(points, offset))


@inline_in_kernel
def _apply_adam(
    points: Floats,
    force: Floats,
    moments: Floats,
    learning_rate: float,
    betas: tuple[float, float],
    component_count: int,
) -> None:
    """The components of a point share one second moment, so the update is rotation invariant."""
    (beta1, beta2), size = betas, component_count * SIMD_WIDTH
    squared_norm = splat(0)
    for offset in range(0, size, SIMD_WIDTH):
        squared_norm += load(force, offset) * load(force, offset)
    second_moment = beta2 * load(moments, size) + (1 - beta2) * squared_norm + 1e-30
    store(moments, size, second_moment)
    step_size = learning_rate / math.sqrt(second_moment)
    for offset in range(0, size, SIMD_WIDTH):
        first_moment = beta1 * load(moments, offset) + (1 - beta1) * load(force, offset)
        store(moments, offset, first_moment)
        store(points, offset, load(points, offset) + step_size * first_moment)


def _combine_formulas(formulas: tuple[Formula, ...]) -> Callable[..., SimdVector]:
    """Return a function that evaluates `formulas[index]`, since Numba cannot index functions."""
    first = formulas[0]
    if len(formulas) == 1:
        return inline_in_kernel(lambda index, squared, parameter: first(squared, parameter))
    evaluate_rest = _combine_formulas(formulas[1:])

    @inline_in_kernel
    def evaluate(index: int, squared: SimdVector, parameter: float) -> SimdVector:
        if index == 0:
            return first(squared, parameter)
        return evaluate_rest(index - 1, squared, parameter)

    return evaluate


def _is_cacheable(function: Callable[..., SimdVector]) -> bool:
    """The disk cache is keyed on lowdim's source, so it cannot detect a change of other code."""
    return function.__module__.startswith("lowdim.") and "<" not in function.__qualname__


@functools.lru_cache(maxsize=64)
def build_step_kernel(
    component_count: int,
    attraction_formulas: tuple[Formula, ...],
    repulsion_formula: Formula,
    output_metric: OutputMetric,
    scales_with_degree: bool,
    has_extra_term: bool,
) -> Callable[..., None]:
    """Return the kernel for `run_rounds`, specialized for these parts of an objective.

    In round r, it takes each slice that it claims through one step for each of `learning_rates[r]`.
    The pairs refer to `sources[r]`, and the result is written to `lane_points` and to
    `destinations[r + 1]`. Both indices wrap around, which gives double buffering.

    Each stratum supplies one negative sample, which depends on the seed and the step. If
    `is_relative` is 1, it also depends on the slice, and the strata are offsets from the slice's
    first lane, modulo the number of rows.
    """
    stride = component_count + component_count % 2
    slice_size, force_size = stride * SIMD_WIDTH, component_count * SIMD_WIDTH
    batch_size = max(1, _BATCH_VECTORS // stride)
    direction_count, distance_count = batch_size * slice_size, batch_size * SIMD_WIDTH
    compute_attraction = _combine_formulas(attraction_formulas)
    functions: list[Callable[..., SimdVector]] = [
        *attraction_formulas,
        repulsion_formula,
        output_metric,
    ]

    @kernel(
        writes="scheduler_state lane_points moments destinations",
        cache=all(map(_is_cacheable, functions)),
    )
    def run_steps(
        scheduler_state: Array,
        worker: int,
        max_blocks: int,
        pair_sets: tuple[PairSet, ...],
        sampling: NegativeSampling,
        is_relative: int,
        metric_data: Any,
        term_coefficients: Floats,
        learning_rates: Floats,
        betas: tuple[float, float],
        sources: Floats,
        lane_points: Floats,
        moments: Floats,
        destinations: Floats,
    ) -> None:
        points, others = allocate_scratch(slice_size), allocate_scratch(slice_size)
        directions, distances = allocate_scratch(direction_count), allocate_scratch(distance_count)
        force, slice_count = allocate_scratch(slice_size), len(lane_points)
        strata, fractions, row_count, seed, repulsion_weights, parameter, row_weights = sampling
        slices_per_stream = 1 + slice_count // _RANDOM_STREAM_COUNT
        for _ in range(max_blocks):
            round_index, start, stop = claim_block(scheduler_state, worker)
            if round_index < 0:
                break
            source = sources[round_index % len(sources)]
            destination = destinations[(round_index + 1) % len(destinations)]
            for s in range(start, stop):
                for offset in range(0, force_size, SIMD_WIDTH):
                    store(points, offset, load(lane_points[s], offset))
                    prefetch(lane_points[s], offset + _PREFETCH_SLICES * force_size)
                    prefetch(destination, offset + (s + _PREFETCH_SLICES) * slice_size)
                for offset in range(0, force_size + SIMD_WIDTH, SIMD_WIDTH):
                    prefetch(moments[s], offset + _PREFETCH_SLICES * (force_size + SIMD_WIDTH))
                for step in range(learning_rates.shape[1]):
                    for offset in range(0, force_size, SIMD_WIDTH):
                        store(force, offset, splat(0))

                    # Attraction, along this round's minibatch of each set of pairs.
                    degree = splat(0)
                    for set_index in range(len(pair_sets)):
                        edges, minibatch_count, minibatches, set_weights, set_parameter = pair_sets[
                            set_index
                        ]
                        (offsets, columns, weights), set_weight = edges, set_weights[round_index]
                        segment = minibatches[round_index] * slice_count + s
                        for first in range(offsets[segment], offsets[segment + 1], batch_size):
                            count = min(batch_size, offsets[segment + 1] - first)
                            for i in range(count):
                                prefetch(columns, (first + i + _PREFETCH_LINES) * SIMD_WIDTH)
                                prefetch(weights, (first + i + _PREFETCH_LINES) * SIMD_WIDTH)
                                _gather_points(source, columns, first + i, others, stride)
                                squared = output_metric(
                                    points,
                                    others,
                                    directions,
                                    i * slice_size,
                                    component_count,
                                    metric_data,
                                )
                                store(distances, i * SIMD_WIDTH, squared)
                            for i in range(count):
                                weight = load(weights, (first + i) * SIMD_WIDTH) * minibatch_count
                                if set_index == 0:
                                    degree += weight
                                squared = load(distances, i * SIMD_WIDTH)
                                factor = compute_attraction(set_index, squared, set_parameter)
                                factor = weight * set_weight * factor
                                _accumulate_force(
                                    force, directions, i * slice_size, factor, component_count
                                )

                    # Repulsion, from one negative sample of each stratum.
                    stream = s // slices_per_stream * is_relative
                    state = hash_splitmix64(seed + round_index + step + (stream << 32))
                    row_weight = degree if scales_with_degree else load(row_weights, s * SIMD_WIDTH)
                    weight = row_weight * repulsion_weights[round_index]
                    origin = s * is_relative * SIMD_WIDTH
                    for first in range(0, len(fractions), batch_size):
                        count = min(batch_size, len(fractions) - first)
                        for i in range(count):
                            state, shift = draw_bounded_integer(state, strata[first + i, 1])
                            sample = origin + strata[first + i, 0] + np.int64(shift)
                            sample += row_count * (int(sample < 0) - int(sample >= row_count))
                            prefetch(source, sample * stride + _PREFETCH_SAMPLE_SLICES * slice_size)
                            for c in range(component_count):
                                store(others, c * SIMD_WIDTH, splat(source[np.uint32(sample), c]))
                            squared = output_metric(
                                points,
                                others,
                                directions,
                                i * slice_size,
                                component_count,
                                metric_data,
                            )
                            store(distances, i * SIMD_WIDTH, squared)
                        for i in range(count):
                            squared = load(distances, i * SIMD_WIDTH)
                            factor = (
                                weight
                                * fractions[first + i]
                                * repulsion_formula(squared, parameter)
                            )
                            _accumulate_force(
                                force, directions, i * slice_size, factor, component_count
                            )

                    if has_extra_term:
                        _add_extra_term(force, points, term_coefficients[s], component_count)
                    learning_rate = learning_rates[round_index, step]
                    _apply_adam(points, force, moments[s], learning_rate, betas, component_count)
                for offset in range(0, force_size, SIMD_WIDTH):
                    store(lane_points[s], offset, load(points, offset))
                rows, lanes = destination[s * SIMD_WIDTH :], lane_points[s]
                for c in range(component_count):
                    for lane in range(SIMD_WIDTH):
                        rows[lane, c] = lanes[c, lane]
            finish_block(scheduler_state)

    return run_steps
