"""A graph in the sliced ELLPACK format: the edges of 16 rows interleaved, padded with weight 0.

A slice is 16 rows, one for each SIMD lane, and a line is one edge of each of them. Rows are sorted
by degree within windows, which reduces the padding, and their edges can be split into minibatches.
"""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import (
    Array,
    Floats,
    Ints,
    Longs,
    allocate_aligned_zeros,
    compute_prefix_sum,
    invert_permutation,
)
from lowdim._core.counting_sort import group_by_label
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.simd import SIMD_WIDTH, prefetch
from lowdim._core.threads import run_parallel_blocks

# Rows that are sorted by degree together. A larger window needs less padding, but separates
# adjacent rows, whose locality in the embedding the stratified negative sampling relies on.
_WINDOW_SIZE, _SPATIAL_WINDOW_SIZE = 2048, 256
_BLOCK_SIZE = 8192  # Rows per parallel task, to amortize its overhead. A multiple of both windows.
# Smaller minibatches make a step cheaper and noisier. The limit bounds the factor by which an
# edge's weight is scaled in its minibatch.
_EDGES_PER_MINIBATCH, _MAX_MINIBATCH_COUNT = 8, 4
# A row's strongest edges act in every minibatch. Applied intermittently at several times their
# weight, they let tight pairs and triples of rows overshoot each other and leave the embedding.
_SHARED_EDGE_COUNT = 2
_MAX_MORTON_BITS = 21  # Bounds the counting sort's histogram at two million buckets.
_BOUNDS_SAMPLE_SIZE = 4096  # Points outside the sample's bounding box only share a border cell.


@dataclass(frozen=True)
class SlicedEllpack:
    """Lane `p` holds row `order[p]`, and any surplus lanes repeat the last row's point.

    Minibatch `t` of slice `s` consists of the lines `offsets[i]:offsets[i + 1]` of
    `column_indices` and `weights`, where `i = t * slice_count + s`.
    """

    order: Ints
    offsets: Longs
    column_indices: Ints
    weights: Floats

    @property
    def slice_count(self) -> int:
        """The number of slices."""
        return -(-len(self.order) // SIMD_WIDTH)

    @property
    def minibatch_count(self) -> int:
        """The number of minibatches into which each row's edges are split."""
        return (len(self.offsets) - 1) // self.slice_count

    @property
    def arrays(self) -> tuple[Longs, Ints, Floats]:
        """The arguments for a kernel."""
        return self.offsets, self.column_indices, self.weights

    def convert_to_lane_order(self, matrix: Array) -> Floats:
        """Return the row of `matrix` for each lane, padded to an even number of columns."""
        row_count, column_count = matrix.shape
        rows = allocate_aligned_zeros(
            self.slice_count * SIMD_WIDTH, column_count + column_count % 2
        )

        def gather_block(start: int, stop: int) -> None:
            rows[start:stop, :column_count] = matrix.take(self.order[start:stop], axis=0)

        run_parallel_blocks(row_count, _BLOCK_SIZE, gather_block)
        rows[row_count:] = rows[row_count - 1]
        return rows

    def convert_to_row_order(self, points: Floats, component_count: int) -> Floats:
        """Invert `convert_to_lane_order`."""
        rows = np.empty((len(self.order), component_count), np.float32)

        def scatter_block(start: int, stop: int) -> None:
            _scatter_rows(points[start:stop], self.order[start:stop], rows)

        run_parallel_blocks(len(rows), _BLOCK_SIZE, scatter_block)
        return rows


def transpose_to_lanes(rows: Floats, column_count: int) -> Floats:
    """Return the first `column_count` columns of `rows`, with shape (slices, columns, lanes)."""
    lanes = allocate_aligned_zeros(len(rows) // SIMD_WIDTH, column_count, SIMD_WIDTH)
    transposed = rows.reshape(len(lanes), SIMD_WIDTH, -1)[:, :, :column_count].transpose(0, 2, 1)

    def copy_block(start: int, stop: int) -> None:
        lanes[start:stop] = transposed[start:stop]

    run_parallel_blocks(len(lanes), _BLOCK_SIZE // 4, copy_block)
    return lanes


@kernel(writes="rows")
def _scatter_rows(points: Floats, order: Ints, rows: Floats) -> None:
    for lane in range(len(order)):
        for c in range(rows.shape[1]):
            rows[order[lane], c] = points[lane, c]


@inline_in_kernel
def _find_strongest_edges(data: Floats, start: int, stop: int) -> tuple[int, int]:
    """Return the indices of the two largest of `data[start:stop]`; -1 for any that is missing."""
    best, second, best_weight, second_weight = -1, -1, np.float32(-1), np.float32(-1)
    for edge in range(start, stop):
        weight = data[edge]
        second = best if weight > best_weight else edge if weight > second_weight else second
        best = edge if weight > best_weight else best
        second_weight = max(second_weight, min(weight, best_weight))
        best_weight = max(best_weight, weight)
    return best, second


@kernel(writes="column_indices weights")
def _copy_edges(
    start: int,
    stop: int,
    graph: tuple[Array, Array, Floats],
    order: Ints,
    row_lanes: Ints,
    offsets: Longs,
    column_indices: Ints,
    weights: Floats,
) -> None:
    """Fill the lanes `start:stop`, distributing each row's edges round-robin over minibatches."""
    (indptr, indices, data), minibatch_count = graph, len(offsets)
    for lane in range(start, stop):
        first, last = indptr[order[lane]], indptr[order[lane] + 1]
        prefetch(indptr, order[min(lane + 12, stop - 1)])
        upcoming = indptr[order[min(lane + 4, stop - 1)]]
        for edge in range(upcoming, upcoming + 2 * SIMD_WIDTH, SIMD_WIDTH):
            prefetch(indices, edge)
            prefetch(data, edge)
        column, minibatch, depth = lane % SIMD_WIDTH, 0, 0
        strongest = _find_strongest_edges(data, first, last) if minibatch_count > 1 else (-1, -1)
        for edge in strongest:
            if edge >= 0:
                for line in offsets[:, lane // SIMD_WIDTH]:
                    column_indices[line + depth, column] = row_lanes[indices[edge]]
                    weights[line + depth, column] = data[edge] / minibatch_count
                depth += 1
        for edge in range(first, last):
            if edge != strongest[0] and edge != strongest[1]:
                line = offsets[minibatch, lane // SIMD_WIDTH] + depth
                column_indices[line, column] = row_lanes[indices[edge]]
                weights[line, column] = data[edge]
                is_last = minibatch + 1 == minibatch_count
                minibatch, depth = (0, depth + 1) if is_last else (minibatch + 1, depth)


def _compute_morton_order(points: Array) -> Ints:
    """Order `points` along the Morton (Z-order) curve through their first three axes."""
    row_count, axis_count = len(points), min(points.shape[1], 3)
    bits = min(math.ceil(math.log2(row_count + 1) / axis_count), _MAX_MORTON_BITS // axis_count)
    levels, keys = np.arange(1 << bits, dtype=np.int32), np.zeros(row_count, np.int32)
    dilated = sum((levels >> bit & 1) << (bit * axis_count) for bit in range(bits))
    sample = points[:: 1 + row_count // _BOUNDS_SAMPLE_SIZE, :axis_count].astype(np.float64)
    minima, extents = sample.min(axis=0), np.maximum(np.ptp(sample, axis=0), 1e-30)

    def encode_block(start: int, stop: int) -> None:
        for axis in range(axis_count):
            fractions = np.clip((points[start:stop, axis] - minima[axis]) / extents[axis], 0, 1)
            keys[start:stop] |= np.take(dilated, (fractions * levels[-1]).astype(np.int32)) << axis

    run_parallel_blocks(row_count, 4 * _BLOCK_SIZE, encode_block)
    return group_by_label(keys, 1 << (bits * axis_count))[0]


def order_rows(graph: csr_matrix, points: Array | None = None) -> Ints:
    """Return each lane's row. Rows of similar degree, and with near `points`, are adjacent."""
    row_count, degrees = graph.shape[0], np.diff(graph.indptr)
    order, window_size = np.arange(row_count, dtype=np.int32), _WINDOW_SIZE
    if points is not None:
        order, window_size = _compute_morton_order(points), _SPATIAL_WINDOW_SIZE

    def sort_windows(start: int, stop: int) -> None:
        block_degrees = degrees[order[start:stop]]
        max_degree, windows = int(block_degrees.max()), np.arange(stop - start) // window_size
        keys = windows * (max_degree + 1) + (max_degree - block_degrees)
        keys = keys.astype(np.min_scalar_type(keys.max()))  # NumPy radix-sorts 16-bit keys.
        order[start:stop] = order[start:stop][np.argsort(keys, kind="stable")]

    run_parallel_blocks(row_count, _BLOCK_SIZE, sort_windows)
    return order


def build_sliced_ellpack(
    graph: csr_matrix, order: Ints | None = None, use_minibatches: bool = False
) -> SlicedEllpack:
    """Convert a square graph, with its rows in `order`. The column indices then refer to lanes.

    A minibatch has a row's two strongest edges, and about seven of its others.
    """
    row_count, minibatch_count = graph.shape[0], 1
    order = order_rows(graph) if order is None else order
    if use_minibatches:
        ideal_count = round(graph.nnz / row_count / _EDGES_PER_MINIBATCH)
        minibatch_count = int(np.clip(ideal_count, 1, _MAX_MINIBATCH_COUNT))
    widths = np.maximum.reduceat(np.diff(graph.indptr)[order], np.arange(0, row_count, SIMD_WIDTH))
    shared = np.minimum(widths, _SHARED_EDGE_COUNT)
    minibatches = np.arange(minibatch_count)[:, None]
    line_counts = shared - (minibatches - (widths - shared)) // minibatch_count
    offsets = compute_prefix_sum(line_counts.ravel())
    column_indices = allocate_aligned_zeros(offsets[-1], SIMD_WIDTH, dtype=np.int32)
    weights = allocate_aligned_zeros(offsets[-1], SIMD_WIDTH)
    edges = graph.indptr, graph.indices, graph.data.astype(np.float32, copy=False)
    inputs = edges, order, invert_permutation(order), offsets[:-1].reshape(minibatch_count, -1)

    def copy_block(start: int, stop: int) -> None:
        _copy_edges(start, stop, *inputs, column_indices, weights)

    run_parallel_blocks(row_count, _BLOCK_SIZE // 2, copy_block)
    return SlicedEllpack(order, offsets, column_indices, weights)


def build_query_ellpack(indices: Ints, weights: Floats) -> SlicedEllpack:
    """Convert k edges for each row, which lead to another set of points. The order is kept."""
    row_count, k = indices.shape
    slice_count, ranks = -(-row_count // SIMD_WIDTH), np.arange(k)[:, None]
    rows = np.minimum(np.arange(slice_count * SIMD_WIDTH), row_count - 1).reshape(-1, 1, SIMD_WIDTH)
    return SlicedEllpack(
        np.arange(row_count, dtype=np.int32),
        np.arange(slice_count + 1) * k,
        indices[rows, ranks].reshape(-1, SIMD_WIDTH),
        weights[rows, ranks].reshape(-1, SIMD_WIDTH),
    )
