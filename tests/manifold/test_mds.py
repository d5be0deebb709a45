import numpy as np
import pytest
from helpers import assert_equal_up_to_sign, assert_separated, make_blobs, make_low_rank
from numpy.testing import assert_allclose
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA
from sklearn.neighbors import kneighbors_graph

from lowdim import ClassicalMDS, Isomap


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_euclidean_classical_mds_matches_pca(container):
    X, X_new = np.split(make_low_rank(640, 20).astype(float), [600])
    model, reference = ClassicalMDS(4).fit(container(X)), PCA(4).fit(X)
    assert_equal_up_to_sign(model.embedding_, reference.transform(X))
    assert_equal_up_to_sign(model.transform(X_new), reference.transform(X_new))
    assert_allclose(model.eigenvalues_, reference.singular_values_**2, rtol=1e-4)


def test_landmarks_recover_a_euclidean_configuration():
    X = np.random.default_rng(0).normal(size=(500, 3))
    model = ClassicalMDS(4, metric="precomputed", n_landmarks=20).fit(distances := cdist(X, X))
    assert_allclose(cdist(model.embedding_, model.embedding_), distances, atol=1e-3)
    assert not model.embedding_[:, 3].any()


def test_classical_mds_under_manhattan_matches_precomputed_distances():
    X, y = make_blobs()
    embedding = ClassicalMDS(metric="manhattan").fit_transform(X)
    assert_separated(embedding, y)
    assert_equal_up_to_sign(
        embedding, ClassicalMDS(metric="precomputed").fit_transform(cdist(X, X, "cityblock"))
    )
    with pytest.raises(ValueError, match="all the distances"):
        ClassicalMDS(metric="precomputed").fit(kneighbors_graph(X, 5, mode="distance"))
    with pytest.raises(ValueError, match="symmetric"):
        ClassicalMDS(metric="precomputed").fit(np.triu(cdist(X, X)))


@pytest.mark.parametrize("estimator", [Isomap, ClassicalMDS])
def test_n_components_above_row_count_raises(estimator):
    with pytest.raises(ValueError, match=r"n_components=31.*n_samples=30"):
        estimator(n_components=31).fit(make_blobs(30)[0])
