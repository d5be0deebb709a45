import anndata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from anndata.acc import A
from helpers import assert_separated, make_blobs, run_python
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.metrics import adjusted_rand_score

import lowdim
from lowdim import singlecell


def make_anndata(cell_count=300, seed=0):
    X, y = make_blobs(cell_count, seed, columns=60)
    adata = anndata.AnnData(X.astype(np.float32))
    adata.obs["cell_type"] = pd.Categorical(y.astype(str))
    return adata


@pytest.fixture
def adata():
    sc.pp.pca(adata := make_anndata(), n_comps=20)
    return adata


def assert_same_graphs(actual, expected):
    assert actual.obsp.keys() == expected.obsp.keys()
    for name, matrix in expected.obsp.items():
        assert_allclose(actual.obsp[name].toarray(), matrix.toarray(), atol=1e-3)


@pytest.mark.filterwarnings("ignore::FutureWarning")  # scanpy deprecates use_rep and key_added.
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"n_pcs": 5, "key_added": "few", "random_state": 3},
        {"use_rep": "X", "metric": "cosine"},
        {"use": A.X, "rng": 1},
        {"use": "layers.doubled", "rng": None, "out": A.obsp["graph"]},
        {"use": A.obsm["pca"], "n_pcs": 3, "out": "obsp.connectivities"},
        {"out": {"connectivities": "obsp.connectivities"}},
        {"out": {"connectivities": A.obsp["weights"], "distances": "obsp.lengths"}},
    ],
    ids=str,
)
def test_neighbors_writes_what_scanpy_writes(adata, options):
    adata.layers["doubled"], adata.obsm["pca"] = 2 * adata.X, adata.obsm["X_pca"][:, 5:]
    actual = singlecell.neighbors(adata, copy=True, **options)
    assert not adata.obsp
    sc.pp.neighbors(adata, **options)
    assert actual.uns.keys() == adata.uns.keys()
    [key] = adata.uns.keys() - {"pca"}
    assert actual.uns[key] == adata.uns[key]
    assert_same_graphs(actual, adata)


def test_out_true_returns_the_result_and_writes_nothing(adata):
    graphs = singlecell.neighbors(adata, out=True)
    assert (list(adata.obsp), list(adata.uns)) == ([], ["pca"])
    assert abs(graphs.distances - sc.pp.neighbors(adata, out=True).distances).max() < 1e-3
    adata.obsp["graph"] = graphs.connectivities
    embedding = singlecell.umap(adata, use=A.obsp["graph"], rng=1, out=True)
    assert (list(adata.obsm), list(adata.uns)) == (["X_pca"], ["pca"])
    assert_separated(embedding, adata.obs["cell_type"].to_numpy())
    singlecell.umap(adata, use="obsp.graph", rng=np.random.default_rng(1), out="obsm.embedding")
    assert_array_equal(adata.obsm["embedding"], embedding)
    assert adata.uns["embedding"]["params"].keys() == {"a", "b"}
    assert not np.allclose(singlecell.umap(adata, use="obsp.graph", rng=2, out=True), embedding)


def test_init_pos_accepts_names_keys_and_accessors(adata):
    def compute_embedding(**options):
        return singlecell.umap(adata, maxiter=5, out=True, **options)

    singlecell.neighbors(adata)
    adata.obsm["initial"] = initial = adata.obsm["X_pca"][:, :2].copy()
    for init_pos in ("initial", "obsm.initial", A.obsm["initial"]):
        assert_array_equal(
            compute_embedding(init_pos=init_pos), compute_embedding(init_pos=initial)
        )
    for init_pos in ("auto", "recursive", None):
        assert_array_equal(compute_embedding(init_pos=init_pos), compute_embedding())
    assert not np.allclose(compute_embedding(init_pos=initial), compute_embedding())


def test_v2_preset_sets_output_keys(monkeypatch):
    # Assigning the attribute would require the plotting packages of scanpy 2.
    monkeypatch.setitem(vars(sc.settings), "preset", sc.Preset.ScanpyV2Preview)
    with pytest.warns(UserWarning, match="no PCA"):
        singlecell.neighbors(adata := make_anndata())
    singlecell.umap(adata)
    assert list(adata.obsm) == ["pca", "umap"]
    assert_separated(adata.obsm["umap"], adata.obs["cell_type"].to_numpy())


@pytest.mark.parametrize("convert", [np.asarray, sparse.csr_matrix, sparse.csc_matrix])
def test_backed_data_gives_the_same_result(convert, tmp_path):
    adata = make_anndata()
    adata.X = convert(adata.X)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed = anndata.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    singlecell.neighbors(adata, use="X")
    assert_same_graphs(singlecell.neighbors(backed, use="X", copy=True), adata)
    with pytest.warns(UserWarning, match="no PCA"):
        singlecell.neighbors(backed, n_pcs=5)
    singlecell.umap(backed)
    assert_separated(backed.obsm["X_umap"], adata.obs["cell_type"].to_numpy())
    assert backed.isbacked


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rng": 0, "random_state": 0}, "either rng or random_state"),
        ({"use": "X", "use_rep": "X"}, "either use or use_rep"),
        ({"out": "obsp.a", "key_added": "a"}, "either out or key_added"),
        ({"out": True, "copy": True}, "copy=True cannot"),
        ({"out": "obsm.a"}, "accessor into obsp"),
        ({"out": {"distances": "obsp.a"}}, "must have 'connectivities'"),
        ({"out": {"distances": "obsp.a", "connectivities": "obsp.a"}}, "both graphs"),
        ({"use": "X_pca"}, "'obsm.key'"),
        ({"use": A.varm["PCs"]}, "accessor into obsm or layers"),
        ({"use": "obsm.absent"}, "keys of obsm"),
        ({"n_pcs": 21}, "has 20 columns"),
    ],
)
def test_invalid_arguments_raise_descriptive_errors(adata, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        singlecell.neighbors(adata, **options)
    assert not adata.obsp


def test_end_to_end_scanpy_workflow(adata, tmp_path):
    singlecell.neighbors(adata)
    singlecell.umap(adata)
    assert_separated(adata.obsm["X_umap"], adata.obs["cell_type"].to_numpy())
    assert_allclose([adata.uns["umap"]["params"][name] for name in "ab"], [0.583, 1.334], atol=1e-3)
    sc.tl.leiden(adata, flavor="igraph", resolution=0.3, n_iterations=2)
    assert adjusted_rand_score(adata.obs["leiden"], adata.obs["cell_type"]) > 0.95
    assert len(sc.pl.umap(adata, color="leiden", show=False).collections[0].get_offsets()) == 300
    query_adata = make_anndata(60, 1)
    expected_labels = query_adata.obs.pop("cell_type")
    # With umap-learn 0.6.1, scanpy 1.13.1 cannot ingest into any UMAP, not even its own.
    sc.tl.ingest(query_adata, adata, obs="cell_type", embedding_method="pca")
    assert np.mean(query_adata.obs["cell_type"] == expected_labels) > 0.95
    # PAGA requires edges between clusters.
    sc.tl.leiden(adata, flavor="igraph", resolution=2, n_iterations=2)
    sc.tl.paga(adata, groups="leiden")
    sc.pl.paga(adata, plot=False)
    singlecell.umap(adata, init_pos="paga", key_added="from_paga", random_state=3)
    assert_separated(adata.obsm["from_paga"], adata.obs["cell_type"].to_numpy())
    adata.write_h5ad(tmp_path / "cells.h5ad")
    assert_array_equal(
        anndata.read_h5ad(tmp_path / "cells.h5ad").obsm["X_umap"], adata.obsm["X_umap"]
    )


def test_umap_uses_any_stored_graph_and_never_reads_x(adata):
    sc.pp.neighbors(adata, method="gauss", out="obsp.other")
    expected = singlecell.umap(adata, neighbors_key="other", copy=True).obsm["X_umap"]
    adata.X[:], adata.obsm["X_pca"][:] = 0, 0
    singlecell.umap(adata, neighbors_key="other")
    assert_array_equal(adata.obsm["X_umap"], expected)
    assert_separated(expected, adata.obs["cell_type"].to_numpy())
    with pytest.raises(ValueError, match="neighbors first"):
        singlecell.umap(adata)


def test_scanpy_accepts_neighbors_transformer(adata):
    actual = sc.pp.neighbors(adata, transformer=lowdim.NeighborsTransformer(15), out=True)
    sc.pp.neighbors(adata)
    assert abs(actual.connectivities - adata.obsp["connectivities"]).max() < 1e-3


def test_umap_learn_is_not_imported(tmp_path):
    code = """
        import sys, anndata, numpy as np, lowdim
        adata = anndata.AnnData(np.random.default_rng(0).normal(size=(100, 60)))
        lowdim.singlecell.neighbors(adata)
        lowdim.singlecell.umap(adata)
        print(adata.obsm["X_umap"].shape, "umap" in sys.modules)
    """
    assert run_python(code, tmp_path).strip() == "(100, 2) False"
