"""Locale-aware number parsing: decimal points or commas, and thousands separators."""

import re
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowdim._core.arrays import Array, Doubles
from lowdim.io.tables.table import CsvOptions

_OPPOSITE_MARK = {".": ",", ",": "."}
_SPACES = " \u00a0\u202f"
_MINUS = "\u2212"


def _make_number_pattern(decimal: str) -> str:
    """Match a number with the mark `decimal`, and optional thousands separators."""
    integer = rf"(?:\d+|[1-9]\d{{0,2}}(?:[{_OPPOSITE_MARK[decimal]}'{_SPACES}]\d{{3}})+)"
    return rf"[-+{_MINUS}]?(?:{integer}(?:[{decimal}]\d*)?|[{decimal}]\d+)(?:[eE][-+]?\d+)?"


_NUMBER_PATTERNS = {decimal: _make_number_pattern(decimal) for decimal in _OPPOSITE_MARK}
_ANY_NUMBER_PATTERN = "|".join(_NUMBER_PATTERNS.values())
_AMBIGUOUS_PATTERN = rf"[-+{_MINUS}]?[1-9]\d{{0,2}}[.,]\d{{3}}"
# A number with an optional unit or qualifier, which is not parsed: $5, (5), <5, 5%, 5 kg, 5-.
QUANTITY_PATTERN = (
    rf"[-(<>~'$€£¥{_SPACES}]*(?:{_ANY_NUMBER_PATTERN})"
    rf"(?:[-)%$€£¥{_SPACES}]*|[{_SPACES}][A-Za-zµ°/]{{1,4}})"
)
MISSING_PATTERN = r"(?i:|na|n/a|#n/a|<na>|-?nan|null|none|\?|-+|\.)"
_HEAD_ROW_COUNT = 1000  # These rows usually determine the decimal mark, which saves a full scan.


def is_number(field: str) -> bool:
    """Return whether `field` is a number, with either decimal mark."""
    return re.fullmatch(_ANY_NUMBER_PATTERN, field.strip(), re.ASCII) is not None


def match_fields(fields: pa.ChunkedArray, pattern: str) -> Array:
    """Return a mask of the `fields` that fully match `pattern`, ignoring surrounding whitespace."""
    trimmed = pc.utf8_trim_whitespace(fields.fill_null("") if fields.null_count else fields)
    return np.asarray(pc.match_substring_regex(trimmed, f"^(?:{pattern})$"))


def parse_numbers(fields: pa.ChunkedArray, decimal: str) -> Doubles:
    """Return the value of each field, or NaN if it is not a number."""
    if decimal == "." or not _contains_mark(fields, "."):
        normalized = fields if decimal == "." else pc.replace_substring(fields, ",", ".")
        with suppress(pa.ArrowInvalid):
            normalized[:16].cast(pa.float64())  # Fail early: a cast that fails on all rows is slow.
            return np.asarray(normalized.cast(pa.float64()))
    is_valid = match_fields(fields, _NUMBER_PATTERNS[decimal])
    fields = pc.if_else(is_valid, pc.utf8_trim_whitespace(fields), "nan")
    fields = pc.replace_substring_regex(fields, f"[{_OPPOSITE_MARK[decimal]}'{_SPACES}]", "")
    fields = pc.replace_substring(pc.replace_substring(fields, _MINUS, "-"), ",", ".")
    return np.asarray(fields.cast(pa.float64()))


def infer_decimal(
    columns: Sequence[pa.ChunkedArray], separator: str | None, fit_dialect: CsvOptions
) -> str | None:
    """Return the decimal mark of `columns`, or None if no number contains a point or a comma.

    1,5 requires a comma and 1.5 a point, but 1,234 and 1.234 are ambiguous. The mark in
    `fit_dialect` resolves those, unless a different `separator` indicates a different locale.
    """
    if fit_dialect.decimal is not None and separator == fit_dialect.separator:
        opposite_mark = _find_required_mark(columns, _OPPOSITE_MARK[fit_dialect.decimal])
        if not opposite_mark or _find_ambiguous_field(columns):
            return fit_dialect.decimal
    if required_mark := _find_required_mark(columns, ",." if separator == ";" else ".,"):
        return required_mark
    if (field := _find_ambiguous_field(columns)) is None:
        return None
    mark = "," if "," in field else "."
    is_conventional = mark == ("," if separator == ";" else ".")
    # In a column with integers such as 949, the mark in 4.154 is more likely a thousands separator.
    is_grouped = any(
        _contains_mark(column, mark) and match_fields(column, r"-?[1-9]\d\d?").any()
        for column in columns
    )
    if is_conventional and not is_grouped and fit_dialect.decimal in (None, mark):
        return mark
    raise ValueError(
        f"The {'comma' if mark == ',' else 'point'} in {field!r} could mark decimals or thousands. "
        f"Pass --decimal {mark!r} for decimals, or --decimal {_OPPOSITE_MARK[mark]!r} for "
        "thousands."
    )


def _find_required_mark(columns: Sequence[pa.ChunkedArray], marks: str) -> str | None:
    """Return the first of `marks` that a number in `columns` requires as its decimal mark."""
    for row_count in (_HEAD_ROW_COUNT, None):
        for mark in marks:
            for column in columns:
                fields = column[:row_count]
                if (
                    _contains_mark(fields, mark)
                    and _requires_mark(fields, mark)
                    and _is_mostly_numbers(fields)
                ):
                    return mark
    return None


def _find_ambiguous_field(columns: Sequence[pa.ChunkedArray]) -> str | None:
    """Return a number whose value depends on the decimal mark, if there is one."""
    for column in columns:
        if _contains_mark(column, ".") or _contains_mark(column, ","):
            is_ambiguous = match_fields(column, _AMBIGUOUS_PATTERN)
            if is_ambiguous.any() and _is_mostly_numbers(column):
                return str(column[int(is_ambiguous.argmax())].as_py())
    return None


def _contains_mark(fields: pa.ChunkedArray, mark: str) -> bool:
    """Search the data buffer of each chunk, which is much faster than a search in each field."""
    for chunk in fields.chunks:
        _, offsets, data = chunk.buffers()
        if len(chunk) and data is not None:
            dtype = np.int64 if pa.types.is_large_string(chunk.type) else np.int32
            start, stop = np.frombuffer(offsets, dtype)[[chunk.offset, chunk.offset + len(chunk)]]
            if mark.encode() in data[start:stop].to_pybytes():
                return True
    return False


def _is_mostly_numbers(fields: pa.ChunkedArray) -> bool:
    return bool(match_fields(fields, f"{_ANY_NUMBER_PATTERN}|{MISSING_PATTERN}").mean() > 0.5)


def _requires_mark(fields: pa.ChunkedArray, mark: str) -> bool:
    """Return whether a field is a number with the decimal `mark`, but not with the opposite one."""
    is_valid = match_fields(fields, _NUMBER_PATTERNS[mark])
    return bool((is_valid & ~match_fields(fields, _NUMBER_PATTERNS[_OPPOSITE_MARK[mark]])).any())
