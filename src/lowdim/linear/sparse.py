"""Products of a CSR matrix with a dense or CSR matrix, independent of the batch."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Matrix, is_sparse
from lowdim._core.kernels import kernel
from lowdim._core.llvm import SIMD_WIDTH, define_intrinsic, emit_address, emit_broadcast
from lowdim._core.microkernels import emit_multiply_add
from lowdim._core.threads import compute_block_size, run_parallel_blocks


@define_intrinsic
def _sum_weighted_rows(
    _: Any, indices: Any, data: Any, right: Any, first_column: Any, out: Any
) -> Any:
    """Compute `data @ right[indices]` in registers, for 16 columns from `first_column`."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        count = builder.extract_value(context.make_array(data)(context, builder, args[1]).shape, 0)
        column_count = builder.extract_value(
            context.make_array(out)(context, builder, args[4]).shape, 0
        )
        vector_type = ir.VectorType(context.get_value_type(right.dtype), SIMD_WIDTH)
        total = cgutils.alloca_once_value(builder, ir.Constant(vector_type, None))

        def load_entry(array_type: Any, array: Any, offset: Any, target_type: Any) -> Any:
            scalar_type = context.get_value_type(array_type.dtype)
            source = emit_address(context, builder, array_type, array, offset, 1, scalar_type)
            return context.cast(builder, builder.load(source), array_type.dtype, target_type)

        with cgutils.for_range(builder, count) as loop:
            row = load_entry(indices, args[0], loop.index, types.intp)
            weight = emit_broadcast(builder, load_entry(data, args[1], loop.index, right.dtype))
            offset = builder.add(builder.mul(row, column_count), args[3])
            values = builder.load(
                emit_address(context, builder, right, args[2], offset, SIMD_WIDTH, vector_type),
                align=4,
            )
            builder.store(emit_multiply_add(builder, builder.load(total), weight, values), total)
        target = emit_address(context, builder, out, args[4], args[3], SIMD_WIDTH, vector_type)
        builder.store(builder.load(total), target, align=4)

    return types.none(indices, data, right, types.intp, out), codegen


@kernel(writes="out")
def _multiply_csr_dense(
    indptr: Array, indices: Array, data: Array, right: Array, out: Array
) -> None:
    for i in range(len(out)):
        start, stop = indptr[i], indptr[i + 1]
        for first_column in range(0, out.shape[1], SIMD_WIDTH):
            # The last vector overlaps the previous one instead of being masked.
            offset = min(first_column, out.shape[1] - SIMD_WIDTH)
            _sum_weighted_rows(indices[start:stop], data[start:stop], right, offset, out[i])


@kernel(writes="out")
def _multiply_csr_csr(
    indptr: Array, indices: Array, data: Array, right: tuple[Array, Array, Array], out: Array
) -> None:
    right_indptr, right_indices, right_data = right
    for i in range(len(out)):
        for offset in range(indptr[i], indptr[i + 1]):
            for right_offset in range(
                np.uint64(right_indptr[indices[offset]]),
                np.uint64(right_indptr[indices[offset] + 1]),
            ):
                out[i, np.uint64(right_indices[right_offset])] += (
                    data[offset] * right_data[right_offset]
                )


def multiply_csr(left: csr_matrix, right: Matrix) -> Array:
    """Return `left @ right` as a dense array with the dtype of `right`."""
    column_count = right.shape[1]
    if not is_sparse(right) and column_count < SIMD_WIDTH:
        padded = np.pad(right, [(0, 0), (0, SIMD_WIDTH - column_count)])
        return multiply_csr(left, padded)[:, :column_count].copy()
    out = np.zeros((left.shape[0], column_count), right.dtype)
    operand: Matrix = right if is_sparse(right) else np.ascontiguousarray(right)

    def fill_block(start: int, stop: int) -> None:
        rows = left.indptr[start : stop + 1], left.indices, left.data
        if is_sparse(operand):
            arrays = operand.indptr, operand.indices, operand.data
            _multiply_csr_csr(*rows, arrays, out[start:stop])
        else:
            _multiply_csr_dense(*rows, operand, out[start:stop])

    block_size = compute_block_size(column_count * (1 + left.nnz // len(out)), 1 << 21)
    run_parallel_blocks(len(out), block_size, fill_block, track_progress=True)
    return out
