"""Graph coarsening by graph Voronoi regions, and shortest paths on the coarse graph.

A link is an edge of the coarse graph. Its weight is the sum of the edge weights between two groups.
"""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components

from lowdim._core.arrays import Array, Doubles, Floats, Ints, compute_prefix_sum
from lowdim._core.counting_sort import group_by_label
from lowdim._core.kernels import kernel
from lowdim._core.simd import prefetch
from lowdim.graph.set_operations import get_edge_rows, replace_weights
from lowdim.graph.shortest_paths import compute_shortest_paths

# The minimum edge weight in each breadth-first pass. A region that crossed a weak edge, such as one
# between two folds, would link them strongly. Each threshold costs a pass; the last must be zero.
_GROWTH_MIN_WEIGHTS = (0.4, 0.1, 0.0)


def _get_csr_arrays(graph: csr_matrix) -> tuple[Array, Array, Floats]:
    return graph.indptr, graph.indices, graph.data.astype(np.float32, copy=False)


@kernel(writes="labels queue")
def _propagate_labels(
    graph: tuple[Array, Array, Floats], seed_count: int, labels: Ints, queue: Ints
) -> None:
    """Propagate the `labels` of the first `seed_count` nodes of `queue` breadth first.

    Each pass admits weaker edges, so a weak edge only labels nodes that no stronger path reaches.
    """
    (indptr, indices, weights), tail = graph, seed_count
    for min_weight in _GROWTH_MIN_WEIGHTS:
        head = 0
        while head < tail < len(labels):
            node = np.uint32(queue[head])
            prefetch_edge = indptr[np.uint32(queue[min(head + 4, tail - 1)])]
            prefetch(indices, prefetch_edge)
            prefetch(weights, prefetch_edge)
            for edge in range(indptr[node], indptr[node + 1]):
                neighbor = np.uint32(indices[edge])
                if (weights[edge] >= min_weight) & (labels[neighbor] < 0):
                    labels[neighbor], queue[tail] = labels[node], neighbor
                    tail += 1
            head += 1


def grow_regions(
    graph: csr_matrix, seed_count: int, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Return seed nodes, and for each node the index of the seed that is fewest strong edges away.

    There are `seed_count` random seeds, and one more for each connected component that has none.
    """
    node_count = graph.shape[0]
    if seed_count >= node_count:
        return np.arange(node_count), np.arange(node_count)
    seeds = np.sort(rng.choice(node_count, seed_count, replace=False))
    labels, queue = np.full(node_count, -1, np.int32), np.empty(node_count, np.int32)
    labels[seeds], queue[:seed_count] = np.arange(seed_count), seeds
    _propagate_labels(_get_csr_arrays(graph), seed_count, labels, queue)
    if len(unreached := np.flatnonzero(labels < 0)):
        component_labels = connected_components(graph[unreached][:, unreached], directed=False)[1]
        labels[unreached] = seed_count + component_labels
        seeds = np.append(seeds, unreached[np.unique(component_labels, return_index=True)[1]])
    return seeds, labels


@kernel(writes="accumulators link_indptr link_indices link_weights")
def _sum_links(
    graph: tuple[Array, Array, Floats],
    groups: Ints,
    nodes: Array,
    offsets: Array,
    accumulators: Floats,
    link_indptr: Array,
    link_indices: Ints,
    link_weights: Floats,
) -> None:
    """Write a CSR row for each group `g`, from the edges of `nodes[offsets[g]:offsets[g + 1]]`."""
    (indptr, indices, weights), link_count = graph, 0
    for group in range(len(accumulators)):
        for node in nodes[offsets[group] : offsets[group + 1]]:
            for edge in range(indptr[node], indptr[node + 1]):
                target = np.uint32(groups[np.uint32(indices[edge])])
                link_indices[link_count] = target
                link_count += (accumulators[target] == 0) & (weights[edge] > 0)
                accumulators[target] += weights[edge]
        for link in range(link_indptr[group], link_count):
            link_weights[link] = accumulators[link_indices[link]]
            accumulators[link_indices[link]] = 0
        link_indptr[group + 1] = link_count


def coarsen_graph(graph: csr_matrix, groups: Array, nodes_per_group: int) -> csr_matrix:
    """Return the symmetric summed weights within and between `groups` of nodes.

    The sums are over a strided sample with, on average, at least `nodes_per_group` nodes a group.
    """
    groups = np.ascontiguousarray(groups, np.int32)
    group_count = int(groups.max()) + 1
    stride = max(1, len(groups) // (nodes_per_group * group_count))
    order, group_sizes = group_by_label(groups[::stride].copy(), group_count)
    nodes = order.astype(np.int64) * stride
    edge_count = int((graph.indptr[nodes + 1] - graph.indptr[nodes]).sum())
    capacity = min(edge_count, group_count**2) + 1
    indptr, indices = np.zeros(group_count + 1, np.int64), np.empty(capacity, np.int32)
    weights, accumulators = np.empty(capacity, np.float32), np.zeros(group_count, np.float32)
    sample = (_get_csr_arrays(graph), groups, nodes, compute_prefix_sum(group_sizes))
    _sum_links(*sample, accumulators, indptr, indices, weights)
    links = csr_matrix((weights, indices, indptr), (group_count, group_count))
    return links + links.T


def normalize_links(links: csr_matrix) -> csr_matrix:
    """Drop self-loops, and divide each weight by the geometric mean of its endpoints' degrees."""
    rows = get_edge_rows(links)
    weights = links.data.astype(np.float64) * (rows != links.indices)
    sqrt_degrees = np.sqrt(np.maximum(np.bincount(rows, weights, links.shape[0]), 1e-300))
    return replace_weights(links, weights / sqrt_degrees[rows] / sqrt_degrees[links.indices])


def compute_link_paths(links: csr_matrix, sources: Array, scales: Array | float = 1.0) -> Doubles:
    """Return the path lengths from each node to the `sources`; infinite if there is no path.

    A link of normalized weight w has the length 1 - log(w), times its entry in `scales`.
    """
    costs = scales * (1 - np.log(links.data))
    cost_graph = csr_matrix((costs, links.indices, links.indptr), links.shape)
    targets = np.arange(links.shape[0])
    path_lengths = compute_shortest_paths(cost_graph, sources, targets, track_progress=False)
    return path_lengths.T.astype(np.float64)
