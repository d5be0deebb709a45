"""Readers for matrix files: NumPy's .npy and .npz, SciPy's sparse .npz, and Matrix Market."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import cast
from zipfile import ZipFile

import numpy as np
import pyarrow as pa
from numpy.lib.npyio import NpzFile
from scipy import sparse

from lowdim._core.arrays import Array, Matrix
from lowdim._core.memory import require_memory
from lowdim.io.tables.arrow_conversion import convert_for_plotting, convert_to_arrow
from lowdim.io.tables.blocks import (
    FeatureMatrix,
    RemoteRows,
    apply_to_blocks,
    select_columns,
    spool_batches,
)
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.errors import (
    BLOCKWISE_READ_HINT,
    make_row_locator,
    make_unknown_name_error,
    wrap_parse_errors,
)
from lowdim.io.tables.names import format_name_list, make_default_name
from lowdim.io.tables.table import FitReadOptions, MatrixSelection, Table

type FileMatrix = Matrix | sparse.csc_matrix | sparse.coo_matrix | sparse.coo_array
"""A matrix in the format of its file. Conversion to CSR first needs a memory check."""

_SPARSE_KEYS = {"data", "indices", "indptr", "row", "col", "coords", "offsets", "shape", "format"}
# A sparse file can declare any shape. A column costs a name and a few list entries in Python, about
# 150 bytes as measured, and a row costs its offset in each of a few copies of the matrix.
_BYTES_PER_COLUMN, _BYTES_PER_SPARSE_ROW = 200, 16
_BYTES_PER_MARKET_ENTRY = 32  # Two int32 indices and a float64, in COO and in its converted copy.


def open_npy(path: Path) -> Array:
    """Memory-map a .npy file, read-only."""
    with wrap_parse_errors(path, "NumPy data"):
        return np.lib.format.open_memmap(path, mode="r")


def read_oriented_matrix(
    matrix: FileMatrix,
    path: Path,
    selection: ColumnSelection,
    matrix_selection: MatrixSelection,
    fit_options: FitReadOptions,
    open_remote: Callable[[Path, bool], RemoteRows] | None = None,
) -> Table:
    """Build the table for a file with a single `matrix`, transposed if the options require it.

    With `open_remote`, the features are `open_remote(path, transpose)` instead of `matrix`.
    """
    transpose = _should_transpose(matrix, str(path), matrix_selection, fit_options)
    oriented = open_remote(path, transpose) if open_remote else matrix.T if transpose else matrix
    table = build_table_from_matrix(oriented, str(path), {}, selection)
    return _record_matrix_selection(table, MatrixSelection(transpose=transpose))


def read_matrix_market(
    path: Path,
    selection: ColumnSelection,
    matrix_selection: MatrixSelection,
    fit_options: FitReadOptions,
) -> Table:
    """Read a Matrix Market file, which may be compressed."""
    from scipy.io import mminfo, mmread

    with wrap_parse_errors(path, "Matrix Market"):
        required_bytes = _BYTES_PER_MARKET_ENTRY * mminfo(path)[2]
        require_memory(required_bytes, f"Reading {path}", "Embed a subset of its rows.")
        matrix = mmread(path, spmatrix=False)
    table = read_oriented_matrix(matrix, path, selection, matrix_selection, fit_options)
    if table.matrix_selection.transpose:
        return table
    hint = "Its rows are the samples. If its columns are, as in a 10x file, pass --transpose."
    return replace(table, notes=[*table.notes, hint])


def read_npz(
    path: Path,
    selection: ColumnSelection,
    matrix_selection: MatrixSelection,
    fit_options: FitReadOptions,
) -> Table:
    """Read one matrix. Each array with one value per row becomes a passthrough column."""
    requested_key = matrix_selection.array
    with wrap_parse_errors(path, "NumPy data"):
        archive = NpzFile(path)  # type: ignore[arg-type]  # It also accepts paths.
    with archive:
        keys = set(archive)
        is_sparse = {"data", "shape"} <= keys and bool({"indptr", "format"} & keys)
        if requested_key is not None and is_sparse:
            raise ValueError(f"{path} contains one sparse matrix, so --array does not apply.")
        if requested_key is not None and requested_key not in keys:
            raise make_unknown_name_error("--array", requested_key, archive.files)
        key = next((name for name in (requested_key, fit_options.array, "X") if name in keys), None)
        required_bytes = sum(member.file_size for member in cast(ZipFile, archive.zip).filelist)
        require_memory(required_bytes, f"Reading {path}", BLOCKWISE_READ_HINT)
        arrays, notes = {}, []
        for name in [name for name in archive if not (is_sparse and name in _SPARSE_KEYS)]:
            try:
                with wrap_parse_errors(f"{name} in {path}", "NumPy data"):
                    arrays[name] = np.asarray(archive[name])
            except ValueError as error:  # Usually pickled objects, which could execute code.
                if name in (key, selection.color):
                    raise
                notes.append(f"Skipped an array. {error}")
        if is_sparse:
            source, matrix = str(path), _read_sparse_matrix(path, archive)
        else:
            key = key or _find_only_matrix_key(path, arrays)
            source, matrix = f"{key} in {path}", arrays.pop(key)
    transpose = _should_transpose(matrix, source, matrix_selection, fit_options)
    matrix = matrix.T if transpose else matrix
    row_metadata = {
        name: convert_to_arrow(values)
        for name, values in arrays.items()
        if values.shape == matrix.shape[:1] and values.dtype.kind in "biufSUM"
    }
    if selection.color in arrays and selection.color not in row_metadata:
        raise ValueError(
            f"--color needs a number or a string for each row of {source} {matrix.shape}, but "
            f"{selection.color} has the shape {arrays[selection.color].shape}."
        )
    notes += [
        f"{name} is not valid UTF-8, so it is passed through as bytes, in hexadecimal in text."
        for name, column in row_metadata.items()
        if pa.types.is_binary(column.type)
    ]
    table = build_table_from_matrix(matrix, source, row_metadata, selection)
    return _record_matrix_selection(
        replace(table, notes=table.notes + notes),
        MatrixSelection(requested_key, transpose=transpose),
    )


def build_table_from_matrix(
    matrix: FileMatrix | RemoteRows,
    source: str,
    row_metadata: dict[str, pa.Array],
    selection: ColumnSelection,
    column_names: list[str] | None = None,
) -> Table:
    """Apply `selection` to the columns of `matrix`, and pass the `row_metadata` through.

    Excluded columns are also passed through if they are dense and have no `column_names` by which
    to look them up later. The color column always is.
    """
    if len(matrix.shape) != 2 or matrix.dtype.kind not in "biuf" or 0 in matrix.shape:
        raise ValueError(
            f"{source} contains {matrix.dtype} values in the shape {matrix.shape}. Save real "
            "numbers in the shape (rows, columns)."
        )
    (row_count, column_count), is_sparse = matrix.shape, sparse.issparse(matrix)
    description = f"{row_count:,} x {column_count:,} {'sparse ' if is_sparse else ''}values"
    notes = [f"Read {source}: {description} of {matrix.dtype}."]
    require_memory(
        _BYTES_PER_COLUMN * column_count + (_BYTES_PER_SPARSE_ROW * row_count if is_sparse else 0),
        f"Indexing the {description} of {source}",
        "Remove empty rows and columns.",
    )
    features: FeatureMatrix
    if isinstance(matrix, np.ndarray | RemoteRows):
        features = matrix
    else:
        features = sparse.csr_matrix(matrix)
        features.sum_duplicates()
    names = [*(column_names or map(make_default_name, range(column_count))), *row_metadata]
    exclusions, color_index = selection.get_exclusions(names), selection.get_color_index(names)
    requested = selection.get_selected_indices(names) or selection.get_included_indices(names)
    if invalid_indices := [j for j in requested if j >= column_count and j not in exclusions]:
        flag = "--columns" if selection.columns else "--include"
        raise ValueError(
            f"{flag} selects columns of {source}, and {names[invalid_indices[0]]} is not one."
        )
    feature_indices = [j for j in range(column_count) if j not in exclusions]
    excluded_indices = [j for j in range(column_count) if j in exclusions]
    passthrough_indices = [] if is_sparse or column_names else excluded_indices
    if color_index is not None and color_index < column_count:
        passthrough_indices = sorted({*passthrough_indices, color_index})
    columns = {}
    if passthrough_indices:
        extract_columns = partial(_extract_columns, {names[j]: j for j in passthrough_indices})
        extracted = spool_batches(apply_to_blocks(features, extract_columns))
        columns = dict(zip(extracted.column_names, extracted.columns, strict=True))
    passthrough_columns = pa.table(columns | row_metadata)
    if nonfeature_names := [*(names[j] for j in excluded_indices), *row_metadata]:
        notes.append(f"Non-feature columns: {format_name_list(nonfeature_names)}.")
    return Table(
        select_columns(features, feature_indices) if excluded_indices else features,
        [names[j] for j in feature_indices],
        passthrough_columns,
        None
        if color_index is None
        else convert_for_plotting(passthrough_columns[names[color_index]]),
        notes,
        make_row_locator(source),
        matrix_column_count=None if column_names else column_count,
    )


def convert_to_dense(matrix: FileMatrix) -> Array:
    """Return a small dense or sparse matrix, such as an embedding, as an `ndarray`."""
    return np.asarray(matrix.toarray() if hasattr(matrix, "toarray") else matrix)


def _should_transpose(
    matrix: FileMatrix, source: str, matrix_selection: MatrixSelection, fit_options: FitReadOptions
) -> bool:
    if matrix_selection.transpose is not None:
        return matrix_selection.transpose
    return fit_options.infer_transpose(matrix.shape, source)


def _record_matrix_selection(table: Table, matrix_selection: MatrixSelection) -> Table:
    notes = ["It is transposed: the file's columns are the rows."] * bool(
        matrix_selection.transpose
    )
    return replace(table, matrix_selection=matrix_selection, notes=table.notes + notes)


def _find_only_matrix_key(path: Path, arrays: dict[str, Array]) -> str:
    matrix_keys = [name for name, values in arrays.items() if values.ndim == 2]
    if len(matrix_keys) != 1:
        shapes = format_name_list([f"{name} {values.shape}" for name, values in arrays.items()])
        raise ValueError(f"{path} contains {shapes or 'no arrays'}. Select a matrix with --array.")
    return matrix_keys[0]


def _read_sparse_matrix(path: Path, archive: NpzFile) -> FileMatrix:
    """Read the output of `scipy.sparse.save_npz`, or the three arrays of CSR and a shape."""
    with wrap_parse_errors(path, "a sparse matrix"):
        if "format" in archive:
            matrix = cast(FileMatrix, sparse.load_npz(path))
        else:
            csr_arrays = archive["data"], archive["indices"], archive["indptr"]
            matrix = sparse.csr_matrix(csr_arrays, tuple(archive["shape"]))
        if hasattr(matrix, "check_format"):  # Only the compressed formats have it.
            matrix.check_format()
    return matrix


def _extract_columns(column_indices: dict[str, int], block: Matrix, row_offset: int) -> pa.Table:
    return pa.table(
        {
            name: convert_to_arrow(convert_to_dense(block[:, j : j + 1]).ravel())
            for name, j in column_indices.items()
        }
    )
