"""Convert string columns into a feature matrix and passthrough columns."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import batched, chain

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Array
from lowdim._core.memory import require_memory
from lowdim.io.tables.arrow_conversion import convert_for_plotting, convert_to_numbers, is_text
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.errors import BLOCKWISE_READ_HINT, RowLocator
from lowdim.io.tables.names import format_name_list
from lowdim.io.tables.number_parsing import (
    MISSING_PATTERN,
    infer_decimal,
    is_number,
    match_fields,
    parse_numbers,
)
from lowdim.io.tables.records import find_empty_rows
from lowdim.io.tables.roles import check_roles, infer_role
from lowdim.io.tables.summaries import find_summary_rows
from lowdim.io.tables.table import CsvOptions, Table, TextColumns

# Short columns are concatenated up to this size, which costs a copy and amortizes each Arrow call.
_BATCH_FIELD_COUNT = 1 << 14
_BYTES_PER_NUMBER = 16  # A float64 in its parsed column, and another in the feature matrix.


def build_table_from_text(
    text: TextColumns, selection: ColumnSelection, fit_dialect: CsvOptions
) -> Table:
    """Parse the feature columns, and pass the other columns through unchanged.

    A missing value becomes NaN.
    """
    names, dialect = text.names, text.dialect
    exclusions, color_index = selection.get_exclusions(names), selection.get_color_index(names)
    candidate_indices = [j for j in range(len(names)) if j not in exclusions]
    required_bytes = sum(column.nbytes for column in text.columns)
    required_bytes += _BYTES_PER_NUMBER * len(text.columns[0]) * len(candidate_indices)
    require_memory(required_bytes, f"Reading {text.source}", BLOCKWISE_READ_HINT)
    columns_to_parse = [
        column for j, column in enumerate(text.columns) if j not in exclusions or j == color_index
    ]
    known_decimal = dialect.decimal or infer_decimal(
        columns_to_parse, dialect.separator, fit_dialect
    )
    decimal = known_decimal or "."
    parsed_columns = _parse_columns([text.columns[j] for j in candidate_indices], decimal)
    numbers = dict(zip(candidate_indices, parsed_columns, strict=True))
    if summaries := find_summary_rows(text, numbers, decimal, dialect.skip_footer is None):
        text, numbers = _drop_summary_rows(text, numbers, summaries)
    columns = text.columns
    for j in selection.get_inferred_indices(names):
        if role := infer_role(names, j, columns[j], numbers[j]):
            exclusions[j] = role
    feature_indices = [j for j in candidate_indices if j not in exclusions]
    for j in feature_indices:
        reject_text_values(columns[j], names[j], text.locate_row, numbers[j], decimal)
    check_roles(text.source, names, exclusions)
    passthrough_indices = sorted(exclusions)
    read_note = format_read_note(
        text.source, text.format_description, decimal if columns_to_parse else None
    )
    return Table(
        stack_columns([numbers[j] for j in feature_indices]),
        [names[j] for j in feature_indices],
        pa.table(
            [columns[j] for j in passthrough_indices], [names[j] for j in passthrough_indices]
        ),
        None if color_index is None else convert_for_plotting(columns[color_index], decimal),
        [read_note, *text.notes, *format_exclusion_notes(names, exclusions)],
        text.locate_row,
        decimal,
        dialect=replace(dialect, decimal=known_decimal),
    )


def extract_numbers(
    column: pa.ChunkedArray,
    name: str,
    locate_row: RowLocator,
    decimal: str,
    vector_length: int | None = None,
) -> Array:
    """Extend `convert_to_numbers` to string columns, in which a non-numeric field becomes NaN."""
    if is_text(column):
        return parse_numbers(column.fill_null("") if column.null_count else column, decimal)
    return convert_to_numbers(column, name, locate_row, vector_length)


def reject_text_values(
    column: pa.ChunkedArray, name: str, locate_row: RowLocator, values: Array, decimal: str
) -> None:
    """Raise `ValueError` if a string is neither a finite number nor a missing-value marker.

    `values` is the parsed `column`.
    """
    if not is_text(column) or np.isfinite(values).all():
        return
    invalid_rows = np.flatnonzero(~np.isfinite(values) & ~match_fields(column, MISSING_PATTERN))
    if not (invalid_count := len(invalid_rows)):
        return
    row = int(invalid_rows[0])
    field = column[row].as_py().strip()
    if is_number(field) and np.isnan(values[row]):
        cause = f"contains {field!r}, but --decimal is {decimal!r}"
    else:
        cause = f"contains {field[:40]!r}, which is not a finite number without a unit"
    if invalid_count > 1:
        cause += f" ({invalid_count:,} invalid fields in this column)"
    raise ValueError(
        f"{locate_row(row)} of column {name!r} {cause}. Correct it, or pass the column to "
        "--exclude."
    )


def stack_columns(columns: list[Array]) -> Array:
    """Stack `columns` into a row-major matrix, preferably by Arrow's blocked transposition."""
    if not columns:
        return np.empty((0, 0))
    if any(values.ndim == 2 for values in columns):
        return columns[0] if len(columns) == 1 else np.column_stack(columns)
    if len(columns) > len(columns[0]):  # An Arrow array for each column would cost more.
        return np.ascontiguousarray(np.array(columns).T)
    batch = pa.record_batch(columns, [""] * len(columns))
    return np.asarray(batch.to_tensor(row_major=True))


def format_read_note(source: str, format_description: str, decimal: str | None) -> str:
    """Return the message that reports the format of `source`, and its decimal mark if any."""
    if decimal is not None:
        format_description += f", decimal {'point' if decimal == '.' else 'comma'}"
    return f"Read {source}: {format_description}."


def format_exclusion_notes(names: list[str], exclusions: dict[int, str]) -> list[str]:
    """Return a message that lists the non-feature columns by reason, or none if there are none."""
    names_by_reason: dict[str, list[str]] = {}
    for j in sorted(exclusions):
        names_by_reason.setdefault(exclusions[j], []).append(names[j])
    groups = [f"{format_name_list(group)} ({reason})" for reason, group in names_by_reason.items()]
    return [f"Non-feature columns: {'; '.join(groups)}."] if groups else []


def _parse_columns(columns: list[pa.ChunkedArray], decimal: str) -> list[Array]:
    def parse_batch(batch: tuple[pa.ChunkedArray, ...]) -> Array:
        chunks = [chunk for column in batch for chunk in column.chunks]
        fields = batch[0] if len(batch) == 1 else pa.chunked_array([pa.concat_arrays(chunks)])
        return parse_numbers(fields, decimal).reshape(len(batch), -1)

    batch_size = max(1, _BATCH_FIELD_COUNT // len(columns[0])) if columns else 1
    with ThreadPoolExecutor(pa.cpu_count()) as pool:
        batches = batched(columns, batch_size, strict=False)
        return list(chain.from_iterable(pool.map(parse_batch, batches)))


def _drop_summary_rows(
    text: TextColumns, numbers: dict[int, Array], summaries: dict[int, str]
) -> tuple[TextColumns, dict[int, Array]]:
    """Remove the rows in `summaries`, and the empty rows that separate them from the data."""
    is_empty = find_empty_rows(text.columns)
    keep_mask = np.ones(len(is_empty), bool)
    for row in summaries:
        keep_mask[row] = False
        while (row := row - 1) >= 0 and is_empty[row]:
            keep_mask[row] = False
    original_rows, locate_row = np.flatnonzero(keep_mask), text.locate_row
    row_list = format_name_list([f"{row + 1} ({label!r})" for row, label in summaries.items()], 6)
    text = replace(
        text,
        columns=[column.filter(keep_mask) for column in text.columns],
        locate_row=lambda row: locate_row(int(original_rows[row])),
        notes=[*text.notes, f"Skipped as a summary of the other rows: row {row_list}."],
    )
    return text, {j: values[keep_mask] for j, values in numbers.items()}
