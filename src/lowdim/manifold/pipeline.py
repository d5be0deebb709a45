"""The fit that graph methods share: neighbors -> weights -> initialization -> optimization.

A method is a `GraphMethod`: a value that holds validated options, and chooses the weights, the
initialization and the optimizer. Its estimator validates the parameters, calls `fit_embedding`, and
stores the result. The stages work on nodes, which are the distinct rows in the index's order.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
from numpy.random import Generator
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Ints, invert_permutation
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.progress import track_stage
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.manifold.initialization import select_initialization
from lowdim.neighbors.recall import LOW_RECALL, warn_if_low_recall
from lowdim.neighbors.searcher import Searcher, search_and_estimate_recall


@dataclass(frozen=True)
class Nodes:
    """Node `p` is the input row `rows[p]`, and every row `i` with `representatives[i] == rows[p]`.

    A `searcher` holds the rows' values, and its positions are the node indices.
    """

    rows: Ints
    representatives: Ints
    searcher: Searcher | None = None

    @classmethod
    def from_searcher(cls, searcher: Searcher) -> Self:
        """Return a node for each distinct row."""
        return cls(searcher.ids, searcher.duplicates.representative_index, searcher)

    @classmethod
    def from_row_count(cls, row_count: int) -> Self:
        """Return a node for each row."""
        rows = np.arange(row_count, dtype=np.int32)
        return cls(rows, rows)

    def compute_row_nodes(self) -> Ints:
        """Return the node of each input row."""
        return invert_permutation(self.rows, len(self.representatives))[self.representatives]


@dataclass(frozen=True)
class KnnGraph:
    """Each node's nearest other nodes, and their distances under the metric."""

    nodes: Nodes
    neighbors: NeighborLists


@dataclass(frozen=True)
class WeightedGraph:
    """Symmetric edge `weights`, and under supervision the nodes' `classes`, -1 if unlabeled."""

    nodes: Nodes
    weights: csr_matrix
    classes: Array | None = None


type NeighborSource = Callable[[], KnnGraph]
"""The first stage, deferred so that no caller holds a reference to the kNN lists."""

type Optimizer[Result] = Callable[[Initialization], Result]


class GraphMethod[Graph, Result](Protocol):
    """The choices of one method. The pipeline calls them in this order, with one generator."""

    def build_graph(self, knn: KnnGraph, rng: Generator) -> Graph:
        """Return the weights. This call holds the only reference to `knn`: `del knn` frees it."""

    def create_optimizer(self, graph: Graph, rng: Generator) -> Optimizer[Result]:
        """Return the optimizer of the method's objective on `graph`."""

    def initialize(self, graph: Graph, rng: Generator) -> Initialization:
        """Return initial coordinates for the nodes, usually from `initialize_embedding`."""


def fit_embedding[Graph, Result](
    find_neighbors: NeighborSource, method: GraphMethod[Graph, Result], rng: Generator
) -> tuple[Graph, Result]:
    """Run all four stages, and return the graph and the optimizer's result."""
    graph = build_graph(find_neighbors, method, rng)
    return graph, embed_graph(graph, method, rng)


def build_graph[Graph](
    find_neighbors: NeighborSource, method: GraphMethod[Graph, object], rng: Generator
) -> Graph:
    """Run the first two stages: neighbors and weights."""
    return method.build_graph(find_neighbors(), rng)


def embed_graph[Graph, Result](
    graph: Graph, method: GraphMethod[Graph, Result], rng: Generator
) -> Result:
    """Run the last two stages: initialization and optimization."""
    with track_stage("Layout"):
        optimize = method.create_optimizer(graph, rng)
        return optimize(method.initialize(graph, rng))


def create_rng(seed: int) -> Generator:
    """Return the pipeline's generator, which is independent of the one that the search seeds."""
    return np.random.default_rng([seed, 1])


def search_neighbors(searcher: Searcher) -> KnnGraph:
    """Search the training rows, and warn if the recall is low.

    A strict recall target can rebuild the index, so the result's `nodes.searcher` may be a new one.
    """
    options = searcher.options
    sufficient_recall = None if options.is_strict else LOW_RECALL
    with track_stage("Neighbors"):
        searcher, neighbors, recall = search_and_estimate_recall(
            searcher, options.k, sufficient_recall
        )
    searcher.index.release_cached_vectors()
    if not options.is_strict:
        remedy = "Pass recall=0.95 to UMAP, TSNE, PaCMAP or LocalMAP, which is slower"
        warn_if_low_recall(recall, remedy)
    return KnnGraph(Nodes.from_searcher(searcher), searcher.finalize_neighbors(neighbors))


def initialize_embedding(
    graph: WeightedGraph, init: str | Array, n_components: int, rng: Generator
) -> Initialization:
    """Return coordinates for the nodes, at any scale, from an `init` that `check_init` returned."""
    if not isinstance(init, str):
        return Initialization(init[graph.nodes.rows])
    return select_initialization(
        init, graph.weights, graph.nodes.searcher, n_components, rng, graph.classes
    )
