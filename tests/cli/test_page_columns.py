"""The HTML page contains no column that the user excluded or hid."""

import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import lowdim
from lowdim.io.models.format import read_model, write_model
from lowdim.io.tables.hidden_columns import find_hidden_columns

EMBED_COMMAND = "embed --method pca --save model"


@pytest.fixture(autouse=True)
def frame(blobs):
    frame = pd.DataFrame(blobs.X[:, :3], columns=["x1", "x2", "x3"])
    frame = frame.assign(name=[f"n{i}" for i in range(60)], secret=[f"s{i}" for i in range(60)])
    frame.to_csv("table.csv", index=False)
    frame.to_parquet("table.parquet")
    return frame


@pytest.fixture
def get_page_columns(run_cli, monkeypatch):
    """Run a command with --html, and return the names of the columns passed to the page."""
    monkeypatch.setattr(lowdim.plot, "interactive", lambda _, columns, **__: " ".join(columns))

    def get_page_columns(command):
        run_cli(f"{command} --html page.html")
        return set(Path("page.html").read_text().split())

    return get_page_columns


@pytest.mark.parametrize("path", ["table.csv", "table.parquet"])
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "x1 x2 x3 name secret"),
        ("--exclude secret", "x1 x2 x3 name"),
        ("--exclude 'x3, sec*'", "x1 x2 name"),
        ("--columns x1,x2", "x1 x2"),
    ],
)
def test_embed_and_transform_omit_excluded_columns(get_page_columns, path, options, expected):
    assert get_page_columns(f"{EMBED_COMMAND} {path} {options}") == set(expected.split())
    assert get_page_columns(f"transform model {path}") == set(expected.split())


def test_html_columns_adds_omitted_columns(get_page_columns, run_failing_command):
    command = f"{EMBED_COMMAND} table.csv --columns x1,x2 --html-columns 'na*' --color x3"
    assert get_page_columns(command) == {"x1", "x2", "x3", "name"}
    command = "transform model table.csv --html-columns secret"
    assert get_page_columns(command) == {"x1", "x2", "secret"}
    assert "needs --html" in run_failing_command(command)
    assert "Did you mean 'secret'" in run_failing_command(f"{command}s --html page.html")


def test_excluded_labels_of_a_matrix_are_omitted(get_page_columns, blobs):
    np.savez("b.npz", X=blobs.X[:, :3], y=blobs.y, salary=blobs.X[:, 4])
    command = f"{EMBED_COMMAND} b.npz --exclude salary,column3"
    assert get_page_columns(command) == {"column1", "column2", "y"}


def test_model_without_page_columns_shows_only_features(get_page_columns, run_cli):
    run_cli(f"{EMBED_COMMAND} table.csv --exclude secret")
    model, preprocessing = read_model(Path("model"), {})
    write_model(model, Path("model"), replace(preprocessing, page_columns=None))
    assert get_page_columns("transform model table.csv") == {"x1", "x2", "x3"}


def test_hidden_columns_of_a_workbook_are_omitted(get_page_columns, frame):
    with pd.ExcelWriter("table.xlsx", engine="openpyxl") as writer:
        frame.head(3).to_excel(writer, sheet_name="Other", index=False)
        writer.book["Other"].column_dimensions["C"].hidden = True
        frame.to_excel(writer, sheet_name="Data", index=False, startcol=2)
        writer.book["Data"]["A200"] = " "  # The table's first column is not the sheet's.
        writer.book["Data"].column_dimensions.group("E", "F", hidden=True)
    assert get_page_columns(f"{EMBED_COMMAND} table.xlsx --sheet Data") == {"x1", "x2", "secret"}
    assert get_page_columns("transform model table.csv") == {"x1", "x2", "secret"}
    get_page_columns(f"{EMBED_COMMAND} table.csv")
    assert get_page_columns("transform model table.xlsx") == {"x1", "x2", "secret"}


def test_hidden_columns_of_an_opendocument_sheet_are_found():
    content = """<content xmlns:t="urn:oasis:names:tc:opendocument:xmlns:table:1.0">
        <t:table t:name="Other"><t:table-column t:visibility="collapse"/><t:table-row/></t:table>
        <t:table t:name="Data">
            <t:table-column t:number-columns-repeated="2"/>
            <t:table-column-group>
                <t:table-column t:number-columns-repeated="3" t:visibility="collapse"/>
            </t:table-column-group>
            <t:table-column/><t:table-row/>
        </t:table></content>"""
    with zipfile.ZipFile("table.ods", "w") as archive:
        archive.writestr("content.xml", content)
    assert find_hidden_columns(Path("table.ods"), "Data") == [range(2, 5)]
