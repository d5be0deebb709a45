"""Validation of the `init` parameter, and the initial embedding that it selects.

"auto" is landmark MDS of groups of nodes, followed by diffusion on the graph and the unrolling of
curves and sheets. Those steps are in `lowdim.layout.initialization`; this module gives them data.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeGuard

import numpy as np
from scipy import sparse
from scipy.sparse import csr_matrix
from sklearn.utils import check_array
from sklearn.utils.extmath import randomized_svd

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Matrix, MatrixLike
from lowdim._core.input_rows import prepare_input_rows
from lowdim._core.memory import require_additional_memory
from lowdim._core.threads import use_serial_blas
from lowdim._core.validation import check_choice
from lowdim.graph.coarsening import coarsen_graph, compute_link_paths, grow_regions, normalize_links
from lowdim.layout.eigenmaps import compute_eigenmap
from lowdim.layout.initialization.methods import (
    diffuse_coordinates,
    initialize_landmark_mds,
    initialize_pca,
)
from lowdim.layout.initialization.unrolling import (
    Initialization,
    MeasureLinks,
    average_groups,
    unroll_manifolds,
)
from lowdim.linear.products import compute_squared_distances
from lowdim.linear.random_projections import draw_random_map
from lowdim.metrics.vectors import cosine
from lowdim.neighbors.dataset import make_uniform_offsets
from lowdim.neighbors.searcher import Searcher
from lowdim.neighbors.vector_transform import TransformedVectors, fit_scaling_transform

_INIT_NAMES = ("auto", "spectral", "tswspectral", "pca", "random")
# More landmarks resolve smaller clusters; their MDS is cubic in this count, the rest linear.
_LANDMARK_COUNT = 160
# Up to this many nodes, each has its own distances to the landmarks. Above it, the index's clusters
# are cheaper, and there are about 16 nodes or more for each landmark.
_MAX_UNCLUSTERED_NODES = 2560
# Without clusters from the index, graph regions are the groups. Smaller regions resolve more, and
# each costs a distance to every landmark.
_MIN_REGION_COUNT, _NODES_PER_REGION = 4 * _LANDMARK_COUNT, 256
# The distance between disconnected groups, relative to the largest finite one. It must exceed 1 to
# separate them, and a large value would shrink the structure within each.
_DISCONNECTED_DISTANCE_RATIO = 1.5
# Wider centroids are reduced by a CountSketch, whose time is then less than it saves. Its distances
# err by about 2%, far less than a planar embedding's; a smaller sketch saves little more.
_MAX_UNSKETCHED_COLUMNS, _SKETCH_SIZE = 2048, 1024
_PCA_OVERSAMPLING = 14  # Extra input dimensions for PCA; with 2 components, one SIMD vector.
_SPARSE_SVD_RANK = 32  # Memory is linear in it, and PCA then needs only the leading few axes.
# How far a labeled node moves toward its class mean. At 1 a class would lose its inner arrangement,
# and near 0 the classes would overlap.
_CLASS_ATTRACTION = 0.7
_MIN_LABELED_FRACTION = 0.25  # Fewer labels do not cut a manifold into classes.


class LandmarkDistances(NamedTuple):
    """The distances from each group to the `landmarks` among the groups, and each node's group."""

    distances: Array
    landmarks: Array
    groups: Array


def check_init(
    init: object, row_count: int, n_components: int, rows: MatrixLike | None = None
) -> str | Array:
    """Validate `init`. Return the name of an initialization, or finite coordinates for each row.

    Pass `rows` if the graph will have no searcher: "pca" is then computed at once.
    """
    if isinstance(init, str) and init == "pca" and rows is not None:
        values = prepare_input_rows(
            csr_matrix(rows) if sparse.issparse(rows) else np.asarray(rows)
        ).values
        rng, all_rows = np.random.default_rng(0), np.arange(values.shape[0], dtype=np.int32)
        init = initialize_pca(_build_dense_vectors(values, all_rows, False, rng), n_components, rng)
    if isinstance(init, str) or init is None or np.isscalar(init):
        return check_choice("init", init, _INIT_NAMES)
    coordinates: Array = check_array(init, dtype=np.float64, ensure_2d=False, input_name="init")
    if coordinates.shape != (row_count, n_components):
        raise ValueError(
            f"init has shape {coordinates.shape}, but n_samples={row_count} and "
            f"n_components={n_components} require {(row_count, n_components)}."
        )
    return coordinates


def select_initialization(
    init: str,
    graph: csr_matrix,
    searcher: Searcher | None,
    n_components: int,
    rng: np.random.Generator,
    classes: Array | None = None,
) -> Initialization:
    """Return coordinates for each node, at any scale. The nodes are the `searcher`'s positions."""
    if init == "random":
        return Initialization(rng.uniform(-1, 1, (graph.shape[0], n_components)))
    if init == "pca":
        if searcher is None:
            raise ValueError("init='pca' requires the input rows, but only a graph is available.")
        if (vectors := searcher.index.get_vectors(n_components + _PCA_OVERSAMPLING, rng)) is None:
            values, is_angular = searcher.index.dataset.values, searcher.metric.distance is cosine
            vectors = _build_dense_vectors(values, searcher.ids, is_angular, rng)
        return Initialization(initialize_pca(vectors, n_components, rng))
    if init != "auto":
        compute_layout = partial(compute_global_layout, graph, searcher, n_components, rng)
        return Initialization(compute_eigenmap(graph, n_components, compute_layout, rng).points)
    measure_links = partial(_measure_links, searcher) if has_all_distances(searcher) else None
    landmark_distances = _compute_landmark_distances(searcher, graph, rng)
    return initialize_from_landmarks(
        landmark_distances, graph, n_components, classes, rng, measure_links
    )


def compute_global_layout(
    graph: csr_matrix, searcher: Searcher | None, n_components: int, rng: np.random.Generator
) -> Array:
    """Return the coordinates by which a spectral embedding arranges its connected components."""
    return select_initialization("auto", graph, searcher, n_components, rng).points


def initialize_from_landmarks(
    landmark_distances: LandmarkDistances,
    graph: csr_matrix,
    n_components: int,
    classes: Array | None,
    rng: np.random.Generator,
    measure_links: MeasureLinks | None = None,
) -> Initialization:
    """Run landmark MDS on the groups, diffuse the result on `graph`, and unroll its manifolds.

    Nodes with `classes` are moved toward their class's mean.
    """
    distances, landmarks, groups = landmark_distances
    coordinates, subgroups = initialize_landmark_mds(distances, landmarks, n_components), groups
    if classes is not None:  # A group is split by class.
        _, first_nodes, subgroups = np.unique(
            groups.astype(np.int64) * (classes.max() + 2) + classes + 1,
            return_index=True,
            return_inverse=True,
        )
        coordinates = _move_toward_class_means(coordinates[groups], classes)[first_nodes]
    embedding = diffuse_coordinates(coordinates, subgroups, graph)
    initialization = unroll_manifolds(embedding, graph, groups, rng, measure_links)
    if classes is None or np.mean(classes >= 0) < _MIN_LABELED_FRACTION:
        return initialization
    if initialization.points is embedding:
        return Initialization(embedding)
    return Initialization(_move_toward_class_means(initialization.points, classes))


def compute_group_distances(centroids: Floats, groups: Array) -> LandmarkDistances:
    """Return the Euclidean distances between the `centroids` of the groups and of the landmarks."""
    landmarks, column_count = _select_landmarks(groups), centroids.shape[1]
    if column_count > _MAX_UNSKETCHED_COLUMNS:
        sketch = draw_random_map("sparse", column_count, _SKETCH_SIZE, seed=0, nonzero_count=1)
        centroids = sketch.apply(centroids)
    distances = np.sqrt(compute_squared_distances(centroids, centroids[landmarks]))
    return LandmarkDistances(distances, landmarks, groups)


def has_all_distances(searcher: Searcher | None) -> TypeGuard[Searcher]:
    """Return whether the distance between any two nodes can be computed."""
    return searcher is not None and not (
        searcher.options.is_precomputed and sparse.issparse(searcher.values)
    )


def _measure_pairs(searcher: Searcher, nodes: Array, indptr: Array, indices: Array) -> Doubles:
    """Return the distances from each `nodes[i]` to `nodes[indices[indptr[i]:indptr[i + 1]]]`."""
    dataset = searcher.index.dataset.select_rows(nodes)
    if not searcher.options.is_precomputed:  # The values may be on a GPU, so they are gathered.
        ids = np.arange(len(nodes), dtype=np.int32)
        dataset = replace(dataset, values=dataset.values[dataset.ids], ids=ids)
    pairs = indptr.astype(np.int64), indices.astype(np.int32)
    distances = dataset.compute_distances(dataset.make_self_queries(), *pairs)
    return searcher.finalize_distances(distances)


def _measure_links(searcher: Searcher, nodes: Array, links: csr_matrix) -> Doubles:
    """Return lengths that are additive along a path. A cosine distance is a squared length."""
    distances = _measure_pairs(searcher, nodes, links.indptr, links.indices)
    return np.sqrt(np.abs(distances)) if searcher.metric.distance is cosine else distances


def _move_toward_class_means(coordinates: Floats, classes: Array) -> Floats:
    means = average_groups(coordinates, classes + 1, classes.max() + 2)[classes + 1]
    offsets = _CLASS_ATTRACTION * (classes >= 0)[:, None] * (means - coordinates)
    return (coordinates + offsets).astype(np.float32)


def _build_dense_vectors(
    values: Matrix, rows: Ints, is_angular: bool, rng: np.random.Generator
) -> Floats | TransformedVectors:
    """Return a dense vector for each of the `rows`, with approximately their principal axes."""
    if not isinstance(values, csr_matrix):
        transform = fit_scaling_transform(values, rng.permutation(rows), is_angular)
        return TransformedVectors(transform, values, rows)
    matrix = values[rows].astype(np.float64)
    columns, indices = np.unique(matrix.indices, return_inverse=True)  # Drop the empty columns.
    matrix = csr_matrix((matrix.data, indices, matrix.indptr), (len(rows), max(len(columns), 1)))
    require_additional_memory(
        40 * (_SPARSE_SVD_RANK + 10) * max(matrix.shape),
        f"The PCA initialization of {len(columns):,} nonempty columns",
        "Use init='spectral'.",
    )
    matrix.data /= abs(matrix).max() or 1
    if is_angular:
        from sklearn.preprocessing import normalize  # Slow to import, since it loads scipy.stats.

        matrix = normalize(matrix)
    seed = rng.integers(2**31)
    rank = min(_SPARSE_SVD_RANK, *matrix.shape)
    with use_serial_blas():
        left_vectors, singular_values, _ = randomized_svd(matrix, rank, random_state=seed)
    return np.ascontiguousarray(left_vectors * singular_values, np.float32)


def _select_landmarks(groups: Array) -> Array:
    """Return a systematic sample of the groups, with probabilities proportional to their sizes."""
    ranks = np.linspace(0, len(groups) - 1, min(_LANDMARK_COUNT, len(groups))).astype(int)
    return np.searchsorted(np.cumsum(np.bincount(groups)), ranks, side="right")


def _compute_landmark_distances(
    searcher: Searcher | None, graph: csr_matrix, rng: np.random.Generator
) -> LandmarkDistances:
    """Group the nodes by the index's clusters, or else by regions of the graph."""
    if searcher and (clusters := searcher.index.compute_clusters(_MAX_UNCLUSTERED_NODES, rng)):
        return compute_group_distances(*clusters)
    node_count = graph.shape[0]
    region_count = max(_MIN_REGION_COUNT, node_count // _NODES_PER_REGION)
    seeds, groups = grow_regions(graph, region_count, rng)
    landmarks = _select_landmarks(groups)
    if has_all_distances(searcher):
        pairs = make_uniform_offsets(len(seeds), len(landmarks)), np.tile(landmarks, len(seeds))
        distances = _measure_pairs(searcher, seeds, *pairs).reshape(len(seeds), -1)
    else:
        links = normalize_links(coarsen_graph(graph, groups, node_count))
        distances = compute_link_paths(links, landmarks)
    finite_distances = distances[np.isfinite(distances)]
    max_distance = _DISCONNECTED_DISTANCE_RATIO * np.abs(finite_distances).max(initial=1e-300)
    distances = np.minimum(distances, max_distance) - finite_distances.min(initial=0)
    distances[landmarks[None] == np.arange(len(seeds))[:, None]] = 0
    return LandmarkDistances(distances, landmarks, groups)
