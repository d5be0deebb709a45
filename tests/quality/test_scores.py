import tracemalloc

import numpy as np
import pytest
from helpers import make_blobs, make_low_rank
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.spatial.distance import cdist, pdist
from sklearn import manifold
from sklearn.datasets import make_swiss_roll

from lowdim import quality

X = make_low_rank(1300, 80).astype(float)
Y = X[:, :3]


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize(
    ("column_count", "container"), [(80, np.array), (9, np.array), (9, sparse.csr_matrix)]
)
def test_trustworthiness_equals_scikit_learns(metric, column_count, container):
    score = quality.trustworthiness(container(X[:, :column_count]), Y, metric=metric)
    assert float(score) == pytest.approx(
        manifold.trustworthiness(X[:, :column_count], Y, metric=metric), abs=5e-6
    )
    assert score.standard_error == 0


def test_report_matches_reference_definitions():
    report = quality.assess(X, Y, random_state=0)
    a, b = (np.argsort(cdist(matrix, matrix))[:, 1:16] for matrix in (X, Y))
    recall = (a[:, :, None] == b[:, None]).any(axis=2).mean()
    assert report.recall.value == pytest.approx(recall, abs=1e-4)
    assert report.recall == quality.neighbor_recall(X, Y)
    assert report.continuity.value == pytest.approx(
        manifold.trustworthiness(Y, X, n_neighbors=15), abs=5e-6
    )
    assert report.continuity == quality.continuity(cdist(X, X), Y, 15, metric="precomputed")
    correlation = stats.spearmanr(pdist(X), pdist(Y)).statistic
    for score in (report.distance_correlation, quality.distance_correlation(X, Y, random_state=1)):
        assert score.value == pytest.approx(correlation, abs=4 * score.standard_error)
    i, j, k = np.random.default_rng(0).integers(1300, size=(3, 100_000))
    orders = [(D := cdist(matrix, matrix))[i, j] < D[i, k] for matrix in (X, Y)]
    for score in (report.triplet_accuracy, quality.triplet_accuracy(X, Y, random_state=1)):
        assert score.value == pytest.approx(np.mean(orders[0] == orders[1]), abs=0.015)
    assert "triplet accuracy" in repr(report)


def test_standard_errors_match_sampling_variance():
    expected = quality.trustworthiness(X, Y).value
    scores = [
        quality.trustworthiness(X, Y, sample_size=100, random_state=seed) for seed in range(30)
    ]
    assert 0.6 < np.std([(score.value - expected) / score.standard_error for score in scores]) < 1.5


@pytest.mark.parametrize("scale", [1, 1e-200, 1e200])
def test_similarity_transform_scores_one_at_any_scale(scale):
    rows = np.vstack([X[:300, :4], X[:50, :4]])
    report = quality.assess((rows + 1000) * scale, 3 * rows[:, ::-1], random_state=0)
    assert_allclose([score.value for score in vars(report).values()], 1, atol=2e-3)


def test_report_is_independent_of_n_jobs():
    ties = np.rint(X[:, :20])
    assert quality.assess(ties, Y.round(1), random_state=0, n_jobs=1) == quality.assess(
        ties, Y.round(1), random_state=0, n_jobs=3
    )


@pytest.mark.parametrize("row_count", [600, 4000])
def test_row_scores_are_low_for_displaced_rows(row_count):
    rows, y = make_blobs(row_count, columns=4)
    points = rows[:, :3].copy()
    points[:10] = points[y != y[0]][-10:]
    displaced_rows = np.flatnonzero(np.linalg.norm(points - rows[:, :3], axis=1) > 8)
    scores = quality.row_scores(rows, points, random_state=0)
    assert scores[displaced_rows].max() < 0.7 < 0.75 < scores[10:].min()


def test_distortion_against_euclidean_and_geodesic_distances():
    rows, angle = make_swiss_roll(3000, random_state=0)
    unrolled = np.column_stack([(angle * np.hypot(1, angle) + np.arcsinh(angle)) / 2, rows[:, 1]])
    assert quality.distortion(rows, unrolled, geodesic=True, random_state=0).stress.value < 0.03
    assert quality.distortion(rows, unrolled, random_state=0).stress.value > 0.3
    doubled = quality.distortion(rows, 2 * rows, random_state=0)
    assert_allclose(doubled.ratios, 2, rtol=1e-5)
    assert doubled.eps == pytest.approx(3, rel=1e-4)


@pytest.mark.parametrize(
    ("rows", "points", "message"),
    [
        (X, Y[:5], "1300 and 5"),
        (X, Y * [1, np.nan, 1], "Y contains NaN at row 0, column 1"),
        (X[:9], Y[:9], "n_neighbors=5"),
    ],
)
def test_invalid_input_raises_descriptive_error(rows, points, message):
    with pytest.raises(ValueError, match=message):
        quality.trustworthiness(rows, points)


@pytest.mark.parametrize("container", [np.array, sparse.csr_matrix])
@pytest.mark.parametrize(
    ("metric", "offset"), [("cosine", 0), ("euclidean", 0), ("euclidean", 1e9)]
)
def test_zero_rows_and_large_offset_match_precomputed_distances(container, metric, offset):
    rows = np.random.default_rng(0).normal(size=(1100, 70))
    rows[:300] = 0
    distances = np.nan_to_num(cdist(rows, rows, metric), nan=1)
    distances[:300, :300] = 0
    expected = quality.trustworthiness(distances, Y[:1100], metric="precomputed").value
    score = quality.trustworthiness(container(rows + offset), Y[:1100], metric=metric)
    assert score.value == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("score", [quality.assess, quality.row_scores])
def test_a_memory_map_is_not_copied(score, tmp_path):
    np.save(tmp_path / "X.npy", make_low_rank(20_000, 1000, rank=3))
    rows = np.load(tmp_path / "X.npy", mmap_mode="r")
    score(rows, rows[:, :2], random_state=0, n_jobs=1)  # Excludes compilation's memory.
    tracemalloc.start()
    try:
        score(rows, rows[:, :2], random_state=0, n_jobs=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.75 * rows.nbytes


def make_curved_embedding(output_metric):
    """Return points in the coordinates of `output_metric`, and their true pairwise distances."""
    points = np.random.default_rng(0).normal(size=(300, 3))
    if output_metric == "hyperboloid":
        heights = np.sqrt(1 + (points**2).sum(axis=1))
        distances = np.arccosh(np.maximum(np.outer(heights, heights) - points @ points.T, 1))
    elif output_metric == "haversine":
        distances = np.arccos(1 - cdist(points, points, "cosine"))
        x, y, z = points.T
        points = np.column_stack([np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)])
    else:
        distances = cdist(points, points, output_metric)
    return points, distances * (1 - np.eye(300))


@pytest.mark.parametrize("output_metric", ["cosine", "cityblock", "haversine", "hyperboloid"])
def test_isometric_embedding_is_perfect_only_under_its_output_metric(output_metric):
    points, distances = make_curved_embedding(output_metric)
    options = {"metric": "precomputed", "output_metric": output_metric, "random_state": 0}
    scores = [*vars(quality.assess(distances, points, **options)).values()]
    for name in ["neighbor_recall", "trustworthiness", "continuity", "triplet_accuracy"]:
        scores.append(getattr(quality, name)(distances, points, **options))
    scores.append(quality.distance_correlation(distances, points, **options))
    assert_allclose([score.value for score in scores], 1, atol=1e-3)
    assert quality.row_scores(distances, points, **options).min() > 0.999
    assert_allclose(quality.distortion(distances, points, **options).ratios, 1, rtol=1e-4)
    assert quality.neighbor_recall(distances, points, metric="precomputed").value < 0.95


@pytest.mark.parametrize(
    ("output_metric", "message"), [("cosin", "Did you mean 'cosine'"), ("haversine", "2 column")]
)
def test_invalid_output_metric_raises(output_metric, message):
    with pytest.raises(ValueError, match=f"output_metric='{output_metric}'.*{message}"):
        quality.assess(X, Y, output_metric=output_metric)


def test_latitude_in_spherical_embedding_raises_with_conversion_hint():
    points, distances = make_curved_embedding("haversine")
    points[:, 0] = np.pi / 2 - points[:, 0]
    with pytest.raises(ValueError, match=r"Y must hold a polar angle.*np.pi / 2 - latitude"):
        quality.assess(distances, points, metric="precomputed", output_metric="haversine")
