"""A partition tree that stores its splits, for assigning new rows to leaves and for search."""

import math
from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Longs
from lowdim._core.kernels import kernel
from lowdim._core.progress import report_progress
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.trees.builder import build_tree
from lowdim.trees.node_statistics import compute_split_value
from lowdim.trees.split_rules import NodeSplits, split_nodes


class Partition(NamedTuple):
    """The arrays of a `Tree`, each node's depth, and the arrays of `NodeSplits`.

    A row goes right if its split value is above the threshold.
    """

    row_indices: Ints
    starts: Longs
    stops: Longs
    left_children: Longs
    depths: Longs
    means: Doubles
    radii: Doubles
    split_kinds: Longs
    split_directions: Floats
    split_thresholds: Doubles


type TreeArrays = tuple[Ints, Longs, Longs, Longs, Longs, Doubles, Doubles, Longs, Floats, Doubles]


def get_tree_arrays(tree: Partition) -> TreeArrays:
    """Return the fields as a plain tuple, whose arrays `kernel` passes read-only."""
    return (*tree,)


def partition_rows(X: Array, leaf_size: int, rule: int, rng: np.random.Generator) -> Partition:
    """Split every node with more than `leaf_size` rows, unless its rows are all equal."""
    levels: list[NodeSplits] = []

    def split_level(rows: Ints, offsets: Longs, _nodes: Array) -> Array:
        splits, goes_right = split_nodes(X, rows, offsets, rule, leaf_size, rng)
        levels.append(splits)
        report_progress(1 - math.log(len(rows) / len(splits.kinds)) / math.log(len(X) + 1))
        return goes_right

    tree = build_tree(len(X), 0, split_level)  # With leaf_size=0, leaves also get bounding balls.
    depths = np.repeat(np.arange(len(levels)), [len(splits.kinds) for splits in levels])
    columns = (np.concatenate(column) for column in zip(*levels, strict=True))
    return Partition(tree.order, tree.starts, tree.stops, tree.left, depths, *columns)


@kernel(writes="leaves")
def _descend_tree(tree: TreeArrays, X: Array, leaves: Longs) -> None:
    _, _, _, left, _, means, _, kinds, directions, thresholds = tree
    for i in range(len(X)):
        node = 0
        while left[node] >= 0:
            node = left[node] + (
                compute_split_value(X[i], node, kinds, means, directions) > thresholds[node]
            )
        leaves[i] = node


def find_leaves(tree: Partition, X: Array) -> Longs:
    """Return the index of the leaf that contains each row of `X`."""
    leaves = np.empty(len(X), np.int64)
    block_size = compute_block_size((X.shape[1] + 32) * int(tree.depths[-1] + 1), 1 << 23)
    tree_arrays = get_tree_arrays(tree)
    run_parallel_blocks(
        len(X),
        block_size,
        lambda start, stop: _descend_tree(tree_arrays, X[start:stop], leaves[start:stop]),
        track_progress=True,
    )
    return leaves


def compute_radius_by_level(tree: Partition) -> Doubles:
    """Return the row-weighted mean node radius at each depth. Leaves count at all later depths."""
    weighted_radii = tree.radii * ((tree.stops - tree.starts) / len(tree.row_indices))
    leaf_sums = np.bincount(tree.depths, weighted_radii * (tree.left_children < 0))
    return np.add(
        np.bincount(tree.depths, weighted_radii * (tree.left_children >= 0)), np.cumsum(leaf_sums)
    )
