import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from lowdim.io import ColumnSelection, read_table

X = np.random.default_rng(0).normal(size=(30, 3)).astype(np.float32)
COLUMNS = dict(zip("abc", X.T, strict=True))


@pytest.fixture
def read_parquet(tmp_path):
    def read_parquet(columns, selection=None, **options):
        pyarrow.parquet.write_table(pa.table(columns), tmp_path / "a.parquet", row_group_size=7)
        return read_table(tmp_path / "a.parquet", selection, **options)

    return read_parquet


@pytest.mark.filterwarnings("error")
def test_only_measurements_are_features_and_other_columns_keep_their_types(read_parquet):
    nonfeature_columns = {
        "n": pa.array(range(30)),
        "agent": pa.array(["007", "012", None] * 10, pa.large_string()),
        "user_id": pa.array([2**62 + 1, 5, 3] * 10),
        "kind": pa.array(["x", "y", "x"] * 10).dictionary_encode(),
        "ok": pa.array([True, False, True] * 10),
        "day": pa.array([datetime.date(2024, 2, 1)] * 30),
        "tokens": pa.array([[1], [2, 3], [4, 5, 6]] * 10),
        "empty": pa.array([None] * 30, pa.float64()),
    }
    table = read_parquet(nonfeature_columns | COLUMNS, ColumnSelection(color="kind"))
    assert_array_equal(table.features, X, strict=True)
    assert table.passthrough_columns.to_pydict() == pa.table(nonfeature_columns).to_pydict()
    assert table.color.tolist() == ["x", "y", "x"] * 10


def test_numbers_of_any_type_are_exact(read_parquet):
    columns = {"a": [2**40 + 1, 3], "b": [Decimal("1.25"), Decimal("2")], "c": X[:2, 0]}
    assert read_parquet(columns).features[0].tolist() == [2**40 + 1, 1.25, X[0, 0]]
    assert read_parquet({"ok": [True, False]}, ColumnSelection(["ok"])).features.tolist() == [
        [1],
        [0],
    ]


@pytest.mark.parametrize("name", [None, "when"])
def test_pandas_index_is_not_a_feature(read_parquet, name):
    frame = pd.DataFrame(COLUMNS, pd.Index(np.linspace(0, 1, 30), name=name))
    assert read_parquet(frame).feature_names == ["a", "b", "c"]


@pytest.mark.parametrize(
    "make_list_type", [pa.list_, pa.large_list, lambda item: pa.list_(item, 3)]
)
def test_vector_column_is_the_feature_matrix(read_parquet, make_list_type):
    columns = {"price": X[:, 0], "v": pa.array(list(X), make_list_type(pa.float32()))}
    table = read_parquet(columns)
    assert_array_equal(table.features, X, strict=True)
    assert table.feature_names == ["v[0]", "v[1]", "v[2]"]
    assert table.passthrough_columns.column_names == ["price"]
    assert_array_equal(
        read_parquet(columns, ColumnSelection(["price,v"])).features, X[:, [0, 0, 1, 2]]
    )


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"u": list(X), "v": list(X)}, "several columns of vectors: u, v"),
        ({"v": [*X[:4], X[4, :2], *X[5:]]}, "row 5 of column 'v' has 2 numbers where most rows"),
        ({"v": [*X[:4], None, *X[5:]]}, r"row 5 of column 'v\[0\]' is missing"),
        ({"a": [1, None, 3]}, "row 2 of column 'a' is missing"),
        ({"a": [1, np.inf, 3]}, "row 2 of column 'a' is infinite"),
        ({"a": pa.array([], pa.float32())}, "no rows"),
        ({"t": [*"abcde", "Total"], "a": [0.5] * 5 + [2.5]}, r"row 6 \('Total'\) is a summary"),
        ({"t": ["x", "y"]}, "no column of numbers"),
    ],
)
def test_error_names_the_cause_and_location(read_parquet, columns, message):
    with pytest.raises(ValueError, match=message):
        read_parquet(columns)


def test_short_vectors_do_not_displace_scalar_features(read_parquet):
    columns = COLUMNS | {"position": list(X[:, :2])}
    with pytest.raises(ValueError, match=r"length 2 in column 'position'.*a, b, c.*--columns"):
        read_parquet(columns)
    assert_array_equal(read_parquet(columns, ColumnSelection(exclude=["position"])).features, X)
    table = read_parquet(columns, ColumnSelection(include=["position"]))
    assert_array_equal(table.features, X[:, [0, 1, 2, 0, 1]])


def test_values_take_precedence_over_names(read_parquet):
    table = read_parquet(
        {"distance_to_target": X[:, 0], "cluster": [1, 0, 1] * 10, "index": X[:, 1]}
    )
    assert table.feature_names == ["distance_to_target", "index"]


def test_numbers_stored_as_text_are_never_silently_dropped(read_parquet):
    columns = COLUMNS | {"dose": ["1.5"] * 29 + ["high"]}
    for selection in (None, ColumnSelection(["*"])):
        with pytest.raises(ValueError, match="row 30 of column 'dose' contains 'high'"):
            read_parquet(columns, selection)
    assert read_parquet(COLUMNS | {"dose": [f"{i},5" for i in range(30)]}).features[1, 3] == 1.5
    with pytest.raises(ValueError, match="cannot infer whether 'version'"):
        read_parquet(COLUMNS | {"version": ["1.1", "1.10", "2.0"] * 10})
    with pytest.raises(ValueError, match="cannot infer whether 'ward'"):
        read_parquet(COLUMNS | {"ward": ["17", "4", "9"] * 10})
    table = read_parquet({"dose": ["1.5", None]}, ColumnSelection(["dose"]), allow_missing=True)
    assert_array_equal(table.features, [[1.5], [np.nan]])
