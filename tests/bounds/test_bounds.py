import math

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse, stats
from scipy.spatial.distance import pdist

from lowdim import RandomProjection, bounds
from lowdim.bounds.manifold import _compute_chord_width
from lowdim.linear.random_projections import METHODS, draw_random_map


def compute_distortion(X, Z):
    return np.abs(pdist(Z, "sqeuclidean") / pdist(X, "sqeuclidean") - 1).max()


def make_closed_curve(point_count, column_count, harmonic_count=3):
    angles = np.outer(
        np.linspace(0, 2 * np.pi, point_count, endpoint=False), np.arange(1, harmonic_count + 1)
    )
    rng = np.random.default_rng(0)
    basis = np.linalg.qr(rng.normal(size=(column_count, 2 * harmonic_count))).Q
    return np.hstack([np.cos(angles), np.sin(angles)]) @ basis.T


def test_point_bound_is_the_smallest_that_the_exact_tails_allow():
    assert bounds.for_points(1000, 0.2, 0.01) == 1700
    k = np.arange(1, 3000)
    for point_count, eps, delta in [(2, 0.5, 0.3), (40, 0.3, 0.05), (10**9, 0.9, 1e-9)]:
        tails = stats.chi2.cdf(k * (1 - eps), k) + stats.chi2.sf(k * (1 + eps), k)
        assert (
            bounds.for_points(point_count, eps, delta)
            == k[math.comb(point_count, 2) * tails <= delta][0]
        )


@pytest.mark.parametrize("method", METHODS)
def test_point_bound_failure_rate_is_at_most_delta(method):
    X, k = np.eye(12, 256), bounds.for_points(12, 0.5, 0.2)
    errors = [
        compute_distortion(X, draw_random_map(method, 256, k, seed).apply(X)) for seed in range(400)
    ]
    failure_rate = np.mean(np.array(errors) > 0.5)
    assert (0.08 if method == "gaussian" else 0) <= failure_rate <= 0.2


@pytest.mark.parametrize("dim", [1, 2, 8])
def test_subspace_bound_failure_rate_is_at_most_delta(dim):
    def estimate_failure_rate(k):
        matrices = [draw_random_map("gaussian", dim, k, seed).matrix for seed in range(1000)]
        return np.mean(np.abs(np.linalg.svd(matrices, compute_uv=False) ** 2 - 1).max(axis=1) > 0.5)

    k = bounds.for_subspace(dim, 0.5, 0.1)
    assert estimate_failure_rate(k) <= 0.1 + 2 * math.sqrt(0.09 / 1000)
    assert estimate_failure_rate(k // 8) > 0.1


@pytest.mark.parametrize("dim", [1, 2, 10, 100])
def test_sphere_bound_exceeds_the_bound_of_its_span(dim):
    """The directions of a sphere's chords cover its span."""
    area = 2 * math.pi ** ((dim + 1) / 2) / math.gamma((dim + 1) / 2)
    bound = bounds.for_manifold(dim, 0.2, reach=1, volume=area)
    assert 1 < int(bound) / bounds.for_subspace(dim + 1, 0.2) < 50
    assert bounds.for_manifold(dim, 0.2, reach=3, volume=area * 3.0**dim) == bound


def test_gaussian_width_of_curve_chords_is_below_its_bound():
    X = make_closed_curve(200, 40, harmonic_count=20)
    i, j = np.triu_indices(200, 1)
    chords = (X[i] - X[j]) / pdist(X)[:, None]
    width = np.abs(chords @ np.random.default_rng(0).normal(size=(40, 100))).max(axis=0).mean()
    length = 2 * np.pi * np.linalg.norm(np.arange(1, 21))
    max_reach = 20**0.5  # The radius of the sphere that contains the curve.
    assert width < _compute_chord_width(1, math.log(length / (2 * max_reach))) < 4 * width


def test_covering_number_approximates_volume_and_reach():
    # Balls of radius 1/2 on the unit circle.
    ball_count = math.ceil(2 * math.pi / (4 * math.asin(1 / 4)))
    exact = int(bounds.for_manifold(1, reach=1, volume=2 * math.pi))
    assert exact <= int(bounds.for_manifold(1, covering_number=ball_count)) < 1.1 * exact


def test_manifold_bound_reports_whether_it_is_below_ambient():
    small, large = (
        bounds.for_manifold(2, covering_number=99, ambient=ambient) for ambient in (784, 10**6)
    )
    assert (small.reduces, large.reduces) == (False, True)
    assert "not below ambient=784" in repr(small)
    assert "measured" not in repr(large)


@pytest.mark.parametrize("method", METHODS)
def test_random_projection_reproduces_the_measurement(method):
    X = make_closed_curve(300, 500)
    measurement = bounds.measured(X, 0.4, method=method, random_state=np.random.default_rng(0))

    def compute_error(k):
        model = RandomProjection(k, method=method, random_state=measurement.random_state)
        return compute_distortion(X, model.fit_transform(X))

    assert_allclose(measurement.distortion, compute_error(measurement.n_components))
    assert measurement.distortion <= 0.4 < compute_error(measurement.n_components - 1)
    assert int(measurement) < bounds.for_points(300, 0.4)
    assert "all 300 rows" in repr(measurement)


def test_measurement_is_invariant_to_duplicates_format_translation_and_scale():
    X = make_closed_curve(50, 400)
    expected = int(bounds.measured(X, 0.4, random_state=0))
    for rows in (np.vstack([X, X]), sparse.csr_array(X), X + 1e6, X * 1e200):
        assert int(bounds.measured(rows, 0.4, random_state=0)) == expected
    assert "20 of 50 rows" in repr(bounds.measured(X, 0.4, max_rows=20, random_state=0))


@pytest.mark.parametrize("X", [np.eye(8), np.arange(5)[:, None]])
def test_measurement_reports_irreducible_input(X):
    measurement = bounds.measured(X, 0.05, random_state=0)
    assert (measurement.reduces, measurement.n_components) == (False, X.shape[1])
    assert repr(measurement).startswith("No gaussian projection")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bounds.for_points(1), "n_points"),
        (lambda: bounds.for_points(9, eps=1), "eps must be below 1"),
        (lambda: bounds.for_subspace(3, delta=0), "delta"),
        (lambda: bounds.for_manifold(2, volume=9), "either reach and volume"),
        (lambda: bounds.for_manifold(2, reach=9, volume=1), "volume=1 is too small"),
        (lambda: bounds.measured([[0, 1], [2, np.nan]]), "row 1, column 1"),
    ],
)
def test_invalid_argument_raises_with_its_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
