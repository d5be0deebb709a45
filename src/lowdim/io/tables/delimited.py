"""Infer the layout of a CSV or TSV file, and split it into named string columns."""

from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pyarrow as pa

from lowdim.io.tables.decoding import read_utf8
from lowdim.io.tables.dialect_detection import build_text_lines, get_separator_name
from lowdim.io.tables.errors import make_row_locator
from lowdim.io.tables.header_detection import (
    Record,
    count_title_lines,
    has_row_names,
    is_blank,
    is_comment_line,
    is_empty_row_data,
    is_header,
    is_total,
    is_within_range,
    resembles_rows,
)
from lowdim.io.tables.names import format_name_list, make_default_name
from lowdim.io.tables.number_parsing import is_number, match_fields
from lowdim.io.tables.records import HEAD_RECORD_COUNT, TextLines, parse_columns, transpose_arrays
from lowdim.io.tables.table import CsvOptions, FitReadOptions, TextColumns

type NumberedRecords = list[tuple[int, Record]]
"""Records with their line numbers."""


def read_text_columns(
    path: Path, options: CsvOptions, fit_options: FitReadOptions, allow_missing: bool
) -> TextColumns:
    """Decode a delimited text file, and return the columns of its table."""
    data, encoding = read_utf8(path, options.encoding, fit_options.dialect.encoding)
    text = split_text_columns(str(path), data, options, fit_options, allow_missing)
    separator_name = get_separator_name(text.dialect.separator or "")
    description = f"{encoding.upper()}, separated by {separator_name}, {text.format_description}"
    return replace(
        text, format_description=description, dialect=replace(text.dialect, encoding=encoding)
    )


def split_text_columns(
    source: str, data: bytes, options: CsvOptions, fit_options: FitReadOptions, allow_missing: bool
) -> TextColumns:
    """Remove the title and the footer from UTF-8 `data`, and split the table into columns."""
    lines = build_text_lines(source, data, options, fit_options.dialect.separator)
    head = list(islice(lines.iter_records(), HEAD_RECORD_COUNT))
    if not head:
        raise ValueError(f"{source} has no rows.")
    [(column_count, _)] = Counter(map(len, _get_records(head[len(head) // 3 :]))).most_common(1)
    title_count = 0
    if options.skip_rows is None:
        title_count = count_title_lines(_get_records(head), column_count)
    skipped, head = head[:title_count], head[title_count:]
    header = _find_header(lines, head, column_count, options.header, fit_options)
    while (
        header is None
        and skipped
        and _is_data_row(skipped[-1][1], _get_records(head), column_count)
    ):
        head.insert(0, skipped.pop())
    first_line_number, first_record = head[0]
    if header is None:
        body = lines.skip_to_line(first_line_number) if skipped else lines
    elif len(head) == 1:
        raise ValueError(f"{source} has a header but no rows.")
    else:
        body = lines.skip_to_line(first_line_number + 1 + "".join(first_record).count("\n"))
    head_rows = [record for _, record in head[header is not None :] if len(record) == column_count]
    if is_empty_row_data(head_rows, allow_missing):
        body = replace(body, empty_row_length=column_count)
    if options.skip_footer is None:
        body, footer = _split_footer(body, column_count, head_rows, allow_missing)
        skipped += footer
    del head, head_rows
    if not body.data.strip() or not len((columns := parse_columns(body, column_count))[0]):
        raise ValueError(f"{source} has no rows of numbers.")
    names = [name.strip() for name in header or [""] * column_count]
    # Trailing separators produce columns that have neither a name nor a value.
    field_indices = [
        j for j in range(column_count) if names[j] or not match_fields(columns[j], "").all()
    ]
    excerpts = [f"{number} ({lines.separator.join(record)[:40]!r})" for number, record in skipped]
    return TextColumns(
        source,
        [names[j] or make_default_name(j) for j in field_indices],
        [columns[j] for j in field_indices],
        body.locate_row,
        "no header" if header is None else f"header on line {first_line_number}",
        [f"Skipped as a title or footer: line {format_name_list(excerpts, 6)}."] if skipped else [],
        replace(options, separator=lines.separator, header=header is not None),
        field_indices,
    )


def orient_text_columns(
    text: TextColumns, transpose: bool | None, fit_options: FitReadOptions
) -> tuple[TextColumns, bool]:
    """Return the oriented columns, and whether they were transposed.

    If `transpose` is None, the fit's transposition is repeated if the model requires it.
    """
    if transpose is None and fit_options.is_transposed:
        if fit_options.transposed_column_count:
            shape = len(text.columns[0]), len(text.columns)
            transpose = fit_options.infer_transpose(shape, text.source)
        else:
            transpose = not set(fit_options.feature_names) <= set(text.names)
    return (_transpose_columns(text), True) if transpose else (text, False)


def _get_records(numbered_records: NumberedRecords) -> list[Record]:
    return [record for _, record in numbered_records]


def _transpose_columns(text: TextColumns) -> TextColumns:
    """Swap rows and columns. A first column of text becomes the header, and the header a column."""
    first_column = [field.strip() for field in text.columns[0].to_pylist()]
    has_index = not all(map(is_number, first_column)) or (
        bool(text.dialect.header) and text.names[0] == make_default_name(0)
    )
    if len(text.columns) == has_index:
        raise ValueError(f"{text.source} has no column of numbers to transpose.")
    columns = transpose_arrays([column.combine_chunks() for column in text.columns[has_index:]])
    names = [
        name if has_index and name else make_default_name(j) for j, name in enumerate(first_column)
    ]
    if text.dialect.header:
        names, columns = ["id", *names], [pa.chunked_array([text.names[has_index:]]), *columns]
    return replace(
        text,
        names=names,
        columns=columns,
        locate_row=make_row_locator(f"{text.source}, transposed"),
        format_description=f"{text.format_description}, transposed",
    )


def _find_header(
    lines: TextLines,
    head: NumberedRecords,
    column_count: int,
    has_header: bool | None,
    fit_options: FitReadOptions,
) -> Record | None:
    """Return the first record, padded to `column_count`, if it is a header.

    If `has_header` is None, it is inferred. A header may lack one field, as R writes it.
    """
    line_number, record = head[0]
    if is_blank(record[column_count:]):
        record = record[:column_count]
    rows = [row for _, row in head[1:] if len(row) == column_count]
    missing_count = column_count - len(record)
    if has_header is None and missing_count in (0, 1):
        fit_names = set(fit_options.feature_names)
        has_fit_names = bool(fit_names) and fit_names <= set(map(str.strip, record))
        has_header = has_fit_names or is_header([""] * missing_count + record, rows)
        has_header = fit_options.dialect.header if has_header is None else has_header
    if missing_count and not (has_header and missing_count == 1):
        remedy = "If it is above the table, pass --skip-rows."
        raise lines.make_field_count_error(line_number, record, column_count, remedy)
    if has_header is None:
        cause = f"{format_name_list(record, 6)} could be names or data."
        raise lines.make_error(line_number, f"{cause} Pass --header or --no-header.")
    if not has_header:
        return None
    if missing_count and not has_row_names(rows):
        if any(row[-1].strip() for row in rows):
            remedy = "Give every column a name."
            raise lines.make_field_count_error(line_number, record, column_count, remedy)
        return [*record, ""]
    return [""] * missing_count + record


def _split_footer(
    body: TextLines, column_count: int, head_rows: list[Record], allow_missing: bool
) -> tuple[TextLines, NumberedRecords]:
    """Split off the comment lines and the total that follow the last data row."""
    data, stop, separator = body.data, len(body.data), body.separator.encode()
    footer: NumberedRecords = []
    line_number = body.first_line_number + data.count(b"\n")
    while stop:
        start = data.rfind(b"\n", 0, stop - 1) + 1
        line, line_number = data[start:stop], line_number - 1
        if body.is_quoted and line.count(b'"') % 2:  # The end of a multiline field.
            break
        record = body.split_line(line.decode())
        if is_comment_line(record, column_count):
            if not is_blank(record) and _is_data_row(record, head_rows, column_count):
                break
        else:
            label = b"\n" + line.partition(separator)[0] + separator
            if not is_total(record) or data.find(label, 0, start - 1) >= 0:
                break
            # It may be a data row with that name, so `find_summary_rows` compares its values.
            other_rows = [row for row in head_rows if row != record]
            if len(record) == column_count and is_within_range(record, other_rows):
                break
        if not is_blank(record):
            footer.insert(0, (line_number, record))
        stop = start
    if body.empty_row_length and not footer:
        empty_count = sum(separator in line for line in data[stop:].splitlines())
        if empty_count == 1 and allow_missing:
            return body, footer
        # Several empty rows are usually a spreadsheet's padding, and one is a NaN row from pandas.
        if empty_count == 1 or (empty_count and allow_missing):
            raise ValueError(
                f"{body.source} ends with {empty_count:,} empty row{'s' * (empty_count > 1)}. Pass "
                f"--skip-footer {empty_count} to skip that, or --skip-footer 0 and --missing to "
                "read it as missing values."
            )
    return replace(body, data=data[:stop]), footer


def _is_data_row(record: Record, rows: list[Record], column_count: int) -> bool:
    """Return whether an apparent title or footer is a row whose features are all missing."""
    complete_rows = [
        row for row in rows if len(row) == column_count and not is_comment_line(row, column_count)
    ]
    return len(record) == column_count and resembles_rows(record, complete_rows)
