"""Wall time of each command as a process, and peak memory on a large file (Linux)."""

import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import chdir
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.inputs import generate_clusters
from benchmarks.timing import RUN_COUNT, Row, format_number

_ROW_COUNTS, _COLUMN_COUNT = (200, 5000, 100_000), 50
_COMMANDS = [
    "--help",
    "embed a.csv -o out.csv --save model",
    "embed a.parquet -o out.parquet --plot out.png --color label",
    "embed a.csv -o pca.csv --method pca",
    "transform model b.csv -o more.csv",
    "score a.csv out.csv",
    "inspect a.csv",
    "compare a.csv --methods pca,umap",
]
_LARGE_SHAPE, _ROWS_PER_FILE = (350_000, 768), 35_000


def _run_command(command: str) -> tuple[float, float]:
    """Return a command's seconds, and its peak anonymous resident memory in MB."""
    start, peak_memory = time.perf_counter(), 0
    with tempfile.TemporaryFile("w+") as log:
        program = [sys.executable, "-m", "lowdim.cli", *command.split()]
        process = subprocess.Popen(program, stdout=log, stderr=log)
        while process.poll() is None:
            status = Path(f"/proc/{process.pid}/status").read_text()
            peak_memory = max([peak_memory, *map(int, re.findall(r"RssAnon:\s*(\d+)", status))])
            time.sleep(0.01)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(log.read())
    return time.perf_counter() - start, peak_memory / 1024


def _build_table(X: np.ndarray, labels: np.ndarray, as_vectors: bool = False) -> Any:
    import pyarrow as pa

    if as_vectors:
        columns = {"v": pa.FixedSizeListArray.from_arrays(X.ravel(), X.shape[1])}
    else:
        columns = {f"x{j}": column for j, column in enumerate(X.T)}
    return pa.table({"label": labels, **columns})


def measure_command_times() -> Iterator[Row]:
    import pyarrow.csv
    import pyarrow.parquet

    rows = {command: {"`lowdim`": f"`{command}`"} for command in _COMMANDS}
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        for row_count in _ROW_COUNTS:
            pyarrow.csv.write_csv(
                table := _build_table(*generate_clusters(row_count, _COLUMN_COUNT)), "a.csv"
            )
            pyarrow.parquet.write_table(table, "a.parquet")
            pyarrow.csv.write_csv(
                _build_table(*generate_clusters(row_count, _COLUMN_COUNT, row_offset=row_count)),
                "b.csv",
            )
            for command, row in rows.items():  # The median excludes the run that compiles.
                seconds = statistics.median(_run_command(command)[0] for _ in range(RUN_COUNT))
                row[f"{row_count:,} rows"] = format_number(seconds)
    yield from rows.values()


def measure_command_memory() -> Iterator[Row]:
    import pyarrow.parquet

    X, labels = generate_clusters(*_LARGE_SHAPE)

    def write_parquet_dataset(name: str) -> None:
        Path(name).mkdir()
        for offset in range(0, len(X), _ROWS_PER_FILE):
            part = _build_table(
                X[offset : offset + _ROWS_PER_FILE], labels[offset : offset + _ROWS_PER_FILE]
            )
            pyarrow.parquet.write_table(part, f"{name}/part-{offset}.parquet", use_dictionary=False)

    def write_parquet_vectors(name: str) -> None:
        pyarrow.parquet.write_table(
            _build_table(X, labels, as_vectors=True), name, use_dictionary=False
        )

    files = {
        "a.npy": ("`.npy`", lambda name: np.save(name, X)),
        "a.parquet": ("One row group of Parquet vectors", write_parquet_vectors),
        "parts": (
            f"A directory of Parquet files of {_LARGE_SHAPE[1]} columns",
            write_parquet_dataset,
        ),
    }
    flags = {"Default options": "", "`--scale --missing mean`": "--scale --missing mean"}
    for name, (description, write) in {"tiny.npy": ("200 of its rows", None), **files}.items():
        with tempfile.TemporaryDirectory() as directory, chdir(directory):
            write(name) if write else np.save(name, X[:200])
            row = {"Input": description}
            for heading, options in flags.items():
                seconds, peak_memory = _run_command(
                    f"embed {name} --method pca -o out.csv --save model {options}"
                )
                row |= {
                    f"{heading}, seconds": format_number(seconds),
                    f"{heading}, peak MB": format_number(peak_memory),
                }
            yield row


TABLES = {"commands": measure_command_times, "command-memory": measure_command_memory}
