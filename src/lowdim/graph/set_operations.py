"""Fuzzy intersection, union and difference of graphs over the same rows, as in umap-learn.

Here an operand may have one node for a group of duplicate rows.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Ints
from lowdim.graph.symmetrization import MIN_EDGE_WEIGHT

# The bounds of the weight that replaces an edge which one operand lacks. Zero would disconnect the
# intersection, and a high weight would hide that the edge is absent.
_MIN_ABSENT_WEIGHT, _MAX_ABSENT_WEIGHT = 1e-8, 1e-4
_DEFAULT_WEIGHT_SUM = np.log2(15)  # Of a row's directed weights, at UMAP's default n_neighbors.


def get_edge_rows(graph: csr_matrix) -> Ints:
    """Return the row index of each stored edge."""
    return np.repeat(np.arange(graph.shape[0], dtype=np.int32), np.diff(graph.indptr))


def replace_weights(graph: csr_matrix, weights: Array) -> csr_matrix:
    """Return the edges of `graph` with new `weights`, without those below `MIN_EDGE_WEIGHT`."""
    data = np.where(weights < MIN_EDGE_WEIGHT, 0, weights).astype(np.float32)
    result = csr_matrix((data, graph.indices.copy(), graph.indptr.copy()), graph.shape)
    result.eliminate_zeros()
    return result


@dataclass(frozen=True)
class RowGraph:
    """Weights between nodes, and each row's node or -1. Rows of one node have a weight of 1."""

    weights: csr_matrix
    row_nodes: Array

    def build_adjacency(self) -> csr_matrix:
        """Return the edges between rows: a node's attach to its first row; its rows form a path."""
        order = np.argsort(self.row_nodes, kind="stable")
        order = order[self.row_nodes[order] >= 0]
        is_same_node = np.diff(self.row_nodes[order]) == 0
        predecessors, successors = order[:-1][is_same_node], order[1:][is_same_node]
        first_rows = np.zeros(self.weights.shape[0], int)
        first_rows[self.row_nodes[order[::-1]]] = order[::-1]
        rows = np.concatenate([first_rows[get_edge_rows(self.weights)], predecessors, successors])
        columns = np.concatenate([first_rows[self.weights.indices], successors, predecessors])
        row_count = len(self.row_nodes)
        return csr_matrix((np.ones(len(rows), bool), (rows, columns)), (row_count, row_count))

    def get_weights(self, adjacency: csr_matrix) -> Doubles:
        """Return this graph's weight for each stored edge of an `adjacency` matrix of the rows."""
        sources = self.row_nodes[get_edge_rows(adjacency)]
        targets = self.row_nodes[adjacency.indices]
        if not len(sources):
            return np.zeros(0)
        weights = np.asarray(self.weights.sorted_indices()[sources, targets], np.float64).ravel()
        return np.where(sources == targets, 1, weights) * ((sources >= 0) & (targets >= 0))

    def compute_absent_weight(self, max_weight: float = 1.0) -> float:
        """Return the weight that replaces an absent edge: half the minimum, within bounds."""
        return float(np.clip(self.weights.data.min(initial=1) / 2, _MIN_ABSENT_WEIGHT, max_weight))


def reset_local_connectivity(
    graph: csr_matrix, weights: Doubles, *, recalibrate: bool = False
) -> csr_matrix:
    """Assign `weights` to the edges of a symmetric graph, scaled to a maximum of 1 in each row.

    `recalibrate` also raises each row's weights to the power at which they sum to log2(15).
    """
    rows, columns, row_count = get_edge_rows(graph), graph.indices, graph.shape[0]
    max_weights = np.full(row_count, 1e-300)
    np.maximum.at(max_weights, rows, weights)
    forward, reverse = weights / max_weights[rows], weights / max_weights[columns]
    if recalibrate:
        log_weights = np.log(np.maximum(forward, 1e-300)).astype(np.float32)
        exponents = np.ones(row_count, np.float32)
        for step in 4 * 0.5 ** np.arange(12):
            weight_sums = np.bincount(rows, np.exp(log_weights * exponents[rows]), row_count)
            exponents *= np.exp2(step * np.sign(weight_sums - _DEFAULT_WEIGHT_SUM))
        forward, reverse = forward ** exponents[rows], reverse ** exponents[columns]
    return replace_weights(graph, forward + reverse - forward * reverse)


def intersect_graphs(
    left: RowGraph, right: RowGraph, mix_weight: float = 0.5, *, recalibrate: bool = False
) -> csr_matrix:
    """Return the fuzzy intersection. A `mix_weight` of 0 uses only `left`, and 1 only `right`."""
    adjacency = left.build_adjacency() + right.build_adjacency()
    left_weights, right_weights = left.get_weights(adjacency), right.get_weights(adjacency)
    if mix_weight not in (0, 1):
        left_weights = np.maximum(left_weights, left.compute_absent_weight())
        right_weights = np.maximum(right_weights, right.compute_absent_weight(_MAX_ABSENT_WEIGHT))
    scale = max(mix_weight, 1 - mix_weight)
    weights = left_weights ** ((1 - mix_weight) / scale) * right_weights ** (mix_weight / scale)
    return reset_local_connectivity(adjacency, weights, recalibrate=recalibrate)


def unite_graphs(left: RowGraph, right: RowGraph) -> csr_matrix:
    """Return the fuzzy union."""
    adjacency = left.build_adjacency() + right.build_adjacency()
    left_weights, right_weights = left.get_weights(adjacency), right.get_weights(adjacency)
    weights = left_weights + right_weights - left_weights * right_weights
    return reset_local_connectivity(adjacency, weights, recalibrate=True)


def subtract_graphs(left: RowGraph, right: RowGraph) -> csr_matrix:
    """Return the fuzzy intersection of `left` with the complement of `right`."""
    adjacency = left.build_adjacency()
    weights = np.maximum(1 - right.get_weights(adjacency), _MIN_ABSENT_WEIGHT)
    weights *= left.get_weights(adjacency)
    return reset_local_connectivity(adjacency, weights)
