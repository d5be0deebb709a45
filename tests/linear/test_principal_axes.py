import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist

from lowdim.linear.products import compute_squared_distances, multiply_matrices
from lowdim.linear.randomized_pca import compute_principal_axes


@pytest.mark.parametrize("shape", [(1, 1, 1), (7, 33, 65), (300, 100, 31)])
def test_products_match_numpy_and_are_batch_invariant(shape):
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=shape[:2]), rng.normal(size=shape[1:])
    assert_allclose(multiply_matrices(left, right), left @ right, atol=1e-4)
    assert_allclose(compute_squared_distances(left, right.T), cdist(left, right.T) ** 2, rtol=1e-5)
    assert_array_equal(multiply_matrices(left[-1:], right), multiply_matrices(left, right)[-1:])


@pytest.mark.parametrize("count", [12, 60])
def test_axes_are_the_singular_vectors(count):
    rng = np.random.default_rng(0)
    X = (rng.normal(size=(500, 60)) * 0.8 ** np.arange(60)) @ np.linalg.qr(rng.random((60, 60)))[0]
    X -= X.mean(axis=0)
    axes = compute_principal_axes(X.astype(np.float32), count, rng, n_iter=3)
    assert_allclose(np.abs(np.linalg.svd(X)[2][:5] @ axes[:, :5]), np.eye(5), atol=1e-2)
    assert_allclose(axes.T @ axes, np.eye(count), atol=1e-3)
