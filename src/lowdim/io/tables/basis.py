"""Verify that an `obsm` matrix of a new .h5ad file is in the same basis as that of the fit.

Each file that was analyzed separately has a separate PCA, whose columns have the same names but not
the same meaning. A model therefore stores a fingerprint of the basis, with three kinds of evidence:
hashes of the rows, the affine map from `X` to the matrix, and a digest of the loadings.
"""

import hashlib
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from scipy import linalg

from lowdim._core.arrays import Array, Matrix
from lowdim._core.estimator import Estimator
from lowdim._core.memory import fits_in_memory
from lowdim.io.tables.arrays import convert_to_dense
from lowdim.io.tables.blocks import FeatureMatrix
from lowdim.io.tables.h5ad_store import H5adStore, open_h5ad
from lowdim.io.tables.preprocessing import PreprocessingState, fit_preprocessing
from lowdim.io.tables.table import Table

_CHECKED_ROW_COUNT = 128  # Detects a batch in another basis if it has more than 1% of the rows.
_MAX_REGRESSION_GENES = 2048  # The usual number of highly variable genes; the cost is cubic.
_HASH_BLOCK_ROWS = 1024  # Bounds the dense copy of a sparse matrix.
# Relative to the matrix's RMS deviation: far above float32 rounding, far below neighbor distances.
_TOLERANCE = 1e-3


def compute_fingerprint(path: Path, key: str) -> dict[str, Any]:
    """Return the serializable values and arrays that identify the basis of `obsm[key]`."""
    with open_h5ad(path) as store:
        matrix = store.read_matrix(f"obsm/{key}")
        loadings = _read_loadings(store, key)
        return {
            "row_hashes": np.unique(np.fromiter(_hash_rows(matrix), np.uint64)),
            "loadings_digest": _digest_loadings(loadings),
            "affine_map": _fit_affine_map(store, matrix, loadings),
        }


def has_same_basis(path: Path, key: str, fingerprint: dict[str, Any]) -> bool:
    """Return whether the file has evidence that `obsm[key]` is in the basis of `fingerprint`."""
    with open_h5ad(path) as store:
        matrix = store.read_matrix(f"obsm/{key}")
        if np.isin(np.fromiter(_hash_rows(matrix), np.uint64), fingerprint["row_hashes"]).all():
            return True
        affine_map = fingerprint["affine_map"]
        if affine_map and "X" in store and set(affine_map["genes"]) <= set(store.read_index("var")):
            return _matches_affine_map(store, matrix, affine_map)
        digest = _digest_loadings(_read_loadings(store, key))
        return digest is not None and digest == fingerprint["loadings_digest"]


def is_fitted_pca(matrix: FeatureMatrix) -> bool:
    """Return whether `matrix` is a PCA fitted to these rows: centered and decorrelated."""
    if not isinstance(matrix, np.ndarray):
        return False
    scores = np.column_stack([matrix.astype(np.float64), np.ones(len(matrix))])
    gram = scores.T @ scores
    norms = np.sqrt(np.diag(gram))
    # Randomized solvers leave the last components slightly correlated, so take the median.
    cosines = np.abs(gram) / np.maximum(np.outer(norms, norms), np.finfo(np.float64).tiny)
    is_centered = cosines[-1, :-1].max() < _TOLERANCE / 10
    median_cosine = np.median(cosines[np.triu_indices(len(gram), 1)])
    return bool(is_centered and median_cosine < _TOLERANCE / 10)


def has_fitted_means(table: Table, fit_state: PreprocessingState | None) -> bool:
    """Return whether centered features are the training data, by the rounding errors of the means.

    Those depend on the order of the summation, so this repeats the fit's computation.
    """
    if fit_state is None or fit_state.means is None:
        return False
    _, state = fit_preprocessing(
        table, fit_state.missing_policy, fit_state.scales is not None, store_means=True
    )
    assert state.means is not None
    return bool(np.allclose(state.means, fit_state.means, rtol=_TOLERANCE, atol=0))


def is_training_data(X: Array, model: Estimator) -> bool:
    """Return whether `X` reproduces the `embedding_` or the `explained_variance_` of `model`."""
    if X.shape[1] != model.n_features_in_:
        return False
    if hasattr(model, "explained_variance_") and hasattr(model, "components_"):
        actual, expected = (X @ model.components_.T).var(axis=0, ddof=1), model.explained_variance_
        # Tighter than `_TOLERANCE`: the PCA of nearly the same rows has nearly the same variances.
        return bool(np.allclose(actual, expected, rtol=_TOLERANCE / 100, atol=0))
    embedding = getattr(model, "embedding_", ())
    if len(embedding) != len(X) or not hasattr(model, "transform"):
        return False
    with warnings.catch_warnings(action="ignore"):  # `X` has no feature names.
        errors = np.abs(model.transform(X[:_CHECKED_ROW_COUNT]) - embedding[:_CHECKED_ROW_COUNT])
    return bool(errors.max() <= _TOLERANCE * np.std(embedding))


def _hash_rows(matrix: Matrix) -> Iterator[int]:
    for start in range(0, matrix.shape[0], _HASH_BLOCK_ROWS):
        for row in convert_to_dense(matrix[start : start + _HASH_BLOCK_ROWS]).astype("<f4"):
            yield int.from_bytes(hashlib.blake2b(row.tobytes(), digest_size=8).digest())


def _read_loadings(store: H5adStore, key: str) -> Array | None:
    """Return the loadings that scanpy stores with `obsm[key]`: one row for each gene."""
    name = "varm/PCs" if key == "X_pca" else f"varm/{key}"
    return np.nan_to_num(convert_to_dense(store.read_matrix(name))) if name in store else None


def _digest_loadings(loadings: Array | None) -> str | None:
    """Hash the nonzero rows as a set, so that unused genes and the genes' order do not matter."""
    if loadings is None or not loadings.any():
        return None
    hashes = sorted(_hash_rows(loadings[loadings.any(axis=1)]))
    return hashlib.sha256(np.array(hashes, "<u8").tobytes()).hexdigest()


def _sample_rows(
    store: H5adStore, matrix: Matrix, gene_indices: Array, row_count: int
) -> tuple[Array, Array]:
    """Return evenly spaced rows of `X` and of `matrix`, except those with missing values."""
    rows = np.unique(np.linspace(0, matrix.shape[0] - 1, row_count).astype(np.intp))
    X, scores = store.read_submatrix("X", rows, gene_indices), convert_to_dense(matrix[rows])
    is_finite = np.isfinite(X).all(axis=1) & np.isfinite(scores).all(axis=1)
    return X[is_finite].astype(np.float64), scores[is_finite].astype(np.float64)


def _fit_affine_map(
    store: H5adStore, matrix: Matrix, loadings: Array | None
) -> dict[str, Any] | None:
    """Return the map from `X` to `matrix`, if it is affine: by the loadings or by least squares."""
    genes = store.read_index("var")
    if loadings is not None and loadings.shape != (len(genes), matrix.shape[1]):
        loadings = None
    gene_indices = np.arange(len(genes))
    if loadings is not None:
        gene_indices = np.flatnonzero(loadings.any(axis=1))
    # A regression needs more rows than genes, or it would fit any matrix exactly.
    row_count = _CHECKED_ROW_COUNT + (len(genes) if loadings is None else 0)
    if (
        "X" not in store
        or not len(gene_indices)
        or len(set(genes)) < len(genes)
        or (loadings is None and (len(genes) > _MAX_REGRESSION_GENES))
        or not fits_in_memory(32 * row_count * len(gene_indices))  # Four float64 copies.
    ):
        return None
    X, scores = _sample_rows(store, matrix, gene_indices, row_count)
    if len(X) < 2 + (len(genes) if loadings is None else 0):
        return None
    if loadings is None:
        weights = linalg.lstsq(X - X.mean(axis=0), scores - scores.mean(axis=0), cond=1e-6)[0]
    else:
        weights = loadings[gene_indices]
    affine_map = {
        "genes": [genes[index] for index in gene_indices],
        "weights": weights,
        "offset": (scores - X @ weights).mean(axis=0),
        "max_error": _TOLERANCE * float(np.sqrt(scores.var(axis=0).sum())),
    }
    return affine_map if _is_predicted(X, scores, affine_map) else None


def _matches_affine_map(store: H5adStore, matrix: Matrix, affine_map: dict[str, Any]) -> bool:
    indices = {gene: index for index, gene in enumerate(store.read_index("var"))}
    gene_indices = np.array([indices[gene] for gene in affine_map["genes"]])
    X, scores = _sample_rows(store, matrix, gene_indices, _CHECKED_ROW_COUNT)
    return len(X) > 0 and _is_predicted(X, scores, affine_map)


def _is_predicted(X: Array, scores: Array, affine_map: dict[str, Any]) -> bool:
    """Compare the leading components that both have, since either file may store fewer."""
    predicted = X @ affine_map["weights"] + affine_map["offset"]
    component_count = min(predicted.shape[1], scores.shape[1])
    errors = np.linalg.norm(predicted[:, :component_count] - scores[:, :component_count], axis=1)
    return bool(errors.max() <= affine_map["max_error"])
