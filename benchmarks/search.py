"""Neighbor search compared with pynndescent, rinnd and faiss."""

import subprocess
import sys
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import pairwise_distances_chunked

import lowdim
from benchmarks import peer_functions
from benchmarks.datasets import load_dataset
from benchmarks.peer_worker import PeerMethod
from benchmarks.score import compute_graph_recall
from benchmarks.timing import Method, Row, compare_methods, format_number


def list_search_peers(X: Any, k: int, metric: Any) -> dict[str, Method]:
    """Return the approximate searches that support the format of `X` and `metric`."""
    searches = {"pynndescent": peer_functions.search_pynndescent}
    if not sparse.issparse(X) and isinstance(metric, str):
        searches["rinnd"] = peer_functions.search_rinnd
    if not sparse.issparse(X) and metric in ("euclidean", "cosine"):
        searches["faiss"] = peer_functions.search_faiss
    return {name: PeerMethod(search, k=k, metric=metric) for name, search in searches.items()}


def compare_search(
    name: str, label: str = "", k: int = 15, metric: Any = None, **options: Any
) -> Iterator[Row]:
    """Compare the kNN graph construction of one data set."""
    X, _, default_metric = load_dataset(name)
    peers = list_search_peers(X, k, metric or default_metric)
    metric = peer_functions.compile_metric(metric or default_metric)

    def compute_scores(result: Any) -> dict[str, float]:
        if isinstance(result, np.ndarray):
            return {"Recall": compute_graph_recall(X, result, metric, k)}
        return compute_scores(result.indices) | {"`.recall`": result.recall}

    run_lowdim = partial(lowdim.nearest_neighbors, n_neighbors=k, metric=metric, **options)
    return compare_methods(f"`{name}`{label}", X, run_lowdim, peers, compute_scores)


def compare_queries() -> Iterator[Row]:
    X = load_dataset("fashion")[0]
    queries = X[-10_000:]
    chunks = pairwise_distances_chunked(
        queries[:1000], X[:-10_000], reduce_func=lambda D, _: D.argpartition(15)[:, :15]
    )
    ground_truth = np.vstack(list(chunks))

    def compute_scores(indices: Any) -> dict[str, float]:
        return {"Recall": (indices[:1000, :, None] == ground_truth[:, None]).any(axis=2).mean()}

    def run_lowdim(X: Any) -> Any:
        return lowdim.NeighborIndex().fit(X).query(queries).indices

    builders = {
        "pynndescent": peer_functions.build_pynndescent_index,
        "rinnd": peer_functions.build_rinnd_index,
    }
    peers: dict[str, Method] = {
        name: PeerMethod(peer_functions.build_and_query, build, queries)
        for name, build in builders.items()
    }
    return compare_methods(
        "`fashion`, index 60,000 rows and query 10,000",
        X[:-10_000],
        run_lowdim,
        peers,
        compute_scores,
    )


def compare_searches() -> Iterator[Row]:
    for name in ("fashion", "mnist", "words", "sentences", "news", "shuttle"):
        yield from compare_search(name)
    yield from compare_search("fashion", ", 90 neighbors, `recall=0.9998`", k=90, recall=0.9998)
    yield from compare_search("fashion", ", Manhattan", metric="manhattan")
    yield from compare_search(
        "fashion", ", a user's metric", metric=peer_functions.compute_capped_manhattan
    )
    yield from compare_queries()


_SCALING_PROGRAM = """
import sys, time
import numpy as np, lowdim
from benchmarks.processes import read_peak_megabytes
rng, row_count = np.random.default_rng(0), int(sys.argv[1])
bases, centers = rng.normal(size=(40, 10, 50)), 3 * rng.normal(size=(40, 50))
X = np.empty((row_count, 50), np.float32)
for i in range(40):
    X[i::40] = centers[i] + rng.normal(size=(row_count // 40, 10)) @ bases[i] / 3
    X[i::40] += 0.05 * rng.normal(size=(row_count // 40, 50))
lowdim.nearest_neighbors(X[:8000])
seconds = []
for _ in range(3):
    start = time.perf_counter()
    recall = lowdim.nearest_neighbors(X, recall=0.99).recall
    seconds.append(time.perf_counter() - start)
print(np.median(seconds), read_peak_megabytes(), recall)
"""


def measure_search_scaling() -> Iterator[Row]:
    for row_count in (100_000, 1_000_000):
        output = subprocess.check_output(
            [sys.executable, "-c", _SCALING_PROGRAM, str(row_count)], text=True
        )
        values = map(format_number, map(float, output.split()))
        yield {
            "Rows": f"{row_count:,}",
            **dict(zip(("Seconds", "Peak MB", "`.recall`"), values, strict=True)),
        }


TABLES = {"search": compare_searches, "search-growth": measure_search_scaling}
