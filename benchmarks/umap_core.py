"""UMAP compared with umap-learn: fit, transform and clustering of the embedding."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_mutual_info_score
from sklearn.neighbors import KNeighborsClassifier

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.peer_functions import (
    UMAP_BACKENDS,
    fit_embedding,
    fit_model,
    make_fast_umap,
    make_umap,
    transform_batch,
    transform_each_row,
)
from benchmarks.peer_worker import PeerMethod, RemoteObject
from benchmarks.score import compute_embedding_scores
from benchmarks.timing import Method, Row, compare_methods


def compare_umap_fit(name: str, label: str = "", **params: Any) -> Iterator[Row]:
    """Compare the fits of one data set."""
    X, y, params["metric"] = load_dataset(name)
    peers: dict[str, Method] = {
        f"umap-fast, {backend}": PeerMethod(
            fit_embedding, partial(make_fast_umap, backend, **params)
        )
        for backend in (UMAP_BACKENDS if isinstance(X, np.ndarray) else ["pynndescent"])
    }
    compute_scores = partial(compute_embedding_scores, X, y=y, metric=params["metric"])
    run_lowdim = partial(fit_embedding, partial(lowdim.UMAP, **params))
    return compare_methods(f"`{name}`{label}", X, run_lowdim, peers, compute_scores)


def compare_fits() -> Iterator[Row]:
    for name in ("fashion", "mnist", "shuttle", "pbmc", "coil20"):
        yield from compare_umap_fit(name)
    yield from compare_umap_fit(
        "sentences", ", 5 components, `min_dist=0`", n_components=5, min_dist=0.0
    )


def compare_text_fits() -> Iterator[Row]:
    for name in ("words", "news"):
        yield from compare_umap_fit(name)


def compare_transforms() -> Iterator[Row]:
    X, y, _ = load_dataset("fashion")
    X_train, X_test = X[:-10_000], X[-10_000:]
    peer_models = {
        f"umap-fast, {backend}": RemoteObject(fit_model, partial(make_fast_umap, backend), X_train)
        for backend in UMAP_BACKENDS
    }
    lowdim_model = lowdim.UMAP().fit(X_train)

    def compute_scores(result: Any) -> dict[str, float]:
        fitted, transformed = result
        classifier = KNeighborsClassifier(10).fit(fitted, y[:-10_000])
        return {"10-NN accuracy": classifier.score(transformed, y[-10_000:][: len(transformed)])}

    for workload, rows, transform in [
        ("10,000 rows", X_test, transform_batch),
        ("200 rows, one at a time", X_test[:200], transform_each_row),
    ]:
        peers: dict[str, Method] = {
            name: PeerMethod(transform, model) for name, model in peer_models.items()
        }
        yield from compare_methods(
            workload, rows, partial(transform, lowdim_model), peers, compute_scores
        )


def compare_clusterings() -> Iterator[Row]:
    for name in ("pbmc", "sentences"):
        X, y, metric = load_dataset(name)
        for n_components in (2, 5):
            row = {"Data": f"`{name}`", "Components": str(n_components)}
            params = {"metric": metric, "n_components": n_components, "min_dist": 0.0}
            methods = {
                "lowdim": partial(fit_embedding, partial(lowdim.UMAP, **params)),
                "umap-fast": PeerMethod(fit_embedding, partial(make_fast_umap, **params)),
                "umap-default": PeerMethod(fit_embedding, partial(make_umap, **params)),
            }
            for method, embed in methods.items():
                embeddings = (embed(X) for _ in range(5))
                labels = (
                    HDBSCAN(min_cluster_size=10, copy=True).fit_predict(Z) for Z in embeddings
                )
                scores = [adjusted_mutual_info_score(y, clusters) for clusters in labels]
                row[method] = f"{np.mean(scores):.3f}"
            yield row


TABLES = {
    "umap": compare_fits,
    "umap-text": compare_text_fits,
    "umap-transform": compare_transforms,
    "umap-clustering": compare_clusterings,
}
