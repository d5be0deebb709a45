"""Breadth-first construction of a binary partition tree with a pluggable split rule."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Ints, Longs
from lowdim._core.kernels import kernel

SplitRule = Callable[[Ints, Longs, Array], Array]
"""`rule(rows, offsets, nodes)` returns whether each of `rows` goes right. Node `nodes[i]` holds
`rows[offsets[i]:offsets[i + 1]]`. A node whose rows all go to one side remains a leaf."""


@dataclass(frozen=True)
class Tree:
    """Node `v` holds the rows `order[starts[v]:stops[v]]`.

    Nodes are numbered level by level, from the root at 0. The children of `v` are `left[v]` and
    the next node; for a leaf, `left[v]` is -1.
    """

    order: Ints
    starts: Longs
    stops: Longs
    left: Longs

    def get_leaf_offsets(self) -> Longs:
        """Return the offset of each leaf in `order`, followed by `len(order)`."""
        return np.append(np.sort(self.starts[self.left < 0]), len(self.order))

    def find_leaves(self, count: int, goes_right: Callable[[Ints, Longs], Array]) -> Longs:
        """Return the leaves of `count` items, calling `goes_right(items, nodes)` at each level."""
        nodes, items = np.zeros(count, np.int64), np.arange(count, dtype=np.int32)
        while len(items := items[self.left[nodes[items]] >= 0]):
            nodes[items] = self.left[nodes[items]] + goes_right(items, nodes[items])
        return nodes


@kernel(writes="rows offsets nodes")
def _collect_large_nodes(
    order: Ints, spans: Longs, leaf_size: int, rows: Ints, offsets: Longs, nodes: Longs
) -> int:
    """Fill `nodes`, `rows` and `offsets` with the nodes above `leaf_size`; return their count."""
    count = offsets[0] = 0
    for node in range(len(spans)):
        node_rows, out = order[spans[node, 0] : spans[node, 1]], rows[offsets[count] :]
        if len(node_rows) > leaf_size:
            for i in range(len(node_rows)):
                out[i] = node_rows[i]
            nodes[count], offsets[count + 1] = node, offsets[count] + len(node_rows)
            count += 1
    return count


@kernel(writes="order left children")
def _partition_nodes(
    batch: tuple[Ints, Longs, Longs],
    goes_right: Array,
    spans: Longs,
    first_child: int,
    order: Ints,
    left: Longs,
    children: Longs,
) -> int:
    """Stably partition each node's rows, fill the spans of `children`, and return their count."""
    (rows, offsets, nodes), count = batch, 0
    for index, node in enumerate(nodes):
        node_rows = rows[offsets[index] : offsets[index + 1]]
        node_sides = goes_right[offsets[index] : offsets[index + 1]]
        start, stop = spans[node, 0], spans[node, 1]
        middle = stop
        for i in range(len(node_rows)):
            middle -= node_sides[i]
        if start < middle < stop:
            low, high = start, middle
            for i in range(len(node_rows)):
                order[np.uint64(low + (high - low) * node_sides[i])] = node_rows[i]
                low, high = low + 1 - node_sides[i], high + node_sides[i]
            children[count, 0], children[count, 1] = start, middle
            children[count + 1, 0], children[count + 1, 1] = middle, stop
            left[node], count = first_child + count, count + 2
    return count


def build_tree(n_rows: int, leaf_size: int, rule: SplitRule) -> Tree:
    """Build a tree by splitting every node with more than `leaf_size` rows."""
    order, rows = np.arange(n_rows, dtype=np.int32), np.empty(n_rows, np.int32)
    spans, levels, first_child = np.array([[0, n_rows]]), [], 0
    while level_size := len(spans):
        left = np.full(level_size, -1)
        levels.append((spans, left))
        offsets, nodes = np.empty((2, level_size + 1), np.int64)
        if not (count := _collect_large_nodes(order, spans, leaf_size, rows, offsets, nodes)):
            break
        batch = rows[: offsets[count]], offsets[: count + 1], nodes[:count]
        goes_right = rule(batch[0], batch[1], first_child + nodes[:count])
        first_child, children = first_child + level_size, np.empty((2 * count, 2), np.int64)
        child_count = _partition_nodes(batch, goes_right, spans, first_child, order, left, children)
        spans = children[:child_count]
    spans, left = (np.concatenate(column) for column in zip(*levels, strict=True))
    return Tree(order, spans[:, 0].copy(), spans[:, 1].copy(), left)
