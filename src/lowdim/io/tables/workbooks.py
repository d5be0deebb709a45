"""Read a worksheet by converting it to TSV, so that the rules for delimited text apply."""

import csv
import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import compress
from pathlib import Path

import pyarrow.compute as pc
from python_calamine import CalamineWorkbook, CellError, SheetTypeEnum, SheetVisibleEnum

from lowdim.io.tables.column_inference import build_table_from_text
from lowdim.io.tables.column_selection import ColumnSelection
from lowdim.io.tables.delimited import orient_text_columns, split_text_columns
from lowdim.io.tables.errors import make_unknown_name_error, wrap_parse_errors
from lowdim.io.tables.hidden_columns import find_hidden_columns
from lowdim.io.tables.names import format_name_list
from lowdim.io.tables.sheet_sizes import require_sheet_memory
from lowdim.io.tables.table import CsvOptions, FitReadOptions, MatrixSelection, Table

type SheetRows = dict[int, list[object]]
"""The non-empty rows of a worksheet, by row index."""

# A Unicode noncharacter, which is reserved for internal use. It replaces the line breaks in a cell,
# so that TSV line numbers equal worksheet row numbers.
_NEWLINE_PLACEHOLDER = "\ufdd0"
# A longer run of empty rows is treated as blank lines, not as missing data. This bounds the text
# that a distant cell generates.
_MAX_EMPTY_ROW_COUNT = 100


def read_workbook(
    path: Path,
    selection: ColumnSelection,
    options: CsvOptions,
    matrix_selection: MatrixSelection,
    fit_options: FitReadOptions,
    allow_missing: bool,
) -> Table:
    """Read a worksheet: by default the fit's, or the visible one with the most non-empty cells."""
    requested_name = matrix_selection.sheet
    with wrap_parse_errors(path, "a workbook"):
        sheet_names, sheet_name, rows = _read_sheet(path, [requested_name, fit_options.sheet])
        hidden_ranges = find_hidden_columns(path, sheet_name)
    if requested_name is not None and requested_name not in sheet_names:
        raise make_unknown_name_error("--sheet", requested_name, sheet_names)
    other_names = format_name_list([repr(name) for name in sheet_names if name != sheet_name])
    notes = []
    if other_names and requested_name is None:
        notes = [f"--sheet selects another sheet: {other_names}."]
    source = f"{path}, sheet {sheet_name!r}"
    # Numeric cells are formatted with a point. Only text cells can have a decimal comma.
    has_fractions = any(type(cell) is float and cell % 1 for row in rows.values() for cell in row)
    if has_fractions and options.decimal == ",":
        raise ValueError(f"{source} has numeric cells, so --decimal ',' does not apply.")
    options = replace(options, separator="\t", decimal="." if has_fractions else options.decimal)
    try:
        tsv, sheet_indices = _format_rows(rows)
        text = split_text_columns(source, tsv.encode(), options, fit_options, allow_missing)
        names = [name.replace(_NEWLINE_PLACEHOLDER, " ") for name in text.names]
        text = replace(text, names=names, notes=notes + text.notes)
        if _NEWLINE_PLACEHOLDER in tsv:
            columns = [
                pc.replace_substring(column, _NEWLINE_PLACEHOLDER, "\n") for column in text.columns
            ]
            text = replace(text, columns=columns)
        hidden_names = frozenset(
            name
            for name, index in zip(names, text.field_indices, strict=True)
            if any(sheet_indices[index] in hidden_range for hidden_range in hidden_ranges)
        )
        text, is_transposed = orient_text_columns(text, matrix_selection.transpose, fit_options)
        if is_transposed:  # The columns are the sheet's rows, whose visibility is not read.
            hidden_names = frozenset(text.names[bool(text.dialect.header) :])
        return replace(
            build_table_from_text(text, selection, fit_options.dialect),
            matrix_selection=MatrixSelection(sheet=requested_name, transpose=is_transposed),
            hidden_names=hidden_names,
        )
    except ValueError as error:
        raise ValueError(" ".join([str(error), *notes])) from error


def _read_sheet(
    path: Path, preferred_names: Sequence[str | None]
) -> tuple[list[str], str, SheetRows]:
    """Return all worksheet names, and the name and rows of the preferred or else largest sheet."""
    require_sheet_memory(path, preferred_names)
    with CalamineWorkbook.from_path(path) as workbook:
        sheets = [
            sheet for sheet in workbook.sheets_metadata if sheet.typ == SheetTypeEnum.WorkSheet
        ]
        names = [sheet.name for sheet in sheets]
        visible_names = [
            sheet.name for sheet in sheets if sheet.visible == SheetVisibleEnum.Visible
        ]
        candidates = (
            [name for name in preferred_names if name in names][:1] or visible_names or names
        )
        name, rows = max(
            ((name, _read_rows(workbook, name)) for name in candidates), key=_count_nonempty_cells
        )
    return names, name, rows


def _read_rows(workbook: CalamineWorkbook, sheet_name: str) -> SheetRows:
    sheet = workbook.get_sheet_by_name(sheet_name, load_merged_cells=False)
    rows: Iterator[Sequence[object]] = sheet.iter_rows(preserve_errors=True)
    padding = [""] * (sheet.start or (0, 0))[1]  # `iter_rows` omits leading empty columns.
    return {index: [*padding, *row] for index, row in enumerate(rows) if row.count("") < len(row)}


def _count_nonempty_cells(named_sheet: tuple[str, SheetRows]) -> int:
    return sum(len(row) - row.count("") for row in named_sheet[1].values())


def _format_rows(rows: SheetRows) -> tuple[str, list[int]]:
    """Return TSV with one line for each row, and the sheet indices of its (non-empty) columns."""
    is_nonempty = [column.count("") < len(column) for column in zip(*rows.values(), strict=True)]
    empty_row = "\t" * (sum(is_nonempty) - 1) + "\n"
    buffer, next_index = io.StringIO(), 0
    writer = csv.writer(buffer, delimiter="\t", lineterminator="\n")
    for index, row in rows.items():
        empty_count = index - next_index
        is_missing_data = next_index and empty_count <= _MAX_EMPTY_ROW_COUNT
        buffer.write(empty_count * (empty_row if is_missing_data else "\n"))
        writer.writerow(map(_format_cell, compress(row, is_nonempty)))
        next_index = index + 1
    return buffer.getvalue(), list(compress(range(len(is_nonempty)), is_nonempty))


def _format_cell(cell: object) -> str:
    if isinstance(cell, float):
        return repr(cell).removesuffix(".0")
    if isinstance(cell, bool):
        return str(cell).upper()
    if isinstance(cell, CellError):
        return cell.value
    return str(cell).replace("\r\n", "\n").replace("\r", "\n").replace("\n", _NEWLINE_PLACEHOLDER)
