import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.decomposition import PCA

from lowdim import geometry, plot, quality

X = np.random.default_rng(0).normal(size=(300, 4)) * [4, 3, 2, 1]


def get_legend_texts(ax):
    return [text.get_text() for text in ax.get_legend().get_texts()]


def test_scree_draws_variance_ratios_and_their_cumulative_sum(ax):
    variance_ratios = PCA().fit(X).explained_variance_ratio_
    assert plot.scree(variance_ratios, ax=ax) is ax
    assert_array_equal(ax.patches[0].get_data().values, variance_ratios)
    assert_allclose(ax.lines[0].get_xydata()[[0, -1]], [[1, variance_ratios[0]], [4, 1]])


@pytest.mark.parametrize(("draw", "first_x"), [(plot.residual_variance, 1), (plot.tree_radii, 0)])
def test_named_curves_have_distinct_markers(ax, draw, first_x):
    assert draw({"_a": [3, 2, 1], r"$\bad{$": [5, 4]}, ax=ax) is ax
    assert get_legend_texts(ax) == ["_a", r"$\bad{$"]
    assert_array_equal(ax.lines[1].get_xydata(), [[first_x, 5], [first_x + 1, 4]])
    assert ax.lines[0].get_marker() != ax.lines[1].get_marker()


def test_single_curve_has_no_legend_and_estimator_argument_raises(ax):
    assert plot.residual_variance([0.0], ax=ax).get_legend() is None
    with pytest.raises(ValueError, match="got PCA"):
        plot.scree(PCA(), ax=ax)


def test_the_dimension_curve_is_drawn_against_a_logarithmic_radius(ax):
    estimate = geometry.intrinsic_dimension(X)
    assert plot.dimension_curve(estimate, ax=ax) is ax
    assert_array_equal(ax.lines[0].get_data(), [estimate.scales, estimate.curve])
    assert ax.get_xscale() == "log"
    assert get_legend_texts(ax)[0].startswith(f"{estimate.method}: {estimate.dimension:.1f}")


def test_a_scaled_copy_lies_on_the_line_of_the_shepard_diagram(ax):
    pairs = quality.distortion(X, 3 * X, random_state=0)
    assert plot.shepard(pairs, ax=ax) is ax
    x, y = np.asarray(ax.collections[0].get_offsets()).T
    assert ax.collections[0].get_array().sum() == len(pairs.original)
    assert_allclose(y, 3 * x, atol=y.max() / 25)
    assert_allclose(ax.lines[0].get_ydata(), 3 * ax.lines[0].get_xdata(), rtol=1e-4)


def test_histogram_includes_every_pair_and_reports_fraction_within_eps(ax):
    pairs = quality.distortion(X, X[:, :2], random_state=0)
    assert plot.distortion_histogram(pairs, eps=0.1, ax=ax) is ax
    assert_allclose(sum(bar.get_height() for bar in ax.containers[0]), 1)
    assert get_legend_texts(ax)[1] == f"Within eps=0.1: {np.mean(pairs.ratios**2 >= 0.9):.1%}"


def test_outlier_ratio_is_reported_and_excluded_from_histogram_range(ax):
    rows = X[:30].copy()
    rows[1] = rows[0] + 1e-3
    plot.distortion_histogram(quality.distortion(rows, X[:30], random_state=0), ax=ax)
    assert ax.get_xlim()[1] < 20
    assert "more, up to" in ax.get_legend().get_title().get_text()
