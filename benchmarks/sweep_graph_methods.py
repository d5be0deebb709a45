"""UMAP, t-SNE and neighbor search compared with peers, across input sizes and formats."""

from functools import partial
from typing import Any

import numpy as np
from sklearn import manifold
from sklearn.neighbors import NearestNeighbors

import lowdim
from benchmarks.inputs import generate_input
from benchmarks.manifolds import NATIVE_TSNE_PEERS
from benchmarks.peer_functions import fit_embedding, make_fast_umap
from benchmarks.peer_worker import PeerMethod
from benchmarks.score import compute_embedding_scores, compute_graph_recall
from benchmarks.search import list_search_peers
from benchmarks.timing import Row, compare_methods

SMALL, MEDIUM, LARGE = 200, 5000, 100_000
# Column count, input kind, n_neighbors, n_components and row counts.
_CASES = [
    (3, "float32", 15, 2, (SMALL, MEDIUM, LARGE)),
    (12, "float64", 5, 1, (MEDIUM, LARGE)),
    (50, "frame", 15, 2, (SMALL, LARGE)),
    (50, "sorted", 200, 2, (MEDIUM,)),
    (100, "duplicates", 15, 10, (MEDIUM, LARGE)),
    (100, "float32", 30, 50, (SMALL, MEDIUM)),
    (1500, "float32", 15, 3, (MEDIUM, LARGE)),
    (20_000, "float32", 15, 2, (SMALL, MEDIUM)),
    (20_000, "sparse", 15, 2, (SMALL, MEDIUM, LARGE)),
]


def _run_sweep(prepare_comparison: Any, max_row_count: int = LARGE) -> list[Row]:
    """Return one table row for each case and row count, in ascending order of speed ratio."""
    rows = []
    for column_count, input_kind, k, n_components, row_counts in _CASES:
        for row_count in (size for size in row_counts if size <= max_row_count):
            X = generate_input(row_count, column_count, input_kind)[0]
            metric = "cosine" if input_kind == "sparse" else "euclidean"
            if (comparison := prepare_comparison(X, metric, k, n_components)) is not None:
                label, *methods, compute_scores = comparison
                run_count, warmup_row_count = (
                    (3, row_count)
                    if row_count * column_count < 1e6
                    else (1, 4200 if column_count < 2000 else 200)
                )
                lowdim_row, peer_row = compare_methods(
                    "", X, *methods, compute_scores, run_count, warmup_row_count
                )
                score_name = list(lowdim_row)[-1]
                scores = f"{lowdim_row[score_name]} / {peer_row[score_name]}"
                rows.append(
                    {
                        "Rows": f"{row_count:,} x {column_count:,} {input_kind}",
                        "Parameters": label,
                        "Seconds": lowdim_row["Seconds"],
                        "Peer": peer_row["Method"],
                        "Peer seconds": peer_row["Seconds"],
                        "Ratio": lowdim_row["Ratio"].strip("*"),
                        f"{score_name}, lowdim / peer": scores,
                    }
                )
    return sorted(rows, key=lambda row: float(row["Ratio"][:-1]))


def _unwrap_frame(X: Any) -> Any:
    return X.to_numpy() if hasattr(X, "to_numpy") else X


def _make_recall_scorer(X: Any, metric: str) -> Any:
    rows = _unwrap_frame(X)
    return lambda Z: {
        "recall15": compute_embedding_scores(rows, np.asarray(Z), None, metric)["recall15"]
    }


def _prepare_search(X: Any, metric: str, k: int, _: int) -> Any:
    rows, peers = _unwrap_frame(X), list_search_peers(X, k, metric)
    if X.shape[1] <= 15 or X.shape[0] <= MEDIUM:
        exact = NearestNeighbors(n_neighbors=k, metric=metric, n_jobs=-1)
        peers["scikit-learn"] = lambda X: exact.fit(X).kneighbors(X)[1]

    def run_lowdim(X: Any) -> Any:
        return lowdim.nearest_neighbors(X, k, metric=metric).indices

    def compute_scores(indices: Any) -> dict[str, float]:
        return {"Recall": compute_graph_recall(rows, indices, metric, k)}

    return f"{k} neighbors", run_lowdim, peers, compute_scores


def _prepare_umap(X: Any, metric: str, k: int, n_components: int) -> Any:
    params = {"n_neighbors": k, "n_components": n_components, "metric": metric}
    backend = "rinnd" if metric == "euclidean" and X.shape[1] > 15 else "pynndescent"
    make_peer = partial(make_fast_umap, backend, **params)
    peers = {f"umap-fast, {backend}": PeerMethod(fit_embedding, make_peer)}
    label = f"{k} neighbors, {n_components}-D"
    return label, lowdim.UMAP(**params).fit_transform, peers, _make_recall_scorer(X, metric)


def _prepare_tsne(X: Any, metric: str, _: int, n_components: int) -> Any:
    if n_components != 2 or metric != "euclidean" or X.size > 1e7:
        return None
    peers = dict(NATIVE_TSNE_PEERS)
    if X.shape[0] == SMALL:
        peers["scikit-learn"] = manifold.TSNE(n_jobs=-1).fit_transform
    return "perplexity 30", lowdim.TSNE().fit_transform, peers, _make_recall_scorer(X, metric)


TABLES = {
    "wide-search": partial(_run_sweep, _prepare_search),
    "wide-umap": partial(_run_sweep, _prepare_umap),
    "wide-tsne": partial(_run_sweep, _prepare_tsne, MEDIUM),
}
