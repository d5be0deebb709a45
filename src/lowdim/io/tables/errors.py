"""Error messages that the readers share."""

import difflib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from lowdim.io.tables.names import format_name_list

type RowLocator = Callable[[int], str]
"""Maps a row index to its location in the file, for an error message."""

BLOCKWISE_READ_HINT = "Only .npy and Parquet are read in blocks, so convert the file to either."


def make_row_locator(source: str, row_offset: int = 0) -> RowLocator:
    """Return the locator for a `source` without line numbers. It adds `row_offset` to an index."""
    return lambda row: f"{source}: row {row_offset + row + 1}"


@contextmanager
def wrap_parse_errors(source: object, format_name: str) -> Iterator[None]:
    """Convert any exception that a parser raises for a corrupt `source` to `ValueError`."""
    try:
        yield
    except MemoryError, ImportError:
        raise
    except Exception as error:
        cause = str(error).rstrip(".")
        raise ValueError(f"Cannot read {source} as {format_name}: {cause}.") from error


def make_unknown_name_error(flag: str, name: str, known_names: Sequence[str]) -> ValueError:
    """Return the error for a `name` that is not in the file. It suggests the closest match."""
    names_by_lowercase = {known_name.lower(): known_name for known_name in known_names}
    if matches := difflib.get_close_matches(name.lower(), names_by_lowercase, 1):
        hint = f"Did you mean {names_by_lowercase[matches[0]]!r}?"
    else:
        hint = f"It has {format_name_list(known_names)}."
    return ValueError(f"{flag}: the file has nothing named {name!r}. {hint}")
