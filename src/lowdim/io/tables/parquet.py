"""Read Parquet: infer the role of each column from its type and its values."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import batched
from pathlib import Path

import numpy as np
import pyarrow as pa

from lowdim.io.tables.arrow_conversion import (
    convert_for_plotting,
    get_vector_lengths,
    is_numeric,
    is_text,
    is_vector_type,
)
from lowdim.io.tables.blocks import FeatureMatrix, compute_batch_size, spool_batches
from lowdim.io.tables.column_inference import (
    extract_numbers,
    format_exclusion_notes,
    format_read_note,
    reject_text_values,
)
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.names import format_name_list, make_item_names
from lowdim.io.tables.number_parsing import infer_decimal
from lowdim.io.tables.parquet_dataset import ParquetDataset
from lowdim.io.tables.parquet_features import FeatureColumns, StoredMatrix
from lowdim.io.tables.roles import AMBIGUOUS, check_roles, has_low_cardinality, infer_role
from lowdim.io.tables.summaries import check_last_row
from lowdim.io.tables.table import CsvOptions, FitReadOptions, Table

# More rows identify more columns as features without a full scan, but all are held in memory.
_HEAD_ROW_COUNT = 1024
# More columns per group need fewer passes, but each holds one or two pages of about 1 MB.
_MAX_COLUMNS_PER_GROUP = 32
_MAX_BATCH_ROW_COUNT = 1 << 16  # Bounds a batch whose values are much longer than the head's.
# An embedding is much wider than its scalar metadata; a position or a bounding box is not.
_MIN_VECTOR_TO_SCALAR_RATIO = 3
# Integer lists with fewer rows of one length are tokens or tags. Below 1, so that a few malformed
# vectors are reported as errors.
_MIN_COMMON_LENGTH_FRACTION = 0.9


def read_parquet(
    path: Path,
    selection: ColumnSelection,
    load_features: Callable[[StoredMatrix], FeatureMatrix] = StoredMatrix.read_all,
    *,
    read_passthrough: bool = True,
    decimal: str | None = None,
    fit_options: FitReadOptions | None = None,
) -> Table:
    """Read a file or a directory. The features are its vector column, or else its numeric columns.

    The other columns are read if `read_passthrough`. `decimal` applies to numbers stored as text.
    """
    dataset = ParquetDataset(path)
    names, head = dataset.names, _read_head(dataset)
    inferred_indices = selection.get_inferred_indices(names)
    exclusions = selection.get_exclusions(names)
    exclusions |= _infer_roles_from_types(dataset, head, inferred_indices)
    color_index = selection.get_color_index(names)
    color_indices = [] if color_index is None else [color_index]
    candidate_indices = [j for j in range(len(names)) if j not in exclusions]
    text_indices = [j for j in sorted({*candidate_indices, *color_indices}) if is_text(head[j])]
    loaded_indices = {*(exclusions if read_passthrough else ()), *text_indices, *color_indices}
    columns = _read_columns(dataset, head, sorted(loaded_indices))
    fit_dialect = (fit_options or FitReadOptions()).dialect
    known_decimal = decimal or infer_decimal([columns[j] for j in text_indices], None, fit_dialect)
    decimal = known_decimal or "."

    # A numeric column that is a feature in its first rows is one throughout, unless it is first.
    uncertain_indices = [
        j
        for j in inferred_indices
        if j not in exclusions
        and not is_vector_type(head[j])
        and (j == 0 or j in columns or _infer_role_from_values(dataset, j, head[j], decimal))
    ]
    columns |= _read_columns(dataset, head, [j for j in uncertain_indices if j not in columns])
    for j in uncertain_indices:
        if role := _infer_role_from_values(dataset, j, columns[j], decimal):
            exclusions[j] = role
    check_roles(str(path), names, exclusions)

    feature_indices = [j for j in candidate_indices if j not in exclusions]
    stored_matrix, feature_names = _build_stored_matrix(dataset, head, feature_indices, decimal)
    passthrough_indices = sorted(exclusions) if read_passthrough else []
    description = f"Parquet, {len(dataset):,} rows of {len(names):,} columns"
    description += f" in {len(dataset.files):,} file(s)" if path.is_dir() else ""
    read_note = format_read_note(str(path), description, known_decimal)
    table = Table(
        load_features(stored_matrix) if feature_indices else np.empty((0, 0)),
        feature_names,
        pa.table(
            [columns[j] for j in passthrough_indices], [names[j] for j in passthrough_indices]
        ),
        None if color_index is None else convert_for_plotting(columns[color_index], decimal),
        [read_note, *dataset.notes, *format_exclusion_notes(names, exclusions)],
        dataset.locate_row,
        decimal,
        dialect=CsvOptions(decimal=known_decimal),
    )
    check_last_row(table)
    pa.default_memory_pool().release_unused()
    return table


def _build_stored_matrix(
    dataset: ParquetDataset, head: list[pa.ChunkedArray], indices: list[int], decimal: str
) -> tuple[StoredMatrix, list[str]]:
    """Return the unread matrix of the columns at `indices`, and its feature names."""
    names, feature_names, dtypes = dataset.names, {}, set()
    for j in indices:
        values = extract_numbers(head[j], names[j], dataset.locate_row, decimal)
        is_scalar = values.ndim == 1
        feature_names[j] = [names[j]] if is_scalar else make_item_names(names[j], values.shape[1])
        dtypes.add(values.dtype)
    column_groups = [
        FeatureColumns(
            pa.schema([dataset.schema[j] for j in group]),
            [names[j] for j in group],
            [len(feature_names[j]) for j in group],
            decimal,
        )
        for group in _iter_column_groups(indices)
    ]
    matrix = StoredMatrix(dataset.files, column_groups, np.result_type(np.float32, *dtypes))
    return matrix, [name for j in indices for name in feature_names[j]]


def _iter_column_groups(indices: Sequence[int]) -> Iterator[Sequence[int]]:
    return batched(indices, _MAX_COLUMNS_PER_GROUP, strict=False)


def _read_head(dataset: ParquetDataset) -> list[pa.ChunkedArray]:
    """Return the first rows of each column; for a vector column, the first non-null batch."""
    head = []
    for group in _iter_column_groups(range(len(dataset.names))):
        batches = []
        for batch in dataset.iter_batches(group, _HEAD_ROW_COUNT):
            batches.append(batch)
            if sum(map(len, batches)) >= _HEAD_ROW_COUNT:
                break
        head += pa.concat_tables(batches).columns
    for j, column in enumerate(head):
        if is_vector_type(column) and not get_vector_lengths(column)[0].any():
            chunks = (batch[0] for batch in dataset.iter_batches([j], _HEAD_ROW_COUNT))
            head[j] = next(
                (chunk for chunk in chunks if get_vector_lengths(chunk)[0].any()), column
            )
    return head


def _read_columns(
    dataset: ParquetDataset, head: list[pa.ChunkedArray], indices: list[int]
) -> dict[int, pa.ChunkedArray]:
    """Read all the rows of the columns at `indices`, into temporary files if they are large."""
    columns: dict[int, pa.ChunkedArray] = {}
    for group in _iter_column_groups(indices):
        batch_size = min(compute_batch_size(pa.table({"": head[j]})) for j in group) // len(group)
        batch_size = min(max(batch_size, 1), _MAX_BATCH_ROW_COUNT)
        table = spool_batches(dataset.iter_batches(group, batch_size))
        columns |= zip(group, table.columns, strict=True)
    return columns


def _infer_role_from_values(
    dataset: ParquetDataset, index: int, column: pa.ChunkedArray, decimal: str
) -> str | None:
    """Apply `infer_role` to a scalar `column`, with a stricter rule for numbers stored as text."""
    name = dataset.names[index]
    values = extract_numbers(column, name, dataset.locate_row, decimal)
    role = infer_role(dataset.names, index, column, values)
    if role is None and is_text(column):
        reject_text_values(column, name, dataset.locate_row, values, decimal)
        # Numbers are often stored as text because they are codes, such as versions.
        if not (np.nan_to_num(values) % 1).any() or has_low_cardinality(values):
            return AMBIGUOUS
    return role


def _infer_roles_from_types(
    dataset: ParquetDataset, head: list[pa.ChunkedArray], indices: list[int]
) -> dict[int, str]:
    """Return the roles of the columns among `indices` that the schema shows are not features."""
    names = dataset.names

    def infer_head_role(j: int) -> str | None:
        values = extract_numbers(head[j], names[j], dataset.locate_row, ".")
        return infer_role(names, j, head[j], values)

    roles = {j: role for j in indices if (role := _infer_role_from_type(head[j]))}
    for j in indices:
        if names[j] in dataset.index_names or re.fullmatch(r"__index_level_\d+__", names[j]):
            roles[j] = "ID"
        elif names[j] in dataset.partition_names:
            roles[j] = "partition"
        elif is_text(head[j]) and (role := infer_head_role(j)) in ("text", "ID", "label"):
            roles[j] = role  # Parsing all of a large text column would need it in memory.
    vector_indices = [j for j in indices if j not in roles and is_vector_type(head[j])]
    if not vector_indices:
        return roles
    if len(vector_indices) > 1:
        raise ValueError(
            f"{dataset.path} has several columns of vectors: "
            f"{format_name_list([names[j] for j in vector_indices])}. Select one with --columns."
        )
    [vector_index] = vector_indices
    numeric_indices = [j for j in indices if j not in roles and is_numeric(head[j].type)]
    scalar_names = [names[j] for j in numeric_indices if not infer_head_role(j)]
    vector_name, (_, vector_length) = names[vector_index], get_vector_lengths(head[vector_index])
    if vector_length < _MIN_VECTOR_TO_SCALAR_RATIO * len(scalar_names):
        raise ValueError(
            f"{dataset.path} has vectors of length {vector_length} in column {vector_name!r}, and "
            f"also the numeric columns {format_name_list(scalar_names)}. Select the features with "
            f"--columns, or pass {vector_name!r} to --include or --exclude."
        )
    return {j: "vector metadata" for j in indices if j != vector_index} | roles


def _infer_role_from_type(column: pa.ChunkedArray) -> str | None:
    if is_numeric(column.type) or is_text(column):
        return None
    if is_vector_type(column):
        lengths, common_length = get_vector_lengths(column)
        common_count, nonempty_count = (lengths == common_length).sum(), (lengths > 0).sum()
        has_fixed_length = common_count > _MIN_COMMON_LENGTH_FRACTION * nonempty_count
        return None if has_fixed_length or pa.types.is_floating(column.type.value_type) else "lists"
    if pa.types.is_dictionary(column.type) or pa.types.is_boolean(column.type):
        return "label"
    return "non-numeric"
