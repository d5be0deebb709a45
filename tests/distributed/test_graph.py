import os
import signal

import dask.array as da
import numpy as np
import pytest
from helpers import assert_separated, make_blobs, make_low_rank
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

import lowdim
from lowdim import distributed
from lowdim.distributed import cluster, neighbors, tasks

pytestmark = [pytest.mark.usefixtures("client"), pytest.mark.xdist_group("cluster graph")]
KILL_SIGNAL = getattr(signal, "SIGKILL", signal.SIGTERM)
X_MANIFOLD = make_low_rank(4000, 24)
X_NOISE = np.random.default_rng(0).normal(size=(4000, 16)).astype(np.float32)


def compute_true_recall(X, actual, metric="euclidean"):
    query_indices, k = np.arange(0, len(X), 8), actual.indices.shape[1]
    distances = cdist(X[query_indices], X, metric)
    neighbor_distances = np.take_along_axis(distances, actual.indices[query_indices], axis=1)
    assert_allclose(actual.distances[query_indices], neighbor_distances, rtol=1e-4, atol=1e-6)
    assert_array_equal(actual.indices[:, 0], np.arange(len(X)))
    assert (np.diff(np.sort(actual.indices), axis=1) > 0).all()
    return (
        neighbor_distances[:, 1:] <= np.sort(distances)[:, k - 1 : k] * (1 + 1e-6) + 1e-12
    ).mean()


@pytest.fixture
def partition_sizes(monkeypatch):
    """The number of distinct rows in each partition that a worker returns."""
    sizes, merge = [], neighbors._merge_partition
    monkeypatch.setattr(
        neighbors,
        "_merge_partition",
        lambda lists, result: (sizes.append(len(result.ids)), merge(lists, result)),
    )
    return sizes


@pytest.mark.parametrize(
    ("X", "metric"),
    [
        (X_MANIFOLD, "euclidean"),
        (X_NOISE, "euclidean"),
        (X_MANIFOLD, "correlation"),
        (X_MANIFOLD, "cityblock"),
    ],
)
def test_recall_matches_single_machine(split_unevenly, partition_sizes, X, metric):
    actual = distributed.nearest_neighbors(split_unevenly(X), metric=metric, random_state=0)
    local = lowdim.nearest_neighbors(X, metric=metric, random_state=0)
    assert (recall := compute_true_recall(X, actual, metric)) > compute_true_recall(
        X, local, metric
    ) - 0.02
    assert actual.recall == pytest.approx(recall, abs=0.01)
    assert max(partition_sizes) < len(X) / 2


def test_partitions_are_balanced_for_sorted_and_skewed_rows(split_unevenly, partition_sizes):
    dense_cluster, distant_cluster = 1e-3 * X_MANIFOLD[:3600], 1e3 + 50 * X_MANIFOLD[3600:]
    X = np.vstack([dense_cluster[np.argsort(dense_cluster[:, 0])], distant_cluster])
    assert (
        compute_true_recall(X, distributed.nearest_neighbors(split_unevenly(X), random_state=0))
        > 0.98
    )
    assert max(partition_sizes) < len(X) / 4


def test_duplicates_are_searched_once_and_listed_first(split_unevenly, partition_sizes):
    rng = np.random.default_rng(0)
    X = X_MANIFOLD[np.where(rng.random(6000) < 0.5, 0, rng.integers(2500, size=6000))]
    actual = distributed.nearest_neighbors(split_unevenly(X), random_state=0)
    assert compute_true_recall(X, actual) > 0.99
    assert actual.recall > 0.99
    assert max(partition_sizes) < 1500


@pytest.mark.parametrize("X", [np.ones((2000, 3)), X_NOISE[:1], X_NOISE[:9].astype(np.int8)])
@pytest.mark.filterwarnings("ignore:n_neighbors")
def test_few_distinct_rows(X):
    actual = distributed.nearest_neighbors(da.from_array(X, 700), random_state=0)
    assert_allclose(actual.distances, lowdim.nearest_neighbors(X).distances)


def test_result_is_independent_of_blocks_shuffle_stages_and_workers(
    client, split_unevenly, monkeypatch
):
    expected = distributed.nearest_neighbors(split_unevenly(X_MANIFOLD), random_state=0)
    monkeypatch.setattr(tasks, "_MAX_FAN_OUT", 3)
    monkeypatch.setattr(cluster, "get_current_client", lambda: None)  # Starts a new cluster.
    actual = distributed.nearest_neighbors(
        da.from_array(X_MANIFOLD, (350, 10)), random_state=0, n_jobs=1
    )
    assert_array_equal(actual.indices, expected.indices)
    assert_array_equal(actual.distances, expected.distances)


def test_shard_does_not_share_memory_with_its_block():
    shard = tasks._extract_shard([neighbors.ShuffleBatch(*np.split(X_NOISE, 4))], 0)
    assert_array_equal(np.concatenate(shard), X_NOISE)
    assert not any(np.shares_memory(array, X_NOISE) for array in shard)


def test_result_is_unchanged_by_worker_failure_during_shuffle(client, tmp_path):
    X = da.from_array(X_MANIFOLD, (500, -1))
    expected = distributed.fit_transform(lowdim.UMAP(random_state=0, n_epochs=30), X)

    def read_block(block):
        """Kill the worker in the third pass, while the other blocks are being shuffled."""
        with (tmp_path / "reads").open("ab", buffering=0) as log:
            log.write(b".")
            if log.tell() == 3 * 8 - 1:
                os.kill(os.getpid(), KILL_SIGNAL)
        return block

    initial_pids = set(client.run(os.getpid).values())
    X_failing = X.map_blocks(read_block, meta=X_MANIFOLD[:0])
    actual = distributed.fit_transform(lowdim.UMAP(random_state=0, n_epochs=30), X_failing)
    client.wait_for_workers(2, timeout=300)
    assert len(initial_pids - set(client.run(os.getpid).values())) == 1
    assert_array_equal(actual, expected)


def test_result_is_unchanged_by_worker_failure_during_search(client, split_unevenly, monkeypatch):
    expected = distributed.nearest_neighbors(split_unevenly(X_MANIFOLD), random_state=0)
    target_pids, merge = [min(client.run(os.getpid).values())], neighbors._merge_partition

    def kill_once(*arguments):
        if target_pids:
            os.kill(target_pids.pop(), KILL_SIGNAL)
        merge(*arguments)

    monkeypatch.setattr(neighbors, "_merge_partition", kill_once)
    actual = distributed.nearest_neighbors(split_unevenly(X_MANIFOLD), random_state=0)
    client.wait_for_workers(2, timeout=300)
    assert_array_equal(actual.indices, expected.indices)
    assert not target_pids


def test_umap_quality_matches_single_machine(split_unevenly, tmp_path):
    X, y = make_blobs(4000)
    X, y = X[order := np.argsort(y)], y[order]
    model, local = lowdim.UMAP(random_state=0), lowdim.UMAP(random_state=0).fit(X)
    assert_separated(Z := distributed.fit_transform(model, split_unevenly(X)), y)
    assert abs(model.graph_ - local.graph_).sum() < 0.03 * local.graph_.sum()
    actual_report, expected_report = (
        lowdim.quality.assess(X, embedding, random_state=0) for embedding in (Z, local.embedding_)
    )
    assert actual_report.recall.value > expected_report.recall.value - 0.02
    lowdim.save(model, tmp_path / "model")
    assert_array_equal(lowdim.load(tmp_path / "model").embedding_, Z)
    with pytest.raises(ValueError, match="requires training data"):
        distributed.transform(model, split_unevenly(X))


def test_umap_preserves_order_of_disconnected_components(split_unevenly):
    y = np.random.default_rng(1).integers(8, size=4000)
    Z = distributed.fit_transform(
        lowdim.UMAP(random_state=0), split_unevenly(X_NOISE + 10 * y[:, None])
    )
    centroids = np.array([Z[y == group].mean(axis=0) for group in range(8)])
    assert (np.diff(np.linalg.norm(centroids - centroids[0], axis=1)) > 0).all()


def test_umap_supports_duplicates_and_supervision(split_unevenly):
    X, y = X_NOISE[np.arange(3000) % 1500], np.arange(3000) % 2
    model = lowdim.UMAP(random_state=0, unique=True, output_dens=True).fit(X_NOISE[:50])
    Z, radii, _ = distributed.fit_transform(model, split_unevenly(X), y)
    assert_array_equal(Z[:1500], Z[1500:])
    assert_separated(Z[np.argsort(y, kind="stable")], np.sort(y))
    assert (model.graph_[1500:] != 0).sum(axis=1).max() == 1
    assert radii.shape == (3000,)


def test_sample_is_fitted_and_all_rows_are_transformed(split_unevenly):
    X, y = make_blobs(3000)
    X, y = X[order := np.argsort(y)], y[order]
    model = lowdim.UMAP(random_state=0)
    assert_separated(Z := distributed.fit_transform(model, split_unevenly(X), sample=400), y)
    assert len(model.embedding_) == 400
    assert_array_equal(Z, model.transform(X))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"metric": "precomputed"}, ValueError, "only on one machine"),
        ({"metric": "mahalanobis"}, ValueError, "metric_kwds={'VI'"),
        ({"recall": 1}, ValueError, "exact"),
        ({"cell_size": 10}, ValueError, "cell_size must be"),
        ({"max_memory": "1MB"}, MemoryError, "needs about 2 MB"),
        ({"metric": "hellinger"}, ValueError, "Negative values"),
    ],
)
def test_unsupported_search_options_raise(split_unevenly, options, error, message):
    with pytest.raises(error, match=message):
        distributed.nearest_neighbors(split_unevenly(X_MANIFOLD), **options)


def test_oversized_graph_raises_before_input_is_read():
    X = da.zeros((10**9, 50), chunks=(10**7, -1), dtype="f4")
    with pytest.raises(MemoryError, match=r"needs about [\d.,]+ GB.*sample="):
        distributed.fit(lowdim.UMAP(max_memory="8GB"), X)
