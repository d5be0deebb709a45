"""The lowest eigenvectors of a graph Laplacian (Belkin and Niyogi 2003).

Large graphs use Chebyshev-filtered subspace iteration (Zhou and Saad 2007). It needs only products
with the graph, and a row of the subspace is a whole number of SIMD vectors. It converges slowly on
a graph of large diameter, whose Laplacian has a small bandwidth; there, shift-invert Lanczos with a
banded Cholesky factor is used instead.
"""

import math
import warnings
from typing import NamedTuple

import numpy as np
from scipy import linalg
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import reverse_cuthill_mckee
from sklearn.exceptions import ConvergenceWarning

from lowdim._core.arrays import Array, Doubles, Floats, allocate_aligned_zeros, invert_permutation
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, load, splat, store
from lowdim._core.threads import run_parallel_blocks, use_serial_blas
from lowdim.linear.lanczos import (
    compute_dense_eigenpairs,
    compute_leading_eigenpairs,
    normalize_signs,
)

# The dense solver is exact but cubic. At this size it takes under 1e8 multiply-adds.
_MAX_DENSE_NODES = 300
# Extra vectors widen the spectral gap that the filter works with, and make each product slower.
_OVERSAMPLING = 6
# The amplification of one direction by one filter. More saves orthogonalizations, but the other
# directions lose that factor of their float32 precision: here, under 3 of 7 digits.
_MAX_FILTER_GAIN = 300.0
_MAX_FILTER_DEGREE = 500  # Bounds the products between two convergence tests to a tenth of all.
_MAX_PRODUCTS = 5000  # Bounds the time where the spectral gap is too small for convergence.
_DEFAULT_TOLERANCE = 1e-2  # Enough for an initialization, which the optimizer then changes.
_MAX_CHOLESKY_WORK = 1e9  # Multiply-adds, about a second. The work is quadratic in the bandwidth.


class _Eigenpairs(NamedTuple):
    values: Doubles
    vectors: Doubles
    converged: bool


@kernel(writes="out")
def _apply_recurrence_to_rows(
    start: int,
    stop: int,
    indptr: Array,
    indices: Array,
    data: Floats,
    block: Floats,
    coefficients: Floats,
    out: Floats,
) -> None:
    column_count = block.shape[1]
    for row in range(start, stop):
        for column in range(0, column_count, SIMD_WIDTH):
            product = splat(0)
            for edge in range(indptr[row], indptr[row + 1]):
                product += data[edge] * load(block, indices[edge] * column_count + column)
            offset = row * column_count + column
            addend = coefficients[1] * load(block, offset) + coefficients[2] * load(out, offset)
            store(out, offset, coefficients[0] * product + addend)


def _apply_recurrence(
    graph: csr_matrix, block: Floats, out: Floats, *coefficients: float
) -> Floats:
    """Set `out` to the linear combination of `graph @ block`, `block` and `out`, and return it."""
    factors = np.array(coefficients, np.float32)
    arguments = (graph.indptr, graph.indices, graph.data, block, factors, out)
    run_parallel_blocks(
        len(block), 8192, lambda start, stop: _apply_recurrence_to_rows(start, stop, *arguments)
    )
    return out


def _apply_chebyshev_filter(graph: csr_matrix, block: Floats, cutoff: float, degree: int) -> Floats:
    """Apply the Chebyshev polynomial that damps the eigenvalues from -1 to `cutoff`."""
    scale, shift = 2 / (cutoff + 1), (1 - cutoff) / (cutoff + 1)
    previous = block
    current = _apply_recurrence(graph, block, allocate_aligned_zeros(*block.shape), scale, shift, 0)
    for _ in range(degree - 1):
        _apply_recurrence(graph, current, previous, 2 * scale, 2 * shift, -1)
        previous, current = current, previous
    return current


def _solve_by_subspace_iteration(
    graph: csr_matrix,
    trivial_vector: Doubles,
    count: int,
    rng: np.random.Generator,
    tolerance: float,
) -> _Eigenpairs:
    """Return the `count` leading eigenpairs that are orthogonal to `trivial_vector`."""
    column_count = -(-(count + _OVERSAMPLING) // SIMD_WIDTH) * SIMD_WIDTH
    block, product_count = allocate_aligned_zeros(len(trivial_vector), column_count), 0
    block[:] = rng.standard_normal(block.shape, np.float32)
    while True:
        basis = block - np.outer(trivial_vector, trivial_vector @ block)
        basis = basis @ linalg.inv(linalg.cholesky(basis.T @ basis))
        block[:] = basis
        image: Array = allocate_aligned_zeros(*block.shape)
        image = _apply_recurrence(graph, block, image, 1, 0, 0).astype(np.float64)
        values, rotation = (array[..., ::-1] for array in linalg.eigh(basis.T @ image))
        vectors = basis @ rotation
        residuals = image @ rotation[:, :count] - vectors[:, :count] * values[:count]
        max_residual = max(tolerance * (1 - values[count - 1]), 2e-7)
        converged = bool(np.linalg.norm(residuals, axis=0).max() < max_residual)
        if converged or product_count > _MAX_PRODUCTS:
            return _Eigenpairs(values[:count], vectors[:, :count], converged)
        cutoff = float(np.clip(values[-1], -0.5, 1 - 1e-6))
        growth_rate = math.acosh((3 - cutoff) / (1 + cutoff))
        degree = int(np.clip(math.acosh(_MAX_FILTER_GAIN) / growth_rate, 2, _MAX_FILTER_DEGREE))
        block[:] = vectors
        block = _apply_chebyshev_filter(graph, block, cutoff, degree)
        product_count += degree


def _solve_by_shift_invert(
    graph: csr_matrix, trivial_vector: Doubles, count: int, rng: np.random.Generator
) -> _Eigenpairs | None:
    """As `_solve_by_subspace_iteration`; None if the bandwidth after reordering is too large."""
    node_count, order = len(trivial_vector), reverse_cuthill_mckee(graph, symmetric_mode=True)
    ranks = invert_permutation(order)
    rows, columns = np.repeat(ranks, np.diff(graph.indptr)), ranks[graph.indices]
    bandwidth = int((rows - columns).max())
    if node_count * bandwidth**2 > _MAX_CHOLESKY_WORK or 20 * bandwidth > node_count:
        return None
    band, is_lower, shift = np.zeros((bandwidth + 1, node_count)), rows > columns, 1e-10
    band[0] = 1 + shift
    band[(rows - columns)[is_lower], columns[is_lower]] = -graph.data[is_lower]
    factor = linalg.cholesky_banded(band, lower=True)

    def apply_inverse(block: Doubles) -> Doubles:
        block = (block - np.outer(trivial_vector, trivial_vector @ block))[order]
        solution = linalg.cho_solve_banded((factor, True), block, check_finite=False)[ranks]
        return solution - np.outer(trivial_vector, trivial_vector @ solution)

    inverse_values, vectors = compute_leading_eigenpairs(apply_inverse, node_count, count, rng)
    return _Eigenpairs(1 + shift - 1 / inverse_values, vectors, True)


def compute_laplacian_eigenvectors(
    graph: csr_matrix, count: int, rng: np.random.Generator, tolerance: float | None = None
) -> tuple[Doubles, Doubles]:
    r"""Solve :math:`(D - W) y = \lambda D y` for the `count` lowest :math:`\lambda` above zero.

    The graph W must be symmetric and connected. Return the eigenvalues, and the y as columns; both
    are padded with zeros if W has too few nodes. Warn if the iteration limit is reached before the
    residuals fall to `tolerance` times the last eigenvalue. None means 0.01, without a warning.
    """
    sqrt_degrees = np.sqrt(np.asarray(graph.astype(np.float64).sum(axis=1)).ravel()) + 1e-150
    data = graph.data / np.repeat(sqrt_degrees, np.diff(graph.indptr)) / sqrt_degrees[graph.indices]
    normalized, converged = csr_matrix((data, graph.indices, graph.indptr), graph.shape), True
    with use_serial_blas():
        if len(sqrt_degrees) <= max(_MAX_DENSE_NODES, 4 * (count + SIMD_WIDTH)):
            values, vectors = compute_dense_eigenpairs(normalized.toarray(), count + 1)
            values, vectors = values[1:], vectors[:, 1:]
        else:
            problem = (sqrt_degrees / np.linalg.norm(sqrt_degrees), count, rng)
            eigenpairs = _solve_by_shift_invert(normalized, *problem)
            values, vectors, converged = eigenpairs or _solve_by_subspace_iteration(
                normalized.astype(np.float32),
                *problem,
                _DEFAULT_TOLERANCE if tolerance is None else tolerance,
            )
    if not converged and tolerance is not None:
        warnings.warn(
            f"The eigenvectors had not converged to eigen_tol={tolerance} after {_MAX_PRODUCTS} "
            "matrix products. Raise n_neighbors or eigen_tol.",
            ConvergenceWarning,
            stacklevel=2,
        )
    padding = (0, count - len(values))
    vectors = np.pad(vectors / sqrt_degrees[:, None], [(0, 0), padding])
    return np.pad(1 - values, padding), normalize_signs(vectors)
