import datetime
import zipfile

import numpy as np
import openpyxl
import pytest
from numpy.testing import assert_array_equal

from lowdim._core.memory import limit_memory
from lowdim.io import ColumnSelection, CsvOptions, MatrixSelection, read_table

pytestmark = pytest.mark.filterwarnings("error:.*load_merged_cells")

X = np.random.default_rng(0).normal(size=(12, 3)).round(6)
NAMES = ["007", 'two\nlines,\t"quoted"', "Zoë"] * 4
HEADER = ["name", "a", "b", "c"]
ROWS = [[name, *row] for name, row in zip(NAMES, X.tolist(), strict=True)]
STANDARD_ROWS = [HEADER, *ROWS]


@pytest.fixture
def read_workbook(tmp_path):
    def read_workbook(sheets, sheet=None, **options):
        workbook = openpyxl.Workbook()
        workbook.remove(workbook.active)
        for name, rows in (sheets if isinstance(sheets, dict) else {"Data": sheets}).items():
            worksheet = workbook.create_sheet(name)
            for row in rows:
                worksheet.append(row)
        workbook.save(tmp_path / "a.xlsx")
        return read_table(
            tmp_path / "a.xlsx", None, CsvOptions(**options), MatrixSelection(sheet=sheet)
        )

    return read_workbook


EQUIVALENT_SHEETS = {
    "standard": STANDARD_ROWS,
    "title and footer": [["Results", 2024], [], *STANDARD_ROWS, [], ["Source: the lab"]],
    "total": [*STANDARD_ROWS, ["Total", 1, 2, 3]],
    "average": [*STANDARD_ROWS, [], ["Average", *X.mean(axis=0).tolist()]],
    "offset from A1": [[], [], *([None] * 6 + row for row in STANDARD_ROWS)],
    "blank rows": [HEADER, [], *ROWS[:5], [], *ROWS[5:]],
    "numbers as text": [HEADER, *([str(cell).replace(".", ",") for cell in r] for r in ROWS)],
    "after other sheets": {
        "Empty": [],
        "Notes": [["Read me"], ["Version", 2]],
        "Data": STANDARD_ROWS,
    },
}


@pytest.mark.parametrize("variant", EQUIVALENT_SHEETS)
def test_layout_variants_parse_to_the_same_table(read_workbook, variant):
    table = read_workbook(EQUIVALENT_SHEETS[variant])
    assert_array_equal(table.features, X)
    assert table.feature_names == ["a", "b", "c"]
    assert table.passthrough_columns.to_pydict() == {"name": NAMES}


def test_dates_and_ids_are_passed_through_as_displayed(read_workbook):
    day = datetime.date(2024, 2, 1)
    table = read_workbook(
        [["id", "day", "ok", "a", "b"], *([1000 + i, day, True, i / 7, 0.5] for i in (1, 5))]
    )
    assert table.passthrough_columns.to_pylist()[0] == {
        "id": "1001",
        "day": "2024-02-01",
        "ok": "TRUE",
    }


def test_sheet_is_selected_by_name(read_workbook):
    sheets = {"Old": [["a", "b"], [1.5, 2], [2.5, 1]], "New": STANDARD_ROWS}
    assert "--sheet selects another sheet: 'Old'." in read_workbook(sheets).notes
    assert read_workbook(sheets, "Old").features.tolist() == [[1.5, 2], [2.5, 1]]
    with pytest.raises(ValueError, match="Did you mean 'New'"):
        read_workbook(sheets, "new")


@pytest.mark.parametrize(
    ("cell", "cause"),
    [(None, "is missing"), ("#DIV/0!", "contains '#DIV/0!'"), ("1,5", "contains '1,5'")],
)
def test_error_names_the_row_number_in_the_sheet(read_workbook, cell, cause):
    rows = [["Title"], [], HEADER, *ROWS[:5], ["x", 1, cell, 3], *ROWS[5:]]
    with pytest.raises(ValueError, match=f"sheet 'Data', line 9: row 6 of column 'b' {cause}"):
        read_workbook(rows)


@pytest.mark.parametrize("cell", ["Z1048576", "XFD5000"])
def test_distant_cell_is_rejected_before_the_sheet_is_loaded(tmp_path, cell):
    workbook = openpyxl.Workbook()
    workbook.active[cell] = " "
    sheet = workbook.create_sheet("Data")
    for row in STANDARD_ROWS:
        sheet.append(row)
    sheet[cell].number_format = "0.0"  # A cell that is only formatted needs no memory.
    workbook.save(tmp_path / "a.xlsx")
    with limit_memory("100MB"):
        with pytest.raises(MemoryError, match=r"'Sheet', whose cells span (1,048,576|5,000) rows"):
            read_table(tmp_path / "a.xlsx")
        assert_array_equal(
            read_table(
                tmp_path / "a.xlsx", matrix_selection=MatrixSelection(sheet="Data")
            ).features,
            X,
        )


def test_distant_cell_in_opendocument_is_rejected(tmp_path):
    cell = '<table:table-cell office:value-type="float" office:value="1"/>'
    namespace = "urn:oasis:names:tc:opendocument:xmlns"
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr(
            "content.xml",
            f'<table:table xmlns:table="{namespace}:table:1.0" '
            f'xmlns:office="{namespace}:office:1.0"><table:table-row>{cell}</table:table-row>'
            '<table:table-row table:number-rows-repeated="99998"/><table:table-row>'
            f'<table:table-cell table:number-columns-repeated="99"/>{cell}</table:table-row>'
            "</table:table>",
        )
    with limit_memory("100MB"), pytest.raises(MemoryError, match="100,000 rows and 100 columns"):
        read_table(tmp_path / "a.ods")


def test_hidden_columns_are_found_after_leading_empty_columns(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [[], *STANDARD_ROWS]:
        workbook.active.append([None, None, *row])
    workbook.active.column_dimensions["D"].hidden = True
    workbook.save(tmp_path / "a.xlsx")
    assert read_table(tmp_path / "a.xlsx").hidden_names == {"a"}
    with pytest.raises(ValueError, match="line 4: row 2 of column 'name'"):
        read_table(tmp_path / "a.xlsx", ColumnSelection(["name"]))


def test_options_override_inference_or_are_rejected(read_workbook):
    assert_array_equal(
        read_workbook(STANDARD_ROWS, skip_rows=3, skip_footer=2, header=False).features, X[2:-2]
    )
    with pytest.raises(ValueError, match="does not apply"):
        read_workbook(STANDARD_ROWS, decimal=",")
    with pytest.raises(ValueError, match="has no rows"):
        read_workbook([])
