"""An azimuthal projection and a force-directed layout of a coarse graph that is a curved surface.

Any embedding that preserves the distances on a sphere, or on sheets that intersect, has overlapping
layers, which the optimizer interleaves into patches. The projection cuts such a surface open along
the cut locus of a pole. Its few regions can then pass each other, which its many rows could not.
"""

from functools import partial

import numpy as np
from scipy.sparse import csr_matrix, identity
from scipy.sparse.linalg import matrix_power
from scipy.spatial import KDTree

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.backend import CPU_BACKEND, use_backend
from lowdim.graph.coarsening import compute_link_paths
from lowdim.graph.set_operations import get_edge_rows
from lowdim.layout.initialization.geodesic_embedding import fit_geodesics
from lowdim.layout.initialization.methods import fit_to_radius
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule
from lowdim.layout.sampled.optimizer import minimize_objective
from lowdim.layout.umap.objective import (
    compute_attraction,
    compute_attraction_loss,
    compute_repulsion,
    compute_repulsion_loss,
)
from lowdim.linear.products import compute_squared_distances

# A surface's regions have a median of 4.1 to 4.4 neighbors, and a tree's under 3. The 90th
# percentile is under 7, against 10 or more if some parts have three dimensions.
_MIN_MEDIAN_DEGREE, _MAX_UPPER_DEGREE = 3.5, 8.0
_MIN_REGION_COUNT = 64  # Fewer do not resolve two layers.
_OVERLAP_NEIGHBOR_COUNT = 3  # More would reach across the gaps between components.
# The landmarks lie within this fraction of the regions, around the pole. A smaller cap is flatter
# and gives a sharper cut, but noisier directions.
_CAP_FRACTION, _CAP_LANDMARK_COUNT = 0.25, 32
# The repulsion's weight in the first and the last step. A lower one lets a sphere close again, and
# a higher one tears it. Chosen by the overlap and the torn links of spheres and crossing planes.
_REPULSION_RANGE = (1.0, 4.0)
# Steps are several links long, so that regions pass each other. More steps gain little.
_LAYOUT_SCHEDULE, _SAMPLE_COUNT = Schedule(300, 1.4, beta1=0.7), 40
_KERNEL_EXPONENT = 1.0  # UMAP's b. The rows' own optimization applies `min_dist`.
_REGION_SPACING = 0.35  # The initial radius over the root of the region count: about the final one.


def is_surface(degrees: Doubles) -> bool:
    """Return whether regions with these effective `degrees` tile a two-dimensional surface."""
    if len(degrees) < _MIN_REGION_COUNT:
        return False
    median_degree, upper_degree = np.quantile(degrees, [0.5, 0.9])
    return bool(median_degree > _MIN_MEDIAN_DEGREE and upper_degree < _MAX_UPPER_DEGREE)


def measure_overlap(points: Array, links: csr_matrix, max_hops: int) -> float:
    """Return the fraction of the nearest pairs of `points` that overlap.

    Such a pair is closer than the mean link of its first point, but over `max_hops` links apart.
    """
    distances, neighbors = KDTree(points).query(points, range(2, _OVERLAP_NEIGHBOR_COUNT + 2))
    rows = get_edge_rows(links)
    lengths = np.linalg.norm(points[rows] - points[links.indices], axis=1)
    mean_lengths = np.bincount(rows, links.data * lengths) / np.bincount(rows, links.data)
    steps = links + identity(len(points), np.float32, format="csr")
    walks = matrix_power(steps, max_hops).toarray()
    is_unreachable = np.take_along_axis(walks, neighbors, axis=1) == 0
    return float(np.mean(is_unreachable & (distances <= mean_lengths[:, None])))


def project_azimuthally(links: csr_matrix, pole: int) -> Doubles:
    """Return the azimuthal equal-area projection of a connected graph about the node `pole`.

    A node's direction is the gradient of its squared geodesic distance at the pole, which is its
    triangulation from landmarks near the pole (de Silva and Tenenbaum 2004).
    """
    order = np.argsort(compute_link_paths(links, np.array([pole]))[:, 0], kind="stable")
    landmarks = order[np.linspace(0, _CAP_FRACTION * len(order), _CAP_LANDMARK_COUNT).astype(int)]
    squares = np.square(compute_link_paths(links, landmarks))
    centered = squares[landmarks] - squares[landmarks].mean(axis=0)
    axes, singular_values, _ = np.linalg.svd(centered - centered.mean(axis=1, keepdims=True))
    gradients = (squares[pole] - squares) @ (axes[:, :2] / np.sqrt(singular_values[:2]))
    angles = np.arctan2(gradients[:, 1], gradients[:, 0])
    radii = np.sqrt(np.argsort(order))
    return np.column_stack([radii * np.cos(angles), radii * np.sin(angles)])


def _optimize_regions(links: csr_matrix, points: Array, rng: np.random.Generator) -> Floats:
    """Minimize UMAP's cross entropy on the coarse graph, from `points` of any scale."""
    weights = np.geomspace(*_REPULSION_RANGE, _LAYOUT_SCHEDULE.step_count)
    objective = Objective(
        (Attraction(links, compute_attraction, _KERNEL_EXPONENT),),
        Repulsion(compute_repulsion, _SAMPLE_COUNT, _KERNEL_EXPONENT, weights, True),
        _LAYOUT_SCHEDULE,
    )
    points = fit_to_radius(points, _REGION_SPACING * np.sqrt(len(points)))
    with use_backend(CPU_BACKEND):  # The graph is too small for a GPU.
        return minimize_objective(objective, points, int(rng.integers(2**62)))[0]


def _compute_loss(links: csr_matrix, points: Floats) -> float:
    """Return the exact value of the objective in the last step of `_optimize_regions`."""
    rows, squares = get_edge_rows(links), compute_squared_distances(points, points)
    attraction = compute_attraction_loss(squares[rows, links.indices], _KERNEL_EXPONENT, np.log1p)
    repulsion = compute_repulsion_loss(squares, _KERNEL_EXPONENT, np.log1p).mean(axis=1)
    return float(links.data @ (attraction + _REPULSION_RANGE[1] * repulsion[rows]))


def open_surface(links: csr_matrix, rng: np.random.Generator) -> Floats:
    """Return a planar embedding of a connected surface, with as little overlap as it can find.

    The azimuthal projection is the better start for a closed surface, and Isomap for joined sheets.
    """
    pole = int(rng.integers(links.shape[0]))
    starts = project_azimuthally(links, pole), fit_geodesics(links).points
    layouts = [_optimize_regions(links, start, rng) for start in starts]
    return min(layouts, key=partial(_compute_loss, links))
