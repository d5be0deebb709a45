"""The JSON content of the interactive plot. test_browser.py tests its behavior."""

import json
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from lowdim import plot

POINTS = np.random.default_rng(0).normal(size=(40, 2))


def build_content(columns, **options):
    page = plot.interactive(POINTS, columns, **options)
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page)[1])


def decode_column(column):
    return [column["texts"][code] for code in column["codes"] or range(len(column["texts"]))]


def test_values_are_serialized_without_loss():
    frame = pd.DataFrame(
        {
            "big": 2**62 - np.arange(40),
            "single": np.float32([0.1, np.nan] * 20),
            "text": pd.array([" 007", None] * 20, "string"),
            "day": pd.to_datetime(["2020-02-29", None] * 20),
            "flag": [True, False] * 20,
        }
    )
    large_integers, single, text, day, flag, x, _ = map(
        decode_column, build_content(frame)["columns"]
    )
    assert list(map(int, large_integers)) == list(frame["big"])
    assert [single[:2], text[:2], flag[:2]] == [["0.1", ""], [" 007", ""], ["True", "False"]]
    assert [day[0][:10], day[1]] == ["2020-02-29", ""]
    assert list(map(float, x)) == list(POINTS[:, 0])


@pytest.mark.parametrize(
    ("values", "expected_range"),
    [
        (np.arange(40) % 3, None),
        (np.arange(40), [0, 39]),
        ([0.5, 2, np.inf, np.nan] * 10, [0.5, 2]),
        (np.full(40, np.nan), None),
        ([f"{i / 2}" for i in range(40)], [0, 19.5]),
        ([f"1_{i}" for i in range(40)], None),
        (["0.5", "1.5"] * 20, None),
    ],
)
def test_column_has_either_value_range_or_legend(values, expected_range):
    column = build_content({"c": values})["columns"][0]
    assert column.get("range") == expected_range
    assert ("legend" in column) == (expected_range is None)


def test_generated_columns_are_renamed_on_name_collision():
    content = build_content(
        dict.fromkeys(["x", "trust", "index"], np.arange(40)), trust=np.ones(40)
    )
    names = [column["name"] for column in content["columns"]]
    assert names == ["x", "trust", "index", "new_trust", "new_x", "y"]
    assert [content["indexName"], content["color"]] == ["new_index", "new_trust"]


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match="Column 'a' must have 40 values"):
        build_content({"a": [1, 2]})
    with pytest.raises(ValueError, match=r"'b' is not one of the columns\. Choose from a"):
        build_content({"a": np.arange(40)}, color="b")
    with pytest.raises(ValueError, match="row 2 has 2"):
        build_content({}, trust=np.arange(40))


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "plotly", None)
    for call in (plot.check_interactive, lambda: build_content({})):
        with pytest.raises(ImportError, match=re.escape("pip install 'lowdim[html]'")):
            call()


def test_import_loads_neither_plotly_nor_pyplot():
    code = "import sys, lowdim.plot; assert not {'plotly', 'matplotlib.pyplot'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
