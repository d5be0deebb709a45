"""Measurements that require a new process: compilation, imports and peak memory (Linux)."""

import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.datasets import get_dataset_path, load_dataset
from benchmarks.peer_worker import PeerMethod, get_peer_python
from benchmarks.timing import RUN_COUNT, WARMUP_ROW_COUNT, Method, Row, format_number, time_call

_PROGRAM = """
import sys, time
start = time.perf_counter()
import numpy as np
{load}
{model}.fit(X)
seconds = time.perf_counter() - start
from benchmarks.processes import read_peak_megabytes
print(seconds, read_peak_megabytes())
"""
_MODELS = {
    "lowdim": "import lowdim; lowdim.UMAP()",
    "umap-fast": "import umap; umap.UMAP(compatibility_layout=False)",
}
_LOAD_FASHION = "X = np.load(sys.argv[1])['X']"
_WORKLOADS = {
    "First fit ever of `fashion`, with an empty compile cache": _LOAD_FASHION,
    "`fashion`, in a later process": _LOAD_FASHION,
    "The same, from a read-only array": _LOAD_FASHION
    + "; X.flags.writeable = X.base.flags.writeable = False",
    "Digits, in a later process": "import sklearn.datasets as d; X = d.load_digits().data",
}


def read_peak_megabytes() -> float:
    """Return the peak resident memory of this process."""
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_umap_processes() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as cache_directory:

        def run_process(load_code: str, model_code: str) -> list[float]:
            python = sys.executable if model_code == _MODELS["lowdim"] else get_peer_python()
            command = [python, "-c", _PROGRAM.format(load=load_code, model=model_code)]
            env = {**os.environ, "NUMBA_CACHE_DIR": cache_directory, "PYTHONWARNINGS": "ignore"}
            output = subprocess.check_output(
                [*command, get_dataset_path("fashion")], env=env, text=True
            )
            return [float(token) for token in output.split()[-2:]]

        for workload, load_code in _WORKLOADS.items():
            row = {"Work": workload}
            for name, model_code in _MODELS.items():
                if "digits" in load_code:
                    # Its dtype and size may require other kernels, so compile them first.
                    run_process(load_code, model_code)
                seconds, peak = run_process(load_code, model_code)
                row[f"{name}, seconds"] = format_number(seconds)
                row[f"{name}, peak MB"] = format_number(peak)
            yield row


def _time_warm_fit(fit: Method, X: Any) -> float:
    fit(X[:WARMUP_ROW_COUNT].copy())
    return statistics.median(time_call(fit, X.copy())[0] for _ in range(RUN_COUNT))


def measure_embed_command() -> Iterator[Row]:
    # Top-level imports would add to the peak memory of the processes that import this module.
    import pyarrow as pa
    import pyarrow.parquet

    from benchmarks.peer_functions import UMAP_BACKENDS, fit_embedding, make_fast_umap

    X, y, _ = load_dataset("fashion")
    layouts = {
        "784 columns": {f"px{j}": column for j, column in enumerate(X.T)},
        "one column of vectors": {"px": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])},
    }
    factories = [partial(make_fast_umap, backend) for backend in UMAP_BACKENDS]
    peer_seconds = min(
        _time_warm_fit(PeerMethod(fit_embedding, factory), X) for factory in factories
    )
    with tempfile.TemporaryDirectory() as directory:
        input_path, embedding_path, image_path = (
            f"{directory}/{name}" for name in ("a.parquet", "b.csv", "b.png")
        )
        arguments = [
            "embed",
            input_path,
            "-o",
            embedding_path,
            "--plot",
            image_path,
            "--color",
            "label",
        ]

        def run_command(arguments: list[str]) -> None:
            program = [sys.executable, "-m", "lowdim.cli", *arguments]
            subprocess.run(program, check=True, capture_output=True)

        for layout, columns in layouts.items():
            pyarrow.parquet.write_table(pa.table({"label": y, **columns}), input_path)
            run_command(arguments)  # Fills the compile cache.
            seconds = statistics.median(
                time_call(run_command, arguments)[0] for _ in range(RUN_COUNT)
            )
            yield {
                "`fashion` as Parquet": layout,
                "`lowdim embed`, seconds": format_number(seconds),
                "umap-fast's `fit`, seconds": format_number(peer_seconds),
            }


TABLES = {"umap-processes": measure_umap_processes, "command": measure_embed_command}
