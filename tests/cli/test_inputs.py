"""Distance matrices, and columns that pass from the input to the output unchanged."""

from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import pdist, squareform

DISTANCES = pdist(np.random.default_rng(0).normal(size=(80, 2)))
NAMES = [f"sample_{index}" for index in range(80)]
MATRIX = pd.DataFrame(squareform(DISTANCES), NAMES, NAMES)
WRITERS = {
    "d.csv": MATRIX.to_csv,
    "d.xlsx": MATRIX.to_excel,
    "d.parquet": MATRIX.to_parquet,
    "d.txt": lambda name: np.savetxt(name, MATRIX),
    "d.npy": lambda name: np.save(name, MATRIX),
}


@pytest.mark.parametrize("name", WRITERS)
def test_distance_matrix_is_not_read_as_features(run_cli, run_failing_command, name):
    WRITERS[name](name)
    command = f"embed {name} --method mds -o out.npy"
    assert (
        "80 x 80 distance matrix, not features: pass --metric precomputed"
        in run_failing_command(command)
    )
    run_cli(f"{command} --metric precomputed")
    assert_allclose(pdist(np.load("out.npy")), DISTANCES, atol=1e-3)


def test_every_command_checks_for_a_distance_matrix(run_cli, run_failing_command):
    np.save("d.npy", MATRIX)
    sparse.save_npz("d.npz", sparse.csr_matrix(MATRIX))
    MATRIX.where(np.tri(80, dtype=bool)).to_csv("lower.csv")
    run_cli("embed d.npy --method pca --columns '*' -o out.npy")
    for command in ("inspect d.npz", "compare d.npy", "score d.npy out.npy --metric cosine"):
        assert "--metric precomputed" in run_failing_command(command)
    assert "other triangle" in run_failing_command("embed lower.csv --missing mean -o out.npy")
    pd.DataFrame(squareform(pdist(np.arange(9)[:, None]))).add_prefix("t").to_parquet("t.parquet")
    assert "first column to --include" in run_failing_command("inspect t.parquet")
    assert "--scale" in run_failing_command("score d.npy out.npy --metric precomputed --scale")
    assert "pca failed" in run_cli("compare d.npy --methods pca,mds --metric precomputed").err


def test_other_square_matrices_are_features(run_json):
    uniform = np.random.default_rng(0).random((80, 80))
    for matrix in (uniform * (1 - np.eye(80)), uniform @ uniform.T, MATRIX.to_numpy() > 1):
        np.save("square.npy", matrix)
        assert run_json("embed square.npy --method pca -o out.npy")["rows"] == 80


def write_parts(id_columns):
    Path("parts").mkdir()
    for index, ids in enumerate(id_columns):
        a, b = np.random.default_rng(index).normal(size=(2, len(ids)))
        table = pa.table({"id": ids, "a": pa.array(a, mask=np.arange(len(a)) == 0), "b": b})
        pyarrow.parquet.write_table(table, f"parts/{index}.parquet")


@pytest.mark.parametrize(
    "data_type", [pa.dictionary(pa.int8(), pa.string()), pa.string_view()], ids=str
)
def test_parquet_output_preserves_the_ids_of_all_parts(run_cli, data_type):
    ids = [[f"{part}_{row}" for row in range(100)] for part in range(3)]
    write_parts([pa.array(part, data_type) for part in ids])
    run_cli("embed parts --method pca --missing drop -o out.parquet")
    assert list(pd.read_parquet("out.parquet")["id"]) == [id for part in ids for id in part[1:]]


def test_integer_ids_merged_with_floats_are_written_as_integers(run_cli):
    write_parts([pa.array([1, 123456789012]), pa.array([None, 5.0])])
    run_cli("embed parts --method pca --missing mean -o out.csv")
    actual = pd.read_csv("out.csv", dtype=str, keep_default_na=False)["id"]
    assert list(actual) == ["1", "123456789012", "", "5"]
