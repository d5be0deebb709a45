"""The recall of atypical groups of rows, which the mean recall over all rows does not show."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist

from benchmarks.inputs import generate_embeddings
from lowdim import UMAP, NeighborIndex, nearest_neighbors
from lowdim.neighbors.dataset import IndexedDataset
from lowdim.neighbors.ivf import coarse_quantizer, subindex
from lowdim.neighbors.ivf.index import IVFIndex

ROW_COUNT, GROUP_SIZE = 12_000, 60


def make_clusters(rng, row_count=ROW_COUNT, column_count=160):
    """Return rows that vary in 12 columns, so that the index applies PCA."""
    X = 0.01 * rng.normal(size=(row_count, column_count))
    centers = 4 * np.random.default_rng(0).normal(size=(30, 12))
    X[:, :12] += centers[rng.integers(30, size=row_count)] + rng.normal(size=(row_count, 12))
    return X


def add_rare_cluster(X, rng):
    X[:GROUP_SIZE, :12] = X[0, :12] + 0.01 * rng.normal(size=(GROUP_SIZE, 12))
    X[:GROUP_SIZE, 100:110] += 0.3 * rng.normal(size=(GROUP_SIZE, 10))


def add_diffuse_cluster(X, rng):
    """Add rows that are nearest to each other after PCA, but nearer to other rows before it."""
    X[:GROUP_SIZE, :12] = X[0, :12]
    X[:GROUP_SIZE, 60:] += 0.5 * rng.normal(size=(GROUP_SIZE, 100))


def add_marker_columns(X, rng):
    """Add twelve groups that span all clusters, each with its own marker columns."""
    for group in range(12):
        X[group:240:12, 20 + 10 * group : 30 + 10 * group] += 2


def add_near_duplicates(X, rng):
    X[:GROUP_SIZE] = X[0] + 1e-4 * rng.normal(size=(GROUP_SIZE, X.shape[1]))


def add_isolated_rows(X, rng):
    X[:GROUP_SIZE] = 4 * rng.normal(size=(GROUP_SIZE, X.shape[1]))


def compute_recall(X, queries, indices, metric="euclidean"):
    distances = cdist(queries, X, metric)
    radii = np.sort(distances, axis=1)[:, indices.shape[1] - 1, None]
    return np.mean(np.take_along_axis(distances, indices, axis=1) <= radii * (1 + 1e-6))


@pytest.fixture
def distance_counts(monkeypatch):
    """Record how many exact distances each call computes."""
    counts, compute_distances = [], IndexedDataset.compute_distances

    def count_and_compute(self, queries, offsets, positions):
        counts.append(len(positions))
        return compute_distances(self, queries, offsets, positions)

    monkeypatch.setattr(IndexedDataset, "compute_distances", count_and_compute)
    return counts


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
@pytest.mark.parametrize(
    "add_group",
    [
        add_rare_cluster,
        add_diffuse_cluster,
        add_marker_columns,
        add_near_duplicates,
        add_isolated_rows,
    ],
)
def test_rare_group_has_high_recall(add_group, metric):
    X = make_clusters(rng := np.random.default_rng(0))
    add_group(X, rng)
    index, group = NeighborIndex(metric=metric, random_state=0).fit(X), X[:GROUP_SIZE]
    assert compute_recall(X, group, index.query().indices[:GROUP_SIZE], metric) > 0.9
    assert compute_recall(X, group, index.query(group).indices, metric) > 0.9


def test_background_noise_in_small_lists_has_high_recall():
    X = make_clusters(rng := np.random.default_rng(0), 30_000, 40)
    X[:300] = 4 * rng.normal(size=(300, 40))
    indices = nearest_neighbors(X, recall=0.97, random_state=0).indices
    assert compute_recall(X, X[:300], indices[:300]) > 0.93


def test_umap_graph_links_true_neighbors_in_rare_cluster():
    X = make_clusters(rng := np.random.default_rng(0))
    add_rare_cluster(X, rng)
    edges = UMAP(transform_mode="graph", random_state=0).fit_transform(X)[:GROUP_SIZE].toarray()
    expected = np.argsort(cdist(X[:GROUP_SIZE], X))[:, 1:15]
    assert (np.take_along_axis(edges, expected, axis=1) > 0).mean() > 0.95


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_out_of_distribution_queries_meet_recall_in_any_batch(metric):
    X = make_clusters(rng := np.random.default_rng(0))
    queries = make_clusters(rng, 120)
    queries[:40, 100:110] += 10 * rng.normal(size=(40, 10))
    queries[40:80, :12] = 10 * rng.normal(size=(40, 12))
    index = NeighborIndex(metric=metric, recall=0.99, random_state=0).fit(X)
    indices = index.query(queries).indices
    for rows in (slice(0, 40), slice(40, 80)):
        assert compute_recall(X, queries[rows], indices[rows], metric) > 0.97
    assert_array_equal([index.query(row[None]).indices[0] for row in queries[::8]], indices[::8])


@pytest.mark.parametrize("column_count", [3, 24])
def test_large_group_below_float32_resolution_is_not_searched_pairwise(
    column_count, distance_counts
):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(18_000, 3)) @ rng.normal(size=(3, column_count))
    X[:6000] = 5 + 1e-8 * rng.normal(size=(6000, column_count))
    indices = nearest_neighbors(X, random_state=0).indices
    assert compute_recall(X, X[:200], indices[:200]) > 0.9
    assert sum(distance_counts) < 6000**2 / 10


def test_list_that_contains_distant_outliers_is_still_probed():
    X = make_clusters(rng := np.random.default_rng(0), column_count=24)
    X[:5] = 1e4 * rng.normal(size=(5, 24))
    index = NeighborIndex(recall=0.95, random_state=0).fit(X)
    assert (index.query(X).distances[:, 0] > 0).sum() < 5  # Each row's nearest is itself.


def test_large_noisy_group_does_not_lower_the_recall_of_other_rows():
    X = make_clusters(rng := np.random.default_rng(0), 40_000, 120)
    X[:15_000] = X[0] + 1e-4 * rng.normal(size=(15_000, 120))
    indices = nearest_neighbors(X, random_state=0).indices
    for rows in (slice(0, 100), slice(-100, None)):
        assert compute_recall(X, X[rows], indices[rows]) > 0.93


def test_local_centroid_search_finds_small_distant_clusters(monkeypatch):
    monkeypatch.setattr(coarse_quantizer, "_MIN_LOCAL_SEARCH_CENTROIDS", 16)
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60_000, 4)) @ rng.normal(size=(4, 20))
    X[:600] = np.repeat(100 * rng.normal(size=(50, 20)), 12, axis=0) + rng.normal(size=(600, 20))
    indices = nearest_neighbors(X, 10, recall=0.98, random_state=0).indices
    assert compute_recall(X, X[:600:4], indices[:600:4]) > 0.95


@pytest.mark.parametrize("k", [3, 90])
def test_small_distant_clusters_have_high_recall_for_any_neighbor_count(k):
    X = make_clusters(rng := np.random.default_rng(0), 30_000, 40)
    X[:200] = np.repeat(100 * rng.normal(size=(10, 40)), 20, axis=0) + rng.normal(size=(200, 40))
    assert compute_recall(X, X[:200], nearest_neighbors(X, k, random_state=0).indices[:200]) > 0.9


@pytest.mark.parametrize("metric", ["euclidean", "cityblock"])
@pytest.mark.parametrize("case", ["near-duplicates", "timestamp", "partial timestamp"])
def test_sparse_search_is_exact_where_its_sums_cancel(case, metric):
    rng = np.random.default_rng(0)
    X = rng.random((1300, 300)) * (rng.random((1300, 300)) < 0.05)
    if case == "near-duplicates":
        X[:100] = X[0] * (1 + 1e-9 * rng.normal(size=(100, 300)))
    else:
        X[: len(X) if case == "timestamp" else 1200, 0] += 1.7e9
    index = NeighborIndex(metric=metric, random_state=0).fit(sparse.csr_matrix(X))
    assert compute_recall(X, X[:100], index.query().indices[:100], metric) == 1
    assert compute_recall(X, X[-200:], index.query(X[-200:]).indices, metric) == 1


def make_manifold(rng, row_count, column_count):
    """Return rows near a curved 6-dimensional manifold, which the index quantizes."""
    X = np.tanh(rng.normal(size=(row_count, 6)) @ rng.normal(size=(6, column_count)) / 2)
    return X + 0.003 * rng.normal(size=X.shape)


@pytest.mark.parametrize("seed", [3, 4, 11])
def test_near_duplicates_with_coincident_centroids_have_high_recall(seed):
    X = make_manifold(rng := np.random.default_rng(seed), 30_000, 48)
    X[:500] = X[0] + 1e-4 * rng.normal(size=(500, 48))
    indices = nearest_neighbors(X, random_state=0).indices
    assert compute_recall(X, X[:500:10], indices[:500:10]) > 0.95


@pytest.mark.parametrize("noise", [3e-3, 1e-2])
def test_near_duplicates_within_quantization_error_have_high_recall(noise):
    X = make_manifold(rng := np.random.default_rng(0), 30_000, 48)
    groups = X[:80].reshape(2, 40, 48)
    groups[:] = groups[:, :1] + noise * rng.normal(size=groups.shape)
    indices = nearest_neighbors(X, random_state=0).indices
    for rows in (slice(0, 40), slice(40, 80)):
        assert compute_recall(X, X[rows], indices[rows]) > 0.93


def test_outliers_scattered_over_distant_lists_have_high_recall():
    X = make_manifold(rng := np.random.default_rng(3), 30_000, 150)
    X[:100, -6:] += 4 * rng.exponential(size=(100, 6))
    X[100:700] = X[100]  # A rare cluster, which widens the calibration sample.
    X[100:700, :8] += rng.normal(size=(600, 8))
    indices = nearest_neighbors(X, metric="cosine", random_state=0).indices
    assert compute_recall(X, X[:100], indices[:100], "cosine") > 0.95


def test_many_small_groups_below_float32_resolution_need_no_exact_search(monkeypatch):
    rng = np.random.default_rng(0)
    X = np.repeat(rng.normal(size=(400, 64)), 30, axis=0) + 1e-7 * rng.normal(size=(12_000, 64))
    query_counts, search_exact = [], IVFIndex.search_exact

    def count_and_search(self, queries, *arguments):
        query_counts.append(len(queries))
        return search_exact(self, queries, *arguments)

    monkeypatch.setattr(IVFIndex, "search_exact", count_and_search)
    indices = nearest_neighbors(X, random_state=0).indices
    assert compute_recall(X, X[::60], indices[::60]) > 0.99
    assert sum(query_counts) < len(X) / 10


def test_subindex_is_not_skipped_for_lack_of_memory(monkeypatch):
    X = make_clusters(rng := np.random.default_rng(0), column_count=24)
    X[:1000] = X[0] + 1e-8 * rng.normal(size=(1000, 24))
    monkeypatch.setattr(subindex, "estimate_subindex_memory", lambda *_: 1 << 50)
    with pytest.raises(MemoryError, match="1,000 near-duplicates"):
        nearest_neighbors(X, random_state=0)


@pytest.mark.parametrize("spread", [0.01, 0.5, 1.5, 4])
def test_rare_cluster_of_any_variance_has_high_recall_under_centroid_biases(spread):
    rng = np.random.default_rng(0)
    topics = rng.normal(size=(1000, 48))
    X = topics[rng.integers(1000, size=20_000)] + 0.8 * rng.normal(size=(20_000, 48))
    X[:200] = 1.5 * topics[0] + spread * rng.normal(size=(200, 48))
    index = NeighborIndex(random_state=0).fit(X)
    assert index._searcher.index.quantizer._biases.any()
    indices = index.query().indices
    assert compute_recall(X, X[:200], indices[:200]) > 0.9
    assert compute_recall(X, X[-200:], indices[-200:]) > 0.97


def test_outliers_among_embeddings_with_concentrated_radii_have_high_recall():
    X = generate_embeddings(12_000, 256)
    X[:GROUP_SIZE] = np.random.default_rng(0).normal(size=(GROUP_SIZE, 256))
    graph = UMAP(metric="cosine", transform_mode="graph", random_state=0).fit_transform(X)
    expected = np.argsort(cdist(X[:GROUP_SIZE], X, "cosine"))[:, 1:15]
    assert (np.take_along_axis(graph[:GROUP_SIZE].toarray(), expected, axis=1) > 0).mean() > 0.95
