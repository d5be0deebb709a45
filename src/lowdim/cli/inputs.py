"""Read and preprocess DATA according to the options, and report how it was read."""

from contextlib import AbstractContextManager
from dataclasses import fields
from pathlib import Path

import numpy as np
from scipy import sparse

from lowdim._core.memmap import is_memory_mapped
from lowdim._core.memory import limit_memory, parse_size, require_memory
from lowdim.cli.messages import print_message
from lowdim.cli.options import FeatureOptions, ReadOptions
from lowdim.io import ColumnSelection, CsvOptions, MatrixSelection, Table, read_table
from lowdim.io.tables.blocks import FeatureMatrix
from lowdim.io.tables.errors import BLOCKWISE_READ_HINT
from lowdim.io.tables.names import format_name_list
from lowdim.io.tables.preprocessing import (
    PreprocessingState,
    build_model_input,
    describe_dominant_column,
    fit_preprocessing,
)
from lowdim.io.tables.readers import RemoteReaders
from lowdim.io.tables.table import FitReadOptions

_BLOCK_BUFFER_BYTES = 16e6  # The minimum for any work: about one input and one output block.
_BYTES_PER_STRING = 64  # The approximate size of a short Python string and its pointer.


def build_column_selection(options: FeatureOptions, color: str | None = None) -> ColumnSelection:
    """Convert the command-line `options` to the reader's column selection."""
    return ColumnSelection(
        options.columns or (), options.exclude or (), color, options.include or ()
    )


def read_input(
    path: Path,
    selection: ColumnSelection,
    read_options: ReadOptions,
    remote_readers: RemoteReaders | None = None,
    fit_options: FitReadOptions | None = None,
    allow_distances: bool = True,
) -> Table:
    """Read `path`. A missing value is an error unless `read_options.missing` is set."""
    return read_table(
        path,
        selection,
        _extract_options(CsvOptions, read_options),
        _extract_options(MatrixSelection, read_options),
        allow_missing=read_options.missing is not None,
        allow_distances=allow_distances,
        fit_options=fit_options,
        remote_readers=remote_readers,
    )


def load_model_input(
    path: Path,
    selection: ColumnSelection,
    read_options: ReadOptions,
    scale: bool,
    *,
    metric: object = None,
    store_means: bool = False,
    remote_readers: RemoteReaders | None = None,
) -> tuple[Table, FeatureMatrix, PreprocessingState]:
    """Return the table in `path`, its preprocessed features, and the preprocessing state."""
    is_precomputed = metric == "precomputed"
    if is_precomputed and scale:
        raise ValueError("--scale would distort the distances of --metric precomputed. Omit it.")
    allow_distances = is_precomputed or bool(selection.columns)
    table = read_input(
        path, selection, read_options, remote_readers, allow_distances=allow_distances
    )
    table, state = fit_preprocessing(table, read_options.missing, scale, store_means=store_means)
    print_input_summary(table)
    if not (scale or is_precomputed) and (warning := describe_dominant_column(table)):
        print_message(f"Warning: {warning}")
    return table, build_model_input(table, state), state


def limit_remaining_memory(
    table: Table, X: FeatureMatrix, read_options: ReadOptions
) -> AbstractContextManager[None]:
    """Return a context whose memory limit is --max-memory minus the size of `table` and `X`."""
    if read_options.max_memory is None:
        return limit_memory(None)
    resident_bytes = _count_resident_bytes(table.features) + _count_resident_bytes(table.color)
    resident_bytes += 0 if X is table.features else _count_resident_bytes(X)
    description = f"A table of {X.shape[0]:,} x {X.shape[1]:,} values"
    require_memory(resident_bytes + _BLOCK_BUFFER_BYTES, description, BLOCKWISE_READ_HINT)
    return limit_memory(parse_size(read_options.max_memory) - resident_bytes)


def print_input_summary(table: Table) -> None:
    """Print how `table` was read, its shape and its feature names."""
    for note in table.notes:
        print_message(note)
    row_count, column_count = table.features.shape
    names = format_name_list(table.feature_names)
    print_message(f"Using {row_count:,} rows of {column_count:,} columns: {names}.")


def summarize_input(table: Table) -> dict[str, object]:
    """Return the keys that describe the input in every JSON result."""
    dropped_rows = (
        [] if table.keep_mask is None else (np.flatnonzero(~table.keep_mask) + 1).tolist()
    )
    return {
        "rows": table.features.shape[0],
        "dropped": dropped_rows,
        "columns": table.feature_names,
    }


def _extract_options[T: (CsvOptions, MatrixSelection)](
    options_class: type[T], read_options: ReadOptions
) -> T:
    """Build an `options_class` from the fields of `read_options` that have the same names."""
    return options_class(
        **{field.name: getattr(read_options, field.name) for field in fields(options_class)}
    )


def _count_resident_bytes(values: FeatureMatrix | None) -> int:
    """Return the size of `values`, or 0 if they are memory-mapped or remote."""
    if isinstance(values, sparse.csr_matrix):
        return int(values.data.nbytes + values.indices.nbytes + values.indptr.nbytes)
    if not isinstance(values, np.ndarray) or is_memory_mapped(values):
        return 0
    return values.size * _BYTES_PER_STRING if values.dtype.hasobject else values.nbytes
