import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import pdist

from lowdim import plot

POINTS = np.random.default_rng(0).normal(size=(200, 2))


def get_drawn_edges(ax):
    rows = {tuple(point): row for row, point in enumerate(POINTS)}
    return [
        tuple(rows[tuple(endpoint)] for endpoint in segment)
        for segment in ax.collections[0].get_segments()
    ]


@pytest.mark.parametrize("convert_graph", [np.asarray, sparse.csr_matrix, sparse.coo_array])
def test_each_edge_is_drawn_once_with_opacity_by_weight(ax, convert_graph):
    graph = np.eye(200)
    graph[0, 1] = graph[1, 0] = 1
    graph[7, 3] = 0.1
    assert plot.connectivity(POINTS, convert_graph(graph), ax=ax) is ax
    assert get_drawn_edges(ax) == [(0, 1), (3, 7)]
    strong, weak = ax.collections[0].get_colors()[:, 3]
    assert strong > weak > 0


def test_max_edges_samples_uniformly(ax):
    edges = get_drawn_edges(plot.connectivity(POINTS, np.ones((200, 200)), max_edges=500, ax=ax))
    assert len(set(edges)) == 500
    assert_allclose(np.mean(edges), 100, atol=8)


def test_empty_graph_draws_no_edges(ax):
    assert get_drawn_edges(plot.connectivity(POINTS, sparse.csr_array((200, 200)), ax=ax)) == []


def test_thumbnails_are_upright_centered_and_nonoverlapping(ax):
    images = np.arange(200)[:, None, None] * np.ones((2, 4))
    assert plot.thumbnails(POINTS, images, across=10, ax=ax) is ax
    rows = [int(image.get_array()[0, 0]) for image in ax.images]
    left, right, bottom, top = np.array([image.get_extent() for image in ax.images]).T
    assert len(rows) > 30
    assert_allclose(np.column_stack([left + right, bottom + top]) / 2, POINTS[rows])
    assert_allclose(right - left, 2 * (top - bottom))
    assert pdist(POINTS[rows] / [(right - left)[0], (top - bottom)[0]], "chebyshev").min() > 1
    assert ax.get_xlim()[0] < left.min() < right.max() < ax.get_xlim()[1]
    assert ax.get_ylim()[0] < bottom.min() < top.max() < ax.get_ylim()[1]


@pytest.mark.parametrize("max_intensity", [np.uint8(255), 1.0])
def test_rgb_thumbnails_of_coincident_points(ax, max_intensity):
    red = np.zeros((3, 2, 2, 3), type(max_intensity))
    red[..., 0] = max_intensity
    (image,) = plot.thumbnails(np.zeros((3, 2)), red, ax=ax).images
    assert_array_equal(image.get_array()[0, 0], [1, 0, 0])


def test_invalid_arguments_raise_descriptive_errors(ax):
    with pytest.raises(ValueError, match=r"\(200, 200\)"):
        plot.connectivity(POINTS, np.eye(3), ax=ax)
    with pytest.raises(ValueError, match="Reshape"):
        plot.thumbnails(POINTS, np.ones((200, 64)), ax=ax)
    with pytest.raises(ValueError, match="two components"):
        plot.thumbnails(POINTS[:, 0], np.ones((200, 8, 8)), ax=ax)
