"""Aligned UMAP, with umap-learn's interface: embeddings of a sequence of related data sets.

umap-learn optimizes all embeddings jointly. Here a forward pass embeds each data set with a spring
term toward the earlier embeddings, and a backward pass refines it with springs to both sides.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats, MatrixLike
from lowdim._core.estimator import Estimator, MetricLike, RandomStateLike, define_estimator
from lowdim._core.progress import pause_progress, report_progress
from lowdim._core.rng import draw_seed
from lowdim._core.schema import InstanceField, IntegerField, ListField, Schema, Sizes, State
from lowdim._core.validation import check_integer, check_number
from lowdim.layout.initialization.methods import propagate_coordinates
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.layout.umap.schedule import Layout
from lowdim.manifold.pipeline import Optimizer, embed_graph
from lowdim.manifold.umap.duplicates import expand_to_all_rows
from lowdim.manifold.umap.estimator import UMAP
from lowdim.manifold.umap.graph import UmapGraph
from lowdim.manifold.umap.method import UmapMethod, UmapResult

type PerDataset[T] = T | Sequence[T]
type Relation = Mapping[int, int]

# umap-learn applies the spring with every sampled pair: 3.5 times for each endpoint of an edge.
_SPRING_UPDATES_PER_EDGE = 3.5
# Separates rows that share an anchor. It is the default min_dist, so it tears no cluster.
_INIT_NOISE_STD = 0.1
_UNFORWARDED_PARAMETERS = (
    "alignment_regularisation",
    "alignment_window_size",
    "random_state",
    "verbose",
)


@dataclass(frozen=True, kw_only=True)
class _AlignedMethod(UmapMethod):
    """UMAP with a spring term, which refines `previous_embedding` if there is one."""

    anchors: Floats
    stiffness: Doubles
    is_anchored: Array
    previous_embedding: Floats | None

    def create_optimizer(self, graph: UmapGraph, rng: Generator) -> Optimizer[UmapResult]:
        layout = Layout(graph.weights, self.layout_options, rng)
        springs = self.anchors, self.stiffness

        def optimize(initialization: Initialization) -> UmapResult:
            if self.previous_embedding is None:
                points = layout.run(initialization, springs=springs, resumed=True)
            else:
                points = layout.refine(initialization.points, springs)
            embedding = layout.output_space.convert_to_output(points)
            return UmapResult(expand_to_all_rows([embedding], graph, self.unique, rng)[0], [])

        return optimize

    def initialize(self, graph: UmapGraph, rng: Generator) -> Initialization:
        if self.previous_embedding is not None:
            points = self.previous_embedding[graph.nodes.rows]
            return Initialization(
                self.layout_options.make_output_space().convert_to_internal(points)
            )
        points = propagate_coordinates(self.anchors, self.is_anchored, graph.weights)
        points += rng.normal(0, _INIT_NOISE_STD, (len(points), self.layout_options.n_components))
        return Initialization(points)


def _sum_rows(matrix: csr_matrix) -> Array:
    return np.asarray(matrix.sum(axis=1)).ravel()


def _check_relation(relation: Relation, source_count: int, target_count: int) -> dict[int, int]:
    for rows, row_count in ((relation.keys(), source_count), (relation.values(), target_count)):
        indices = np.asarray(list(rows))
        if rows and (
            indices.ndim > 1
            or indices.dtype.kind not in "iu"
            or indices.min() < 0
            or indices.max() >= row_count
        ):
            raise ValueError(
                f"relations must map row indices below {source_count} to row indices below "
                f"{target_count}, the sizes of the two data sets."
            )
    return {int(source): int(target) for source, target in relation.items()}


def _check_stored_relations(state: State, sizes: Sizes) -> None:
    row_counts = [mapper.graph_.shape[0] for mapper in state["mappers_"]]
    for relation, *counts in zip(
        state["dict_relations_"], row_counts[:-1], row_counts[1:], strict=True
    ):
        _check_relation(relation, *counts)


@define_estimator
class AlignedUMAP(Estimator):
    r"""UMAP of a sequence of data sets, with a spring between the coordinates of related rows.

    For related rows whose data sets are g apart in the sequence, the spring's stiffness is
    :math:`\lambda e^{1 - g} J`, where J is the Jaccard similarity of their neighborhoods.

    Parameters
    ----------
    alignment_regularisation : float, default=0.01
        Lambda. More keeps related rows closer, at the cost of each embedding's own quality.
    alignment_window_size : int, default=3
        The maximum g.
    n_neighbors, n_epochs, min_dist, spread, and the other numeric parameters
        As for `UMAP`; or a list with a value for each data set.
    n_components, metric, init, random_state, n_jobs, and the rest
        As for `UMAP`. `init` initializes the first embedding, and each embedding the next.

    Attributes
    ----------
    embeddings_ : list of ndarray of shape (n_samples_i, n_components)
        The embedding of each data set.
    mappers_ : list of UMAP
        A model for each, whose `transform` returns coordinates in that embedding.
    dict_relations_ : list of dict
        For each data set but the last, its rows' related rows in the next.
    n_models_ : int
    """

    n_neighbors: PerDataset[int] = 15
    n_components: int = 2
    metric: MetricLike = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    n_epochs: PerDataset[int | None] = None
    learning_rate: PerDataset[float] = 1.0
    init: str | ArrayLike = "auto"
    alignment_regularisation: float = 0.01
    alignment_window_size: int = 3
    min_dist: PerDataset[float] = 0.1
    spread: PerDataset[float] = 1.0
    low_memory: bool = False
    set_op_mix_ratio: PerDataset[float] = 1.0
    local_connectivity: PerDataset[float] = 1.0
    repulsion_strength: PerDataset[float] = 1.0
    negative_sample_rate: PerDataset[int] = 5
    transform_queue_size: float = 4.0
    a: PerDataset[float | None] = None
    b: PerDataset[float | None] = None
    random_state: RandomStateLike = None
    angular_rp_forest: bool = False
    target_n_neighbors: PerDataset[int] = -1
    target_metric: PerDataset[MetricLike | None] = "auto"
    target_metric_kwds: dict[str, Any] | None = None
    target_weight: PerDataset[float] = 0.5
    transform_seed: int = 42
    force_approximation_algorithm: bool = False
    verbose: bool = False
    unique: bool = False
    _: KW_ONLY
    n_jobs: int | None = -1

    mappers_: list[UMAP] = field(init=False)
    dict_relations_: list[dict[int, int]] = field(init=False)
    _seed: int = field(init=False)

    state_schema = Schema(
        {
            "mappers_": ListField(InstanceField(UMAP)),
            "dict_relations_": ListField(InstanceField(dict)),
            "seed": IntegerField(attribute="_seed"),
        },
        _check_stored_relations,
    )

    def fit(
        self,
        X: Sequence[MatrixLike],
        y: Sequence[ArrayLike | None] | None = None,
        *,
        relations: Sequence[Relation] | None = None,
        window_size: int | None = None,
    ) -> Self:
        """Embed the data sets `X`, with the targets of each in `y` if there are any.

        `relations[i]` maps rows of `X[i]` to rows of `X[i + 1]`. `window_size` replaces
        `alignment_window_size` for this call.
        """
        if relations is None or isinstance(relations, Mapping) or len(relations) != len(X) - 1:
            raise ValueError(f"{len(X)} data sets need a list of {len(X) - 1} dicts as relations.")
        if y is not None and len(y) != len(X):
            raise ValueError(f"y must hold a target for each of {len(X)} data sets, not {len(y)}.")
        with self._fit_transaction("Embeddings"):
            self._seed, self.mappers_, self.dict_relations_ = draw_seed(self.random_state), [], []
            fits = []
            for index, dataset in enumerate(X):
                mapper = self._create_mapper({}, repeat_last_value=False)
                targets = None if y is None else y[index]
                relation = relations[index - 1] if index else None
                with pause_progress():
                    fits.append(
                        self._append_mapper(mapper, dataset, targets, relation, window_size)
                    )
                report_progress(0.8 * (index + 1) / len(X))
            with pause_progress():
                for index in reversed(range(len(X) - 1)):
                    self._align_embedding(index, *fits[index], window_size)
        return self

    def fit_transform(
        self, X: Sequence[MatrixLike], y: Sequence[ArrayLike | None] | None = None, **options: Any
    ) -> list[Floats]:
        """Fit the model, and return `embeddings_`."""
        return self.fit(X, y, **options).embeddings_

    def update(
        self,
        X: MatrixLike,
        y: ArrayLike | None = None,
        *,
        relations: Relation | None = None,
        window_size: int | None = None,
        **params: Any,
    ) -> Self:
        """Embed one more data set, and leave the earlier embeddings unchanged.

        `relations` maps rows of the last data set to rows of `X`. `params` are parameters of
        `UMAP` for this data set; a parameter that is a list defaults to its last value.
        """
        self._require_fit("mappers_")
        if not isinstance(relations, Mapping):
            raise ValueError("update needs relations: a dict from the last data set's rows to X's.")
        with self._fit_transaction():
            mapper = self._create_mapper(params, repeat_last_value=True)
            self._append_mapper(mapper, X, y, relations, window_size)
        return self

    @property
    def embeddings_(self) -> list[Floats]:
        return [mapper.embedding_ for mapper in self.mappers_]

    @property
    def n_models_(self) -> int:
        return len(self.mappers_)

    def _create_mapper(self, overrides: dict[str, Any], repeat_last_value: bool) -> UMAP:
        """Return an unfitted `UMAP` with the parameters of the next data set."""
        check_integer("n_components", self.n_components, 1)
        index, params = len(self.mappers_), self.get_params()
        for name in _UNFORWARDED_PARAMETERS:
            del params[name]
        for name, value in params.items():
            if isinstance(value, list | tuple | np.ndarray) and name != "init":
                if index >= len(value) and not repeat_last_value:
                    raise ValueError(f"{name} has {len(value)} values, too few for the data sets.")
                params[name] = value[min(index, len(value) - 1)]
        params["init"] = "auto" if index else self.init
        params["random_state"] = (self._seed + index) % 2**31
        return UMAP(**params | overrides)

    def _append_mapper(
        self,
        mapper: UMAP,
        X: MatrixLike,
        y: ArrayLike | None,
        relation: Relation | None,
        window_size: int | None,
    ) -> tuple[UmapGraph, UmapMethod]:
        """Fit `mapper`, aligned to the earlier embeddings if `relation` is not empty."""
        find_neighbors, method = mapper.prepare_pipeline(X, y)
        graph = mapper.run_pipeline(find_neighbors, method, graph_only=bool(relation))
        # New lists, so that a rollback restores the old ones.
        self.mappers_ = [*self.mappers_, mapper]
        if relation is not None:
            row_counts = (model.graph_.shape[0] for model in self.mappers_[-2:])
            self.dict_relations_ = [*self.dict_relations_, _check_relation(relation, *row_counts)]
        if relation:
            self._align_embedding(len(self.mappers_) - 1, graph, method, window_size)
        return graph, method

    def _build_relation_matrix(self, source: int, target: int) -> csr_matrix:
        """Return the indicator matrix of the related rows of two data sets."""
        if target < source:
            return self._build_relation_matrix(target, source).T.tocsr()
        relation, (first, second) = self.dict_relations_[source], self.mappers_[source : source + 2]
        rows, columns = np.fromiter(relation, np.int64), np.fromiter(relation.values(), np.int64)
        shape = first.graph_.shape[0], second.graph_.shape[0]
        matrix = csr_matrix((np.ones(len(relation), np.float32), (rows, columns)), shape)
        if target == source + 1:
            return matrix
        return matrix @ self._build_relation_matrix(source + 1, target)

    def _sum_springs(self, index: int, window_size: int) -> tuple[Doubles, Doubles]:
        """Return each row's stiffness-weighted sum of related coordinates, and its stiffness."""
        adjacency = (self.mappers_[index].graph_ > 0).astype(np.float32)
        stiffness = np.zeros(adjacency.shape[0])
        weighted_sums = np.zeros((len(stiffness), self.n_components))
        for other_index, mapper in enumerate(self.mappers_):
            if 0 < (index_distance := abs(index - other_index)) <= window_size:
                relation = self._build_relation_matrix(index, other_index)
                other_adjacency = relation @ (mapper.graph_ > 0).astype(np.float32) @ relation.T > 0
                relation_counts = _sum_rows(relation)
                intersections = _sum_rows(csr_matrix(adjacency.multiply(other_adjacency)))
                unions = (
                    adjacency @ (relation_counts > 0) + _sum_rows(other_adjacency) - intersections
                )
                weights = math.exp(1 - index_distance) * (intersections + 1) / (unions + 1)
                weighted_sums += weights[:, None] * (relation @ mapper.embedding_)
                stiffness += weights * relation_counts
        return weighted_sums, stiffness

    def _align_embedding(
        self, index: int, graph: UmapGraph, method: UmapMethod, window_size: int | None
    ) -> None:
        """Compute or refine embedding `index`, with springs toward the other embeddings."""
        window_size = self.alignment_window_size if window_size is None else window_size
        window_size = check_integer("alignment_window_size", window_size, 1)
        strength = check_number("alignment_regularisation", self.alignment_regularisation, 0, 1e6)
        mapper, options = self.mappers_[index], method.layout_options
        row_nodes = graph.nodes.compute_row_nodes()
        node_indicators = csr_matrix(
            (np.ones(len(row_nodes)), (row_nodes, np.arange(len(row_nodes))))
        )
        weighted_sums, stiffness = (
            node_indicators @ x for x in self._sum_springs(index, window_size)
        )
        anchors = weighted_sums / np.maximum(stiffness, 1e-30)[:, None]
        scale = _SPRING_UPDATES_PER_EDGE * strength * options.length_scale**2 / (2 * options.b)
        aligned_method = _AlignedMethod(
            **vars(method),
            anchors=options.make_output_space().convert_to_internal(anchors),
            stiffness=scale * _sum_rows(graph.weights) * stiffness / _sum_rows(node_indicators),
            is_anchored=stiffness > 0,
            previous_embedding=getattr(mapper, "embedding_", None),
        )
        rng = np.random.default_rng([self._seed, index])
        mapper.embedding_ = embed_graph(graph, aligned_method, rng).embedding
