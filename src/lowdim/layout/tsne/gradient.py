r"""The gradient of t-SNE's Kullback-Leibler divergence (van der Maaten and Hinton 2008).

.. math:: \frac{\partial KL}{\partial y_i} = 4 \sum_j (p_{ij} q_{ij} - q_{ij}^2 / Z) (y_i - y_j),
    \quad q_{ij} = 1 / (1 + |y_i - y_j|^2), \quad Z = \sum_{i \ne j} q_{ij}

The attraction is summed over the edges. The repulsion is summed over all pairs, by `particle_mesh`
where that is accurate and cheap, and otherwise by `barnes_hut`.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Floats, Ints, Longs
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, allocate_scratch, gather_pairs, load, splat, store
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.layout.sampled.ellpack import SlicedEllpack
from lowdim.layout.tsne.barnes_hut import RepulsionTree
from lowdim.layout.tsne.particle_mesh import ParticleMesh

_MAX_EXACT_ROWS = 2000  # Up to here, all pairs cost about as little as the FFTs of a mesh.
_MAX_NODES_PER_POINT = 10  # A finer mesh costs more than a tree.
# Steps between rebuilds of the tree. An old partition stays accurate, since the nodes' statistics
# are updated, but its nodes overlap more and cost more visits.
_TREE_REBUILD_INTERVAL = 25
_PRECISE_ANGLE = 0.2  # For the reported divergence, which is computed once.
_BLOCK_LINES = 1 << 14  # Lines of edges per parallel task, to amortize its overhead.


@functools.cache
def _build_attraction_kernel(stride: int) -> Callable[..., None]:
    size = stride * SIMD_WIDTH

    @kernel(writes="attraction")
    def compute_attraction(
        start: int,
        stop: int,
        offsets: Longs,
        column_indices: Ints,
        weights: Floats,
        points: Floats,
        attraction: Floats,
    ) -> None:
        lanes, differences = allocate_scratch(size), allocate_scratch(size)
        sums = allocate_scratch(size)
        for s in range(start, stop):
            for c in range(stride):
                store(sums, c * SIMD_WIDTH, splat(0))
                for lane in range(SIMD_WIDTH):
                    lanes[c * SIMD_WIDTH + lane] = points[s * SIMD_WIDTH + lane, c]
            for line in range(offsets[s], offsets[s + 1]):
                inverse_q = splat(1)
                for c in range(0, stride, 2):
                    x, y = gather_pairs(points, stride, c, column_indices, line * SIMD_WIDTH)
                    x, y = x - load(lanes, c * SIMD_WIDTH), y - load(lanes, (c + 1) * SIMD_WIDTH)
                    store(differences, c * SIMD_WIDTH, x)
                    store(differences, (c + 1) * SIMD_WIDTH, y)
                    inverse_q += x * x + y * y
                factor = load(weights, line * SIMD_WIDTH) / inverse_q
                for offset in range(0, size, SIMD_WIDTH):
                    store(sums, offset, load(sums, offset) + factor * load(differences, offset))
            for c in range(stride):
                for lane in range(SIMD_WIDTH):
                    attraction[s * SIMD_WIDTH + lane, c] = sums[c * SIMD_WIDTH + lane]

    return compute_attraction


def uses_mesh(method: str, row_count: int, component_count: int) -> bool:
    """Return whether the repulsion comes from a mesh, as long as that stays small enough."""
    return method == "auto" and row_count > _MAX_EXACT_ROWS and component_count <= 2


class TsneGradient:
    """The `attraction`, the `repulsion` and its normalization `q_sum`, which is Z.

    Points and forces are in the lane order of `edges`, with an even number of columns.
    """

    def __init__(
        self, edges: SlicedEllpack, component_count: int, method: str, angle: float
    ) -> None:
        self._edges, self._component_count, row_count = edges, component_count, len(edges.order)
        is_exact = method == "exact" or (method == "auto" and row_count <= _MAX_EXACT_ROWS)
        self._angle, self._tree_steps = 0.0 if is_exact else angle, 0
        has_mesh = uses_mesh(method, row_count, component_count)
        self._mesh = ParticleMesh(component_count) if has_mesh else None
        self._tree: RepulsionTree | None = None
        shape = (2, edges.slice_count * SIMD_WIDTH, component_count + component_count % 2)
        self.attraction, self.repulsion = np.zeros(shape, np.float32)
        self.q_sum = 1.0

    def compute_forces(self, points: Floats, precise: bool = False) -> None:
        """Update the three attributes. From a `precise` call on, a tree has a smaller angle."""
        if precise:
            self._angle, self._tree = min(self._angle, _PRECISE_ANGLE), None
        edges, slice_count = self._edges, self._edges.slice_count
        row_points = points[: len(edges.order)]
        compute_attraction = _build_attraction_kernel(points.shape[1])
        block_size = max(1, slice_count * _BLOCK_LINES // max(len(edges.weights), 1))
        is_rebuild_due = self._tree_steps % _TREE_REBUILD_INTERVAL == 0
        mesh = self._prepare_mesh(row_points, is_rebuild_due)

        def run_tasks(first_task: int, stop_task: int) -> None:
            """Task 0 is the mesh, which is serial and so overlaps with the attraction."""
            for task in range(first_task, stop_task):
                if task:
                    start, stop = (task - 1) * block_size, min(task * block_size, slice_count)
                    compute_attraction(start, stop, *edges.arrays, points, self.attraction)
                elif mesh is not None:
                    self.q_sum = mesh.compute_repulsion(row_points, self.repulsion)

        is_parallel = mesh is not None or slice_count > block_size
        run_parallel_blocks(1 + -(-slice_count // block_size), 1 if is_parallel else 2, run_tasks)
        if mesh is not None and mesh.is_accurate:
            self._tree_steps = 0
        else:
            if self._tree is None or (self._angle and is_rebuild_due):
                self._tree = RepulsionTree(row_points, self._component_count, self._angle)
            self.q_sum = self._tree.compute_repulsion(row_points, self.repulsion)
            self._tree_steps += 1
        self.q_sum = max(self.q_sum, 1e-12)

    def _prepare_mesh(self, points: Floats, retry_inaccurate: bool) -> ParticleMesh | None:
        """Return the mesh, resized for `points`, or None if this step must use the tree."""
        mesh = self._mesh
        if mesh is None or not (mesh.is_accurate or retry_inaccurate):
            return None
        return mesh if mesh.resize(points) <= _MAX_NODES_PER_POINT * len(points) else None


def compute_edge_sums(graph: csr_matrix, points: Floats) -> tuple[float, float]:
    """Return the sums of p and of p log(p / q) over all edges, for the unnormalized q."""
    block_sums: dict[int, float] = {}
    points = np.asfortranarray(points)

    def sum_block(start: int, stop: int) -> None:
        edges = slice(*graph.indptr[[start, stop]])
        degrees, p = np.diff(graph.indptr[start : stop + 1]), graph.data[edges]
        inverse_q = np.ones(len(p), np.float32)
        for axis in points.T:
            sources = np.repeat(axis[start:stop], degrees)
            inverse_q += np.square(sources - axis.take(graph.indices[edges]))
        block_sums[start] = (p * np.log(p * inverse_q)).sum(dtype=np.float64)

    block_size = compute_block_size(1 + graph.nnz // len(points), 1 << 17)
    run_parallel_blocks(len(points), block_size, sum_block)
    log_ratio_sum = sum(block_sums[start] for start in sorted(block_sums))
    return float(graph.data.sum(dtype=np.float64)), float(log_ratio_sum)
