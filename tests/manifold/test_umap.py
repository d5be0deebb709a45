"""UMAP's embeddings, and what each parameter does to them."""

import numpy as np
import pytest
from helpers import assert_separated, compute_accuracy, make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial import KDTree, procrustes
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.manifold import trustworthiness

from lowdim import UMAP, find_ab_params

pytestmark = pytest.mark.usefixtures("device")
DIGITS, LABELS = load_digits(return_X_y=True)


def embed_rows(X=DIGITS, **params):
    return UMAP(**{"random_state": 0, **params}).fit_transform(X)


def compute_neighbor_distance(embedding):
    return np.median(KDTree(embedding).query(embedding, 6)[0][:, -1])


@pytest.mark.parametrize("init", ["auto", "spectral", "pca", "random"])
def test_each_initialization_separates_digits(init, small_and_large_paths):
    embedding = embed_rows(init=init)
    assert trustworthiness(DIGITS, embedding) > 0.98
    assert_separated(embedding, LABELS)


@pytest.mark.parametrize(("n_components", "min_score"), [(1, 0.95), (3, 0.985), (20, 0.99)])
def test_embedding_is_trustworthy_for_any_n_components(n_components, min_score):
    embedding = embed_rows(n_components=n_components)
    assert embedding.shape == (len(DIGITS), n_components)
    assert trustworthiness(DIGITS, embedding) > min_score


def test_default_initialization_preserves_cluster_distances(small_and_large_paths):
    rng = np.random.default_rng(0)
    centers = np.cumsum(rng.normal(size=(10, 2)), axis=0) @ rng.normal(size=(2, 30)) * 10
    y = np.arange(1500) % 10
    embedding = embed_rows(centers[y] + rng.normal(size=(1500, 30)))
    embedded_centers = np.array([embedding[y == c].mean(axis=0) for c in range(10)])
    assert spearmanr(pdist(centers), pdist(embedded_centers)).statistic > 0.7


@pytest.mark.parametrize("seed", range(3))
def test_closed_curve_is_embedded_without_crossings(seed):
    angles = np.linspace(0, 2 * np.pi, 300, endpoint=False)
    X = np.exp(4 * np.cos(angles[:, None] - np.linspace(0, 2 * np.pi, 60, endpoint=False)))
    embedding = embed_rows(X, random_state=seed)
    embedding -= embedding.mean(axis=0)
    angle_steps = np.diff(np.unwrap(np.arctan2(embedding[::10, 1], embedding[::10, 0])))
    assert (angle_steps > 0).all() or (angle_steps < 0).all()


def test_zero_epochs_return_the_initialization():
    expected = PCA(2).fit_transform(DIGITS)
    assert procrustes(expected, embed_rows(init="pca", n_epochs=0))[2] < 0.01
    assert procrustes(expected, embed_rows(init=expected, n_epochs=0))[2] < 0.01


def test_array_init_determines_the_orientation():
    first = embed_rows()
    assert procrustes(first, embed_rows(init=first, random_state=1))[2] < 0.2
    assert np.corrcoef(first[:, 0], embed_rows(init=-first)[:, 0])[0, 1] < -0.8


def test_min_dist_increases_neighbor_distances():
    distances = [compute_neighbor_distance(embed_rows(min_dist=d)) for d in (0, 0.1, 0.5, 0.99)]
    assert (np.diff(distances) > 0).all()
    assert distances[-1] > 3 * distances[0]


def test_spread_is_the_scale_of_the_embedding():
    assert_allclose(embed_rows(spread=4, min_dist=0.4).std(), 4 * embed_rows().std(), rtol=0.05)


def test_a_and_b_replace_min_dist():
    a, b = find_ab_params(1.0, 0.6)
    assert_array_equal(embed_rows(a=a, b=b), embed_rows(min_dist=0.6))


@pytest.mark.parametrize(
    ("name", "values"), [("repulsion_strength", (0.2, 1, 5)), ("negative_sample_rate", (1, 5, 25))]
)
def test_more_repulsion_spreads_points(name, values):
    distances = [compute_neighbor_distance(embed_rows(**{name: value})) for value in values]
    assert (np.diff(distances) > 0).all()


@pytest.mark.parametrize(
    ("name", "values"), [("n_epochs", (0, 10, 200)), ("learning_rate", (0.001, 0.01, 1))]
)
def test_more_optimization_raises_trustworthiness(name, values):
    scores = [trustworthiness(DIGITS, embed_rows(init="pca", **{name: value})) for value in values]
    assert (np.diff(scores) > 0.005).all()


def test_more_neighbors_preserve_more_global_structure():
    X = np.random.default_rng(0).random((800, 3)) * [3, 2, 0.5]
    embeddings = [embed_rows(X, n_neighbors=k, init="random") for k in (3, 100)]
    narrow_correlation, wide_correlation = (
        spearmanr(pdist(X), pdist(embedding)).statistic for embedding in embeddings
    )
    assert narrow_correlation + 0.1 < wide_correlation


def test_transformed_digits_are_nearest_to_their_class(small_and_large_paths):
    order = np.random.default_rng(0).permutation(len(DIGITS))
    train, test = order[:1400], order[1400:]
    model = UMAP(random_state=0).fit(DIGITS[train])
    transformed = model.transform(DIGITS[test])
    assert compute_accuracy(model.embedding_, LABELS[train], transformed, LABELS[test]) > 0.96


def test_transformed_rows_match_the_radius_of_their_cluster(small_and_large_paths):
    (X, y), (X_new, y_new) = make_blobs(900), make_blobs(600, seed=1)
    model = UMAP(random_state=0).fit(X)
    centers = np.array([model.embedding_[y == c].mean(axis=0) for c in range(3)])
    training_radii = np.linalg.norm(model.embedding_ - centers[y], axis=1)
    query_radii = np.linalg.norm(model.transform(X_new) - centers[y_new], axis=1)
    assert 0.5 < np.median(query_radii) / np.median(training_radii) < 1.25


@pytest.mark.parametrize("unique", [False, True])
def test_duplicates_stay_together_and_do_not_move_other_rows(unique, small_and_large_paths):
    X, _ = make_blobs(600)
    source_rows = np.concatenate([np.arange(600), np.arange(3000) % 7])
    model = UMAP(unique=unique, random_state=0).fit(X[source_rows])
    embedding = model.embedding_
    assert_array_equal(embedding[:600], embed_rows(X))
    assert np.linalg.norm(embedding - embedding[source_rows], axis=1).max() < 0.1
    assert len(np.unique(embedding, axis=0)) == (600 if unique else 3600)
    assert model.graph_.shape == (3600, 3600)
    assert (model.graph_ != model.graph_.T).nnz == 0
    assert_array_equal(model.transform(X[source_rows]), embedding[source_rows])


@pytest.mark.parametrize("n_components", [2, 5])
@pytest.mark.parametrize("row_count", [1, 2, 3, 6])
@pytest.mark.parametrize("init", ["auto", "spectral", "pca"])
def test_fewer_rows_than_neighbors_warn_and_embed(row_count, n_components, init):
    with pytest.warns(UserWarning, match=f"n_neighbors=15 is too many for n_samples={row_count}"):
        model = UMAP(n_components=n_components, init=init).fit(make_blobs(row_count)[0])
    assert len(np.unique(model.embedding_, axis=0)) == row_count
    assert np.isfinite(model.embedding_).all()
    assert np.isfinite(model.transform(make_blobs(4, seed=1)[0])).all()


@pytest.mark.parametrize(
    "params",
    [
        {"n_neighbors": 1},
        {"n_neighbors": 2.5},
        {"n_components": 0},
        {"min_dist": -1},
        {"min_dist": 2},
        {"spread": 0},
        {"a": 1.0},
        {"n_epochs": -1},
        {"learning_rate": np.nan},
        {"repulsion_strength": -1},
        {"negative_sample_rate": "5"},
        {"set_op_mix_ratio": 1.5},
        {"local_connectivity": -1},
        {"init": "unknown"},
        {"init": np.zeros((3, 2))},
        {"metric": "unknown"},
        {"n_jobs": 0},
        {"random_state": "seed"},
    ],
    ids=str,
)
def test_invalid_parameter_is_named_in_the_error(params):
    with pytest.raises(ValueError, match=rf"\b{next(iter(params))}\b"):
        embed_rows(make_blobs()[0], **params)


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize("metric", ["cosine", "manhattan", "correlation", "inner_product"])
@pytest.mark.parametrize("init", ["auto", "pca"])
def test_clusters_separate_under_other_metrics_and_sparse_input(
    container, metric, init, small_and_large_paths
):
    (X, y), (X_new, y_new) = make_blobs(900), make_blobs(60, 1)
    model = UMAP(metric=metric, init=init, random_state=0).fit(container(X))
    assert_separated(model.embedding_, y)
    for query_container in (np.array, sparse.csr_matrix):
        transformed = model.transform(query_container(X_new))
        assert compute_accuracy(model.embedding_, y, transformed, y_new) > 0.95
        assert_array_equal(model.transform(query_container(X[:9])), model.embedding_[:9])


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_precomputed_distances_give_the_graph_of_the_rows(container):
    (X, y), (X_new, y_new) = make_blobs(120), make_blobs(30, 1)
    model = UMAP(metric="precomputed", random_state=0).fit(container(cdist(X, X)))
    assert abs(model.graph_ - UMAP().fit(X).graph_).max() < 1e-3
    transformed = model.transform(container(cdist(X_new, X)))
    assert compute_accuracy(model.embedding_, y, transformed, y_new) > 0.95
