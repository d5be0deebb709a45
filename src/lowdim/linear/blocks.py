"""Blockwise maps and reductions, so that a memory map is never loaded or converted at once."""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csc_matrix, csr_matrix

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.kernels import kernel
from lowdim._core.progress import report_progress
from lowdim._core.threads import get_thread_count, run_parallel_blocks

# The number of accumulators caps the parallelism of `sum_blocks`, and each one costs memory. It
# must not depend on the thread count, because it determines the summation order.
_MAX_ACCUMULATORS = 16
_MAX_ACCUMULATOR_ENTRIES = 1 << 25  # Over all accumulators: 256 MiB of float64.
# Columns transposed per pass. Each is written to its own cache line, and all must stay in L1.
_TRANSPOSE_COLUMNS = 128


@kernel(writes="out")
def transpose_block(rows: Array, out: Array) -> None:
    """Copy column `j` of `rows` to `out[j]`. Unsigned indices avoid negative-index checks."""
    row_count, column_count = np.uint64(len(rows)), np.uint64(len(out))
    one, two, three, four = np.uint64(1), np.uint64(2), np.uint64(3), np.uint64(4)
    for start in range(np.uint64(0), column_count, np.uint64(_TRANSPOSE_COLUMNS)):
        stop = min(start + np.uint64(_TRANSPOSE_COLUMNS), column_count)
        for i in range(np.uint64(0), row_count - row_count % four, four):
            row0, row1, row2, row3 = rows[i], rows[i + one], rows[i + two], rows[i + three]
            for j in range(start, stop):
                x0, x1, x2, x3 = row0[j], row1[j], row2[j], row3[j]
                out[j, i], out[j, i + one], out[j, i + two], out[j, i + three] = x0, x1, x2, x3
        for i in range(row_count - row_count % four, row_count):
            for j in range(start, stop):
                out[j, i] = rows[i, j]


def read_dense_block(block: Matrix | csc_matrix) -> Array:
    """Return a block of a matrix as an aligned, C-ordered float32 or float64 array."""
    dense = block.toarray() if is_sparse(block) else block
    return np.require(dense, get_working_dtype(dense.dtype), ["C", "A", "E"])


@kernel(writes="out")
def _shift_and_scale_rows(rows: Array, center: Doubles, factor: float, out: Array) -> None:
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            out[i, j] = (rows[i, j] - center[j]) * factor


def shift_and_scale(
    block: Matrix | csc_matrix, center: Doubles, factor: float, dtype: DTypeLike
) -> Array:
    """Return `(block - center) * factor`, computed in float64 and then cast to `dtype`."""
    out = np.empty(block.shape, dtype)
    _shift_and_scale_rows(read_dense_block(block), center, factor, out)
    return out


def _get_max_accumulators(entry_count: int) -> int:
    return max(1, min(_MAX_ACCUMULATORS, _MAX_ACCUMULATOR_ENTRIES // entry_count))


def estimate_block_sums_size(entry_count: int) -> int:
    """Return the peak number of float64 values in `sum_blocks` for terms of `entry_count`."""
    accumulator_count = _get_max_accumulators(entry_count)
    return (accumulator_count + min(accumulator_count, get_thread_count())) * entry_count


def sum_blocks(
    count: int, block_size: int, shape: tuple[int, ...], compute_term: Callable[[int, int], Array]
) -> Doubles:
    """Sum `compute_term(start, stop)` over equal blocks of at most `block_size` rows.

    The summation order depends only on the sizes, not on the thread count.
    """
    min_block_count = -(-count // block_size)
    even_block_count = min_block_count + min_block_count % 2 * (min_block_count > 1)
    accumulator_count = max(1, min(even_block_count, _get_max_accumulators(math.prod(shape))))
    round_count = -(-min_block_count // accumulator_count)
    block_count = round_count * accumulator_count
    offsets = [count * i // block_count for i in range(block_count + 1)]
    accumulators: dict[int, Array] = {}
    for round_index in range(round_count):

        def add_term(slot: int, _: int, first_block: int = round_index * accumulator_count) -> None:
            term = compute_term(offsets[first_block + slot], offsets[first_block + slot + 1])
            if slot in accumulators:
                accumulators[slot] += term
            else:
                accumulators[slot] = term if round_count == 1 else term.astype(np.float64)

        run_parallel_blocks(accumulator_count, 1, add_term)
        report_progress((round_index + 1) / round_count)
    total = np.zeros(shape)
    for slot in range(accumulator_count):
        total += accumulators[slot]
    return total


def map_blocks[M: (Array, csr_matrix, Matrix)](
    X: M, column_count: int, block_size: int, function: Callable[[M, Array], object]
) -> Array:
    """Call `function(block, out)` on blocks of rows to fill a result in X's working dtype."""
    out = np.empty((X.shape[0], column_count), get_working_dtype(X.dtype))

    def fill_block(start: int, stop: int) -> None:
        with np.errstate(over="ignore", invalid="ignore"):  # The caller checks for infinities.
            function(X[start:stop], out[start:stop])

    run_parallel_blocks(len(out), block_size, fill_block, track_progress=True)
    return out
