"""Dispatch on the suffix of a file name."""

from collections.abc import Mapping
from pathlib import Path


def select_by_suffix[T](path: Path, choices: Mapping[str, T], action: str) -> T:
    """Return the value in `choices` for the first suffix that `path` has, ignoring case.

    `action` is the verb of the error message, such as "read".
    """
    for suffix, choice in choices.items():
        if path.name.lower().endswith(suffix):
            return choice
    raise ValueError(f"Cannot {action} {path}: the name must end in {', '.join(choices)}.")
