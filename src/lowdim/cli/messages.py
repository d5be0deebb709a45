"""Terminal output: messages on standard error, and results on standard output."""

import io
import json
import math
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass
from itertools import zip_longest
from pathlib import Path
from typing import BinaryIO


def print_message(message: object) -> None:
    """Print `message` as one line, with control characters escaped: it may quote a file."""
    line = re.sub(r"\s*\n\s*", " ", str(message).strip())
    print(_escape_unprintable(line), file=sys.stderr)


def print_result(result: Mapping[str, object], lines: Iterable[str], as_json: bool) -> None:
    """Print `result` if `as_json`, and otherwise the equivalent human-readable `lines`."""
    encoding = sys.stdout.encoding
    for line in (
        [json.dumps(_convert_for_json(result))] if as_json else map(_escape_unprintable, lines)
    ):
        print(line.encode(encoding, "backslashreplace").decode(encoding))


def print_table(write: Callable[[BinaryIO], None]) -> None:
    """Call `write` with standard output. On a terminal, escape the control characters."""
    if not sys.stdout.isatty():
        write(sys.stdout.buffer)
        return
    write(buffer := io.BytesIO())
    print_result({}, buffer.getvalue().decode().removesuffix("\n").split("\n"), as_json=False)


def align_columns(rows: list[list[str]]) -> list[str]:
    """Return a line for each row, with the fields left-aligned in columns."""
    field_widths = [max(map(len, column)) for column in zip_longest(*rows, fillvalue="")]
    return ["  ".join(map(str.ljust, row, field_widths, strict=False)).rstrip() for row in rows]


@contextmanager
def use_plain_warnings() -> Iterator[None]:
    """Print each distinct warning once, without its source location."""
    printed_texts = set()

    def show_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
        text = str(message)
        if re.match(r"Glyph \d+ .* missing from", text):  # Matplotlib warns for each glyph.
            text = "The font lacks glyphs for some labels. Set font.family in a matplotlibrc."
        if text not in printed_texts:
            printed_texts.add(text)
            print_message(f"Warning: {text}")

    with warnings.catch_warnings():
        warnings.showwarning = show_warning
        yield


def _escape_unprintable(line: str) -> str:
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in line)


def _convert_for_json(value: object) -> object:
    """Convert `value` recursively to JSON's types. NaN and infinity become None."""
    value = vars(value) if is_dataclass(value) else value
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, dict):
        return {key: _convert_for_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_convert_for_json, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return str(value) if isinstance(value, Path) else value
