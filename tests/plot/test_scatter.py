import io
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal

from lowdim import plot
from lowdim.plot.colors import GRAY, SEQUENTIAL_COLORMAP

POINTS = np.random.default_rng(0).normal(size=(60, 2))


def draw_embedding(points, color=None, **options):
    ax = Figure().add_subplot()
    assert plot.embedding(points, color, ax=ax, **options) is ax
    ax.figure.savefig(io.BytesIO(), format="png")
    return ax


def get_legend_colors(ax):
    entries = zip(ax.get_legend().get_texts(), ax.get_legend().legend_handles, strict=True)
    return {text.get_text(): handle.get_color() for text, handle in entries}


def get_markers(ax):
    return np.asarray(ax.collections[0].get_offsets()), ax.collections[0].get_facecolors()[:, :3]


def test_marker_colors_match_legend():
    ax = draw_embedding(POINTS, np.where(POINTS[:, 0] < 0, "left", "right"))
    xy, colors = get_markers(ax)
    color_by_name = get_legend_colors(ax)
    assert color_by_name["left"] != color_by_name["right"]
    assert_allclose(colors, [color_by_name["left" if x < 0 else "right"] for x in xy[:, 0]])
    assert_array_equal(np.sort(xy, axis=0), np.sort(POINTS, axis=0))


@pytest.mark.parametrize(
    ("labels", "names"),
    [
        (["c10", "c2", None], ["c2", "c10", "(missing)"]),
        (["a", " a", np.nan], ["a", "(missing)"]),
        ([b"a", "b", pd.NA], ["a", "b", "(missing)"]),
        ([b"\xff", b"\xfe", "a"], [r"\xfe", r"\xff", "a"]),
        (["type-10", "Type-2", "-3"], ["-3", "Type-2", "type-10"]),
        ([10.0, -1.0, np.nan], ["-1", "10", "(missing)"]),
        ([r"$\bad{$", "_hidden", "x"], [r"$\bad{$", "_hidden", "x"]),
    ],
)
def test_the_legend_is_plain_text_in_natural_order(labels, names):
    assert list(get_legend_colors(draw_embedding(POINTS, labels * 20, label=r"$\bad{$"))) == names


def test_many_categories_are_annotated_and_the_smallest_are_gray():
    labels = [f"type {i}" for i in [*range(30), *range(20), *range(30, 40)]]
    ax = draw_embedding(POINTS, labels)
    assert list(get_legend_colors(ax))[::29] == ["1: type 0", "30: type 29"]
    assert list(get_legend_colors(ax))[-1] == "(10 more)"
    assert len(set(get_legend_colors(ax).values())) == 31
    assert len(ax.texts) == 30


def test_continuous_values_have_colorbar_and_increasing_lightness():
    ax = draw_embedding(POINTS, POINTS[:, 0], label=r"$\bad{$")
    xy, colors = get_markers(ax)
    assert ax.get_legend() is None
    assert_allclose(ax.figure.axes[1].get_ylim(), [POINTS[:, 0].min(), POINTS[:, 0].max()])
    assert (np.diff(colors[np.argsort(xy[:, 0]), 1]) >= 0).all()


def test_downsampling_is_independent_of_class_size_and_row_order():
    rng = np.random.default_rng(0)
    points = rng.integers(20, size=(200_000, 2))
    ax = draw_embedding(points, np.repeat(["first", "last", "rare"], [98_000, 98_000, 4000]))
    xy, colors = get_markers(ax)
    assert len(xy) == len(np.unique(xy, axis=0)) == 400
    fractions = [
        np.isclose(colors, color).all(axis=1).mean() for color in get_legend_colors(ax).values()
    ]
    assert_allclose(fractions, 1 / 3, atol=0.1)


def test_sparse_regions_have_lower_opacity():
    ax = draw_embedding(np.vstack([np.repeat(POINTS[:30], 50, axis=0), POINTS[30:]]))
    is_dense = np.isin(get_markers(ax)[0][:, 0], POINTS[:30, 0])
    assert_allclose(ax.collections[0].get_facecolors()[:, 3], np.where(is_dense, 1, 0.3))


@pytest.mark.parametrize("values", [[0.5, 1.5, None], [np.nan] * 3])
def test_missing_values_are_gray(values):
    ax = draw_embedding(POINTS[:3], values, categorical=None if values[2] is None else False)
    xy, colors = get_markers(ax)
    assert ax.get_legend() is None
    assert_allclose(colors[xy[:, 0] == POINTS[2, 0]], [GRAY])


def test_trust_has_a_fixed_scale(ax):
    assert plot.trust(POINTS, np.where(POINTS[:, 0] < 0, 0.4, 0.6), ax=ax) is ax
    xy, colors = get_markers(ax)
    assert_allclose(colors, SEQUENTIAL_COLORMAP(np.where(xy[:, 0] < 0, 0.4, 0.6))[:, :3])
    with pytest.raises(ValueError, match="between 0 and 1"):
        plot.trust(POINTS, POINTS[:, 0], ax=ax)


@pytest.mark.parametrize(("component_count", "xlabel"), [(1, "random jitter"), (5, "1 of 5")])
def test_x_label_describes_component_count_other_than_two(component_count, xlabel):
    points = np.random.default_rng(0).normal(size=(20, component_count))
    ax = draw_embedding(points)
    assert_array_equal(np.sort(get_markers(ax)[0][:, 0]), np.sort(points[:, 0]))
    assert xlabel in ax.get_xlabel()


def test_invalid_arguments_raise_descriptive_errors():
    with pytest.raises(ValueError, match="60 values"):
        draw_embedding(POINTS, [1, 2])
    with pytest.raises(ValueError, match="row 1"):
        draw_embedding([[0, 0], [0, np.nan]])


@pytest.mark.parametrize(
    "color",
    [np.arange(60.0), ["\x1b[31m", "a\x00b", "\uffff\ud800"] * 20, list("abcdefghijk\x07") * 5],
    ids=["colorbar", "legend", "tags"],
)
def test_svg_is_well_formed_with_control_characters(color):
    draw_embedding(POINTS, color, label="title\x08").figure.savefig(
        file := io.BytesIO(), format="svg"
    )
    assert ElementTree.fromstring(file.getvalue()).tag.endswith("svg")
    assert rb"title\x08" in file.getvalue()
