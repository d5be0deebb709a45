"""Open a Dask array, or Zarr, Parquet or .npy data, as row blocks that the workers read."""

import math
import os
import re
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

import dask
import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array
from dask.task_spec import TaskRef
from distributed import Client

from lowdim._core.arrays import Array
from lowdim._core.memory import format_size
from lowdim._core.optional_imports import import_extra
from lowdim._core.validation import check_matrix
from lowdim.distributed.blocks import Blocks, create_blocks
from lowdim.distributed.tasks import TaskGraph, inline_calls
from lowdim.io.tables.arrays import open_npy
from lowdim.io.tables.column_selection import ColumnSelection, FittedColumnSelection
from lowdim.io.tables.errors import wrap_parse_errors
from lowdim.io.tables.names import make_item_names
from lowdim.io.tables.parquet import read_parquet
from lowdim.io.tables.parquet_dataset import SKIPPED_FILES_NOTE, ParquetPart
from lowdim.io.tables.parquet_features import StoredMatrix
from lowdim.io.tables.preprocessing import reorder_features
from lowdim.io.tables.readers import detect_format

if TYPE_CHECKING:
    import zarr

type BlockSource = da.Array | str | os.PathLike[str] | Blocks

# Smaller blocks cost more scheduling overhead per row, and larger ones more memory per task.
_MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES = 1 << 21, 1 << 26
# Within those limits, small data has at least this many blocks, so that several workers get tasks.
_MIN_BLOCK_COUNT = 16
# More splits use less memory per task, but a row group is decoded from its start for each one.
_MAX_ROW_GROUP_SPLITS = 16


def _compute_block_bytes(total_bytes: int) -> int:
    """The size depends only on the data, so that results are independent of the worker count."""
    return int(np.clip(total_bytes // _MIN_BLOCK_COUNT, _MIN_BLOCK_BYTES, _MAX_BLOCK_BYTES))


def _check_shape_and_dtype(X: Array | da.Array | zarr.Array, source: object) -> None:
    if X.ndim != 2 or X.dtype.kind not in "biuf" or 0 in X.shape:
        raise ValueError(
            f"{source} must be a nonempty real matrix of shape (n_samples, n_features), but has "
            f"dtype {X.dtype} and shape {X.shape}."
        )


def _read_rows(open_array: Callable[[], Array | zarr.Array], start: int, stop: int) -> Array:
    return np.array(open_array()[start:stop], order="C")


def _open_npy(path: Path, transpose: bool) -> Array:
    return open_npy(path).T if transpose else open_npy(path)


def _open_zarr(path: str) -> zarr.Array:
    zarr_module = import_extra("zarr", "dask")
    with wrap_parse_errors(path, "Zarr"):
        node = zarr_module.open(path, mode="r")
    if isinstance(node, zarr_module.Group):
        array_names = ", ".join(sorted(node.array_keys())) or "none"
        raise ValueError(f"{path} is a group. Add the name of one of its arrays: {array_names}.")
    return node


def _validate_chunk(chunk: Array, expected_shape: tuple[int, int]) -> Array:
    """Dask does not verify a chunk's shape, but the global row indices depend on it."""
    if chunk.shape != expected_shape:
        raise ValueError(
            f"A chunk of X has shape {chunk.shape}, but X.chunks declares {expected_shape}. Pass "
            "the correct chunks to map_blocks, or call X.compute_chunk_sizes()."
        )
    return check_matrix(chunk, "X")


@dataclass(frozen=True)
class BlockReaders:
    """Opens data for the workers of `client`, which must see a file under the same path."""

    client: Client

    def open_dask_array(self, X: da.Array) -> Blocks:
        """Open a Dask array, whose chunks may have any size, even an unknown one."""
        if not isinstance(meta := meta_from_array(X), np.ndarray):
            raise ValueError(f"X must have dense NumPy chunks, got {type(meta).__name__}.")
        if np.isnan(X.shape).any():
            with dask.config.set(scheduler=self.client.get):
                X = X.copy().compute_chunk_sizes()
        _check_shape_and_dtype(X, "X")
        column_count = X.shape[1]
        max_rows = max(1, 2 * _MAX_BLOCK_BYTES // (column_count * X.dtype.itemsize))
        splits = [(size, math.ceil(size / max_rows)) for size in X.chunks[0]]
        block_sizes = [(size + i) // count for size, count in splits for i in range(count)]
        if len(X.chunks[1]) > 1 or max(X.chunks[0]) > max_rows:
            X = X.rechunk((tuple(block_sizes), -1), method="tasks")
        (X,) = dask.optimize(X)
        chunks = zip(X.__dask_keys__(), X.chunks[0], strict=True)
        calls = ([TaskRef(key), (size, column_count)] for (key,), size in chunks)
        tasks, loaders = TaskGraph(self.client, X.dask), inline_calls(_validate_chunk, calls)
        return create_blocks(tasks, loaders, X.chunks[0], column_count, X.dtype)

    def open_npy(self, path: Path, transpose: bool) -> Blocks:
        """Open a NumPy file."""
        return self._open_sliceable(partial(_open_npy, path.absolute(), transpose), path)

    def open_zarr(self, path: Path | str) -> Blocks:
        """Open a Zarr array, from a path or a URL."""
        location = str(path) if "://" in str(path) else os.path.abspath(path)
        return self._open_sliceable(partial(_open_zarr, location), path)

    def _open_sliceable(
        self, open_array: Callable[[], Array | zarr.Array], source: object
    ) -> Blocks:
        _check_shape_and_dtype(X := open_array(), source)
        (row_count, column_count), chunk_size = X.shape, getattr(X, "chunks", [1])[0]
        block_size = max(1, _compute_block_bytes(X.nbytes) // (column_count * X.dtype.itemsize))
        if chunk_size <= 2 * block_size:  # Align the blocks, so that a chunk is decoded only once.
            block_size = max(1, block_size // chunk_size) * chunk_size
        offsets = [*range(0, row_count, block_size), row_count]
        loaders = inline_calls(_read_rows, ([open_array, *rows] for rows in pairwise(offsets)))
        block_sizes = np.diff(offsets).tolist()
        return create_blocks(TaskGraph(self.client), loaders, block_sizes, column_count, X.dtype)

    def open_parquet(self, stored: StoredMatrix) -> Blocks:
        """Open Parquet files. Small files are coalesced, and large row groups are split."""
        column_count = int(stored.column_offsets[-1])
        row_bytes = column_count * stored.dtype.itemsize
        row_count = sum(file.row_group_offsets[-1] for file in stored.files)
        block_bytes = _compute_block_bytes(row_count * row_bytes)
        block_ranges: list[list[tuple[ParquetPart, range]]] = []
        block_sizes: list[int] = []
        for file, rows in stored.iter_row_group_ranges(block_bytes):
            group_bytes = len(rows) * row_bytes
            split_count = min(math.ceil(group_bytes / _MAX_BLOCK_BYTES / 2), _MAX_ROW_GROUP_SPLITS)
            if split_count > 2:
                warnings.warn(
                    f"{file.path} has a row group of {format_size(group_bytes)}, which is slow to "
                    "read in blocks. Save it with row groups of about 64 MB.",
                    stacklevel=2,
                )
            for i in range(split_count):
                split = rows[len(rows) * i // split_count : len(rows) * (i + 1) // split_count]
                if not block_sizes or (block_sizes[-1] + len(split)) * row_bytes > block_bytes:
                    block_ranges.append([])
                    block_sizes.append(0)
                block_ranges[-1].append((replace(file, path=file.path.absolute()), split))
                block_sizes[-1] += len(split)
        tasks = TaskGraph(self.client)
        layout = tasks.broadcast_value(replace(stored, files=[]))
        calls = ([layout, ranges] for ranges in block_ranges)
        loaders = inline_calls(StoredMatrix.read_ranges, calls)
        return create_blocks(tasks, loaders, block_sizes, column_count, stored.dtype)


def open_blocks(
    X: BlockSource,
    client: Client,
    columns: Sequence[str] | None,
    fitted_names: Sequence[str] | None = None,
) -> Blocks:
    """Open a user's `X`. For Parquet, `columns` defaults to a fitted model's `fitted_names`."""
    readers, path, file_format = BlockReaders(client), None, None
    if isinstance(X, str | os.PathLike):
        path = os.fspath(X)
        file_format = "Zarr" if "://" in path else detect_format(Path(path))
    if path is not None and file_format == "Parquet":
        columns = [columns] if isinstance(columns, str) else columns
        return _open_parquet_columns(Path(path), readers, columns, fitted_names)
    if columns is not None:
        raise ValueError(f"columns={columns!r} applies only to Parquet files. Slice X instead.")
    if isinstance(X, Blocks):
        return X
    if isinstance(X, da.Array):
        return readers.open_dask_array(X)
    if path is not None and file_format == "Zarr":
        return readers.open_zarr(path)
    if path is not None and file_format == ".npy":
        return readers.open_npy(Path(path), transpose=False)
    raise (TypeError if path is None else ValueError)(
        "X must be a Dask array, or the path of Zarr, Parquet or .npy data, got "
        f"{type(X).__name__ if path is None else path}. Convert an array with "
        "dask.array.from_array, or a Dask data frame with to_dask_array."
    )


def _open_parquet_columns(
    path: Path,
    readers: BlockReaders,
    columns: Sequence[str] | None,
    fitted_names: Sequence[str] | None,
) -> Blocks:
    selection = (
        ColumnSelection(columns or ())
        if columns or fitted_names is None
        else FittedColumnSelection(fitted_names)
    )
    table = read_parquet(path, selection, readers.open_parquet, read_passthrough=False)
    if not table.feature_names:
        raise ValueError(f"{path} has no numeric feature column. {' '.join(table.notes)}")
    for note in table.notes:
        if note.startswith(SKIPPED_FILES_NOTE):
            warnings.warn(f"{path}: {note}", stacklevel=2)
    order = fitted_names or _sort_by_patterns(table.feature_names, columns or ())
    table = reorder_features(table, list(order))
    names = table.feature_names
    is_vector = names == make_item_names(names[0].removesuffix("[0]"), len(names))
    assert isinstance(table.features, Blocks)
    return replace(table.features, column_names=None if is_vector else np.array(names, object))


def _sort_by_patterns(names: list[str], patterns: Sequence[str]) -> list[str]:
    """Sort feature names in the order of the names and patterns that selected them."""

    def find_pattern_index(name: str) -> int:
        column = re.sub(r"\[\d+\]$", "", name)
        matches = (i for i, pattern in enumerate(patterns) if fnmatchcase(column, pattern))
        return patterns.index(name) if name in patterns else next(matches, 0)

    return sorted(names, key=find_pattern_index)
