"""Expansion of an embedding of the nodes to all input rows, with jitter for duplicate rows.

Coincident points make density-based clustering fragment the cluster around them. So a large group
of duplicates is spread about as far as its node's neighbors lie.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim.manifold.pipeline import WeightedGraph

# The bounds of the jitter's scale. The upper one keeps duplicates within about the default
# min_dist, 0.1, of their node, so that they are still drawn as one group.
_JITTER_RANGE = (0.017, 0.08)
_JITTER_PER_EDGE_LENGTH = 0.7  # At 1 or more, duplicates would mix with their node's neighbors.
# From this many duplicates of a row on, the jitter is full. About a dozen fragment a cluster.
_FULL_JITTER_COUNT = 8


def expand_to_all_rows(
    embeddings: list[Floats], graph: WeightedGraph, unique: bool, rng: np.random.Generator
) -> list[Floats]:
    """Give each row its node's coordinates. Unless `unique`, duplicates get a random offset.

    The offsets are the same in all `embeddings`, and scaled for the last.
    """
    row_nodes, n_components = graph.nodes.compute_row_nodes(), embeddings[0].shape[1]
    duplicates = np.flatnonzero(graph.nodes.representatives != np.arange(len(row_nodes)))
    # Uniform in a ball, with a variance of 1/3 in each component. A cube would show as a square.
    offsets = rng.standard_normal((len(duplicates), n_components + 2))
    offsets = offsets[:, :n_components] / np.sqrt(3 * np.square(offsets).mean(1, keepdims=True))
    if unique:
        offsets *= 0
    elif len(duplicates):
        offsets *= _compute_jitter(embeddings[-1], graph.weights, row_nodes[duplicates])[:, None]
    embeddings = [embedding.take(row_nodes, axis=0) for embedding in embeddings]
    for embedding in embeddings:
        embedding[duplicates] += offsets
    return embeddings


def _compute_jitter(embedding: Floats, weights: csr_matrix, duplicate_nodes: Array) -> Doubles:
    """Return the jitter's scale for each duplicate, from its node's weighted mean edge length."""
    nodes, inverse, counts = np.unique(duplicate_nodes, return_inverse=True, return_counts=True)
    edges = weights[nodes].tocoo()
    lengths = np.abs(embedding[nodes[edges.row]] - embedding[edges.col]).mean(axis=1)
    length_sums = np.bincount(edges.row, edges.data * lengths, len(nodes))
    mean_lengths = length_sums / np.maximum(np.bincount(edges.row, edges.data, len(nodes)), 1e-30)
    scales = mean_lengths * np.minimum(counts / _FULL_JITTER_COUNT, 1) ** 2
    return np.clip(_JITTER_PER_EDGE_LENGTH * scales, *_JITTER_RANGE)[inverse]
