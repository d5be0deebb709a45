import tracemalloc

import anndata
import h5py
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from lowdim._core.memory import limit_memory
from lowdim.io import ColumnSelection, MatrixSelection, read_table
from lowdim.io.tables import h5ad_store

X = np.random.default_rng(0).poisson(1, size=(6, 4)).astype(np.float32)
PCA_SCORES = np.random.default_rng(1).normal(size=(6, 2))


@pytest.fixture(params=[np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def path(request, tmp_path):
    obs = pd.DataFrame({"kind": pd.Categorical([*"ababa", None]), "depth": X.sum(axis=1)})
    obs.index = [f"00{i}" for i in range(6)]
    adata = anndata.AnnData(request.param(X), obs, pd.DataFrame(index=list("ABCD")))
    adata.raw = adata.copy()
    adata = adata[:, :3].copy()
    adata.obsm["X_pca"], adata.layers["twice"] = PCA_SCORES, 2 * adata.X
    adata.write_h5ad(tmp_path / "a.h5ad")
    return tmp_path / "a.h5ad"


def convert_to_dense(matrix):
    return sparse.csr_matrix(matrix).toarray()


def test_default_matrix_is_x_pca_and_obs_is_passed_through(path):
    table = read_table(path, ColumnSelection(color="kind"))
    assert_array_equal(table.features, PCA_SCORES)
    assert table.passthrough_columns.column_names == ["obs_names", "kind", "depth"]
    assert table.passthrough_columns["obs_names"][1].as_py() == "001"
    assert table.color.tolist() == [*"ababa", ""]


def test_use_rep_and_layer_select_the_matrix(path):
    table = read_table(path, matrix_selection=MatrixSelection(use_rep="X"))
    assert_array_equal(convert_to_dense(table.features), X[:, :3])
    assert table.feature_names == ["A", "B", "C"]
    assert_array_equal(
        convert_to_dense(
            read_table(path, matrix_selection=MatrixSelection(layer="twice")).features
        ),
        2 * X[:, :3],
    )


def test_color_gene_is_excluded_from_the_features(path):
    assert_array_equal(read_table(path, ColumnSelection(color="B")).color, X[:, 1])
    assert_array_equal(read_table(path, ColumnSelection(color="D")).color, X[:, 3])
    table = read_table(
        path, ColumnSelection(color="B"), matrix_selection=MatrixSelection(layer="twice")
    )
    assert_array_equal(table.color, 2 * X[:, 1])
    assert table.feature_names == ["A", "C"]


def test_unknown_name_error_lists_alternatives(path):
    for selection, matrix_selection, message in [
        (ColumnSelection(color="b"), None, "Did you mean 'B'"),
        (None, MatrixSelection(use_rep="pca"), "Did you mean 'X_pca'"),
        (None, MatrixSelection(layer="counts"), "It has twice"),
        (None, MatrixSelection(use_rep="X_pca", layer="twice"), "only one"),
    ]:
        with pytest.raises(ValueError, match=message):
            read_table(path, selection, matrix_selection=matrix_selection)


def test_file_without_x_requires_use_rep(tmp_path):
    adata = anndata.AnnData(obs=pd.DataFrame(index=list("abcdef")), obsm={"latent": PCA_SCORES})
    adata.write_h5ad(tmp_path / "a.h5ad")
    with pytest.raises(ValueError, match="no X, so select"):
        read_table(tmp_path / "a.h5ad")
    assert_array_equal(
        read_table(
            tmp_path / "a.h5ad", matrix_selection=MatrixSelection(use_rep="latent")
        ).features,
        PCA_SCORES,
    )


@pytest.mark.parametrize("keys", [["pca"], ["X_pca", "pca"]])
def test_default_matrix_is_the_pca_of_either_scanpy_preset(keys, tmp_path):
    obsm = {key: PCA_SCORES + index for index, key in enumerate(keys)}
    anndata.AnnData(X, obsm=obsm).write_h5ad(tmp_path / "a.h5ad")
    assert_array_equal(read_table(tmp_path / "a.h5ad").features, PCA_SCORES)


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_only_the_selected_matrix_is_loaded(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(h5ad_store, "_BLOCK_BYTES", 1 << 18)
    large_matrix = np.random.default_rng(0).random((2000, 1000), np.float32)
    adata = anndata.AnnData(
        convert(large_matrix), obsm={"X_pca": large_matrix[:, :3], "other": large_matrix}
    )
    adata.layers["counts"], adata.uns["image"], adata.varm["PCs"] = (
        adata.X,
        large_matrix,
        large_matrix.T,
    )
    adata.write_h5ad(path := tmp_path / "a.h5ad", compression="lzf")
    tracemalloc.start()
    try:
        table = read_table(path, ColumnSelection(color="7"))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_array_equal(table.color, large_matrix[:, 7])
    assert peak_bytes < large_matrix.nbytes / 4
    with limit_memory("5MB"), pytest.raises(MemoryError, match="layers/counts"):
        read_table(path, matrix_selection=MatrixSelection(layer="counts"))


def test_file_with_compound_datasets_is_read(tmp_path):
    """This is the layout that anndata wrote before 0.7."""
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X"] = X
        file["obs"] = np.array([(name,) for name in "abcdef"], [("index", "S1")])
        file["var"] = np.array([(name,) for name in "ABCD"], [("index", "S1")])
        file["obsm"] = np.array([(row,) for row in PCA_SCORES], [("X_pca", "f8", 2)])
    table = read_table(tmp_path / "a.h5ad", ColumnSelection(color="B"))
    assert_array_equal(table.features, PCA_SCORES)
    assert_array_equal(table.color, X[:, 1])
