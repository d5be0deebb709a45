import ipaddress
import os
import pickle

import dask.array as da
import numpy as np
import pandas as pd
import psutil
import pytest
import zarr
from distributed import Client, LocalCluster
from helpers import make_blobs, make_low_rank
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import lowdim
from lowdim import distributed
from lowdim.distributed import cluster, readers

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.xdist_group("cluster functions")]
X = make_low_rank(900, 12).astype(np.float64)
X = X[np.argsort(X[:, 0])]


@pytest.mark.parametrize(
    ("data", "tolerance"),
    [
        (X, 1e-11),
        (1e8 + X, 1e-6),
        (X * np.logspace(-100, -112, 12), 1e-9),
        (X.astype(np.float32), 1e-5),
        ((50 * X).astype(np.int16), 1e-5),
    ],
)
def test_pca_agrees_with_an_svd(split_unevenly, data, tolerance):
    for blocks in (split_unevenly(data), da.from_array(data, (40, 5))):
        model = distributed.fit(lowdim.PCA(), blocks)
        shifted = data - data[0].astype(np.float64)
        _, values, axes = np.linalg.svd(shifted - shifted.mean(axis=0), full_matrices=False)
        assert_allclose(model.singular_values_, values, rtol=tolerance)
        assert_allclose(np.abs((model.components_ * axes).sum(axis=1)), 1, atol=tolerance)
        assert (
            abs(model.mean_ - data[0] - shifted.mean(axis=0)) < 1e-6 * shifted.std(axis=0)
        ).all()


@pytest.mark.parametrize("options", [{"n_components": 0.9}, {"whiten": True}])
def test_pca_matches_single_machine_fit(split_unevenly, options):
    data = np.column_stack([X, X[:, 0] - X[:, 1], np.full(len(X), 3.0)])
    model, local_model = lowdim.PCA(**options), lowdim.PCA(**options).fit(data)
    assert_allclose(
        distributed.fit_transform(model, split_unevenly(data)),
        local_model.transform(data),
        atol=1e-8,
    )
    assert vars(model).keys() == vars(local_model).keys()
    assert_allclose(
        model.explained_variance_ratio_, local_model.explained_variance_ratio_, atol=1e-12
    )


@pytest.mark.parametrize("method", ["gaussian", "hadamard"])
def test_projection_matches_single_machine_fit(split_unevenly, method):
    model, local_model = (
        lowdim.RandomProjection(4, method=method, random_state=0) for _ in range(2)
    )
    assert_array_equal(
        distributed.fit_transform(model, split_unevenly(X)), local_model.fit_transform(X)
    )


def test_any_fitted_model_transforms_eagerly_or_lazily(split_unevenly):
    for model in (
        lowdim.Isomap(n_neighbors=10),
        make_pipeline(StandardScaler(), lowdim.ColumnSelector(3)),
    ):
        expected = model.fit(X[::4]).transform(X)
        assert_array_equal(distributed.transform(model, split_unevenly(X)), expected)
    assert_array_equal(
        distributed.transform(model, split_unevenly(X), lazy=True)[5:].compute(), expected[5:]
    )
    model = lowdim.NeighborsTransformer().fit(X[::4])
    assert (distributed.transform(model, split_unevenly(X)) != model.transform(X)).nnz == 0


def test_worker_overrides_n_jobs_and_max_memory(split_unevenly):
    class SettingsReporter(lowdim.PCA):
        def transform(self, X):
            return np.tile([self.n_jobs, self.max_memory is None], (len(X), 1))

    model = make_pipeline(step := SettingsReporter(n_jobs=5, max_memory="1GB").fit(X))
    assert (distributed.transform(model, split_unevenly(X)) == 1).all()
    assert step.n_jobs == 5


def test_the_model_is_sent_once_to_each_worker(client, tmp_path, request):
    client.amm.stop()  # The active memory manager drops the replica on an idle worker.
    request.addfinalizer(client.amm.start)

    class Model:
        def fit(self): ...

        def __sklearn_is_fitted__(self):
            return True

        __sklearn_tags__ = lambda self: StandardScaler().__sklearn_tags__()  # noqa: E731

        def __setstate__(self, state):
            with state["log"].open("a") as log:
                print(os.getpid(), file=log)

        def transform(self, X):
            return X[:, :1]

    (model := Model()).log = tmp_path / "unpickling.log"
    assert_array_equal(distributed.transform(model, da.from_array(X, (20, -1))), X[:, :1])
    worker_pids = model.log.read_text().split()
    assert len(worker_pids) == len(set(worker_pids)) <= 2


def test_paths_and_unknown_chunks_give_the_same_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(readers, "_MIN_BLOCK_BYTES", 8000)
    monkeypatch.setattr(readers, "_MAX_BLOCK_BYTES", 8000)
    zarr.create_array("a.zarr", data=X, chunks=(50, 5))
    np.save("a.npy", np.asfortranarray(X))
    pd.DataFrame({"id": range(900), "v": list(X)}).to_parquet("a.parquet", row_group_size=300)
    masked = da.from_array(np.vstack([X, X]), 200)[da.arange(1800, chunks=200) < 900]
    model = lowdim.PCA(3).fit(X)
    for source in ("a.zarr", tmp_path / "a.npy", "a.parquet", masked):
        assert_array_equal(distributed.transform(model, source), model.transform(X))


def test_parquet_columns_are_matched_by_name(tmp_path):
    frame = pd.DataFrame(X).add_prefix("x").assign(label=1, part=np.arange(900) // 100)
    frame.to_parquet(tmp_path / "a", partition_cols=["part"])
    frame.iloc[:, ::-1].to_parquet(tmp_path / "b.parquet")
    model = lowdim.PCA(2)
    points = distributed.fit_transform(model, tmp_path / "a", columns=["x?"])
    assert list(model.feature_names_in_) == [f"x{j}" for j in range(10)]
    assert_allclose(points, lowdim.PCA(2).fit_transform(X[:, :10]), atol=1e-9)
    assert_array_equal(distributed.transform(model, tmp_path / "b.parquet"), points)


def test_columns_keep_requested_order_and_skipped_file_warns(tmp_path):
    pd.DataFrame(X).add_prefix("x").to_parquet(tmp_path / "1.parquet")
    (tmp_path / "2.parquet").touch()
    model = lowdim.PCA(2).fit(selected := X[:, [7, 10, 11, 2]])
    with pytest.warns(UserWarning, match="Skipped, as not Parquet: 2.parquet"):
        points = distributed.transform(model, tmp_path, columns=["x7", "x1?", "x2"])
    assert_allclose(points, model.transform(selected))


@pytest.mark.parametrize(
    "run_operation",
    [
        lambda X: distributed.fit(lowdim.PCA(), X),
        lambda X: distributed.fit(lowdim.RandomProjection(2), X),
        lambda X: distributed.fit(lowdim.UMAP(), X),
        lambda X: distributed.fit(lowdim.TSNE(), X, sample=100),
        lambda X: distributed.transform(lowdim.PCA().fit(make_blobs(columns=12)[0]), X),
    ],
)
def test_nan_error_reports_global_row_index(split_unevenly, run_operation):
    corrupted = X.copy()
    corrupted[777, 4] = np.nan
    with pytest.raises(ValueError, match="NaN at row 777, column 4"):
        run_operation(split_unevenly(corrupted))


@pytest.mark.parametrize("estimator_class", [lowdim.PCA, lowdim.RandomProjection, lowdim.UMAP])
def test_failed_fit_leaves_model_unchanged(split_unevenly, estimator_class):
    initial_state = pickle.dumps(model := estimator_class(n_components=2).fit(X[:50, :5]))
    with pytest.raises(ValueError, match="infinity"):
        distributed.fit_transform(model, split_unevenly(X + np.inf))
    assert pickle.dumps(model) == initial_state


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (lowdim.TSNE(), None, {}, "Fit it to a sample"),
        (StandardScaler(), None, {}, "lowdim's transformers"),
        (lowdim.PCA(svd_solver="randomized"), None, {}, "svd_solver must be"),
        (lowdim.UMAP(init="pca"), None, {}, "rows in one process"),
        (lowdim.UMAP(), None, {"y": [1, 2]}, "y has 2 targets"),
        (lowdim.PCA(), None, {"cell_size": 5000}, "only to a UMAP"),
        (lowdim.PCA(), None, {"columns": ["a"]}, "Parquet"),
        (lowdim.PCA(), X, {}, "must be a Dask array"),
        (lowdim.PCA(), da.ones(5), {}, r"shape \(5,\)"),
        (lowdim.PCA(), da.from_array(X).map_blocks(sparse.csr_matrix), {}, "dense"),
        (
            lowdim.PCA(),
            da.from_array(X).map_blocks(lambda block: block[1:]),
            {},
            "X.chunks declares",
        ),
        (lowdim.PCA(), da.ma.masked_equal(da.from_array(X, 90), X[99, 1]), {}, "NaN at row 99,"),
    ],
)
def test_unsupported_arguments_raise(split_unevenly, model, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        distributed.fit(model, split_unevenly(X) if data is None else data, **options)


def test_low_worker_memory_and_empty_cluster_warn(monkeypatch):
    monkeypatch.setattr(cluster, "_MIN_WORKER_BYTES", np.inf)
    with pytest.warns(UserWarning, match="may stall"):
        distributed.fit(lowdim.PCA(), da.from_array(X))
    with (
        LocalCluster(
            n_workers=0, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as empty_cluster,
        Client(empty_cluster, set_as_default=False) as other_client,
        pytest.warns(UserWarning, match="no workers"),
        cluster.connect_client(other_client),
    ):
        pass


def test_local_cluster_restores_environment(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    with distributed.local_client(1) as other_client:
        assert list(other_client.run(os.getenv, "OMP_NUM_THREADS").values()) == ["1"]
    assert "OMP_NUM_THREADS" not in os.environ


def test_a_local_cluster_listens_only_on_loopback(client):
    processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
    connections = [connection for process in processes for connection in process.net_connections()]
    hosts = [
        connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN
    ]
    assert len(hosts) >= 3
    assert all(ipaddress.ip_address(host).is_loopback for host in hosts)
