"""The estimator of Laplacian eigenmaps (Belkin and Niyogi 2003), with scikit-learn's interface.

Unlike scikit-learn's, it embeds each connected component separately, and has a `transform`.
"""

from dataclasses import KW_ONLY, field
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Ints, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike, define_estimator
from lowdim._core.progress import track_stage
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    FEATURE_FIELDS,
    ArrayField,
    IndexField,
    IntegerField,
    NumberField,
    Schema,
    SparseField,
)
from lowdim._core.validation import check_choice, check_integer, check_number, clamp_neighbors
from lowdim.graph.conversion import check_graph, convert_knn_to_csr, expand_duplicate_nodes
from lowdim.graph.symmetrization import symmetrize_graph
from lowdim.layout.eigenmaps import Eigenmap, compute_eigenmap
from lowdim.layout.interpolation import blend_with_close_rows
from lowdim.manifold.base import GraphEmbedding
from lowdim.manifold.initialization import compute_global_layout
from lowdim.neighbors.dataset import Queries
from lowdim.search.base import SEARCHER_FIELD

_AFFINITIES = ("nearest_neighbors", "heat", "rbf", "precomputed", "precomputed_nearest_neighbors")
# scikit-learn's default, a tenth of the rows, makes time and memory quadratic without a bound.
_MAX_DEFAULT_NEIGHBORS = 30
_MAX_RBF_EDGES = 4_000_000  # About 200 MB of working memory, and a dense graph up to 2,000 rows.
# Up to that size the search is exact too. Above it, the recall is higher than UMAP's, since a
# missed neighbor changes an unweighted graph as much as any other.
_MAX_EXACT_ROWS, _DEFAULT_RECALL = 2000, 0.99
_DEFAULT_TOLERANCE = 1e-3  # Too small to see in a plot. Each further digit costs more products.
# In bandwidths. A longer edge keeps the weight exp(-49), which float32 can represent, so that an
# outlier stays connected to its neighbors.
_MAX_KERNEL_DISTANCE = 7


@define_estimator
class SpectralEmbedding(GraphEmbedding):
    r"""Laplacian eigenmaps (Belkin and Niyogi 2003).

    The coordinates are the solutions of :math:`(D - W) y = \lambda D y` with the lowest
    :math:`\lambda` above zero, for weights W and degrees D. The components of a disconnected graph
    are embedded separately, and arranged by landmark MDS.

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the embedding.
    affinity : str, default="nearest_neighbors"
        "nearest_neighbors" weights an edge 1 between mutual neighbors, and otherwise 1/2. "heat"
        and "rbf" weight it :math:`\exp(-\gamma d^2)`. With "precomputed", `X` holds the weights,
        and with "precomputed_nearest_neighbors" distances.
    gamma : float or None, default=None
        By default one over the squared median edge length for "heat", and over the column count
        for "rbf".
    random_state : int, RandomState, Generator or None, default=None
        Makes the result reproducible on one machine.
    eigen_solver : str or None, default=None
        Accepted for compatibility with scikit-learn, and ignored.
    eigen_tol : float or "auto", default="auto"
        The maximum residual, relative to the last eigenvalue; "auto" is 0.001. The solver warns if
        it reaches its iteration limit first.
    n_neighbors : int or None, default=None
        The size of a neighborhood, the row itself included. By default a tenth of the rows, up to
        30; for "rbf", all of up to 2,000 rows, and beyond that as many as make 4 million edges.
    metric : str or callable, default="euclidean"
        The distance between rows: a name, or a function that Numba can compile.
    metric_params : dict or None, default=None
        The metric's options.
    n_jobs : int or None, default=-1
        Threads; -1 and None mean all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars on standard error.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components), float64
    affinity_matrix_ : csr_matrix of shape (n_samples, n_samples)
        The weights, without self-loops. A duplicate of an earlier row has one edge, to that row.
    eigenvalues_ : ndarray of shape (n_components,)
        Those of the largest connected component.
    n_neighbors_ : int
    gamma_ : float
    """

    _output_dtype = "float64"

    n_components: int = 2
    _: KW_ONLY
    affinity: str = "nearest_neighbors"
    gamma: float | None = None
    random_state: RandomStateLike = None
    eigen_solver: str | None = None
    eigen_tol: float | str = "auto"
    n_neighbors: int | None = None
    metric: MetricLike = "euclidean"
    metric_params: dict[str, Any] | None = None
    n_jobs: int | None = -1
    verbose: bool = False

    affinity_matrix_: csr_matrix = field(init=False)
    eigenvalues_: Doubles = field(init=False)
    n_neighbors_: int = field(init=False)
    gamma_: float = field(init=False)
    _bandwidth: float = field(init=False)
    _component_labels: Ints = field(init=False)
    _component_centers: Doubles = field(init=False)
    _component_eigenvalues: Doubles = field(init=False)

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "searcher": SEARCHER_FIELD,
            "embedding_": ArrayField("n_samples n_components"),
            "affinity_matrix_": SparseField("n_samples n_samples"),
            "eigenvalues_": ArrayField("n_components"),
            "n_neighbors_": IntegerField(),
            "gamma_": NumberField(allow_inf=True, required=False),
            "bandwidth": NumberField(exclude_minimum=True, allow_inf=True, attribute="_bandwidth"),
            "component_centers": ArrayField(
                "n_connected_components n_components", attribute="_component_centers"
            ),
            "component_eigenvalues": ArrayField(
                "n_connected_components n_components", attribute="_component_eigenvalues"
            ),
            "component_labels": IndexField(
                "n_samples", "n_connected_components", attribute="_component_labels"
            ),
        }
    )

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Embed the rows of `X`, dense or sparse; `y` is ignored."""
        is_precomputed = check_choice("affinity", self.affinity, _AFFINITIES) == "precomputed"
        tolerance = _DEFAULT_TOLERANCE if self.eigen_tol == "auto" else self.eigen_tol
        tolerance = check_number("eigen_tol", tolerance)
        rng = np.random.default_rng(seed := draw_seed(self.random_state))
        with self._fit_transaction():
            matrix = self._validate_training_input(X)
            n_components = self._check_n_components(row_count := matrix.shape[0])
            self.n_neighbors_, self._bandwidth = self._resolve_n_neighbors(row_count), np.inf
            recall = 1.0 if row_count <= _MAX_EXACT_ROWS else _DEFAULT_RECALL
            working_bytes = row_count * (48 * self.n_neighbors_ + 40 * (n_components + 22))
            self._create_searcher(X, matrix, self.n_neighbors_, recall, seed, working_bytes)
            graph, row_nodes = self._build_affinity_graph()
            with track_stage("Eigenvectors"):
                searcher = None if is_precomputed else self._searcher
                compute_layout = partial(compute_global_layout, graph, searcher, n_components, rng)
                points, labels, self._component_centers, eigenvalues = compute_eigenmap(
                    graph, n_components, compute_layout, rng, tolerance
                )
            self.embedding_, self._component_labels = points[row_nodes], labels[row_nodes]
            self._component_eigenvalues = eigenvalues
            self.eigenvalues_ = eigenvalues[np.bincount(labels).argmax()]
        return self

    def get_metric(self) -> tuple[MetricLike, dict[str, Any] | None]:
        """Return the metric and its options, which a precomputed `affinity` overrides.

        :meta private:
        """
        is_precomputed = str(self.affinity).startswith("precomputed")
        return ("precomputed", None) if is_precomputed else super().get_metric()

    def _resolve_n_neighbors(self, row_count: int) -> int:
        if self.n_neighbors is not None:
            n_neighbors = check_integer("n_neighbors", self.n_neighbors, 2)
            return clamp_neighbors(n_neighbors, row_count, row_count)
        if self.affinity == "rbf":
            return min(row_count, max(_MAX_DEFAULT_NEIGHBORS, _MAX_RBF_EDGES // row_count))
        return min(row_count, int(np.clip(row_count // 10, 3, _MAX_DEFAULT_NEIGHBORS)))

    def _build_affinity_graph(self) -> tuple[csr_matrix, Array]:
        """Set `affinity_matrix_`. Return the graph of the nodes, and the node of each row."""
        if self.affinity == "precomputed":
            self.affinity_matrix_ = check_graph(self._searcher.values)
            return self.affinity_matrix_, self._searcher.duplicates.representative_index
        knn = self._find_neighbors()
        nodes, graph = knn.nodes, self._compute_affinities(*knn.neighbors)
        del knn
        self.affinity_matrix_ = expand_duplicate_nodes(graph, nodes.rows, nodes.representatives)
        return graph, nodes.compute_row_nodes()

    def _compute_affinities(self, indices: Ints, distances: Doubles) -> csr_matrix:
        if self.affinity not in ("heat", "rbf"):
            return symmetrize_graph(indices, np.isfinite(distances).astype(np.float32), 0.5, 0.0)
        if self.gamma is not None:
            bandwidth = check_number("gamma", self.gamma, exclude_minimum=True) ** -0.5
        elif self.affinity == "rbf":
            bandwidth = self.n_features_in_**0.5
        else:
            positive_distances = distances[np.isfinite(distances) & (distances > 0)]
            bandwidth = float(np.median(positive_distances)) if len(positive_distances) else 1.0
        self._bandwidth, self.gamma_ = bandwidth, 1 / bandwidth / bandwidth
        max_distance = _MAX_KERNEL_DISTANCE * bandwidth
        weights = np.exp(-np.square(np.minimum(distances, max_distance) / bandwidth))
        directed = convert_knn_to_csr(indices, weights.astype(np.float32), len(weights))
        return directed.maximum(directed.T)

    def _transform_queries(self, queries: Queries) -> Doubles:
        if self.affinity != "precomputed":
            return super()._transform_queries(queries)
        return self._extend_eigenmap(csr_matrix(queries.values[queries.rows]))

    def _transform_from_neighbors(self, neighbors: Ints, distances: Doubles) -> Doubles:
        is_valid = np.isfinite(distances)
        squares = np.square(np.minimum(np.where(is_valid, distances, 0) / self._bandwidth, 1e100))
        weights = np.exp(squares[:, :1] - np.maximum(squares, squares[:, :1]))
        weights[:, 0] *= 1 + 1e-9  # The nearest row selects the connected component.
        edges = convert_knn_to_csr(np.where(is_valid, neighbors, -1), weights, len(self.embedding_))
        points = self._extend_eigenmap(edges)
        return blend_with_close_rows(points, self.embedding_, neighbors, distances)

    def _extend_eigenmap(self, edges: csr_matrix) -> Doubles:
        components = self._component_labels, self._component_centers, self._component_eigenvalues
        return Eigenmap(self.embedding_, *components).extend(edges)
