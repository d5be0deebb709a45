"""Landmark Isomap on a coarsened graph, for the connected components that are manifolds.

Straight-line distances leave a curved manifold folded, and the optimizer can only unfold it by
tearing. Geodesic distances unroll it, but distort the distances between clusters. So a connected
component takes them only if the plane preserves them with low stress, which marks a curve or a
sheet. A curved surface whose layers overlap is cut open instead. Several manifolds keep their
straight-line embedding if nothing overlaps in it.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components, dijkstra

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.threads import use_serial_blas
from lowdim.graph.coarsening import coarsen_graph, grow_regions, normalize_links
from lowdim.graph.set_operations import get_edge_rows
from lowdim.layout.initialization.geodesic_embedding import (
    MAX_FLAT_STRESS,
    MAX_STRESS,
    MIN_SHEET_STRESS,
    SUFFICIENT_STRESS,
    MeasureComponent,
    align_component,
    cut_short_circuits,
    fit_geodesics,
    measure_distortion,
    refine_straight_embedding,
    unroll_component,
)
from lowdim.layout.initialization.surfaces import is_surface, measure_overlap, open_surface

MeasureLinks = Callable[[Array, csr_matrix], Doubles]
"""Maps a row for each node of a coarse graph, and that graph, to the length of each link."""

_MAX_REGION_COUNT = 512  # Enough to resolve a shape; the optimizer arranges rows within a region.
_MIN_REGION_SIZE = 8  # Smaller regions make the weights between them noisy.
_MIN_COMPONENT_REGIONS = 16  # Fewer have a low stress by chance.
# Of the regions. A smaller component, if too small to be tested, is no reason to keep a curve bent.
_MAJOR_COMPONENT_FRACTION = 0.15
_SAMPLE_ROWS_PER_REGION = 64  # Bounds the cost of summing the weights between regions.

_RELATIVE_RADIUS = 0.6  # Larger would displace the components, and smaller shrink them to points.
_SEPARATION_ROUNDS = 30  # Enough for a few dozen components to stop overlapping.
# Limits of `measure_overlap` for the straight-line embedding, each with its `max_hops`. Components
# in a plane have no overlap, and two linked rings, which cross twice, have 0.011.
_MAX_PLANAR_OVERLAP, _PLANAR_HOPS = 0.004, 3
# Of each manifold's own shape. A ring that is seen almost edge-on has more, and would tear.
_MAX_PLANAR_DISTORTION = 0.1
# The limit of `_measure_extent_ratio`. A higher one preserves wider gaps, but shrinks the manifolds
# in a plot. At this one, each of two equal manifolds spans an eighth of the embedding.
_MAX_PLANAR_EXTENT_RATIO = 4.0
_PLANAR_STRESS = (
    0.0  # Reported for such components, since no other embedding should replace theirs.
)
# A sphere has 0.07 to 0.19. A surface with less keeps its straight-line distances, and its outline.
_MIN_LAYERED_OVERLAP, _LAYERED_HOPS = 0.06, 2

# Growing regions reads the whole graph, so a large one is first tested on its spatial groups, from
# a sample of each. The sample is then a small part of the graph.
_MIN_TESTED_ROWS, _TESTED_ROWS_PER_GROUP = 16_384, 16
# A graph with hubs, whose degrees have a larger coefficient of variation than this, is noisy or
# high-dimensional. Its spatial groups have under 5 neighbors if it is a noisy sheet. If the noise
# is wider than the groups they have more, but a stress under the last constant; `pbmc` has 0.22.
_MIN_HUB_VARIATION, _MAX_NOISY_SHEET_DEGREE, _MAX_NOISY_STRESS = 0.35, 5.5, 0.19
# Up to this many rows, one region can span two folds, and paths between single rows are cheap.
_MAX_UNCOARSENED_ROWS = 1024
# A region of a 2-D graph has about 4 neighboring regions, of a 3-D one 6, and of images over 12.
# Noise raises the count of a manifold, but then it is still many links long.
_MAX_LOCAL_DEGREE, _MAX_CONTINUUM_DEGREE, _MAX_MANIFOLD_DEGREE = 7.0, 9.0, 16.0
_MIN_HOP_COUNT = 8
_MIN_LOCAL_RETENTION = 0.75  # Of the weight, within regions: they are then several edges wide.


class Initialization(NamedTuple):
    """An initial embedding, with what the optimizer needs to know of its graph.

    If most rows lie on manifolds, `edge_length` is the mean length of the graph's edges in
    `points`, and `link_length` that of the edges between regions. `is_local` marks any other graph
    that is large and has about two intrinsic dimensions, and `is_continuum` one of up to about four
    that has no clusters. `is_strict_manifold` excludes the manifolds that are neither flat nor of
    low degree, which may be chains of high-dimensional clusters.
    """

    points: Array
    edge_length: float = 0.0
    link_length: float = 0.0
    is_local: bool = False
    is_continuum: bool = False
    is_strict_manifold: bool = False


def average_groups(points: Array, groups: Array, group_count: int) -> Doubles:
    """Return the mean of the `points` in each of `group_count` groups."""
    sums = np.column_stack([np.bincount(groups, axis, group_count) for axis in points.T])
    return sums / np.maximum(np.bincount(groups, minlength=group_count), 1)[:, None]


def _separate_components(points: Doubles, labels: Array, is_unrolled: Array) -> Doubles:
    """Return a shift for each region, after which no unrolled component overlaps another.

    Components are balls around their centroids, and the smaller of two moves the more.
    """
    sizes = np.bincount(labels)
    centers = average_groups(points, labels, len(sizes))
    squares = np.square(points - centers[labels]).sum(axis=1)
    radii = 1.5 * np.sqrt(np.bincount(labels, squares) / sizes)
    unrolled, shifted = np.unique(labels[is_unrolled]), centers.copy()
    for _ in range(_SEPARATION_ROUNDS):
        for label in unrolled:
            offsets = shifted - shifted[label]
            offsets[:, -1] += 1e-6 * radii[label]  # Concentric components need a direction.
            distances = np.linalg.norm(offsets, axis=1)
            overlaps = np.maximum(radii + radii[label] - distances, 0)
            overlaps[label] = 0
            moves = offsets * (overlaps / distances / (sizes + sizes[label]))[:, None]
            shifted += sizes[label] * moves
            shifted[label] -= sizes @ moves
    shifts: Doubles = (shifted - centers)[labels]
    return shifts


def _compute_degrees(links: csr_matrix) -> Doubles:
    """Return each node's effective number of neighbors: the inverse of its squared weights' sum."""
    return 1 / np.maximum(np.bincount(get_edge_rows(links), links.data**2, links.shape[0]), 1e-30)


def _may_be_manifold(
    links: csr_matrix, members: Array, degrees: Doubles, max_degree: float
) -> bool:
    """Return whether a component's `members` have few neighbors, or lie many links apart."""
    if np.median(degrees[members]) <= max_degree:
        return True
    return bool(
        dijkstra(links, indices=members[0], unweighted=True)[members].max() >= _MIN_HOP_COUNT
    )


def _may_have_manifolds(graph: csr_matrix, spatial_groups: Array) -> bool:
    """Return False if the largest component of the `spatial_groups` is high-dimensional."""
    row_count, edge_counts = len(spatial_groups), np.diff(graph.indptr)
    is_large = row_count >= _MIN_TESTED_ROWS
    has_large_groups = spatial_groups.max() < row_count // (2 * _TESTED_ROWS_PER_GROUP)
    has_hubs = not is_large and edge_counts.std() > _MIN_HUB_VARIATION * edge_counts.mean()
    if not (is_large or (has_large_groups and has_hubs)):
        return True
    links = normalize_links(coarsen_graph(graph, spatial_groups, _TESTED_ROWS_PER_GROUP))
    labels = connected_components(links)[1]
    members = np.flatnonzero(labels == np.bincount(labels).argmax())
    max_degree = _MAX_CONTINUUM_DEGREE if is_large else _MAX_NOISY_SHEET_DEGREE
    if _may_be_manifold(links, members, _compute_degrees(links), max_degree):
        return True
    return not is_large and fit_geodesics(links[members][:, members]).stress < _MAX_NOISY_STRESS


def unroll_manifolds(
    embedding: Floats,
    graph: csr_matrix,
    spatial_groups: Array,
    rng: np.random.Generator,
    measure_links: MeasureLinks | None = None,
) -> Initialization:
    """Unroll each connected component of `graph` that is a curve or a surface.

    `spatial_groups` labels compact groups of rows, such as the search's inverted lists. If the
    regions of the graph show no flat manifold, a second partition may: single rows for a small
    graph, and `spatial_groups` for a noisy one, whose hubs scatter the regions.
    """
    row_count = len(embedding)
    region_count = min(_MAX_REGION_COUNT, row_count // _MIN_REGION_SIZE)
    if region_count < _MIN_COMPONENT_REGIONS or not _may_have_manifolds(graph, spatial_groups):
        return Initialization(embedding)
    seeds, groups = grow_regions(graph, region_count, rng)
    by_regions, stress, degree = _unroll_partition(
        embedding, graph, groups, seeds, measure_links, rng
    )
    if stress <= SUFFICIENT_STRESS:
        return by_regions
    if row_count <= _MAX_UNCOARSENED_ROWS and degree < _MAX_LOCAL_DEGREE:
        groups = seeds = np.arange(row_count)
    elif degree > _MAX_MANIFOLD_DEGREE and spatial_groups.max() < row_count // _MIN_REGION_SIZE:
        groups, measure_links = spatial_groups, None  # These have no seeds.
    else:
        return by_regions
    by_groups, group_stress, _ = _unroll_partition(embedding, graph, groups, seeds, measure_links)
    # The lower bound excludes loops that were cut open, and chains of clusters.
    is_sheet = MIN_SHEET_STRESS < group_stress < min(stress, MAX_STRESS)
    return by_groups if is_sheet or group_stress == _PLANAR_STRESS else by_regions


def _flatten_component(
    links: csr_matrix,
    points: Doubles,
    measure_links: MeasureComponent | None,
    rng: np.random.Generator | None,
) -> tuple[Doubles, float] | None:
    """Return a manifold's embedding and its stress, which is infinite if it was cut open."""
    if rng is None:
        return unroll_component(links, points, None)
    if fit := unroll_component(links, points, measure_links):
        return fit
    if points.shape[1] != 2 or not is_surface(_compute_degrees(links)):
        return None
    if cut_short_circuits(links) is None:  # Clusters that touch.
        return None
    straight = refine_straight_embedding(points, measure_links)
    if measure_overlap(straight, links, _LAYERED_HOPS) < _MIN_LAYERED_OVERLAP:
        return None
    return align_component(open_surface(links, rng), points, links), np.inf


def _arrange_components(
    points: Doubles, unrolled_points: Doubles, labels: Array, is_unrolled: Array
) -> Doubles:
    """Return a point for each unrolled region, and a shift for each other region.

    All manifolds share one scale, at which their areas sum to a fraction of the embedding's.
    """
    sizes, spread = np.bincount(labels), np.sqrt(points.var(axis=0).sum()) or 1.0
    areas = np.square(unrolled_points).sum(axis=1) / sizes[labels]
    scale = _RELATIVE_RADIUS * spread * np.sqrt(is_unrolled.mean() / areas.sum())
    centers = average_groups(points, labels, len(sizes))[labels]
    points = np.where(is_unrolled[:, None], centers + scale * unrolled_points, points)
    offsets: Doubles = _separate_components(points, labels, is_unrolled)
    offsets[is_unrolled] += points[is_unrolled]
    return offsets


def _measure_edge_lengths(
    points: Doubles, weights: csr_matrix, is_unrolled: Array
) -> tuple[float, float]:
    """Return the manifolds' `edge_length` and `link_length`, as defined by `Initialization`."""
    sources, targets = get_edge_rows(weights), weights.indices
    masses = weights.data * is_unrolled[sources]
    total_length = (masses * np.linalg.norm(points[sources] - points[targets], axis=1)).sum()
    return total_length / masses.sum(), total_length / masses[sources != targets].sum()


def _measure_extent_ratio(points: Doubles, manifolds: list[Array]) -> float:
    """Return the extent of `points` over the summed extents of the masks in `manifolds`."""
    summed_extent = sum(float(np.ptp(points[mask], axis=0).max()) for mask in manifolds)
    return float(np.ptp(points, axis=0).max()) / summed_extent if summed_extent else np.inf


@use_serial_blas()
def _unroll_partition(
    embedding: Floats,
    graph: csr_matrix,
    groups: Array,
    seeds: Array,
    measure_links: MeasureLinks | None,
    rng: np.random.Generator | None = None,
) -> tuple[Initialization, float, float]:
    """Unroll the graph of `groups`, and return it with the largest stress and the median degree.

    The stress is infinite unless most rows lie on flat manifolds. Without `rng`, no curved
    surface is cut open, and no paths are measured in the input.
    """

    def bind_seeds(members: Array | slice) -> MeasureComponent | None:
        return None if measure_links is None else partial(measure_links, seeds[members])

    weights = coarsen_graph(graph, groups, _SAMPLE_ROWS_PER_REGION)
    group_count = weights.shape[0]
    links, points = normalize_links(weights), average_groups(embedding, groups, group_count)
    is_unrolled, labels = np.zeros(group_count, bool), connected_components(links)[1]
    degrees = _compute_degrees(links)
    degree, stress = float(np.median(degrees)), 0.0
    # Single rows need as large a component as regions do.
    min_size = _MIN_COMPONENT_REGIONS * (_MIN_REGION_SIZE if group_count == len(groups) else 1)
    unrolled_points = np.zeros_like(points)
    for label in np.flatnonzero(np.bincount(labels) >= min_size):
        members = np.flatnonzero(labels == label)
        if not _may_be_manifold(links, members, degrees, _MAX_MANIFOLD_DEGREE):
            continue
        component = links if len(members) == group_count else links[members][:, members]
        if fit := _flatten_component(component, points[members], bind_seeds(members), rng):
            unrolled_points[members], is_unrolled[members] = fit[0], True
            stress = max(stress, fit[1])
    if not is_unrolled.any():
        is_local = (
            weights.diagonal().sum() > _MIN_LOCAL_RETENTION * weights.sum()
            and degree < _MAX_LOCAL_DEGREE
        )
        is_continuum = degree < _MAX_CONTINUUM_DEGREE and cut_short_circuits(links) is not None
        unchanged = Initialization(embedding, is_local=bool(is_local), is_continuum=is_continuum)
        return unchanged, np.inf, degree
    has_manifold_majority = is_unrolled[groups].mean() >= 0.5
    is_strict = stress < MAX_FLAT_STRESS or degree < _MAX_CONTINUUM_DEGREE
    is_major = np.bincount(labels) >= min(min_size, _MAJOR_COMPONENT_FRACTION * group_count)
    if has_manifold_majority and is_major.sum() > 1 and measure_links is not None:
        members = np.flatnonzero(is_major[labels])
        major_links = links[members][:, members]
        manifolds = [labels == label for label in np.unique(labels[is_unrolled])]

        def is_planar(candidate: Doubles) -> bool:
            if _measure_extent_ratio(candidate, manifolds) > _MAX_PLANAR_EXTENT_RATIO:
                return False
            overlap = measure_overlap(candidate[members, :2], major_links, _PLANAR_HOPS)
            return overlap < _MAX_PLANAR_OVERLAP and all(
                measure_distortion(candidate[mask], bind_seeds(mask)) < _MAX_PLANAR_DISTORTION
                for mask in manifolds
            )

        straight = refine_straight_embedding(points, bind_seeds(slice(None)))
        if is_planar(straight):
            # The sparsest manifold sets the scale, since it tears first.
            lengths = max(_measure_edge_lengths(straight, weights, mask) for mask in manifolds)
            embedding = straight.astype(np.float32)[groups]
            planar = Initialization(embedding, *lengths, is_strict_manifold=is_strict)
            return planar, _PLANAR_STRESS, degree
        if len(members) < group_count:  # Retry without the minor components, which may be distant.
            straight = np.zeros_like(points)
            straight[members] = refine_straight_embedding(points[members], bind_seeds(members))
            straight[members] -= straight[members].mean(axis=0)
            if is_planar(straight):  # The major components are then arranged as a single one.
                unrolled_points[members] = align_component(
                    straight[members], points[members], major_links
                )
                labels[members], is_unrolled[members] = labels[members[0]], True
                labels[:] = np.unique(labels, return_inverse=True)[1]
    offsets = _arrange_components(points, unrolled_points, labels, is_unrolled)
    embedding = embedding * ~is_unrolled[groups, None] + offsets.astype(np.float32)[groups]
    if not has_manifold_majority:
        return Initialization(embedding), np.inf, degree
    lengths = _measure_edge_lengths(offsets, weights, is_unrolled)
    return Initialization(embedding, *lengths, is_strict_manifold=is_strict), stress, degree
