"""Matrix products of row ranges through cuBLAS, accumulated in float32."""

from collections.abc import Iterable
from typing import NamedTuple

import cupy as cp
import numpy as np
from cupy.cuda import cublas

from lowdim.cuda.launch import DeviceArray

# CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION, which CuPy does not name. Without it, a split-K
# product adds its partial sums in the output's float16, which breaks the search's error bound.
_FLOAT32_REDUCTION = 16
_COEFFICIENTS = np.array([1, 0], np.float32)  # alpha and beta.


class Tile(NamedTuple):
    """Row ranges of two matrices, and the flat offset of their row-major product."""

    left_start: int
    left_count: int
    right_start: int
    right_count: int
    output_offset: int


def multiply_tiles(
    left: DeviceArray, right: DeviceArray, tiles: Iterable[Tile], output: DeviceArray
) -> None:
    """Write `left[rows] @ right[rows].T` for each tile. All are C-ordered float16 or float32.

    `cupy.dot` takes several times longer to dispatch, and overrides the math mode.
    """
    handle, column_count, item_size = (
        cp.cuda.device.get_cublas_handle(),
        left.shape[1],
        left.itemsize,
    )
    data_type = cp.cuda.runtime.CUDA_R_16F if item_size == 2 else cp.cuda.runtime.CUDA_R_32F
    alpha, row_size = _COEFFICIENTS.ctypes.data, column_count * item_size
    left_address, right_address, output_address = (x.data.ptr for x in (left, right, output))
    previous_mode = cublas.getMathMode(handle)
    cublas.setMathMode(handle, _FLOAT32_REDUCTION)
    try:
        for left_start, left_count, right_start, right_count, output_offset in tiles:
            cublas.gemmEx(  # cuBLAS is column-major, so this is the transposed product.
                *(
                    handle,
                    cublas.CUBLAS_OP_T,
                    cublas.CUBLAS_OP_N,
                    right_count,
                    left_count,
                    column_count,
                ),
                *(alpha, right_address + right_start * row_size, data_type, column_count),
                *(left_address + left_start * row_size, data_type, column_count),
                *(alpha + 4, output_address + output_offset * item_size, data_type, right_count),
                *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
            )
    finally:
        cublas.setMathMode(handle, previous_mode)
