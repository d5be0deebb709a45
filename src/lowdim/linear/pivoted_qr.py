"""Column subset selection by QR with column pivoting, computed as a pivoted Cholesky."""

from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Doubles, Longs, Matrix, is_sparse
from lowdim._core.memory import require_memory
from lowdim._core.progress import pause_progress, report_progress
from lowdim._core.threads import use_serial_blas
from lowdim.linear.blocks import shift_and_scale
from lowdim.linear.centered import CenteredMatrix
from lowdim.linear.moments import Moments

# A column with a smaller fraction of its variance remaining counts as linearly dependent. This is
# a few thousand float64 roundings; a lower value would select columns for their rounding error.
_RANK_TOLERANCE = 1e-12
# The estimated cost per entry of a memory-bound pass over X, in BLAS multiply-adds. It decides
# between one pass per pivot and forming the scatter matrix once.
_PASS_COST = 80


class Pivots(NamedTuple):
    """The columns in pivot order, and the additional variance fraction that each explains."""

    columns: Longs
    variance_ratios: Doubles


def select_pivot_columns(X: Matrix, moments: Moments, n_components: float | None) -> Pivots:
    """Greedily select the centered column that is farthest from the span of those selected.

    `n_components` is a count, a variance fraction below 1, or None for the rank of `X`. The factor
    R is the Cholesky factor of the scatter matrix, so Q is never formed, and only the selected
    columns of the scatter matrix are required.
    """
    row_count, column_count = X.shape
    A = CenteredMatrix(X, moments.mean, moments.scale, np.float64)
    count = int(n_components) if n_components is not None and n_components >= 1 else None
    max_count = min(count or column_count, row_count, column_count)
    pass_cost = _PASS_COST * (X.nnz + row_count if is_sparse(X) else row_count * column_count)
    forms_scatter = (
        column_count <= min(row_count, 4096)
        and row_count * column_count * column_count / 2 < max_count * pass_cost
    )
    squared_norms = (moments.norms / moments.scale) ** 2
    residuals, total, R = squared_norms.copy(), squared_norms.sum(), np.empty((0, column_count))
    columns: list[int] = []
    variance_ratios: list[float] = []
    with use_serial_blas():
        scatter = A.compute_scatter() if forms_scatter else None
        while (step := len(columns)) < max_count and residuals.any():
            if count is None and n_components is not None and sum(variance_ratios) > n_components:
                break
            if step == len(R):
                capacity = max_count if count else min(max_count, 2 * step + 64)
                job = f"Selecting {capacity:,} of {column_count:,} columns"
                require_memory(16 * capacity * column_count, job, "Lower n_components.")
                R = np.vstack([R, np.empty((capacity - step, column_count))])
            j = int(residuals.argmax())
            if scatter is None:
                with pause_progress():
                    column = shift_and_scale(
                        X[:, j : j + 1], A.mean[j : j + 1], A.inverse_scale, np.float64
                    )
                    products = A.multiply_transposed(column)[:, 0]
            else:
                products = scatter[j]
            R[step] = (products - R[:step, j] @ R[:step]) / np.sqrt(residuals[j])
            gains = np.minimum(R[step] ** 2, residuals)
            residuals -= gains
            residuals[j] = 0
            residuals[residuals <= _RANK_TOLERANCE * squared_norms] = 0
            columns.append(j)
            variance_ratios.append(gains.sum() / total)
            report_progress(step / max_count)
    squared_norms[columns] = -1
    padding = np.argsort(-squared_norms, kind="stable")[: max(0, (count or 1) - len(columns))]
    return Pivots(
        np.array([*columns, *padding], np.int64), np.append(variance_ratios, np.zeros(len(padding)))
    )
