"""Prune the weak edges of t-SNE's graph, and rescale the others to keep each row's total weight.

The two functions for one row are compiled for the GPU as well.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Floats, Ints, Longs, compute_prefix_sum
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.threads import compute_block_size, run_parallel_blocks


@inline_in_kernel
def count_strong_edges(
    i: int, starts: Array, weights: Floats, min_weight: float, counts: Ints, factors: Floats
) -> None:
    """Count the edges that row `i` keeps, and set its factor of their correction."""
    strong_count, total_weight, strong_weight = 0, 0.0, 0.0
    for edge in range(starts[i], starts[i + 1]):
        is_strong = weights[edge] >= min_weight
        total_weight += weights[edge]
        strong_weight += weights[edge] * is_strong
        strong_count += is_strong
    counts[i], factors[i] = strong_count, (total_weight / max(strong_weight, 1e-20)) ** 0.5


@inline_in_kernel
def copy_strong_edges(
    i: int,
    starts: Array,
    columns: Array,
    weights: Floats,
    min_weight: float,
    factors: Floats,
    new_starts: Longs,
    new_columns: Ints,
    new_weights: Floats,
) -> None:
    """Write the edges that row `i` keeps, corrected by the factors of both ends."""
    target = new_starts[i]
    for edge in range(starts[i], starts[i + 1]):
        if weights[edge] >= min_weight:
            new_columns[target] = columns[edge]
            new_weights[target] = weights[edge] * (factors[i] * factors[columns[edge]])
            target += 1


@kernel(writes="counts factors")
def _count_rows(
    start: int, stop: int, edges: tuple[Array, Floats, float], counts: Ints, factors: Floats
) -> None:
    for i in range(start, stop):
        count_strong_edges(i, edges[0], edges[1], edges[2], counts, factors)


@kernel(writes="new_columns new_weights")
def _copy_rows(
    start: int,
    stop: int,
    inputs: tuple[Array, Array, Floats, float, Floats, Longs],
    new_columns: Ints,
    new_weights: Floats,
) -> None:
    starts, columns, weights, min_weight, factors, new_starts = inputs
    for i in range(start, stop):
        copy_strong_edges(
            i, starts, columns, weights, min_weight, factors, new_starts, new_columns, new_weights
        )


def prune_edges(graph: csr_matrix, min_weight: float) -> csr_matrix:
    """Return a symmetric graph without the edges below `min_weight`, which are most of them."""
    row_count, min_weight = graph.shape[0], float(min_weight)
    counts, factors = np.empty(row_count, np.int32), np.empty(row_count, np.float32)
    block_size, edges = (
        compute_block_size(graph.nnz // row_count),
        (graph.indptr, graph.data, min_weight),
    )
    run_parallel_blocks(
        row_count, block_size, lambda start, stop: _count_rows(start, stop, edges, counts, factors)
    )
    starts = compute_prefix_sum(counts)
    columns, weights = np.empty(starts[-1], np.int32), np.empty(starts[-1], np.float32)
    inputs = (graph.indptr, graph.indices, graph.data, min_weight, factors, starts)
    run_parallel_blocks(
        row_count, block_size, lambda start, stop: _copy_rows(start, stop, inputs, columns, weights)
    )
    return csr_matrix((weights, columns, starts), graph.shape)
