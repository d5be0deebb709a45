"""PCA and random projections, compared with scikit-learn."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn import decomposition, random_projection

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.timing import Row, compare_methods


def _fit_transform(estimator_class: Any, n_components: int, X: Any, **params: Any) -> Any:
    return estimator_class(n_components, **params).fit_transform(X)


def _densify(X: Any) -> Any:
    return (X.toarray() if sparse.issparse(X) else X).astype(np.float64)


def _compare_pca(name: str, X: Any) -> Iterator[Row]:
    column_blocks = (_densify(X[:, start : start + 256]) for start in range(0, X.shape[1], 256))
    total_variance = sum(block.var(axis=0).sum() for block in column_blocks)

    def compute_scores(Z: Any) -> dict[str, float]:
        return {"Explained variance": _densify(Z).var(axis=0).sum() / total_variance}

    run_lowdim, run_peer = (
        partial(_fit_transform, package.PCA, 50) for package in (lowdim, decomposition)
    )
    return compare_methods(
        f"PCA to 50, {name}",
        X,
        run_lowdim,
        {"scikit-learn": run_peer},
        compute_scores,
        warmup_row_count=1000,
    )


def _compare_projection(name: str, X: Any, method: str, n_components: int) -> Iterator[Row]:
    input_distances = np.sum(np.diff(_densify(X[:500]), axis=0) ** 2, axis=1)

    def compute_scores(Z: Any) -> dict[str, float]:
        output_distances = np.sum(np.diff(_densify(Z[:500]), axis=0) ** 2, axis=1)
        return {
            "Error": np.abs(
                output_distances[input_distances > 0] / input_distances[input_distances > 0] - 1
            ).mean()
        }

    peer_kind = "Sparse" if method == "sparse" else "Gaussian"
    run_peer = partial(
        _fit_transform, getattr(random_projection, f"{peer_kind}RandomProjection"), n_components
    )
    run_lowdim = partial(_fit_transform, lowdim.RandomProjection, n_components, method=method)
    workload = f"{method.capitalize()} map to {n_components:,}, {name}"
    return compare_methods(
        workload,
        X,
        run_lowdim,
        {f"scikit-learn, {peer_kind}": run_peer},
        compute_scores,
        warmup_row_count=100,
    )


def compare_linear_methods() -> Iterator[Row]:
    fashion, coil, news, words = (
        load_dataset(name)[0] for name in ("fashion", "coil20", "news", "words")
    )
    yield from _compare_pca("`fashion`", fashion)
    yield from _compare_pca("`words` (tall)", words)
    yield from _compare_pca("`coil20` (wide)", coil)
    yield from _compare_pca("`news` (sparse)", news)
    for method in ("gaussian", "sparse"):
        yield from _compare_projection("`fashion`", fashion, method, 256)
        yield from _compare_projection("`coil20`", coil, method, 1024)
        yield from _compare_projection("`news`", news, method, 1024)
    yield from _compare_projection("`coil20`", coil, "hadamard", 1024)
    yield from _compare_projection("`coil20`", coil, "orthonormal", 1024)


TABLES = {"linear": compare_linear_methods}
