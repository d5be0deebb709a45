"""t-SNE, Isomap and Laplacian eigenmaps, compared with peer libraries.

The t-SNE peers are openTSNE, manifolds-rs and tsne-h2pack. The peer of the others is scikit-learn.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy.spatial.distance import cdist
from sklearn import manifold
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors

import lowdim
from benchmarks import peer_functions
from benchmarks.datasets import get_dataset_path, load_dataset
from benchmarks.peer_worker import PeerMethod, RemoteObject, call_in_worker
from benchmarks.score import compute_embedding_scores
from benchmarks.timing import Method, Row, compare_methods, format_number, time_call

NATIVE_TSNE_PEERS: dict[str, Method] = {
    "manifolds-rs": PeerMethod(peer_functions.embed_rust_tsne),
    "tsne-h2pack": PeerMethod(peer_functions.embed_h2pack_tsne),
}


def make_kl_scorer(X: Any) -> Any:
    """Return a function that computes the KL divergence of an embedding of `X`, at perplexity 30.

    P is openTSNE's, on exact neighbors. The normalization of Q is estimated from 5,000 rows.
    """
    distances, indices = NearestNeighbors(n_neighbors=90, algorithm="brute").fit(X).kneighbors()
    P = call_in_worker(peer_functions.compute_tsne_affinities, indices, distances)
    p, rows = P.data[P.data > 0], np.random.default_rng(0).permutation(len(X))[:5000]

    def compute_kl_divergence(Z: Any) -> float:
        inverse_kernel = 1 + ((Z[P.row] - Z[P.col]) ** 2).sum(axis=1)[P.data > 0]
        kernel_sums = [
            (1 / (1 + cdist(Z[block], Z, "sqeuclidean"))).sum()
            for block in np.array_split(rows, 50)
        ]
        return float(
            p @ np.log(p * inverse_kernel) + np.log((sum(kernel_sums) / len(rows) - 1) * len(Z))
        )

    return compute_kl_divergence


def _compare_tsne_fit(name: str) -> Iterator[Row]:
    X, y = load_digits(return_X_y=True) if name == "digits" else load_dataset(name)[:2]
    compute_kl_divergence = make_kl_scorer(X)

    def compute_scores(Z: Any) -> dict[str, float]:
        return compute_embedding_scores(X, np.asarray(Z), y) | {
            "KL": compute_kl_divergence(np.asarray(Z))
        }

    peers = {"openTSNE": PeerMethod(peer_functions.embed_open_tsne), **NATIVE_TSNE_PEERS}
    run_lowdim = partial(peer_functions.fit_embedding, lowdim.TSNE)
    return compare_methods(
        f"`{name}`",
        X,
        run_lowdim,
        peers,
        compute_scores,
        run_count=1,
        warmup_row_count=500,
        report_all_peers=True,
    )


def _compare_tsne_transform() -> Iterator[Row]:
    X, y, _ = load_dataset("fashion")
    X_train, X_test = X[:10_000], X[-10_000:]
    run_lowdim = partial(peer_functions.transform_batch, lowdim.TSNE().fit(X_train))
    peer_embedding = RemoteObject(peer_functions.fit_open_tsne, X_train)

    def compute_scores(result: Any) -> dict[str, float]:
        return {
            "knn_acc": KNeighborsClassifier(10)
            .fit(result[0], y[:10_000])
            .score(result[1], y[-10_000:])
        }

    peers = {"openTSNE": PeerMethod(peer_functions.transform_open_tsne, peer_embedding)}
    workload = "`fashion`, 10,000 rows into an embedding of 10,000"
    return compare_methods(
        workload, X_test, run_lowdim, peers, compute_scores, run_count=1, warmup_row_count=500
    )


def compare_tsne() -> Iterator[Row]:
    for name in ("fashion", "mnist", "pbmc", "coil20", "digits"):
        yield from _compare_tsne_fit(name)
    yield from _compare_tsne_transform()


def compare_umap_with_tsne() -> Iterator[Row]:
    for name in ("coil20", "shuttle", "mnist", "fashion", "words"):
        X, y, metric = load_dataset(name)
        run_umap, run_tsne = (
            estimator_class(metric=metric).fit_transform
            for estimator_class in (lowdim.UMAP, lowdim.TSNE)
        )
        compute_scores = partial(compute_embedding_scores, X, y=y, metric=metric)
        rows = compare_methods(
            "`{}`, {:,} x {:,}".format(name, *X.shape),
            X,
            run_umap,
            {"t-SNE": run_tsne},
            compute_scores,
            run_count=1,
            warmup_row_count=len(X),
        )
        yield from (row | {"Method": row["Method"].replace("lowdim", "UMAP")} for row in rows)


def compare_spectral_methods() -> Iterator[Row]:
    X, y, _ = load_dataset("fashion")

    def fit_transform(estimator_class: Any, rows: Any) -> Any:
        return estimator_class(n_neighbors=15, n_jobs=-1).fit_transform(rows)

    for name, row_count in [
        ("Isomap", 10_000),
        ("SpectralEmbedding", 10_000),
        ("SpectralEmbedding", 20_000),
    ]:
        run_lowdim, run_peer = (
            partial(fit_transform, getattr(package, name)) for package in (lowdim, manifold)
        )
        compute_scores = partial(compute_embedding_scores, X[:row_count], y=y[:row_count])
        yield from compare_methods(
            f"{name}, {row_count:,} rows",
            X[:row_count],
            run_lowdim,
            {"scikit-learn": run_peer},
            compute_scores,
            run_count=1,
            warmup_row_count=3000,
        )
    for name in ("Isomap", "SpectralEmbedding"):
        seconds, Z = time_call(partial(fit_transform, getattr(lowdim, name)), X)
        scores = {key: f"{value:.3f}" for key, value in compute_embedding_scores(X, Z, y).items()}
        workload = f"{name}, 70,000 rows"
        yield {"Work": workload, "Method": "lowdim", "Seconds": format_number(seconds), **scores}


def evaluate_isomap_faces() -> Iterator[Row]:
    data = np.load(get_dataset_path("faces"))
    model = lowdim.Isomap(n_neighbors=6, n_components=6).fit(data["X"])
    design_matrix = np.column_stack([model.embedding_[:, :3], np.ones(len(data["X"]))])
    errors = (
        np.linalg.lstsq(design_matrix, data["latent"])[1]
        / len(design_matrix)
        / data["latent"].var(axis=0)
    )
    yield {
        "Residual variance, 1 to 6 dimensions": ", ".join(
            f"{v:.3f}" for v in model.residual_variance_
        ),
        "R² of lighting, left-right and up-down pose": ", ".join(f"{1 - e:.2f}" for e in errors),
    }


TABLES = {
    "tsne": compare_tsne,
    "paper": compare_umap_with_tsne,
    "classics": compare_spectral_methods,
    "faces": evaluate_isomap_faces,
}
