"""Files that are read in blocks, and the memory limit."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lowdim
from lowdim._core import memmap
from lowdim.io.tables import blocks, parquet_features, writers


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(memmap, "_MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(blocks, "_BLOCK_VALUE_COUNT", 40)
    monkeypatch.setattr(blocks, "_BATCH_BYTES", 100)
    monkeypatch.setattr(parquet_features, "_BATCH_VALUE_COUNT", 30)
    monkeypatch.setattr(writers, "_BATCH_VALUE_COUNT", 14)


@pytest.mark.parametrize("missing", ["drop", "mean"])
@pytest.mark.parametrize("data_path", ["parts", "b.npy"])
def test_blockwise_preprocessing_matches_the_in_memory_result(
    run_cli, blobs, small_blocks, data_path, missing
):
    frame = pd.DataFrame(np.column_stack([blobs.y, blobs.X, np.full(60, 0.1)]))
    frame.iloc[8:16, 2] = frame.iloc[59, 4] = np.nan
    frame.columns = [f"column{j + 1}" for j in frame]
    np.save("b.npy", frame)
    frame.assign(part=np.arange(60) // 25).to_parquet("parts", partition_cols=["part"])
    flags = f"--missing {missing} --scale --exclude column1 --method pca"
    run_cli(f"embed {data_path} -o out.parquet --save m {flags}")
    frame = frame.dropna() if missing == "drop" else frame.fillna(frame.mean())
    X = frame.to_numpy()[:, 1:-1]
    expected = lowdim.PCA(2).fit_transform((X - X.mean(axis=0)) / X.std(axis=0))
    run_cli(f"transform m {data_path} -o transformed.csv")
    for actual in (pd.read_parquet("out.parquet"), pd.read_csv("transformed.csv")):
        assert_allclose(actual[["pca1", "pca2"]], expected, atol=1e-9)
        assert_array_equal(actual.column1, frame.column1)


@pytest.mark.parametrize("data_path", ["large.npy", "large.parquet"])
def test_peak_memory_is_below_the_size_of_the_rows(run_cli, monkeypatch, data_path):
    X = np.random.default_rng(0).random((40_000, 400), np.float32)
    X[5, 5] = np.nan
    np.save("large.npy", X)
    table = pa.table({"v": pa.FixedSizeListArray.from_arrays(X.ravel(), 400)})
    pa.parquet.write_table(table, "large.parquet", use_dictionary=False, compression=None)
    flags = "--method projection --scale --missing drop --n-jobs 1 --max-memory 40MB"
    command = f"embed {data_path} -o out.csv --save m --seed 0 {flags}"
    monkeypatch.setattr(blocks, "_BLOCK_VALUE_COUNT", 1 << 17)
    run_cli(command)  # Warm up, since imports and compilation also allocate memory.
    tracemalloc.start()
    try:
        run_cli(command)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < X.nbytes / 2


def test_memory_error_reports_the_required_size(run_cli, run_failing_command):
    X = np.random.default_rng(0).random((60_000, 8))
    np.save("large.npy", X)
    np.savez("large.npz", X)
    assert "UMAP of 60,000 x 8 values needs about" in run_failing_command(
        "embed large.npy -o m.npy --max-memory 20MB"
    )
    assert "needs about 4 MB" in run_failing_command("inspect large.npz --max-memory 2MB")
    assert "must be a size" in run_failing_command("embed a.csv -o m.npy --max-memory lots")


def test_scoring_samples_rows_under_a_memory_limit(run_cli):
    np.save("large.npy", np.random.default_rng(0).random((150_000, 2)))
    output = run_cli("score large.npy large.npy --max-memory 18MB --seed 0")
    assert "20,000 random rows" in output.err
    assert float(output.out.split()[1]) > 0.99  # The embedding equals the data.


def test_output_cannot_become_a_part_of_the_input(run_cli, run_failing_command, blobs):
    Path("parts").mkdir()
    pd.DataFrame({"v": list(blobs.X)}).to_parquet("parts/0")
    for option in ("-o parts/out.parquet", "--save parts/0"):
        assert "part of the input" in run_failing_command(f"embed parts --method pca {option}")
    run_cli("embed parts --method pca -o parts/out.csv")
    assert "No such file" in run_failing_command("embed prats -o out.csv")


@pytest.mark.parametrize("shape", ["300 20000000", "2000000000 3"])
def test_declared_shape_of_a_sparse_file_counts_toward_the_limit(
    run_failing_command, shape, tmp_path
):
    header = "%%MatrixMarket matrix coordinate real general"
    (path := tmp_path / "a.mtx").write_text(f"{header}\n{shape} 1\n1 1 1.5\n")
    assert "max_memory allows 100 MB" in run_failing_command(
        f"embed {path} -o m.npy --max-memory 100MB"
    )
