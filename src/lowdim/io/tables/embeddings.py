"""Read an embedding from a file, and match its rows to those of the input data."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowdim._core.arrays import Array
from lowdim.io.tables.arrays import convert_to_dense
from lowdim.io.tables.arrow_conversion import convert_to_text
from lowdim.io.tables.blocks import RemoteRows, filter_rows
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.h5ad import is_h5ad
from lowdim.io.tables.h5ad_store import open_h5ad
from lowdim.io.tables.names import format_name_list, is_default_name
from lowdim.io.tables.readers import read_table
from lowdim.io.tables.table import MatrixSelection, Table

_MIN_DISTINCT_FRACTION = 0.9  # Of an ID column. Below 1, so that a few IDs may repeat.


@dataclass(frozen=True)
class _CoordinateSelection(ColumnSelection):
    """Selects `columns`, or else the last group of names such as umap1, umap2."""

    prefixes: Sequence[str] = ()

    def get_selected_indices(self, names: Sequence[str]) -> set[int] | None:
        if self.columns:
            return super().get_selected_indices(names)
        pattern = re.compile(rf"((?:new_|x_)*(?:{'|'.join(self.prefixes)}))[-_ ]?\d+", re.I)
        stems = {j: match[1] for j, name in enumerate(names) if (match := pattern.fullmatch(name))}
        return {j for j in stems if stems[j] == stems[max(stems)]} or None


@dataclass(frozen=True)
class FeatureOnlySelection(ColumnSelection):
    """Also excludes the columns of an embedding's file, which were not features in its fit."""

    coordinate_names: Sequence[str] = ()
    passthrough_names: Sequence[str] = ()

    def get_exclusions(self, names: Sequence[str]) -> dict[int, str]:
        reasons = super().get_exclusions(names)
        if self.columns:
            return reasons
        excluded_names = {name for name in self.coordinate_names if not is_default_name(name)}
        # If the embedding's file has every column of the data, it also has the features.
        if not set(names) <= {*self.passthrough_names, *excluded_names}:
            excluded_names |= set(self.passthrough_names)
        indices = [j for j, name in enumerate(names) if name in excluded_names]
        return dict.fromkeys(indices, "in the embedding's file") | reasons


def read_embedding(path: Path, coordinate_names: Sequence[str], prefixes: Sequence[str]) -> Table:
    """Read the `coordinate_names`, or else the coordinates named after one of the `prefixes`."""
    if not is_h5ad(path):
        selection = _CoordinateSelection(coordinate_names, prefixes=prefixes)
        return read_table(path, selection, allow_missing=True)
    with open_h5ad(path) as store:
        obsm_keys = store.list_keys("obsm")
    method_keys = [key for key in obsm_keys if re.sub("^X_(new_)?", "", key) in prefixes]
    non_pca_keys = [key for key in method_keys if key not in ("X_pca", "pca")]
    keys = coordinate_names or non_pca_keys or method_keys
    if len(keys) != 1:
        raise ValueError(
            f"Select one embedding of {path} with --coordinates. It has "
            f"{format_name_list(obsm_keys) or 'none'}."
        )
    return read_table(path, matrix_selection=MatrixSelection(use_rep=keys[0]), allow_missing=True)


def match_embedding_rows(embedding: Table, data: Table) -> Array:
    """Return the coordinates in `embedding` of each row of `data`. Rows are matched by index."""
    coordinates, passthrough_columns = embedding.features, embedding.passthrough_columns
    assert not isinstance(coordinates, RemoteRows)
    file_rows = np.arange(coordinates.shape[0])
    if data.keep_mask is not None and len(file_rows) == len(data.keep_mask):
        coordinates, file_rows = coordinates[data.keep_mask], file_rows[data.keep_mask]
        if passthrough_columns.num_columns:
            passthrough_columns = filter_rows(passthrough_columns, data.keep_mask)
    if len(file_rows) != (row_count := data.features.shape[0]):
        raise ValueError(
            f"The embedding has {len(file_rows):,} rows and the data has {row_count:,}. Read the "
            "data with the options of the fit, such as --missing drop."
        )
    coordinates = convert_to_dense(coordinates)
    if (has_nan := np.isnan(coordinates).any(axis=1)).any():
        location = embedding.locate_row(int(file_rows[has_nan.argmax()]))
        raise ValueError(f"{location} has missing coordinates.")
    _check_row_order(passthrough_columns, data.passthrough_columns)
    return coordinates


def _check_row_order(embedding_table: pa.Table, data_table: pa.Table) -> None:
    """Raise `ValueError` if a column that both tables have is in a different order."""
    data_columns = dict(zip(data_table.column_names, data_table.columns, strict=True))
    for name, column in zip(embedding_table.column_names, embedding_table.columns, strict=True):
        if name in data_columns and _is_reordered(
            convert_to_text(column), convert_to_text(data_columns[name])
        ):
            raise ValueError(
                f"Column {name!r} is in a different order in the embedding than in the data. Rows "
                "are matched by index, so sort both files by the same key."
            )


def _is_reordered(first: pa.ChunkedArray, second: pa.ChunkedArray) -> bool:
    """Return whether one column is a permutation of the other, or has its IDs in other rows."""
    if first.equals(second):
        return False
    if first.sort().equals(second.sort()):
        return True
    if pc.count_distinct(second).as_py() < _MIN_DISTINCT_FRACTION * len(second):
        return False
    # Spreadsheets drop the leading zeros of IDs.
    first, second = (pc.utf8_ltrim(column.fill_null(""), "0") for column in (first, second))
    is_changed = pc.not_equal(first, second)
    is_moved = pc.is_in(first.filter(is_changed), second.filter(is_changed).combine_chunks())
    moved_count = int(np.count_nonzero(is_moved))
    return moved_count >= 2 and 2 * moved_count > len(is_moved)
