"""Split UTF-8 lines into records and columns, for a known separator."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.csv

from lowdim._core.arrays import Array
from lowdim._core.memory import require_memory
from lowdim.io.tables.errors import BLOCKWISE_READ_HINT
from lowdim.io.tables.header_detection import Record, is_blank
from lowdim.io.tables.number_parsing import is_number, match_fields

if TYPE_CHECKING:
    from _csv import Reader

HEAD_RECORD_COUNT = 100  # Enough to infer the layout below a long title; each is parsed in Python.

_MAX_BLOCK_SIZE = 2**31 - 1  # Arrow's limit, and therefore the limit for one record.
# Arrow's reader needs 12 kB and 50 µs per column, so Python's is cheaper for short, wide tables.
_MIN_WIDE_COLUMN_COUNT, _MAX_WIDE_LINE_COUNT = 2048, 1024
_BYTES_PER_COLUMN = 1500  # Measured: the Python and Arrow objects of one parsed column.
_BYTES_PER_FIELD = 16  # Two copies of a string offset, and an index for the transposition.

csv.field_size_limit(_MAX_BLOCK_SIZE)


@dataclass(frozen=True)
class TextLines:
    """Complete lines of a file in UTF-8, the first of which has the number `first_line_number`."""

    source: str
    data: bytes
    separator: str
    first_line_number: int = 1
    is_quoted: bool = True  # False if quotation marks are ordinary characters.
    empty_row_length: int | None = None  # A record of this many empty fields is a row, not blank.

    def iter_records(self, strict: bool = False) -> Iterator[tuple[int, Record]]:
        """Yield the first line number and the fields of each non-blank record. This is slow."""
        lines = (line.decode() for line in io.BytesIO(self.data))
        reader, line_number = self._make_reader(lines, strict), self.first_line_number
        try:
            for record in reader:
                if not is_blank(record) or len(record) == self.empty_row_length:
                    yield line_number, record
                line_number = self.first_line_number + reader.line_num
        except csv.Error as error:
            cause = f"a quotation mark is not closed properly ({error})."
            raise self.make_error(line_number, cause) from None

    def skip_to_line(self, line_number: int) -> TextLines:
        lines = io.BytesIO(self.data)
        for _ in islice(lines, line_number - self.first_line_number):
            pass
        return replace(self, data=lines.read(), first_line_number=line_number)

    def split_line(self, line: str) -> Record:
        return next(self._make_reader([line]), [])

    def locate_row(self, row: int) -> str:
        line_number, _ = next(islice(self.iter_records(), row, None))
        return f"{self.source}, line {line_number}: row {row + 1}"

    def make_error(self, line_number: int, cause: str) -> ValueError:
        return ValueError(f"{self.source}, line {line_number}: {cause}")

    def make_field_count_error(
        self, line_number: int, record: Record, column_count: int, remedy: str
    ) -> ValueError:
        cause = f"it has {len(record)} fields where most rows have {column_count}."
        return self.make_error(line_number, f"split at {self.separator!r}, {cause} {remedy}")

    def _make_reader(self, lines: Iterable[str], strict: bool = False) -> Reader:
        return csv.reader(
            lines,
            delimiter=self.separator,
            strict=strict,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
        )


def has_literal_quotes(data: bytes, separator: str) -> bool:
    """Return whether a field starts with a quotation mark that is text, as TSV writers allow.

    That is so if the field does not end with the closing mark, although its line and the next are
    complete rows. Comma-separated files always follow RFC 4180.
    """
    if separator == "," or b'"' not in data:
        return False
    delimiter = separator.encode()
    terminators = re.escape(delimiter) + rb"\n"
    valid_prefix = rb'(?:[^"]++|(?<=[^%s])"|"(?:[^"\n]++|"")*+" *(?=[%s]))*+' % (
        terminators,
        terminators,
    )
    offset = next(re.finditer(valid_prefix, data)).end()
    if offset == len(data) or (offset > 0 and data.startswith(b'"')):
        return False
    lines = io.BytesIO(data)
    head_counts = Counter(line.count(delimiter) for line in islice(lines, HEAD_RECORD_COUNT))
    lines.seek(data.rfind(b"\n", 0, offset) + 1)
    delimiter_counts = {line.count(delimiter) for line in islice(filter(bytes.strip, lines), 2)}
    return delimiter_counts == {head_counts.most_common(1)[0][0]}


def parse_columns(body: TextLines, column_count: int) -> list[pa.ChunkedArray]:
    """Return the string columns of the records that `body.iter_records` yields."""
    line_count = body.data.count(b"\n")
    field_count = body.data.count(body.separator.encode()) + line_count
    required_bytes = (
        2 * len(body.data) + _BYTES_PER_FIELD * field_count + _BYTES_PER_COLUMN * column_count
    )
    require_memory(required_bytes, f"Reading {body.source}", BLOCKWISE_READ_HINT)
    if column_count >= _MIN_WIDE_COLUMN_COUNT and line_count <= _MAX_WIDE_LINE_COUNT:
        records = _iter_checked_records(body, column_count)
        return transpose_arrays([pa.array(record, pa.string()) for record in records])
    try:
        # Each block costs time for each column, so wide files need large blocks.
        table = _read_with_arrow(body, column_count, 2**22 + 2**13 * column_count)
    except pa.ArrowInvalid:
        # If every record is valid, one was longer than a block. A character has up to 4 bytes.
        records = _iter_checked_records(body, column_count)
        max_length = max((sum(map(len, record)) for record in records), default=0)
        table = _read_with_arrow(body, column_count, 2**22 + 4 * (max_length + column_count))
    if body.is_quoted and b'"' in body.data and len(table) != line_count:
        for _ in _iter_checked_records(body, column_count):  # An unclosed quote merges lines.
            pass
    is_empty = find_empty_rows(table.columns)
    if body.empty_row_length is None and is_empty.any():
        table = table.filter(~is_empty)
    return list(table.columns)


def find_empty_rows(columns: list[pa.ChunkedArray]) -> Array:
    """Return a mask of the rows in which every field is empty."""
    is_empty = np.ones(len(columns[0]), bool)
    for column in columns:
        if not is_empty.any():
            break
        is_empty[is_empty] = match_fields(column.filter(is_empty), "")
    return is_empty


def transpose_arrays(arrays: list[pa.Array]) -> list[pa.ChunkedArray]:
    """Transpose string arrays of equal length. The results are slices of a few shared buffers."""
    array_count, length = len(arrays), len(arrays[0])
    step = max(1, 2**20 // array_count)  # A million fields per block bound the size of the indices.
    columns = []
    for start in range(0, length, step):
        block = pa.chunked_array([array[start : start + step] for array in arrays])
        fields = block.take(np.arange(len(block)).reshape(array_count, -1).T.ravel())
        offsets = range(0, len(fields), array_count)
        columns += [fields.slice(offset, array_count) for offset in offsets]
    return columns


def _read_with_arrow(body: TextLines, column_count: int, block_size: int) -> pa.Table:
    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        return "error" if row.text.replace(body.separator, "").strip() else "skip"

    names = list(map(str, range(column_count)))
    return pyarrow.csv.read_csv(
        pa.py_buffer(body.data),
        pyarrow.csv.ReadOptions(column_names=names, block_size=min(block_size, _MAX_BLOCK_SIZE)),
        pyarrow.csv.ParseOptions(
            delimiter=body.separator,
            quote_char='"' if body.is_quoted else False,
            newlines_in_values=body.is_quoted and b'"' in body.data,
            invalid_row_handler=handle_invalid_row,
        ),
        pyarrow.csv.ConvertOptions(
            column_types=dict.fromkeys(names, pa.string()), check_utf8=False
        ),
    )


def _iter_checked_records(body: TextLines, column_count: int) -> Iterator[Record]:
    """Yield the records, and raise `ValueError` at the first malformed one."""
    for line_number, record in body.iter_records(strict=True):
        if len(record) != column_count:
            remedy = (
                "Correct it, or skip lines outside the table with --skip-rows or --skip-footer."
            )
            raise body.make_field_count_error(line_number, record, column_count, remedy)
        if _has_merged_rows(record, body.separator):
            cause = "a quotation mark merges this row with the next. Remove it, or quote its field."
            raise body.make_error(line_number, cause)
        yield record


def _has_merged_rows(record: Record, separator: str) -> bool:
    """Return whether each line of a multiline record is a complete row with a numeric column."""
    text = separator.join(record)
    if "\n" not in text:
        return False
    rows = [line.split(separator) for line in text.split("\n") if line]
    if len(rows) < 2 or any(len(row) != len(record) for row in rows):
        return False
    return any(all(map(is_number, column)) for column in zip(*rows, strict=True))
