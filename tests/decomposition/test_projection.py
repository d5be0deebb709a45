import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import linalg, sparse, stats
from scipy.spatial.distance import pdist
from sklearn.exceptions import DataDimensionalityWarning

from lowdim import RandomProjection
from lowdim.linear.random_projections import METHODS, draw_random_map


def get_dense_components(model):
    return sparse.csr_array(model.components_).toarray()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("column_count", [7, 64, 100, 300])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-12), ("float32", 1e-4)])
def test_transform_multiplies_by_the_components(method, column_count, dtype, tolerance):
    X = sparse.random(71, column_count, 0.3, "csr", dtype, random_state=0)
    model = RandomProjection(7, method=method, random_state=0).fit(X)
    for rows in (X, X.toarray()):
        assert_allclose(model.transform(rows), X @ get_dense_components(model).T, atol=tolerance)


@pytest.mark.parametrize("method", METHODS)
def test_components_depend_only_on_the_seed(method):
    def draw_components(X, seed):
        return get_dense_components(RandomProjection(9, method=method, random_state=seed).fit(X))

    assert_array_equal(
        draw_components(np.ones((3, 40), "f4"), 1), draw_components(sparse.eye(40), 1)
    )
    assert (draw_components(np.eye(40), 1) != draw_components(np.eye(40), 2)).any()


@pytest.mark.parametrize("method", METHODS)
def test_squared_norms_are_preserved_in_expectation(method):
    X = np.vstack([np.eye(1, 50), np.full(50, 50**-0.5)])
    squared_norms = [
        (draw_random_map(method, 50, 20, seed).apply(X) ** 2).sum(axis=1) for seed in range(500)
    ]
    assert_allclose(np.mean(squared_norms, axis=0), 1, atol=0.05)


@pytest.mark.parametrize("column_count", [12, 60])
def test_orthonormal_map_spans_a_uniformly_random_subspace(column_count):
    matrices = [draw_random_map("orthonormal", column_count, 5, seed).matrix for seed in range(300)]
    assert_allclose(matrices[0] @ matrices[0].T, np.eye(5) * column_count / 5, atol=1e-5)
    projected_fractions = [(matrix[:, 0] ** 2).sum() * 5 / column_count for matrix in matrices]
    assert (
        stats.kstest(projected_fractions, stats.beta(5 / 2, (column_count - 5) / 2).cdf).pvalue
        > 0.01
    )
    assert 0.4 < np.mean([matrix[0, 0] > 0 for matrix in matrices]) < 0.6


def test_hadamard_map_equals_rows_of_the_hadamard_matrix():
    random_map = draw_random_map("hadamard", 50, 9, 0)
    assert_allclose(
        random_map.to_matrix(),
        linalg.hadamard(64)[random_map.row_indices, :50] * random_map.weights,
    )


@pytest.mark.parametrize(("density", "nonzero_count"), [("auto", 8), (0.1, 3), (1, 30)])
def test_sparse_map_has_unit_norm_columns(density, nonzero_count):
    matrix = get_dense_components(
        RandomProjection(30, method="sparse", density=density).fit(np.eye(90))
    )
    assert_array_equal(np.count_nonzero(matrix, axis=0), nonzero_count)
    assert_allclose(np.linalg.norm(matrix, axis=0), 1)


@pytest.mark.parametrize("method", METHODS)
def test_auto_dimension_preserves_distances_of_one_hot_and_dense_rows(method):
    X = np.vstack([np.eye(60, 1500), np.random.default_rng(0).normal(size=(40, 1500))])
    Z = RandomProjection(method=method, eps=0.3, random_state=0).fit_transform(X)
    assert Z.shape[1] < 700
    assert np.abs(pdist(Z, "sqeuclidean") / pdist(X, "sqeuclidean") - 1).max() < 0.3


def test_n_components_above_n_features_raises_or_warns():
    with pytest.raises(ValueError, match=r"n_features=20.*bounds\.measured"):
        RandomProjection().fit(np.eye(20))
    with pytest.raises(ValueError, match="does not allow"):
        RandomProjection(21, method="orthonormal").fit(np.eye(20))
    with pytest.warns(DataDimensionalityWarning):
        assert RandomProjection(21).fit_transform(np.eye(20)).shape == (20, 21)


def test_overflow_raises():
    with pytest.raises(ValueError, match="overflow float32"):
        RandomProjection(9, random_state=0).fit_transform(np.full((2, 900), 3e38, np.float32))


def test_large_orthonormal_map_has_orthogonal_rows():
    matrix = draw_random_map("orthonormal", 2500, 300, 0).matrix.astype(float)
    assert_allclose(matrix @ matrix.T * (300 / 2500), np.eye(300), atol=2e-6)


def test_auto_density_adds_nonzeros_for_small_eps():
    X = sparse.eye(50, 8000, format="csr")
    model = RandomProjection(method="sparse", eps=0.1, random_state=0).fit(X)
    column_counts = model.components_.getnnz(axis=0)
    assert set(column_counts) == {np.ceil(model.n_components_ * 0.1 / 8)}
    assert column_counts[0] > 8
