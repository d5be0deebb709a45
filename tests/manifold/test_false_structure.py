"""An embedding shows no outliers, tears or stripes that the data lack."""

from functools import partial

import numpy as np
import pytest
from scipy import sparse
from scipy.linalg import orthogonal_procrustes
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr
from sklearn.datasets import (
    load_digits,
    make_blobs,
    make_circles,
    make_moons,
    make_s_curve,
    make_swiss_roll,
)
from sklearn.neighbors import radius_neighbors_graph
from sklearn.preprocessing import normalize

from lowdim import TSNE, UMAP, ClassicalMDS, Isomap, SpectralEmbedding
from lowdim.graph.coarsening import coarsen_graph, grow_regions, normalize_links
from lowdim.layout.initialization.surfaces import project_azimuthally
from lowdim.layout.initialization.unrolling import unroll_manifolds
from lowdim.manifold.initialization import compute_group_distances

pytestmark = pytest.mark.usefixtures("device")


def compute_outlier_ratio(embedding):
    radii = np.linalg.norm(embedding - np.median(embedding, axis=0), axis=1)
    return radii.max() / np.quantile(radii, 0.99)


@pytest.mark.parametrize(("shape", "n_epochs"), [((5000, 50), None), ((8000, 30), 200)])
def test_umap_of_noise_has_no_outliers(shape, n_epochs):
    X = np.random.default_rng(2).normal(size=shape)
    assert compute_outlier_ratio(UMAP(n_epochs=n_epochs, random_state=0).fit_transform(X)) < 1.5


def correlate_distances(expected, embedding):
    return spearmanr(pdist(expected[:400]), pdist(embedding[:400])).statistic


def compute_tear_fraction(latent, embedding):
    """Return the fraction of rows with a true neighbor over a fifth of the radius away."""
    neighbors = KDTree(latent).query(latent, 6)[1]
    lengths = np.linalg.norm(embedding[neighbors] - embedding[:, None], axis=2)
    return np.mean(lengths.max(axis=1) > np.sqrt(embedding.var(axis=0).sum()) / 5)


def make_roll(row_count):
    X, angles = make_swiss_roll(row_count, random_state=0)
    return X, np.column_stack([angles**2 / 2, X[:, 1]])


def make_s_sheet(row_count):
    X, angles = make_s_curve(row_count, noise=0.03, random_state=0)
    return X, np.column_stack([angles, X[:, 1]])


def make_knot(row_count):
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 2 * np.pi, row_count)
    X = [np.sin(t) + 2 * np.sin(2 * t), np.cos(t) - 2 * np.cos(2 * t), np.sin(3 * t)]
    noise = rng.normal(0, 0.06, (row_count, 3))
    return np.column_stack(X) + noise, np.column_stack([np.cos(t), np.sin(t)])


@pytest.mark.parametrize(
    ("make_shape", "row_count", "n_components"),
    [(make_roll, 1500, 2), (make_roll, 3000, 5), (make_s_sheet, 3000, 2), (make_knot, 2000, 2)],
)
def test_umap_unrolls_a_manifold_without_tears(
    make_shape, row_count, n_components, small_and_large_paths
):
    X, latent = make_shape(row_count)
    embedding = UMAP(n_components=n_components, random_state=0).fit_transform(X)
    assert correlate_distances(latent, embedding) > 0.92
    assert compute_tear_fraction(latent, embedding) < 0.02


def test_umap_unrolls_a_large_curve_that_is_thicker_than_its_groups():
    X, latent = make_knot(20_000)
    X = np.hstack([X, np.random.default_rng(1).normal(0, 0.12, (20_000, 20))])
    assert correlate_distances(latent, UMAP(n_epochs=0, random_state=0).fit_transform(X)) > 0.92


def test_umap_unrolls_a_large_noisy_sheet():
    X, latent = make_roll(20_000)
    X = np.pad(X, ((0, 0), (0, 77))) + np.random.default_rng(0).normal(0, 0.6, (20_000, 80))
    assert correlate_distances(latent, UMAP(n_epochs=0, random_state=0).fit_transform(X)) > 0.92


@pytest.mark.parametrize("seed", range(4))
def test_umap_unrolls_a_sparsely_sampled_roll(seed):
    X, angles = make_swiss_roll(500, random_state=seed)
    latent = np.column_stack([angles**2 / 2, X[:, 1]])
    assert correlate_distances(latent, UMAP(random_state=0).fit_transform(X)) > 0.92


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
def test_umap_unrolls_a_sheet_of_uneven_density(metric):
    rng = np.random.default_rng(0)
    latent = rng.normal(size=(4000, 2)) * [1.5, 1]
    X = np.cos(latent @ rng.normal(0, 1.2, (2, 200)) + rng.uniform(0, 2 * np.pi, 200))
    embedding = UMAP(metric=metric, random_state=0).fit_transform(X)
    assert correlate_distances(latent, embedding) > 0.9
    assert compute_tear_fraction(latent, embedding) < 0.025


def test_umap_preserves_the_curvature_of_a_chain_of_clusters_in_three_components():
    rng = np.random.default_rng(0)
    centers = np.cumsum(rng.normal(size=(15, 10)) * 5 / np.sqrt(10), axis=0)
    X = centers[rng.integers(15, size=5000)] + rng.normal(size=(5000, 10))
    assert correlate_distances(X, UMAP(n_components=3, random_state=0).fit_transform(X)) > 0.89


@pytest.mark.parametrize("offset", [0, 1e4])
def test_umap_unrolls_and_separates_two_manifolds(offset):
    X, latent = make_roll(2500)
    stacked = np.vstack([X, X * [-1, 1, -1] + offset])
    first, second = np.split(UMAP(random_state=0).fit_transform(stacked), 2)
    assert min(correlate_distances(latent, half) for half in (first, second)) > 0.92
    assert KDTree(first).query(second)[0].min() > 0.3
    assert first.std(axis=0).max() > 0.1 * np.linalg.norm(first.mean(axis=0) - second.mean(axis=0))


def compute_intrusion_fraction(X, embedding, max_distance):
    """Return the fraction of the embedding's neighbor pairs over `max_distance` apart in `X`."""
    neighbors = KDTree(embedding).query(embedding, 31)[1]
    return np.mean(np.linalg.norm(X[neighbors] - X[:, None], axis=2) > max_distance)


@pytest.mark.parametrize(("row_count", "seed"), [(5000, 0), (24_000, 1)])
def test_umap_does_not_interleave_the_hemispheres_of_a_sphere(row_count, seed):
    X = normalize(np.random.default_rng(seed).normal(size=(row_count, 3)))
    embedding = UMAP(random_state=seed).fit_transform(X)
    assert compute_intrusion_fraction(X, embedding, 0.5) < 0.02
    assert compute_tear_fraction(X, embedding) < 0.05


def test_umap_of_a_sphere_is_independent_of_n_jobs():
    X = normalize(np.random.default_rng(0).normal(size=(5000, 3)))
    serial, parallel = (UMAP(random_state=0, n_jobs=n).fit_transform(X) for n in (1, 2))
    np.testing.assert_array_equal(serial, parallel)


def test_umap_preserves_a_sphere_in_three_components():
    X = normalize(np.random.default_rng(0).normal(size=(5000, 3)))
    assert correlate_distances(X, UMAP(n_components=3, random_state=0).fit_transform(X)) > 0.9


def test_umap_does_not_shred_intersecting_planes():
    rng = np.random.default_rng(0)
    latent, bases = rng.normal(size=(4, 2500, 2)), rng.normal(size=(4, 2, 8))
    X = (latent @ bases).reshape(-1, 8)
    planes = UMAP(random_state=0).fit_transform(X).reshape(latent.shape)
    assert min(map(correlate_distances, latent, planes, strict=True)) > 0.8
    assert max(map(compute_tear_fraction, latent, planes, strict=True)) < 0.1


def test_azimuthal_projection_of_a_grid_preserves_directions():
    grid = np.indices((21, 21)).reshape(2, -1).T - 10.0
    links = normalize_links(radius_neighbors_graph(grid, 1.1))
    actual, expected = normalize(project_azimuthally(links, pole=220)), normalize(grid)
    rotation = orthogonal_procrustes(actual, expected)[0]
    assert np.median((actual @ rotation * expected).sum(axis=1)) > 0.98


@pytest.mark.parametrize("row_count", [500, 3000])
@pytest.mark.parametrize("make_data", [partial(make_circles, factor=0.5), make_moons])
def test_umap_preserves_the_arrangement_of_components_in_a_plane(make_data, row_count):
    X = make_data(row_count, noise=0.04, random_state=1)[0] @ np.eye(2, 10)
    assert correlate_distances(X, UMAP(random_state=1).fit_transform(X)) > 0.88


def test_umap_does_not_shrink_distant_planar_components_to_points():
    X = np.random.default_rng(0).uniform(size=(4000, 2))
    X[2000:, 0] += 300
    embedding = UMAP(random_state=0).fit_transform(X)
    assert np.ptp(embedding[:2000], axis=0).max() > 0.2 * np.ptp(embedding, axis=0).max()


@pytest.mark.parametrize("offset", [30, 1000])
def test_umap_preserves_concentric_circles_beside_a_distant_cluster(offset):
    circles = make_circles(2000, factor=0.5, noise=0.04, random_state=0)[0]
    X = np.vstack([circles, np.random.default_rng(0).normal(offset, 0.1, (60, 2))])
    embedding = UMAP(random_state=0).fit_transform(X)
    assert correlate_distances(circles, embedding[:2000]) > 0.88
    assert np.ptp(embedding[:2000], axis=0).max() > 0.2 * np.ptp(embedding, axis=0).max()
    assert KDTree(embedding[:2000]).query(embedding[2000:])[0].min() > 1


def test_umap_separates_linked_rings():
    angles = np.random.default_rng(0).uniform(0, 2 * np.pi, 1500)
    ring = np.column_stack([np.cos(angles), np.sin(angles), np.zeros(1500)])
    X = np.vstack([ring, ring[:, [0, 2, 1]] + [1, 0, 0]])
    X += np.random.default_rng(1).normal(0, 0.03, X.shape)
    first, second = np.split(UMAP(random_state=0).fit_transform(X), 2)
    assert KDTree(first).query(second)[0].min() > 1


@pytest.mark.parametrize("separation", [2, 6])
def test_umap_does_not_flatten_coaxial_rings(separation):
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 3000)
    X = np.column_stack([np.cos(angles), np.sin(angles), np.repeat([0, separation], 1500)])
    X += rng.normal(0, 0.03, X.shape)
    rings = np.split(UMAP(random_state=0).fit_transform(X), 2)
    assert min(map(correlate_distances, np.split(X, 2), rings, strict=True)) > 0.95


def test_sketched_group_distances_match_the_exact_ones():
    rng = np.random.default_rng(0)
    centroids = (rng.normal(size=(200, 5)) @ rng.normal(size=(5, 3000))).astype(np.float32)
    distances, landmarks, _ = compute_group_distances(centroids, np.arange(200))
    np.testing.assert_allclose(distances, cdist(centroids, centroids[landmarks]), 0.1, 0.5)


@pytest.mark.parametrize(
    ("X", "is_local"),
    [
        (load_digits().data, False),
        (np.random.default_rng(0).normal(size=(17_000, 10)), False),
        (normalize(np.random.default_rng(0).normal(size=(24_000, 3))), True),
    ],
    ids=["clusters", "noise", "sphere"],
)
def test_data_without_manifolds_keep_their_initial_embedding(X, is_local):
    graph = UMAP(transform_mode="graph", random_state=0).fit_transform(X)
    rng, points = np.random.default_rng(0), X[:, :3].astype(np.float32)
    initialization = unroll_manifolds(points, graph, grow_regions(graph, 100, rng)[1], rng)
    assert initialization.points is points
    assert initialization.is_local == is_local


def test_distant_outliers_do_not_cause_a_solid_to_be_unrolled():
    rng = np.random.default_rng(0)
    X = rng.random((3000, 3))
    graph = UMAP(transform_mode="graph", random_state=0).fit_transform(X)
    points = X[:, :2].astype(np.float32)

    def measure_links(rows, links):
        edges = links.tocoo()
        return np.where((edges.row == 0) | (edges.col == 0), 1e4, 1.0)

    groups = grow_regions(graph, 100, rng)[1]
    assert unroll_manifolds(points, graph, groups, rng, measure_links).points is points


def test_coarsened_weights_match_the_dense_product():
    graph = UMAP(transform_mode="graph").fit_transform(make_roll(300)[0])
    groups = grow_regions(graph, 20, np.random.default_rng(0))[1]
    indicators = np.eye(20)[groups]
    expected = 2 * indicators.T @ graph @ indicators
    np.testing.assert_allclose(coarsen_graph(graph, groups, 300).toarray(), expected, rtol=1e-4)


def test_tsne_of_many_small_clusters_matches_barnes_hut(large_path):
    rng = np.random.default_rng(0)
    X = np.repeat(10 * rng.normal(size=(60, 30)), 35, axis=0) + rng.normal(size=(2100, 30))
    mesh, tree = (TSNE(method=method, random_state=0).fit(X) for method in ("auto", "barnes_hut"))
    assert mesh.kl_divergence_ < 1.05 * tree.kl_divergence_


@pytest.mark.filterwarnings("ignore:The kNN graph has")
@pytest.mark.parametrize(
    "make_model",
    [
        lambda: UMAP(n_components=5, min_dist=0),
        lambda: UMAP(metric="cosine"),
        lambda: UMAP(output_metric="haversine", n_epochs=60),
        lambda: TSNE(max_iter=200),
        SpectralEmbedding,
        Isomap,
        ClassicalMDS,
    ],
)
def test_transform_is_continuous_at_training_rows(make_model, small_and_large_paths):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10, 40))[rng.integers(10, size=700)] + rng.normal(size=(700, 40))
    model = make_model().fit(X)
    shifts = np.linalg.norm(model.transform(X.astype(np.float16)) - model.embedding_, axis=1)
    assert shifts.max() < 0.005 * model.embedding_.std()


@pytest.mark.parametrize("column_count", [1, 5, 30])
def test_one_component_umap_of_a_single_cluster_has_no_gaps(column_count):
    X = np.random.default_rng(0).random((4000, column_count))
    coordinates = UMAP(n_components=1, random_state=0).fit_transform(X)[:, 0]
    counts = np.histogram(coordinates, 40, np.quantile(coordinates, [0.1, 0.9]))[0]
    # Over seeds the ratio is 0.1 to 0.18, and 0.34 to 1 if the embedding breaks into clusters.
    assert counts.std() < 0.25 * counts.mean()
    assert counts.min() > 0.1 * counts.mean()


def test_one_component_tsne_matches_barnes_hut():
    X = np.random.default_rng(0).normal(size=(2500, 30))
    mesh, tree = (TSNE(1, method=name, random_state=0).fit(X) for name in ("auto", "barnes_hut"))
    assert mesh.kl_divergence_ < 1.01 * tree.kl_divergence_
    assert mesh.embedding_.std() < 1.2 * tree.embedding_.std()


@pytest.mark.parametrize("exaggeration", [2, 4])
def test_late_exaggeration_creates_no_outliers(exaggeration):
    X, y = make_blobs(3000, 30, centers=3, random_state=0)
    embedding = TSNE(late_exaggeration=exaggeration, random_state=0).fit_transform(X)
    for label in range(3):
        radii = np.linalg.norm(embedding[y == label] - embedding[y == label].mean(axis=0), axis=1)
        assert radii.max() < max(1.5 * np.quantile(radii, 0.99), 0.01 * embedding.std())


@pytest.mark.parametrize("labeled_fraction", [0.02, 1])
def test_supervised_umap_unrolls_a_manifold(labeled_fraction):
    X, latent = make_roll(2000)
    is_labeled = np.random.default_rng(0).random(2000) < labeled_fraction
    y = np.where(is_labeled, latent[:, 0] // 25, -1).astype(int)
    assert correlate_distances(latent, UMAP(random_state=0).fit_transform(X, y)) > 0.9


def test_tied_sparse_rows_form_no_ring():
    embedding = UMAP(random_state=0).fit_transform(sparse.identity(3000, format="csr"))
    radii = np.linalg.norm(embedding - embedding.mean(axis=0), axis=1)
    assert np.mean(radii < radii.max() / 2) > 0.1


@pytest.mark.filterwarnings("ignore:The kNN graph has")
@pytest.mark.parametrize("estimator", [ClassicalMDS, Isomap])
@pytest.mark.parametrize("offset", [25, 200])
def test_landmarks_weight_a_small_far_cluster_as_the_exact_method_does(estimator, offset):
    X = np.random.default_rng(0).normal(size=(1500, 4)) * [3, 2, 1, 0.1]
    X[:2, 3] += offset
    expected = estimator(n_landmarks=None).fit_transform(X)
    for seed in range(3):
        actual = estimator(n_landmarks=100, random_state=seed).fit_transform(X)
        radii = (np.linalg.norm(points[:2], axis=1) for points in (actual, expected))
        np.testing.assert_allclose(*radii, atol=0.25 * offset)


def test_umap_leaves_no_holes_in_a_small_gaussian_cluster():
    X = np.random.default_rng(0).normal(size=(3000, 3))
    embedding = UMAP(random_state=0).fit_transform(X)
    queries = np.random.default_rng(0).uniform(-1.2, 1.2, (2000, 2))
    distances = KDTree((embedding - embedding.mean(axis=0)) / embedding.std()).query(queries)[0]
    assert np.quantile(distances, 0.95) < 0.21
