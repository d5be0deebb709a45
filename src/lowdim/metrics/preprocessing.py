"""Row-wise transforms that reduce a metric to a simpler distance function."""

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse
from lowdim._core.row_products import compute_row_products


def _replace_values(X: csr_matrix, values: Array) -> csr_matrix:
    return csr_matrix((values, X.indices, X.indptr), X.shape)


def compute_square_roots(X: Matrix) -> Matrix:
    """Return the elementwise square root."""
    return X.sqrt() if is_sparse(X) else np.sqrt(X)


def binarize_rows(X: Matrix) -> Matrix:
    """Replace every nonzero value with 1."""
    return (X != 0).astype(np.float32)


def build_column_scaler(factors: Doubles) -> Callable[[Matrix], Matrix]:
    """Return a transform that multiplies each column by its factor."""

    def scale_columns(X: Matrix) -> Matrix:
        return _replace_values(X, X.data * factors[X.indices]) if is_sparse(X) else X * factors

    return scale_columns


def normalize_row_sums(X: Matrix) -> Matrix:
    """Divide each row by its sum. A zero row is unchanged."""
    X = X.astype(np.float64)
    sums = np.asarray(X.sum(axis=1)).ravel()
    sums[sums == 0] = 1
    if is_sparse(X):
        return _replace_values(X, X.data / np.repeat(sums, np.diff(X.indptr)))
    return X / sums[:, None]


def compute_row_cdfs(X: Array) -> Array:
    """Return the cumulative distribution function of each row."""
    return np.cumsum(np.asarray(normalize_row_sums(X)), axis=1)


def center_rows(X: Array) -> Array:
    """Subtract each row's mean. A constant row becomes exactly zero."""
    offsets = X - X[:, :1].astype(np.float64)
    return (offsets - offsets.mean(axis=1, keepdims=True)).astype(X.dtype)


def compute_centered_ranks(X: Array) -> Array:
    """Return the centered ranks within each row. Ties receive their mean rank."""
    from scipy.stats import rankdata

    return center_rows(rankdata(X, axis=1).astype(np.float32))


def compute_softmax_roots(X: Array) -> Array:
    """Return the square roots of each row's softmax, up to a factor per row."""
    return np.exp((X - X.max(axis=1, keepdims=True)) / 2)


def convert_to_unit_vectors(X: Array) -> Array:
    """Convert latitude and longitude in radians to Cartesian coordinates on the unit sphere."""
    latitude, longitude = X.astype(np.float64).T
    cos_latitude = np.cos(latitude)
    return np.column_stack(
        [cos_latitude * np.cos(longitude), cos_latitude * np.sin(longitude), np.sin(latitude)]
    )


def check_unit_ball(X: Matrix) -> Matrix:
    """Return `X`, after checking that every row is inside the open unit ball."""
    from sklearn.utils.extmath import row_norms

    if (max_norm := row_norms(X.astype(np.float64)).max()) >= 1:
        raise ValueError(f"metric='poincare' requires row norms below 1, but one is {max_norm:g}.")
    return X


def unpack_bits(X: Array) -> Array:
    """Expand each byte into eight binary columns."""
    if (np.clip(np.rint(X), 0, 255) != X).any():
        raise ValueError("bit_hamming and bit_jaccard require bytes: integers from 0 to 255.")
    return np.unpackbits(X.astype(np.uint8), axis=1).astype(np.float32)


def append_presence_mask(X: Array) -> Array:
    """Replace NaN with 0, and append a mask that is 1 where a value is present."""
    is_present = ~np.isnan(X)
    return np.hstack([np.where(is_present, X, 0), is_present]).astype(X.dtype)


def build_linear_transform(matrix: Doubles) -> Callable[[Array], Array]:
    """Return a transform that computes `X @ matrix`."""
    transposed = np.ascontiguousarray(matrix.T)
    return lambda X: compute_row_products(X, transposed)
