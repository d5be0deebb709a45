"""Products with an implicitly centered matrix."""

from functools import cached_property

import numpy as np
from numpy.typing import DTypeLike
from scipy.sparse import csc_matrix, csr_matrix

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse
from lowdim._core.progress import pause_progress
from lowdim._core.threads import compute_block_size, run_parallel_blocks, use_serial_blas
from lowdim.linear.blocks import shift_and_scale, sum_blocks
from lowdim.linear.integer_scatter import compute_integer_scatter
from lowdim.linear.sparse import multiply_csr

# With fewer rows per block, summing the blocks' scatter matrices would cost as much as computing
# them. More rows take more memory per thread.
_SCATTER_BLOCK_ROWS = 2048
# The estimated cost of one sparse multiply-add, in dense ones, which are vectorized and
# cache-blocked. It selects the sparse or the dense scatter.
_SPARSE_PRODUCT_COST = 50


def prepare_for_passes(X: Matrix) -> Matrix:
    """Return `X` in the memory where the active backend reads it fastest over several passes."""
    return X if is_sparse(X) else np.asarray(X)


class CenteredMatrix:
    """The matrix A = (X - mean) / scale, or its transpose if `is_transposed`.

    Dense rows are centered and cast to `dtype` one block at a time. Sparse rows are multiplied
    uncentered, and a rank-one correction is subtracted. No result depends on the thread count.
    """

    def __init__(
        self, X: Matrix, mean: Doubles, scale: float, dtype: DTypeLike, is_transposed: bool = False
    ) -> None:
        self.X, self.mean, self.inverse_scale = X, mean, 1 / scale
        self.dtype, self.is_transposed = np.dtype(dtype), is_transposed
        self.is_sparse = is_sparse(X)
        self.row_count, self.column_count = X.shape[::-1] if is_transposed else X.shape
        min_block_size = 256 if self.column_count < 1 << 14 else 32
        self._block_size = max(compute_block_size(self.column_count), min_block_size)

    @cached_property
    def _column_sliceable(self) -> Array | csc_matrix:
        return self.X.tocsc() if is_sparse(self.X) else self.X

    def read_rows(self, start: int, stop: int) -> Array:
        """Return `A[start:stop]` as a dense array."""
        if self.is_transposed:
            block = self._column_sliceable[:, start:stop]
            return shift_and_scale(block, self.mean[start:stop], self.inverse_scale, self.dtype).T
        return shift_and_scale(self.X[start:stop], self.mean, self.inverse_scale, self.dtype)

    @cached_property
    def _sparse_factors(self) -> tuple[csr_matrix, csr_matrix, Doubles, Doubles]:
        """S and its transpose as CSR, and the vectors p and q, such that A = S - p q'.

        Only a column without zeros can have a mean far above its standard deviation. It is centered
        explicitly, to avoid cancellation.
        """
        assert is_sparse(self.X)
        rows = self.X.astype(np.float64)
        is_full = np.bincount(rows.indices, minlength=rows.shape[1]) == rows.shape[0]
        if is_full.any():
            rows.data -= (self.mean * is_full)[rows.indices]
        rows.data *= self.inverse_scale
        columns, ones = rows.T.tocsr(), np.ones(rows.shape[0])
        means = self.mean * ~is_full * self.inverse_scale
        return (columns, rows, means, ones) if self.is_transposed else (rows, columns, ones, means)

    def _multiply_sparse(self, right: Array, transpose: bool) -> Doubles:
        S, S_transposed, p, q = self._sparse_factors
        S, p, q = (S_transposed, q, p) if transpose else (S, p, q)
        out = multiply_csr(S, right.astype(np.float64, copy=False))
        out -= p[:, None] * (q @ right)
        return out

    def multiply(self, right: Array) -> Array:
        """Return `A @ right`."""
        with use_serial_blas():
            if self.is_sparse:
                return self._multiply_sparse(right, transpose=False)
            right, out = right.astype(self.dtype), np.empty((self.row_count, right.shape[1]))

            def fill_block(start: int, stop: int) -> None:
                out[start:stop] = self.read_rows(start, stop) @ right

            run_parallel_blocks(self.row_count, self._block_size, fill_block)
            return out

    def multiply_transposed(self, right: Array) -> Doubles:
        """Return `A.T @ right`."""
        with use_serial_blas():
            if self.is_sparse:
                return self._multiply_sparse(right, transpose=True)
            right, shape = right.astype(self.dtype), (self.column_count, right.shape[1])

            def compute_term(start: int, stop: int) -> Array:
                return self.read_rows(start, stop).T @ right[start:stop]

            return sum_blocks(self.row_count, self._block_size, shape, compute_term)

    def multiply_scatter(self, right: Doubles) -> Doubles:
        """Return `A.T @ (A @ right)`."""
        with use_serial_blas(), pause_progress():
            if self.is_sparse:
                return self.multiply_transposed(self.multiply(right))
            cast_right = right.astype(self.dtype)

            def compute_term(start: int, stop: int) -> Array:
                block = self.read_rows(start, stop)
                return block.T @ (block @ cast_right)

            return sum_blocks(self.row_count, self._block_size, right.shape, compute_term)

    @cached_property
    def exact_scatter(self) -> Doubles | None:
        """`A.T @ A` with float64 precision for any `dtype`, or None unless X is small integers."""
        if is_sparse(self.X) or self.is_transposed:
            return None
        scatter = compute_integer_scatter(self.X, self.mean)
        return None if scatter is None else scatter * self.inverse_scale * self.inverse_scale

    def _prefers_sparse_scatter(self) -> bool:
        """Return whether the sparse product is faster, and its correction cannot cancel digits."""
        S, S_transposed, *_ = self._sparse_factors
        nonzero_counts = np.diff((S if self.is_transposed else S_transposed).indptr)
        n = self.X.shape[0]
        is_nearly_full = (0.99 * n < nonzero_counts) & (nonzero_counts < n)
        sparse_cost = _SPARSE_PRODUCT_COST * np.square(np.diff(S.indptr), dtype=np.float64).sum()
        dense_cost = self.row_count * self.column_count**2
        return bool(sparse_cost < dense_cost and not is_nearly_full.any())

    def _compute_sparse_scatter(self) -> Doubles:
        S, S_transposed, p, q = self._sparse_factors
        correction = np.outer(S_transposed @ p - np.einsum("i,i", p, p) / 2 * q, q)
        return multiply_csr(S_transposed, S) - correction - correction.T

    def compute_scatter(self, basis: Doubles | None = None) -> Doubles:
        """Return the scatter matrix `A.T @ A`, or that of `A @ basis`."""
        if basis is None and self.exact_scatter is not None:
            return self.exact_scatter
        if basis is None and self.is_sparse and self._prefers_sparse_scatter():
            return self._compute_sparse_scatter()
        size = self.column_count if basis is None else basis.shape[1]

        def compute_term(start: int, stop: int) -> Array:
            block = self.read_rows(start, stop)
            if basis is not None:
                block = block @ basis
            return block.T @ block

        with use_serial_blas():
            if basis is not None and self.is_sparse and size < self.column_count:
                projected = self.multiply(basis)
                return projected.T @ projected
            block_size = max(self._block_size, min(_SCATTER_BLOCK_ROWS, 4 * size))
            return sum_blocks(self.row_count, block_size, (size, size), compute_term)
