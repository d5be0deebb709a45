"""PaCMAP and LocalMAP: their pairs, forces and parameters. test_rules.py has the common rules."""

import numpy as np
import pytest
from helpers import assert_separated, make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness
from sklearn.neighbors import KNeighborsClassifier, kneighbors_graph

import lowdim
from benchmarks.score import compute_latent_correlation, compute_outlier_ratio, compute_tear_percent
from lowdim import LocalMAP, PaCMAP, cli
from lowdim._core.neighbor_lists import NeighborLists
from lowdim.graph.pacmap_pairs import build_mid_near_pairs, build_near_pairs
from lowdim.manifold import localmap, pacmap
from lowdim.neighbors.searcher import Searcher, SearchOptions

DIGITS, LABELS = load_digits(return_X_y=True)
both_methods = pytest.mark.parametrize("method", [PaCMAP, LocalMAP])


def test_near_pairs_have_the_lowest_scaled_distances():
    X = np.random.default_rng(0).standard_t(3, (200, 5))
    distances = cdist(X, X) + np.diag(np.full(200, np.inf))
    indices = distances.argsort(axis=1)[:, :-1].astype(np.int32)
    candidates = NeighborLists(indices, np.take_along_axis(distances, indices, axis=1))
    sigmas = candidates.distances[:, 3:6].mean(axis=1)
    is_selected = (distances**2 / np.outer(sigmas, sigmas)).argsort(axis=1).argsort(axis=1) < 7
    assert_array_equal(build_near_pairs(candidates, 7).toarray(), 1 * is_selected + is_selected.T)


def test_mid_near_pairs_are_second_nearest_of_six():
    """On a circle, distances are uniform, and the second of six has the mean quantile 2 / 7."""
    angles = np.linspace(0, 2 * np.pi, 1000, endpoint=False)
    options = SearchOptions("euclidean", None, 5, 1.0, False, 0)
    rows = options.prepare_rows(np.column_stack([np.cos(angles), np.sin(angles)]))
    dataset = Searcher(rows, options).dataset
    pairs = build_mid_near_pairs(dataset, 5, np.random.default_rng(0)).tocoo()
    offsets = np.abs(dataset.ids[pairs.row] - dataset.ids[pairs.col])
    assert (pairs.sum(), offsets.min() > 0, (pairs != pairs.T).nnz) == (10_000, True, 0)
    quantiles = np.minimum(offsets, 1000 - offsets) / 500
    assert np.average(quantiles, weights=pairs.data) == pytest.approx(2 / 7, abs=0.01)


@pytest.mark.parametrize(
    ("compute_force", "parameter", "compute_loss"),
    [
        (pacmap.compute_attraction, 10, lambda d: d / (10 + d)),
        (pacmap.compute_attraction, 10_000, lambda d: d / (10_000 + d)),
        (pacmap.compute_repulsion, 0, lambda d: 1 / (1 + d)),
    ],
)
def test_forces_are_the_gradients_of_the_papers_losses(compute_force, parameter, compute_loss):
    x = np.geomspace(0.1, 50, 20)
    gradient = (compute_loss(1 + (x + 1e-5) ** 2) - compute_loss(1 + (x - 1e-5) ** 2)) / 2e-5
    assert_allclose(compute_force(x**2, parameter) * x, -gradient, rtol=1e-5)


def test_importance_weights_match_drawing_far_pairs_within_the_radius():
    """Within a cluster that is smaller than the radius, all rows have the same weight."""
    labels = np.repeat([0, 1, 2], [150, 40, 10])
    points = (30 * labels[:, None] + np.random.default_rng(0).normal(size=(200, 2))).astype("f4")
    is_within = cdist(points, points) <= 10
    probabilities = is_within / is_within.sum(axis=1, keepdims=True)
    weights = localmap.compute_importance_weights(points, 10)
    assert_allclose(weights[:, None] * is_within / 200, probabilities, rtol=1e-5)
    forces = [localmap.compute_local_repulsion(squared, 1 / 100) for squared in (99.0, 101.0)]
    assert forces == [pacmap.compute_repulsion(99.0, 0), 0]


@both_methods
@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_digits_keep_their_neighbors_and_new_rows_join_their_class(method, n_components):
    model = method(n_components, random_state=0).fit(DIGITS[::2])
    min_score = 0.88 if n_components == 1 else 0.96
    assert trustworthiness(DIGITS[::2], model.embedding_) > min_score
    classifier = KNeighborsClassifier().fit(model.embedding_, LABELS[::2])
    assert classifier.score(model.transform(DIGITS[1::2]), LABELS[1::2]) > min_score - 0.02


def test_mid_near_pairs_order_clusters_from_a_random_initialization():
    labels = np.repeat(np.arange(8), 100)
    X = np.random.default_rng(0).normal(size=(800, 10))
    X[:, 0] += 20 * labels
    correlations = [
        compute_latent_correlation(
            X[::2], PaCMAP(MN_ratio=ratio, random_state=0).fit_transform(X, init="random")[::2]
        )
        for ratio in (0, 0.5)
    ]
    assert correlations[1] > max(0.75, correlations[0] + 0.2)


def test_localmap_differs_from_pacmap_only_in_the_last_phase(monkeypatch):
    monkeypatch.setattr(pacmap.PacmapMethod, "extra_candidate_count", 50)
    options = {"random_state": 0, "intermediate": True, "intermediate_snapshots": [450, 0, 200]}
    plain, local = (method(**options).fit(DIGITS) for method in (PaCMAP, LocalMAP))
    assert plain.intermediate_states_.shape == (3, len(DIGITS), 2)
    assert_array_equal(plain.intermediate_states_[:2], local.intermediate_states_[:2])
    assert_array_equal(local.intermediate_states_[2], local.embedding_)
    assert_array_equal(LocalMAP(random_state=0).fit_transform(DIGITS), local.embedding_)
    assert not np.allclose(plain.embedding_, local.embedding_, atol=1)


@both_methods
@pytest.mark.parametrize("seed", range(3))
def test_noise_has_no_outliers(method, seed):
    X = np.random.default_rng(seed).normal(size=(5000, 50))
    assert compute_outlier_ratio(method(random_state=0).fit_transform(X)) < 1.5


@both_methods
def test_swiss_roll_is_unrolled_without_tears(method):
    rng = np.random.default_rng(0)
    angles, heights = 1.5 * np.pi * (1 + 2 * rng.random(2000)), 21 * rng.random(2000)
    X = np.column_stack([angles * np.cos(angles), heights, angles * np.sin(angles)])
    latent = np.column_stack([angles**2 / 2, heights])
    embedding = method(random_state=0).fit_transform(X)
    assert compute_latent_correlation(latent, embedding) > 0.95
    assert compute_tear_percent(latent, embedding) < 1


@pytest.mark.parametrize(("scale", "offset"), [(1, 1e10), (1e-200, 0), (1e200, 0)])
def test_projection_is_robust_to_scale_offset_and_an_outlier(scale, offset):
    X, y = make_blobs(600, columns=150)
    X[0] = 1e9
    assert_separated(PaCMAP(random_state=0).fit_transform(X * scale + offset)[1:], y[1:])


def test_projected_model_transforms_rows_independently_and_survives_saving(tmp_path):
    X, X_new = make_blobs(500, columns=150)[0], make_blobs(70, seed=1, columns=150)[0]
    model = LocalMAP(random_state=0, intermediate=True).fit(X)
    expected = model.transform(X_new)
    assert_array_equal([model.transform(row[None])[0] for row in X_new[:9]], expected[:9])
    assert_array_equal(model.transform(sparse.csr_array(X_new)), expected)
    assert_array_equal(model.transform(X[::-7]), model.embedding_[::-7])
    lowdim.save(model, tmp_path / "model")
    assert_array_equal(lowdim.load(tmp_path / "model").transform(X_new), expected)
    X[17, 140] = np.nan
    for method in (model.fit, model.transform):
        with pytest.raises(ValueError, match="NaN at row 17, column 140"):
            method(X)


def test_apply_pca_changes_only_rows_of_more_than_100_columns():
    for column_count, expected in [(100, True), (101, False)]:
        X = make_blobs(columns=column_count)[0]
        embeddings = [
            PaCMAP(apply_pca=flag, random_state=0).fit_transform(X) for flag in (True, False)
        ]
        assert np.array_equal(*embeddings) == expected


def test_angular_distance_ignores_the_norms_of_wide_rows():
    X = make_blobs(columns=150)[0]
    norms = 2.0 ** np.random.default_rng(0).integers(-9, 9, (len(X), 1))
    expected = PaCMAP(distance="cosine", random_state=0).fit_transform(X)
    assert_array_equal(
        PaCMAP(distance="angular", random_state=0).fit_transform(X * norms), expected
    )


@pytest.mark.parametrize("is_sparse", [False, True])
def test_precomputed_distances_separate_clusters(is_sparse):
    X, y = make_blobs()
    distances = kneighbors_graph(X, 12, mode="distance") if is_sparse else cdist(X, X)
    model = PaCMAP(distance="precomputed", random_state=0).fit(distances)
    assert_separated(model.embedding_, y)
    assert_separated(model.transform(cdist(X + 0.5, X)), y)


def test_small_far_pair_ratio_does_not_collapse_the_embedding():
    embedding = PaCMAP(FP_ratio=0.01, random_state=0).fit_transform(DIGITS[:500])
    assert trustworthiness(DIGITS[:500], embedding) > 0.9


def test_positional_init_is_an_error():
    with pytest.raises(TypeError, match="Pass init='random' by name"):
        PaCMAP().fit_transform(DIGITS[:50], "random")


@both_methods
def test_transform_accepts_the_training_rows_as_basis(method):
    X, X_new = DIGITS[:100], DIGITS[100:110]
    model = method(random_state=0).fit(X)
    for basis in (X, sparse.csr_array(X)):
        assert_array_equal(model.transform(X_new, basis=basis), model.transform(X_new))
    with pytest.raises(ValueError, match=r"basis has shape \(10, 64\).*\(100, 64\)"):
        model.transform(X_new, basis=X_new)
    model.set_output(transform="pandas")
    assert model.transform(X_new, basis=X).shape == (10, 2)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_neighbors", 0),
        ("MN_ratio", -1),
        ("FP_ratio", "2"),
        ("FP_ratio", 0),
        ("distance", "unknown"),
        ("lr", 0),
        ("num_iters", (1, 2)),
        ("num_iters", -1),
        ("low_dist_thres", 0),
        ("init", "unknown"),
        ("intermediate_snapshots", [-1]),
        ("intermediate_snapshots", 5),
    ],
)
def test_invalid_parameter_is_named(name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        LocalMAP(intermediate=True, **{name: value}).fit(DIGITS[:50])


@pytest.mark.parametrize(("name", "method"), [("pacmap", PaCMAP), ("localmap", LocalMAP)])
def test_command_line_passes_metric_as_distance(name, method, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("X.npy", X := DIGITS[:300].astype(np.float32))
    command = f"embed X.npy --method {name} --metric cosine --seed 0 -o Y.npy"
    assert cli.run_command(command.split()) == 0
    assert_array_equal(np.load("Y.npy"), method(distance="cosine", random_state=0).fit_transform(X))
