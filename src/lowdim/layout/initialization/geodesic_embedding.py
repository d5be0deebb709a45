"""Landmark Isomap of one connected coarse graph, accepted only if its stress marks a manifold."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from scipy.linalg import orthogonal_procrustes
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from lowdim._core.arrays import Array, Doubles
from lowdim.graph.coarsening import compute_link_paths
from lowdim.graph.set_operations import get_edge_rows, replace_weights
from lowdim.layout.initialization.methods import initialize_landmark_mds

type MeasureComponent = Callable[[csr_matrix], Doubles]
"""Maps a graph of regions to the input distance along each of its links."""

_LANDMARK_COUNT = 48  # More cost time and change no shape.
# Sheets and open curves have a stress under 0.08, and closed curves of 0.12. Caps and trees reach
# 0.18, but so do chains of clusters: they count only if the straight-line embedding fits too.
MAX_FLAT_STRESS = 0.08
MAX_STRESS, _MAX_CURVED_STRESS, _MAX_STRAIGHT_STRESS = 0.135, 0.19, 0.25
MIN_SHEET_STRESS = 0.025  # An open curve has less.
SUFFICIENT_STRESS = 0.06  # Above it, a few short circuits can still bend a sheet.
_MAX_RECOVERABLE_STRESS = 0.21  # Clusters and solids have more, and a second cut only costs time.
# The longest link of a Gaussian sheet is below this multiple of the median. Longer ones lead to
# outliers, and would dominate the stress and make it low for any graph.
_MAX_LENGTH_RATIO = 15.0
# Links below these normalized weights may be short circuits between folds; noise needs the second.
# Without them, a manifold keeps nearly all its regions connected, whereas clusters separate.
_SHORT_CIRCUIT_WEIGHTS, _MIN_CONNECTED_FRACTION = (0.05, 0.11), 0.97


class GeodesicFit(NamedTuple):
    """Planar `points` for a graph of `links`, and their `stress` on the `paths` to `landmarks`."""

    stress: float
    points: Array
    links: csr_matrix
    landmarks: Array
    paths: Doubles


def _compute_stress(points: Array, landmarks: Array, expected: Doubles) -> float:
    """Return Kruskal's stress-1 of the distances to `landmarks`, at the best scale."""
    actual = cdist(points, points[landmarks])
    norms = np.square(actual).sum() * np.square(expected).sum()
    return float(np.sqrt(max(1 - (actual * expected).sum() ** 2 / norms, 0))) if norms else 1.0


def _select_landmarks(node_count: int) -> Array:
    return np.linspace(0, node_count - 1, min(node_count, _LANDMARK_COUNT)).astype(int)


def refine_straight_embedding(points: Doubles, measure_links: MeasureComponent | None) -> Doubles:
    """Return the landmark MDS of the regions' own input distances, or `points` if there are none.

    `points` come from groups that can be larger than the regions, and overlap for that reason.
    """
    if measure_links is None:
        return points
    node_count, landmarks = len(points), _select_landmarks(len(points))
    is_landmark = np.isin(np.arange(node_count), landmarks)
    pairs = csr_matrix(np.broadcast_to(is_landmark, (node_count, node_count)))
    distances = measure_links(pairs).reshape(node_count, -1)
    if not np.isfinite(distances).all() or distances.min() < 0:
        return points
    return initialize_landmark_mds(distances, landmarks, points.shape[1]).astype(np.float64)


def measure_distortion(points: Doubles, measure_links: MeasureComponent | None) -> float:
    """Return the stress of a component's `points` against its own straight-line embedding."""
    expected = refine_straight_embedding(points, measure_links)
    landmarks = _select_landmarks(len(points))
    return _compute_stress(points, landmarks, cdist(expected, expected[landmarks]))


def fit_geodesics(links: csr_matrix, scales: Array | float = 1.0) -> GeodesicFit:
    """Return the planar landmark MDS of the paths, whose links are stretched by `scales`."""
    landmarks = _select_landmarks(links.shape[0])
    paths = compute_link_paths(links, landmarks, scales)
    points = initialize_landmark_mds(paths, landmarks, 2)
    return GeodesicFit(_compute_stress(points, landmarks, paths), points, links, landmarks, paths)


def cut_short_circuits(
    links: csr_matrix, min_weight: float = _SHORT_CIRCUIT_WEIGHTS[0]
) -> csr_matrix | None:
    """Return the graph without its weak links; None if that disconnects it."""
    is_weak = links.data < min_weight
    labels = connected_components(replace_weights(links, links.data * ~is_weak))[1]
    if np.bincount(labels).max() < _MIN_CONNECTED_FRACTION * len(labels):
        return None
    is_redundant = is_weak & (labels[get_edge_rows(links)] == labels[links.indices])
    return replace_weights(links, links.data * ~is_redundant)


def _fit_alternatives(
    links: csr_matrix, measure_links: MeasureComponent | None
) -> Iterator[GeodesicFit]:
    """Yield the fits without weak links, first by their weights and then by their distances."""
    for min_weight in _SHORT_CIRCUIT_WEIGHTS:
        if (strong_links := cut_short_circuits(links, min_weight)) is None:
            return
        yield (fit := fit_geodesics(strong_links))
        stress = fit.stress
        if measure_links is not None:
            distances = measure_links(strong_links)
            if 0 < distances.min() <= distances.max() < _MAX_LENGTH_RATIO * np.median(distances):
                yield (fit := fit_geodesics(strong_links, distances / distances.max()))
        if min(stress, fit.stress) > _MAX_RECOVERABLE_STRESS:
            return


def unroll_component(
    links: csr_matrix, points: Doubles, measure_links: MeasureComponent | None
) -> tuple[Doubles, float] | None:
    """Return a component's aligned geodesic embedding and its stress; None if it is not flat.

    `measure_links` returns the input distance along each link. Without those, paths count rows,
    which gives a flat sheet of uneven density the curvature of a sphere.
    """
    fit = fit_geodesics(links)
    straight_stress = _compute_stress(points, fit.landmarks, fit.paths)
    is_unfolded = straight_stress < _MAX_STRAIGHT_STRESS
    is_manifold = fit.stress < (_MAX_CURVED_STRESS if is_unfolded else MAX_STRESS)
    # What already fits is replaced only by a flat sheet. A curve would be a loop, cut open.
    min_stress, max_stress = (MIN_SHEET_STRESS, MAX_FLAT_STRESS) if is_manifold else (0, MAX_STRESS)
    alternatives = _fit_alternatives(links, measure_links)
    while fit.stress > SUFFICIENT_STRESS and (candidate := next(alternatives, None)):
        if min_stress < candidate.stress < min(max_stress, fit.stress):
            fit, is_manifold = candidate, True
    if not is_manifold:
        return None
    unrolled = fit.points
    if points.shape[1] > 2 and is_unfolded and fit.stress > MAX_FLAT_STRESS:
        unrolled = points  # No fold needs opening, and paths would straighten a chain.
    elif points.shape[1] != 2:
        unrolled = initialize_landmark_mds(fit.paths, fit.landmarks, points.shape[1])
    return align_component(unrolled, points, fit.links), fit.stress


def align_component(unrolled: Array, points: Doubles, links: csr_matrix) -> Doubles:
    """Center `unrolled`, rotate it to match `points`, and scale its `links` to mean length 1."""
    unrolled = unrolled - unrolled.mean(axis=0)
    rotation = orthogonal_procrustes(unrolled, points - points.mean(axis=0))[0]
    lengths = np.linalg.norm(unrolled[get_edge_rows(links)] - unrolled[links.indices], axis=1)
    aligned: Doubles = unrolled @ rotation / np.average(lengths, weights=links.data)
    return aligned
