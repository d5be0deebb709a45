"""Column means and centered norms, shifted and scaled to avoid cancellation and overflow."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse, round_to_power_of_two
from lowdim._core.backend import get_backend
from lowdim._core.kernels import kernel
from lowdim._core.memory import require_memory
from lowdim._core.threads import compute_block_size
from lowdim.linear.blocks import read_dense_block, sum_blocks


class Moments(NamedTuple):
    """The row count, the column means, and the norm of each centered column."""

    n_rows: int
    mean: Doubles
    norms: Doubles

    @property
    def scale(self) -> float:
        """A power-of-two divisor with which squares neither overflow nor underflow."""
        return round_to_power_of_two(self.norms.max())

    def compute_variance_ratios(self, norms: Doubles) -> Doubles:
        """Return the explained variance ratios of components with singular values `norms`."""
        scale = self.scale
        return (norms / scale) ** 2 / (((self.norms / scale) ** 2).sum() or 1.0)

    def compute_mean_shift(self, other: Moments) -> Doubles:
        """Return the vector whose outer product is the between-group scatter of two groups."""
        weight = self.n_rows * other.n_rows / (self.n_rows + other.n_rows)
        return (other.mean - self.mean) * np.sqrt(weight)

    def merge(self, other: Moments) -> Moments:
        """Return the moments of the union of two groups of rows."""
        n = self.n_rows + other.n_rows
        norms = np.hypot(np.hypot(self.norms, other.norms), self.compute_mean_shift(other))
        return Moments(n, self.mean + (other.mean - self.mean) * (other.n_rows / n), norms)


@kernel(writes="sums squares")
def _add_power_sums(
    rows: Array, origin: Doubles, scale: float, sums: Doubles, squares: Doubles
) -> None:
    for i in range(len(rows)):
        for j in range(rows.shape[1]):
            offset = (rows[i, j] - origin[j]) * scale
            sums[j] += offset
            squares[j] += offset * offset


def compute_power_sums(X: Array, origin: Doubles, scale: float) -> Doubles:
    """Return each column's sums of `(x - origin) * scale`, and of its square."""
    n, column_count = X.shape

    def compute_term(start: int, stop: int) -> Doubles:
        out = np.zeros((2, column_count))
        _add_power_sums(read_dense_block(X[start:stop]), origin, scale, out[0], out[1])
        return out

    return sum_blocks(n, compute_block_size(column_count, 1 << 22), (2, column_count), compute_term)


def _compute_dense_moments(X: Array, scale: float) -> Moments:
    n, origin = len(X), X[0].astype(np.float64)
    with np.errstate(over="ignore", invalid="ignore"):
        sums, squares = get_backend().compute_power_sums(X, origin, 1 / scale)
        norms = np.sqrt(np.maximum(squares - sums * (sums / n), 0))
        return Moments(n, origin + sums / n * scale, norms * scale)


def _compute_sparse_moments(X: csr_matrix) -> Moments:
    n, column_count = X.shape
    job = f"Computing the moments of {column_count:,} sparse columns"
    require_memory(72 * column_count + 24 * X.nnz, job, "Remove the empty columns.")
    scale = round_to_power_of_two(np.abs(X.data).max(initial=0))
    values, columns = np.divide(X.data, scale, dtype=np.float64), X.indices.astype(np.intp)
    zero_counts = n - np.bincount(columns, minlength=column_count)
    origin = np.where(zero_counts, 0, X[:1].toarray()[0].astype(np.float64) / scale)
    values -= origin[columns]
    mean = np.bincount(columns, values, column_count) / n
    squares = np.bincount(columns, values**2, column_count) - n * mean**2
    return Moments(n, (origin + mean) * scale, np.sqrt(np.maximum(squares, 0)) * scale)


def compute_column_moments(X: Matrix) -> Moments:
    """Return the moments of dense or canonical CSR rows. NaN and infinity propagate to `norms`."""
    if is_sparse(X):
        return _compute_sparse_moments(X)
    moments = _compute_dense_moments(X, 1.0)
    if not 1e-100 < moments.norms.max() < 1e100:
        rows = np.asarray(X)
        moments = _compute_dense_moments(
            X, round_to_power_of_two(max(float(rows.max()), -float(rows.min())))
        )
    return moments
