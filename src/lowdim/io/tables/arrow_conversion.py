"""Conversions between Arrow columns of any type, NumPy arrays and text."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowdim._core.arrays import Array
from lowdim.io.tables.errors import RowLocator
from lowdim.io.tables.number_parsing import MISSING_PATTERN, match_fields, parse_numbers

_LIST_TYPES = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def is_text(column: pa.ChunkedArray) -> bool:
    """Return whether `column` has a string type."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_numeric(data_type: pa.DataType) -> bool:
    """Return whether `data_type` is an integer, floating-point or decimal type."""
    checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
    return any(check(data_type) for check in checks)


def is_vector_type(column: pa.ChunkedArray) -> bool:
    """Return whether each value of `column` is a list of numbers."""
    return isinstance(column.type, _LIST_TYPES) and is_numeric(column.type.value_type)


def get_vector_lengths(column: pa.ChunkedArray) -> tuple[Array, int]:
    """Return the length of each list (0 for null), and the most common nonzero length."""
    lengths = np.asarray(pc.list_value_length(column).fill_null(0))
    return lengths, 1 + int(np.bincount(lengths, minlength=2)[1:].argmax())


def is_zero_padded(text: pa.ChunkedArray) -> bool:
    """Return whether `text` contains codes with leading zeros, such as 007.

    A padded column has no single-digit field, which is faster to test than the pattern.
    """
    lengths = np.asarray(pc.binary_length(text))
    return bool((lengths != 1).all() and match_fields(text, r"0\d+").any())


def convert_to_arrow(values: Array) -> pa.Array:
    """Convert a 1-D array. Byte strings become text if all are valid UTF-8, or else binary."""
    if values.dtype.kind == "S":
        try:
            values = np.strings.decode(values, "utf-8")
        except UnicodeDecodeError:
            return pa.array(values.tolist(), pa.binary())
    # Arrow supports only the native byte order, and few of NumPy's time units.
    dtype = str if values.dtype.kind == "M" else values.dtype.newbyteorder("=")
    return pa.array(values.astype(dtype))


def convert_to_numbers(
    column: pa.ChunkedArray, name: str, locate_row: RowLocator, vector_length: int | None = None
) -> Array:
    """Return a 1-D array for a scalar column, or a matrix for a vector column. Null becomes NaN.

    Each vector must have `vector_length` elements, by default the most common length.
    """
    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if is_numeric(column.type) or pa.types.is_boolean(column.type):
        return _convert_to_floats(column)
    if not is_vector_type(column):
        raise ValueError(f"Column {name!r} has the non-numeric type {column.type}. Use --exclude.")
    lengths, common_length = get_vector_lengths(column)
    vector_length = vector_length or common_length
    if (is_invalid := (lengths != vector_length) & (lengths > 0)).any():
        row = int(is_invalid.argmax())
        raise ValueError(
            f"{locate_row(row)} of column {name!r} has {lengths[row]:,} numbers where most rows "
            f"have {vector_length:,}. Correct it, or pass the column to --exclude."
        )
    nonnull_vectors = _convert_to_floats(pc.list_flatten(column)).reshape(-1, vector_length)
    if lengths.all():
        return nonnull_vectors
    vectors = np.full((len(column), vector_length), np.nan, nonnull_vectors.dtype)
    vectors[lengths > 0] = nonnull_vectors
    return vectors


def convert_to_text(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """Cast `column` to strings: lists and structs as JSON, and non-UTF-8 bytes in hexadecimal."""
    try:
        return column.cast(pa.string())
    except pa.ArrowNotImplementedError, pa.ArrowInvalid:
        fields = [None if value is None else _format_value(value) for value in column.to_pylist()]
        return pa.chunked_array([fields], pa.string())


def convert_for_plotting(column: pa.ChunkedArray, decimal: str = ".") -> Array:
    """Return numbers if every non-missing value of `column` is one, and otherwise strings.

    Zero-padded codes, and integers that float64 cannot represent exactly, remain strings.
    """
    if pa.types.is_floating(column.type) or pa.types.is_decimal(column.type):
        return _convert_to_floats(column)
    text = convert_to_text(column).fill_null("")
    if is_text(column) or pa.types.is_integer(column.type):
        values = parse_numbers(text, decimal)
        is_finite = np.isfinite(values)
        if (
            is_finite.any()
            and (is_finite.all() or (is_finite | match_fields(text, MISSING_PATTERN)).all())
            and not is_zero_padded(text)
            and not match_fields(text, r"-?\d{16,}").any()
        ):
            return values
    return np.asarray(text)


def _convert_to_floats(column: pa.ChunkedArray) -> Array:
    """Cast to float32 if that represents every value of the type exactly, or else to float64."""
    bit_width = column.type.bit_width
    fits_float32 = bit_width <= 16 or (bit_width == 32 and pa.types.is_floating(column.type))
    return np.asarray(column.cast(pa.float32() if fits_float32 else pa.float64(), safe=False))


def _format_value(value: object) -> str:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=_format_value)
    return value.hex() if isinstance(value, bytes) else str(value)
