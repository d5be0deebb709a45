"""Select columns by name or glob pattern."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from lowdim.io.tables.errors import make_unknown_name_error
from lowdim.io.tables.names import format_name_list


@dataclass(frozen=True)
class ColumnSelection:
    """The user's column options. An item is a name, a pattern, or a comma-separated list of those.

    Each method takes the `names` of all the columns of a file, and returns indices into them.
    """

    columns: Sequence[str] = ()
    exclude: Sequence[str] = ()
    color: str | None = None
    include: Sequence[str] = ()  # Features whose role is not inferred.

    def get_selected_indices(self, names: Sequence[str]) -> set[int] | None:
        """Return the explicitly selected features, or None if the reader must infer them."""
        if not self.columns:
            return None
        return find_columns(self.columns, names, "--columns") | self.get_included_indices(names)

    def get_included_indices(self, names: Sequence[str]) -> set[int]:
        """Return the columns that `include` selects."""
        return find_columns(self.include, names, "--include")

    def get_inferred_indices(self, names: Sequence[str]) -> list[int]:
        """Return the columns whose role the reader must infer."""
        if self.get_selected_indices(names) is not None:
            return []
        explicit_indices = self.get_exclusions(names).keys() | self.get_included_indices(names)
        return [j for j in range(len(names)) if j not in explicit_indices]

    def get_exclusions(self, names: Sequence[str]) -> dict[int, str]:
        """Return the columns that this selection excludes from the features, with the reasons."""
        reasons = {}
        if (selected_indices := self.get_selected_indices(names)) is not None:
            reasons = dict.fromkeys(set(range(len(names))) - selected_indices, "not selected")
        reasons |= dict.fromkeys(find_columns(self.exclude, names, "--exclude"), "excluded")
        color_index = self.get_color_index(names)
        if color_index is not None and self.color not in self._list_explicit_names(names):
            reasons[color_index] = "color"
        return reasons

    def get_color_index(self, names: Sequence[str]) -> int | None:
        """Return the `color` column, if there is one."""
        if self.color is None:
            return None
        if self.color not in names:
            raise make_unknown_name_error("--color", self.color, names)
        if names.count(self.color) > 1:
            raise ValueError(f"--color: several columns are named {self.color!r}. Rename one.")
        return names.index(self.color)

    def is_excluded(self, name: str) -> bool:
        """Return whether an item of `exclude` matches `name`, whether or not it is split."""
        patterns = [*self.exclude, *_split_items(self.exclude, ())]
        return any(name == pattern or fnmatchcase(name, pattern) for pattern in patterns)

    def _list_explicit_names(self, names: Sequence[str]) -> Collection[str]:
        return _split_items([*self.columns, *self.include], names)


@dataclass(frozen=True)
class FittedColumnSelection(ColumnSelection):
    """A selection whose `columns` are the exact feature names of a fitted model."""

    def get_selected_indices(self, names: Sequence[str]) -> set[int]:
        file_names = set(names)
        # A feature such as v[3] is an element of the vector column v.
        features_by_column = {
            feature if feature in file_names else re.sub(r"\[\d+\]$", "", feature): feature
            for feature in self.columns
        }
        missing_names = [
            feature for column, feature in features_by_column.items() if column not in file_names
        ]
        if missing_names:
            raise ValueError(
                "The model was fitted on columns that the file lacks: "
                f"{format_name_list(missing_names)}. The file has {format_name_list(names)}."
            )
        return {j for j, name in enumerate(names) if name in features_by_column}

    def _list_explicit_names(self, names: Sequence[str]) -> Collection[str]:
        return self.columns


def find_columns(items: Sequence[str], names: Sequence[str], flag: str) -> set[int]:
    """Return the indices of the `names` that `items` match. Each item must match at least one."""
    indices = set()
    for pattern in _split_items(items, names):
        matches = {j for j, name in enumerate(names) if name == pattern}
        matches = matches or {j for j, name in enumerate(names) if fnmatchcase(name, pattern)}
        if not matches:
            raise make_unknown_name_error(flag, pattern, names)
        indices |= matches
    return indices


def _split_items(items: Sequence[str], names: Sequence[str]) -> list[str]:
    """Split each item at commas, unless it is one of the `names`."""
    pattern_lists = ([item] if item in names else item.split(",") for item in items)
    return [pattern.strip() for patterns in pattern_lists for pattern in patterns]
