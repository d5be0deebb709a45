"""Local estimators of intrinsic dimension, from each row's nearest neighbors.

Maximum likelihood (Levina and Bickel 2004) and TwoNN (Facco et al. 2017) use the neighbors'
distances. Local PCA (Fukunaga and Olsen 1971) uses their covariance.
"""

from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Matrix
from lowdim._core.threads import run_parallel_blocks, use_serial_blas

# TwoNN omits this fraction of the largest ratios, whose heavy tail would dominate the fit.
# Omitting more is more robust, but raises the variance.
_TWONN_TRIM_FRACTION = 0.1
# Local PCA counts eigenvalues above this fraction of the largest (Fukunaga and Olsen 1971).
# Lower counts noise and curvature as dimensions; higher misses directions of low variance.
_MIN_EIGENVALUE_RATIO = 0.05
_NORMAL_IQR = 1.349  # The interquartile range of the standard normal distribution.


class Estimate(NamedTuple):
    """A dimension, its standard deviation, and the typical radius at which it was estimated."""

    dimension: float
    spread: float
    scale: float
    per_row: Doubles | None = None


def compute_inverse_dimensions(distances: Doubles) -> Doubles:
    """Return each row's maximum likelihood estimate of 1 / d, from its sorted distances."""
    return np.asarray(np.log(distances[:, -1:] / distances[:, :-1]).mean(axis=1))


def estimate_mle_dimension(distances: Doubles) -> Estimate:
    r"""Levina and Bickel's (2004) :math:`1 / d = \sum_{j < k} \log(r_k / r_j) / (k - 1)`.

    Averaging the inverses gives the maximum likelihood estimate of a dimension common to all rows.
    """
    inverses = compute_inverse_dimensions(distances)
    if not inverses.mean() > 0:
        raise ValueError(
            "method='mle' is undefined for X, because each row's neighbors are all equidistant."
        )
    per_row = 1 / np.maximum(inverses, 1e-3 * inverses.mean())
    quartiles = np.quantile(per_row, [0.25, 0.75])
    return Estimate(
        1 / inverses.mean(), np.ptp(quartiles) / _NORMAL_IQR, np.median(distances[:, -1]), per_row
    )


def estimate_twonn_dimension(distances: Doubles) -> Estimate:
    r"""Facco et al. (2017): fit :math:`-\log(1 - F(\mu)) = d \log \mu`, :math:`\mu = r_2/r_1`."""
    log_ratios = np.sort(np.log(distances[:, 1] / distances[:, 0]))
    trimmed = log_ratios[: int(len(log_ratios) * (1 - _TWONN_TRIM_FRACTION))]
    if not (squared_norm := np.square(trimmed).sum()) > 1e-9 * len(trimmed):
        raise ValueError(
            "method='twonn' is undefined for X, because the two nearest neighbors of most rows are "
            "equidistant, as on a grid. Try method='mle'."
        )
    slope = -(trimmed * np.log1p(-np.arange(len(trimmed)) / len(log_ratios))).sum() / squared_norm
    return Estimate(slope, slope / np.sqrt(len(trimmed)), np.median(distances[:, 1]))


def _compute_offsets(values: Matrix, rows: Array) -> Doubles:
    """Return `rows` as float64 offsets from the first. All-zero sparse columns are dropped."""
    subset = values[rows]
    if not isinstance(subset, np.ndarray):
        subset = subset[:, np.unique(subset.indices)].toarray()
    return subset.astype(np.float64) - subset[0]


def estimate_local_pca_dimension(
    values: Matrix, neighborhoods: Array, distances: Doubles
) -> Estimate:
    """Count the significant principal components of each neighborhood of row indices."""
    counts = np.empty(len(neighborhoods))

    def count_components(start: int, stop: int) -> None:
        for i in range(start, stop):
            offsets = _compute_offsets(values, neighborhoods[i])
            offsets = (offsets - offsets.mean(axis=0)) / np.abs(offsets).max()
            tall_matrix = offsets if offsets.shape[1] < len(offsets) else offsets.T
            variances = np.linalg.eigvalsh(tall_matrix.T @ tall_matrix)
            counts[i] = (variances > _MIN_EIGENVALUE_RATIO * variances[-1]).sum()

    with use_serial_blas():
        run_parallel_blocks(len(neighborhoods), 32, count_components)
    return Estimate(counts.mean(), counts.std(), np.median(distances[:, -1]))
