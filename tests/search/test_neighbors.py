"""Nearest-neighbor search through the public API, compared with brute-force distances."""

import pickle

import numpy as np
import pytest
from helpers import make_blobs, make_low_rank
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsTransformer
from sklearn.utils.estimator_checks import parametrize_with_checks

from lowdim import NeighborIndex, NeighborsTransformer, nearest_neighbors
from lowdim.neighbors.ivf import coarse_quantizer, tuning
from lowdim.neighbors.kdtree import KDTreeIndex
from lowdim.neighbors.nndescent.index import NNDescentIndex
from lowdim.neighbors.sparse import SparseInvertedIndex

IVF_AND_NNDESCENT_METRICS = pytest.mark.parametrize("metric", ["euclidean", "cityblock"])


def compute_recall(result, all_distances, is_self_search=True):
    """Assert that `result` is sorted, unique and has true distances, and return its recall."""
    query_count, k = result.indices.shape
    true_distances = np.take_along_axis(all_distances, result.indices, 1)
    assert_allclose(result.distances, true_distances, rtol=2e-5, atol=1e-7)
    assert (np.diff(result.distances) >= 0).all()
    assert (np.diff(np.sort(result.indices)) > 0).all()
    if is_self_search:
        assert_array_equal(result.indices[:, 0], np.arange(query_count))
    radii = np.partition(all_distances, k - 1)[:, k - 1, None]
    return (true_distances <= radii * (1 + 1e-5))[:, is_self_search:].mean()


def make_word_counts(row_count):
    rng = np.random.default_rng(0)
    columns = (rng.zipf(1.3, (row_count, 25)) + 40 * rng.integers(8, size=(row_count, 1))) % 900
    entries = (np.ones(columns.size), (np.repeat(np.arange(row_count), 25), columns.ravel()))
    return sparse.csr_matrix(entries, (row_count, 900))


@parametrize_with_checks([NeighborsTransformer(2), NeighborIndex(2)])
def test_scikit_learn_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
@pytest.mark.parametrize("column_count", [3, 40, 300])
def test_default_recall_exceeds_97_percent(metric, column_count, small_and_large_paths):
    X, queries = np.split(make_low_rank(3400, column_count), [3200])
    index = NeighborIndex(metric=metric, random_state=0).fit(X)
    for result, distances, is_self_search in [
        (index.query(), cdist(X, X, metric), True),
        (index.query(queries), cdist(queries, X, metric), False),
    ]:
        recall = compute_recall(result, distances, is_self_search)
        assert recall > 0.97
        assert result.recall == pytest.approx(recall, abs=0.02)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize(
    ("row_count", "column_count", "k"), [(1000, 2, 2), (2049, 3, 15), (9000, 16, 70)]
)
@pytest.mark.parametrize("is_grid", [False, True], ids=["heavy_tails", "ties"])
def test_kdtree_search_is_exact(metric, row_count, column_count, k, is_grid):
    rng, shape = np.random.default_rng(row_count), (row_count + 50, 2)
    latent = rng.integers(1, 3000, shape) if is_grid else rng.standard_t(1.5, shape)
    rows = latent @ rng.integers(1, 9, (2, column_count)) + np.arange(column_count)
    X, new_rows = np.split(rows, [row_count])
    index = NeighborIndex(k, metric=metric, random_state=0).fit(X)
    assert isinstance(index._searcher.index, KDTreeIndex)
    self_result = index.query()
    assert self_result.recall == 1
    for result, queries in [(self_result, X[:400]), (index.query(new_rows), new_rows)]:
        expected = np.sort(cdist(queries, X, metric))[:, :k]
        assert_allclose(result.distances[: len(queries)], expected, rtol=2e-5, atol=1e-12)


def test_kdtree_is_not_selected_if_it_prunes_few_leaves():
    X = np.random.default_rng(0).normal(size=(3000, 16))
    assert not isinstance(NeighborIndex(random_state=0).fit(X)._searcher.index, KDTreeIndex)


@IVF_AND_NNDESCENT_METRICS
@pytest.mark.parametrize("target", [0.5, 0.9, 0.998, 1])
def test_recall_meets_target_and_matches_estimate(metric, target, large_path):
    X = np.random.default_rng(0).normal(size=(4000, 24))
    result = nearest_neighbors(X, 10, metric=metric, recall=target, random_state=0)
    recall = compute_recall(result, cdist(X, X, metric))
    assert recall >= target - 0.1 * (1 - target) - 0.003 * (target < 1)
    assert result.recall == pytest.approx(recall, abs=0.02)
    assert target > 0.5 or recall < 0.95  # A low target must reduce the work.


@IVF_AND_NNDESCENT_METRICS
def test_recall_exceeds_98_percent_with_duplicates_and_tied_distances(
    metric, small_and_large_paths
):
    rng = np.random.default_rng(0)
    X = np.vstack([np.zeros((2000, 6)), rng.integers(4, size=(2000, 6))])[rng.permutation(4000)]
    result = nearest_neighbors(X, 12, metric=metric, random_state=0)
    assert compute_recall(result, cdist(X, X, metric)) > 0.98
    assert result.recall > 0.97


def test_equidistant_rows_have_bounded_in_degree(small_and_large_paths):
    result = nearest_neighbors(sparse.identity(600, format="csr"), 6, metric="cosine")
    assert_array_equal(result.distances[:, 1:], 1)
    assert np.bincount(result.indices.ravel()).max() < 20


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_zero_rows_are_cosine_neighbors_only_of_zero_rows(container, small_and_large_paths):
    X = make_blobs(600)[0]
    X[:3] = 0
    index = NeighborIndex(5, metric="cosine").fit(container(X))
    result = index.query()
    assert_array_equal(result.distances[:3], [[0, 0, 0, 1, 1]] * 3)
    assert result.indices[3:].min() >= 3
    assert_array_equal(index.query(X[:1]).distances, [[0, 0, 0, 1, 1]])


def test_cluster_offsets_beyond_float32_precision_keep_high_recall(small_and_large_paths):
    X, labels = make_blobs(900)
    X += 1e10 * labels[:, None]
    assert compute_recall(nearest_neighbors(X, 8, random_state=0), cdist(X, X)) > 0.99


@pytest.mark.parametrize("metric", ["cosine", "euclidean", "cityblock", "hellinger", "jaccard"])
def test_sparse_inverted_index_is_exact(metric):
    X = make_word_counts(1500)
    dense = X.toarray()
    if metric == "jaccard":
        distances = cdist(dense > 0, dense > 0, metric)
    elif metric == "hellinger":
        roots = np.sqrt(dense / dense.sum(axis=1, keepdims=True))
        distances = cdist(roots, roots) / np.sqrt(2)
    else:
        distances = cdist(dense, dense, metric)
    index = NeighborIndex(metric=metric).fit(X)
    assert isinstance(index._searcher.index, SparseInvertedIndex)
    assert compute_recall(index.query(), distances) == index.query().recall == 1
    assert compute_recall(index.query(dense[:50]), distances[:50], is_self_search=False) == 1


def test_nndescent_supports_sparse_rows(large_path):
    X = make_word_counts(1500)
    index = NeighborIndex(metric="braycurtis", random_state=0).fit(X)
    assert isinstance(index._searcher.index, NNDescentIndex)
    assert compute_recall(index.query(), cdist(X.toarray(), X.toarray(), "braycurtis")) > 0.95


def test_result_is_independent_of_sparse_format():
    X = make_word_counts(200)
    non_canonical = sparse.csr_matrix(
        (np.repeat(X.data / 2, 2), np.repeat(X.indices, 2), 2 * X.indptr), X.shape
    )
    expected = nearest_neighbors(X, random_state=0)
    for matrix in (non_canonical, sparse.coo_array(X), X.tocsc(), X.tolil(), X.astype(np.uint8)):
        assert_array_equal(nearest_neighbors(matrix, random_state=0).indices, expected.indices)
    assert non_canonical.nnz == 2 * X.nnz


def test_precomputed_search_is_exact_and_pads_missing_entries():
    X, queries = make_blobs(200)[0], make_blobs(30, 1)[0]
    distances, query_distances = cdist(X, X), cdist(queries, X)
    index = NeighborIndex(6, metric="precomputed").fit(distances)
    assert compute_recall(index.query(), distances) == 1
    assert compute_recall(index.query(query_distances), query_distances, is_self_search=False) == 1
    graph = KNeighborsTransformer(n_neighbors=4).fit_transform(X)
    result = nearest_neighbors(graph, 6, metric="precomputed")
    assert_array_equal(result.indices[:, :5], index.query().indices[:, :5])
    assert (result.indices[:, 5] == -1).all()
    assert np.isinf(result.distances[:, 5]).all()


@IVF_AND_NNDESCENT_METRICS
def test_result_is_independent_of_n_jobs_batching_and_pickling(metric, large_path):
    X, queries = np.split(make_low_rank(3700, 20), [3000])
    serial, parallel = (
        NeighborIndex(metric=metric, random_state=0, n_jobs=n_jobs).fit(X) for n_jobs in (1, 3)
    )
    assert_array_equal(serial.query().indices, parallel.query().indices)
    expected = serial.query(queries).indices
    unpickled = pickle.loads(pickle.dumps(parallel))
    assert_array_equal(unpickled.query(queries[::-1]).indices[::-1], expected)
    unbatched = [parallel.query(row[None]).indices[0] for row in queries[:20]]
    assert_array_equal(unbatched, expected[:20])


@IVF_AND_NNDESCENT_METRICS
@pytest.mark.parametrize("k", [1, 2, 70])
def test_query_accepts_a_different_n_neighbors_than_fit(metric, k, small_and_large_paths):
    X = make_low_rank(1500, 10)
    queries = X[:100] + 0.01
    result = NeighborIndex(5, metric=metric, random_state=0).fit(X).query(queries, k)
    assert compute_recall(result, cdist(queries, X, metric), is_self_search=False) > 0.95
    assert nearest_neighbors(X, k, metric=metric).indices.shape == (1500, k)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
def test_transformer_matches_scikit_learn(mode):
    X, queries = make_blobs()[0], make_blobs(20, 1)[0]
    transformer = NeighborsTransformer(7, mode=mode)
    reference = KNeighborsTransformer(n_neighbors=7, mode=mode)
    for actual, expected in [
        (transformer.fit_transform(X), reference.fit_transform(X)),
        (transformer.transform(queries), reference.transform(queries)),
    ]:
        assert_array_equal(actual.indptr, expected.indptr)
        assert_array_equal(actual.indices, expected.indices)
        assert_allclose(actual.data, expected.data, rtol=1e-5)
    assert not hasattr(transformer, "index_")


def test_n_neighbors_is_clamped_to_the_row_count():
    with pytest.warns(UserWarning, match="n_neighbors=9.*using 3"):
        assert NeighborsTransformer(9).fit_transform(np.eye(4)).nnz == 16


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (np.eye(20), {"metric": "cosin"}, "Did you mean 'cosine'"),
        (np.eye(20), {"recall": 1.5}, "recall"),
        (np.eye(20), {"metric_kwds": {"p": 3}}, "metric_kwds"),
        (np.eye(20, 5), {"metric": "precomputed"}, "square"),
        (-np.eye(20), {"metric": "hellinger"}, "row 0, column 0"),
        (sparse.diags([1.0] * 19 + [np.nan]), {}, "NaN at row 19, column 19"),
    ],
)
def test_invalid_input_raises_an_error_with_the_cause(X, options, message):
    with pytest.raises(ValueError, match=message):
        nearest_neighbors(X, **options)


@pytest.mark.parametrize(
    ("module", "name", "value"),
    [
        (coarse_quantizer, "_MIN_LOCAL_SEARCH_CENTROIDS", 16),
        (tuning, "estimate_scan_rate", lambda: 0),
    ],
    ids=["local_centroid_search", "local_join"],
)
def test_ivf_paths_for_large_data_keep_high_recall(module, name, value, monkeypatch):
    monkeypatch.setattr(module, name, value)
    X = make_low_rank(60_000, 20, rank=5)
    result = nearest_neighbors(X, recall=0.98, random_state=0)
    expected = KDTree(X).query(X[:1000], 15)[1]
    assert (result.indices[:1000, 1:, None] == expected[:, None]).any(axis=2).mean() > 0.97
