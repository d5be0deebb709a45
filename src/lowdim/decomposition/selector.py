"""Column subset selection by QR with column pivoting (Businger and Golub 1965).

The columns are centered implicitly, and only the pivots are computed, in `linear/pivoted_qr.py`.
"""

from dataclasses import KW_ONLY, field
from typing import Self

import numpy as np
from sklearn.feature_selection import SelectorMixin

from lowdim._core.arrays import Array, Doubles, Longs, Matrix, MatrixLike
from lowdim._core.estimator import define_estimator
from lowdim._core.schema import FEATURE_FIELDS, ArrayField, IndexField, Schema, SizeField
from lowdim._core.validation import get_column_names
from lowdim.decomposition.base import LinearEstimator, compute_finite_moments, validate_n_components
from lowdim.linear.pivoted_qr import select_pivot_columns


@define_estimator
class ColumnSelector(SelectorMixin, LinearEstimator):
    """Select the original columns that best span the centered data.

    Each step selects the column with the largest residual variance, given the columns selected so
    far, as QR with column pivoting does. Like PCA, the result depends on the columns' units.

    Parameters
    ----------
    n_components : int, float or None, default=None
        The number of columns; or, between 0 and 1, the fraction of the variance that they must
        explain; or None to drop only the columns that are constant or linearly dependent.
    n_jobs : int or None, default=None
        Threads; None or -1 is all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars.

    Attributes
    ----------
    columns_ : ndarray of shape (n_components_,)
        The column indices in the order of selection. `transform` keeps the input's order.
    explained_variance_ratio_ : ndarray of shape (n_components_,)
        The fraction of the total variance that each of `columns_` adds to a least-squares fit on
        the preceding ones. The sum is the fraction that the selection explains.
    n_components_ : int
    """

    n_components: float | None = None
    _: KW_ONLY
    n_jobs: int | None = None
    verbose: bool = False

    columns_: Longs = field(init=False)
    explained_variance_ratio_: Doubles = field(init=False)

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "n_components_": SizeField("n_components"),
            "columns_": IndexField("n_components", "n_features"),
            "explained_variance_ratio_": ArrayField("n_components"),
        }
    )

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Select columns of a dense or sparse matrix."""
        with self._fit_transaction("Selecting columns"):
            self._select_columns(self._validate_rows(X, reset=True))
        return self

    def fit_transform(self, X: MatrixLike, y: object = None) -> Matrix:
        """Select columns, and return them."""
        with self._fit_transaction("Selecting columns"):
            self._select_columns(matrix := self._validate_rows(X, reset=True))
            return matrix[:, np.sort(self.columns_)]

    def transform(self, X: MatrixLike) -> Matrix:
        """Return the selected columns. Sparse input gives sparse output."""
        self._require_fit("columns_")
        with self._execution_context("Copying columns"):
            self._require_finite(matrix := self._validate_rows(X, reset=False))
            return matrix[:, np.sort(self.columns_)]

    def _select_columns(self, matrix: Matrix) -> None:
        column_count = matrix.shape[1]
        requested_components = validate_n_components(
            self.n_components, column_count, f"n_features={column_count}"
        )
        moments = compute_finite_moments(matrix, get_column_names(self))
        pivots = select_pivot_columns(matrix, moments, requested_components)
        self.columns_, self.explained_variance_ratio_ = pivots
        self.n_components_ = len(self.columns_)

    def _get_support_mask(self) -> Array:
        self._require_fit("columns_")
        return np.isin(np.arange(self.n_features_in_), self.columns_)
