"""Select a reader by file format, and validate the table that it returns."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Matrix
from lowdim._core.input_rows import find_first_entry
from lowdim._core.memory import require_memory
from lowdim.io.suffixes import select_by_suffix
from lowdim.io.tables.arrays import (
    build_table_from_matrix,
    open_npy,
    read_matrix_market,
    read_npz,
    read_oriented_matrix,
)
from lowdim.io.tables.blocks import RemoteRows, apply_to_blocks
from lowdim.io.tables.column_inference import build_table_from_text
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.decoding import COMPRESSION_SUFFIXES, MEMORY_PER_BYTE
from lowdim.io.tables.delimited import orient_text_columns, read_text_columns
from lowdim.io.tables.distances import check_not_distance_matrix
from lowdim.io.tables.errors import BLOCKWISE_READ_HINT
from lowdim.io.tables.h5ad import read_h5ad
from lowdim.io.tables.parquet import read_parquet
from lowdim.io.tables.parquet_dataset import PARQUET_SUFFIXES, is_part
from lowdim.io.tables.parquet_features import StoredMatrix
from lowdim.io.tables.table import CsvOptions, FitReadOptions, MatrixSelection, Table
from lowdim.io.tables.workbooks import read_workbook
from lowdim.io.vectors import has_vector_header, read_vectors


class _Format(NamedTuple):
    suffixes: tuple[str, ...]
    option_names: tuple[str, ...] = ()  # The fields of CsvOptions and MatrixSelection that apply.
    # A lower bound on the memory per byte of the file, which rejects a file before it is opened.
    min_memory_per_byte: int = 0


_LAYOUT_OPTIONS = ("decimal", "header", "skip_rows", "skip_footer", "transpose")
_FORMATS = {
    ".npy": _Format((".npy",), ("transpose",)),
    ".npz": _Format((".npz",), ("array", "transpose")),
    "Matrix Market": _Format((".mtx", ".mtx.gz", ".mtx.bz2"), ("transpose",)),
    "CSV": _Format(
        (".csv", ".tsv", ".txt", *COMPRESSION_SUFFIXES),
        ("separator", "encoding", *_LAYOUT_OPTIONS),
        MEMORY_PER_BYTE,
    ),
    "Parquet": _Format(PARQUET_SUFFIXES, ("decimal",)),
    "Zarr": _Format((".zarr",)),
    ".h5ad": _Format((".h5ad",), ("use_rep", "layer")),
    "word vector": _Format((".vec", ".bin"), (), 1),
    "Excel": _Format((".xlsx", ".xlsm", ".xls", ".ods"), ("sheet", *_LAYOUT_OPTIONS), 10),
}
_FORMAT_NAMES_BY_SUFFIX = {
    suffix: name for name, file_format in _FORMATS.items() for suffix in file_format.suffixes
}


class RemoteReaders(Protocol):
    """Opens a feature matrix whose rows are read by worker processes."""

    def open_parquet(self, stored: StoredMatrix, /) -> RemoteRows: ...

    def open_npy(self, path: Path, transpose: bool, /) -> RemoteRows: ...

    def open_zarr(self, path: Path | str, /) -> RemoteRows: ...


def detect_format(path: Path) -> str:
    """Return the name of the format of `path`. A directory is a Zarr array, or else Parquet."""
    if path.is_dir():
        is_zarr = any((path / name).exists() for name in ("zarr.json", ".zarray", ".zgroup"))
        return "Zarr" if is_zarr else "Parquet"
    if not path.suffix:
        path.stat()  # Report a mistyped directory name as a missing path.
        return "Parquet" if is_part(path) else "CSV"
    if path.suffix.lower() == ".txt" and has_vector_header(path):
        return "word vector"
    return select_by_suffix(path, _FORMAT_NAMES_BY_SUFFIX, "read")


def read_table(
    path: Path,
    selection: ColumnSelection | None = None,
    csv_options: CsvOptions | None = None,
    matrix_selection: MatrixSelection | None = None,
    *,
    allow_missing: bool = False,
    allow_distances: bool = True,
    fit_options: FitReadOptions | None = None,
    remote_readers: RemoteReaders | None = None,
) -> Table:
    """Read a file as a feature matrix and passthrough columns.

    Parameters
    ----------
    path : Path
        A file, whose suffix determines the format, or a directory of Parquet files.
    selection : ColumnSelection, optional
        The feature, excluded and color columns. By default, the features are inferred.
    csv_options : CsvOptions, optional
        Overrides the inferred dialect of a text file or a worksheet.
    matrix_selection : MatrixSelection, optional
        The matrix to read, in a file that contains several, and its orientation.
    allow_missing : bool
        Whether a missing value becomes NaN, instead of an error.
    allow_distances : bool
        Whether a pairwise distance matrix is returned, instead of an error.
    fit_options : FitReadOptions, optional
        How the training file was read. It applies where the other options are None.
    remote_readers : RemoteReaders, optional
        If specified, the features are `RemoteRows`, and this process does not read them.

    Raises
    ------
    ValueError
        If the file is invalid or ambiguous. The message names the location and the remedy.
    """
    csv_options = csv_options or CsvOptions()
    matrix_selection = matrix_selection or MatrixSelection()
    format_name = detect_format(path)
    _check_options(path, format_name, csv_options, matrix_selection)
    if not (path.is_fifo() or path.is_dir()):
        path.open("rb").close()  # OSError describes a missing file better than the parsers do.
    if remote_readers is None:
        required_bytes = _FORMATS[format_name].min_memory_per_byte * path.stat().st_size
        require_memory(required_bytes, f"Reading {path}", BLOCKWISE_READ_HINT)
    table = _dispatch_reader(
        format_name,
        path,
        selection or ColumnSelection(),
        csv_options,
        matrix_selection,
        fit_options or FitReadOptions(),
        allow_missing,
        remote_readers,
    )
    if not table.feature_names:
        raise ValueError(f"{path} has no column of numbers to use. {' '.join(table.notes)}")
    if not allow_distances:
        check_not_distance_matrix(table, path)
    _check_finite_values(table, allow_missing)
    if isinstance(table.features, np.ndarray):
        table.features.flags.writeable = False
    return table


def check_remotely_readable(path: Path) -> None:
    """Raise an error if `path` does not exist, or has a format that workers cannot read."""
    path.stat()
    if detect_format(path) not in ("Parquet", "Zarr", ".npy"):
        raise ValueError(f"Workers read Parquet, Zarr and .npy, and {path} is none of those.")


def _check_options(
    path: Path, format_name: str, csv_options: CsvOptions, matrix_selection: MatrixSelection
) -> None:
    for option, value in (vars(csv_options) | vars(matrix_selection)).items():
        format_names = [name for name in _FORMATS if option in _FORMATS[name].option_names]
        if value is not None and format_name not in format_names:
            raise ValueError(
                f"--{option.replace('_', '-')} is for {' or '.join(format_names)} files, and "
                f"{path} is not one."
            )
    if csv_options.decimal not in (None, ".", ","):
        raise ValueError(f"--decimal must be '.' or ',', not {csv_options.decimal!r}.")


def _dispatch_reader(
    format_name: str,
    path: Path,
    selection: ColumnSelection,
    csv_options: CsvOptions,
    matrix_selection: MatrixSelection,
    fit_options: FitReadOptions,
    allow_missing: bool,
    remote_readers: RemoteReaders | None,
) -> Table:
    match format_name:
        case "CSV":
            text = read_text_columns(path, csv_options, fit_options, allow_missing)
            text, is_transposed = orient_text_columns(text, matrix_selection.transpose, fit_options)
            table = build_table_from_text(text, selection, fit_options.dialect)
            return replace(table, matrix_selection=MatrixSelection(transpose=is_transposed))
        case "Excel":
            return read_workbook(
                path, selection, csv_options, matrix_selection, fit_options, allow_missing
            )
        case "word vector":
            words, vectors = read_vectors(path)
            return build_table_from_matrix(vectors, str(path), {"word": pa.array(words)}, selection)
        case "Parquet":
            load_features = (
                StoredMatrix.read_all if remote_readers is None else remote_readers.open_parquet
            )
            return read_parquet(
                path, selection, load_features, decimal=csv_options.decimal, fit_options=fit_options
            )
        case "Zarr":
            if remote_readers is None:
                raise ValueError(f"{path} is a Zarr array, which needs --workers or --scheduler.")
            return build_table_from_matrix(remote_readers.open_zarr(path), str(path), {}, selection)
        case ".h5ad":
            return read_h5ad(path, selection, matrix_selection)
        case ".npy":
            open_remote = None if remote_readers is None else remote_readers.open_npy
            return read_oriented_matrix(
                open_npy(path), path, selection, matrix_selection, fit_options, open_remote
            )
        case ".npz":
            return read_npz(path, selection, matrix_selection, fit_options)
        case _:
            return read_matrix_market(path, selection, matrix_selection, fit_options)


def _find_invalid_entry(
    allow_missing: bool, block: Matrix, row_offset: int
) -> tuple[int, int, float] | None:
    """Return the row, the column and the value of the first non-finite entry that is an error."""
    with np.errstate(all="ignore"):
        if np.isfinite(block.sum()):  # Faster than a test of each value.
            return None
    entry = find_first_entry(block, np.isinf if allow_missing else lambda x: ~np.isfinite(x))
    return entry and (row_offset + entry[0], *entry[1:])


def _check_finite_values(table: Table, allow_missing: bool) -> None:
    if table.features.dtype.kind != "f":
        return
    block_results = apply_to_blocks(table.features, partial(_find_invalid_entry, allow_missing))
    if (invalid_entry := next(filter(None, block_results), None)) is None:
        return
    row, column, value = invalid_entry
    cause = "is infinite. Correct it"
    if np.isnan(value):
        cause = "is missing. Pass --missing drop or --missing mean"
    raise ValueError(
        f"{table.locate_row(int(row))} of column {table.feature_names[column]!r} {cause}, or pass "
        "the column to --exclude."
    )
