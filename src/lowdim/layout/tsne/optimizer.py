"""t-SNE's gradient descent with momentum and per-coordinate gains (van der Maaten and Hinton 2008).

It has an early and a late stage, each with its own exaggeration. Unlike the paper's, it prunes the
weakest edges, restarts the momentum of coordinates that overshoot, and recovers from a collapse.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Floats
from lowdim._core.backend import TsneStepper, fall_back_to_cpu, get_backend
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.progress import report_progress
from lowdim.layout.initialization.methods import fit_to_radius
from lowdim.layout.sampled.ellpack import SlicedEllpack, build_sliced_ellpack
from lowdim.layout.tsne.gradient import TsneGradient, compute_edge_sums
from lowdim.layout.tsne.pruning import prune_edges

_MAX_GPU_EXACT_ROWS = 250_000  # Beyond these, all pairs on a GPU cost more than a tree on the CPU.
_CHECK_INTERVAL = 50  # Steps between convergence checks, as in scikit-learn. Each reads all edges.
# A GPU synchronizes and resizes its mesh once per call. It must divide `_CHECK_INTERVAL`.
_STEPS_PER_CALL = 10
_MOMENTA = (0.8, 0.9)  # Of each stage. More momentum needs fewer steps, but overshoots more.
_MIN_GAIN = 0.01  # As in scikit-learn. It lets a coordinate that oscillated speed up again.
_MAX_STEP_LENGTH = 5.0  # A few kernel widths. Longer steps would eject points from their cluster.
# A coordinate that moves against its force faster than this loses its momentum. Otherwise a hub in
# a dense cluster, whose steps overshoot, travels ten times as far and is left outside.
_RESTART_SPEED = 2.0
# Under a late exaggeration the hubs of a tight cluster oscillate, and would end outside it. The
# last steps damp that, with a lower momentum and a fraction of the learning rate.
_DAMPED_STEPS, _DAMPED_MOMENTUM, _DAMPED_RATE_FACTOR = 30, 0.5, 0.25
# Each stage prunes the edges below its weight, which is for perplexity 30. Higher values make a
# step cheaper and the gradient less exact; the early stage only has to form the clusters.
_MIN_EDGE_WEIGHTS = (0.008, 0.0005)
# Far above float32's resolution at the embedding's size, and far below the kernel's width of 1.
_PERTURBATION_RADIUS = 1e-3
# Below the first radius the forces are linear, so an embedding that shrinks there never stops.
# Below the second, a small gradient or a flat divergence only reflects the embedding's size.
_COLLAPSED_RADIUS, _EXPANDED_RADIUS = 0.01, 1.0


@dataclass(frozen=True)
class TsneOptions:
    """The validated parameters of `lowdim.TSNE`. A pair holds the early and the late stage's."""

    step_counts: tuple[int, int]
    exaggerations: tuple[float, float]
    learning_rates: tuple[float, float]
    method: str = "auto"
    angle: float = 0.5
    n_iter_without_progress: int = 300
    min_grad_norm: float = 1e-7


@inline_in_kernel
def compute_next_step(
    force: Any, gain: Any, velocity: Any, learning_rate: Any, momentum: Any
) -> tuple[Any, Any]:
    """Return a coordinate's new gain and velocity. It is compiled for the GPU as well."""
    min_gain, max_step = np.float32(_MIN_GAIN), np.float32(_MAX_STEP_LENGTH)
    gain = gain + np.float32(0.2) if force * velocity > 0 else gain * np.float32(0.8)
    gain = gain if gain > min_gain else min_gain
    is_overshooting = force * velocity < 0 and velocity * velocity > np.float32(_RESTART_SPEED**2)
    velocity = np.float32(0) if is_overshooting else velocity
    step = momentum * velocity + learning_rate * gain * force
    step = step if step < max_step else max_step
    return gain, step if step > -max_step else -max_step


@kernel(writes="gains velocity points", fastmath=True)
def _update_points(
    attraction: Floats,
    repulsion: Floats,
    parameters: Floats,
    gains: Floats,
    velocity: Floats,
    points: Floats,
) -> float:
    """Move each coordinate by one step, and return the squared norm of the force."""
    exaggeration, repulsion_weight = parameters[0], parameters[1]
    learning_rate, momentum = parameters[2], parameters[3]
    squared_norm = np.float32(0)
    for i in range(len(points)):
        force = exaggeration * attraction[i] + repulsion_weight * repulsion[i]
        gain, step = compute_next_step(force, gains[i], velocity[i], learning_rate, momentum)
        gains[i], velocity[i] = gain, step
        points[i] += step
        squared_norm += force * force
    return float(squared_norm)


class TsneOptimizer:
    """The state of the gradient descent on the CPU. A backend supplies a class like it."""

    def __init__(self, graph: csr_matrix, initial_embedding: Array, options: TsneOptions) -> None:
        self._graph, self._options = graph, options
        self._initial_embedding = np.asarray(initial_embedding, np.float32)
        self._edges: SlicedEllpack | None = None

    def start_stage(self, min_weight: float) -> None:
        """Prune the edges below `min_weight`, and reset the gains and the velocity."""
        embedding, options = self.get_embedding(), self._options
        row_count, component_count = embedding.shape
        self._edges = build_sliced_ellpack(prune_edges(self._graph, min_weight))
        self._gradient = TsneGradient(self._edges, component_count, options.method, options.angle)
        self._points = self._edges.convert_to_lane_order(embedding)
        arrays = (self._gradient.attraction, self._gradient.repulsion, self._points)
        self._flat_views = [array[:row_count].reshape(-1) for array in arrays]
        self._gains = np.ones_like(self._flat_views[0])
        self._velocity = np.zeros_like(self._gains)

    def compute_forces(self, precise: bool = False) -> float:
        """Update the forces, and return Z."""
        self._gradient.compute_forces(self._points, precise)
        return self._gradient.q_sum

    def run_steps(self, count: int, exaggeration: float, rate: float, momentum: float) -> float:
        """Take `count` steps at the learning `rate`; return the last force's squared norm."""
        (attraction, repulsion, points), squared_norm = self._flat_views, 0.0
        for _ in range(count):
            repulsion_weight = len(self._initial_embedding) / self.compute_forces()
            parameters = np.array([exaggeration, repulsion_weight, rate, momentum], np.float32)
            squared_norm = _update_points(
                attraction, repulsion, parameters, self._gains, self._velocity, points
            )
        return squared_norm

    def get_embedding(self) -> Floats:
        """Return the current points, in row order."""
        if self._edges is None:
            return self._initial_embedding
        return self._edges.convert_to_row_order(self._points, self._initial_embedding.shape[1])

    def compute_edge_sums(self) -> tuple[float, float]:
        """Return the sums of p and of p log(p / q) over all edges, including the pruned ones."""
        return compute_edge_sums(self._graph, self.get_embedding())


def _compute_divergence(optimizer: TsneStepper, precise: bool = False) -> float:
    q_sum = optimizer.compute_forces(precise)
    p_sum, log_ratio_sum = optimizer.compute_edge_sums()
    return float(log_ratio_sum / p_sum + np.log(q_sum / p_sum)) if p_sum else 0.0


def optimize_tsne(
    graph: csr_matrix, initial_embedding: Array, perplexity: float, options: TsneOptions
) -> tuple[Floats, float, int]:
    """Embed a graph whose rows sum to about 1. Return the points, their KL and the step count."""
    row_count, component_count = initial_embedding.shape
    needs_tree = options.method == "barnes_hut" or (
        options.method == "auto" and component_count > 2 and row_count > _MAX_GPU_EXACT_ROWS
    )
    with fall_back_to_cpu("Barnes-Hut", needs_tree):
        points, early_steps = np.asarray(initial_embedding, np.float32), 0
        if options.step_counts[0]:
            optimizer, early_steps = _run_stage(graph, points, perplexity, options, 0)
            points = _perturb_embedding(optimizer.get_embedding(), initial_embedding)
            del optimizer
        optimizer, late_steps = _run_stage(graph, points, perplexity, options, 1)
        points = optimizer.get_embedding()
        divergence = _compute_divergence(optimizer, precise=True)
        return points - points.mean(axis=0), divergence, early_steps + late_steps


def _perturb_embedding(points: Floats, initial_embedding: Array) -> Floats:
    """Center `points`, and add a small multiple of `initial_embedding`.

    Exaggeration contracts whatever has no clusters of its own: a cluster, an axis or the whole
    embedding, down to rounding error. These expand again from their initial coordinates.
    """
    return points - points.mean(axis=0) + fit_to_radius(initial_embedding, _PERTURBATION_RADIUS)


def _compute_radius(points: Floats) -> float:
    """Return the root mean square distance from the centroid, on a strided sample."""
    return math.sqrt(points[:: 1 + len(points) // 4096].var(axis=0, dtype=np.float64).sum())


def _run_stage(
    graph: csr_matrix, points: Floats, perplexity: float, options: TsneOptions, stage: int
) -> tuple[TsneStepper, int]:
    """Run the early (0) or the late (1) `stage` from `points`. Return its state and step count.

    If the late exaggeration contracts the whole embedding, the remaining steps restart from
    `points` with a lower one. Only the late stage stops early, and only once it has expanded.
    """

    def create_optimizer() -> TsneStepper:
        optimizer = get_backend().TsneOptimizer(graph, points, options)
        min_weight = 0 if options.method == "exact" else _MIN_EDGE_WEIGHTS[stage] * 30 / perplexity
        optimizer.start_stage(min_weight)
        return optimizer

    row_count, step_count = len(points), options.step_counts[stage]
    exaggeration, max_stalled_steps = options.exaggerations[stage], options.n_iter_without_progress
    may_stall = step_count > max_stalled_steps + _CHECK_INTERVAL
    optimizer, radius = create_optimizer(), _compute_radius(points)
    best_divergence, best_step = np.inf, 0
    for start in range(0, step_count, _STEPS_PER_CALL):
        may_stop = stage == 1 and radius >= _EXPANDED_RADIUS
        if may_stop and may_stall and start % _CHECK_INTERVAL == 0:
            if (divergence := _compute_divergence(optimizer)) < best_divergence:
                best_divergence, best_step = divergence, start
            if start - best_step > max(max_stalled_steps, _CHECK_INTERVAL):
                return optimizer, start
        stop = min(start + _STEPS_PER_CALL, step_count)
        rate, momentum = 4 * options.learning_rates[stage] / row_count, _MOMENTA[stage]
        is_ending = step_count - stop < min(_DAMPED_STEPS, step_count // 4)
        if stage == 1 and exaggeration > 1 and is_ending:
            rate, momentum = rate * _DAMPED_RATE_FACTOR, _DAMPED_MOMENTUM
        squared_norm = optimizer.run_steps(stop - start, exaggeration, rate, momentum)
        report_progress((stage * options.step_counts[0] + stop) / sum(options.step_counts))
        if may_stop and 4 / row_count * math.sqrt(squared_norm) < options.min_grad_norm:
            return optimizer, stop
        if stage == 1 and stop % _CHECK_INTERVAL == 0:
            previous_radius, radius = radius, _compute_radius(optimizer.get_embedding())
            if radius < min(previous_radius, _COLLAPSED_RADIUS):
                del optimizer
                optimizer, radius = create_optimizer(), _compute_radius(points)
                best_divergence = np.inf
                exaggeration = min(exaggeration / 2, math.sqrt(exaggeration))
    return optimizer, step_count
