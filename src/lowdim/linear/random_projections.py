"""Seeded Johnson-Lindenstrauss transforms, which preserve squared norms in expectation.

The methods are Gaussian, block-sparse, orthonormal and subsampled randomized Hadamard.
"""

from typing import NamedTuple

import numpy as np
from scipy import linalg, sparse

from lowdim._core.arrays import Array, Doubles, Floats, Longs, Matrix, is_sparse
from lowdim._core.memory import require_memory
from lowdim._core.threads import compute_block_size, run_parallel_blocks, use_serial_blas
from lowdim.linear.blocks import sum_blocks
from lowdim.linear.linear_maps import (
    compute_hadamard_order,
    multiply_dense,
    multiply_hadamard,
    multiply_sparse,
)

METHODS = ("gaussian", "sparse", "orthonormal", "hadamard")
# Nonzeros per column of a sparse map. The time grows in proportion; with fewer, collisions between
# large entries distort sparse rows more.
DEFAULT_NONZERO_COUNT = 8
# Peak memory per matrix entry, including the copies made to factorize and to apply the map.
_BYTES_PER_ENTRY = {"gaussian": 12, "orthonormal": 28}
# Columns per triangular product. Smaller blocks skip more zeros, but BLAS is less efficient.
_TRIANGULAR_BLOCK_SIZE = 128


class RandomMap(NamedTuple):
    """A `matrix` with one row per component, or a Hadamard map's `weights` and `row_indices`."""

    matrix: Matrix | None = None
    weights: Doubles | None = None
    row_indices: Longs | None = None

    def apply(self, X: Matrix) -> Array:
        """Project dense or CSR rows."""
        if self.weights is not None and self.row_indices is not None:
            return multiply_hadamard(X, self.weights, self.row_indices)
        matrix = self.to_matrix()
        return multiply_sparse(X, matrix) if is_sparse(matrix) else multiply_dense(X, matrix.T)

    def to_matrix(self) -> Matrix:
        """Return the map as a matrix, materializing a Hadamard map."""
        if self.weights is None or self.row_indices is None:
            assert self.matrix is not None
            return self.matrix
        common_bit_counts = np.bitwise_count(
            self.row_indices[:, None] & np.arange(len(self.weights))
        )
        return np.where(common_bit_counts % 2, -self.weights, self.weights)


def _draw_gaussian(column_count: int, n_components: int, seed: int) -> Floats:
    out = np.empty((column_count, n_components), np.float32)

    def fill_block(start: int, stop: int) -> None:
        rng = np.random.Generator(np.random.SFC64([seed, start]))
        rng.standard_normal(dtype=np.float32, out=out[start:stop])
        out[start:stop] *= np.float32(n_components**-0.5)

    run_parallel_blocks(column_count, compute_block_size(n_components, 1 << 18), fill_block)
    return out


def _orthonormalize_columns(gaussian: Floats) -> Array:
    """Return the scaled Q of the QR with a positive diagonal, which is Haar-distributed.

    A tall input is well conditioned, so it is overwritten by Cholesky QR in float32.
    """
    column_count, n_components = gaussian.shape
    scale = np.sqrt(column_count / n_components)

    def compute_gram(start: int, stop: int) -> Floats:
        return gaussian[start:stop].T @ gaussian[start:stop]

    def apply_inverse(start: int, stop: int) -> None:
        for column_start in reversed(range(0, n_components, _TRIANGULAR_BLOCK_SIZE)):
            column_stop = column_start + _TRIANGULAR_BLOCK_SIZE
            gaussian[start:stop, column_start:column_stop] = (
                gaussian[start:stop, :column_stop] @ inverse[:column_stop, column_start:column_stop]
            )

    with use_serial_blas():
        if column_count < 2 * n_components + 16:  # Too ill-conditioned for Cholesky QR.
            Q, R = linalg.qr(gaussian.astype(np.float64), mode="economic")
            return Q * np.copysign(scale, R.diagonal())
        scatter = sum_blocks(
            column_count, max(2048, 4 * n_components), (n_components, n_components), compute_gram
        )
        cholesky_factor = linalg.lapack.spotrf(scatter.astype(np.float32))[0]
        inverse = linalg.lapack.strtri(cholesky_factor, overwrite_c=True)[0] * np.float32(scale)
        run_parallel_blocks(column_count, 1024, apply_inverse)
    return gaussian


def _draw_signs(size: int, rng: np.random.Generator) -> Doubles:
    return rng.integers(2, size=size, dtype=np.int8) * 2.0 - 1


def _draw_sparse_map(
    column_count: int, n_components: int, nonzero_count: int, rng: np.random.Generator
) -> sparse.csr_matrix:
    """Split the components into `nonzero_count` blocks, and give each column one entry in each."""
    offsets = np.arange(nonzero_count + 1) * n_components // nonzero_count
    rows = [
        rng.integers(offsets[b], offsets[b + 1], column_count, np.int32)
        for b in range(nonzero_count)
    ]
    data = _draw_signs(column_count * nonzero_count, rng) / np.sqrt(nonzero_count)
    arrays = data, np.column_stack(rows).ravel(), np.arange(column_count + 1) * nonzero_count
    return sparse.csc_matrix(arrays, (n_components, column_count)).tocsr()


def draw_random_map(
    method: str,
    column_count: int,
    n_components: int,
    seed: int,
    nonzero_count: int = DEFAULT_NONZERO_COUNT,
) -> RandomMap:
    """Draw a map to `n_components` dimensions. A sparse one has `nonzero_count` per column."""
    nonzero_count = min(nonzero_count, n_components)
    bytes_per_column = (
        40 * nonzero_count if method == "sparse" else n_components * _BYTES_PER_ENTRY.get(method, 0)
    )
    require_memory(
        # The minimum covers Hadamard's signs or the CSR offsets.
        column_count * max(bytes_per_column, 24) + 16 * n_components,
        f"A {method} map from {column_count:,} columns to {n_components:,}",
        'Use method="hadamard", or method="sparse" with a low density.',
    )
    rng = np.random.default_rng(seed)
    if method == "hadamard":
        row_indices = np.sort(
            rng.choice(compute_hadamard_order(column_count), n_components, replace=False)
        )
        return RandomMap(None, _draw_signs(column_count, rng) / np.sqrt(n_components), row_indices)
    if method == "sparse":
        return RandomMap(_draw_sparse_map(column_count, n_components, nonzero_count, rng))
    gaussian = _draw_gaussian(column_count, n_components, seed)
    return RandomMap((gaussian if method == "gaussian" else _orthonormalize_columns(gaussian)).T)
