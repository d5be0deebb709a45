"""Symmetrization of weighted kNN lists into a CSR graph, without a transpose or a sort."""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Floats, Ints, Longs, compute_prefix_sum
from lowdim._core.counting_sort import run_by_target_range
from lowdim._core.kernels import kernel
from lowdim._core.simd import prefetch_row
from lowdim._core.threads import compute_block_size, run_parallel_blocks

# Weaker edges are dropped. They exert no force, and their products would be float32 subnormals.
MIN_EDGE_WEIGHT = 1e-28


@kernel(writes="merged degrees")
def _merge_directions(
    start: int,
    stop: int,
    indices: Ints,
    weights: Floats,
    coefficients: tuple[float, float],
    merged: Floats,
    degrees: Longs,
) -> None:
    """Write each edge's symmetric weight, negated if the kNN lists lack the reverse edge."""
    for i in range(start, stop):
        degree = 0
        for rank in range(indices.shape[1]):
            j, reverse_weight = np.uint32(max(indices[i, rank], 0)), np.float32(-1)
            prefetch_index = np.uint32(max(indices[min(i + 1, stop - 1), rank], 0))
            prefetch_row(indices[prefetch_index])
            prefetch_row(weights[prefetch_index])
            neighbor_indices, neighbor_weights = indices[j], weights[j]
            for column in range(len(neighbor_indices)):
                is_reverse = neighbor_indices[column] == i
                reverse_weight = neighbor_weights[column] if is_reverse else reverse_weight
            forward = np.float64(weights[i, rank])
            reverse = np.float64(reverse_weight if reverse_weight > 0 else 0)
            weight = coefficients[0] * (forward + reverse) + coefficients[1] * (forward * reverse)
            weight *= (weight >= MIN_EDGE_WEIGHT) & (indices[i, rank] >= 0)
            merged[i, rank] = weight if reverse_weight >= 0 else -weight
            degree += int(weight > 0)
        degrees[i] = degree


@kernel(writes="degrees")
def _count_reverse_edges(
    start: int, stop: int, indices: Ints, merged: Floats, degrees: Longs
) -> None:
    for edge in range(len(indices)):
        if (merged[edge] < 0) & (start <= indices[edge]) & (indices[edge] < stop):
            degrees[indices[edge]] += 1


@kernel(writes="cursors columns data")
def _write_edges(
    start: int,
    stop: int,
    indices: Ints,
    merged: Floats,
    cursors: Longs,
    columns: Ints,
    data: Floats,
) -> None:
    """Write the CSR rows from `start` to `stop`: forward edges, then the missing reverse edges."""
    for i in range(start, stop):
        for rank in range(indices.shape[1]):
            if merged[i, rank] != 0:
                columns[cursors[i]], data[cursors[i]] = indices[i, rank], abs(merged[i, rank])
                cursors[i] += 1
    for i in range(len(indices)):
        for rank in range(indices.shape[1]):
            j = indices[i, rank]
            if (merged[i, rank] < 0) & (start <= j) & (j < stop):
                columns[cursors[j]], data[cursors[j]] = i, -merged[i, rank]
                cursors[j] += 1


def symmetrize_graph(
    indices: Ints, weights: Floats, sum_coefficient: float, product_coefficient: float
) -> csr_matrix:
    """Weight each edge by a linear combination of the sum and product of its directed weights.

    A row of `indices` must not repeat a neighbor. The result's column indices are not sorted.
    """
    (row_count, k), indices = indices.shape, np.ascontiguousarray(indices)
    merged, degrees = np.empty((row_count, k), np.float32), np.empty(row_count, np.int64)
    coefficients = float(sum_coefficient), float(product_coefficient)

    def merge_block(start: int, stop: int) -> None:
        _merge_directions(start, stop, indices, weights, coefficients, merged, degrees)

    def count_block(start: int, stop: int) -> None:
        _count_reverse_edges(start, stop, indices.ravel(), merged.ravel(), degrees)

    run_parallel_blocks(row_count, compute_block_size(k * k), merge_block)
    run_by_target_range(row_count, indices.size, count_block)
    indptr = compute_prefix_sum(degrees)
    columns, data = np.empty(indptr[-1], np.int32), np.empty(indptr[-1], np.float32)
    arguments = (indices, merged, indptr.copy(), columns, data)
    run_by_target_range(
        row_count, indices.size, lambda start, stop: _write_edges(start, stop, *arguments)
    )
    return csr_matrix((data, columns, indptr), shape=(row_count, row_count))
