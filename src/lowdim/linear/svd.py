"""Truncated SVD of an implicitly centered matrix.

The exact solvers take eigenpairs of the scatter matrix of the shorter side, directly or by block
Lanczos. Unlike plain eigendecomposition, they detect when squaring has lost the precision of a
requested component, and then repeat in float64 or refine with a second pass.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike
from scipy import linalg

from lowdim._core.arrays import Doubles, Matrix, is_sparse
from lowdim._core.backend import CenteredOperator, get_backend, is_cpu_active
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.memory import require_memory
from lowdim._core.threads import get_thread_count, use_serial_blas
from lowdim.linear.blocks import estimate_block_sums_size
from lowdim.linear.centered import CenteredMatrix
from lowdim.linear.lanczos import (
    compute_dense_eigenpairs,
    compute_leading_eigenpairs,
    extend_orthonormal_basis,
    normalize_signs,
)
from lowdim.linear.moments import Moments
from lowdim.linear.randomized_pca import compute_principal_axes

# An eigenvalue below this fraction of the largest is recomputed at a higher precision. At these
# values it still has about three (float32) or seven (float64) significant digits; higher
# tolerances trigger the slower pass more often.
FLOAT32_TOLERANCE = 1e-4
FLOAT64_TOLERANCE = 1e-9
# The first component count tried for a variance fraction: one Lanczos block. Too few costs a
# repeated solve, and too many a slower first one.
_INITIAL_COMPONENT_COUNT = 32
# The randomized solver's extra components and subspace iterations. Both trade time for accuracy;
# they are the defaults of scikit-learn's TruncatedSVD.
_OVERSAMPLE_COUNT, _ITERATION_COUNT = 10, 5


class Spectrum(NamedTuple):
    """Singular values in descending order, and the right singular vectors as columns."""

    values: Doubles
    axes: Doubles


def count_required_components(n_components: float, variance_ratios: Doubles) -> int:
    """Convert `n_components`, a count or a variance fraction below 1, to a count."""
    if n_components >= 1:
        return int(n_components)
    if not variance_ratios.any():
        return 1
    index = int(np.searchsorted(np.cumsum(variance_ratios), n_components, "right"))
    return min(len(variance_ratios), 1 + index)


def _plan_lanczos(X: Matrix, count: int) -> tuple[int, int]:
    """Return the Lanczos block size and the maximum number of blocks."""
    block_size = 16 if is_sparse(X) or count <= 16 else 32
    return block_size, (12 * count + 512) // block_size


def _is_direct_cheaper(X: Matrix, count: int) -> bool:
    """Compare the direct and Lanczos solvers by estimated counts of dense multiply-adds."""
    short_side, long_side = sorted(X.shape)
    vector_count = 6 * count + 192
    product_cost = 40 * (X.nnz + long_side) if is_sparse(X) else 3 * short_side * long_side
    lanczos_cost = (
        vector_count * (product_cost + 12 * short_side * vector_count) + 50 * vector_count**3
    )
    direct_cost = short_side * short_side * (long_side / 2 + 5 * short_side)
    return 2 * vector_count > short_side or direct_cost < lanczos_cost


def _compute_clamped_eigenpairs(scatter: Doubles, count: int) -> tuple[Doubles, Doubles]:
    eigenvalues, vectors = compute_dense_eigenpairs(scatter, count)
    return np.maximum(eigenvalues, 0), vectors


def _refine_in_subspace(A: CenteredOperator, basis: Doubles) -> Spectrum:
    """Apply Rayleigh-Ritz to a `basis` of approximate singular vectors, with an SVD's accuracy."""
    if A.is_transposed:
        axes, values, _ = linalg.svd(A.multiply(basis), full_matrices=False)
        return Spectrum(values, axes)
    return compute_subspace_spectrum(A.compute_scatter(basis), basis)


def compute_subspace_spectrum(scatter: Doubles, basis: Doubles) -> Spectrum:
    """Return the spectrum, given the `scatter` in a `basis` of approximate singular vectors.

    The coordinates in that basis are nearly uncorrelated. Scaled to unit norm they have a
    well-conditioned scatter matrix, whose square root preserves the smallest singular values.
    """
    norms = np.sqrt(scatter.diagonal())
    divisors = np.where(norms > 0, norms, 1)
    eigenvalues, vectors = _compute_clamped_eigenpairs(
        scatter / divisors / divisors[:, None], len(scatter)
    )
    _, values, rotation = linalg.svd((vectors * np.sqrt(eigenvalues)).T * norms)
    return Spectrum(values, basis @ rotation.T)


def _decompose_scatter(scatter: Doubles, count: int, tolerance: float) -> tuple[Doubles, Doubles]:
    """Return `count` eigenpairs. For a few, try Lanczos first to avoid a tridiagonalization."""
    n, block_size = len(scatter), 8
    if n >= max(512, 12 * count):
        eigenvalues, vectors = compute_leading_eigenpairs(
            scatter.__matmul__,
            n,
            count,
            np.random.default_rng(0),
            block_size=block_size,
            max_blocks=n // 24,
            tolerance=tolerance,
            eigenvalue_floor=0,
        )
        residuals = np.linalg.norm(scatter @ vectors - vectors * eigenvalues, axis=0)
        has_converged = (residuals < 2 * tolerance * eigenvalues).all()
        if has_converged and not _may_miss_multiplicity(eigenvalues, block_size):
            return eigenvalues, vectors
    return _compute_clamped_eigenpairs(scatter, count)


def _may_miss_multiplicity(eigenvalues: Doubles, block_size: int) -> bool:
    """Return whether an eigenvalue occurs `block_size` times, the most that Lanczos can find."""
    run_ends = eigenvalues[block_size - 1 : -1]
    is_repeated = run_ends >= eigenvalues[: len(run_ends)] * (1 - 1e-4)
    is_above_last = run_ends > 1.0001 * abs(eigenvalues[-1])
    is_significant = run_ends > FLOAT64_TOLERANCE * eigenvalues[0]
    return bool((is_repeated & is_above_last & is_significant).any())


def _solve_eigenproblem(
    A: CenteredOperator, count: int, is_direct: bool, seed: int
) -> tuple[Doubles, Doubles, Doubles | None]:
    """Return `count` eigenpairs of `A.T @ A`, and that matrix if it was formed."""
    tolerance = 1e-5 if get_working_dtype(A.X.dtype) == np.float32 else 1e-7
    if is_direct:
        scatter = A.compute_scatter()
        return *_decompose_scatter(scatter, count, tolerance / 10), scatter
    block_size, max_blocks = _plan_lanczos(A.X, count)
    max_basis_size = block_size * max_blocks
    while True:
        eigenvalues, vectors = compute_leading_eigenpairs(
            A.multiply_scatter,
            A.column_count,
            count,
            np.random.default_rng(seed),
            block_size=block_size,
            max_blocks=max_blocks,
            tolerance=tolerance,
            eigenvalue_floor=FLOAT64_TOLERANCE,
        )
        if not _may_miss_multiplicity(eigenvalues, block_size):
            return np.maximum(eigenvalues, 0), vectors, None
        block_size, max_blocks = count, max(8, max_basis_size // count)


def _are_eigenvalues_accurate(
    eigenvalues: Doubles, vectors: Doubles, scatter: Doubles | None, dtype: DTypeLike
) -> bool:
    """Return whether all `eigenvalues` are well above the rounding error of products in `dtype`."""
    if dtype == np.float64:
        max_rank = len(eigenvalues) if scatter is None else np.count_nonzero(scatter.diagonal())
        return bool((eigenvalues[:max_rank] > FLOAT64_TOLERANCE * eigenvalues[0]).all())
    error_scale = eigenvalues[0] if scatter is None else scatter.diagonal() @ vectors**2
    return bool((eigenvalues >= FLOAT32_TOLERANCE * error_scale - 1e-14 * eigenvalues[0]).all())


def _require_solver_memory(X: Matrix, count: int, is_direct: bool) -> None:
    short_side, long_side = sorted(X.shape)
    basis_size = min(short_side, int(np.prod(_plan_lanczos(X, count))))
    entry_count = 6 * short_side**2 if is_direct else (short_side + 4 * basis_size) * basis_size
    entry_count += 3 * count * (long_side if is_sparse(X) else X.shape[1])
    term_size = short_side * (short_side if is_direct else 2 * max(count, 32))
    entry_count += estimate_block_sums_size(term_size)
    block_entry_count = max(1 << 20, (2048 if is_direct else 512) * short_side)
    entry_count += min(short_side * long_side, get_thread_count() * block_entry_count)
    if is_sparse(X):  # A product is padded to 16 columns, and its correction is as large.
        entry_count += 40 * (X.shape[1] if is_direct else long_side)
    require_memory(
        8 * entry_count + (48 * X.nnz if is_sparse(X) else 0),
        f"PCA of {X.shape[0]:,} x {X.shape[1]:,} values",
        "Lower n_components, or fit a sample of the rows.",
    )


def _compute_exact_spectrum(
    X: Matrix, moments: Moments, n_components: float, solver: str, seed: int
) -> Spectrum:
    (row_count, column_count), short_side = X.shape, min(X.shape)
    is_fraction, is_transposed = n_components < 1, row_count < column_count
    requires_float64 = is_sparse(X) or not is_cpu_active()
    dtype = np.dtype(np.float64) if requires_float64 else get_working_dtype(X.dtype)
    trial_count = min(_INITIAL_COMPONENT_COUNT, short_side) if is_fraction else int(n_components)
    build_centered = get_backend().CenteredMatrix
    while True:
        is_direct = _is_direct_cheaper(X, trial_count) if solver == "auto" else solver == "direct"
        trial_count = short_side if is_direct and is_fraction else trial_count
        _require_solver_memory(X, trial_count, is_direct)
        A = build_centered(X, moments.mean, moments.scale, dtype, is_transposed)
        eigenvalues, vectors, scatter = _solve_eigenproblem(A, trial_count, is_direct, seed)
        variance_ratios = moments.compute_variance_ratios(np.sqrt(eigenvalues) * moments.scale)
        if is_fraction and trial_count < short_side and 0 < variance_ratios.sum() <= n_components:
            trial_count = min(3 * trial_count, short_side)
            continue
        count = count_required_components(n_components, variance_ratios)
        # Centering reduces the rank of a wide matrix by one.
        rank = max(1, min(count, row_count - 1)) if is_transposed else count
        eigenvalues, vectors = eigenvalues[:rank], vectors[:, :rank]
        is_float64 = dtype == np.float64 or (is_direct and A.exact_scatter is not None)
        if is_float64 or _are_eigenvalues_accurate(eigenvalues, vectors, scatter, dtype):
            break
        dtype = np.dtype(np.float64)
    column_scatter = None if is_transposed else scatter
    if _are_eigenvalues_accurate(eigenvalues, vectors, column_scatter, np.float64):
        values = np.sqrt(eigenvalues)
        axes = A.multiply(vectors / values) if is_transposed else vectors
    else:
        A = build_centered(X, moments.mean, moments.scale, np.float64, is_transposed)
        if scatter is not None and rank < short_side:
            _require_solver_memory(X, short_side, True)
            vectors = _compute_clamped_eigenpairs(scatter, short_side)[1]
        values, axes = _refine_in_subspace(A, vectors)
    if len(values) < count:  # Append a null-space vector for the component lost to centering.
        random_vector = np.random.default_rng(0).standard_normal((column_count, 1))
        values = np.append(values, 0)
        axes = np.hstack([axes, extend_orthonormal_basis(random_vector, axes)])
    return Spectrum(values[:count], axes[:, :count])


def _compute_randomized_spectrum(X: Matrix, moments: Moments, count: int, seed: int) -> Spectrum:
    require_memory(12 * X.size, 'PCA with svd_solver="randomized"', 'Use svd_solver="auto".')
    rows = CenteredMatrix(X, moments.mean, moments.scale, np.float32).read_rows(0, X.shape[0])
    approximate_axes = compute_principal_axes(
        rows, count + _OVERSAMPLE_COUNT, np.random.default_rng(seed), _ITERATION_COUNT
    )
    basis = linalg.qr(approximate_axes.astype(np.float64), mode="economic")[0]
    A = CenteredMatrix(X, moments.mean, moments.scale, np.float64)
    values, axes = _refine_in_subspace(A, basis)
    if values[count - 1] ** 2 <= FLOAT64_TOLERANCE * values[0] ** 2:
        values, axes = _refine_in_subspace(A, axes)
    return Spectrum(values[:count], axes[:, :count])


def compute_centered_spectrum(
    X: Matrix, moments: Moments, n_components: float, solver: str = "auto", seed: int = 0
) -> Spectrum:
    """Decompose `X - moments.mean`. `n_components` is a count, or a variance fraction below 1.

    The `"direct"` solver forms the scatter matrix, `"lanczos"` only multiplies by it, and `"auto"`
    selects the cheaper. `"randomized"` uses `compute_principal_axes`, and requires dense rows and a
    count.
    """
    with use_serial_blas():
        if solver == "randomized":
            values, axes = _compute_randomized_spectrum(X, moments, int(n_components), seed)
        else:
            values, axes = _compute_exact_spectrum(X, moments, n_components, solver, seed)
    return Spectrum(values * moments.scale, normalize_signs(axes))


def merge_spectra(first: Spectrum, second: Spectrum, mean_shift: Doubles, count: int) -> Spectrum:
    """Return up to `count` components of two merged groups of rows, as in incremental PCA.

    A group's axes, scaled by its singular values, have the group's scatter matrix and replace its
    rows. `mean_shift` comes from `Moments.compute_mean_shift`.
    """
    rows = np.vstack([(first.axes * first.values).T, (second.axes * second.values).T, mean_shift])
    # The solver assumes that centering reduces the rank by one; a zero row compensates.
    rows = np.vstack([rows, np.zeros_like(mean_shift)])
    raw_moments = Moments(len(rows), np.zeros_like(mean_shift), np.hypot.reduce(rows, axis=0))
    count = min(count, len(rows) - 1, len(mean_shift))
    return compute_centered_spectrum(rows, raw_moments, count, "direct")
