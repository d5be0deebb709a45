import numpy as np
import pandas as pd
import pytest
from helpers import make_blobs, make_low_rank
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import parametrize_with_checks

from lowdim import KDTree, RPTree
from lowdim._core import memory

TREES = {
    "max": RPTree(8, random_state=0),
    "mean": RPTree(8, rule="mean", random_state=0),
    "kd": KDTree(8),
}
DATASETS = {
    "line": lambda rng: rng.normal(size=(500, 1)),
    "blobs": lambda rng: make_blobs(500)[0],
    "low rank": lambda rng: make_low_rank(500, 37, rank=2),
    "heavy tails": lambda rng: rng.standard_cauchy((500, 3)),
    "grid": lambda rng: rng.integers(4, size=(500, 4)),
    "mostly ones": lambda rng: rng.random((500, 20)) < 0.9,
    "constant columns": lambda rng: rng.normal(size=(500, 4)) * [0, 1, 0, 1] + 0.1,
    "duplicates": lambda rng: np.vstack([rng.normal(size=(100, 3)), np.full((5000, 3), 0.1)]),
    "large offset": lambda rng: rng.normal(size=(500, 3)) + 1e13,
    "outliers": lambda rng: rng.normal(size=(500, 3)) * np.r_[1e100, 1e17, 1e8, [1] * 497][:, None],
}


@pytest.fixture(params=TREES)
def tree(request):
    return clone(TREES[request.param])


@pytest.fixture(params=DATASETS)
def X(request):
    return DATASETS[request.param](np.random.default_rng(0))


@parametrize_with_checks([RPTree(4), KDTree(4)])
def test_scikit_learn_contract(estimator, check):
    check(estimator)


@pytest.mark.parametrize("k", [1, 20])
def test_query_agrees_with_scipy(tree, X, k):
    queries = np.vstack([X[:150], X[:150] + np.random.default_rng(1).normal(size=X[:150].shape)])
    neighbors, expected = tree.fit(X).query(queries, k), cdist(queries, X)
    assert_allclose(neighbors.distances, np.sort(expected)[:, :k], rtol=1e-6)
    assert_allclose(
        neighbors.distances, np.take_along_axis(expected, neighbors.indices, 1), rtol=1e-6
    )
    assert np.diff(np.sort(neighbors.indices)).all()
    assert neighbors.recall == 1


def test_leaf_statistics_match_the_training_rows_assigned_to_them(tree, X):
    leaves, codes = tree.fit(X).apply(X), tree.quantize(X)
    assert_array_equal(np.unique(leaves), np.flatnonzero(tree.children_left_ < 0))
    for leaf in np.unique(leaves):
        rows = X[leaves == leaf].astype(float)
        assert len(rows) == tree.n_node_samples_[leaf]
        assert len(rows) <= tree.leaf_size or (rows == rows[0]).all()
        assert_allclose(codes[leaves == leaf][0], rows.mean(axis=0), rtol=1e-11, atol=1e-12)
        assert_allclose(tree.radii_[leaf], cdist(rows, tree.means_[[leaf]]).max(), rtol=1e-6)


def test_radius_by_level_is_the_mean_radius_of_each_rows_ancestor(tree):
    X = make_blobs()[0]
    nodes, internal_nodes = tree.fit(X).apply(X), np.flatnonzero(tree.children_left_ >= 0)
    parents = np.r_[0, np.repeat(internal_nodes, 2)]
    assert len(tree.radius_by_level_) == tree.depths_.max() + 1
    for depth in range(tree.depths_.max(), -1, -1):
        nodes = np.where(tree.depths_[nodes] > depth, parents[nodes], nodes)
        node_rows = [X[nodes == node] for node in nodes]
        radii = [cdist(rows, [rows.mean(axis=0)]).max() for rows in node_rows]
        assert_allclose(tree.radius_by_level_[depth], np.mean(radii), rtol=1e-6)


def test_only_the_kd_tree_needs_a_level_for_each_axis(tree):
    X = np.vstack([np.eye(128) * t for t in np.linspace(-1, 1, 16)])
    tree.set_params(leaf_size=1).fit(X)
    levels = np.argmax(tree.radius_by_level_ < tree.radii_[0] / 2)
    assert levels > 64 if isinstance(tree, KDTree) else 0 < levels < 36


@pytest.mark.parametrize(
    ("scale", "origin"), [(1e-300, 0), (1e-25, 0), (1e25, 0), (1e300, 0), (1, 2.0**40)]
)
def test_results_are_invariant_to_scale_and_translation(tree, scale, origin):
    X = np.round(make_blobs()[0] * 4096) / 4096
    transformed = X * scale + origin
    expected, actual = tree.fit(X), clone(tree).fit(transformed)
    assert_array_equal(actual.apply(transformed), expected.apply(X))
    assert_allclose(
        actual.query(transformed).distances / scale, expected.query(X).distances, rtol=1e-6
    )


def test_extreme_float64_values_give_finite_results(tree):
    X = np.random.default_rng(0).choice([-1, 0, 1], (200, 6)) * np.finfo(float).max
    neighbors = tree.fit(X).query(X, 200)
    assert_array_equal(np.sort(neighbors.indices), np.tile(np.arange(200), (200, 1)))
    for values in (neighbors.distances, tree.quantize(X), tree.radius_by_level_):
        assert np.isfinite(values).all()


@pytest.mark.parametrize("n", [1, 2, 3000])
def test_equal_rows_make_one_leaf(tree, n):
    tree.fit(np.full((n, 3), 0.1))
    assert_array_equal(tree.radius_by_level_, [0])
    assert_array_equal(tree.quantize([[5, 5, 5]]), [[0.1] * 3])


def test_results_are_independent_of_n_jobs_dtype_and_memory_order(tree):
    X = make_low_rank(5000, 300, rank=2)
    serial = clone(tree).set_params(n_jobs=1).fit(X)
    threaded = tree.set_params(n_jobs=3).fit(np.asfortranarray(X, np.float64))
    assert_array_equal(threaded.quantize(X), serial.quantize(X))
    assert_array_equal(threaded.query(X[:600]).indices, serial.query(X[:600]).indices)


def test_different_seeds_give_different_trees():
    X = make_blobs()[0]
    first, second = (RPTree(random_state=seed).fit(X).apply(X) for seed in (0, 1))
    assert (first != second).any()


@pytest.mark.parametrize("writeable", [True, False])
def test_only_read_only_rows_are_shared(tree, writeable):
    X = make_blobs()[0]
    X.flags.writeable = writeable
    assert np.shares_memory(tree.fit(X)._training_rows, X) != writeable


def test_n_neighbors_is_clamped_to_the_row_count(tree):
    with pytest.warns(UserWarning, match="n_neighbors=15 is too many"):
        assert tree.fit(np.eye(3)).query(np.eye(3)).indices.shape == (3, 3)


def test_invalid_input_raises_a_specific_error(tree):
    X = pd.DataFrame(np.eye(3), columns=list("abc"))
    for method in (tree.apply, tree.quantize, tree.query):
        with pytest.raises(NotFittedError):
            method(X)
    tree.fit(X)
    for method in (tree.fit, tree.apply, tree.quantize, lambda rows: tree.query(rows, 1)):
        with pytest.raises(TypeError, match="needs dense rows"):
            method(sparse.csr_array(X))
        with pytest.raises(ValueError, match=r"NaN at row 0, column 1 \('b'\)"):
            method(X.replace(0, np.nan))
    with pytest.raises(ValueError, match="n_neighbors must be"):
        tree.query(X, 0)


@pytest.mark.parametrize(("name", "value"), [("leaf_size", 0), ("rule", "min"), ("n_jobs", 0)])
def test_invalid_parameter_error_names_the_parameter(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        RPTree(**{name: value}).fit(np.eye(3))


def test_jobs_over_the_memory_limit_raise_memory_error(tree, monkeypatch):
    large_X = np.broadcast_to(np.float32(0), (10**8, 3))
    tree.fit(np.eye(3))
    monkeypatch.setattr(memory, "get_available_memory", lambda: 10**8)
    with pytest.raises(MemoryError, match="Raise leaf_size"):
        tree.fit(large_X)
    with pytest.raises(MemoryError, match="fewer rows"):
        tree.query(large_X, 3)
