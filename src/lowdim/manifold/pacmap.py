r"""PaCMAP (Wang, Huang, Rudin and Shaposhnik 2021), with the `pacmap` package's parameter names.

For :math:`d = 1 + |y_i - y_j|^2`, the loss over its near, mid-near and far pairs is

.. math:: w_{NB} \sum \frac{d}{10 + d} + w_{MN} \sum \frac{d}{10000 + d} + \sum \frac{1}{1 + d}

The weights change over three phases. Unlike the package, this draws new far pairs in every step,
as negative samples, lets the learning rate decay in the last phase, and starts curves and sheets
unrolled.
"""

import math
from contextlib import nullcontext
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, Self, cast

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Matrix, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike, define_estimator
from lowdim._core.input_rows import prepare_input_rows
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.limits import MAX_ITERATIONS, MAX_LAYOUT_COMPONENTS, MAX_NEGATIVE_SAMPLES
from lowdim._core.ownership import borrow_rows
from lowdim._core.progress import report_progress
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    FEATURE_FIELDS,
    ArrayField,
    IndexField,
    IntegerField,
    Schema,
    Sizes,
    State,
    require_valid,
)
from lowdim._core.simd import SimdVector
from lowdim._core.validation import (
    check_integer,
    check_number,
    clamp_neighbors,
    get_column_names,
)
from lowdim.graph.pacmap_pairs import build_mid_near_pairs, build_near_pairs
from lowdim.layout.initialization.methods import fit_to_radius, measure_radius
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.layout.interpolation import blend_with_close_rows
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule, StepWeights
from lowdim.layout.sampled.optimizer import minimize_objective
from lowdim.layout.transform import build_query_pairs, draw_negative_samples, transform_rows
from lowdim.manifold.base import GraphEmbedding
from lowdim.manifold.initialization import check_init, has_all_distances
from lowdim.manifold.pca_preprocessing import PROJECTION_FIELD, PcaProjection, fit_projection
from lowdim.manifold.pipeline import (
    KnnGraph,
    Optimizer,
    WeightedGraph,
    create_rng,
    fit_embedding,
    initialize_embedding,
)
from lowdim.metrics.registry import check_metric
from lowdim.search.base import make_searcher_field

NEAR_SCALE, _MID_NEAR_SCALE = 10.0, 10_000.0  # The package's, as are the phases' weights.
_PCA_COMPONENTS = 100  # The package's, as are the snapshots.
_DEFAULT_SNAPSHOT_STEPS = (0, 10, 30, 60, 100, 120, 140, 170, 200, 250, 300, 350, 450)
_DEFAULT_RECALL = 0.95  # Lower than UMAP's, since the farthest candidates are rarely selected.
_INIT_RADIUS = 3.0  # About where the first phase's forces balance, so that it only rearranges.
_INIT_NOISE_STD = 0.01  # Separates coincident points, and is far below the distance between rows.
# The first two phases only arrange groups of rows, which average out the noise of few samples.
_GLOBAL_SAMPLE_COUNT, _LOCAL_SAMPLE_COUNT = 10, 40
# The last phase's learning rate, as a multiple of `lr`, is proportional to the embedding's radius.
# Higher rates ejected rows, which a bounded loss cannot retrieve, from Gaussian noise and from
# MNIST. Lower ones preserved fewer neighbors than the package.
_RATE_PER_RADIUS, _MIN_LOCAL_RATE, _MAX_LOCAL_RATE = 0.25, 0.5, 1.5
# More momentum averages the samples over more steps. The first phase's forces change too fast.
_GLOBAL_BETA1, _LOCAL_BETA1 = 0.7, 0.88
# An unrolled manifold starts with edges and links between regions of at most these mean lengths,
# since longer ones tore a helix. Its repulsion rises between these multiples, against buckling.
_MAX_EDGE_LENGTH, _MAX_LINK_LENGTH, _MANIFOLD_REPULSION = 0.3, 1.2, (0.12, 0.5)
# A new row starts at a neighbor's point. Longer steps could carry it into another cluster.
_TRANSFORM_SCHEDULE = Schedule(30, learning_rate=0.25)


@inline_in_kernel
def compute_attraction(squared: SimdVector, scale: float) -> SimdVector:
    """Return the force of the loss d / (`scale` + d)."""
    denominator = squared + (scale + 1)
    return -2 * scale / (denominator * denominator)


@inline_in_kernel
def compute_repulsion(squared: SimdVector, _: float) -> SimdVector:
    """Return the force of the loss 1 / (1 + d)."""
    return 2 / ((squared + 2) * (squared + 2))


@dataclass(frozen=True, kw_only=True)
class PairGraph(WeightedGraph):
    """The near pairs as `weights`, and the mid-near pairs. A mutual pair has weight 2."""

    mid_near_pairs: csr_matrix


@dataclass(frozen=True)
class PacmapMethod:
    """The validated parameters of one fit, and its stages. The pair counts are per row."""

    # Candidates for the near pairs beyond `n_neighbors`. The package searches 50, which takes 1.4
    # times as long, and gave the same scores on the data sets of `python -m benchmarks pacmap`.
    extra_candidate_count: ClassVar[int] = 20

    n_components: int
    near_count: int
    mid_near_count: int
    far_count: int
    learning_rate: float
    step_counts: tuple[int, int, int]
    snapshot_steps: list[int]
    init: str | Array

    def build_graph(self, knn: KnnGraph, rng: Generator) -> PairGraph:
        """Select the near and the mid-near pairs."""
        nodes, near_pairs = knn.nodes, build_near_pairs(knn.neighbors, self.near_count)
        del knn
        mid_near_pairs = csr_matrix(near_pairs.shape, dtype=np.float32)
        if has_all_distances(nodes.searcher):
            dataset = nodes.searcher.index.dataset
            mid_near_pairs = build_mid_near_pairs(dataset, self.mid_near_count, rng)
        return PairGraph(nodes, near_pairs, mid_near_pairs=mid_near_pairs)

    def initialize(self, graph: PairGraph, rng: Generator) -> Initialization:
        """Return the initial points, at their scale."""
        result = initialize_embedding(graph, self.init, self.n_components, rng)
        radius = _INIT_RADIUS
        if result.is_strict_manifold:
            scale = min(
                _MAX_EDGE_LENGTH / result.edge_length, _MAX_LINK_LENGTH / result.link_length
            )
            radius = scale * measure_radius(result.points)
        points = fit_to_radius(result.points, radius)
        points += _INIT_NOISE_STD * rng.standard_normal(points.shape, np.float32)
        return result._replace(points=points)

    def create_optimizer(self, graph: PairGraph, rng: Generator) -> Optimizer[list[Floats]]:
        """Return the optimizer, whose result is the snapshots and then the final points."""
        return partial(self._run_phases, graph, int(rng.integers(2**62)))

    def _run_phases(
        self, graph: PairGraph, seed: int, initialization: Initialization
    ) -> list[Floats]:
        (first_steps, second_steps, last_steps), total = self.step_counts, sum(self.step_counts)
        points, snapshots = initialization.points, list[Floats]()

        def run_phase(objective: Objective, start: int) -> Floats:
            stop = start + objective.schedule.step_count
            *phase_snapshots, result = minimize_objective(
                objective,
                points,
                seed + start,
                snapshot_steps=[s - start for s in self.snapshot_steps if start <= s < stop],
                report=lambda step: report_progress((start + step) / total),
            )
            snapshots.extend(phase_snapshots)
            return result

        if initialization.is_strict_manifold:  # Mid-near pairs would fold it again.
            objective = self._build_local_objective(graph, total, _MIN_LOCAL_RATE)
            weights = objective.repulsion.weight * np.geomspace(*_MANIFOLD_REPULSION, total)
            repulsion = replace(objective.repulsion, weight=weights)
            points = run_phase(replace(objective, repulsion=repulsion), 0)
        else:
            weights = np.linspace(1000, 3, first_steps, endpoint=False)
            points = run_phase(self._build_global_objective(graph, first_steps, 2, weights), 0)
            points = run_phase(self._build_global_objective(graph, second_steps, 3, 3), first_steps)
            rate = np.clip(
                _RATE_PER_RADIUS * measure_radius(points), _MIN_LOCAL_RATE, _MAX_LOCAL_RATE
            )
            objective = self._build_local_objective(graph, last_steps, float(rate))
            points = run_phase(objective, total - last_steps)
        return snapshots + [points] * (len(self.snapshot_steps) + 1 - len(snapshots))

    def _build_global_objective(
        self, graph: PairGraph, step_count: int, near_weight: float, mid_near_weight: StepWeights
    ) -> Objective:
        return Objective(
            (
                Attraction(
                    graph.weights, compute_attraction, NEAR_SCALE, near_weight, use_minibatches=True
                ),
                Attraction(
                    graph.mid_near_pairs, compute_attraction, _MID_NEAR_SCALE, mid_near_weight
                ),
            ),
            # A row is in its own far pairs, and on average in as many of other rows.
            Repulsion(compute_repulsion, _GLOBAL_SAMPLE_COUNT, weight=2 * self.far_count),
            Schedule(step_count, self.learning_rate, decay_power=0, beta1=_GLOBAL_BETA1),
        )

    def _build_local_objective(self, graph: PairGraph, step_count: int, rate: float) -> Objective:
        return Objective(
            (Attraction(graph.weights, compute_attraction, NEAR_SCALE),),
            Repulsion(compute_repulsion, _LOCAL_SAMPLE_COUNT, weight=2 * self.far_count),
            Schedule(step_count, rate * self.learning_rate, beta1=_LOCAL_BETA1),
        )


def _check_state(state: State, sizes: Sizes) -> None:
    is_valid = state["projection"] is not None or sizes["n_search_features"] == sizes["n_features"]
    require_valid(is_valid, "searcher.training_rows", "have n_features_in_ columns")


@define_estimator
class PaCMAP(GraphEmbedding):
    """Pairwise controlled manifold approximation (Wang, Huang, Rudin and Shaposhnik 2021).

    Near pairs attract and far pairs repel. Mid-near pairs attract early in the optimization, which
    arranges the clusters.

    Parameters
    ----------
    n_components : int, default=2
        The dimension of the embedding.
    n_neighbors : int or None, default=10
        Near pairs per row. None means 10, plus 15 for each factor of ten above 10,000 rows.
    MN_ratio, FP_ratio : float, default=0.5, 2.0
        Mid-near and far pairs per near pair. The counts per row are rounded. `FP_ratio` must be
        positive, and gives at least one far pair.
    distance : str or callable, default="euclidean"
        Any `metric` of `UMAP`, or "angular", which means "cosine".
    metric_kwds : dict or None, default=None
        The options of `distance`.
    lr : float, default=1.0
        Scales Adam's learning rate.
    num_iters : int or tuple of three ints, default=(100, 100, 250)
        The steps of the three phases. An int is the last phase's, after 100 and 100.
    apply_pca : bool, default=True
        Search the first 100 principal components of dense rows with more columns, if `distance`
        is "euclidean". That is faster and removes noise, but also any structure on other axes.
    init : {"auto", "pca", "spectral", "random"} or array, default="auto"
        The initialization, as for `UMAP`. The package's default is "pca".
    intermediate : bool, default=False
        Store `intermediate_states_`.
    intermediate_snapshots : sequence of int, default=(0, 10, 30, ..., 450)
        The numbers of steps after which those are taken. Beyond the last step, the final points.
    random_state : int, RandomState, Generator or None, default=None
        Makes the result reproducible on one machine.
    n_jobs : int or None, default=-1
        Threads; -1 and None mean all cores. It never changes the result.
    recall : float or None, default=None
        The fraction of the true neighbors that the search must find, at any cost; 1 is exact
        search. None targets 0.95, accepts less where that is slow, and warns below 0.9.
    max_memory : int, str or None, default=None
        Bounds the working memory, in bytes or such as "8GB"; by default, the available memory.
    verbose : bool, default=False
        Show progress bars on standard error.

    Attributes
    ----------
    embedding_ : ndarray of shape (n_samples, n_components), float32
        The coordinates of the training rows. Duplicate rows have identical ones.
    intermediate_states_ : ndarray of shape (n_snapshots, n_samples, n_components), float32
        With `intermediate`, the embedding at each of the sorted `intermediate_snapshots`.
    """

    n_components: int = 2
    n_neighbors: int | None = 10
    MN_ratio: float = 0.5
    FP_ratio: float = 2.0
    _: KW_ONLY
    distance: MetricLike = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    lr: float = 1.0
    num_iters: int | tuple[int, int, int] = (100, 100, 250)
    apply_pca: bool = True
    init: str | ArrayLike = "auto"
    intermediate: bool = False
    intermediate_snapshots: tuple[int, ...] = _DEFAULT_SNAPSHOT_STEPS
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    recall: float | None = None
    max_memory: int | str | None = None
    verbose: bool = False

    intermediate_states_: Floats = field(init=False)
    _projection: PcaProjection | None = field(init=False)
    _negative_samples: Ints = field(init=False)
    _near_count: int = field(init=False)
    _far_count: int = field(init=False)

    state_schema = Schema(
        {
            **FEATURE_FIELDS,
            "projection": PROJECTION_FIELD,
            "searcher": make_searcher_field("n_search_features"),
            "embedding_": ArrayField("n_samples n_components", (np.float32,), require_finite=True),
            "intermediate_states_": ArrayField("* n_samples n_components", required=False),
            "negative_samples": IndexField("*", "n_samples", attribute="_negative_samples"),
            "near_count": IntegerField(1, attribute="_near_count"),
            "far_count": IntegerField(attribute="_far_count"),
        },
        _check_state,
    )

    def fit(
        self, X: MatrixLike, y: ArrayLike | None = None, init: str | ArrayLike | None = None
    ) -> Self:
        """Embed the rows of `X`, dense or sparse; `y` is ignored. `init` replaces `self.init`."""
        if isinstance(y, str):  # In the package, the second positional argument is `init`.
            raise TypeError(f"The second argument is y, which is ignored. Pass init={y!r} by name.")
        rng = create_rng(seed := draw_seed(self.random_state))
        with self._fit_transaction():
            matrix = self._validate_training_input(X)
            method = self._create_method(row_count := matrix.shape[0], init)
            k = min(row_count, method.near_count + method.extra_candidate_count + 1)
            row_bytes = 24 * k + 48 * (method.near_count + method.mid_near_count)
            row_bytes += (28 + 12 * len(method.snapshot_steps)) * method.n_components
            self._projection = None
            is_wide = isinstance(matrix, np.ndarray) and matrix.shape[1] > _PCA_COMPONENTS
            if is_wide and self.apply_pca and self.distance == "euclidean":
                self._projection, matrix = fit_projection(
                    matrix, _PCA_COMPONENTS, get_column_names(self), rng
                )
            with nullcontext() if self._projection is None else borrow_rows():
                self._create_searcher(X, matrix, k, _DEFAULT_RECALL, seed, row_count * row_bytes)
            graph, results = fit_embedding(self._find_neighbors, method, rng)
            row_nodes = graph.nodes.compute_row_nodes()
            *snapshots, self.embedding_ = (points.take(row_nodes, axis=0) for points in results)
            if self.intermediate:
                self.intermediate_states_ = np.reshape(snapshots, (-1, *self.embedding_.shape))
            self._negative_samples = draw_negative_samples(graph.nodes.rows, rng)
            self._near_count, self._far_count = method.near_count, method.far_count
        return self

    def fit_transform(
        self, X: MatrixLike, y: ArrayLike | None = None, init: str | ArrayLike | None = None
    ) -> Array:
        """Fit the model, and return a copy of `embedding_`."""
        return np.array(self.fit(X, y, init).embedding_)

    def transform(self, X: MatrixLike, basis: MatrixLike | None = None) -> Array:
        """Return coordinates in the fitted embedding for each row of `X`, independently.

        The package needs the training rows as `basis`. This model stores them, so it only checks
        the shape of `basis`.
        """
        self._require_fit("embedding_")
        training_shape = len(self.embedding_), self.n_features_in_
        if basis is not None and (shape := np.shape(cast("Array", basis))) != training_shape:
            raise ValueError(
                f"basis has shape {shape}, but the training rows had {training_shape}. "
                "Omit basis: the model stores its training rows."
            )
        return super().transform(X)

    def get_metric(self) -> tuple[MetricLike, dict[str, Any] | None]:
        """Return `distance` under its name in lowdim, and its options."""
        return "cosine" if self.distance == "angular" else self.distance, self.metric_kwds

    def _create_method(self, row_count: int, init: str | ArrayLike | None) -> PacmapMethod:
        check_metric(self.get_metric()[0], "distance")
        n_components = check_integer("n_components", self.n_components, 1, MAX_LAYOUT_COMPONENTS)
        near_count = round(10 + 15 * max(math.log10(row_count) - 4, 0))
        if self.n_neighbors is not None:
            near_count = check_integer("n_neighbors", self.n_neighbors, 1)
        near_count = clamp_neighbors(near_count, max(row_count - 1, 1), row_count)
        mid_near_ratio = check_number("MN_ratio", self.MN_ratio, 0, MAX_NEGATIVE_SAMPLES)
        # Without far pairs, the embedding collapses to a point plus the optimizer's noise.
        far_ratio = check_number(
            "FP_ratio", self.FP_ratio, 0, MAX_NEGATIVE_SAMPLES, exclude_minimum=True
        )
        snapshot_steps = self.intermediate_snapshots if self.intermediate else ()
        if np.ndim(snapshot_steps) != 1:
            raise ValueError(f"intermediate_snapshots must be a sequence, not {snapshot_steps!r}.")
        return PacmapMethod(
            n_components,
            near_count,
            round(near_count * mid_near_ratio),
            max(round(near_count * far_ratio), 1),
            check_number("lr", self.lr, 0, 1000, exclude_minimum=True),
            _check_step_counts(self.num_iters),
            sorted(check_integer("intermediate_snapshots", step, 0) for step in snapshot_steps),
            check_init(self.init if init is None else init, row_count, n_components),
        )

    def _transform_from_neighbors(self, neighbors: Ints, distances: Doubles) -> Floats:
        weights = np.isfinite(distances).astype(np.float32)
        pairs = build_query_pairs(neighbors, weights, len(self.embedding_))
        objective = Objective(
            (Attraction(pairs, compute_attraction, NEAR_SCALE),),
            Repulsion(compute_repulsion, _LOCAL_SAMPLE_COUNT, weight=self._far_count),
            _TRANSFORM_SCHEDULE,
        )
        points = transform_rows(objective, self.embedding_, self._negative_samples)
        return blend_with_close_rows(points, self.embedding_, neighbors, distances)

    def _get_transform_neighbor_count(self) -> int:
        return min(self._searcher.k, self._near_count)

    def _validate_query_input(self, X: MatrixLike) -> Matrix:
        matrix = super()._validate_query_input(X)
        if self._projection is None:
            return matrix
        values = prepare_input_rows(matrix, column_names=get_column_names(self)).values
        return self._projection.project_rows(values)


def _check_step_counts(num_iters: object) -> tuple[int, int, int]:
    counts = num_iters if isinstance(num_iters, tuple | list) else (100, 100, num_iters)
    if len(counts) != 3:
        raise ValueError(f"num_iters must be an integer or three integers, not {num_iters!r}.")
    first, second, last = (check_integer("num_iters", n, 0, MAX_ITERATIONS) for n in counts)
    return first, second, last
