"""Apply dense, sparse and Hadamard linear maps, independently of the batch and thread count."""

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.kernels import kernel
from lowdim._core.microkernels import PANEL_WIDTH, TILE_ROWS, compute_product_tile, pack_panels
from lowdim._core.row_products import apply_affine_map
from lowdim._core.threads import compute_block_size
from lowdim.linear.blocks import map_blocks, read_dense_block, shift_and_scale, transpose_block
from lowdim.linear.sparse import multiply_csr

# Input columns per pass over wide rows. A float32 panel of this depth is 64 KiB and stays in L2;
# a smaller depth re-reads the output more often.
_PANEL_DEPTH = 512
# Rows per transposed block: two SIMD vectors per column. More rows enlarge the working set.
_MIN_TRANSPOSED_ROWS = 32


def _transpose_padded(block: Matrix, input_size: int) -> Array:
    """Return `block.T`, padded with zero rows to `input_size` rows."""
    rows = read_dense_block(block)
    out = np.empty((input_size, len(rows)), rows.dtype)
    transpose_block(rows, out[: rows.shape[1]])
    out[rows.shape[1] :] = 0
    return out


def _compute_transposed_block_size(input_size: int) -> int:
    """Target 2**17 entries, which fit in L2. Use at least 32 rows, within 2**22 entries."""
    target_rows = max(_MIN_TRANSPOSED_ROWS, (1 << 17) // input_size // 32 * 32)
    return int(np.clip((1 << 22) // input_size, 1, target_rows))


@kernel(writes="tile out")
def _multiply_add_panels(
    rows: Array, panels: Array, first_word: int, offset: Array, tile: Array, out: Array
) -> None:
    """Multiply by the panels from `first_word` on. Add `offset` if that is 0, else accumulate."""
    for p in range(len(panels)):
        panel = panels[p, first_word : first_word + rows.shape[1]]
        for first in range(0, len(rows), TILE_ROWS):
            compute_product_tile(rows, first, panel, tile, 0, PANEL_WIDTH)
            for i in range(min(TILE_ROWS, len(rows) - first)):
                sums, out_row = tile[i], out[first + i, p * PANEL_WIDTH : (p + 1) * PANEL_WIDTH]
                if first_word:
                    for j in range(len(out_row)):
                        out_row[j] += sums[j]
                else:
                    bias = offset[p * PANEL_WIDTH :]
                    for j in range(len(out_row)):
                        out_row[j] = sums[j] + bias[j]


def _is_narrow_output(input_size: int, output_size: int, dtype: DTypeLike) -> bool:
    """Return whether a panel would be mostly padding, so that plain dot products are faster."""
    return output_size <= (4 if input_size < PANEL_WIDTH else 8 if dtype == np.float32 else 12)


def multiply_dense(
    X: Matrix,
    right: Array,
    center: Doubles | None = None,
    is_center_small: bool = False,
    offset: Array | None = None,
) -> Array:
    """Return `(X - center) @ right + offset` in the working dtype of X, dense or CSR.

    With `is_center_small`, meaning small relative to the standard deviation of the rows,
    `center @ right` is subtracted after the product, which saves a pass over `X`.
    """
    dtype, output_size = get_working_dtype(X.dtype), right.shape[1]
    if is_sparse(X) and center is None and offset is None:
        return multiply_csr(X, right.astype(dtype, copy=False))
    bias = np.zeros(output_size) if offset is None else offset
    if center is not None and (is_center_small or is_sparse(X)):
        bias, center = bias - np.einsum("i,ij->j", center, right), None
    if is_sparse(X):
        right = np.ascontiguousarray(right, np.float64)

        def multiply_sparse_block(block: csr_matrix, out: Array) -> None:
            np.add(multiply_csr(block, right), bias, out)

        return map_blocks(
            X, output_size, max(2048, compute_block_size(output_size)), multiply_sparse_block
        )
    is_narrow, bias = _is_narrow_output(len(right), output_size, dtype), bias.astype(dtype)
    packed = np.ascontiguousarray(right.T, dtype) if is_narrow else pack_panels(right, dtype)
    step = _PANEL_DEPTH if len(right) > 2 * _PANEL_DEPTH else len(right)

    def multiply_block(block: Array, out: Array) -> None:
        rows = (
            read_dense_block(block)
            if center is None
            else shift_and_scale(block, center, 1.0, dtype)
        )
        if is_narrow:
            apply_affine_map(rows, packed, bias, out)
            return
        tile = np.empty((TILE_ROWS, PANEL_WIDTH), dtype)
        for start in range(0, len(right), step):
            _multiply_add_panels(
                np.ascontiguousarray(rows[:, start : start + step]), packed, start, bias, tile, out
            )

    block_size = compute_block_size(max(*right.shape, PANEL_WIDTH), 1 << (20 if is_narrow else 19))
    return map_blocks(X, output_size, max(64, block_size), multiply_block)


def multiply_sparse(X: Matrix, components: csr_matrix) -> Array:
    """Return `X @ components.T`, for CSR components."""
    components = components.astype(get_working_dtype(X.dtype), copy=False)
    if is_sparse(X):
        return multiply_csr(X, components.T.tocsr())
    output_size, input_size = components.shape

    def multiply_block(block: Array, out: Array) -> None:
        transpose_block(multiply_csr(components, _transpose_padded(block, input_size)), out)

    return map_blocks(
        X, output_size, _compute_transposed_block_size(max(input_size, output_size)), multiply_block
    )


@kernel(writes="values")
def _apply_butterflies(values: Array, stride: int) -> None:
    """Run the fast Walsh-Hadamard transform in place, with radix-4 butterflies from `stride` up."""
    while 4 * stride <= len(values):
        for start in range(0, len(values), 4 * stride):
            a, b = values[start : start + stride], values[start + stride : start + 2 * stride]
            c, d = (
                values[start + 2 * stride : start + 3 * stride],
                values[start + 3 * stride : start + 4 * stride],
            )
            for j in range(stride):
                p, q, r, s = a[j] + b[j], a[j] - b[j], c[j] + d[j], c[j] - d[j]
                a[j], b[j], c[j], d[j] = p + r, q + s, p - r, q - s
        stride *= 4
    if stride < len(values):
        a, b = values[:stride], values[stride:]
        for j in range(stride):
            a[j], b[j] = a[j] + b[j], a[j] - b[j]


def multiply_hadamard(X: Matrix, weights: Doubles, row_indices: Array) -> Array:
    """Scale the columns by `weights`, and multiply by the Hadamard matrix's rows `row_indices`."""
    input_size = compute_hadamard_order(X.shape[1])
    factors = weights.astype(get_working_dtype(X.dtype))[:, None]

    def transform_block(block: Matrix, out: Array) -> None:
        transposed = _transpose_padded(block, input_size)
        transposed[: len(factors)] *= factors
        _apply_butterflies(transposed.reshape(-1), transposed.shape[1])
        transpose_block(transposed[row_indices], out)

    return map_blocks(
        X, len(row_indices), _compute_transposed_block_size(input_size), transform_block
    )


def compute_hadamard_order(column_count: int) -> int:
    """Return the smallest order of a Sylvester-Hadamard matrix that is at least `column_count`."""
    return 1 << (column_count - 1).bit_length()
