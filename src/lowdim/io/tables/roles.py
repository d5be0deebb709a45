"""Infer which columns are features. A column's values take precedence over its name."""

import re

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Array
from lowdim.io.tables.arrow_conversion import is_text, is_zero_padded
from lowdim.io.tables.names import format_name_list, make_default_name
from lowdim.io.tables.number_parsing import MISSING_PATTERN, QUANTITY_PATTERN, match_fields

AMBIGUOUS = "ambiguous"

_ID_NAME = re.compile(
    r"(?i:(.*[\W_])?(id|uid|barcode|zip|zipcode|postcode|code|nr|no\.?)|id[\W_].*|idx|unnamed: \d+"
    r"|#|(sample|patient|subject|customer|user|row)\W?(id|no|nr|number)?\.?)|.*[a-z]I[dD]"
)
# These also name measurements, such as an air quality index, daily phone use or nitric oxide.
_WEAK_ID_NAME = re.compile(r"(?i:index|(.*[\W_])?phone)|NO")
# Such a name disambiguates a first column whose integers could be either IDs or quantities.
_KEY_NAME = re.compile(
    r"student|employee|member|participant|respondent|person|client|account|order|invoice|case"
    r"|record|item|product|sku|gene|time|timestamp|date|frame|(.*[\W_])?(number|key|serial|ref)",
    re.I,
)
_LABEL_NAME = re.compile(
    r"(label|class|target|cluster|category)s?|group|batch|species|leiden|louvain", re.I
)
_WEAK_LABEL_NAME = re.compile(r".*[\W_](label|class|target|cluster|category)s?", re.I)
# A count, or a name whose last word follows a preposition: n_labels, distance_to_target.
_QUANTITY_NAME = re.compile(
    r"(n|num|count|total|mean|avg)[\W_].*|.+[\W_](to|on|in|per|of|from)[\W_]([^\W_]+[\W_])?"
    r"(label|class|target|cluster|category|phone|code)s?|.+[\W_]count",
    re.I,
)
# Real values under these names may be a regression target, or an ID such as 12.1.
_RESERVED_NAME = re.compile(r"(label|target)s?|(.*[\W_])?id", re.I)

_MIN_ID_ROW_COUNT = 20  # Fewer measurements are often distinct and sorted by chance.
_MAX_CLASS_COUNT = 10  # This many distinct values are plausible classes in a table of any size.
_MIN_SERIAL_NUMBER = 10**4  # Smaller values with a common prefix are usually years or measurements.
_MIN_LONG_ID = 10**6  # Salaries and prices often have a constant length of five or six digits.


def infer_role(names: list[str], index: int, column: pa.ChunkedArray, values: Array) -> str | None:
    """Return why the column at `index` is not a feature, or `AMBIGUOUS`, or None for a feature.

    `values` is the parsed `column`, with NaN for each field that is not a number.
    """
    name = names[index]
    if (
        index == 0
        and name == make_default_name(0)
        and names[1:2] not in ([], [make_default_name(1)])
    ):
        return "ID"  # pandas and R write the row index without a column name.
    if not np.isfinite(values).all():
        if (match_fields(column, MISSING_PATTERN) if is_text(column) else np.isnan(values)).all():
            return "empty"
        if is_text(column) and not _is_mostly_numeric(column):
            return "text"
        values = values[np.isfinite(values)]
    if (values != np.rint(values)).any():
        return AMBIGUOUS if _RESERVED_NAME.fullmatch(name) else None
    if is_text(column) and is_zero_padded(column):
        return "ID"
    if len(values) > 4 and values[1] - values[0] == 1 and (np.diff(values) == 1).all():
        return "row number"
    if _QUANTITY_NAME.fullmatch(name):
        return None
    role = _infer_role_from_name(names, name, values)
    return role or (_infer_first_column_role(name, values) if index == 0 else None)


def check_roles(source: str, names: list[str], roles: dict[int, str]) -> None:
    """Raise `ValueError` that lists the columns whose role is `AMBIGUOUS`, if there are any."""
    if ambiguous_names := [repr(names[j]) for j in sorted(roles) if roles[j] == AMBIGUOUS]:
        raise ValueError(
            f"{source}: cannot infer whether {format_name_list(ambiguous_names)} contains "
            "measurements, or IDs or labels. Pass its name to --include to use it as a feature, or "
            "to --exclude. --columns selects all the features instead."
        )


def has_low_cardinality(values: Array) -> bool:
    """Return whether `values` have low cardinality, as class labels do."""
    return len(np.unique(values)) <= min(_MAX_CLASS_COUNT, len(values) // 2)


def _is_mostly_numeric(text: pa.ChunkedArray) -> bool:
    """Return whether at least half of the non-missing fields are numbers, possibly with units."""
    nonmissing_count = (~match_fields(text, MISSING_PATTERN)).sum()
    if not nonmissing_count:
        return False
    numeric_count = match_fields(text, f"{QUANTITY_PATTERN}|(?i:[-+]?inf(inity)?)").sum()
    return bool(2 * numeric_count >= nonmissing_count)


def _infer_role_from_name(names: list[str], name: str, integers: Array) -> str | None:
    """Return the role that `name` suggests, or `AMBIGUOUS` if the `integers` do not support it."""
    if _WEAK_ID_NAME.fullmatch(name):
        is_id = (
            len(np.unique(integers)) == len(integers)
            or integers.min() >= _MIN_SERIAL_NUMBER
            or (np.diff(integers) == 1).mean() > 0.5  # The index of concatenated frames.
        )
        return "ID" if is_id else AMBIGUOUS
    if _ID_NAME.fullmatch(name):
        return "ID"
    if _LABEL_NAME.fullmatch(name):
        # Classes repeat. Mostly distinct values are quantities, such as a number of species.
        is_quantity = len(np.unique(integers)) > max(_MAX_CLASS_COUNT, len(integers) / 2)
        return AMBIGUOUS if is_quantity and not _RESERVED_NAME.fullmatch(name) else "label"
    if _WEAK_LABEL_NAME.fullmatch(name) or (name in ("y", "Y") and not {"x", "X"} & set(names)):
        classes = np.unique(integers)
        is_label = len(classes) <= _MAX_CLASS_COUNT or (
            classes[0] in (-1, 0, 1) and classes[-1] < 2 * len(classes) <= len(integers)
        )
        return "label" if is_label else AMBIGUOUS
    return None


def _infer_first_column_role(name: str, integers: Array) -> str | None:
    """Recognize serial numbers, and row numbers after a filter or a shuffle."""
    row_count = len(integers)
    if row_count < _MIN_ID_ROW_COUNT or len(np.unique(integers)) < row_count:
        return None
    low, high = integers.min(), integers.max()
    has_common_prefix = low >= _MIN_SERIAL_NUMBER and high - low < 0.01 * low
    if has_common_prefix or high - low < 2 * row_count:
        return "ID"
    is_sorted = (np.diff(integers) > 0).all()
    is_serial = low >= _MIN_SERIAL_NUMBER and len(f"{low:.0f}") == len(f"{high:.0f}")
    if _KEY_NAME.fullmatch(name) and (is_sorted or is_serial):
        return "ID"
    if is_sorted:  # A filtered index, unless the rows are sorted by a feature.
        return "ID" if high < 10 * row_count else AMBIGUOUS
    return AMBIGUOUS if is_serial and low >= _MIN_LONG_ID else None
