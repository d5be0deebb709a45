"""Select the columns of the HTML page, which must not disclose excluded or hidden columns."""

from collections.abc import Collection

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Array
from lowdim.cli.messages import print_message
from lowdim.cli.options import OutputOptions
from lowdim.io import ColumnSelection, Table
from lowdim.io.tables.arrow_conversion import convert_for_plotting, convert_to_text
from lowdim.io.tables.column_selection import find_columns
from lowdim.io.tables.names import deduplicate_names, format_name_list
from lowdim.io.tables.number_parsing import match_fields

_MAX_PAGE_FEATURES = 30  # More would enlarge the page, and not fit in its tooltip.


def list_default_columns(table: Table, selection: ColumnSelection) -> list[str]:
    """Return the columns that are neither excluded, nor omitted from --columns, nor hidden."""
    passthrough_names = [] if selection.columns else table.passthrough_columns.column_names
    names = [name for name in passthrough_names if not selection.is_excluded(name)]
    names += table.feature_names if len(table.feature_names) <= _MAX_PAGE_FEATURES else []
    return [name for name in names if name not in table.hidden_names]


def find_omitted_columns(
    table: Table, default_names: Collection[str], options: OutputOptions
) -> set[str]:
    """Return and report the columns that are neither in `default_names` nor named by `options`."""
    if options.html is None:
        return set()
    names = list(table.passthrough_columns.column_names)
    names += table.feature_names if isinstance(table.features, np.ndarray) else []
    requested_indices = find_columns(options.html_columns or (), names, "--html-columns")
    requested_names = {options.color, *(names[index] for index in requested_indices)}
    omitted_names = set(names) - {*default_names, *requested_names}
    if len(table.feature_names) > _MAX_PAGE_FEATURES:
        names = table.passthrough_columns.column_names
    if reported_names := [name for name in names if name in omitted_names]:
        print_message(
            f"The page omits {format_name_list(reported_names)}. --html-columns adds columns to it."
        )
    return omitted_names


def build_page_fields(table: Table, color: str | None, omitted_names: set[str]) -> dict[str, Array]:
    """Return the passthrough and dense feature columns, except `omitted_names`, and the color."""
    passthrough = table.passthrough_columns
    named_columns = [
        (name, _convert_column(column, table.decimal))
        for name, column in zip(passthrough.column_names, passthrough.columns, strict=True)
        if name not in omitted_names
    ]
    if isinstance(table.features, np.ndarray):
        named_columns += [
            (name, table.features[:, index])
            for index, name in enumerate(table.feature_names)
            if name not in omitted_names
        ]
    names = deduplicate_names([name for name, _ in named_columns])
    fields = {name: values for name, (_, values) in zip(names, named_columns, strict=True)}
    if color is not None and table.color is not None:
        fields.setdefault(color, table.color)
    return fields


def _convert_column(column: pa.ChunkedArray, decimal: str) -> Array:
    """Return text unchanged unless it has decimal commas, which the page cannot parse."""
    text = convert_to_text(column).fill_null("")
    has_decimal_commas = decimal == "," and match_fields(text, ".*,.*").any()
    if has_decimal_commas or pa.types.is_floating(column.type):
        return convert_for_plotting(column, decimal)
    return np.asarray(text)
