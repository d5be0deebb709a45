"""Local Dask clusters of single-threaded workers, on data larger than their total memory limit."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import lowdim
from benchmarks.inputs import generate_clusters
from benchmarks.timing import WARMUP_ROW_COUNT, Row, format_number, time_call

# 1.84 GB of float32, which exceeds the 1.7 GB that two workers may hold together.
ROW_COUNT, COLUMN_COUNT, BLOCK_SIZE = 1_200_000, 384, 40_000
WORKER_MEMORY = "850MB"
_TRAINING_ROW_COUNT = 50_000
_RECALL_QUERY_COUNT = 300  # More queries reduce the error of the recall, but each scans all rows.


def _write_dataset(path: Path) -> None:
    """Write rows that are sorted by cluster within each block, as database exports often are."""
    X = np.lib.format.open_memmap(path, "w+", np.float32, (ROW_COUNT, COLUMN_COUNT))
    for start in range(0, ROW_COUNT, BLOCK_SIZE):
        rows, labels = generate_clusters(BLOCK_SIZE, COLUMN_COUNT, row_offset=start)
        X[start : start + BLOCK_SIZE] = rows[np.argsort(labels)]
    X.flush()


def _compute_recall(X: np.ndarray, indices: np.ndarray) -> str:
    """Return the recall of a sample of `indices`, against brute force in float64."""
    query_indices, k = np.linspace(0, len(X) - 1, _RECALL_QUERY_COUNT).astype(int), indices.shape[1]
    queries, top_scores = X[query_indices].astype(float), np.empty((_RECALL_QUERY_COUNT, 0))
    for start in range(0, len(X), BLOCK_SIZE):
        block = X[start : start + BLOCK_SIZE].astype(float)
        scores = (block**2).sum(axis=1) - 2 * queries @ block.T
        top_scores = np.partition(np.hstack([top_scores, scores]), k - 1)[:, :k]
    neighbor_vectors = X[indices[query_indices, 1:]].astype(float)
    scores = (neighbor_vectors**2).sum(axis=2) - 2 * np.einsum(
        "ij,ikj->ik", queries, neighbor_vectors
    )
    return f"{(scores <= top_scores.max(axis=1, keepdims=True) + 1e-6).mean():.3f}"


def _build_workloads(path: Path) -> dict[str, tuple[Any, Any]]:
    """Return each workload as a local function of an array, and a distributed one of a path."""
    X = np.load(path, mmap_mode="r")
    fitted_umap = lowdim.UMAP(random_state=0).fit(np.array(X[:: ROW_COUNT // _TRAINING_ROW_COUNT]))
    models = {
        "PCA to 50 columns": lowdim.PCA(50),
        "UMAP": lowdim.UMAP(random_state=0),
    }
    workloads = {
        "15 neighbors": tuple(
            partial(module.nearest_neighbors, random_state=0)
            for module in (lowdim, lowdim.distributed)
        ),
        f"`transform` by a UMAP of {_TRAINING_ROW_COUNT:,} rows": (
            fitted_umap.transform,
            partial(lowdim.distributed.transform, fitted_umap),
        ),
    }
    return workloads | {
        name: (model.fit_transform, partial(lowdim.distributed.fit_transform, model))
        for name, model in models.items()
    }


def measure_cluster_scaling() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as directory:
        _write_dataset(path := Path(directory, "rows.npy"))
        X = np.load(path, mmap_mode="r")
        np.save(warmup_path := Path(directory, "warm.npy"), X[: 4 * WARMUP_ROW_COUNT])
        for workload, (run_local, run_distributed) in _build_workloads(path).items():
            run_local(X[: 4 * WARMUP_ROW_COUNT])
            runs = [time_call(run_local, X)]
            for worker_count in (1, 2):
                with lowdim.distributed.local_client(worker_count, WORKER_MEMORY):
                    run_distributed(warmup_path)
                    runs.append(time_call(run_distributed, path))
            local_seconds, one_worker_seconds, two_worker_seconds = (seconds for seconds, _ in runs)
            recalls = [
                _compute_recall(X, result.indices)
                for _, result in runs[::2]
                if hasattr(result, "indices")
            ]
            yield {
                "Work": workload,
                "One process, seconds": format_number(local_seconds),
                "One worker": format_number(one_worker_seconds),
                "Two workers": format_number(two_worker_seconds),
                "Two over one": f"**{one_worker_seconds / two_worker_seconds:.2f}x**",
                "Cost over one process": f"{two_worker_seconds / local_seconds:.1f}x",
                "Recall: one process, workers": ", ".join(recalls),
            }


TABLES = {"cluster": measure_cluster_scaling}
