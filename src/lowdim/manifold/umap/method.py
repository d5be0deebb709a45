"""UMAP as a method of the pipeline (McInnes, Healy and Melville 2018).

The weights are a fuzzy union, intersected with the targets' graph under supervision. The objective
is the cross entropy, to which densMAP adds a term, and the optimizer is the sampled one.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Floats, MatrixLike
from lowdim._core.backend import CPU_BACKEND, use_backend
from lowdim._core.validation import check_integer
from lowdim.graph.conversion import build_edge_lengths
from lowdim.graph.fuzzy import compute_fuzzy_union
from lowdim.layout.densmap import DensityOptions, compute_log_radii
from lowdim.layout.initialization.unrolling import Initialization
from lowdim.layout.transform import draw_negative_samples
from lowdim.layout.umap.objective import LayoutOptions
from lowdim.layout.umap.schedule import Layout
from lowdim.manifold.initialization import check_init
from lowdim.manifold.pipeline import KnnGraph, Optimizer, initialize_embedding
from lowdim.manifold.umap.duplicates import expand_to_all_rows
from lowdim.manifold.umap.graph import UmapGraph, compute_cutoff_memberships, warn_disconnected_rows
from lowdim.manifold.umap.options import (
    GraphOptions,
    build_density_options,
    build_graph_options,
    build_layout_options,
    build_target_options,
    check_epochs,
)
from lowdim.manifold.umap.supervised import TargetOptions, apply_supervision, check_target

if TYPE_CHECKING:
    from lowdim.manifold.umap.estimator import UMAP


class UmapResult(NamedTuple):
    """The embedding of all input rows, and its `snapshots` after the requested steps."""

    embedding: Floats
    snapshots: list[Floats]


@dataclass(frozen=True, kw_only=True)
class UmapMethod:
    """The validated parameters and targets of one UMAP fit, and its stages."""

    n_neighbors: int
    graph_options: GraphOptions
    target_options: TargetOptions
    targets: Array | None
    layout_options: LayoutOptions
    density_options: DensityOptions | None
    init: str | Array | Callable[[UmapGraph, Generator], Initialization]
    snapshot_steps: list[int]
    unique: bool
    needs_lengths: bool
    seed: int
    is_resumed: bool = False  # `init` is a finished embedding, whose origin and scale are kept.
    supports_transform: bool = True
    weights_on_cpu: bool = False

    def build_graph(self, knn: KnnGraph, rng: Generator) -> UmapGraph:
        """Return the fuzzy union of the directed memberships, under any supervision."""
        nodes, (indices, distances), options = knn.nodes, knn.neighbors, self.graph_options
        with use_backend(CPU_BACKEND) if self.weights_on_cpu else nullcontext():
            lengths = build_edge_lengths(indices, distances) if self.needs_lengths else None
            is_distant = (distances[:, :1] >= options.disconnection_distance).any(axis=1)
            memberships = compute_cutoff_memberships(distances, options)
            del knn, distances  # The largest array.
            weights = compute_fuzzy_union(indices, memberships, options.set_op_mix_ratio)
            del indices, memberships
            disconnected_nodes = np.flatnonzero(is_distant & (np.diff(weights.indptr) == 0))
            classes = None
            if self.targets is not None:
                weights, classes = apply_supervision(
                    weights, nodes, self.targets, self.target_options, self.seed
                )
        samples = draw_negative_samples(nodes.rows, rng) if self.supports_transform else None
        return UmapGraph(nodes, weights, classes, lengths, disconnected_nodes, samples)

    def create_optimizer(self, graph: UmapGraph, rng: Generator) -> Optimizer[UmapResult]:
        """Return the sampled optimizer of the cross entropy, with UMAP's phases."""
        layout = Layout(graph.weights, self.layout_options, rng, self.snapshot_steps)
        return partial(self._optimize, layout, graph, rng)

    def initialize(self, graph: UmapGraph, rng: Generator) -> Initialization:
        """Return initial coordinates for the nodes, in the output space's internal form."""
        if callable(self.init):
            return self.init(graph, rng)
        space = self.layout_options.make_output_space()
        if not isinstance(self.init, str) and (self.is_resumed or space.extra_component_count):
            return Initialization(space.convert_to_internal(self.init[graph.nodes.rows]))
        n_components = self.layout_options.n_components + space.extra_component_count
        return initialize_embedding(graph, self.init, n_components, rng)

    def estimate_memory(self, row_count: int, k: int) -> int:
        """Return the peak bytes of the graph and the optimizer, in addition to the searcher's.

        A row has at most 2 (k - 1) edges on average, of 8 bytes, and the optimizer has a copy.
        """
        neighbor_bytes = 34 + 130 * (self.targets is not None) + 110 * self.needs_lengths
        coordinate_bytes = (28 + 8 * len(self.snapshot_steps)) * self.layout_options.n_components
        return row_count * (neighbor_bytes * (k - 1) + coordinate_bytes + 80)

    def _optimize(
        self, layout: Layout, graph: UmapGraph, rng: Generator, initialization: Initialization
    ) -> UmapResult:
        density, space = None, layout.output_space
        if self.density_options is not None and graph.lengths is not None:
            density = self.density_options, compute_log_radii(graph.weights, graph.lengths, 2)
        final_points = layout.run(initialization, density, resumed=self.is_resumed)
        embeddings = [space.convert_to_output(x) for x in (*layout.snapshots, final_points)]
        if (nodes := graph.disconnected_nodes) is not None and len(nodes):
            warn_disconnected_rows(len(nodes))
            for embedding in embeddings:
                embedding[nodes] = space.move_outside_embedding(embedding[nodes], embedding)
        *snapshots, embedding = expand_to_all_rows(embeddings, graph, self.unique, rng)
        return UmapResult(embedding, snapshots)


def create_umap_method(
    model: UMAP,
    row_count: int,
    seed: int,
    *,
    y: ArrayLike | None = None,
    init: Array | None = None,
    pca_input: MatrixLike | None = None,
    require_finite: bool = True,
) -> UmapMethod:
    """Validate the parameters of `model`, and the targets `y`, for a fit of `row_count` rows.

    `init` replaces `model.init`. `pca_input` serves init="pca" if the graph will have no searcher.
    """
    n_neighbors = check_integer("n_neighbors", model.n_neighbors, 2)
    graph_options, layout_options = build_graph_options(model), build_layout_options(model)
    target_options = build_target_options(model, n_neighbors)
    requested_init = model.init if init is None else init
    return UmapMethod(
        n_neighbors=n_neighbors,
        graph_options=graph_options,
        layout_options=layout_options,
        init=check_init(requested_init, row_count, layout_options.n_components, pca_input),
        density_options=build_density_options(model),
        target_options=target_options,
        targets=check_target(y, row_count, target_options, require_finite),
        snapshot_steps=check_epochs(model.n_epochs)[1],
        unique=bool(model.unique),
        needs_lengths=bool(model.densmap or model.output_dens),
        seed=seed,
    )
