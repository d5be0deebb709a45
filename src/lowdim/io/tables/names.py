"""Generate, deduplicate and format column names."""

import re
from collections.abc import Sequence

from lowdim._core.arrays import Array


def make_default_name(index: int) -> str:
    """Return the name of an unnamed column: column1, column2 and so on."""
    return f"column{index + 1}"


def is_default_name(name: str) -> bool:
    """Return whether `name` has the format of `make_default_name`."""
    return re.fullmatch(r"column\d+", name) is not None


def make_item_names(name: str, vector_length: int) -> list[str]:
    """Return a feature name for each element of the vector column `name`: name[0], name[1]..."""
    return [f"{name}[{index}]" for index in range(vector_length)]


def deduplicate_names(names: Sequence[str]) -> list[str]:
    """Append a counter to each duplicate name: a, a.1, a.2."""
    unique_names: dict[str, None] = {}
    duplicate_counts: dict[str, int] = {}
    for name in names:
        candidate = name
        while candidate in unique_names:
            duplicate_counts[name] = duplicate_counts.get(name, 0) + 1
            candidate = f"{name}.{duplicate_counts[name]}"
        unique_names[candidate] = None
    return list(unique_names)


def format_name_list(names: Sequence[object] | Array, max_count: int = 10) -> str:
    """Join `names` with commas, and elide the middle if there are more than `max_count`."""
    if len(names) > max_count:
        names = [*names[: max_count - 2], f"({len(names) - max_count + 1:,} more)", names[-1]]
    return ", ".join(map(str, names))
