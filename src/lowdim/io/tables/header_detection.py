"""Heuristics that classify a record as a title, a header, a data row or a footer."""

import re
from collections.abc import Sequence
from itertools import islice

import numpy as np

from lowdim._core.arrays import Doubles
from lowdim.io.tables.number_parsing import MISSING_PATTERN, QUANTITY_PATTERN, is_number

type Record = list[str]

# Each compared field costs a regular expression match in Python. This bounds the time for a wide
# table, and is far more columns than the majority votes below need.
_MAX_COMPARED_COLUMNS = 200


def is_blank(record: Record) -> bool:
    """Return whether every field is empty or whitespace."""
    return not any(field.strip() for field in record)


def is_comment_line(record: Record, column_count: int, *, allow_numbers: bool = False) -> bool:
    """Return whether `record` is a # comment, or fills few of the `column_count` fields.

    A record with a number could be a truncated row, and qualifies only with `allow_numbers`.
    """
    nonempty_fields = [field for field in record if field.strip()]
    is_complete = len(record) == column_count
    if not nonempty_fields or (not is_complete and record[0].startswith("#")):
        return True
    if is_complete and not record[0].strip() and len(nonempty_fields) == column_count - 1:
        return False  # A header whose first column is an unnamed index.
    max_count = max(column_count // 2, 2) if len(record) < column_count - 1 else column_count // 2
    return len(nonempty_fields) <= max_count and (
        allow_numbers or not any(map(is_number, nonempty_fields))
    )


def count_title_lines(records: Sequence[Record], column_count: int) -> int:
    """Count the leading comment lines. They may contain numbers only above a non-numeric header."""

    def count_comment_lines(allow_numbers: bool) -> int:
        row_indices = (
            index
            for index, record in enumerate(records)
            if not is_comment_line(record, column_count, allow_numbers=allow_numbers)
        )
        return next(row_indices, 0)

    line_count = count_comment_lines(allow_numbers=True)
    if any(map(is_number, records[line_count])):
        return count_comment_lines(allow_numbers=False)
    return line_count


def is_total(record: Record) -> bool:
    """Return whether `record` is labeled as the sum of the rows above, and has no other text."""
    if not all(_is_quantity(field) or _is_missing(field) for field in record[1:]):
        return False
    return re.fullmatch(r"((grand )?totals?|sum|summe):?", record[0].strip(), re.I) is not None


def is_within_range(record: Record, rows: Sequence[Record]) -> bool:
    """Return whether `record` has a number within the range of each numeric column of `rows`."""
    stop = min(len(record), _MAX_COMPARED_COLUMNS)
    indices = [j for j in range(1, stop) if _is_quantity(record[j])]
    if not rows or not indices:
        return False
    if len(indices) < sum(map(_is_quantity, rows[0][1:_MAX_COMPARED_COLUMNS])):
        return False
    values = _parse_approximately(record, indices)
    row_values = np.array([_parse_approximately(row, indices) for row in rows])
    return bool(((row_values <= values).any(axis=0) & (row_values >= values).any(axis=0)).all())


def resembles_rows(record: Record, rows: Sequence[Record]) -> bool:
    """Return whether a non-empty field has the format of a field of `rows` in the same column.

    This distinguishes a row whose features are all missing from a footer padded with separators.
    """
    formats = [(j, _get_format(field)) for j, field in enumerate(record) if field.strip()]
    return any(_get_format(row[j]) == field_format for j, field_format in formats for row in rows)


def is_empty_row_data(rows: Sequence[Record], allow_missing: bool) -> bool:
    """Return whether a record of only separators, among `rows`, is a row of missing values.

    It is a blank line if the other rows have an ID, or if they have text and not `allow_missing`.
    """
    for j, column in enumerate(islice(zip(*rows, strict=True), _MAX_COMPARED_COLUMNS)):
        fields = [field.strip() for field in column if not _is_missing(field)]
        is_text = 2 * sum(map(_is_quantity, fields)) < len(fields)
        is_key = is_text or (j == 0 and all(map(str.isdigit, fields)))
        if (is_key and len(set(fields)) == len(rows)) or (is_text and not allow_missing):
            return False
    return True


def is_header(record: Record, rows: Sequence[Record]) -> bool | None:
    """Return whether `record` names the columns of `rows`, or None if that is ambiguous."""
    column_count, max_per_side = len(record), _MAX_COMPARED_COLUMNS // 2
    outer_indices = [j for j in range(column_count) if min(j, column_count - 1 - j) < max_per_side]
    numeric_indices = [
        j for j in outer_indices if 2 * sum(_is_quantity(row[j]) for row in rows) > len(rows)
    ]
    # Split the numeric columns by whether `record` has a number or text in them.
    number_indices = [j for j in numeric_indices if _is_quantity(record[j])]
    text_count = sum(
        j not in number_indices and not _is_missing(record[j]) for j in numeric_indices
    )
    if not numeric_indices or (text_count and text_count >= len(number_indices)):
        return True
    has_names = bool(text_count) or not record[0].strip()
    number_indices = [j for j in number_indices if j < max_per_side]
    if len(number_indices) < 2:
        is_zero = bool(number_indices) and record[number_indices[0]].strip() == "0"
        return has_names or (None if is_zero else False)
    values = _parse_approximately(record, number_indices)
    row_values = np.ma.masked_invalid([_parse_approximately(row, number_indices) for row in rows])
    steps = np.diff(values)
    is_range_index = values[0] in (0, 1) and (steps == 1).all()  # pandas' default column names.
    if is_range_index and (has_names or len(values) > 4 or (row_values % 1).any()):
        return True
    is_increasing = (steps > 0).all() and not (np.diff(row_values) > 0).all(axis=1).mean() > 0.5
    is_evenly_spaced = len(values) > 2 and np.allclose(steps, steps[0])
    is_series = is_increasing and (is_evenly_spaced or len(values) > 6)  # Years or wavelengths.
    low, high = row_values.min(axis=0), row_values.max(axis=0)
    is_outlier = (
        len(rows) > 4 and ((values < 2 * low - high) | (values > 2 * high - low)).mean() > 0.5
    )
    if is_outlier or is_series:
        return True if has_names or (is_outlier and is_series) else None
    return None if text_count else False


def has_row_names(rows: Sequence[Record]) -> bool:
    """Return whether the first column contains row names, for which R writes no header field."""
    names = {row[0] for row in rows}
    has_fractions = any(is_number(name) and not name.isdigit() for name in names)
    return len(names) == len(rows) and not has_fractions and any(row[-1].strip() for row in rows)


def _get_format(field: str) -> str:
    """Replace each run of digits by 0, and each word by A or a, by the case of its first letter."""
    masked = re.sub(r"[^\W\d_]+", lambda word: "A" if word[0][0].isupper() else "a", field.strip())
    return re.sub(r"\d+", "0", masked)


def _is_quantity(field: str) -> bool:
    return re.fullmatch(QUANTITY_PATTERN, field.strip()) is not None


def _is_missing(field: str) -> bool:
    return re.fullmatch(MISSING_PATTERN, field.strip()) is not None


def _parse_approximately(record: Record, indices: list[int]) -> Doubles:
    """Parse the fields at `indices` before the decimal mark is known. A comma counts as a point."""
    matches = (
        re.search(r"-?\d*\.?\d+(e[-+]?\d+)?", record[j].lower().replace(",", ".")) for j in indices
    )
    return np.array([float(match[0]) if match else np.nan for match in matches])
