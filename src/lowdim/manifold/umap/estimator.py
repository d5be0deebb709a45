"""The UMAP estimator (McInnes, Healy and Melville 2018), with umap-learn's interface.

It holds the parameters and the fitted state. The stages of a fit are in `method.py`.
"""

from collections.abc import Callable
from dataclasses import KW_ONLY, field, replace
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csr_matrix
from sklearn.base import clone
from sklearn.utils import check_array

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Matrix, MatrixLike
from lowdim._core.estimator import EstimatorState, MetricLike, RandomStateLike, define_estimator
from lowdim._core.rng import draw_seed
from lowdim._core.validation import clamp_neighbors, get_column_names
from lowdim.cuda.estimator import validate_device_input
from lowdim.graph.conversion import convert_knn_to_csr
from lowdim.graph.set_operations import RowGraph, intersect_graphs, subtract_graphs, unite_graphs
from lowdim.layout.interpolation import blend_with_close_rows
from lowdim.layout.transform import build_query_pairs, transform_rows
from lowdim.layout.umap.objective import LayoutOptions
from lowdim.manifold.base import GraphEmbedding
from lowdim.manifold.pipeline import (
    KnnGraph,
    NeighborSource,
    Nodes,
    build_graph,
    create_rng,
    embed_graph,
    fit_embedding,
)
from lowdim.manifold.umap.graph import (
    UmapGraph,
    check_precomputed_knn,
    compute_cutoff_memberships,
    compute_density_radii,
    warn_disconnected_rows,
)
from lowdim.manifold.umap.inverse import interpolate_inverse
from lowdim.manifold.umap.method import UmapMethod, UmapResult, create_umap_method
from lowdim.manifold.umap.options import GraphOptions, get_precomputed_knn
from lowdim.manifold.umap.state import UMAP_SCHEMA
from lowdim.neighbors.dataset import Queries

# Higher costs search time. The missed neighbors are mostly the farthest, whose weights are lowest.
DEFAULT_RECALL = 0.977


@define_estimator
class UMAP(GraphEmbedding):
    r"""Uniform Manifold Approximation and Projection (McInnes, Healy and Melville 2018).

    The edges of the kNN graph have the fuzzy memberships

    .. math:: a_{ij} = \exp(-\max(0, d_{ij} - \rho_i) / \sigma_i),
        \quad w_{ij} = a_{ij} + a_{ji} - a_{ij} a_{ji}

    and the embedding minimizes the cross entropy between those weights and
    :math:`q_{ij} = 1 / (1 + a |y_i - y_j|^{2b})`.

    Parameters
    ----------
    n_neighbors : int, default=15
        The size of a neighborhood, the row itself included. More preserves more global structure.
    n_components : int, default=2
        The dimension of the embedding.
    metric : str or callable, default="euclidean"
        The distance between rows: a name, "precomputed", or a function that Numba can compile.
    metric_kwds : dict or None, default=None
        The metric's options.
    output_metric : {"euclidean", "haversine", "hyperboloid"} or callable, default="euclidean"
        The distance in the embedding. A function of two points returns it and its gradient.
    output_metric_kwds : dict or None, default=None
        That function's options.
    n_epochs : int, list of int or None, default=None
        Optimizer steps; by default 500 for small data, falling to 200. With 0, the result is the
        initialization. With a list, the embedding is also stored after each of those steps.
    learning_rate : float, default=1.0
        Scales the step size.
    init : {"auto", "spectral", "pca", "random"} or array, default="auto"
        The initialization. "auto" is landmark MDS, diffused along the graph, with curves and
        sheets unrolled.
    min_dist : float, default=0.1
        The distance up to which q is about 1. Less gives tighter clusters.
    spread : float, default=1.0
        The scale of the embedding.
    n_jobs : int or None, default=-1
        Threads; -1 and None mean all cores. It never changes the result.
    set_op_mix_ratio : float, default=1.0
        From 0, the fuzzy intersection of the two directions of an edge, to 1, their union.
    local_connectivity : float, default=1.0
        The number of neighbors with a membership of 1.
    repulsion_strength : float, default=1.0
        The weight of each negative sample.
    negative_sample_rate : int, default=5
        Negative samples for each edge. More increases the repulsion.
    a, b : float or None, default=None
        The constants of q. Set both, or neither to fit them to `min_dist` and `spread`.
    random_state : int, RandomState, Generator or None, default=None
        Makes the result reproducible on one machine.
    target_n_neighbors : int, default=-1
        The size of a neighborhood of numeric targets; -1 means `n_neighbors`.
    target_metric : str, callable or None, default="auto"
        The distance between the targets `y`. "auto" is "categorical" for class labels and "l2"
        for a continuous `y`. None ignores `y`.
    target_metric_kwds : dict or None, default=None
        Its options.
    target_weight : float, default=0.5
        From 0, which favors the graph of the rows, to 1, which favors that of the targets.
    transform_mode : {"embedding", "graph"}, default="embedding"
        With "graph" there is no embedding, and the transforms return weights to the training rows.
    verbose : bool, default=False
        Show progress bars on standard error.
    unique : bool, default=False
        Give duplicate rows identical coordinates, instead of a small jitter.
    densmap : bool, default=False
        Preserve local density (densMAP).
    dens_lambda, dens_frac, dens_var_shift : float, default=2.0, 0.3, 0.1
        The weight of the density term, the final fraction of the steps that include it, and a
        constant added to the variance of the log radii in the embedding.
    output_dens : bool, default=False
        Compute the radii, and have `fit_transform` return them after the embedding.
    disconnection_distance : float or None, default=None
        Rows this far apart get no edge; by default, a bounded metric's maximum distance.
    precomputed_knn : tuple, default=(None, None, None)
        The indices and distances of each row's neighbors, to use instead of a search.
    recall : float or None, default=None
        The fraction of the true neighbors that the search must find, at any cost; 1 is exact
        search. None targets 0.977, accepts less where that is slow, and warns below 0.9.
    max_memory : int, str or None, default=None
        Bounds the working memory, in bytes or such as "8GB"; by default, the available memory.
    device : {"cpu", "cuda"}, default="cpu"
        Runs the search and the optimizer. With "cuda", `X` may be a CuPy array or a CUDA tensor.
    low_memory, transform_queue_size, angular_rp_forest, transform_seed, tqdm_kwds
        Accepted for compatibility with umap-learn, and ignored.
    force_approximation_algorithm
        Likewise.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components), float32
        The coordinates of the training rows.
    graph_ : csr_matrix of shape (n_samples, n_samples)
        The weights w. A duplicate of an earlier row has one edge, to that row.
    embedding_list_ : list of ndarray
        The embeddings after the steps in a list of `n_epochs`.
    graph_dists_ : csr_matrix or None
        The lengths of the edges, under `densmap` or `output_dens`.
    rad_orig_, rad_emb_ : ndarray of shape (n_samples,)
        Under `output_dens`, the log of a row's mean squared distance to its neighbors in the
        input, and of its mean distance to those in the embedding.
    """

    n_neighbors: int = 15
    n_components: int = 2
    metric: MetricLike = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    output_metric: MetricLike = "euclidean"
    output_metric_kwds: dict[str, Any] | None = None
    n_epochs: int | list[int] | None = None
    learning_rate: float = 1.0
    init: str | ArrayLike = "auto"
    min_dist: float = 0.1
    spread: float = 1.0
    low_memory: bool = True
    n_jobs: int | None = -1
    set_op_mix_ratio: float = 1.0
    local_connectivity: float = 1.0
    repulsion_strength: float = 1.0
    negative_sample_rate: int = 5
    transform_queue_size: float = 4.0
    a: float | None = None
    b: float | None = None
    random_state: RandomStateLike = None
    angular_rp_forest: bool = False
    target_n_neighbors: int = -1
    target_metric: MetricLike | None = "auto"
    target_metric_kwds: dict[str, Any] | None = None
    target_weight: float = 0.5
    transform_seed: int = 42
    transform_mode: str = "embedding"
    force_approximation_algorithm: bool = False
    verbose: bool = False
    tqdm_kwds: dict[str, Any] | None = None
    unique: bool = False
    densmap: bool = False
    dens_lambda: float = 2.0
    dens_frac: float = 0.3
    dens_var_shift: float = 0.1
    output_dens: bool = False
    disconnection_distance: float | None = None
    precomputed_knn: tuple[Any, ...] = (None, None, None)
    _: KW_ONLY
    recall: float | None = None
    max_memory: int | str | None = None
    device: str = "cpu"

    graph_: csr_matrix = field(init=False)
    graph_dists_: csr_matrix | None = field(init=False)
    embedding_list_: list[Floats] = field(init=False)
    rad_orig_: Array = field(init=False)
    rad_emb_: Array = field(init=False)
    _layout_options: LayoutOptions = field(init=False)
    _graph_options: GraphOptions = field(init=False)
    _negative_samples: Ints = field(init=False)
    _is_supervised: bool = field(init=False)

    state_schema = UMAP_SCHEMA

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, ensure_all_finite: bool | str = True
    ) -> Self:
        """Embed the rows of `X`, dense or sparse, supervised by the targets `y` if there are any.

        A class of -1 means unlabeled. So does a numeric target of NaN, if `ensure_all_finite` is
        off; that also passes NaN and infinity to a custom metric, and admits infinite precomputed
        distances.
        """
        with self._fit_transaction():
            self.run_pipeline(*self.prepare_pipeline(X, y, ensure_all_finite is True))
        return self

    def fit_transform(
        self, X: MatrixLike, y: ArrayLike | None = None, ensure_all_finite: bool | str = True
    ) -> Any:
        """Fit the model. Return the embedding, with the radii under `output_dens`; or the graph."""
        return self.fit(X, y, ensure_all_finite).get_fit_output()

    def transform(self, X: MatrixLike, ensure_all_finite: bool | str = True) -> Any:
        """Return each row's coordinates, independently; in graph mode, its edges to training rows.

        A training row gets its fitted coordinates; a duplicated one, those of its first occurrence.
        """
        self._require_training_data("transform")
        require_finite = ensure_all_finite is True
        if self.transform_mode == "graph":
            return self._transform_batches(X, self.graph_, self._build_query_edges, require_finite)
        self._require_fit("embedding_")
        return self._transform_batches(X, self.embedding_, self._transform_queries, require_finite)

    def inverse_transform(self, X: ArrayLike) -> Matrix:
        """Return for each point of `X` a weighted mean of the training rows embedded nearest to it.

        The result is sparse if the training rows were.
        """
        self._require_training_data("inverse_transform", needs_features=True)
        points = check_array(X, dtype=np.float64)
        if points.shape[1] != (n_components := self.embedding_.shape[1]):
            raise ValueError(f"X has {points.shape[1]} columns, but n_components={n_components}.")
        space, searcher = self._layout_options.make_output_space(), self._searcher
        embedding = space.convert_to_internal(self.embedding_)
        queries = space.convert_to_internal(np.clip(points, -1e30, 1e30))
        with self._execution_context():
            values = searcher.get_state()["values"]  # On the host, even after a fit on a GPU.
            return interpolate_inverse(values, embedding, queries, searcher.options.k, self.n_jobs)

    def update(self, X: MatrixLike, ensure_all_finite: bool | str = True) -> Self:
        """Add rows to an unsupervised model, and resume the optimization of the whole embedding."""
        self._require_training_data("update", needs_features=True)
        if self._is_supervised or get_precomputed_knn(self) is not None:
            raise ValueError("update cannot extend targets or precomputed_knn; fit all the rows.")
        with self._execution_context():
            matrix = validate_device_input(self, X, reset=False)
        require_finite = ensure_all_finite is True and self._searcher.options.require_finite
        column_names = get_column_names(self)
        init = self._transform_batches(X, self.embedding_, self._transform_queries, require_finite)
        init, rows = np.vstack([self.embedding_, init]), _append_rows(self._searcher.values, matrix)
        with self._fit_transaction():
            find_neighbors, method = self.prepare_pipeline(rows, None, require_finite, init)
            self.run_pipeline(find_neighbors, replace(method, is_resumed=True))
            if column_names is not None:
                self.feature_names_in_ = column_names
        return self

    def __mul__(self, other: UMAP) -> UMAP:
        """Embed the same rows by the fuzzy intersection of both models' graphs."""
        return self._combine_models(other, partial(intersect_graphs, recalibrate=True))

    def __add__(self, other: UMAP) -> UMAP:
        """Embed the same rows by the fuzzy union of both models' graphs."""
        return self._combine_models(other, unite_graphs)

    def __sub__(self, other: UMAP) -> UMAP:
        """Embed the same rows by the edges that this model has and the other lacks."""
        return self._combine_models(other, subtract_graphs)

    def prepare_pipeline(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        require_finite: bool = True,
        init: Array | None = None,
    ) -> tuple[NeighborSource, UmapMethod]:
        """Validate the input, store the training rows, and return the arguments of `run_pipeline`.

        The aligned and distributed forms of UMAP replace one of them. `init` replaces `self.init`.

        :meta private:
        """
        precomputed_knn, seed = get_precomputed_knn(self), draw_seed(self.random_state)
        matrix = self._validate_training_input(X)
        row_count, pca_input = matrix.shape[0], matrix if precomputed_knn else None
        method = create_umap_method(
            self,
            row_count,
            seed,
            y=y,
            init=init,
            pca_input=pca_input,
            require_finite=require_finite,
        )
        k = clamp_neighbors(method.n_neighbors, row_count, row_count)
        working_bytes = method.estimate_memory(row_count, k)
        self._create_searcher(X, matrix, k, DEFAULT_RECALL, seed, working_bytes, require_finite)
        if precomputed_knn is None:
            return self._find_neighbors, method

        def load_neighbors() -> KnnGraph:
            neighbors = check_precomputed_knn(*precomputed_knn, row_count, k, "precomputed_knn")
            return KnnGraph(Nodes.from_row_count(row_count), neighbors)

        return load_neighbors, method

    def run_pipeline(
        self, find_neighbors: NeighborSource, method: UmapMethod, *, graph_only: bool = False
    ) -> UmapGraph:
        """Run the stages, set the fitted attributes, and return the graph of the nodes.

        :meta private:
        """
        rng = create_rng(method.seed)
        if graph_only or self.transform_mode == "graph":
            graph = build_graph(find_neighbors, method, rng)
        else:
            graph, result = fit_embedding(find_neighbors, method, rng)
            self._store_embedding(graph, result)
        # Expanded only now, since the optimizer sets the peak memory.
        self.graph_, self.graph_dists_ = graph.expand_weights(), graph.expand_lengths()
        self._graph_options, self._layout_options = method.graph_options, method.layout_options
        self._is_supervised = method.targets is not None
        if graph.negative_samples is not None:
            self._negative_samples = graph.negative_samples
        return graph

    def get_fit_output(self) -> csr_matrix | Array | tuple[Array, Array, Array]:
        """Return what `fit_transform` returns for the last fit.

        :meta private:
        """
        if self.transform_mode == "graph":
            return self.graph_.copy()
        embedding = self.embedding_.copy()
        return (embedding, self.rad_orig_, self.rad_emb_) if self.output_dens else embedding

    def get_row_graph(self) -> RowGraph:
        """Return `graph_` with one node for each group of duplicates, as an operand of `*`.

        :meta private:
        """
        self._require_fit("graph_")
        if not self.has_training_data or get_precomputed_knn(self) is not None:
            return RowGraph(self.graph_, np.arange(self.graph_.shape[0]))
        representatives = self._searcher.duplicates.representative_index
        node_rows, row_nodes = np.unique(representatives, return_inverse=True)
        return RowGraph(self.graph_[node_rows][:, node_rows], row_nodes)

    def fit_graph(self, weights: csr_matrix, lengths: csr_matrix | None, seed: int) -> Self:
        """Embed a symmetric graph of the rows. The model then has no training data.

        :meta private:
        """
        with self._fit_transaction():
            method = create_umap_method(self, row_count := weights.shape[0], seed)
            graph = UmapGraph(Nodes.from_row_count(row_count), weights, lengths=lengths)
            self._store_embedding(graph, embed_graph(graph, method, np.random.default_rng(seed)))
            self.graph_, self.graph_dists_ = weights, lengths
            self._layout_options = method.layout_options
        return self

    @property
    def has_training_data(self) -> bool:
        """Whether the model stores the rows that `transform` searches."""
        return "_searcher" in vars(self)

    def _store_embedding(self, graph: UmapGraph, result: UmapResult) -> None:
        self.embedding_ = result.embedding
        if self.unique and graph.nodes.searcher is None and self.has_training_data:
            # Under precomputed_knn, each duplicate was a node.
            self.embedding_ = self.embedding_[self._searcher.duplicates.representative_index]
        if result.snapshots:
            self.embedding_list_ = result.snapshots
        if self.output_dens:
            radii = compute_density_radii(graph, self.embedding_, self.n_neighbors)
            self.rad_orig_, self.rad_emb_ = radii

    def _build_query_edges(self, queries: Queries) -> csr_matrix:
        neighbors, distances = self._search_training_rows(queries)
        weights = compute_cutoff_memberships(distances, self._graph_options)
        neighbors = np.where(weights > 0, neighbors, -1)
        return convert_knn_to_csr(neighbors, weights, self.graph_.shape[0])

    def _transform_from_neighbors(self, neighbors: Ints, distances: Doubles) -> Floats:
        weights = compute_cutoff_memberships(distances, self._graph_options)
        pairs = build_query_pairs(neighbors, weights, len(embedding := self.embedding_))
        objective = self._layout_options.build_transform_objective(pairs)
        points = transform_rows(objective, embedding, self._negative_samples)
        space = objective.output_space
        if (is_disconnected := weights[:, 0] == 0).any():
            warn_disconnected_rows(is_disconnected.sum())
            points[is_disconnected] = space.move_outside_embedding(
                points[is_disconnected], embedding
            )
        conversions = space.convert_to_internal, space.convert_to_output
        return blend_with_close_rows(points, embedding, neighbors, distances, *conversions)

    def _require_training_data(self, method_name: str, needs_features: bool = False) -> None:
        self._require_fit("embedding_" if needs_features else "graph_")
        if not self.has_training_data:
            raise ValueError(
                f"{method_name} requires training data, which a UMAP combined from two models or "
                "fitted on a cluster with sample=None does not store."
            )
        if needs_features and self._searcher.options.is_precomputed:
            raise ValueError(f"{method_name} requires features, but metric='precomputed'.")

    def _combine_models(
        self, other: UMAP, combine_graphs: Callable[[RowGraph, RowGraph], csr_matrix]
    ) -> UMAP:
        """Return a model of the combined graph, with this model's layout parameters."""
        if not isinstance(other, UMAP):
            return NotImplemented
        left, right = self.get_row_graph(), other.get_row_graph()
        if (left_count := len(left.row_nodes)) != (right_count := len(right.row_nodes)):
            raise ValueError(f"Models of {left_count} and {right_count} rows cannot be combined.")
        model: UMAP = clone(self).set_params(
            init="auto", transform_mode="embedding", precomputed_knn=(None, None, None)
        )
        seed = draw_seed(self.random_state)
        return model.fit_graph(combine_graphs(left, right), self.graph_dists_, seed)

    @property
    def _a(self) -> float:
        """The fitted `a`, under umap-learn's name."""
        return self._layout_options.a

    @property
    def _b(self) -> float:
        """The fitted `b`, under umap-learn's name."""
        return self._layout_options.b

    @property
    def _n_features_out(self) -> int:
        return int((self.graph_ if self.transform_mode == "graph" else self.embedding_).shape[1])

    def __getstate__(self) -> EstimatorState:
        """Omit the third item of `precomputed_knn`, which is another library's index."""
        state = super().__getstate__()
        if isinstance(knn := self.precomputed_knn, tuple | list) and len(knn) == 3:
            state["parameters"]["precomputed_knn"] = (*knn[:2], None)
        return state


def _append_rows(training_rows: Matrix, new_rows: Matrix) -> Matrix:
    """Return both matrices stacked, in the format of `training_rows`."""
    if isinstance(training_rows, csr_matrix):
        return sparse.vstack([training_rows, csr_matrix(new_rows)], format="csr")
    dense_rows = csr_matrix(new_rows).toarray() if sparse.issparse(new_rows) else new_rows
    rows = np.vstack([training_rows, dense_rows])
    rows.flags.writeable = False  # So that the searcher does not copy it.
    return rows
