"""The sampled kernel's forces against numerical gradients of the losses, in float64."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import approx_fprime
from scipy.sparse import csr_matrix
from scipy.spatial.distance import cdist, pdist, squareform
from scipy.stats import zscore

from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SIMD_WIDTH, load, store
from lowdim.layout.densmap import DensityOptions, DensityTerm
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule
from lowdim.layout.sampled.ellpack import build_query_ellpack, build_sliced_ellpack, order_rows
from lowdim.layout.sampled.optimizer import _build_strata, optimize_query_points
from lowdim.layout.sampled.output_metrics import measure_euclidean
from lowdim.layout.sampled.output_spaces import EuclideanSpace, HyperbolicSpace, SphericalSpace
from lowdim.layout.sampled.terms import SpringTerm
from lowdim.layout.transform import build_query_pairs
from lowdim.layout.umap.objective import (
    SOFTENING,
    compute_attraction,
    compute_attraction_loss,
    compute_repulsion,
    compute_repulsion_loss,
    find_ab_params,
)


def compute_row_gradients(compute_row_losses, points):
    differences = [
        compute_row_losses(points + step) - compute_row_losses(points - step)
        for step in 1e-6 * np.eye(points.shape[1])
    ]
    return np.stack(differences, axis=1) / 2e-6


def make_query_problem(component_count):
    """Return 50 fixed points, 32 moving points, and six weighted edges for each of those."""
    rng = np.random.default_rng(0)
    fixed, points = (2 * rng.normal(size=(n, component_count)).astype("f4") for n in (50, 32))
    return fixed, points, rng.integers(50, size=(32, 6), dtype=np.int32), rng.random((32, 6), "f4")


def compute_umap_step(problem, b, repulsion_weight, space, extra_term=None):
    """Return the displacements in one step of length 1, in which only fixed point 0 repels."""
    fixed, points, neighbors, weights = problem
    objective = Objective(
        (Attraction(build_query_pairs(neighbors, weights, len(fixed)), compute_attraction, b),),
        Repulsion(compute_repulsion, 3, b, repulsion_weight, scales_with_degree=True),
        Schedule(1, 1.0),
        extra_term,
        space,
    )
    edges = build_query_ellpack(neighbors, weights)
    return optimize_query_points(objective, edges, points, fixed, 1) - points


@inline_in_kernel
def measure_doubled(x, y, directions, first, component_count, scale):
    squared = measure_euclidean(x, y, directions, first, component_count, scale)
    for offset in range(first, first + component_count * SIMD_WIDTH, SIMD_WIDTH):
        store(directions, offset, 4 * load(directions, offset))
    return 4 * squared


@pytest.mark.parametrize(
    ("component_count", "b", "metric", "squared_scale"),
    [
        (1, 0.9, measure_euclidean, 1),
        (2, 0.79, measure_euclidean, 1),
        (2, 1.3, measure_euclidean, 1),
        (5, 0.9, measure_doubled, 4),
    ],
)
def test_step_follows_the_gradient(component_count, b, metric, squared_scale):
    """Adam normalizes the force, so a spring with a known force is added to reveal its norm."""
    fixed, points, neighbors, weights = problem = make_query_problem(component_count)
    space = EuclideanSpace()
    space.metric = metric

    def compute_cross_entropy(points):
        q = 1 / (1 + (squared_scale * cdist(points, fixed, "sqeuclidean") + SOFTENING) ** b)
        attraction = (weights * np.log(np.take_along_axis(q, neighbors, axis=1))).sum(axis=1)
        return -attraction - 0.7 * weights.sum(axis=1) * np.log(1 - q[:, 0])

    def compute_step(spring_force):
        spring = SpringTerm(points + spring_force, np.ones(len(points)))
        return compute_umap_step(problem, b, 0.7, space, spring)

    force = -compute_row_gradients(compute_cross_entropy, points.astype(float)) / (2 * b)
    norms = np.linalg.norm(force, axis=1, keepdims=True)
    assert_allclose(compute_step(0 * force), force / norms, atol=0.02)
    assert np.mean((compute_step(-0.98 * force) * force).sum(axis=1) > 0) > 0.9
    assert np.mean((compute_step(-1.02 * force) * force).sum(axis=1) < 0) > 0.9


@pytest.mark.parametrize("b", [0.79, 1.3])
@pytest.mark.parametrize(
    ("compute_force", "compute_loss"),
    [(compute_attraction, compute_attraction_loss), (compute_repulsion, compute_repulsion_loss)],
)
def test_umap_forces_are_the_derivatives_of_the_parametric_losses(compute_force, compute_loss, b):
    squared = np.geomspace(1e-3, 1e3, 50)[:, None]
    derivatives = compute_row_gradients(lambda s: compute_loss(s[:, 0], b, np.log1p), squared)
    assert_allclose(compute_force(squared, b), -derivatives / b, rtol=1e-5)


def compute_spherical_distances(x, y, scale):
    return np.arccos(1 - cdist(x, y, "cosine")) / scale


def compute_hyperbolic_distances(x, y, scale):
    heights = (np.sqrt(1 + scale**2 * (points**2).sum(axis=1)) for points in (x, y))
    return np.arccosh(np.outer(*heights) - scale**2 * x @ y.T) / scale


@pytest.mark.parametrize(
    ("space_class", "compute_distances"),
    [
        (SphericalSpace, compute_spherical_distances),
        (HyperbolicSpace, compute_hyperbolic_distances),
    ],
)
def test_step_in_a_curved_space_follows_the_gradient(space_class, compute_distances):
    fixed, points, neighbors, weights = problem = make_query_problem(3)

    def compute_losses(points):
        distances = compute_distances(points, fixed.astype(float), 0.7)
        squared = np.take_along_axis(distances, neighbors, axis=1) ** 2
        return (weights * np.log1p((squared + SOFTENING) ** 0.9)).sum(axis=1)

    force = -compute_row_gradients(compute_losses, points.astype(float))
    expected = force / np.linalg.norm(force, axis=1, keepdims=True)
    assert_allclose(compute_umap_step(problem, 0.9, 0, space_class(0.7)), expected, atol=0.04)


def test_density_term_is_the_gradient_of_the_correlation():
    rng = np.random.default_rng(0)
    points, log_radii = rng.normal(size=(32, 3)), rng.normal(size=32)
    adjacency = np.triu(rng.random((32, 32)) < 0.3, 1)
    adjacency = adjacency | adjacency.T

    def compute_correlation(flat_points):
        squared = squareform(pdist(flat_points.reshape(32, 3), "sqeuclidean")) + SOFTENING
        q = adjacency / (1 + squared**0.9)
        logs = np.log((q * squared).sum(axis=1) / q.sum(axis=1))
        return np.mean((logs - logs.mean()) * zscore(log_radii)) / np.sqrt(logs.var() + 0.1)

    gradient = approx_fprime(points.ravel(), compute_correlation).reshape(32, 3)
    expected = gradient * 1.5 * adjacency.sum() / 1.8
    edges = build_sliced_ellpack(csr_matrix(adjacency, dtype=np.float32))
    coefficients = np.zeros((2, 4, SIMD_WIDTH), np.float32)
    term = DensityTerm(log_radii, 0.9, DensityOptions(2, 1, 0.1))
    term.bind(edges, coefficients)(edges.convert_to_lane_order(points))
    actual = coefficients[:, :3].transpose(0, 2, 1).reshape(32, 3)
    assert_allclose(actual, expected[edges.order], atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize(("spread", "min_dist"), [(1, 0.1), (1, 0), (1, 0.99), (3, 0.5)])
def test_ab_params_match_umap_learn(spread, min_dist):
    expected = pytest.importorskip("umap.umap_").find_ab_params(spread, min_dist)
    assert_allclose(find_ab_params(spread, min_dist), expected, rtol=1e-3)


@pytest.mark.parametrize("row_count", [2, 15, 17, 1000, 70_001])
def test_strata_partition_the_rows(row_count):
    strata = _build_strata(row_count, 40, 150, 2)
    offsets = np.concatenate([np.arange(start, start + length) for start, length in strata])
    assert np.array_equal(np.sort(offsets % row_count), np.arange(row_count))
    # The kernel wraps an index at most once.
    last_origin = (row_count - 1) // SIMD_WIDTH * SIMD_WIDTH
    assert -row_count <= offsets.min() <= offsets.max() + last_origin < 2 * row_count


def test_edge_minibatches_sum_to_the_graph():
    rng = np.random.default_rng(0)
    expected = (rng.random((300, 300)) * (rng.random((300, 300)) < 0.08)).astype(np.float32)
    graph = csr_matrix(expected)
    order = order_rows(graph, rng.normal(size=(300, 2)).astype(np.float32))
    edges = build_sliced_ellpack(graph, order, use_minibatches=True)
    segments = np.arange(len(edges.offsets) - 1)
    line_slices = np.repeat(segments % edges.slice_count, np.diff(edges.offsets))
    lanes = np.minimum(line_slices[:, None] * SIMD_WIDTH + np.arange(SIMD_WIDTH), 299)
    actual = np.zeros_like(expected)
    np.add.at(actual, (order[lanes], order[edges.column_indices]), edges.weights)
    assert edges.minibatch_count == 3
    assert_allclose(actual, expected, rtol=1e-6)
