"""Multi-source shortest paths by the Bellman-Ford algorithm, with one source per SIMD lane.

Nodes are relaxed in breadth-first order from a batch of nearby sources, and only after one of their
neighbors has improved. A few sweeps then suffice for the whole batch.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import (
    Array,
    Doubles,
    Floats,
    Ints,
    allocate_aligned_zeros,
    round_to_power_of_two,
)
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.simd import SIMD_WIDTH, compare_less_mask, load, store
from lowdim._core.threads import run_parallel_blocks
from lowdim.graph.conversion import build_edge_lengths

# For scaled lengths. SciPy would drop an edge of length zero, and squared path lengths must stay
# finite in float32.
_EDGE_LENGTH_RANGE = (1e-30, 1e12)
_TRANSPOSE_TILE = 256  # Targets per tile of the output: 16 KB of input, which fits the L1 cache.


def build_distance_graph(
    neighbors: NeighborLists, k: int, radius: float = np.inf
) -> tuple[csr_matrix, float]:
    """Connect each row to its `k` nearest neighbors within `radius`.

    Return the symmetric edge lengths divided by a scale near their median, and that scale.
    """
    indices, distances = neighbors.copy_resized(k)
    if (distances < 0).any():
        raise ValueError(
            f"Shortest paths require non-negative distances, but the minimum is {distances.min()}."
        )
    positive_distances, scale = distances[(distances > 0) & np.isfinite(distances)], 1.0
    if count := len(positive_distances):
        scale = round_to_power_of_two(np.median(positive_distances[:: 1 + count // 1000])) / 2
    with np.errstate(over="ignore"):
        lengths = np.clip(distances / scale, *_EDGE_LENGTH_RANGE).astype(np.float32)
    return build_edge_lengths(np.where(distances <= radius, indices, -1), lengths), scale


def add_edges(graph: csr_matrix, sources: Array, targets: Array, lengths: Doubles) -> csr_matrix:
    """Return `graph` with undirected edges of these `lengths` between `sources` and `targets`."""
    new_edges = csr_matrix((np.clip(lengths, *_EDGE_LENGTH_RANGE), (sources, targets)), graph.shape)
    return graph + new_edges + new_edges.T


@inline_in_kernel
def _order_breadth_first(
    indptr: Array, indices: Array, sources: Ints, order: Ints, is_visited: Array
) -> int:
    """Write the nodes that are reachable from `sources` to `order`, and return their count."""
    tail = head = 0
    for source in sources:
        order[tail] = source
        tail += not is_visited[source]
        is_visited[source] = True
    while head < tail < len(is_visited):
        for neighbor in indices[indptr[order[head]] : indptr[order[head] + 1]]:
            order[np.uint64(tail)] = neighbor
            tail += not is_visited[np.uint32(neighbor)]
            is_visited[np.uint32(neighbor)] = True
        head += 1
    return tail


@inline_in_kernel
def _relax_node(distances: Floats, node: int, neighbors: Array, lengths: Floats) -> bool:
    """Relax the edges into `node`, and return whether any lane improved."""
    previous = even = odd = load(distances, node * SIMD_WIDTH)
    last_edge = len(neighbors) - 1
    for i in range(0, len(neighbors), 2):
        j = np.uint32(min(i + 1, last_edge))
        even = min(load(distances, np.uint32(neighbors[i]) * SIMD_WIDTH) + lengths[i], even)
        odd = min(load(distances, np.uint32(neighbors[j]) * SIMD_WIDTH) + lengths[j], odd)
    shortest = min(even, odd)
    store(distances, node * SIMD_WIDTH, shortest)
    return compare_less_mask(shortest, previous) != 0


@kernel(writes="distances order is_dirty out")
def _run_bellman_ford(
    graph: tuple[Array, Array, Floats],
    sources: Ints,
    out_rows: Ints,
    targets: Ints,
    distances: Floats,
    order: Ints,
    is_dirty: Array,
    out: Array,
) -> None:
    """Write the path lengths from `sources[i]` to the `targets` into `out[out_rows[i]]`."""
    (indptr, indices, lengths), sweep_count, has_changed = graph, 0, True
    reachable_count = _order_breadth_first(indptr, indices, sources, order, is_dirty)
    for lane, source in enumerate(sources):
        distances[source, lane] = 0
    while has_changed:
        sweep_count, has_changed = sweep_count + 1, False
        for rank in range(reachable_count):
            node = order[rank if sweep_count % 3 else reachable_count - 1 - rank]
            if is_dirty[node]:
                neighbors, is_dirty[node] = indices[indptr[node] : indptr[node + 1]], False
                if _relax_node(distances, node, neighbors, lengths[indptr[node] :]):
                    has_changed = True
                    for neighbor in neighbors:
                        is_dirty[np.uint32(neighbor)] = True
    for start in range(0, len(targets), _TRANSPOSE_TILE):
        tile_targets = targets[start : start + _TRANSPOSE_TILE]
        for lane in range(len(sources)):
            out_row = out[out_rows[lane], start:]
            for index in range(len(tile_targets)):
                out_row[index] = distances[np.uint32(tile_targets[index]), lane]


@kernel(writes="out")
def _relax_query_edges(
    path_lengths: Array, neighbors: Ints, edge_lengths: Doubles, out: Doubles
) -> None:
    for query in range(len(out)):
        shortest = out[query]
        for edge in range(neighbors.shape[1]):
            neighbor_paths = path_lengths[neighbors[query, edge]]
            edge_length = edge_lengths[query, edge]
            for target in range(len(shortest) if edge_length < np.inf else 0):
                length = neighbor_paths[target] + edge_length
                shortest[target] = length if length < shortest[target] else shortest[target]


def extend_paths(path_lengths: Array, neighbors: Ints, edge_lengths: Doubles) -> Doubles:
    """Return the path lengths of queries, from all nodes' and from the edges to `neighbors`."""
    query_paths = np.full((len(neighbors), path_lengths.shape[1]), np.inf)
    _relax_query_edges(path_lengths, neighbors, edge_lengths, query_paths)
    return query_paths


def compute_shortest_paths(
    graph: csr_matrix, sources: Array, targets: Array, *, track_progress: bool = True
) -> Floats:
    """Return the length of the shortest path from each of `sources` to each of `targets`.

    `graph` must be symmetric. It is fastest if nodes with close indices are close in the graph.
    """
    node_count, source_order = graph.shape[0], np.argsort(sources, kind="stable").astype(np.int32)
    edges = (graph.indptr, graph.indices, graph.data.astype(np.float32))
    path_lengths = np.empty((len(sources), len(targets)), np.float32)
    targets = targets.astype(np.int32)

    def solve_batch(start: int, stop: int) -> None:
        distances, rows = allocate_aligned_zeros(node_count, SIMD_WIDTH), source_order[start:stop]
        distances[:, : len(rows)] = np.inf
        scratch = distances, np.empty(node_count + 1, np.int32), np.zeros(node_count, bool)
        batch_sources = sources[rows].astype(np.int32)
        _run_bellman_ford(edges, batch_sources, rows, targets, *scratch, path_lengths)

    run_parallel_blocks(len(sources), SIMD_WIDTH, solve_batch, track_progress=track_progress)
    return path_lengths
