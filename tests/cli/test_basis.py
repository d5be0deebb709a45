"""`lowdim transform` accepts an `obsm` matrix only if it is in the basis of the model."""

from dataclasses import replace
from pathlib import Path

import anndata
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse
from sklearn.datasets import make_blobs
from sklearn.decomposition import PCA

import lowdim
from lowdim.io import read_table
from lowdim.io.models.format import read_model, write_model
from lowdim.io.tables.preprocessing import build_model_input, fit_preprocessing

X = make_blobs(400, 30, centers=5, random_state=0)[0].astype(np.float32)
REFERENCE, QUERY = X[:300], X[300:]
REFERENCE_PCA, QUERY_PCA = PCA(8).fit(REFERENCE), PCA(8).fit(QUERY)
TRANSFORM_COMMAND = "transform model query.h5ad"


def make_adata(rows, pca, *, has_loadings=True, convert=np.asarray, key="X_pca"):
    varm = {"PCs" if key == "X_pca" else key: pca.components_.T} if has_loadings else {}
    return anndata.AnnData(convert(rows), obsm={key: pca.transform(rows)}, varm=varm)


@pytest.fixture
def fit_reference(run_cli):
    def fit_reference(adata):
        adata.write_h5ad("reference.h5ad")
        run_cli("embed reference.h5ad --method pca --save model")

    return fit_reference


@pytest.fixture
def assert_accepted(run_json):
    def assert_accepted(adata, options=""):
        adata.write_h5ad("query.h5ad")
        [scores] = adata.obsm.values()
        expected = read_model(Path("model"), {})[0].transform(scores)
        assert_allclose(run_json(f"{TRANSFORM_COMMAND} {options}")["points"], expected, atol=1e-4)

    return assert_accepted


@pytest.fixture
def assert_rejected(run_failing_command):
    def assert_rejected(adata, options=""):
        adata.write_h5ad("query.h5ad")
        assert "pca in query.h5ad" in run_failing_command(f"{TRANSFORM_COMMAND} {options}")

    return assert_rejected


@pytest.mark.parametrize("key", ["X_pca", "pca"])
@pytest.mark.parametrize("has_loadings", [False, True])
def test_independent_pca_is_rejected(
    fit_reference, assert_rejected, assert_accepted, has_loadings, key
):
    fit_reference(
        reference := make_adata(REFERENCE, REFERENCE_PCA, has_loadings=has_loadings, key=key)
    )
    query = make_adata(QUERY, QUERY_PCA, has_loadings=has_loadings, key=key)
    assert_rejected(query)
    assert_rejected(query, f"--use-rep {key}")
    assert_rejected(query[:20].copy())
    assert_rejected(anndata.concat([reference, query], merge="first", index_unique="-"))
    assert_accepted(query, "--same-basis")


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
@pytest.mark.parametrize("has_loadings", [False, True])
def test_projection_is_accepted(
    fit_reference, assert_accepted, assert_rejected, has_loadings, convert
):
    fit_reference(make_adata(REFERENCE, REFERENCE_PCA, has_loadings=has_loadings, convert=convert))
    query = make_adata(QUERY, REFERENCE_PCA, has_loadings=False, convert=convert)
    assert_accepted(query)
    assert_accepted(query[:, ::-1].copy())
    query.obsm["X_pca"] -= query.obsm["X_pca"].mean(axis=0)  # The same axes, but another origin.
    assert_rejected(query)


def test_loadings_or_row_hashes_are_compared_without_an_affine_map(
    fit_reference, assert_accepted, assert_rejected
):
    """`X` is often not the matrix from which the PCA was computed."""
    adata = make_adata(X, REFERENCE_PCA, convert=np.abs)
    fit_reference(adata[:300].copy())
    assert_accepted(adata[300:].copy())
    assert_rejected(make_adata(QUERY, QUERY_PCA, convert=np.abs))
    del adata.varm["PCs"]
    assert_accepted(adata[:300:7].copy())
    assert_rejected(adata[290:].copy())


def test_model_without_a_fingerprint_rejects_a_refitted_pca(
    fit_reference, assert_accepted, assert_rejected
):
    fit_reference(reference := make_adata(REFERENCE, REFERENCE_PCA))
    model, preprocessing = read_model(Path("model"), {})
    write_model(model, Path("model"), replace(preprocessing, basis=None))
    assert_accepted(reference)
    assert_accepted(make_adata(QUERY, REFERENCE_PCA))
    assert_rejected(make_adata(QUERY, QUERY_PCA))


@pytest.mark.parametrize("scale", [False, True])
def test_model_without_a_fingerprint_accepts_its_float64_training_file(run_cli, scale):
    rows = np.random.default_rng(0).normal(size=(40_000, 30))  # More than one block of rows.
    make_adata(rows, PCA(30).fit(rows)).write_h5ad("query.h5ad")
    table, preprocessing = fit_preprocessing(
        read_table(Path("query.h5ad")), None, scale, store_means=True
    )
    model = lowdim.RandomProjection(2, random_state=0)
    expected = model.fit_transform(build_model_input(table, preprocessing))
    write_model(model, Path("model"), preprocessing)
    run_cli(f"{TRANSFORM_COMMAND} -o new.npy")
    assert_allclose(np.load("new.npy"), expected, atol=1e-5)


@pytest.mark.parametrize("estimator", [lowdim.PCA, lowdim.UMAP])
def test_model_saved_from_python_accepts_its_training_file(
    assert_accepted, assert_rejected, estimator
):
    reference = make_adata(REFERENCE, REFERENCE_PCA)
    lowdim.save(estimator(n_components=2, random_state=0).fit(reference.obsm["X_pca"]), "model")
    assert_accepted(reference)
    assert_rejected(make_adata(X[100:], PCA(8).fit(X[100:])))


def test_same_basis_requires_an_obsm_matrix(run_cli, run_failing_command):
    run_cli("embed a.csv --method pca --save model")
    assert "--same-basis is for" in run_failing_command("transform model a.csv --same-basis")
