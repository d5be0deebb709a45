import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn import decomposition

from lowdim import PCA
from lowdim._core.microkernels import has_fast_int8
from lowdim.decomposition import pca
from lowdim.linear.integer_scatter import compute_integer_scatter

pytestmark = pytest.mark.usefixtures("device")


def make_matrix_with_spectrum(row_count, column_count, singular_values, seed=0):
    """Return a centered matrix with these singular values, and its principal axes."""
    rng = np.random.default_rng(seed)
    scores = rng.normal(size=(row_count, len(singular_values)))
    axes = np.linalg.qr(rng.normal(size=(column_count, len(singular_values))))[0].T
    return np.linalg.qr(scores - scores.mean(axis=0))[0] * singular_values @ axes, axes


def make_decaying_matrix(row_count, column_count):
    singular_values = 50 / np.arange(1, min(row_count - 1, column_count) + 1)
    return make_matrix_with_spectrum(row_count, column_count, singular_values)[0] + 3


def assert_same_model(actual, expected, tolerance):
    assert actual.n_components_ == expected.n_components_
    for name in ("explained_variance_", "explained_variance_ratio_", "singular_values_", "mean_"):
        assert_allclose(
            getattr(actual, name), getattr(expected, name), rtol=tolerance, err_msg=name
        )
    assert_allclose(actual.noise_variance_, expected.noise_variance_, rtol=tolerance)
    assert_allclose(actual.components_, expected.components_, atol=tolerance)


@pytest.mark.parametrize("shape", [(900, 200), (200, 900)], ids=["tall", "wide"])
@pytest.mark.parametrize("solver", ["full", "arpack"])
@pytest.mark.parametrize("constructor", [np.array, sparse.csr_array])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float64", 1e-6), ("float32", 3e-4)])
@pytest.mark.parametrize("n_components", [7, 0.99])
def test_fit_and_transform_match_scikit_learn(
    shape, solver, constructor, dtype, tolerance, n_components
):
    X = make_decaying_matrix(*shape).astype(dtype)
    actual = PCA(n_components, svd_solver=solver, whiten=True, random_state=0).fit(constructor(X))
    expected = decomposition.PCA(n_components, svd_solver="full", whiten=True).fit(X.astype(float))
    assert_same_model(actual, expected, tolerance)
    Z = actual.transform(constructor(X))
    assert Z.dtype == dtype
    assert_allclose(Z, expected.transform(X), atol=30 * tolerance)
    assert_allclose(actual.inverse_transform(Z), expected.inverse_transform(Z), atol=tolerance)


@pytest.mark.parametrize("shape", [(1500, 700), (700, 1500)])
def test_sparse_input_is_centered(shape):
    X = sparse.random(*shape, 0.02, "csr", random_state=0) @ sparse.diags(
        np.arange(1, shape[1] + 1) ** -0.5
    )
    expected = decomposition.PCA(5, svd_solver="full").fit(X.toarray())
    assert_same_model(PCA(5, random_state=0).fit(X), expected, 1e-6)


def test_randomized_solver_recovers_well_separated_components():
    X = make_decaying_matrix(500, 120)
    actual = PCA(4, svd_solver="randomized", random_state=0).fit(X)
    assert_same_model(actual, decomposition.PCA(4, svd_solver="full").fit(X), 1e-4)


def test_lanczos_recovers_the_multiplicity_of_a_singular_value():
    singular_values = np.r_[np.full(24, 5.0), np.full(100, 1.0), np.full(100, 0.5)]
    X, _ = make_matrix_with_spectrum(600, 400, singular_values)
    model = PCA(30, svd_solver="arpack", random_state=0).fit(X)
    assert_allclose(model.singular_values_, singular_values[:30], rtol=1e-6)


@pytest.mark.parametrize("shape", [(2000, 12), (13, 300)])
@pytest.mark.parametrize("n_components", [10, 12])
@pytest.mark.parametrize(("dtype", "decades"), [("float64", 11), ("float32", 4)])
def test_small_singular_values_retain_relative_accuracy(shape, n_components, dtype, decades):
    singular_values = np.logspace(0, -decades, 12)
    X, axes = make_matrix_with_spectrum(*shape, singular_values)
    model = PCA(n_components, whiten=True).fit(X := X.astype(dtype))
    assert_allclose(model.singular_values_, singular_values[:n_components], rtol=1e-3)
    assert_allclose(
        np.abs(model.components_ @ axes[:n_components].T), np.eye(n_components), atol=1e-3
    )
    assert_allclose(np.cov(model.transform(X).T), np.eye(n_components), atol=1e-2)


@pytest.mark.parametrize("shape", [(400, 200), (200, 400)])
@pytest.mark.parametrize("solver", ["full", "arpack", "randomized"])
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_components_beyond_the_rank_are_orthonormal_and_not_whitened(shape, solver, dtype):
    X = make_matrix_with_spectrum(*shape, [3.0, 2.0, 1.0])[0].astype(dtype)
    model = PCA(6, whiten=True, svd_solver=solver, random_state=0).fit(X)
    assert_allclose(model.components_ @ model.components_.T, np.eye(6), atol=1e-5)
    assert_allclose(model.transform(X).std(axis=0, ddof=1), [1, 1, 1, 0, 0, 0], atol=1e-4)


@pytest.mark.parametrize("shape", [(60, 9), (9, 60), (2, 5), (1, 3), (5, 1)])
def test_all_components_reconstruct_the_input(shape):
    X = np.random.default_rng(0).normal(size=shape)
    model = PCA().fit(X)
    assert_allclose(model.components_ @ model.components_.T, np.eye(min(shape)), atol=1e-12)
    assert_allclose(model.inverse_transform(model.transform(X)), X, atol=1e-12)


@pytest.mark.parametrize("constructor", [np.array, sparse.csr_array])
@pytest.mark.parametrize("solver", ["full", "arpack"])
@pytest.mark.parametrize(
    ("dtype", "offset", "scale"),
    [("f4", 1e5, 1), ("f8", 1e12, 1), ("f4", 0, 1e30), ("f8", 0, 1e-200), ("f8", 0, 1e200)],
)
def test_whitened_output_is_invariant_to_translation_and_scale(
    constructor, solver, dtype, offset, scale
):
    X = np.round(make_blobs()[0] * 8)
    expected = decomposition.PCA(3, whiten=True, svd_solver="full").fit_transform(X)
    shifted = constructor(((X + offset) * scale).astype(dtype))
    Z = PCA(3, whiten=True, svd_solver=solver).fit_transform(shifted)
    assert_allclose(Z, expected, atol=2e-3)


@pytest.mark.parametrize("shape", [(300, 20), (30, 50)])
@pytest.mark.parametrize("constructor", [np.array, sparse.csr_array])
@pytest.mark.parametrize("n_components", [5, 0.9])
def test_partial_fit_matches_fit_for_any_batch_size(shape, constructor, n_components):
    X = make_decaying_matrix(*shape) + 1e6
    X, model = X[np.argsort(X[:, 0])], PCA(n_components)
    for batch in np.split(X, [1, 2, 5, 22]):
        model.partial_fit(constructor(batch))
    assert_same_model(model, decomposition.PCA(n_components, svd_solver="full").fit(X), 1e-6)


def test_partial_fit_retains_small_singular_values():
    singular_values, model = np.logspace(0, -11, 12), PCA()
    for batch in np.split(make_matrix_with_spectrum(1000, 12, singular_values)[0], 10):
        model.partial_fit(batch)
    assert_allclose(model.singular_values_, singular_values, rtol=1e-3)


def test_partial_fit_with_truncated_rank_approximates_fit(monkeypatch):
    monkeypatch.setattr(pca, "_MIN_INCREMENTAL_RANK", 20)
    X = make_decaying_matrix(600, 100)
    model = PCA(3).fit(X[:20])
    for batch in np.split(X[20:], 10):
        model.partial_fit(batch)
    assert_same_model(model, decomposition.PCA(3, svd_solver="full").fit(X), 0.02)
    assert_array_equal(model.fit(X[:50]).components_, PCA(3).fit(X[:50]).components_)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"n_components": 11}, "n_features=10. Use at most 10"),
        ({"n_components": 1.0}, "fraction of the variance"),
        ({"n_components": "mle"}, "fraction of the variance"),
        ({"svd_solver": "magic"}, "svd_solver must be"),
        ({"svd_solver": "randomized", "n_components": 0.5}, "an integer n_components"),
    ],
)
def test_invalid_parameter_raises_with_its_name(params, message):
    with pytest.raises(ValueError, match=message):
        PCA(**params).fit(make_blobs()[0])


@pytest.mark.skipif(not has_fast_int8(), reason="needs AVX2")
@pytest.mark.parametrize("shape", [(1, 96), (1301, 101), (1024, 128)])
@pytest.mark.parametrize("dtype", ["float32", "float64", "int16"])
def test_integer_scatter_is_exact_or_none(shape, dtype):
    X = np.random.default_rng(0).integers(7100, 10900, shape).astype(dtype)
    X[:, 0] = 2047 * (-1) ** np.arange(len(X))
    X[:, 0] -= np.sign(X[:, 0]) * 2 * (len(X) % 2)
    mean = X.mean(axis=0, dtype=float)
    assert_allclose(
        compute_integer_scatter(X, mean), (X - mean).T @ (X - mean), rtol=1e-12, atol=1e-5
    )
    for value in (9000.5, 30000):
        (invalid := X.astype(np.float32))[-1, -1] = value
        assert compute_integer_scatter(invalid, mean) is None


@pytest.mark.parametrize("decay", [0, 1])
def test_few_components_of_many_integer_columns_match_scikit_learn(decay):
    X = make_matrix_with_spectrum(900, 520, 3e3 / np.arange(1, 521) ** decay)[0].round() + 7
    expected = decomposition.PCA(6, svd_solver="full").fit(X)
    assert_same_model(PCA(6, svd_solver="full").fit(X), expected, 1e-6)


def test_small_mean_is_subtracted_after_the_product():
    X = make_blobs()[0] + 0.5
    expected = decomposition.PCA(4, svd_solver="full").fit_transform(X)
    assert_allclose(PCA(4).fit_transform(X), expected, atol=1e-10)


@pytest.mark.parametrize("shape", [(900, 60), (60, 900)])
def test_very_sparse_input_matches_the_dense_svd(shape):
    X = sparse.random(*shape, 0.02, "lil", random_state=0)
    X[:, 0] = 1e6 + np.random.default_rng(0).normal(size=(shape[0], 1))
    _, singular_values, axes = np.linalg.svd((rows := X.toarray()) - rows.mean(axis=0))
    model = PCA(5, svd_solver="full").fit(X.tocsr())
    assert_allclose(model.singular_values_, singular_values[:5], rtol=1e-9)
    assert_allclose(np.abs(model.components_ @ axes[:5].T), np.eye(5), atol=1e-7)
