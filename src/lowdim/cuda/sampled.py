"""The sampled optimizer on the GPU, for UMAP's objective and any other that it supports.

One step is a CUDA graph of two kernels. Unlike the CPU's, it applies every edge in every step and
draws uniform negative samples, which estimates the same forces without minibatches or strata.

A kernel cannot keep an array in registers, so a thread sums the force along two components, and an
embedding with more has several threads for each point.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import cupy as cp
import numpy as np
from cupy import sqrt

from lowdim._core.arrays import Array, Floats
from lowdim._core.rng import draw_bounded_integer, hash_splitmix64
from lowdim.cuda.graph import Edges
from lowdim.cuda.launch import (
    CapturedStep,
    DeviceArray,
    device_function,
    get_thread_index,
    int32,
    kernel,
)
from lowdim.cuda.memory import download, upload
from lowdim.layout.objective import Formula, Objective
from lowdim.layout.sampled.optimizer import expand_weights, pad_columns
from lowdim.layout.sampled.output_metrics import measure_euclidean

EDGE_LANE_COUNT = 4
"""Threads that share a point's edges. More shorten a hub's loop, and add partial sums to store."""

# Points that draw the same negative samples, and so load them together. More correlate the noise.
_SHARED_NEGATIVES = 16
# Edges between synchronizations, at which Ctrl-C and the progress bar act: about 50 ms.
_EDGES_PER_SYNCHRONIZATION = 2_000_000_000
_hash, _draw_integer = device_function(hash_splitmix64), device_function(draw_bounded_integer)


@device_function
def locate_component_pair(t: int, points: DeviceArray) -> tuple[Any, Any]:
    """Return the point of work item `t`, and the first of its two components."""
    pair_count = int32(points.shape[1]) >> 1
    return t // pair_count, t % pair_count * 2


@device_function
def subtract_points(points: DeviceArray, i: int, j: int, first: int) -> tuple[Any, Any, Any]:
    """Return two components of point `i` minus point `j`, and their full squared distance."""
    column_count = int32(points.shape[1])
    x, y = points[i, first] - points[j, first], points[i, first + 1] - points[j, first + 1]
    squared = x * x + y * y
    for c in range(first + 2, first + column_count):
        column = c if c < column_count else c - column_count
        difference = points[i, column] - points[j, column]
        squared += difference * difference
    return x, y, squared


@device_function
def sum_edge_lanes(partial_forces: DeviceArray, i: int, c: int) -> Any:
    """Return component `c` of the force on point `i`."""
    total = 0.0
    for lane in range(EDGE_LANE_COUNT):
        total += partial_forces[i, lane, c]
    return total


@kernel
def _sum_degrees(
    count: int, starts: DeviceArray, weights: DeviceArray, degrees: DeviceArray
) -> None:
    i = get_thread_index()
    if i < count:
        degree = 0.0
        for edge in range(starts[i], starts[i + 1]):
            degree += weights[edge]
        degrees[i] = degree


@functools.lru_cache(maxsize=64)
def _build_force_kernel(attraction: Formula, repulsion: Formula) -> Callable[..., None]:
    """Return the kernel that sums an objective's forces, with its formulas compiled in."""
    compute_attraction, compute_repulsion = device_function(attraction), device_function(repulsion)

    @kernel
    def _compute_forces(
        count: int,
        starts: DeviceArray,
        columns: DeviceArray,
        weights: DeviceArray,
        row_weights: DeviceArray,
        points: DeviceArray,
        attraction_parameter: float,
        repulsion_parameter: float,
        attraction_weights: DeviceArray,
        repulsion_weights: DeviceArray,
        sample_count: int,
        seed: Any,
        step_counter: DeviceArray,
        partial_forces: DeviceArray,
    ) -> None:
        t, step = get_thread_index(), step_counter[0]
        if t >= count:
            return
        if t == 0:
            step_counter[1] = step
        (i, first), lane = locate_component_pair(t // EDGE_LANE_COUNT, points), t % EDGE_LANE_COUNT
        force_x, force_y = 0.0, 0.0
        for edge in range(starts[i] + lane, starts[i + 1], EDGE_LANE_COUNT):
            x, y, squared = subtract_points(points, i, columns[edge], first)
            factor = weights[edge] * compute_attraction(squared, attraction_parameter)
            force_x, force_y = force_x + factor * x, force_y + factor * y
        force_x, force_y = force_x * attraction_weights[step], force_y * attraction_weights[step]
        stream = np.int64(i // _SHARED_NEGATIVES * EDGE_LANE_COUNT + lane)
        state, weight = (
            _hash(seed + step + (stream << 32)),
            row_weights[i] * repulsion_weights[step],
        )
        for _ in range(lane, sample_count, EDGE_LANE_COUNT):
            state, sample = _draw_integer(state, int32(len(points)))
            x, y, squared = subtract_points(points, i, int32(sample), first)
            factor = weight * compute_repulsion(squared, repulsion_parameter)
            force_x, force_y = force_x + factor * x, force_y + factor * y
        partial_forces[i, lane, first], partial_forces[i, lane, first + 1] = force_x, force_y

    return _compute_forces


@kernel
def _apply_adam(
    count: int,
    partial_forces: DeviceArray,
    learning_rates: DeviceArray,
    beta1: float,
    beta2: float,
    beta2_complement: float,
    step_counter: DeviceArray,
    second_moments: DeviceArray,
    first_moments: DeviceArray,
    points: DeviceArray,
) -> None:
    """Each kernel of a step reads one element of `step_counter`, and writes the other's."""
    i, step = get_thread_index(), step_counter[1]
    if i >= count:
        return
    if i == 0:
        step_counter[0] = step + 1
    squared = 0.0
    for c in range(int32(points.shape[1])):
        force = sum_edge_lanes(partial_forces, i, c)
        first_moments[i, c] = beta1 * first_moments[i, c] + (1 - beta1) * force
        squared += force * force
    second_moments[i] = beta2 * second_moments[i] + beta2_complement * squared + 1e-30
    step_size = learning_rates[step] / sqrt(second_moments[i])
    for c in range(int32(points.shape[1])):
        points[i, c] += step_size * first_moments[i, c]


def supports_objective(objective: Objective) -> bool:
    """Return whether `run_optimizer` implements every part of `objective`."""
    return (
        len(objective.attractions) == 1
        and objective.repulsion.compute_row_weights is None
        and objective.extra_term is None
        and objective.output_space.metric is measure_euclidean
    )


def run_optimizer(
    objective: Objective,
    initial_points: Array,
    seed: int,
    snapshot_steps: Sequence[int],
    report: Callable[[int], object],
) -> list[Floats]:
    """Implement `minimize_objective` on the GPU, for an objective that it supports."""
    if not supports_objective(objective):
        raise NotImplementedError(
            "The CUDA optimizer needs an objective with one attraction in Euclidean space, and "
            "without extra_term or compute_row_weights."
        )
    (attraction,), repulsion = objective.attractions, objective.repulsion
    schedule, step_count = objective.schedule, objective.schedule.step_count
    edges, points = Edges.from_csr(attraction.pairs), upload(pad_columns(initial_points))
    row_count, column_count = points.shape
    row_weights, step_counter = cp.full(row_count, 1, np.float32), cp.zeros(2, np.int32)
    if repulsion.scales_with_degree:
        _sum_degrees(row_count, edges.starts, edges.weights, row_weights)
    forces = cp.empty((row_count, EDGE_LANE_COUNT, column_count), np.float32)
    moments = cp.zeros(row_count, np.float32), cp.zeros(points.shape, np.float32)
    betas = float(schedule.beta1), float(schedule.beta2), 1 - float(schedule.beta2)
    learning_rates, sample_count = upload(schedule.compute_learning_rates()), repulsion.sample_count
    compute_forces = _build_force_kernel(attraction.formula, repulsion.formula)
    force_inputs = (
        *(*edges.arrays, row_weights, points),
        *(float(attraction.parameter), float(repulsion.parameter)),
        upload(expand_weights(attraction.weight, step_count)),
        upload(expand_weights(repulsion.weight, step_count) / np.float32(sample_count)),
        *(int(sample_count), np.int64(seed)),
    )

    @CapturedStep
    def run_step() -> None:
        compute_forces(forces.size // 2, *force_inputs, step_counter, forces)
        _apply_adam(row_count, forces, learning_rates, *betas, step_counter, *moments, points)

    def download_points() -> Floats:
        return np.ascontiguousarray(download(points)[:, : initial_points.shape[1]])

    step_work = column_count * (edges.weights.size + sample_count * row_count)
    interval = max(1, _EDGES_PER_SYNCHRONIZATION // step_work)
    snapshots: list[Floats] = []
    for step in range(step_count):
        snapshots += [download_points() for _ in range(snapshot_steps.count(step))]
        run_step()
        if (step + 1) % interval == 0:
            cp.cuda.get_current_stream().synchronize()
            report(step + 1)
    return snapshots + [download_points() for _ in range(len(snapshot_steps) + 1 - len(snapshots))]
