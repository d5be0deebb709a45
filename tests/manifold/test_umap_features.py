import inspect

import numba
import numpy as np
import pandas as pd
import pytest
from helpers import assert_separated, compute_accuracy, make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse, stats
from scipy.spatial import KDTree
from scipy.spatial.distance import pdist
from sklearn.datasets import load_digits

import lowdim
from lowdim import UMAP

pytestmark = pytest.mark.usefixtures("device")


def make_noise(row_count=600, seed=0):
    return np.random.default_rng(seed).normal(size=(row_count, 4))


def test_parameters_are_in_the_order_of_umap_learn():
    umap = pytest.importorskip("umap")

    names = list(inspect.signature(UMAP).parameters)[:39]
    assert names == [name for name in inspect.signature(umap.UMAP).parameters if name in names]
    assert len(names) == 39


@pytest.mark.parametrize("names", [[0, 1, 2, -1], ["a", "b", "c", "-1"], ["a", "b", "c", None]])
def test_class_labels_separate_unstructured_rows(names):
    y = np.arange(600) % 3
    labels = np.array(names)[np.where(np.arange(600) < 30, 3, y)]
    model = UMAP(target_weight=0.9, random_state=0).fit(make_noise(), labels)
    assert_separated(model.embedding_[30:], y[30:])
    expected = UMAP(target_weight=0.9, random_state=0).fit(
        make_noise(), np.where(np.arange(600) < 30, -1, y)
    )
    assert_array_equal(model.embedding_, expected.embedding_)


@pytest.mark.parametrize(("metric", "weight"), [("categorical", 0.5), ("ordinal", 0.3)])
def test_supervised_graph_matches_umap_learn(metric, weight):
    umap = pytest.importorskip("umap")

    X, y = make_noise(200), make_noise(200, 1)[:, 0]
    y = np.clip(np.rint(y + 1), -(metric == "categorical"), 3)
    options = {"target_metric": metric, "target_weight": weight, "transform_mode": "graph"}
    expected = umap.UMAP(**options).fit(X, y).graph_
    assert abs(UMAP(**options).fit_transform(X, y) - expected).max() < 0.01


def test_target_weight_controls_the_effect_of_a_numeric_target():
    X, y = make_noise(), make_noise(seed=1)[:, 0]
    embeddings = (
        UMAP(target_metric="l2", target_weight=w, random_state=0).fit_transform(X, y)
        for w in (0, 1)
    )
    differences = [
        np.abs(y - y[KDTree(embedding).query(embedding, 2)[1][:, 1]]).mean()
        for embedding in embeddings
    ]
    assert differences[0] > 1 > 0.1 > differences[1]


@pytest.mark.parametrize(
    ("y", "metric"),
    [
        (make_noise(300, 1)[:, 0], "l2"),
        (make_noise(300, 1)[:, :2], "l2"),
        (make_noise(300, 1)[:, 0].astype(object), "l2"),
        (np.rint(150 + 20 * make_noise(300, 1)[:, 0]).astype(int), "l2"),
        (np.arange(300) % 9 / 2, "l2"),
        (np.arange(300), "l2"),
        (np.arange(300) % 3 * 100.0, "categorical"),
        (np.arange(300) % 50 - 1, "categorical"),
        (np.arange(300) % 3 + 2**60, "categorical"),
        (pd.Series(np.arange(300) % 3 / 2, dtype="category"), "categorical"),
    ],
)
def test_auto_distinguishes_quantities_from_classes(y, metric):
    options = {"transform_mode": "graph", "random_state": 0}
    expected = UMAP(target_metric=metric, **options).fit_transform(make_noise(300), y)
    assert (UMAP(**options).fit_transform(make_noise(300), y) != expected).nnz == 0


@pytest.mark.parametrize(
    ("codes", "class_size"), [(np.arange(60) * 10, 10), (10_000 + np.arange(150) ** 2, 4)]
)
@pytest.mark.parametrize("unlabeled_fraction", [0, 0.4])
def test_auto_treats_many_arbitrary_codes_as_classes(codes, class_size, unlabeled_fraction):
    rng = np.random.default_rng(0)
    classes = np.arange(len(codes)).repeat(class_size)
    X = rng.normal(size=(len(codes), 10))[classes] + 0.7 * rng.normal(size=(600, 10))
    y = np.where(rng.random(600) < unlabeled_fraction, -1, codes[classes])
    options = {"transform_mode": "graph", "random_state": 0}
    expected = UMAP(target_metric="categorical", **options).fit_transform(X, y)
    assert (UMAP(**options).fit_transform(X, y) != expected).nnz == 0


@pytest.mark.parametrize(("min_age", "max_age"), [(18, 40), (0, 60)])
def test_auto_treats_few_integers_that_vary_with_the_rows_as_quantities(min_age, max_age):
    rng = np.random.default_rng(0)
    X = rng.random((600, 6))
    ages = np.rint(min_age + (max_age - min_age) * (0.7 * X[:, 0] + 0.3 * rng.random(600)))
    ages[:30] = np.nan
    options = {"transform_mode": "graph", "random_state": 0}
    expected = UMAP(target_metric="l2", **options).fit(X, ages, ensure_all_finite=False).graph_
    y = np.nan_to_num(ages, nan=-1).astype(int)
    assert (UMAP(**options).fit_transform(X, y) != expected).nnz == 0


def compute_target_ratio(embedding, y):
    """Return the mean difference of `y` between neighbors, relative to that between all rows."""
    neighbors = KDTree(embedding).query(embedding, 11)[1][:, 1:]
    return np.abs(y[neighbors] - y[:, None]).mean() / np.abs(y - y[:, None]).mean()


def test_a_continuous_target_with_missing_values_supervises_by_default():
    y = make_noise(seed=1)[:, 0]
    is_labeled = np.arange(600) % 10 > 0
    embedding = UMAP(random_state=0).fit_transform(make_noise(), np.where(is_labeled, y, np.nan))
    assert compute_target_ratio(embedding[is_labeled], y[is_labeled]) < 0.8


@pytest.mark.parametrize("weight", [0.5, 0.99])
@pytest.mark.parametrize("level_count", [2, 5, 12])
def test_tied_numeric_targets_shape_the_embedding(level_count, weight):
    y = np.random.default_rng(1).integers(level_count, size=600)
    model = UMAP(target_metric="l2", target_weight=weight, random_state=0).fit(make_noise(), y)
    assert compute_target_ratio(model.embedding_, y) < 0.4
    edges = model.graph_.tocoo()
    weights = np.bincount(np.abs(y[edges.row] - y[edges.col]), edges.data)[:3]
    assert (weights[:-1] > 2 * weights[1:]).all()  # Adjacent levels are nearer than distant ones.


@pytest.mark.parametrize("metric", ["categorical", "l2"])
def test_duplicates_share_their_common_class_or_their_mean_target(metric):
    X, y = (
        make_noise(200),
        np.arange(200) % 3 if metric == "categorical" else make_noise(200, 1)[:, 0],
    )
    targets, merged = np.append(y, y[:50] + (np.arange(50) < 25)), y.copy()
    merged[:25] = -1 if metric == "categorical" else y[:25] + 0.5
    model = UMAP(target_metric=metric, transform_mode="graph", random_state=0)
    actual = model.fit_transform(np.vstack([X, X[:50]]), targets)[:200, :200]
    assert abs(actual - model.fit_transform(X, merged)).max() < 1e-4


def test_target_metric_none_ignores_y():
    expected = UMAP(n_epochs=10, random_state=0).fit_transform(make_noise())
    model = UMAP(n_epochs=10, target_metric=None, random_state=0).fit(
        make_noise(), np.arange(600) % 3
    )
    assert_array_equal(model.embedding_, expected)
    assert len(model.update(make_noise(5, 1)).embedding_) == 605


def test_a_disconnected_row_has_the_largest_radius():
    X = np.vstack([make_noise(300), np.full((1, 4), 200.0)])
    model = UMAP(densmap=True, output_dens=True, disconnection_distance=6, random_state=0)
    with pytest.warns(UserWarning, match="disconnection_distance"):
        log_radii = model.fit_transform(X)[1]
    assert log_radii[-1] == log_radii[:-1].max()


@pytest.mark.parametrize("metric", ["string", "count"])
def test_discrete_target_metrics_separate_classes(metric):
    y = np.arange(600) % 3
    targets = np.array(["apple", "orange", "fig"] if metric == "string" else [0, 7, 14])[y]
    assert_separated(
        UMAP(target_metric=metric, random_state=0).fit_transform(make_noise(), targets), y
    )


def test_missing_numeric_targets_require_ensure_all_finite_false():
    X, y = make_blobs()
    target = np.where(np.arange(300) % 4 == 1, np.nan, y + 0.1 * X[:, 5])
    with pytest.raises(ValueError, match=r"row 1.*ensure_all_finite"):
        UMAP(target_metric="l2").fit(X, target)
    assert_separated(UMAP(target_metric="l2").fit_transform(X, target, ensure_all_finite=False), y)


def test_duplicates_with_conflicting_labels_stay_together():
    X, y = make_blobs()
    embedding = UMAP(random_state=0).fit_transform(
        np.vstack([X, X[:9]]), np.append(y, (y[:9] + 1) % 3)
    )
    assert_allclose(embedding[300:], embedding[:9], atol=0.1)


def test_densmap_preserves_local_radii():
    X, y = make_blobs(900)
    X = 10 * np.eye(3, 10)[y] + (X - 10 * np.eye(3, 10)[y]) * np.array([0.1, 0.3, 1])[y, None]
    models = [UMAP(densmap=densmap, output_dens=True, random_state=0) for densmap in (False, True)]
    umap_correlation, densmap_correlation = (
        stats.pearsonr(*model.fit_transform(X)[1:]).statistic for model in models
    )
    assert umap_correlation < 0.5 < 0.85 < densmap_correlation
    model = models[1]
    assert compute_accuracy(model.embedding_, y, model.transform(X[:99] + 0.01), y[:99]) > 0.95
    lengths = model.graph_dists_.toarray()
    weights = model.graph_.toarray()
    assert_allclose(
        model.rad_orig_, np.log((weights * lengths**2).sum(1) / weights.sum(1)), atol=1e-4
    )
    assert_array_equal(
        UMAP(**model.get_params() | {"n_jobs": 1}).fit(X).embedding_, model.embedding_
    )


@pytest.mark.parametrize("n_components", [1, 2, 9])
@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
def test_inverse_transform_returns_rows_of_the_same_cluster(n_components, container):
    X, y = make_blobs()
    model = UMAP(n_components=n_components, random_state=0).fit(container(X))
    points = np.vstack([model.embedding_[:60], model.embedding_.max(axis=0) + 1e6])
    reconstructed = sparse.csr_matrix(model.inverse_transform(points)).toarray()
    assert compute_accuracy(X, y, reconstructed[:60], y[:60]) > 0.95
    assert np.abs(reconstructed).max() <= np.abs(X).max()


def test_update_adds_rows_and_preserves_the_embedding():
    X, y = load_digits(return_X_y=True)
    model = UMAP(random_state=0).fit(X[:1400])
    before = model.embedding_
    after = model.update(X[1400:]).embedding_
    assert compute_accuracy(after[:1400], y[:1400], after[1400:], y[1400:]) > 0.9
    assert stats.pearsonr(pdist(before), pdist(after[:1400])).statistic > 0.9
    assert_array_equal(model.transform(X[-5:]), after[-5:])
    with pytest.raises(ValueError, match="targets"):
        UMAP().fit(X[:100], y[:100]).update(X[100:110])


@pytest.mark.parametrize("columns", [slice(0, 15), slice(None, None, -1), slice(1, 16)])
def test_precomputed_knn_replaces_the_search(columns):
    X, y = make_blobs()
    distances, indices = (array[:, columns] for array in KDTree(X).query(X, 16))
    model = UMAP(precomputed_knn=(indices, distances, object()), random_state=0)
    assert_separated(model.fit_transform(make_noise(300)), y)
    assert abs(model.graph_ - UMAP().fit(X).graph_).max() < 1e-3
    assert compute_accuracy(model.fit(X).embedding_, y, model.transform(X + 0.1), y) > 0.95


def test_invalid_precomputed_knn_raises():
    distances, indices = KDTree(make_noise()).query(make_noise(), 15)
    for knn in [(indices + 1, distances), (indices[:, :9], distances[:, :9]), (indices, None)]:
        with pytest.raises(ValueError, match="precomputed_knn"):
            UMAP(precomputed_knn=knn).fit(make_noise())


def test_disconnected_row_is_moved_outside_the_embedding():
    X, y = make_blobs()
    X[0] += 100
    with pytest.warns(UserWarning, match="1 row"):
        model = UMAP(disconnection_distance=20, random_state=0).fit(X)
    embedding = model.embedding_
    assert model.graph_[0].nnz == 0
    assert np.linalg.norm(embedding - embedding.mean(axis=0), axis=1).argmax() == 0
    assert_separated(embedding[1:], y[1:])
    with pytest.warns(UserWarning, match="1 row"):
        assert KDTree(embedding).query(model.transform(-X[:1]))[0] > 1


def test_list_of_epochs_stores_snapshots():
    X = make_blobs()[0]
    model = UMAP(n_epochs=[0, 10, 60, 100], random_state=0).fit(X)
    assert_array_equal(model.embedding_, UMAP(n_epochs=100, random_state=0).fit_transform(X))
    differences = [
        np.abs(embedding - model.embedding_).mean() for embedding in model.embedding_list_
    ]
    assert min(differences[:2]) > differences[2] > differences[3] == 0
    assert not hasattr(model.set_params(n_epochs=5).fit(X), "embedding_list_")


def test_graph_mode_returns_edges_to_training_rows():
    X, X_new = make_blobs()[0], make_blobs(20, 1)[0]
    model = UMAP(transform_mode="graph")
    graph = model.fit_transform(X)
    edges = model.transform(np.vstack([X_new, X[:3]]))
    assert (edges[20:] != graph[:3]).nnz == 0
    assert_array_equal(edges[:20].toarray().argmax(axis=1), KDTree(X).query(X_new)[1])
    assert len(model.get_feature_names_out()) == 300


@numba.njit
def compute_manhattan_with_gradient(x, y, scale=1.0):
    return scale * np.abs(x - y).sum(), scale * np.sign(x - y)


def convert_to_cartesian(embedding):
    return np.column_stack(
        [
            np.sin(embedding[:, :1])
            * np.hstack([np.cos(embedding[:, 1:]), np.sin(embedding[:, 1:])]),
            np.cos(embedding[:, 0]),
        ]
    )


@pytest.mark.parametrize(
    ("metric", "convert_to_euclidean"),
    [
        ("haversine", convert_to_cartesian),
        ("hyperboloid", np.arcsinh),
        (compute_manhattan_with_gradient, np.asarray),
    ],
)
def test_output_metrics_separate_digits(metric, convert_to_euclidean):
    X, y = load_digits(return_X_y=True)
    model = UMAP(output_metric=metric, n_epochs=100, random_state=0).fit(X[:1200:2])
    embedding, transformed = (
        convert_to_euclidean(model.embedding_),
        convert_to_euclidean(model.transform(X[1:1200:2])),
    )
    assert compute_accuracy(embedding, y[:1200:2], transformed, y[1:1200:2]) > 0.88
    assert compute_accuracy(X, y, model.inverse_transform(model.embedding_), y[:1200:2]) > 0.88


def test_output_metric_without_gradient_raises():
    with pytest.raises(ValueError, match="gradient"):
        UMAP(output_metric=lambda x, y: np.abs(x - y).sum()).fit(make_noise())


def test_operators_combine_the_graphs_of_two_models():
    (X, y), categories = make_blobs(600), np.arange(600) % 2
    numeric = UMAP(random_state=0).fit(X)
    categorical = UMAP(metric="jaccard", transform_mode="graph").fit(np.eye(2)[categories])

    def compute_within_category_fraction(model):
        edges = model.graph_.tocoo()
        return np.average(categories[edges.row] == categories[edges.col], weights=edges.data)

    assert compute_within_category_fraction(numeric * categorical) > 0.9
    assert compute_within_category_fraction(numeric - categorical) < 0.05
    halves = [UMAP(random_state=0).fit(X[:, columns]) for columns in ([0, 1, 3], [1, 2, 4])]
    assert_separated((halves[0] * halves[1]).embedding_, y)
    union = halves[0] + halves[1]
    assert (union.graph_.toarray() > 0)[(halves[0].graph_ + halves[1].graph_).toarray() > 1.9].all()
    with pytest.raises(ValueError, match="transform requires training data"):
        union.transform(X)
    with pytest.raises(ValueError, match="600 and 300"):
        numeric * UMAP().fit(X[:300])


def test_functional_interface_accepts_the_arguments_of_scanpy():
    X, y = make_blobs()
    distances, indices = KDTree(X).query(X, 15)
    graph, sigmas, rhos = lowdim.fuzzy_simplicial_set(
        sparse.coo_matrix((300, 1)), 15, None, None, knn_indices=indices, knn_dists=distances
    )
    assert abs(graph - UMAP().fit(X).graph_).max() < 1e-3
    assert_allclose(rhos, distances[:, 1])
    assert_allclose(
        np.exp((rhos[:, None] - distances[:, 1:]) / sigmas[:, None]).sum(1), np.log2(15), rtol=1e-3
    )
    a, b = lowdim.find_ab_params(1.0, 0.5)
    for init in ("spectral", "pca", X[:, :2]):
        embedding, auxiliary = lowdim.simplicial_set_embedding(
            data=X,
            graph=graph.tocoo(),
            n_components=2,
            initial_alpha=1.0,
            a=a,
            b=b,
            gamma=1.0,
            negative_sample_rate=5,
            n_epochs=200,
            init=init,
            random_state=np.random.RandomState(0),
            metric="euclidean",
            metric_kwds={},
            densmap=False,
            densmap_kwds={},
            output_dens=False,
            verbose=False,
        )
        assert_separated(embedding, y)
        assert auxiliary == {}
