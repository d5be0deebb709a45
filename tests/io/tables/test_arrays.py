import gzip

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import io, sparse

from lowdim.io import ColumnSelection, CsvOptions, MatrixSelection, read_table

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
CSR_ARRAYS = {
    key: getattr(sparse.csr_matrix(X), key) for key in ("data", "indices", "indptr", "shape")
}


def test_npy_is_memory_mapped_and_read_only(tmp_path):
    np.save(tmp_path / "a.npy", X)
    features = read_table(tmp_path / "a.npy").features
    assert_array_equal(features, X)
    assert isinstance(features, np.memmap)
    assert not features.flags.writeable


def test_matrix_column_can_be_the_color(tmp_path):
    np.save(tmp_path / "a.npy", X.astype(">f8"))
    table = read_table(tmp_path / "a.npy", ColumnSelection(color="column1"))
    assert_array_equal(table.features, X[:, 1:])
    assert_array_equal(table.color, X[:, 0])
    assert_array_equal(table.passthrough_columns["column1"], X[:, 0])


def test_npz_passes_through_arrays_with_one_value_per_row(tmp_path):
    path, labels = tmp_path / "a.npz", list("abcdef")
    np.savez(path, rows=X, y=np.array(labels, "S"), classes=[1, 2], pickled=np.array([{}]))
    table = read_table(path, ColumnSelection(color="y"))
    assert_array_equal(table.features, X)
    assert table.color.tolist() == labels
    assert table.passthrough_columns.to_pydict() == {"y": labels}
    assert "pickled" in table.notes[-1]
    with pytest.raises(ValueError, match=r"classes has the shape \(2,\)"):
        read_table(path, ColumnSelection(color="classes"))


def test_labels_that_are_not_utf8_keep_their_bytes(tmp_path):
    labels = [b"caf\xe9", b"caf\xe8", b"\xff\x00a"] * 2
    np.savez(tmp_path / "a.npz", X=X, y=labels)
    table = read_table(tmp_path / "a.npz", ColumnSelection(color="y"))
    assert table.passthrough_columns["y"].to_pylist() == labels
    assert table.color.tolist() == [label.hex() for label in labels]
    assert "y is not valid UTF-8" in table.notes[-1]


@pytest.mark.parametrize("sparse_format", ["csr", "csc", "coo", "dia", "bsr"])
def test_sparse_npz_remains_sparse(tmp_path, sparse_format):
    sparse.save_npz(tmp_path / "a.npz", sparse.coo_array(X).asformat(sparse_format))
    table = read_table(tmp_path / "a.npz", ColumnSelection(color="column2"))
    assert_array_equal(table.features.toarray(), X[:, [0, 2]])
    assert_array_equal(table.color, X[:, 1])


def test_csr_arrays_with_labels(tmp_path):
    np.savez(tmp_path / "a.npz", **CSR_ARRAYS, y=range(6))
    table = read_table(tmp_path / "a.npz")
    assert_array_equal(table.features.toarray(), X)
    assert table.passthrough_columns.column_names == ["y"]


def test_matrix_market_plain_compressed_and_transposed(tmp_path):
    plain_path, compressed_path = tmp_path / "a.mtx", tmp_path / "a.mtx.gz"
    io.mmwrite(plain_path, sparse.coo_matrix(X.astype(float)))
    compressed_path.write_bytes(gzip.compress(plain_path.read_bytes()))
    assert_array_equal(read_table(plain_path).features.toarray(), X)
    assert_array_equal(
        read_table(
            compressed_path, matrix_selection=MatrixSelection(transpose=True)
        ).features.toarray(),
        X.T,
    )


def test_several_matrices_require_the_array_option(tmp_path):
    np.savez(tmp_path / "a.npz", train=X, test=-X)
    with pytest.raises(ValueError, match=r"train \(6, 3\), test \(6, 3\).*--array"):
        read_table(tmp_path / "a.npz")
    assert_array_equal(
        read_table(tmp_path / "a.npz", matrix_selection=MatrixSelection(array="test")).features, -X
    )


@pytest.mark.parametrize(
    ("name", "save", "message"),
    [
        ("a.npy", lambda path: np.save(path, np.zeros((4, 2, 2))), r"shape \(4, 2, 2\)"),
        ("a.npy", lambda path: np.save(path, X * 1j), "complex64"),
        ("a.npy", lambda path: np.save(path, X.astype(object)), "Python objects"),
        ("a.npy", lambda path: path.write_bytes(b""), "as NumPy data"),
        ("a.npz", lambda path: path.write_text("a,b\n1,2\n"), "as NumPy data"),
        (
            "a.npz",
            lambda path: np.savez(path, **CSR_ARRAYS | {"shape": (6, 2)}),
            "as a sparse matrix",
        ),
        ("a.npy", lambda path: np.save(path, X * [1, np.nan, 1]), "row 1 of column 'column2' is m"),
        ("a.mtx", lambda path: path.write_text("1 2 3"), "as Matrix Market"),
        ("a.parquet", lambda path: path.write_text("a,b"), "as Parquet"),
        ("a.xlsx", lambda path: path.write_text("a,b"), "as a workbook"),
        ("a.h5ad", lambda path: path.write_text("a,b"), "as AnnData"),
        ("a.doc", lambda path: path.touch(), "must end in .npy, .npz, .mtx"),
    ],
)
def test_file_without_a_valid_matrix_is_rejected(tmp_path, name, save, message):
    save(tmp_path / name)
    with pytest.raises(ValueError, match=message):
        read_table(tmp_path / name)


def test_options_of_another_format_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="--skip-rows is for CSV"):
        read_table(tmp_path / "a.npy", csv_options=CsvOptions(skip_rows=0))
    with pytest.raises(ValueError, match="--array is for"):
        read_table(tmp_path / "a.csv", matrix_selection=MatrixSelection(array="X"))
