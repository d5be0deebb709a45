"""The Isomap estimator (Tenenbaum, de Silva and Langford 2000), with scikit-learn's interface.

Unlike scikit-learn's, it uses landmarks for many rows, and selects `n_neighbors` by default.
"""

import warnings
from dataclasses import KW_ONLY, field
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components

from lowdim._core.arrays import Array, Doubles, Ints, Matrix, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike, define_estimator
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.progress import pause_progress, track_stage
from lowdim._core.rng import draw_seed
from lowdim._core.schema import ArrayField, IntegerField, NumberField, Schema
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.validation import check_integer, check_number, clamp_neighbors
from lowdim.graph.shortest_paths import (
    add_edges,
    build_distance_graph,
    compute_shortest_paths,
    extend_paths,
)
from lowdim.linear.classical_mds import MdsProjection, compute_residual_variance, fit_classical_mds
from lowdim.manifold.base import GraphEmbedding
from lowdim.manifold.landmarks import (
    LANDMARK_MDS_FIELDS,
    LandmarkSample,
    fit_landmark_mds,
    measure_landmarks,
    resolve_landmark_count,
)
from lowdim.neighbors.component_edges import find_component_edges
from lowdim.neighbors.index import RecallTarget
from lowdim.neighbors.searcher import Searcher

_MAX_EXACT_ROWS = 10_000  # The exact path lengths are quadratic: 400 MB at this size.
_LANDMARK_RECALL = 0.98  # Landmarks are approximate anyway, and a path bypasses a missed edge.
# The candidates of n_neighbors="auto", about 20% apart. Each costs one trial embedding.
_NEIGHBOR_COUNTS = (4, 5, 6, 7, 8, 10, 12, 15, 20)
# The size of a trial: three SIMD batches of sources, so that all trials together cost less than the
# default landmarks' paths. A short circuit changes most paths, so a sample of targets detects it.
_SAMPLE_LANDMARK_COUNT, _SAMPLE_ROW_COUNT = 48, 1000


def _select_neighbor_count(neighbors: NeighborLists, n_components: int, rng: Generator) -> int:
    """Return the neighbor count whose shortest paths leave the least residual variance.

    Too few make paths zigzag, and a short circuit makes them fit no Euclidean embedding. The trials
    use the largest connected component, and only counts that connect as much as the highest does
    (Samko et al. 2006).
    """
    max_k = neighbors.indices.shape[1]
    min_component_count, labels = connected_components(
        build_distance_graph(neighbors, max_k)[0], directed=False
    )
    rows = rng.permutation(np.flatnonzero(labels == np.bincount(labels).argmax()))[
        :_SAMPLE_ROW_COUNT
    ]
    landmarks = np.arange(min(len(rows), max(_SAMPLE_LANDMARK_COUNT, 2 * n_components)))
    residual_variances = {}
    for k in sorted({min(k, max_k) for k in _NEIGHBOR_COUNTS}, reverse=True):
        graph = build_distance_graph(neighbors, k)[0]
        if connected_components(graph, directed=False)[0] > min_component_count:
            break
        with pause_progress():
            paths = compute_shortest_paths(graph, rows[landmarks], rows).T
        points = fit_classical_mds(paths[landmarks], n_components, rng).triangulate(paths)
        residual_variances[k] = compute_residual_variance(paths, points, landmarks)[-1]
    return max(1, min(residual_variances, key=residual_variances.__getitem__))


def _connect_components(
    searcher: Searcher, graph: csr_matrix, scale: float, rng: Generator
) -> csr_matrix:
    """Add the shortest edges between components to a graph whose lengths are divided by `scale`."""
    component_count, labels = connected_components(graph, directed=False)
    if component_count == 1:
        return graph
    sources, targets, distances = find_component_edges(
        searcher.index.dataset, labels, RecallTarget(searcher.options.recall), rng
    )
    graph = add_edges(graph, sources, targets, searcher.finalize_distances(distances) / scale)
    if connected_components(graph, directed=False)[0] > 1:
        raise ValueError(
            f"The kNN graph has {component_count} connected components, and X stores no distance "
            "between some of them. Precompute more distances."
        )
    warnings.warn(
        f"The kNN graph has {component_count} connected components, which were joined by their "
        "shortest edges. Distances between them are unreliable; raise n_neighbors to connect them.",
        stacklevel=4,
    )
    return graph


def _measure_geodesics(
    searcher: Searcher,
    neighbors: NeighborLists,
    k: int,
    radius: float,
    landmark_count: int,
    rng: Generator,
) -> LandmarkSample:
    """Return the lengths of the shortest paths from every row to `landmark_count` landmarks."""
    graph, scale = build_distance_graph(neighbors, k, radius)
    graph, nodes = _connect_components(searcher, graph, scale, rng), searcher.compute_positions()

    def compute_paths(rows: Array) -> Array:
        return compute_shortest_paths(graph, nodes[rows], nodes).T

    paths, landmarks, weights = measure_landmarks(searcher, landmark_count, compute_paths, rng)
    paths = paths.T if landmark_count == len(nodes) else np.ascontiguousarray(paths)
    paths = paths if 1e-20 < scale < 1e20 else paths.astype(np.float64)
    paths *= scale
    return LandmarkSample(paths, landmarks, weights)


@define_estimator
class Isomap(GraphEmbedding):
    """Classical MDS of the shortest paths in a kNN graph (Tenenbaum et al. 2000).

    Parameters
    ----------
    n_neighbors : int, "auto" or None, default="auto"
        The number of other rows that each row is connected to. "auto" tries from the fewest that
        connect the graph up to 20, and selects the count with the least residual variance, which
        a short circuit raises sharply.
    radius : float or None, default=None
        Connect the rows within this distance instead. `n_neighbors` is then None or "auto".
    n_components : int, default=2
        The dimension of the embedding.
    metric : str or callable, default="minkowski"
        The distance between rows: a name, "precomputed", or a function that Numba can compile.
    p : float, default=2
        The exponent of "minkowski".
    metric_params : dict or None, default=None
        The metric's options.
    n_landmarks : int, "auto" or None, default="auto"
        The number of rows that paths are computed from. None is all rows, which is exact and takes
        4 n² bytes. "auto" is all of up to 10,000 rows, and otherwise 512.
    random_state : int, RandomState, Generator or None, default=0
        Seeds the sample of landmarks.
    n_jobs : int or None, default=-1
        Threads; -1 and None mean all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars on standard error.
    eigen_solver, tol, max_iter, path_method, neighbors_algorithm
        Accepted for compatibility with scikit-learn, and ignored.

    Attributes
    ----------
    n_neighbors_ : int
        The count that was used; with `radius`, the maximum over the rows.
    dist_matrix_ : ndarray of shape (n_samples, n_landmarks)
        The lengths of the shortest paths.
    embedding_, landmarks_, eigenvalues_, residual_variance_
        As for `ClassicalMDS`.
    """

    _output_dtype = "float64"

    _: KW_ONLY
    n_neighbors: int | str | None = "auto"
    radius: float | None = None
    n_components: int = 2
    eigen_solver: str = "auto"
    tol: float = 0
    max_iter: int | None = None
    path_method: str = "auto"
    neighbors_algorithm: str = "auto"
    n_jobs: int | None = -1
    metric: MetricLike = "minkowski"
    p: float = 2
    metric_params: dict[str, Any] | None = None
    n_landmarks: int | str | None = "auto"
    random_state: RandomStateLike = 0
    verbose: bool = False

    landmarks_: Array = field(init=False)
    eigenvalues_: Doubles = field(init=False)
    residual_variance_: Doubles = field(init=False)
    dist_matrix_: Array = field(init=False)
    n_neighbors_: int = field(init=False)
    _projection: MdsProjection = field(init=False)
    _radius: float = field(init=False)

    state_schema = Schema(
        {
            **LANDMARK_MDS_FIELDS,
            "dist_matrix_": ArrayField("n_samples n_landmarks"),
            "n_neighbors_": IntegerField(),
            "radius": NumberField(exclude_minimum=True, allow_inf=True, attribute="_radius"),
        }
    )

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Embed the rows of `X`, dense or sparse; `y` is ignored."""
        k, radius, is_auto = self._check_neighborhood()
        rng = np.random.default_rng(seed := draw_seed(self.random_state))
        with self._fit_transaction():
            matrix = self._validate_training_input(X)
            n_components = self._check_n_components(row_count := matrix.shape[0])
            landmark_count = resolve_landmark_count(
                self.n_landmarks, n_components, row_count, row_count <= _MAX_EXACT_ROWS
            )
            k = min(k, row_count - 1) if is_auto else clamp_neighbors(k, row_count - 1, row_count)
            neighbors = self._search_within_radius(X, matrix, k, radius, landmark_count, seed)
            with track_stage("Paths"):
                if radius < np.inf:
                    k = max(1, int((neighbors.distances <= radius).sum(axis=1).max()))
                elif is_auto:
                    k = _select_neighbor_count(neighbors, n_components, rng)
                sample = _measure_geodesics(
                    self._searcher, neighbors, k, radius, landmark_count, rng
                )
            with track_stage("MDS"):
                self._projection, self.embedding_, self.eigenvalues_, self.residual_variance_ = (
                    fit_landmark_mds(self._searcher, sample, n_components, rng)
                )
            self.dist_matrix_, self.landmarks_ = sample.distances, sample.landmarks
            self.n_neighbors_, self._radius = int(k), radius
        return self

    def get_metric(self) -> tuple[MetricLike, dict[str, Any] | None]:
        """Return the metric and its options, which include `p` for "minkowski".

        :meta private:
        """
        defaults = {"p": self.p} if self.metric == "minkowski" else {}
        return self.metric, defaults | (self.metric_params or {})

    def reconstruction_error(self) -> float:
        r"""Return :math:`\|K(D) - K(D_{fit})\|_F / n` over the landmarks; :math:`K = -HD^2H/2`."""
        self._require_fit("dist_matrix_")
        scale, landmark_count, squared_error = self._projection.scale, len(self.landmarks_), 0.0
        points = self.embedding_[self.landmarks_] / scale
        points -= points.mean(axis=0)
        blocks = np.array_split(np.arange(landmark_count), 1 + landmark_count // 256)

        def compute_squares(block: Array) -> Doubles:
            return np.square(self.dist_matrix_[self.landmarks_[block]].astype(np.float64) / scale)

        means = np.concatenate([compute_squares(block).mean(axis=1) for block in blocks])
        for block in blocks:
            kernel = (means + means[block, None] - means.mean() - compute_squares(block)) / 2
            squared_error += np.square(kernel - points[block] @ points.T).sum()
        return float(np.sqrt(squared_error) / landmark_count * scale * scale)

    def _check_neighborhood(self) -> tuple[int, float, bool]:
        """Return the neighbors to search first, the radius, and whether the count is automatic."""
        is_auto = self.n_neighbors == "auto" or (
            self.n_neighbors is None and self.radius is not None
        )
        radius = np.inf
        if self.radius is not None:
            if not is_auto:
                raise ValueError(
                    f"Set either n_neighbors={self.n_neighbors} or radius={self.radius}, not both."
                )
            radius = check_number("radius", self.radius, exclude_minimum=True)
        k = _NEIGHBOR_COUNTS[-1] if is_auto else check_integer("n_neighbors", self.n_neighbors, 1)
        return k, radius, is_auto

    def _search_within_radius(
        self, X: MatrixLike, matrix: Matrix, k: int, radius: float, landmark_count: int, seed: int
    ) -> NeighborLists:
        """Find `k` neighbors of each row, or more until all lists exceed a finite `radius`."""
        row_count = matrix.shape[0]
        recall, path_bytes = (1.0, 4) if landmark_count == row_count else (_LANDMARK_RECALL, 8)
        while True:
            working_bytes = row_count * (48 * k + landmark_count * path_bytes)
            searcher = self._create_searcher(X, matrix, k + 1, recall, seed, working_bytes)
            neighbors, has_all_rows = self._find_neighbors().neighbors, searcher.k <= k
            if radius == np.inf or has_all_rows:
                return neighbors
            if neighbors.distances[:, -1].min(initial=np.inf) > radius:
                return neighbors
            k *= 4

    def _get_transform_neighbor_count(self) -> int:
        max_k = self._searcher.k
        return max_k if self._radius < np.inf else min(self.n_neighbors_, max_k)

    def _transform_from_neighbors(self, neighbors: Ints, distances: Doubles) -> Doubles:
        if np.isinf(distances[:, 0]).any():
            raise ValueError("A row of X has no finite distance to any training row.")
        is_edge = (distances <= self._radius) | (distances == distances[:, :1])
        lengths = np.where(is_edge, distances, np.inf)
        points = np.empty((len(lengths), self._n_features_out))

        def triangulate_block(start: int, stop: int) -> None:
            paths = extend_paths(self.dist_matrix_, neighbors[start:stop], lengths[start:stop])
            points[start:stop] = self._projection.triangulate(paths)

        block_size = compute_block_size(len(self.landmarks_), 1 << 16)
        run_parallel_blocks(len(points), block_size, triangulate_block)
        return points
