"""Write an embedding with the passthrough columns of its input."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from lowdim._core.arrays import Array
from lowdim.io.suffixes import select_by_suffix
from lowdim.io.tables.arrow_conversion import convert_to_text, is_numeric
from lowdim.io.tables.blocks import compute_batch_size
from lowdim.io.tables.h5ad import write_h5ad
from lowdim.io.tables.h5ad_store import require_anndata
from lowdim.io.tables.names import deduplicate_names, format_name_list
from lowdim.io.tables.table import Table

type EmbeddingWriter = Callable[[BinaryIO, Array, Table], None]

# A sign or @ also starts a formula, but labels such as +/- and @name call and fetch nothing.
FORMULA_PATTERN = r"(?s)^(\s*(?:=.|[-+@].*[(|!]))"

# Coordinates per batch. Larger batches make larger Parquet row groups, and need more memory.
_BATCH_VALUE_COUNT = 1 << 20
_SEPARATORS = {".csv": ",", ".tsv": "\t"}
_SUFFIXES = {suffix: suffix for suffix in [*_SEPARATORS, ".parquet", ".npy", ".h5ad"]}


def get_embedding_writer(
    path: Path, *, prefix: str, source: Path, verbatim: bool = False
) -> EmbeddingWriter:
    """Return `write(file, embedding, table)` for the format that the suffix of `path` names.

    Text and Parquet have the passthrough columns and then the coordinates, named `prefix` and a
    number. Unless `verbatim`, an apostrophe escapes text that a spreadsheet would run as a formula.
    A `.npy` file has only the coordinates. An `.h5ad` file preserves all of an `.h5ad` `source`.
    """
    if (suffix := select_by_suffix(path, _SUFFIXES, "write")) in _SEPARATORS:
        return partial(_write_text, separator=_SEPARATORS[suffix], prefix=prefix, verbatim=verbatim)
    if verbatim:
        raise ValueError(f"--verbatim is for CSV or TSV output, and {path} is neither.")
    if suffix == ".h5ad":
        require_anndata()
        return partial(write_h5ad, prefix=prefix, source=source)
    return partial(_write_parquet, prefix=prefix) if suffix == ".parquet" else _write_npy


def _write_npy(file: BinaryIO, embedding: Array, table: Table) -> None:
    np.save(file, embedding)


def _write_parquet(file: BinaryIO, embedding: Array, table: Table, *, prefix: str) -> None:
    names = deduplicate_names(table.passthrough_columns.column_names)
    batches = (
        _append_coordinates(names, columns, coordinates, prefix)
        for columns, coordinates in _iter_batches(embedding, table)
    )
    _write_batches(partial(pyarrow.parquet.ParquetWriter, file), batches)


def _write_text(
    file: BinaryIO, embedding: Array, table: Table, *, separator: str, prefix: str, verbatim: bool
) -> None:
    names, escaped_names = table.passthrough_columns.column_names, set()
    # pandas stores integer IDs with missing values as floats, which Arrow writes with an exponent.
    is_integral = list(map(_is_integral_float, table.passthrough_columns.columns))

    def escape_formulas(fields: pa.ChunkedArray, name: str) -> pa.ChunkedArray:
        if verbatim or not pa.types.is_string(fields.type):
            return fields
        escaped_fields = pc.replace_substring_regex(fields, FORMULA_PATTERN, r"'\1")
        if not escaped_fields.equals(fields):
            escaped_names.add(name)
        return escaped_fields

    def format_column(index: int, column: pa.ChunkedArray) -> pa.ChunkedArray:
        if is_numeric(column.type):
            return column.cast(pa.int64()) if is_integral[index] else column
        return escape_formulas(convert_to_text(column), names[index])

    header = [escape_formulas(pa.chunked_array([[name]]), name)[0].as_py() for name in names]
    batches = (
        _append_coordinates(
            header, [format_column(*item) for item in enumerate(columns)], coordinates, prefix
        )
        for columns, coordinates in _iter_batches(embedding, table)
    )
    options = pyarrow.csv.WriteOptions(delimiter=separator)
    _write_batches(partial(pyarrow.csv.CSVWriter, file, write_options=options), batches)
    if escaped_names:
        name_list = format_name_list([name for name in names if name in escaped_names])
        warnings.warn(
            f"Inserted an apostrophe before text in {name_list} that a spreadsheet would run as a "
            "formula. --verbatim disables this.",
            stacklevel=2,
        )


def _iter_batches(embedding: Array, table: Table) -> Iterator[tuple[list[pa.ChunkedArray], Array]]:
    """Yield the passthrough columns and the coordinates, in batches of a few megabytes."""
    columns, batch_size = (
        table.passthrough_columns,
        max(1, _BATCH_VALUE_COUNT // embedding.shape[1]),
    )
    if columns.num_columns:
        batch_size = min(batch_size, 4 * compute_batch_size(columns))
    for start in range(0, len(embedding), batch_size):
        yield columns.slice(start, batch_size).columns, embedding[start : start + batch_size]


def _append_coordinates(
    names: list[str], columns: list[pa.ChunkedArray], coordinates: Array, prefix: str
) -> pa.Table:
    """Return `columns` and then the `coordinates`, whose names get new_ until they are unique."""
    coordinate_names = [f"{prefix}{j + 1}" for j in range(coordinates.shape[1])]
    while not set(coordinate_names).isdisjoint(names):
        coordinate_names = [f"new_{name}" for name in coordinate_names]
    return pa.table([*columns, *coordinates.T], names + coordinate_names)


def _write_batches(
    open_writer: Callable[[pa.Schema], pyarrow.csv.CSVWriter | pyarrow.parquet.ParquetWriter],
    batches: Iterator[pa.Table],
) -> None:
    first_batch = next(batches)
    with open_writer(first_batch.schema) as writer:
        for batch in chain([first_batch], batches):
            writer.write_table(batch)


def _is_integral_float(column: pa.ChunkedArray) -> bool:
    if not pa.types.is_float64(column.type):
        return False
    try:
        for chunk in column.chunks:
            chunk.cast(pa.int64())
    except pa.ArrowInvalid:
        return False
    return True
