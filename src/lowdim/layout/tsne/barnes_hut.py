"""t-SNE's repulsion in any dimension, by the Barnes-Hut approximation on a kd-tree.

A distant node acts from its mean, with a second-order correction for its variance. Sixteen points
traverse the tree together, but each lane has its own opening criterion, so a point's sums do not
depend on the other points.
"""

import functools
from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Array, Floats, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.simd import (
    SIMD_WIDTH,
    SimdVector,
    allocate_scratch,
    compare_less_mask,
    load,
    splat,
    store,
)
from lowdim._core.threads import run_parallel_blocks
from lowdim.trees.builder import build_tree
from lowdim.trees.split_rules import COORDINATE, split_nodes

_LEAF_SIZE = 12  # Larger leaves need fewer node visits, and more exact pairs.
# The size of a parallel task, which amortizes its overhead: in queries, or in pairs if exact.
_BLOCK_QUERIES, _EXACT_BLOCK_PAIRS = 1024, 1 << 20


@inline_in_kernel
def _compute_squared_distance(lanes: Floats, point: Floats, component_count: int) -> SimdVector:
    squared = splat(0)
    for c in range(component_count):
        difference = load(lanes, c * SIMD_WIDTH) - point[c]
        squared += difference * difference
    return squared


@inline_in_kernel
def _accumulate_sums(
    sums: Floats,
    lanes: Floats,
    point: Floats,
    q_sum: SimdVector,
    force_factor: SimdVector,
    component_count: int,
) -> None:
    store(sums, component_count * SIMD_WIDTH, load(sums, component_count * SIMD_WIDTH) + q_sum)
    for c in range(component_count):
        offset = c * SIMD_WIDTH
        store(sums, offset, load(sums, offset) + force_factor * (load(lanes, offset) - point[c]))


@functools.cache
def _build_traversal_kernel(component_count: int) -> Callable[..., None]:
    lanes_size, sums_size = component_count * SIMD_WIDTH, (component_count + 1) * SIMD_WIDTH

    @kernel(writes="node_stack mask_stack output")
    def traverse_tree(
        queries: Floats,
        points: Floats,
        tree: tuple[Longs, Longs, Longs],
        means: Floats,
        variances: Floats,
        thresholds: Floats,
        node_stack: Longs,
        mask_stack: Floats,
        output: Floats,
    ) -> None:
        starts, stops, left = tree
        lanes, sums = allocate_scratch(lanes_size), allocate_scratch(sums_size)
        for first in range(0, len(queries), SIMD_WIDTH):
            count = min(SIMD_WIDTH, len(queries) - first)
            for c in range(component_count):
                for lane in range(SIMD_WIDTH):
                    lanes[c * SIMD_WIDTH + lane] = queries[first + min(lane, count - 1), c]
            for offset in range(0, sums_size, SIMD_WIDTH):
                store(sums, offset, splat(0))
            node_stack[0], depth = 0, 1
            store(mask_stack, 0, splat(1))
            while depth:
                depth -= 1
                node, active = node_stack[depth], load(mask_stack, depth * SIMD_WIDTH)
                squared = _compute_squared_distance(lanes, means[node], component_count)
                is_far = active * min(max((squared - thresholds[node]) * 1e30, 0), 1)
                # The Taylor expansion for an isotropic distribution with the node's variance.
                q = 1 / (1 + squared)
                mass, spread = is_far * q * (stops[node] - starts[node]), q * variances[node]
                curvature = squared * q * (4 / component_count)
                factor = mass * q * (1 + spread * (3 * curvature - 2 - 4 / component_count))
                q_sum = mass * (1 + spread * (curvature - 1))
                _accumulate_sums(sums, lanes, means[node], q_sum, factor, component_count)
                active -= is_far
                if not compare_less_mask(-active, 0):
                    continue
                if left[node] < 0:
                    for j in range(starts[node], stops[node]):
                        squared = _compute_squared_distance(lanes, points[j], component_count)
                        q = active / (1 + squared)
                        _accumulate_sums(sums, lanes, points[j], q, q * q, component_count)
                else:
                    for child in range(2):
                        node_stack[depth] = left[node] + child
                        store(mask_stack, depth * SIMD_WIDTH, active)
                        depth += 1
            for c in range(component_count + 1):
                for lane in range(count):
                    output[first + lane, c] = sums[c * SIMD_WIDTH + lane]

    return traverse_tree


class RepulsionTree:
    """A node is approximated if its width over its distance is below `angle`; 0 is exact."""

    def __init__(self, points: Floats, component_count: int, angle: float) -> None:
        self._component_count, self._angle = component_count, angle

        def split_level(rows: Array, starts: Longs, _: Array) -> Array:
            return split_nodes(points, rows, starts, COORDINATE, 0, np.random.default_rng(0))[1]

        self._tree = build_tree(len(points), _LEAF_SIZE if angle else len(points), split_level)
        self._update_nodes(points)

    def _update_nodes(self, points: Floats) -> None:
        """Recompute the nodes' statistics for moved `points`, keeping the partition."""
        tree = self._tree
        self._points = points[:, : self._component_count].take(tree.order, axis=0)
        sums = np.zeros((len(points) + 1, self._component_count + 1))
        sums[1:, :-1] = self._points
        sums[:, -1] = np.einsum("ij,ij->i", sums[:, :-1], sums[:, :-1])
        np.cumsum(sums, axis=0, out=sums)
        moments = (sums[tree.stops] - sums[tree.starts]) / (tree.stops - tree.starts)[:, None]
        self._means = moments[:, :-1].astype(np.float32)
        variances = moments[:, -1] - np.einsum("ij,ij->i", moments[:, :-1], moments[:, :-1])
        self._variances = np.maximum(variances, 0).astype(np.float32)
        squared_widths = 12 * self._variances / min(self._component_count, 3)  # Those of a cube.
        # q is smooth within distance 1, so the effective squared distance is larger by 1.
        thresholds = squared_widths / self._angle**2 - 1 if self._angle else np.full(1, 1e38)
        self._thresholds = thresholds.astype(np.float32)

    def compute_sums(self, queries: Floats) -> Floats:
        r"""Return for each query y the vector :math:`\sum_j q_j^2 (y - y_j)`, then the sum of q."""
        output = np.empty((len(queries), self._component_count + 1), np.float32)
        tree, traverse_tree = self._tree, _build_traversal_kernel(self._component_count)
        nodes = (tree.starts, tree.stops, tree.left), self._means, self._variances, self._thresholds

        def traverse_block(start: int, stop: int) -> None:
            size = len(tree.left) + 1
            stacks = np.empty(size, np.int64), np.empty((size, SIMD_WIDTH), np.float32)
            traverse_tree(queries[start:stop], self._points, *nodes, *stacks, output[start:stop])

        exact_block_size = (
            max(1, _EXACT_BLOCK_PAIRS // len(self._points) // SIMD_WIDTH) * SIMD_WIDTH
        )
        block_size = _BLOCK_QUERIES if self._angle else exact_block_size
        run_parallel_blocks(len(queries), block_size, traverse_block)
        return output

    def compute_repulsion(self, points: Floats, repulsion: Floats) -> float:
        """As `ParticleMesh.compute_repulsion`, for new coordinates of the tree's own points."""
        self._update_nodes(points)
        sums = self.compute_sums(self._points)
        repulsion[self._tree.order, : self._component_count] = sums[:, :-1]
        return float(sums[:, -1].sum(dtype=np.float64)) - len(points)
