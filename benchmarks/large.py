"""UMAP on millions of memory-mapped rows, with each run in a separate process (Linux)."""

import json
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import generate_clusters
from benchmarks.peer_functions import make_fast_umap
from benchmarks.peer_worker import get_peer_python
from benchmarks.timing import Row, format_number

# Row count, column count, method and parameters.
_WORKLOADS = [
    (1_000_000, 50, "lowdim", {}),
    (1_000_000, 50, "umap-fast", {}),
    (10_000_000, 50, "lowdim", {"max_memory": "8GB"}),
    (2_000_000, 768, "lowdim", {"max_memory": "3GB"}),
]
_RECALL_QUERY_COUNT = 500  # More queries reduce the error of recall15, but each scans all rows.


def _read_anonymous_memory() -> int:
    """Return the anonymous resident bytes, which exclude reclaimable file-backed pages."""
    return 1024 * int(re.findall(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def _compute_recall15(X: Any, Z: Any) -> float:
    """Return recall15 of the first rows, against blocked brute-force search."""
    from scipy.spatial import KDTree

    queries, top_scores = (
        np.array(X[:_RECALL_QUERY_COUNT]),
        np.full((_RECALL_QUERY_COUNT, 16), np.inf),
    )
    for start in range(0, len(X), 50_000):
        block = X[start : start + 50_000]
        scores = np.einsum("ij,ij->i", block, block) - 2 * queries @ block.T
        top_scores = np.partition(np.hstack([top_scores, np.partition(scores, 15)[:, :16]]), 15)[
            :, :16
        ]
    neighbor_vectors = X[
        KDTree(Z, balanced_tree=False).query(Z[:_RECALL_QUERY_COUNT], 16)[1][:, 1:]
    ]
    scores = np.einsum("ijk,ijk->ij", neighbor_vectors, neighbor_vectors - 2 * queries[:, None])
    return float((scores <= top_scores[:, 15:] + 1e-6 * np.abs(top_scores[:, 15:])).mean())


def _measure_fit(path: str, method: str, params: dict[str, Any]) -> list[float]:
    X = np.load(path, mmap_mode="r")
    if method == "lowdim":
        import lowdim  # The peers' environment does not have lowdim.

        model, rows = lowdim.UMAP(**params), X
    else:
        model, rows = make_fast_umap("rinnd"), np.array(X)
    model.fit(rows[:20_000])
    memory_samples, stop_event = [_read_anonymous_memory()], threading.Event()

    def sample_memory() -> None:
        while not stop_event.wait(0.02):
            memory_samples.append(_read_anonymous_memory())

    threading.Thread(target=sample_memory, daemon=True).start()
    start = time.perf_counter()
    Z = model.fit_transform(rows)
    seconds = time.perf_counter() - start
    stop_event.set()
    return [seconds, (max(memory_samples) - memory_samples[0]) / 1e9, _compute_recall15(X, Z)]


def measure_large_fits() -> Iterator[Row]:
    for row_count, column_count, method, params in _WORKLOADS:
        with tempfile.TemporaryDirectory() as directory:
            X = np.lib.format.open_memmap(
                path := f"{directory}/X.npy", "w+", "f4", (row_count, column_count)
            )
            for start in range(0, row_count, block_size := 100_000):
                X[start : start + block_size] = generate_clusters(
                    block_size, column_count, row_offset=start
                )[0]
            X.flush()
            python = sys.executable if method == "lowdim" else get_peer_python()
            command = [python, "-m", __name__, json.dumps([path, method, params])]
            output = subprocess.check_output(command, text=True).splitlines()[-1]
        seconds, peak_gigabytes, recall = json.loads(output)
        yield {
            "Rows": f"{row_count:,} x {column_count} ({X.nbytes / 1e9:.1f} GB)",
            "Method": method + "".join(f', `{key}="{params[key]}"`' for key in params),
            "Seconds": format_number(seconds),
            "Peak GB beyond the input": f"{peak_gigabytes:.2f}",
            "recall15": f"{recall:.3f}",
        }


TABLES = {"large": measure_large_fits}

if __name__ == "__main__":
    print(json.dumps(_measure_fit(*json.loads(sys.argv[1]))))
