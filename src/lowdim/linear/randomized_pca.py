"""Randomized PCA by subspace iteration (Halko, Martinsson and Tropp 2011).

It runs in float32 with batch-invariant products, and uses Cholesky QR instead of Householder QR.
"""

import numpy as np
from scipy import linalg

from lowdim._core.arrays import Floats
from lowdim._core.microkernels import pack_panels
from lowdim._core.threads import use_serial_blas
from lowdim.linear.lanczos import normalize_signs
from lowdim.linear.products import multiply_matrices, multiply_panels

# Norms are clipped at this factor times this quantile. The quantile tolerates 5% of outliers, and
# the factor leaves light-tailed data unchanged; lower values would distort its axes.
_OUTLIER_QUANTILE = 0.95
_OUTLIER_FACTOR = 2.0


def compute_principal_axes(
    centered: Floats, count: int, rng: np.random.Generator, n_iter: int
) -> Floats:
    """Return up to `count` principal axes as columns, in order of decreasing variance.

    They are exact if `count` equals the column count. Otherwise each of the `n_iter` iterations
    refines them, the leading axes first. Each axis's entry of largest magnitude is positive.
    """
    n_rows, n_columns = centered.shape
    count = min(count, n_rows, n_columns)
    with use_serial_blas():
        if count == n_columns:
            basis, projected = np.eye(count, dtype=np.float32), centered
        else:
            panels = pack_panels(centered)
            projected = rng.standard_normal((n_rows, count), np.float32)
            for remaining in range(n_iter, -1, -1):
                basis = _orthonormalize_columns(multiply_panels(projected.T, panels, n_columns).T)
                basis = basis if remaining else _orthonormalize_columns(basis)
                projected = multiply_matrices(centered, basis)
                projected = _orthonormalize_columns(projected) if remaining else projected
        scatter = multiply_matrices(projected.T, projected).astype(np.float64)
        axes = multiply_matrices(basis, linalg.eigh(scatter, driver="evd")[1][:, ::-1])
    return normalize_signs(axes)


def _orthonormalize_columns(columns: Floats) -> Floats:
    """Orthonormalize by shifted Cholesky QR, which is several times as fast as Householder QR.

    Directions 1,000 times weaker than the others get a norm below 1; a second call corrects that.
    """
    gram = multiply_matrices(columns.T, columns).astype(np.float64)
    norms = np.sqrt(gram.diagonal()) + 1e-15
    gram /= np.outer(norms, norms)
    shift = 1e-6
    while (factor := linalg.lapack.dpotrf(gram + shift * np.eye(len(gram))))[1]:
        shift *= 10
    return multiply_matrices(columns, linalg.lapack.dtrtri(factor[0])[0] / norms[:, None])


def clip_outlier_norms(centered: Floats) -> Floats:
    """Clip the norms of outlying rows, so that a few rows cannot determine the principal axes."""
    norms = np.sqrt(np.einsum("ij,ij->i", centered, centered))
    limit = np.float32(_OUTLIER_FACTOR) * np.quantile(norms, _OUTLIER_QUANTILE, method="lower")
    if not 0 < limit < norms.max():
        return centered
    clipped: Floats = centered * (limit / np.maximum(norms, limit))[:, None]
    return clipped
