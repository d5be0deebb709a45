"""Minimize an `Objective` by Adam, with edge minibatches and stratified negative sampling.

It serves every method whose loss is a sum over pairs of rows. The forces are computed in `kernel`.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from lowdim._core.arrays import Array, Floats, Longs, allocate_aligned_zeros
from lowdim._core.backend import fall_back_to_cpu, get_backend
from lowdim._core.simd import SIMD_WIDTH
from lowdim._core.work_stealing import run_rounds
from lowdim.layout.objective import Objective, StepWeights
from lowdim.layout.sampled.ellpack import (
    SlicedEllpack,
    build_sliced_ellpack,
    order_rows,
    transpose_to_lanes,
)
from lowdim.layout.sampled.kernel import build_step_kernel

MAX_SHORT_RUN_STEPS = 60
"""A run of at most this many steps is too short to average out the noise of sparser sampling."""

# Strata are equally narrow within this fraction of the rows around a slice, and widen
# geometrically beyond it. A smaller fraction spends more samples on the nearest rows.
_NEAR_STRATA_FRACTION = 0.02
# Stratified samples match the accuracy of 2.5 times as many uniform ones, so a long run draws this
# fraction of `Repulsion.sample_count`.
_MIN_SAMPLE_FRACTION = 0.4


def minimize_objective(
    objective: Objective,
    initial_points: Array,
    seed: int,
    *,
    snapshot_steps: Sequence[int] = (),
    report: Callable[[int], object] = int,
) -> list[Floats]:
    """Return the points after each of the ascending `snapshot_steps`, and then the final points.

    `report` receives the number of completed steps. The active backend runs the optimizer if it
    supports `objective`, and the CPU otherwise.
    """
    with fall_back_to_cpu("This objective", not get_backend().supports_objective(objective)):
        return get_backend().run_optimizer(objective, initial_points, seed, snapshot_steps, report)


def supports_objective(objective: Objective) -> bool:
    """Return True: the CPU's kernel is compiled for any objective."""
    return True


def run_optimizer(
    objective: Objective,
    initial_points: Array,
    seed: int,
    snapshot_steps: Sequence[int],
    report: Callable[[int], object],
) -> list[Floats]:
    """Implement `minimize_objective` on the CPU."""
    (row_count, component_count), repulsion = initial_points.shape, objective.repulsion
    step_count = objective.schedule.step_count
    order = order_rows(objective.attractions[0].pairs, initial_points)
    edge_sets = [
        build_sliced_ellpack(attraction.pairs, order, attraction.use_minibatches)
        for attraction in objective.attractions
    ]
    run = _Run(objective, edge_sets, initial_points, seed)
    interval = repulsion.update_interval if repulsion.compute_row_weights else max(step_count, 1)
    update_steps = range(0, step_count, 1 if run.update_term else interval)
    snapshots: list[Floats] = []
    for start, stop in pairwise(sorted({*update_steps, *snapshot_steps, step_count})):
        points = run.buffers[start % 2]
        for _ in range(snapshot_steps.count(start)):
            snapshots.append(edge_sets[0].convert_to_row_order(points, component_count))
        if run.update_term is not None:
            run.update_term(points)
        if repulsion.compute_row_weights is not None and start % interval == 0:
            current_points = points[:row_count, :component_count]
            run.row_weights[:row_count] = repulsion.compute_row_weights(current_points)
        run.run_rounds(range(start, stop), report)
    for _ in range(len(snapshot_steps) + 1 - len(snapshots)):
        points = run.buffers[step_count % 2]
        snapshots.append(edge_sets[0].convert_to_row_order(points, component_count))
    return snapshots


def optimize_query_points(
    objective: Objective,
    edges: SlicedEllpack,
    initial_points: Array,
    fixed_points: Floats,
    negative_count: int,
) -> Floats:
    """Move each of `initial_points` independently among `fixed_points`, and return them.

    `edges` index `fixed_points`, and replace the pairs of the objective's one attraction. The
    negative samples come from the first `negative_count` of those points. Weights and
    the extra term are constant.
    """
    run = _Run(objective, [edges], initial_points, 0, (fixed_points, negative_count))
    run.run_rounds(range(1), int)
    return edges.convert_to_row_order(run.buffers[0], initial_points.shape[1])


class _Run:
    """The kernel and its arguments for one run. All arrays are in lane order.

    Threads synchronize after each round. A round is one step, or all steps if the pairs lead to
    `fixed` points, which come with the number of the first of them that repel.
    """

    def __init__(
        self,
        objective: Objective,
        edge_sets: list[SlicedEllpack],
        initial_points: Array,
        seed: int,
        fixed: tuple[Floats, int] | None = None,
    ) -> None:
        repulsion, schedule, space = objective.repulsion, objective.schedule, objective.output_space
        row_count, component_count = initial_points.shape
        self._slice_count = slice_count = edge_sets[0].slice_count
        points = edge_sets[0].convert_to_lane_order(initial_points)
        lane_points = transpose_to_lanes(points, component_count)
        self.buffers = allocate_aligned_zeros(2 if fixed is None else 1, *points.shape)
        self.buffers[0] = points
        del points
        if fixed is None:
            sources, rates = self.buffers, schedule.compute_learning_rates().reshape(-1, 1)
            strata = _build_strata(row_count, repulsion.sample_count, len(rates), component_count)
        else:
            sources, row_count = pad_columns(fixed[0])[None], fixed[1]
            rates = schedule.compute_learning_rates().reshape(1, -1)
            strata = np.tile([0, row_count], (repulsion.sample_count, 1))
        uses_degree = repulsion.scales_with_degree and repulsion.compute_row_weights is None
        term, state_shape = objective.extra_term, (component_count + 1, SIMD_WIDTH)
        self.row_weights = np.ones(0 if uses_degree else slice_count * SIMD_WIDTH, np.float32)
        coefficients = allocate_aligned_zeros(0 if term is None else slice_count, *state_shape)
        self.update_term = None if term is None else term.bind(edge_sets[0], coefficients)
        pair_sets = tuple(
            (
                edges.arrays,
                edges.minibatch_count,
                _shuffle_minibatches(edges.minibatch_count, len(rates), seed),
                expand_weights(attraction.weight, len(rates)),
                np.float32(attraction.parameter),
            )
            for attraction, edges in zip(objective.attractions, edge_sets, strict=True)
        )
        fractions = (strata[:, 1] / strata[:, 1].sum()).astype(np.float32)
        weights = expand_weights(repulsion.weight, len(rates))
        parameter = np.float32(repulsion.parameter)
        sampling = strata, fractions, row_count, seed, weights, parameter, self.row_weights
        self._arguments: tuple[Any, ...] = (
            *(pair_sets, sampling, int(fixed is None), space.metric_data, coefficients),
            *(rates, (np.float32(schedule.beta1), float(schedule.beta2)), sources, lane_points),
            *(allocate_aligned_zeros(slice_count, *state_shape), self.buffers),
        )
        self._kernel = build_step_kernel(
            component_count,
            tuple(attraction.formula for attraction in objective.attractions),
            repulsion.formula,
            space.metric,
            uses_degree,
            term is not None,
        )
        # A line of edges is a gather, which costs about twice as much as a negative sample.
        edge_work = sum(2 * len(edges.weights) // edges.minibatch_count for edges in edge_sets)
        step_work = edge_work + len(strata) * slice_count
        self._round_work = step_work * rates.shape[1] * (component_count + 6) // 8

    def run_rounds(self, rounds: range, report: Callable[[int], object]) -> None:
        """Run the kernel on all threads."""

        def run_blocks(scheduler_state: Array, worker: int, max_blocks: int) -> None:
            self._kernel(scheduler_state, worker, max_blocks, *self._arguments)

        run_rounds(rounds, self._slice_count, self._round_work, run_blocks, report)


def expand_weights(weights: StepWeights, step_count: int) -> Floats:
    """Return a force's weight in each step."""
    return np.full(step_count, weights, np.float32)


def pad_columns(points: Array) -> Floats:
    """Pad `points` to an even number of columns, since the kernels load two at a time."""
    padded = allocate_aligned_zeros(len(points), points.shape[1] + points.shape[1] % 2)
    padded[:, : points.shape[1]] = points
    return padded


def _build_strata(
    row_count: int, sample_count: int, step_count: int, component_count: int
) -> Longs:
    """Partition the lanes into strata. Return the offset from a slice and the length of each.

    Repulsion varies most among near points, which have near lanes, so strata widen with the
    offset. Only long runs in two dimensions are stratified: in one dimension, fewer samples
    preserve markedly fewer neighbors.
    """
    if component_count != 2 or step_count <= MAX_SHORT_RUN_STEPS:
        return np.tile([-(row_count // 2), row_count], (sample_count, 1))
    count = math.ceil(sample_count * max(MAX_SHORT_RUN_STEPS / step_count, _MIN_SAMPLE_FRACTION))
    scale = max(_NEAR_STRATA_FRACTION * row_count, SIMD_WIDTH)
    offsets = scale * np.sinh(np.linspace(-1, 1, count + 1) * np.arcsinh(row_count / 2 / scale))
    bounds = np.rint(offsets + row_count / 2).astype(np.int64)
    starts = bounds[:-1] - row_count // 2 + min(row_count, SIMD_WIDTH) // 2
    return np.column_stack([starts, np.diff(bounds)])


def _shuffle_minibatches(minibatch_count: int, round_count: int, seed: int) -> Longs:
    """Return the edge minibatch of each round: a new permutation for each pass over the edges.

    The two directions of an edge can lie in different minibatches. In a fixed order its ends
    would overshoot each other alternately, and so drift out of the embedding in a straight line.
    """
    passes = np.tile(np.arange(minibatch_count), (round_count // minibatch_count + 1, 1))
    return np.random.default_rng(seed).permuted(passes, axis=1).ravel()
