import numpy as np
import pytest
from helpers import assert_equal_up_to_sign, make_blobs, make_low_rank
from numpy.testing import assert_allclose
from scipy import stats
from scipy.sparse.csgraph import minimum_spanning_tree
from scipy.spatial.distance import cdist
from sklearn import manifold
from sklearn.datasets import make_swiss_roll
from sklearn.neighbors import kneighbors_graph

from lowdim import Isomap


@pytest.mark.parametrize(
    "options",
    [{"n_neighbors": 8}, {"n_neighbors": 8, "p": 1}, {"n_neighbors": None, "radius": 4.0}],
)
def test_isomap_matches_scikit_learn(options):
    X, X_new = np.split(make_swiss_roll(950, random_state=0)[0], [900])
    model, reference = (
        estimator(n_components=3, **options).fit(X) for estimator in (Isomap, manifold.Isomap)
    )
    assert_allclose(model.dist_matrix_, reference.dist_matrix_, rtol=1e-5, atol=1e-6)
    assert_equal_up_to_sign(model.embedding_, reference.embedding_)
    assert_equal_up_to_sign(model.transform(X_new), reference.transform(X_new))
    assert model.reconstruction_error() == pytest.approx(reference.reconstruction_error(), rel=0.01)


@pytest.mark.parametrize(
    ("row_count", "noise"), [(1000, 0.5), (600, 0), (2000, 0.6), (12_000, 0.4)]
)
def test_isomap_unrolls_swiss_rolls(row_count, noise):
    X, angle = make_swiss_roll(row_count, noise=noise, random_state=0)
    model = Isomap().fit(X)
    assert abs(stats.spearmanr(model.embedding_[:, 0], angle).statistic) > 0.99
    assert model.residual_variance_[1] < min(0.01, model.residual_variance_[0] / 2)
    assert model.dist_matrix_.shape == (row_count, row_count if row_count <= 10_000 else 512)


def test_fifteen_neighbors_short_circuit_a_noisy_swiss_roll():
    X = make_swiss_roll(1000, noise=0.5, random_state=0)[0]
    assert Isomap(n_neighbors=15).fit(X).residual_variance_[1] > 0.02


def test_residual_variance_matches_its_formula():
    model = Isomap(n_neighbors=6, n_components=3).fit(make_low_rank(200, 10, rank=3))
    embeddings = (model.embedding_[:, :d] for d in (1, 2, 3))
    expected = [
        1 - np.corrcoef(cdist(embedding, embedding).ravel(), model.dist_matrix_.ravel())[0, 1] ** 2
        for embedding in embeddings
    ]
    assert_allclose(model.residual_variance_, expected, atol=1e-6)


@pytest.mark.parametrize("cluster_count", [3, 40])
def test_connected_components_are_joined_by_their_shortest_edges(cluster_count):
    rng = np.random.default_rng(0)
    X = np.repeat(100 * rng.normal(size=(cluster_count, 4)), 8, axis=0) + rng.normal(
        size=(8 * cluster_count, 4)
    )
    with pytest.warns(UserWarning, match=f"{cluster_count} connected components"):
        paths = Isomap(n_neighbors=5).fit(X).dist_matrix_
    assert (paths >= cdist(X, X) * (1 - 1e-5)).all()
    tree = minimum_spanning_tree(cdist(X, X)).tocoo()
    assert_allclose(paths[tree.row, tree.col], tree.data, rtol=1e-5)


def test_isomap_accepts_dense_and_sparse_distances():
    X = make_swiss_roll(400, random_state=0)[0]
    expected = Isomap(n_neighbors=8).fit_transform(X)
    for distances in (cdist(X, X), kneighbors_graph(X, 9, mode="distance")):
        assert_equal_up_to_sign(
            Isomap(n_neighbors=8, metric="precomputed").fit_transform(distances), expected
        )
    with pytest.raises(ValueError, match="no distance between"):
        Isomap(metric="precomputed").fit(kneighbors_graph(make_blobs()[0], 5, mode="distance"))
