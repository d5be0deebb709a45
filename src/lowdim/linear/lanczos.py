"""Leading eigenpairs of a symmetric operator, by block Lanczos with full reorthogonalization."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from lowdim._core.arrays import Array, Doubles
from lowdim._core.microkernels import PANEL_WIDTH
from lowdim._core.threads import use_serial_blas

# About 25 float32 roundings: a smaller residual is unreachable with float32 products.
_DEFAULT_TOLERANCE = 3e-6
# Bounds the time and the basis memory. Only clustered eigenvalues converge slowly enough to hit it.
_DEFAULT_MAX_BLOCKS = 30


def normalize_signs(vectors: Array) -> Array:
    """Flip each column so that its entry of largest magnitude is positive."""
    maxima, negated_minima = vectors.max(axis=0), -vectors.min(axis=0)
    is_flipped = negated_minima > maxima
    if len(tied := np.flatnonzero(negated_minima == maxima)):  # The first such entry decides.
        is_flipped[tied] = vectors[:, tied].argmin(axis=0) < vectors[:, tied].argmax(axis=0)
    return vectors * np.where(is_flipped, -1, 1).astype(vectors.dtype)


def extend_orthonormal_basis(block: Doubles, basis: Doubles) -> Doubles:
    """Return orthonormal columns that span what `block` adds to an orthonormal `basis`.

    If `block` is rank-deficient, the extra columns are arbitrary. Call inside `use_serial_blas`.
    """
    for _ in range(4):
        initial_square = np.einsum("ij,ij->j", block, block).max()
        block = block - ((block.T @ basis) @ basis.T).T
        squares, rotation = linalg.eigh(block.T @ block, driver="evd")
        if squares[0] <= 1e-8 * initial_square:
            block = linalg.qr(block, mode="economic")[0]
            continue
        block = block @ (rotation / np.sqrt(squares))
        if squares[0] > 1e-3 * initial_square:  # Little cancellation, so one pass is enough.
            break
    return block


def compute_dense_eigenpairs(matrix: Doubles, count: int) -> tuple[Doubles, Doubles]:
    """Return the `count` largest eigenvalues of a symmetric matrix, and their vectors."""
    n, values = len(matrix), np.empty(0)
    if 8 * count < n:
        values, vectors = linalg.eigh(
            matrix, check_finite=False, subset_by_index=(n - count, n - 1)
        )
    if len(values) < count:  # Bisection can miss eigenvalues in a tight cluster.
        values, vectors = linalg.eigh(matrix, check_finite=False, driver="evd")
    return values[::-1][:count], vectors[:, ::-1][:, :count]


def compute_leading_eigenpairs(
    apply_operator: Callable[[Doubles], Doubles],
    n: int,
    count: int,
    rng: np.random.Generator,
    *,
    block_size: int | None = None,
    max_blocks: int = _DEFAULT_MAX_BLOCKS,
    tolerance: float = _DEFAULT_TOLERANCE,
    eigenvalue_floor: float = 1.0,
) -> tuple[Doubles, Doubles]:
    """Return the `count` largest eigenpairs of `apply_operator`, which maps blocks of `n` rows.

    It stops after `max_blocks` products, or when each residual is below `tolerance` times the
    larger of its eigenvalue and `eigenvalue_floor` times the largest eigenvalue. A repeated
    eigenvalue is found at most `block_size` times.
    """
    block_size = block_size or -(-(count + 4) // PANEL_WIDTH) * PANEL_WIDTH
    if n <= 8 * block_size:
        with use_serial_blas():
            values, vectors = compute_dense_eigenpairs(apply_operator(np.eye(n)), count)
        return values, normalize_signs(vectors)
    block, max_basis_size = rng.standard_normal((n, block_size)), min(n, max_blocks * block_size)
    basis = np.empty((n, max_basis_size), order="F")
    projected = np.zeros((max_basis_size, max_basis_size))
    basis_size = last_checked_size = 0
    with use_serial_blas():
        while True:
            block = extend_orthonormal_basis(
                block[:, : max_basis_size - basis_size], basis[:, :basis_size]
            )
            current = slice(basis_size, basis_size := basis_size + block.shape[1])
            basis[:, current], product = block, apply_operator(block)
            # In exact arithmetic, the product lies in the last two blocks and the next one.
            recent = slice(max(0, current.start - block_size), basis_size)
            projected[current, recent] = product.T @ basis[:, recent]
            block = product - (projected[current, recent] @ basis[:, recent].T).T
            # A convergence check costs a dense eigensolve, so it runs after each 15% of growth.
            if basis_size < min(max_basis_size, max(2 * count, 1.15 * last_checked_size)):
                continue
            last_checked_size = basis_size
            values, rotation = linalg.eigh(projected[:basis_size, :basis_size], driver="evd")
            min_eigenvalue = eigenvalue_floor * np.abs(values).max()
            values, rotation = values[::-1][:count], rotation[:, ::-1][:, :count]
            squares = ((block.T @ block) @ rotation[current] * rotation[current]).sum(axis=0)
            residuals = np.sqrt(np.maximum(squares, 0))
            has_converged = (residuals <= tolerance * np.maximum(values, min_eigenvalue)).all()
            if has_converged or basis_size == max_basis_size:
                return values, normalize_signs(basis[:, :basis_size] @ rotation)
