import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.datasets import make_swiss_roll

from lowdim.geometry import intrinsic_dimension, reach
from lowdim.geometry.covering import compute_net_radii

ROW_COUNT = 5000
METHODS = ["mle", "twonn", "local_pca", "covering", "doubling"]


def embed_randomly(points, column_count=40):
    rng = np.random.default_rng(1)
    return points @ np.linalg.qr(rng.normal(size=(column_count, points.shape[1])))[0].T + 5


def sample_sphere(dimension, radius=1.0):
    points = np.random.default_rng(0).normal(size=(ROW_COUNT, dimension + 1))
    return radius * points / np.linalg.norm(points, axis=1, keepdims=True)


def sample_cube(dimension):
    return np.random.default_rng(0).random((ROW_COUNT, dimension))


def sample_torus(major_radius=3.0, minor_radius=1.0):
    a, b = np.random.default_rng(0).uniform(0, 2 * np.pi, (2, ROW_COUNT))
    return np.column_stack(
        [
            (major_radius + minor_radius * np.cos(b)) * np.cos(a),
            (major_radius + minor_radius * np.cos(b)) * np.sin(a),
            minor_radius * np.sin(b),
        ]
    )


SHAPES = {
    "circle": (sample_sphere(1), 1),
    "sphere": (sample_sphere(2), 2),
    "torus": (sample_torus(), 2),
    "roll": (make_swiss_roll(ROW_COUNT, random_state=0)[0], 2),
    "cube": (sample_cube(3), 3),
    "3-sphere": (sample_sphere(3), 3),
    "5-cube": (sample_cube(5), 5),
    "5-sphere": (sample_sphere(5), 5),
}


@pytest.mark.parametrize("name", SHAPES)
def test_known_dimensions(name):
    points, dimension = SHAPES[name]
    tolerances = {"mle": 0.1, "twonn": 0.1, "local_pca": 0.21} | (
        {"covering": 0.25} if dimension <= 3 else {}
    )
    for method, tolerance in tolerances.items():
        result = intrinsic_dimension(embed_randomly(points), method, random_state=0)
        assert result.dimension == pytest.approx(dimension, rel=tolerance), method
        assert len(result.scales) == len(result.curve) > 2
        assert (np.diff(result.scales) > 0).all()


def test_doubling_dimension_is_within_a_constant_factor():
    for dimension in (1, 2, 3):
        assert (
            dimension
            <= intrinsic_dimension(
                embed_randomly(sample_sphere(dimension)), "doubling", random_state=0
            ).dimension
            <= 2.5 * dimension
        )


@pytest.mark.parametrize(("min_radius", "max_size"), [(0.0, 40), (0.3, 200), (0.0, 200)])
def test_net_radii_match_reference_farthest_point_traversal(min_radius, max_size):
    distances, rows = cdist(sample_cube(3)[:300], sample_cube(3)[:300]), np.arange(250, 50, -1)
    centers, expected = [rows[0]], []
    while len(expected) < max_size and min_radius not in expected:
        net_distances = distances[np.ix_(centers, rows)].min(axis=0)
        centers.append(rows[net_distances.argmax()])
        expected.append(max(net_distances.max(), min_radius))
    assert compute_net_radii(distances, rows, min_radius, max_size).tolist() == expected


def test_mle_per_row_matches_formula():
    X = np.vstack([np.pad(sample_cube(1)[:400], [(0, 0), (0, 3)]), sample_cube(4)[:400] + 9])
    radii = KDTree(X).query(X, 21)[0][:, 1:]
    expected = 19 / np.log(radii[:, -1:] / radii).sum(axis=1)
    for matrix in (X, sparse.csr_matrix(X)):
        result = intrinsic_dimension(matrix, random_state=0)
        assert_allclose(result.per_row, expected, rtol=1e-3)
        assert result.dimension == pytest.approx(1 / np.mean(1 / expected), rel=1e-4)


def test_the_curve_shows_noise_at_fine_scales():
    X = embed_randomly(sample_sphere(2)) + 0.01 * np.random.default_rng(2).normal(
        size=(ROW_COUNT, 40)
    )
    curve = intrinsic_dimension(X, random_state=0).curve
    assert curve[0] > 3 > 2.3 > curve[-1]


@pytest.mark.parametrize("method", METHODS)
def test_dimension_is_invariant_to_duplicates_scale_and_thread_count(method):
    X = sample_sphere(2)[:1500]
    expected = intrinsic_dimension(X, method, random_state=0, n_jobs=1)
    actual = intrinsic_dimension(
        np.vstack([X, X[:700], X[:700]]) * 2.0**-400, method, random_state=0
    )
    assert actual.dimension == pytest.approx(expected.dimension, rel=1e-4)
    assert_allclose(actual.scales * 2.0**400, expected.scales, rtol=1e-4)


def add_near_duplicates(X, kind):
    rng = np.random.default_rng(2)
    if kind == "rounded":
        return np.vstack([X, np.nextafter(X[:300], np.float32(np.inf))])
    repeats = {
        "pairs": np.ones(len(X), int),
        "groups": rng.integers(8, size=len(X)),
        "full lists": 19 * (np.arange(len(X)) < 200),
        "large groups": 60 * (np.arange(len(X)) < 40),
    }[kind]
    duplicates = X.repeat(repeats, axis=0)
    noise = 1e-6 if kind == "groups" else 1e-4
    return np.vstack([X, duplicates + noise * rng.normal(size=duplicates.shape).astype(np.float32)])


@pytest.mark.parametrize("kind", ["rounded", "pairs", "groups", "full lists", "large groups"])
@pytest.mark.parametrize("method", METHODS)
def test_near_duplicates_count_once(method, kind):
    X = embed_randomly(sample_sphere(3)[:1000], 10).astype(np.float32)
    expected = intrinsic_dimension(X, method, random_state=0)
    actual = intrinsic_dimension(add_near_duplicates(X, kind), method, random_state=0)
    assert actual.dimension == pytest.approx(expected.dimension, rel=0.01)
    if method == "mle":
        assert_allclose(actual.per_row[:1000], expected.per_row, rtol=0.01)
        assert actual.per_row[-1] in actual.per_row[:1000]


def test_distant_clusters_are_not_near_duplicates():
    X = sample_cube(3)[:1000] + 1e6 * (np.arange(1000) % 3)[:, None]
    assert intrinsic_dimension(X, random_state=0).dimension == pytest.approx(3, rel=0.15)


@pytest.mark.parametrize("cluster_count", [18, 30, 100])
@pytest.mark.parametrize("separation", [1e3, 1e4])
def test_many_tight_clusters_are_not_near_duplicates(cluster_count, separation):
    rng = np.random.default_rng(0)
    centers = separation * rng.normal(size=(cluster_count, 40))
    X = centers.repeat(60, axis=0) + embed_randomly(rng.normal(size=(60 * cluster_count, 3)))
    assert intrinsic_dimension(X, random_state=0).dimension == pytest.approx(3, rel=0.2)


def test_a_densely_sampled_curve_is_not_one_group_of_near_duplicates():
    X = np.vstack([sample_cube(1)[:3000] / 5, 1 + 50 * sample_cube(1)])
    per_row = intrinsic_dimension(X, random_state=0).per_row
    assert len(np.unique(per_row[:3000])) > 2900
    assert np.median(per_row[:3000]) == pytest.approx(1, rel=0.1)


def test_spreads_match_the_sampling_distribution():
    """For k neighbors, a row's estimate is d (k - 1) over a Gamma(k - 1) variable."""
    quartiles = 2 * 19 / stats.gamma(19).ppf([0.75, 0.25])
    spread = intrinsic_dimension(sample_sphere(2), random_state=0).spread
    assert spread == pytest.approx(
        np.ptp(quartiles) / np.ptp(stats.norm.ppf([0.25, 0.75])), rel=0.1
    )
    results = [
        intrinsic_dimension(X, "twonn", random_state=0) for X in np.split(sample_sphere(2), 20)
    ]
    deviation = np.std([result.dimension for result in results])
    assert results[0].spread == pytest.approx(deviation, rel=0.5)


def test_reach_ignores_near_duplicates():
    X = add_near_duplicates(sample_sphere(2)[:2000].astype(np.float32), "groups")
    result = reach(X, random_state=0)
    assert (result.dimension, result.reach) == (2, pytest.approx(1, rel=0.1))


@pytest.mark.parametrize("metric", ["cosine", "correlation", "sqeuclidean"])
@pytest.mark.parametrize("method", ["mle", "twonn", "covering", "doubling"])
def test_squared_distances_give_the_euclidean_dimension(method, metric):
    # Centered unit rows.
    X = np.hstack([sample_sphere(2)[:1000], -sample_sphere(2)[:1000]]) / np.sqrt(2)
    expected = intrinsic_dimension(X, method, random_state=0)
    actual = intrinsic_dimension(X, method, metric=metric, random_state=0)
    assert actual.dimension == pytest.approx(expected.dimension, rel=0.01)
    assert_allclose(actual.scales, expected.scales**2 / (1 + (metric != "sqeuclidean")), rtol=0.01)


@pytest.mark.parametrize("metric", ["jensen_shannon", "symmetric_kl", "hellinger", "true_angular"])
def test_dimension_of_the_simplex(metric):
    X = np.random.default_rng(0).dirichlet([5] * 4, 1000)
    assert intrinsic_dimension(X, metric=metric, random_state=0).dimension == pytest.approx(3, 0.1)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "cityblock"])
def test_precomputed_squared_distances_are_detected(metric):
    distances = cdist(sample_sphere(3)[:800], sample_sphere(3)[:800], metric)
    result = intrinsic_dimension(distances, metric="precomputed", random_state=0)
    assert result.dimension == pytest.approx(3, rel=0.1)


@pytest.mark.parametrize(
    ("points", "expected"),
    [
        (sample_sphere(1, 2), 2),
        (sample_sphere(2, 0.5), 0.5),
        (sample_sphere(3), 1),
        (sample_torus(), 1),
        (sample_torus(2, 1.3), 0.7),
    ],
    ids=["circle", "sphere", "3-sphere", "torus", "thick torus"],
)
def test_known_reaches(points, expected):
    result = reach(
        embed_randomly(np.vstack([points, points[:500]])).astype(np.float32), random_state=0
    )
    assert result.reach == pytest.approx(expected, rel=0.1)
    assert result.condition_number == 1 / result.reach
    assert result.noise < result.resolution < result.reach


def test_reach_in_four_dimensions_uses_enough_neighbors(small_and_large_paths):
    assert reach(sample_sphere(4), dimension=4, random_state=0).reach == pytest.approx(1, rel=0.1)


def test_reach_rows_are_at_the_bottleneck():
    rings = np.vstack([sample_sphere(1)[:2500], sample_sphere(1)[2500:] + np.array([2.4, 0])])
    result = reach(rings, random_state=0)
    assert result.reach == pytest.approx(0.2, rel=0.05)
    assert_allclose(np.sort(rings[list(result.rows), 0]), [1, 1.4], atol=0.05)


def test_flat_data_has_no_bottleneck_and_noisy_reach_is_near_resolution():
    assert reach(embed_randomly(sample_cube(2)).astype(np.float32), random_state=0).rows is None
    X = sample_sphere(2) + 0.05 * np.random.default_rng(1).normal(size=(ROW_COUNT, 3))
    noisy = reach(X, dimension=2, random_state=0)
    assert noisy.reach < 2 * noisy.resolution


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: intrinsic_dimension(np.ones((99, 3))), "but has 1"),
        (lambda: intrinsic_dimension(sample_cube(2), "mel"), "method"),
        (lambda: intrinsic_dimension(sample_cube(2), "twonn", n_neighbors=5), "n_neighbors"),
        (lambda: intrinsic_dimension(np.eye(50), random_state=0), "equidistant"),
        (lambda: reach(sample_sphere(12), random_state=0), "too few to estimate the reach"),
        (lambda: reach(sample_cube(2), dimension=3), "dimension=3"),
    ],
)
def test_invalid_input_raises_descriptive_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
