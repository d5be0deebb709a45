"""Infer the separator and the quoting of a delimited text file."""

import csv
import io
import re
from contextlib import suppress
from itertools import islice

from lowdim.io.tables.number_parsing import is_number
from lowdim.io.tables.records import HEAD_RECORD_COUNT, TextLines, has_literal_quotes
from lowdim.io.tables.table import CsvOptions

# In order of preference. Commas are last, since they may be decimal marks.
_SEPARATOR_NAMES = {"\t": "tabs", ";": "semicolons", "|": "pipes", ",": "commas"}


def build_text_lines(
    source: str, data: bytes, options: CsvOptions, fit_separator: str | None
) -> TextLines:
    """Apply `skip_rows` and `skip_footer`, and infer the separator and the quoting."""
    lines = TextLines(source, data, ",").skip_to_line(1 + (options.skip_rows or 0))
    data = lines.data.rstrip(b"\n").rsplit(b"\n", options.skip_footer or 0)[0] + b"\n"
    if data.isspace():
        raise ValueError(f"{source} has no rows.")
    if options.separator is not None:
        separator = _parse_separator(options.separator)
    else:
        data = _collapse_repeated_tabs(data)
        separator = _infer_separator(source, data, fit_separator)
        data = _collapse_repeated_spaces(data) if separator == " " else data
    is_quoted = not has_literal_quotes(data, separator)
    return TextLines(source, data, separator, lines.first_line_number, is_quoted)


def get_separator_name(separator: str) -> str:
    """Return the plural name of `separator` for a message, such as "commas"."""
    return (_SEPARATOR_NAMES | {" ": "spaces"}).get(separator, repr(separator))


def _parse_separator(option: str) -> str:
    separator = "\t" if option in ("tab", r"\t") else option
    if len(separator.encode()) != 1 or separator in '"\r\n':
        raise ValueError(f"--separator must be one ASCII character or 'tab', not {separator!r}.")
    return separator


def _infer_separator(source: str, data: bytes, fit_separator: str | None) -> str:
    # The sample is complete rows: lines of median length, with each quoted field masked.
    head = b"".join(islice((line for line in io.BytesIO(data) if line.strip()), HEAD_RECORD_COUNT))
    masked_head = re.sub(rb'(?<![^\n,;|\t])"(?:[^"]++|"")*+"', b"q", head)
    lines = sorted(masked_head.splitlines(True), key=len)
    sample = lines[len(lines) * 2 // 5 : len(lines) * 3 // 5 + 1]
    is_custom = fit_separator not in (" ", *_SEPARATOR_NAMES)
    if fit_separator and is_custom and fit_separator.encode() in sample[0]:
        return fit_separator
    sniffer, first_line = csv.Sniffer(), sample[0].decode()
    # Among consistent separators, prefer the one that yields the most numeric fields.
    sniffer.preferred = sorted(
        _SEPARATOR_NAMES, key=lambda separator: -sum(map(is_number, first_line.split(separator)))
    )
    with suppress(csv.Error):
        # The sniffer takes quadratic time on long text with apostrophes, so mask all content.
        masked_sample = re.sub(rb"[^\n,;|\t]+", b"q", b"".join(sample)).decode()
        return sniffer.sniff(masked_sample, "".join(_SEPARATOR_NAMES)).delimiter
    rows = [line.decode().split() for line in sample]
    if len(set(map(len, rows))) == 1 and all(sum(map(is_number, row)) > 1 for row in rows):
        return " "
    raise ValueError(
        f"Cannot infer the separator of {source}: it has only one column, or its lines differ in "
        "their number of fields. Pass --separator."
    )


def _collapse_repeated_tabs(data: bytes) -> bytes:
    """Merge runs of tabs if that is necessary and sufficient for equal field counts."""

    def is_rectangular(text: bytes) -> bool:
        return len({line.count(b"\t") for line in io.BytesIO(text) if line.strip()}) == 1

    if b"\t\t" not in data or b'"' in data or is_rectangular(data):
        return data
    collapsed = re.sub(rb"\t\t+", b"\t", data)
    return collapsed if is_rectangular(collapsed) else data


def _collapse_repeated_spaces(data: bytes) -> bytes:
    """Merge unquoted runs of spaces, and strip the spaces at both ends of each line."""
    if b"  " not in data and b"\n " not in data and b" \n" not in data and data[:1] != b" ":
        return data
    return re.sub(rb'(?m)("[^"\n]*")|^ +| +$|( ) +', rb"\1\2", data)
