"""The t-SNE estimator (van der Maaten and Hinton 2008), with scikit-learn's interface.

The weights are perplexity-calibrated, and the objective is the KL divergence. Unlike
scikit-learn's, it has a late exaggeration and a `transform`.
"""

from dataclasses import KW_ONLY, dataclass, field, replace
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Doubles, Floats, Ints, MatrixLike
from lowdim._core.backend import get_backend
from lowdim._core.estimator import MetricLike, RandomStateLike, define_estimator
from lowdim._core.limits import MAX_ITERATIONS, MAX_TSNE_COMPONENTS
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    FEATURE_FIELDS,
    ArrayField,
    InstanceField,
    IntegerField,
    NumberField,
    Schema,
)
from lowdim._core.validation import check_choice, check_integer, check_number
from lowdim.graph.perplexity import compute_joint_probabilities
from lowdim.layout.initialization.methods import fit_to_radius
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.layout.interpolation import blend_with_close_rows
from lowdim.layout.transform import transform_tsne_rows
from lowdim.layout.tsne.barnes_hut import RepulsionTree
from lowdim.layout.tsne.optimizer import TsneOptions, optimize_tsne
from lowdim.manifold.base import GraphEmbedding
from lowdim.manifold.initialization import check_init
from lowdim.manifold.pipeline import (
    KnnGraph,
    Optimizer,
    WeightedGraph,
    create_rng,
    fit_embedding,
    initialize_embedding,
)
from lowdim.search.base import SEARCHER_FIELD

# Lower than UMAP's, to save search time: the farthest of 3 x perplexity neighbors weigh little.
_DEFAULT_RECALL = 0.95
# Time is linear in the steps, while the divergence falls ever more slowly.
_DEFAULT_STEPS, _DEFAULT_EARLY_STEPS = 500, 150
_MAX_EARLY_STEPS = 250  # scikit-learn's count.
_INIT_SCALE = 1e-4  # scikit-learn's value. Clusters form while the repulsion is still linear.
# openTSNE's perplexity for new rows, and three times as many neighbors. A higher one would pull a
# row toward several clusters.
_TRANSFORM_PERPLEXITY, _TRANSFORM_NEIGHBORS = 5.0, 15
_TRANSFORM_ANGLE = 0.5  # The default `angle`. Smaller is slower and more accurate.


class TsneResult(NamedTuple):
    """The embedding of the nodes, and the values of `TSNE`'s fitted attributes."""

    embedding: Floats
    kl_divergence: float
    step_count: int
    learning_rate: float


@dataclass(frozen=True)
class TsneMethod:
    """The validated parameters of one t-SNE fit, and its stages.

    A `learning_rate` of None is "auto". It replaces the learning rates in `options`.
    """

    n_components: int
    perplexity: float
    init: str | Array
    learning_rate: float | None
    options: TsneOptions

    def build_graph(self, knn: KnnGraph, rng: Generator) -> WeightedGraph:
        """Return the joint probabilities, times the number of nodes."""
        indices, distances = knn.neighbors
        conditional = get_backend().compute_conditional_probabilities(distances, self.perplexity)
        return WeightedGraph(knn.nodes, compute_joint_probabilities(indices, conditional))

    def create_optimizer(self, graph: WeightedGraph, rng: Generator) -> Optimizer[TsneResult]:
        """Return gradient descent on the KL divergence."""
        early_rate, late_rate = (
            self.learning_rate or len(graph.nodes.rows) / 4 / exaggeration
            for exaggeration in self.options.exaggerations
        )
        options = replace(self.options, learning_rates=(early_rate, late_rate))

        def optimize(initialization: Initialization) -> TsneResult:
            result = optimize_tsne(graph.weights, initialization.points, self.perplexity, options)
            return TsneResult(*result, late_rate)

        return optimize

    def initialize(self, graph: WeightedGraph, rng: Generator) -> Initialization:
        """Return an array `init` at its own scale, and any other scaled down, with noise."""
        points = initialize_embedding(graph, self.init, self.n_components, rng).points
        if not isinstance(self.init, str):
            return Initialization(np.clip(points, -1e15, 1e15))
        points = fit_to_radius(points, 2 * _INIT_SCALE)
        return Initialization(points + rng.normal(0, _INIT_SCALE / 100, points.shape))


@define_estimator
class TSNE(GraphEmbedding):
    r"""t-distributed stochastic neighbor embedding (van der Maaten and Hinton 2008).

    The embedding minimizes :math:`KL(P \| Q)`, where

    .. math:: p_{j|i} \propto \exp(-\beta_i d_{ij}^2), \quad p_{ij} = (p_{j|i} + p_{i|j}) / 2n,
        \quad q_{ij} \propto 1 / (1 + |y_i - y_j|^2)

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the embedding.
    perplexity : float, default=30.0
        The effective number of a row's neighbors. Three times as many are searched.
    early_exaggeration : float, default=12.0
        Multiplies the attraction in the early steps, while clusters form.
    late_exaggeration : float, default=1.0
        Multiplies it in the rest. About 4 gives clusters like UMAP's. A value that would contract
        the whole embedding to a point is lowered until it does not.
    learning_rate : float or "auto", default="auto"
        In scikit-learn's units. "auto" is n / (4 x exaggeration) in each stage.
    max_iter : int or None, default=None
        Optimizer steps, by default 500. The first 30% of them, up to 250, are the early ones.
    n_iter_without_progress : int, default=300
        Stop if so many steps have not lowered the divergence, which is checked every 50.
    min_grad_norm : float, default=1e-7
        Stop below this gradient norm. Neither rule applies until the embedding has expanded.
    metric : str or callable, default="euclidean"
        The distance between rows: a name, "precomputed", or a function that Numba can compile.
    metric_params : dict or None, default=None
        The metric's options.
    init : {"pca", "auto", "spectral", "random"} or array, default="pca"
        The initialization. For precomputed distances "pca" means "auto", which is landmark MDS.
    verbose : bool, default=False
        Show progress bars on standard error.
    random_state : int, RandomState, Generator or None, default=None
        Makes the result reproducible on one machine.
    method : {"auto", "barnes_hut", "exact"}, default="auto"
        How repulsion is summed. "auto" is exact up to 2,000 rows, and then uses a mesh in one or
        two dimensions and a tree in more. "exact" also makes every row a neighbor.
    angle : float, default=0.5
        The widest angle under which a node of the tree acts as one point.
    n_jobs : int or None, default=-1
        Threads; -1 and None mean all cores. It never changes the result.
    recall : float or None, default=None
        The fraction of the true neighbors that the search must find, at any cost; 1 is exact
        search. None targets 0.95, accepts less where that is slow, and warns below 0.9.
    max_memory : int, str or None, default=None
        Bounds the working memory, in bytes or such as "8GB"; by default, the available memory.
    device : {"cpu", "cuda"}, default="cpu"
        Runs the search and the optimizer. With "cuda", `X` may be a CuPy array or a CUDA tensor.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components), float32
        The coordinates of the training rows. Duplicate rows have identical ones.
    kl_divergence_ : float
        The divergence of the final embedding, without exaggeration, over the distinct rows.
    learning_rate_ : float
        The learning rate after the early steps.
    n_iter_ : int
        The number of steps run.
    """

    n_components: int = 2
    _: KW_ONLY
    perplexity: float = 30.0
    early_exaggeration: float = 12.0
    late_exaggeration: float = 1.0
    learning_rate: float | str = "auto"
    max_iter: int | None = None
    n_iter_without_progress: int = 300
    min_grad_norm: float = 1e-7
    metric: MetricLike = "euclidean"
    metric_params: dict[str, Any] | None = None
    init: str | ArrayLike = "pca"
    verbose: bool = False
    random_state: RandomStateLike = None
    method: str = "auto"
    angle: float = 0.5
    n_jobs: int | None = -1
    recall: float | None = None
    max_memory: int | str | None = None
    device: str = "cpu"

    kl_divergence_: float = field(init=False)
    learning_rate_: float = field(init=False)
    n_iter_: int = field(init=False)
    _perplexity: float = field(init=False)
    _transform_cache: dict[str, RepulsionTree] = field(init=False)

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "searcher": SEARCHER_FIELD,
            "embedding_": ArrayField("n_samples n_components", (np.float32,), require_finite=True),
            "kl_divergence_": InstanceField(Real),
            "learning_rate_": NumberField(),
            "n_iter_": IntegerField(),
            "perplexity": NumberField(exclude_minimum=True, attribute="_perplexity"),
        },
        caches=("_transform_cache",),
    )

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Embed the rows of `X`, dense or sparse; `y` is ignored."""
        seed = draw_seed(self.random_state)
        with self._fit_transaction():
            matrix = self._validate_training_input(X)
            method = self._create_method(row_count := matrix.shape[0])
            k = (
                row_count
                if self.method == "exact"
                else min(row_count, int(3 * method.perplexity) + 2)
            )
            working_bytes = 64 * row_count * (k + method.n_components)
            self._create_searcher(X, matrix, k, _DEFAULT_RECALL, seed, working_bytes)
            graph, result = fit_embedding(self._find_neighbors, method, create_rng(seed))
            self.embedding_ = result.embedding[graph.nodes.compute_row_nodes()]
            self.kl_divergence_, self.n_iter_ = result.kl_divergence, result.step_count
            self.learning_rate_, self._perplexity = result.learning_rate, method.perplexity
            self._transform_cache = {}
        return self

    def _create_method(self, row_count: int) -> TsneMethod:
        n_components = check_integer("n_components", self.n_components, 1, MAX_TSNE_COMPONENTS)
        perplexity = check_number("perplexity", self.perplexity, exclude_minimum=True)
        options, learning_rate = self._build_options(), None
        if isinstance(self.learning_rate, str):
            check_choice("learning_rate", self.learning_rate, ("auto",))
        else:
            learning_rate = check_number(
                "learning_rate", self.learning_rate, 0, 1e12, exclude_minimum=True
            )
        if perplexity >= row_count:
            raise ValueError(
                f"perplexity={self.perplexity} must be less than n_samples={row_count}. "
                f"Try perplexity={max(row_count // 4, 1)}."
            )
        init = check_init(self.init, row_count, n_components)
        if isinstance(init, str) and init == "pca" and self.metric == "precomputed":
            init = "auto"
        return TsneMethod(n_components, perplexity, init, learning_rate, options)

    def _build_options(self) -> TsneOptions:
        """Validate the optimizer's parameters. The learning rates are set with the node count."""
        early_exaggeration, late_exaggeration = (
            check_number(name, getattr(self, name), 0, 1e6, exclude_minimum=True)
            for name in ("early_exaggeration", "late_exaggeration")
        )
        step_count = _DEFAULT_STEPS
        if self.max_iter is not None:
            step_count = check_integer("max_iter", self.max_iter, 0, MAX_ITERATIONS)
        early_steps = min(_MAX_EARLY_STEPS, step_count * _DEFAULT_EARLY_STEPS // _DEFAULT_STEPS)
        return TsneOptions(
            (early_steps, step_count - early_steps),
            (early_exaggeration, late_exaggeration),
            (0.0, 0.0),
            check_choice("method", self.method, ("auto", "barnes_hut", "exact")),
            check_number("angle", self.angle, 0, 1),
            check_integer("n_iter_without_progress", self.n_iter_without_progress, -1),
            check_number("min_grad_norm", self.min_grad_norm),
        )

    def _get_transform_neighbor_count(self) -> int:
        return min(self._searcher.k, _TRANSFORM_NEIGHBORS)

    def _transform_from_neighbors(self, neighbors: Ints, distances: Doubles) -> Floats:
        if (tree := self._transform_cache.get("tree")) is None:
            points = self.embedding_[self._searcher.dataset.ids]
            tree = RepulsionTree(points, points.shape[1], _TRANSFORM_ANGLE)
            self._transform_cache["tree"] = tree
        perplexity = min(self._perplexity, _TRANSFORM_PERPLEXITY)
        weights = get_backend().compute_conditional_probabilities(distances, perplexity)
        points = transform_tsne_rows(self.embedding_, tree, neighbors, weights)
        return blend_with_close_rows(points, self.embedding_, neighbors, distances)
