"""Validation of parameters, and of the shape and dtype of input."""

import math
import numbers
import warnings
from collections.abc import Collection
from typing import Any, Literal, TypeGuard, overload

import numpy as np
from scipy.sparse import issparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_array, validate_data

from lowdim._core.arrays import Array, Matrix, MatrixLike
from lowdim._core.limits import MAX_THREADS


def check_integer(name: str, value: object, minimum: int, maximum: float = math.inf) -> int:
    """Return `value` as an int, after checking that `minimum <= value <= maximum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}.")
    if int(value) > maximum:
        raise ValueError(f"{name}={value} exceeds the limit of {maximum:,}. Lower {name}.")
    return int(value)


def check_number(
    name: str,
    value: object,
    minimum: float = 0,
    maximum: float = math.inf,
    *,
    exclude_minimum: bool = False,
) -> float:
    """Return `value` as a float, after checking that it is finite and within the bounds."""
    number = float(value) if isinstance(value, numbers.Real) else math.nan
    if not (math.isfinite(number) and minimum <= number <= maximum) or (
        exclude_minimum and number == minimum
    ):
        bounds = f"{'above' if exclude_minimum else 'of at least'} {minimum:g}"
        bounds += f" and at most {maximum:g}" if maximum < math.inf else ""
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}.")
    return number


def check_n_jobs(value: object) -> int | None:
    """Return `n_jobs`, after checking that it is None or a nonzero integer."""
    if value is not None and (not isinstance(value, numbers.Integral) or value == 0):
        raise ValueError(f"n_jobs must be a thread count, or -1 for all cores, not {value!r}.")
    if value is not None and int(value) > MAX_THREADS:
        raise ValueError(f"n_jobs={value} exceeds the limit of {MAX_THREADS:,}. Lower n_jobs.")
    return None if value is None else int(value)


@overload
def validate_input(
    estimator: BaseEstimator, X: MatrixLike, *, reset: bool, sparse: Literal[False] = False
) -> Array: ...
@overload
def validate_input(
    estimator: BaseEstimator, X: MatrixLike, *, reset: bool, sparse: bool
) -> Matrix: ...
def validate_input(
    estimator: BaseEstimator, X: MatrixLike, *, reset: bool, sparse: bool = False
) -> Matrix:
    """Return a matrix of real numbers, and record or check its columns as scikit-learn does.

    `prepare_input_rows` checks the values later, in the pass that hashes the rows.
    """
    has_feature_names = hasattr(estimator, "feature_names_in_")
    if (
        _is_real_array(X)
        and not has_feature_names
        and (reset or X.shape[1] == vars(estimator).get("n_features_in_"))
    ):
        if reset:
            vars(estimator)["n_features_in_"] = X.shape[1]
        return X
    if _is_real_array(values := _get_homogeneous_values(X)):
        validate_data(estimator, X, reset=reset, skip_check_array=True)
        return values
    formats = ["csr"] if sparse else False
    options = {"reset": reset, "accept_sparse": formats, "ensure_all_finite": False}
    return _require_real(validate_data(estimator, _fill_masked(X), **options), "X")


@overload
def check_matrix(X: MatrixLike, name: str, *, sparse: Literal[False] = False) -> Array: ...
@overload
def check_matrix(X: MatrixLike, name: str, *, sparse: bool) -> Matrix: ...
def check_matrix(X: MatrixLike, name: str, *, sparse: bool = False) -> Matrix:
    """Return the argument `name` of a function as a matrix of real numbers."""
    if _is_real_array(X):
        return X
    if not sparse and issparse(X):
        raise ValueError(f"{name} must be dense, but is sparse. Pass {name}.toarray().")
    options = {"accept_sparse": ["csr"], "ensure_all_finite": False, "input_name": name}
    return _require_real(check_array(_fill_masked(X), **options), name)


def _is_real_array(X: object) -> TypeGuard[Array]:
    """Return whether `X` can skip scikit-learn's checks, which dominate a small `transform`."""
    return type(X) is np.ndarray and X.ndim == 2 and X.size > 0 and X.dtype.kind in "biuf"


def _get_homogeneous_values(X: Any) -> Array | None:
    """Return the values of a pandas DataFrame with a single NumPy dtype, and otherwise None."""
    if not hasattr(X, "iloc") or X.ndim != 2:
        return None
    dtypes = set(X.dtypes)
    return X.to_numpy() if len(dtypes) == 1 and isinstance(dtypes.pop(), np.dtype) else None


def _fill_masked(X: Any) -> Any:
    return X.astype(np.float64).filled(np.nan) if np.ma.is_masked(X) else X


def _require_real(matrix: Matrix, name: str) -> Matrix:
    if matrix.dtype.kind == "O":
        matrix = matrix.astype(np.float64)
    if matrix.dtype.kind not in "biuf":
        raise ValueError(f"{name} must contain real numbers, not {matrix.dtype}.")
    return matrix


def get_column_names(estimator: BaseEstimator) -> Array | None:
    """Return the column names that `validate_input` recorded, or None."""
    return getattr(estimator, "feature_names_in_", None)


def check_choice(name: str, value: object, choices: Collection[str]) -> str:
    """Return `value`, after checking that it is one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")
    return value


def clamp_neighbors(n_neighbors: int, maximum: int, n_rows: int) -> int:
    """Return `min(n_neighbors, maximum)`, with a warning if that lowers `n_neighbors`."""
    if n_neighbors > maximum:
        warnings.warn(
            f"n_neighbors={n_neighbors} is too many for n_samples={n_rows}; using {maximum}.",
            stacklevel=3,
        )
    return min(n_neighbors, maximum)
