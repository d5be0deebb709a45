import csv
import io
from pathlib import Path

import anndata
import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_array_equal

from lowdim.io import Table, atomic_write, get_embedding_writer

EMBEDDING = np.random.default_rng(0).normal(size=(4, 2)).astype(np.float32)


def write_embedding(file, name, passthrough_columns, **options):
    table = Table(-EMBEDDING, ["a", "b"], pa.table(passthrough_columns), None, [], str)
    get_embedding_writer(Path(name), prefix="u", source=Path("in.csv"), **options)(
        file, EMBEDDING, table
    )


def write_and_parse_csv(passthrough_columns, name="out.csv", **options):
    write_embedding(file := io.BytesIO(), name, passthrough_columns, **options)
    separator = "\t" if name.endswith("TSV") else ","
    return list(csv.reader(io.StringIO(file.getvalue().decode()), delimiter=separator))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["out.csv", "out.TSV"])
def test_text_and_coordinates_round_trip_exactly(name):
    text = ["007", 'a,"b"\nc', "+/-", "-1.5"]
    header, *rows = write_and_parse_csv({"u1": text}, name)
    assert header == ["u1", "new_u1", "new_u2"]
    assert [row[0] for row in rows] == text
    assert_array_equal(np.array([row[1:] for row in rows], np.float32), EMBEDDING)


def test_formulas_are_escaped_unless_verbatim():
    fields = ["=A1", "=1+1", "@SUM(A1)", "-SUM(A1)", "+Sheet2!A1"]
    with pytest.warns(UserWarning, match="apostrophe"):
        assert [row[0] for row in write_and_parse_csv({fields[0]: fields[1:]})] == [
            f"'{field}" for field in fields
        ]
    assert [row[0] for row in write_and_parse_csv({fields[0]: fields[1:]}, verbatim=True)] == fields


TYPED_COLUMNS = {
    "id": pa.array([2**62 + 1, 2, 3, 4]),
    "mg/l": pa.array(["007", None, "=A1", "007"]).dictionary_encode(),
    "tags": pa.array([["é"], [], None, ["a", "b"]]),
    "raw": pa.array([b"\xff", b"", None, b"a"]),
}


def test_columns_of_any_type_are_written_as_text():
    with pytest.warns(UserWarning, match="apostrophe"):
        rows = write_and_parse_csv(TYPED_COLUMNS)
    assert rows[1][:4] == [str(2**62 + 1), "007", '["é"]', "ff"]
    assert rows[3][:4] == ["3", "'=A1", "", ""]


def test_parquet_preserves_the_types():
    write_embedding(file := io.BytesIO(), "out.parquet", TYPED_COLUMNS)
    expected = pa.table(TYPED_COLUMNS | {"u1": EMBEDDING[:, 0], "u2": EMBEDDING[:, 1]})
    assert pyarrow.parquet.read_table(file).to_pydict() == expected.to_pydict()


def test_table_is_written_as_anndata(tmp_path):
    with atomic_write(tmp_path / "out.h5ad") as file:
        write_embedding(file, "out.h5ad", TYPED_COLUMNS)
    adata = anndata.read_h5ad(tmp_path / "out.h5ad")
    assert_array_equal(adata.X, -EMBEDDING)
    assert_array_equal(adata.obsm["X_u"], EMBEDDING)
    assert list(adata.var_names) == ["a", "b"]
    assert list(adata.obs.iloc[0]) == [2**62 + 1, "007", '["é"]', "ff"]
