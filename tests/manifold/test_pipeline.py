"""The contract between the pipeline and a method."""

import weakref

import numpy as np
import pytest
from helpers import assert_separated, make_blobs
from numpy.testing import assert_array_equal

from lowdim import UMAP
from lowdim.graph.symmetrization import symmetrize_graph
from lowdim.manifold.pipeline import (
    WeightedGraph,
    create_rng,
    fit_embedding,
    initialize_embedding,
    search_neighbors,
)
from lowdim.manifold.umap import method as umap_method
from lowdim.neighbors.searcher import Searcher, SearchOptions


class NeighborAveraging:
    """Unit weights, and an optimizer that moves each node to the mean of its neighbors."""

    def build_graph(self, knn, rng):
        indices = knn.neighbors.indices
        weights = symmetrize_graph(indices, np.ones(indices.shape, np.float32), 0.5, 0)
        return WeightedGraph(knn.nodes, weights)

    def create_optimizer(self, graph, rng):
        degrees = np.asarray(graph.weights.sum(axis=1))
        return lambda initialization: graph.weights @ initialization.points / degrees

    def initialize(self, graph, rng):
        return initialize_embedding(graph, "pca", 2, rng)


def test_custom_method_embeds_one_node_for_each_distinct_row():
    X, y = make_blobs(300)
    options = SearchOptions("euclidean", None, 10, 1.0, True, 0)
    searcher = Searcher(options.prepare_rows(np.vstack([X, X[:20]])), options)
    graph, points = fit_embedding(
        lambda: search_neighbors(searcher), NeighborAveraging(), create_rng(0)
    )
    embedding = points[graph.nodes.compute_row_nodes()]
    assert len(points) == 300
    assert_separated(embedding[:300], y)
    assert_array_equal(embedding[300:], embedding[:20])


def test_umap_frees_the_distances_before_symmetrization(monkeypatch):
    compute_memberships = umap_method.compute_cutoff_memberships
    compute_union, references = umap_method.compute_fuzzy_union, []

    def record_distances(distances, options):
        references.append(weakref.ref(distances))
        return compute_memberships(distances, options)

    def assert_distances_freed(*arguments):
        assert references.pop()() is None
        return compute_union(*arguments)

    monkeypatch.setattr(umap_method, "compute_cutoff_memberships", record_distances)
    monkeypatch.setattr(umap_method, "compute_fuzzy_union", assert_distances_freed)
    UMAP(n_epochs=0).fit(make_blobs(300)[0])
    assert not references


def test_combining_with_output_dens_requires_edge_lengths():
    model = UMAP(n_epochs=0).fit(make_blobs(100)[0]).set_params(output_dens=True)
    with pytest.raises(ValueError, match="graph_dists_"):
        model * model
