"""The GPU path against the CPU path and TorchDR, and the CPU's speedup on many threads."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import lowdim
from benchmarks.datasets import get_dataset_path, load_dataset
from benchmarks.inputs import generate_clusters, generate_embeddings
from benchmarks.score import compute_embedding_scores
from benchmarks.timing import RUN_COUNT, Method, Row, format_number, time_call
from lowdim.cuda.estimator import load_cuda_backend

_FIRST_CALL_SCRIPT = """
import sys, time, numpy as np
X, start = np.load(sys.argv[1])["X"], time.perf_counter()
import lowdim
lowdim.UMAP(device="cuda").fit(X)
print(time.perf_counter() - start)
"""
_RECALL_SAMPLE_SIZE = 200  # 2,800 edges give the recall a standard error of about 0.005.


def _fit_on_device(estimator_class: Any, device: str, X: Any) -> Any:
    return estimator_class(device=device).fit_transform(X)


def _fit_torchdr(X: Any) -> Any:
    import torchdr

    return torchdr.UMAP(n_neighbors=15, device="cuda", backend=None).fit_transform(X)


def _time_warm(method: Method, X: Any) -> tuple[float, Any]:
    """Return the median seconds, upload included, after one untimed run; and the last result."""
    result, seconds = method(X), []
    for _ in range(RUN_COUNT):
        elapsed, result = time_call(method, X)
        seconds.append(elapsed)
    return statistics.median(seconds), result


def _compare_with_peer(
    work: str, target: str, X: Any, y: Any, peer: str, estimator_class: Any
) -> Iterator[Row]:
    peer_method = (
        _fit_torchdr if peer == "TorchDR" else partial(_fit_on_device, estimator_class, "cpu")
    )
    gpu_result, peer_result = (
        _time_warm(partial(_fit_on_device, estimator_class, "cuda"), X),
        _time_warm(peer_method, X),
    )
    first_row = {
        "Work": work,
        "Target": target,
        "Ratio": f"**{peer_result[0] / gpu_result[0]:.1f}x**",
    }
    for name, (seconds, Z), row in [
        ("lowdim, GPU", gpu_result, first_row),
        (peer, peer_result, {}),
    ]:
        scores = {key: f"{value:.3f}" for key, value in compute_embedding_scores(X, Z, y).items()}
        yield row | {"Method": name, "Seconds": format_number(seconds)} | scores


def _compute_edge_recall(X: np.ndarray, graph: Any) -> float:
    """Return the fraction of a sample's 14 true neighbors that are edges of `graph`."""
    from sklearn.neighbors import NearestNeighbors

    rows = np.random.default_rng(0).choice(len(X), _RECALL_SAMPLE_SIZE, replace=False)
    ground_truth = NearestNeighbors(n_neighbors=15, algorithm="brute").fit(X).kneighbors(X[rows])[1]
    hits = [
        np.isin(neighbors[neighbors != i], graph[i].indices)
        for i, neighbors in zip(rows, ground_truth, strict=True)
    ]
    return float(np.concatenate(hits).mean())


def _time_large_fit(X: np.ndarray, metric: str, target: str) -> Row:
    seconds, model = _time_warm(lowdim.UMAP(metric=metric, device="cuda").fit, X)
    row = {"Work": "UMAP, {:,} x {}".format(*X.shape), "Target": target, "Method": "lowdim, GPU"}
    return row | {
        "Seconds": format_number(seconds),
        "graph recall": f"{_compute_edge_recall(X, model.graph_):.3f}",
    }


def _time_single_transform(X: np.ndarray) -> Row:
    seconds = _time_warm(lowdim.UMAP(device="cuda").fit(X[1:]).transform, X[:1])[0]
    row = {"Work": "`transform` of one row", "Target": "0.001 s", "Method": "lowdim, GPU"}
    return row | {"Seconds": format_number(seconds)}


def _time_first_call() -> Row:
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"NUMBA_CACHE_DIR": cache, "CUPY_CACHE_DIR": cache}
        command = [sys.executable, "-c", _FIRST_CALL_SCRIPT, get_dataset_path("fashion")]
        seconds = float(subprocess.check_output(command, env=env, text=True))
    row = {"Work": "First call, compilation included", "Target": "5 s", "Method": "lowdim, GPU"}
    return row | {"Seconds": format_number(seconds)}


def measure_gpu() -> Iterator[Row]:
    try:
        load_cuda_backend()
    except (ImportError, RuntimeError) as error:
        print(f"The table gpu is left out. {error}", file=sys.stderr)
        return
    import cupy

    device_name = cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode()
    print(f"On {device_name}", file=sys.stderr)
    X, y, _ = load_dataset("fashion")
    yield from _compare_with_peer("UMAP, `fashion`", "0.08 s", X, y, "lowdim, CPU", lowdim.UMAP)
    yield from _compare_with_peer("The same", "20x", X, y, "TorchDR", lowdim.UMAP)
    yield from _compare_with_peer("t-SNE, `fashion`", "0.35 s", X, y, "lowdim, CPU", lowdim.TSNE)
    yield _time_large_fit(generate_embeddings(1_000_000, 768), "cosine", "3 s, recall 0.95")
    yield _time_large_fit(generate_clusters(10_000_000, 128)[0], "euclidean", "10 s, recall 0.95")
    yield _time_single_transform(X)
    yield _time_first_call()


def measure_thread_scaling() -> Iterator[Row]:
    """Compare all the cores with two, if there are more."""
    if (core_count := os.process_cpu_count() or 1) <= 2:
        return
    images, embeddings = load_dataset("fashion")[0], generate_embeddings(200_000, 300)
    for work, estimator, X in [
        ("UMAP, 200,000 x 300", lowdim.UMAP, embeddings),
        ("UMAP, `fashion`", lowdim.UMAP, images),
        ("t-SNE, `fashion`", lowdim.TSNE, images),
    ]:
        two_seconds, all_seconds = (
            _time_warm(estimator(n_jobs=count).fit, X)[0] for count in (2, core_count)
        )
        seconds = {
            "2 threads": format_number(two_seconds),
            f"{core_count} threads": format_number(all_seconds),
        }
        yield {"Work": work, **seconds, "Ratio": f"**{two_seconds / all_seconds:.1f}x**"}


TABLES = {"gpu": measure_gpu, "threads": measure_thread_scaling}
