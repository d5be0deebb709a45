from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from lowdim.io import ColumnSelection, read_table
from lowdim.io.tables import parquet

X = np.random.default_rng(0).normal(size=(36, 3)).astype(np.float32)
FRAME = pd.DataFrame(X, columns=list("abc")).assign(name=[f"{i:03}" for i in range(36)])


@pytest.fixture
def write_part(tmp_path):
    def write_part(name, columns, **options):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        pyarrow.parquet.write_table(pa.table(columns), path, **options)

    return write_part


def test_parts_are_sorted_naturally_and_auxiliary_files_are_skipped(tmp_path, write_part):
    for i in range(12):
        part = FRAME.iloc[3 * i : 3 * i + 3, :: 1 if i % 2 == 0 else -1]
        write_part(f"part-{i}{['.snappy.parquet', '.PARQUET', ''][i % 3]}", part, row_group_size=2)
    write_part("part-12.parquet", {"a": pa.nulls(0), "other": pa.nulls(0)})
    write_part("_temporary/0/part-0.parquet", FRAME)
    write_part("part-1.parquet.bak", FRAME)
    for name in ("_SUCCESS", ".part-0.parquet.crc", "._part-0.parquet", "README.md"):
        (tmp_path / name).write_text("x")
    (tmp_path / "part-13.parquet").touch()
    table = read_table(tmp_path)
    assert_array_equal(table.features, X, strict=True)
    assert table.passthrough_columns.to_pydict() == {"name": list(FRAME["name"])}
    assert "not Parquet: part-1.parquet.bak, part-13.parquet, README.md." in table.notes[1]


def test_partitions_are_passed_through_and_can_be_the_color(tmp_path):
    categories = np.repeat(["a b/c", "x", None], 12)
    frame = FRAME.assign(kind=categories, month=np.tile(np.repeat([9, 10], 6), 3))
    pyarrow.parquet.write_to_dataset(pa.table(frame), tmp_path, ["month", "kind"])
    table = read_table(tmp_path, ColumnSelection(color="month"))
    order = np.array(table.passthrough_columns["name"]).astype(int)
    assert_array_equal(table.features, X[order])
    assert table.passthrough_columns["kind"].to_pylist() == list(categories[order])
    assert table.color.tolist() == [9] * 18 + [10] * 18


def test_partition_value_that_is_not_utf8_is_an_error(tmp_path, write_part):
    write_part("city=M%FCnchen/0.parquet", FRAME)
    with pytest.raises(ValueError, match="city=M%FCnchen as a Hive partition"):
        read_table(tmp_path)


def test_partition_column_stored_in_the_files_is_not_a_feature(tmp_path):
    frame = pl.from_pandas(FRAME.assign(year=np.repeat([1999, 2024], 18)))
    frame.write_parquet(tmp_path, partition_by="year")
    table = read_table(tmp_path)
    assert_array_equal(table.features, X)
    assert table.passthrough_columns["year"].to_pylist() == frame["year"].to_list()
    assert read_table(tmp_path, ColumnSelection(["a,year"])).feature_names == ["a", "year"]


def test_types_that_differ_between_parts_are_promoted(tmp_path, write_part):
    fixed_size_vectors = pa.array(list(X[:2]), pa.list_(pa.float32(), 3))
    write_part(
        "1.parquet",
        {"v": fixed_size_vectors, "t": pa.array(["x", "y"]).dictionary_encode(), "n": [1, 2]},
    )
    float64_vectors = pa.array(list(X[2:4]), pa.large_list(pa.float64()))
    write_part(
        "2.parquet", {"v": float64_vectors, "t": ["z", None], "n": [0.5, 1], "new": [True, False]}
    )
    write_part("3.parquet", {"v": list(X[4:5]), "t": [None], "n": [None]})
    table = read_table(tmp_path)
    assert_array_equal(table.features, X[:5])
    assert table.passthrough_columns.to_pydict() == {
        "t": ["x", "y", "z", None, None],
        "n": [1, 2, 0.5, 1, None],
        "new": [None, None, True, False, None],
    }


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (pa.array([5]), pa.array([2**63 + 5], pa.uint64())),
        (pa.array([2**53 + 1]), pa.array([0.5])),
        (pa.array([Decimal("12345678.91")]), pa.array([0.5], pa.float32())),
        (pa.array([datetime(9999, 12, 31)]), pa.array([0], pa.timestamp("ns"))),
    ],
    ids=["uint64", "float", "decimal", "timestamp"],
)
def test_merging_types_never_changes_a_value(tmp_path, write_part, first, second):
    write_part("1.parquet", {"a": [0.5], "key": first})
    write_part("2.parquet", {"a": [1.5], "key": second})
    with pytest.raises(ValueError, match=r"[12].parquet as Parquet: column 'key' has type"):
        read_table(tmp_path, ColumnSelection(["a"]))


def test_role_is_inferred_from_the_entire_column(tmp_path, write_part, monkeypatch):
    monkeypatch.setattr(parquet, "_HEAD_ROW_COUNT", 6)
    leading_nan = np.where(np.arange(36) < 12, np.nan, X[:, 0])
    shuffled = np.random.default_rng(0).permutation(36)
    columns = {
        "first": shuffled,
        "count": np.arange(36),
        "cyclic": np.arange(36) % 12,
        "leading_nan": leading_nan,
    }
    write_part("a.parquet", columns | {"v": [None] * 12 + list(X[12:])})
    table = read_table(tmp_path, ColumnSelection(exclude=["v"]), allow_missing=True)
    assert table.feature_names == ["cyclic", "leading_nan"]
    assert_array_equal(read_table(tmp_path, allow_missing=True).features[12:], X[12:])


def test_duplicate_and_dotted_column_names(tmp_path, write_part):
    nested = pa.array([{"b": 1.5}] * 36)
    write_part("a.parquet", pa.table([*X.T, nested], ["x", "x", "a.b", "a"]))
    table = read_table(tmp_path)
    assert_array_equal(table.features, X)
    assert table.feature_names == ["x", "x", "a.b"]
    assert table.passthrough_columns["a"].to_pylist() == nested.to_pylist()


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"a": [1.5, None], "b": [1.5, 2]}, "2.parquet: row 2 of column 'a' is missing"),
        ({"a": [1.5]}, "2.parquet: row 1 of column 'b' is missing"),
        ({"a": ["x"], "b": [1.5]}, r"'a' has type string in .*2.parquet, but float"),
    ],
)
def test_error_names_the_part(tmp_path, write_part, second, message):
    write_part("1.parquet", FRAME[["a", "b"]])
    write_part("2.parquet", second)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path)


def test_invalid_directories_are_rejected(tmp_path, write_part):
    with pytest.raises(ValueError, match="contains no Parquet files"):
        read_table(tmp_path)
    write_part("1.parquet", {"v": list(X)})
    write_part("2.parquet", {"v": list(X[:9, :2])})
    with pytest.raises(ValueError, match=r"2.parquet: row 1 of column 'v' has 2 numbers"):
        read_table(tmp_path)
    (tmp_path / "2.parquet").write_bytes((tmp_path / "1.parquet").read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"Cannot read .*2.parquet as Parquet"):
        read_table(tmp_path)
    (tmp_path / "_delta_log").mkdir()
    with pytest.raises(ValueError, match="Delta Lake"):
        read_table(tmp_path)
