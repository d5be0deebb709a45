"""t-SNE's optimizer. Repulsion comes from a mesh or from all pairs, and a step is a CUDA graph."""

from functools import partial
from typing import Any

import cupy as cp
import numpy as np
from cupy import log
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Floats, compute_prefix_sum
from lowdim.cuda.graph import Edges
from lowdim.cuda.launch import (
    CapturedStep,
    DeviceArray,
    device_function,
    float32,
    get_thread_index,
    int32,
    kernel,
)
from lowdim.cuda.memory import download, upload
from lowdim.cuda.particle_mesh import ParticleMesh, choose_mesh_shape
from lowdim.cuda.reduction import reduce_pairs
from lowdim.cuda.sampled import (
    EDGE_LANE_COUNT,
    locate_component_pair,
    subtract_points,
    sum_edge_lanes,
)
from lowdim.layout.sampled.optimizer import pad_columns
from lowdim.layout.tsne import gradient, optimizer, pruning

_PAIRS_PER_NODE = 200  # About as many pairs as cost the same as a mesh node and its FFTs.
_FLOAT32_TERM_COUNT = 256  # Terms that are added in float32 before they join the float64 sum.
_count_row = device_function(pruning.count_strong_edges)
_copy_row = device_function(pruning.copy_strong_edges)
_compute_next_step = device_function(optimizer.compute_next_step)


@kernel
def _count_strong_edges(
    count: int,
    starts: DeviceArray,
    weights: DeviceArray,
    min_weight: float,
    counts: DeviceArray,
    factors: DeviceArray,
) -> None:
    i = get_thread_index()
    if i < count:
        _count_row(i, starts, weights, min_weight, counts, factors)


@kernel
def _copy_strong_edges(
    count: int,
    starts: DeviceArray,
    columns: DeviceArray,
    weights: DeviceArray,
    min_weight: float,
    factors: DeviceArray,
    new_starts: DeviceArray,
    new_columns: DeviceArray,
    new_weights: DeviceArray,
) -> None:
    i = get_thread_index()
    if i < count:
        _copy_row(
            i, starts, columns, weights, min_weight, factors, new_starts, new_columns, new_weights
        )


@kernel
def _compute_attraction(
    count: int,
    starts: DeviceArray,
    columns: DeviceArray,
    weights: DeviceArray,
    points: DeviceArray,
    partial_forces: DeviceArray,
) -> None:
    t = get_thread_index()
    if t < count:
        (i, first), lane = locate_component_pair(t // EDGE_LANE_COUNT, points), t % EDGE_LANE_COUNT
        force_x, force_y = 0.0, 0.0
        for edge in range(starts[i] + lane, starts[i + 1], EDGE_LANE_COUNT):
            x, y, squared = subtract_points(points, i, columns[edge], first)
            factor = weights[edge] / (1 + squared)
            force_x, force_y = force_x - factor * x, force_y - factor * y
        partial_forces[i, lane, first], partial_forces[i, lane, first + 1] = force_x, force_y


@kernel
def _compute_exact_repulsion(
    count: int, points: DeviceArray, repulsion: DeviceArray, q_sums: DeviceArray
) -> None:
    t = get_thread_index()
    if t < count:
        (i, first), row_count = locate_component_pair(t, points), int32(len(points))
        force_x, force_y, total = 0.0, 0.0, np.float64(0)
        for start in range(0, row_count, _FLOAT32_TERM_COUNT):
            subtotal = 0.0
            for j in range(start, min(start + _FLOAT32_TERM_COUNT, row_count)):
                x, y, squared = subtract_points(points, i, j, first)
                q = 1 / (1 + squared) if j != i else 0.0
                force_x, force_y = force_x + q * q * x, force_y + q * q * y
                subtotal += q
            total += subtotal
        repulsion[i, first], repulsion[i, first + 1] = force_x, force_y
        if first == 0:
            q_sums[i] = total


@kernel
def _update_points(
    count: int,
    partial_attraction: DeviceArray,
    repulsion: DeviceArray,
    z_parts: DeviceArray,
    parameters: DeviceArray,
    gains: DeviceArray,
    velocity: DeviceArray,
    points: DeviceArray,
    squared_forces: DeviceArray,
) -> None:
    t = get_thread_index()
    if t < count:
        i, c = t // int32(points.shape[1]), t % int32(points.shape[1])
        weight = float32(len(points)) / max(float32(z_parts[0] + z_parts[1]), 1e-12)
        force = parameters[0] * sum_edge_lanes(partial_attraction, i, c) + weight * repulsion[i, c]
        gain, step = _compute_next_step(
            force, gains[i, c], velocity[i, c], parameters[1], parameters[2]
        )
        gains[i, c], velocity[i, c], squared_forces[i, c] = gain, step, force * force
        points[i, c] += step


@kernel
def _compute_kl_terms(
    count: int,
    starts: DeviceArray,
    columns: DeviceArray,
    weights: DeviceArray,
    points: DeviceArray,
    terms: DeviceArray,
) -> None:
    i = get_thread_index()
    if i < count:
        mass, total = 0.0, 0.0
        for edge in range(starts[i], starts[i + 1]):
            squared = subtract_points(points, i, columns[edge], 0)[2]
            mass += weights[edge]
            total += weights[edge] * log(weights[edge] * (1 + squared))
        terms[i, 0], terms[i, 1] = mass, total


def _compute_forces(
    edges: Edges,
    mesh: ParticleMesh | None,
    points: DeviceArray,
    forces: tuple[DeviceArray, DeviceArray],
) -> DeviceArray:
    """Set the attraction and the repulsion. Return two numbers that add up to Z."""
    (attraction, repulsion), q_sums = forces, cp.empty(len(points), np.float32)
    _compute_attraction(attraction.size // 2, *edges.arrays, points, attraction)
    if mesh is None:
        _compute_exact_repulsion(points.size // 2, points, repulsion, q_sums)
    else:
        mesh.compute_repulsion(points, repulsion, q_sums)
    return reduce_pairs(q_sums).sums


def _run_step(
    edges: Edges,
    mesh: ParticleMesh | None,
    points: DeviceArray,
    forces: tuple[DeviceArray, DeviceArray],
    state: tuple[DeviceArray, ...],
    squared_forces: DeviceArray,
) -> None:
    z_parts = _compute_forces(edges, mesh, points, forces)
    _update_points(points.size, *forces, z_parts, *state, points, squared_forces)


class TsneOptimizer:
    """Implement `Backend.TsneOptimizer`, without Barnes-Hut."""

    def __init__(
        self, graph: csr_matrix, initial_embedding: Array, options: optimizer.TsneOptions
    ) -> None:
        (self.row_count, self.component_count), self.edges = (
            initial_embedding.shape,
            Edges.from_csr(graph),
        )
        self.embedding = upload(pad_columns(initial_embedding))
        shape = self.embedding.shape
        self.attraction = cp.empty((self.row_count, EDGE_LANE_COUNT, shape[1]), np.float32)
        self.repulsion, self.squared_forces = (cp.zeros(shape, np.float32) for _ in range(2))
        self.may_use_mesh = gradient.uses_mesh(options.method, self.row_count, self.component_count)
        self.mesh: ParticleMesh | None = None

    def start_stage(self, min_weight: float) -> None:
        edges, shape = self.edges, self.embedding.shape
        counts, factors = cp.empty(self.row_count, np.int32), cp.empty(self.row_count, np.float32)
        _count_strong_edges(
            self.row_count, edges.starts, edges.weights, float(min_weight), counts, factors
        )
        starts = compute_prefix_sum(download(counts))
        columns, weights = (cp.empty(int(starts[-1]), dtype) for dtype in (np.int32, np.float32))
        self.strong_edges = Edges(upload(starts), columns, weights)
        _copy_strong_edges(
            self.row_count, *edges.arrays, float(min_weight), factors, *self.strong_edges.arrays
        )
        gains, velocity = upload(np.ones(shape, np.float32)), cp.zeros(shape, np.float32)
        self.state = cp.empty(3, np.float32), gains, velocity
        self.step: CapturedStep | None = None

    def _resize_mesh(self) -> None:
        """Choose between a mesh and all pairs for the embedding's current extent."""
        shape = (
            choose_mesh_shape(self.embedding, self.component_count) if self.may_use_mesh else None
        )
        if shape is not None and shape[0] * shape[1] * _PAIRS_PER_NODE > self.row_count**2:
            shape = None
        if shape != (self.mesh and self.mesh.shape):
            self.mesh, self.step = None if shape is None else ParticleMesh(shape), None

    def _get_force_arguments(self) -> tuple[Edges, ParticleMesh | None, DeviceArray, Any]:
        return self.strong_edges, self.mesh, self.embedding, (self.attraction, self.repulsion)

    def compute_forces(self, precise: bool = False) -> float:
        self._resize_mesh()
        return max(float(_compute_forces(*self._get_force_arguments()).get().sum()), 1e-12)

    def run_steps(self, count: int, exaggeration: float, rate: float, momentum: float) -> float:
        self._resize_mesh()
        if self.step is None:
            arguments = (*self._get_force_arguments(), self.state, self.squared_forces)
            self.step = CapturedStep(partial(_run_step, *arguments))
        self.state[0].set(np.array([exaggeration, rate, momentum], np.float32))
        for _ in range(count):
            self.step()
        return float(reduce_pairs(self.squared_forces).sums.get().sum())

    def get_embedding(self) -> Floats:
        return np.ascontiguousarray(download(self.embedding)[:, : self.component_count])

    def compute_edge_sums(self) -> tuple[float, float]:
        terms = cp.empty((self.row_count, 2), np.float32)
        _compute_kl_terms(self.row_count, *self.edges.arrays, self.embedding, terms)
        mass, total = reduce_pairs(terms).sums.get()
        return float(mass), float(total)
