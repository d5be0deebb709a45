"""Exact k-nearest-neighbor search in a partition tree, by depth-first branch and bound."""

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists
from lowdim._core.threads import run_parallel_blocks
from lowdim.trees.node_statistics import compute_distance, compute_split_value
from lowdim.trees.partition import Partition, TreeArrays, get_tree_arrays

# The relative relaxation of the bounds, about 100 float32 roundings. A smaller value could prune a
# true neighbor, and a larger one visits more nodes.
_BOUND_TOLERANCE = 1e-5


@inline_in_kernel
def _replace_farthest(
    rows: Ints, heap_distances: Doubles, size: int, row: int, distance: float
) -> None:
    """Replace the root of the max-heap in the first `size` entries, and sift it down."""
    parent, child, one, end = np.uint64(0), np.uint64(1), np.uint64(1), np.uint64(size)
    while child < end:
        child += np.uint64(heap_distances[min(child + one, end - one)] > heap_distances[child])
        if heap_distances[child] <= distance:
            break
        rows[parent], heap_distances[parent] = rows[child], heap_distances[child]
        parent, child = child, child + child + one
    rows[parent], heap_distances[parent] = row, distance


@inline_in_kernel
def _copy_row(source: Array, target: Doubles) -> None:
    for j in range(len(target)):
        target[j] = source[j]


@kernel(writes="stack indices distances")
def _search_queries(
    tree: TreeArrays,
    X: Array,
    queries: Array,
    stack: tuple[Longs, Doubles, Doubles],
    indices: Ints,
    distances: Doubles,
) -> None:
    """`stack` holds the pending nodes, and lower bounds on the distances of their rows.

    For a kd-tree it also holds the point of each node's box that is nearest to the query.
    """
    order, starts, stops, left, _, means, radii, kinds, directions, thresholds = tree
    pending_nodes, bounds, corners = stack
    for i in range(len(queries)):
        query, heap_indices, heap_distances = queries[i], indices[i], distances[i]
        pending_nodes[0], bounds[0], size = 0, 0.0, 1
        _copy_row(query, corners[0])
        while size:
            size -= 1
            node, bound = pending_nodes[size], bounds[size]
            if bound >= heap_distances[0]:
                continue
            center_distance = compute_distance(query, means[node])
            tolerance = _BOUND_TOLERANCE * center_distance + _BOUND_TOLERANCE * radii[node]
            bound = max(bound, center_distance - radii[node] - tolerance)
            if bound >= heap_distances[0]:
                continue
            if left[node] >= 0:
                margin = (
                    compute_split_value(query, node, kinds, means, directions) - thresholds[node]
                )
                far_bound = min(abs(margin), 1e308) - tolerance
                if corners.shape[1]:
                    _copy_row(corners[size], corners[size + 1])
                    corners[size, kinds[node]] = thresholds[node]
                    far_bound = compute_distance(query, corners[size]) * (1 - _BOUND_TOLERANCE)
                pending_nodes[size] = left[node] + (margin <= 0)
                pending_nodes[size + 1] = left[node] + (margin > 0)
                bounds[size], bounds[size + 1] = max(bound, far_bound), bound
                size += 2
                continue
            stop = (
                stops[node]
                if radii[node] > 0
                else min(stops[node], starts[node] + len(heap_indices))
            )
            for row in order[starts[node] : stop]:
                distance = compute_distance(query, X[row])
                if distance < heap_distances[0]:
                    _replace_farthest(
                        heap_indices, heap_distances, len(heap_indices), row, distance
                    )
        for last in range(len(heap_indices) - 1, 0, -1):  # Heapsort.
            row, distance = heap_indices[last], heap_distances[last]
            heap_indices[last], heap_distances[last] = heap_indices[0], heap_distances[0]
            _replace_farthest(heap_indices, heap_distances, last, row, distance)


def find_nearest(tree: Partition, X: Array, queries: Array, k: int) -> NeighborLists:
    """Return the `k` nearest neighbors of each query among the tree's rows `X`, nearest first."""
    neighbors = allocate_neighbor_lists(len(queries), k)
    stack_size, corner_size = tree.depths[-1] + 1, 0 if tree.split_directions.size else X.shape[1]

    def search_block(start: int, stop: int) -> None:
        stack = (
            np.empty(stack_size, np.int64),
            np.empty(stack_size),
            np.empty((stack_size, corner_size)),
        )
        out = neighbors.take(slice(start, stop))
        _search_queries(get_tree_arrays(tree), X, queries[start:stop], stack, *out)

    # In the worst case, a query reads every row.
    block_size = max(1, min((1 << 29) // X.size, (1 << 16) // k, 256))
    run_parallel_blocks(len(queries), block_size, search_block, track_progress=True)
    return neighbors
