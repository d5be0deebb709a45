"""Distributed UMAP of all rows: workers search the neighbors, and this process runs the rest."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Floats
from lowdim._core.backend import CPU_BACKEND, use_backend
from lowdim._core.memory import require_memory
from lowdim._core.rng import draw_seed
from lowdim._core.validation import clamp_neighbors
from lowdim.distributed.blocks import Blocks
from lowdim.distributed.neighbors import (
    estimate_lists_memory,
    measure_recall,
    resolve_partition_recall,
    search_partitions,
)
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.manifold.initialization import compute_group_distances, initialize_from_landmarks
from lowdim.manifold.pipeline import KnnGraph, Nodes
from lowdim.manifold.umap.estimator import DEFAULT_RECALL, UMAP
from lowdim.manifold.umap.graph import UmapGraph
from lowdim.manifold.umap.method import UmapMethod, create_umap_method
from lowdim.manifold.umap.options import get_precomputed_knn
from lowdim.neighbors.recall import LOW_RECALL, warn_if_low_recall
from lowdim.neighbors.searcher import SearchOptions

# With fewer centroids the groups are too coarse, and graph paths give the better initialization.
_MIN_CENTROID_COUNT = 64


@dataclass
class _DistributedStages:
    """The neighbor search on the workers, and init="auto" from the centroids that it computes."""

    blocks: Blocks
    options: SearchOptions
    cell_size: int | None
    checks_recall: bool
    method: UmapMethod
    _centroids: Floats = field(init=False)
    _centroid_labels: Array = field(init=False)

    def find_neighbors(self) -> KnnGraph:
        with use_backend(CPU_BACKEND):
            nodes, neighbors = search_partitions(self.blocks, self.options, self.cell_size)
            if self.checks_recall:
                recall = measure_recall(nodes, neighbors, self.options.k)
                warn_if_low_recall(recall, "Raise recall or cell_size")
        self._centroids, self._centroid_labels = nodes.centroids, nodes.centroid_labels
        return KnnGraph(Nodes(nodes.ids, nodes.representatives), neighbors)

    def initialize(self, graph: UmapGraph, rng: Generator) -> Initialization:
        if len(self._centroids) < _MIN_CENTROID_COUNT:
            return self.method.initialize(graph, rng)
        return initialize_from_landmarks(
            compute_group_distances(self._centroids, self._centroid_labels),
            graph.weights,
            self.method.layout_options.n_components,
            graph.classes,
            np.random.default_rng([self.method.seed, 2]),
        )


def fit_umap(model: UMAP, blocks: Blocks, y: ArrayLike | None, cell_size: int | None) -> None:
    """Set the graph and the embedding of `model`, without storing the rows."""
    if get_precomputed_knn(model) is not None:
        raise ValueError("precomputed_knn replaces the distributed search. Call model.fit instead.")
    if isinstance(model.init, str) and model.init == "pca":
        raise ValueError(
            "init='pca' requires all rows in one process. Pass as init the result of "
            "lowdim.distributed.fit_transform for a PCA."
        )
    row_count, seed = blocks.shape[0], draw_seed(model.random_state)
    method = create_umap_method(model, row_count, seed, y=y)
    k = clamp_neighbors(method.n_neighbors, row_count, row_count)
    require_memory(
        max(
            estimate_lists_memory(row_count, k),
            method.estimate_memory(row_count, k) + 32 * row_count,
        ),
        f"The graph and the embedding of {row_count:,} rows",
        "Fit a sample, and have the workers transform the rest: sample=, or --sample.",
    )
    recall_target = resolve_partition_recall(model.recall, DEFAULT_RECALL)
    options = SearchOptions(model.metric, model.metric_kwds, k, *recall_target, seed)
    checks_recall = model.recall is None or model.recall >= LOW_RECALL
    stages = _DistributedStages(blocks, options, cell_size, checks_recall, method)
    if isinstance(method.init, str) and method.init == "auto":
        method = replace(method, init=stages.initialize)
    method = replace(method, supports_transform=False, weights_on_cpu=True)
    model.run_pipeline(stages.find_neighbors, method)
