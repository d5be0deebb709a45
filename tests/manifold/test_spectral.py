import numpy as np
import pytest
from helpers import assert_separated, compute_accuracy, make_blobs, make_low_rank
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, stats
from scipy.spatial.distance import cdist
from sklearn import manifold
from sklearn.exceptions import ConvergenceWarning

from lowdim import SpectralEmbedding
from lowdim.graph import eigenvectors

X = make_low_rank(1100, 12, rank=3).astype(float)[:1000]


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"affinity": "nearest_neighbors", "n_neighbors": 12}, X),
        ({"affinity": "rbf", "gamma": 1.0}, X),
        ({"affinity": "precomputed"}, np.exp(-cdist(X, X))),
        ({"affinity": "precomputed_nearest_neighbors", "n_neighbors": 12}, cdist(X, X)),
    ],
)
def test_subspace_matches_scikit_learn(options, rows):
    actual = SpectralEmbedding(3, random_state=0, **options).fit_transform(rows)
    expected = manifold.SpectralEmbedding(3, random_state=0, **options).fit_transform(rows)
    assert linalg.subspace_angles(actual, expected).max() < 0.01


@pytest.mark.parametrize("affinity", ["nearest_neighbors", "heat", "rbf"])
def test_transform_of_perturbed_rows_matches_the_fit(affinity):
    model = SpectralEmbedding(affinity=affinity, random_state=0).fit(X)
    assert_allclose(
        model.transform(X[:100] + 1e-6), model.embedding_[:100], atol=0.4 * model.embedding_.std()
    )


def test_nystrom_extends_a_precomputed_eigenvector_exactly():
    weights = np.exp(-cdist(X, X))
    model = SpectralEmbedding(affinity="precomputed", eigen_tol=1e-5).fit(weights)
    extended = model.transform(weights - np.eye(1000))
    assert_allclose(extended, model.embedding_, atol=1e-3 * model.embedding_.std())


def test_first_eigenvector_is_monotonic_along_a_curve():
    t = np.random.default_rng(0).permutation(20_000) / 20_000
    embedding = SpectralEmbedding(1, n_neighbors=5).fit_transform(
        np.column_stack([t, np.sin(9 * t)])
    )
    assert abs(stats.spearmanr(embedding[:, 0], t).statistic) > 0.9999


def test_connected_components_keep_their_extent_and_are_reproducible():
    (rows, y), (X_new, y_new) = make_blobs(600), make_blobs(60, 1)
    model = SpectralEmbedding(random_state=0).fit(rows)
    assert_separated(embedding := model.embedding_, y)
    assert compute_accuracy(embedding, y, model.transform(X_new), y_new) == 1
    assert embedding[y == 0].std(axis=0).min() > 0.05 * embedding.std()
    blocks = np.kron(np.eye(5), np.ones((3, 3)))
    embeddings = [
        SpectralEmbedding(affinity="precomputed", random_state=0).fit_transform(blocks)
        for _ in range(2)
    ]
    assert_array_equal(*embeddings)
    assert_separated(embeddings[0], np.arange(15) // 3)


def test_iteration_limit_raises_a_convergence_warning(monkeypatch):
    monkeypatch.setattr(eigenvectors, "_MAX_PRODUCTS", 1)
    with pytest.warns(ConvergenceWarning):
        SpectralEmbedding().fit(X)
