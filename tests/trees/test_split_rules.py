import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import pdist
from scipy.stats import kstest

from lowdim.trees import split_rules
from lowdim.trees.node_statistics import PLANE, SPHERE
from lowdim.trees.split_rules import COORDINATE, MAX, MEAN


def apply_split_rule(rule, *nodes, rng=None):
    X, offsets = np.vstack(nodes), np.cumsum([0, *map(len, nodes)])
    rows = np.arange(len(X), dtype=np.int32)
    return split_rules.split_nodes(X, rows, offsets, rule, 0, rng or np.random.default_rng(1))


def test_node_statistics_match_numpy():
    rng = np.random.default_rng(0)
    nodes = [rng.normal(size=(n, 40)).round(1) * np.r_[9, [1] * 39] for n in (300, 1023, 2500)]
    splits, goes_right = apply_split_rule(COORDINATE, *nodes)
    assert_allclose(splits.means, [node.mean(axis=0) for node in nodes], atol=1e-12)
    radii = [np.linalg.norm(node - node.mean(axis=0), axis=1).max() for node in nodes]
    assert_allclose(splits.radii, radii, rtol=1e-6)
    medians = [np.quantile(node[:, 0], 0.5, method="lower") for node in nodes]
    assert_array_equal(splits.thresholds, medians)
    assert_array_equal(goes_right[:300], nodes[0][:, 0] > medians[0])


@pytest.mark.parametrize("rule", [COORDINATE, MAX, MEAN])
def test_parallel_split_matches_serial_split(rule, monkeypatch):
    nodes = np.split(np.random.default_rng(0).normal(size=(1000, 50)), [10, 700])
    expected, expected_goes_right = apply_split_rule(rule, *nodes)
    monkeypatch.setattr(split_rules, "_MAX_SERIAL_VALUES", 10_000)
    splits, goes_right = apply_split_rule(rule, *nodes)
    assert_array_equal(goes_right, expected_goes_right)
    for actual_field, expected_field in zip(splits, expected, strict=True):
        assert_allclose(actual_field, expected_field, atol=1e-6)


def test_coordinate_rule_splits_the_column_of_largest_deviation_at_its_median():
    X = np.random.default_rng(0).normal(size=(101, 3)) * [1, 5, 0] + [50, 0, 1e9]
    splits, _ = apply_split_rule(COORDINATE, X)
    assert (splits.kinds[0], splits.thresholds[0]) == (1, np.median(X[:, 1]))


def test_max_rule_threshold_is_uniform_over_the_projected_range():
    X = np.random.default_rng(0).normal(size=(21, 5))
    splits, goes_right = apply_split_rule(MAX, *[X] * 500)
    assert_allclose(np.linalg.norm(splits.directions, axis=1), 1, rtol=1e-6)
    projections = splits.directions[:, :5] @ (X - X.mean(axis=0)).T
    assert_array_equal(goes_right, (projections > splits.thresholds[:, None]).ravel())
    fractions = (splits.thresholds - projections.min(axis=1)) / np.ptp(projections, axis=1)
    assert kstest(fractions, "uniform").pvalue > 0.01


def test_max_rule_threshold_is_within_the_jitter_of_the_median():
    X = np.eye(400)[:3]  # The rows are equidistant, so the jitter is the same for any pivot.
    jitter = 6 * pdist(X)[0] / 20

    # Along a random direction, the projections rarely span more than the jitter.
    class AlignedGenerator(np.random.Generator):
        def standard_normal(self, shape):
            return np.broadcast_to(X[0] - X[1], shape)

    thresholds = apply_split_rule(MAX, *[X] * 3000, rng=AlignedGenerator(np.random.PCG64(0)))[
        0
    ].thresholds
    assert_allclose([thresholds.min(), thresholds.max()], [-jitter, jitter], rtol=0.01)


def test_mean_rule_splits_by_distance_only_where_there_are_outliers():
    uniform = np.random.default_rng(0).random((101, 4))
    with_outlier = np.vstack([uniform[1:], np.full(4, 30)])
    splits, _ = apply_split_rule(MEAN, uniform, with_outlier)
    assert_array_equal(splits.kinds, [PLANE, SPHERE])
    projections = (uniform - uniform.mean(axis=0)) @ splits.directions[0, :4]
    distances = np.linalg.norm(with_outlier - with_outlier.mean(axis=0), axis=1)
    assert_allclose(splits.thresholds, [np.median(projections), np.median(distances)], atol=1e-6)
