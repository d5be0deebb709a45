r"""The kd-tree and random projection tree split rules of Dasgupta and Freund (2008).

`COORDINATE` splits at the median of the column with the largest mean absolute deviation.

`MAX` splits a random projection within :math:`6 |x - y| / \sqrt D` of its median, for a random row
x and the row y farthest from it. Unlike in the paper, the threshold is uniform only on the part of
that interval that the projections span, because the rest would leave one child empty.

`MEAN` splits at the median of a random projection or, if the node has outliers, of the distance
from its mean.

A node's radius is the largest distance of its rows from its mean.
"""

import math
from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.simd import SIMD_WIDTH
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.trees.node_statistics import (
    PLANE,
    SPHERE,
    add_half_offsets,
    compute_center_distance,
    compute_distance,
    compute_lower_median,
    project_row,
)

COORDINATE, MAX, MEAN, _NO_SPLIT = range(4)
_JITTER_FACTOR = 6  # The paper's constant in the `MAX` rule.
# A node has outliers if its squared radius exceeds this multiple of the mean squared distance from
# its mean. The ratio is 3 on a segment and 2 on a disk, so uniform data stays well below it.
_OUTLIER_RATIO = 10
# A node with more values is processed in parallel blocks, which can be interrupted. Below this, one
# kernel call per range of nodes avoids Python overhead and takes a fraction of a second.
_MAX_SERIAL_VALUES = 1 << 26


class NodeSplits(NamedTuple):
    """The bounding ball and the split of each node."""

    means: Doubles
    radii: Doubles
    kinds: Longs
    directions: Floats
    thresholds: Doubles


@inline_in_kernel
def _measure_rows(
    X: Array,
    rows: Ints,
    rule: int,
    node_params: tuple[Doubles, Floats, Array, float],
    center_distances: Doubles,
    split_values: Doubles,
    deviations: Doubles,
) -> float:
    """Fill the statistics that `rule` uses. For `MAX`, return the largest distance to the pivot."""
    (mean, direction, pivot, weight), max_distance = node_params, 0.0
    for i in range(len(rows)):
        x = X[rows[i]]
        center_distances[i] = compute_distance(x, mean)
        if rule == COORDINATE:
            for j in range(len(x)):
                deviations[j] += abs(0.5 * x[j] - 0.5 * mean[j]) * weight
        elif rule != _NO_SPLIT:
            split_values[i] = project_row(x, mean, direction)
            if rule == MAX:
                max_distance = max(max_distance, compute_distance(x, pivot))
    return max_distance


@inline_in_kernel
def _find_min_max(values: Doubles) -> tuple[float, float]:
    low = high = values[0]
    for value in values:
        low, high = value if value < low else low, value if value > high else high
    return low, high


@inline_in_kernel
def _has_outliers(center_distances: Doubles, radius: float) -> bool:
    """The paper compares the squared diameter with the mean squared distance between rows.

    The latter is twice the mean squared center distance; twice `radius` approximates the diameter.
    """
    squares = 0.0
    for distance in center_distances:
        squares += (distance / radius) ** 2
    return radius > 0 and _OUTLIER_RATIO * squares < len(center_distances)


@inline_in_kernel
def _select_split(
    X: Array,
    rows: Ints,
    rule: int,
    statistics: tuple[Doubles, Doubles, float, float],
    center_distances: Doubles,
    split_values: Doubles,
    goes_right: Array,
) -> tuple[float, int, float]:
    """Fill `goes_right` for a measured node, and return its radius, split kind and threshold."""
    mean, deviations, max_distance, uniform = statistics
    radius, kind = _find_min_max(center_distances)[1], PLANE
    if rule == _NO_SPLIT:
        return radius, 0, np.inf
    if rule == COORDINATE:
        kind = 0
        for j in range(len(deviations)):
            kind = j if deviations[j] > deviations[kind] else kind
        for i in range(len(rows)):
            split_values[i] = X[rows[i], kind]
    elif rule == MEAN and _has_outliers(center_distances, radius):
        kind = SPHERE
        for i in range(len(rows)):
            split_values[i] = compute_center_distance(X[rows[i]], mean)
    minimum, maximum = _find_min_max(split_values)
    jitter = min(max_distance, 1e307) * (_JITTER_FACTOR / math.sqrt(X.shape[1]))
    if jitter > maximum - minimum:  # The interval covers all values, so the median is irrelevant.
        threshold = minimum
    else:
        threshold = compute_lower_median(split_values, center_distances)
    if rule == MAX:
        low, high = max(threshold - jitter, minimum), min(threshold + jitter, maximum)
        threshold = low + uniform * (high - low)
    # Ties go left, unless they are the maximum and would leave the right child empty.
    threshold = min(threshold, np.nextafter(maximum, -np.inf))
    for i in range(len(rows)):
        goes_right[i] = split_values[i] > threshold
    return radius, kind, threshold


@kernel(writes="splits scratch deviations goes_right")
def _split_small_nodes(
    start_node: int,
    stop_node: int,
    X: Array,
    level: tuple[Ints, Longs, Doubles, int, int, int],
    splits: tuple[Doubles, Doubles, Longs, Floats, Doubles],
    scratch: Doubles,
    deviations: Doubles,
    goes_right: Array,
) -> None:
    level_rows, offsets, uniforms, level_rule, leaf_size, max_row_count = level
    means, radii, kinds, directions, thresholds = splits
    for node in range(start_node, stop_node):
        start, stop = offsets[node], offsets[node + 1]
        if stop - start > max_row_count:
            continue
        rows = level_rows[start:stop]
        center_distances, split_values = scratch[0, : len(rows)], scratch[1, : len(rows)]
        rule = level_rule if len(rows) > leaf_size else _NO_SPLIT
        # With one of the rows as the origin, the mean of a constant column is exact.
        mean, origin, weight = means[node], X[rows[0]], 1 / len(rows)
        add_half_offsets(X, rows, origin, weight, mean)
        for j in range(len(mean)):
            mean[j], deviations[j] = origin[j] + mean[j] + mean[j], 0
        pivot = X[rows[int(uniforms[node, 0] * len(rows))]]
        node_params = mean, directions[node], pivot, weight
        max_distance = _measure_rows(
            X, rows, rule, node_params, center_distances, split_values, deviations
        )
        statistics = mean, deviations, max_distance, uniforms[node, 1]
        radii[node], kinds[node], thresholds[node] = _select_split(
            X, rows, rule, statistics, center_distances, split_values, goes_right[start:stop]
        )


_add_half_offsets_kernel = kernel(writes="sums")(add_half_offsets)
_measure_rows_kernel = kernel(writes="center_distances split_values deviations")(_measure_rows)
_select_split_kernel = kernel(writes="center_distances split_values goes_right")(_select_split)


def _split_large_node(
    X: Array, rows: Ints, rule: int, direction: Floats, uniforms: Doubles, goes_right: Array
) -> tuple[Doubles, float, int, float]:
    """Split one node in parallel blocks; return its mean, radius, split kind and threshold."""
    block_size = compute_block_size(X.shape[1], _MAX_SERIAL_VALUES // 16)
    origin, weight = X[rows[0]], 1 / len(rows)
    half_offsets, deviations = np.zeros((2, 1 + len(rows) // block_size, X.shape[1]))
    center_distances, split_values = np.empty((2, len(rows)))
    max_distances = []

    def sum_block(start: int, stop: int) -> None:
        sums = half_offsets[start // block_size]
        _add_half_offsets_kernel(X, rows[start:stop], origin, weight, sums)

    def measure_block(start: int, stop: int) -> None:
        out = (
            center_distances[start:stop],
            split_values[start:stop],
            deviations[start // block_size],
        )
        max_distances.append(_measure_rows_kernel(X, rows[start:stop], rule, node_params, *out))

    run_parallel_blocks(len(rows), block_size, sum_block)
    mean = origin + half_offsets.sum(axis=0) + half_offsets.sum(axis=0)
    node_params = mean, direction, X[rows[int(uniforms[0] * len(rows))]], weight
    run_parallel_blocks(len(rows), block_size, measure_block)
    statistics = mean, deviations.sum(axis=0), max(max_distances), uniforms[1]
    return mean, *_select_split_kernel(
        X, rows, rule, statistics, center_distances, split_values, goes_right
    )


def _draw_unit_directions(count: int, column_count: int, rng: np.random.Generator) -> Floats:
    gaussian = rng.standard_normal((count, column_count))
    norms = np.sqrt((gaussian * gaussian).sum(axis=1, keepdims=True))
    directions = np.zeros((count, column_count + -column_count % SIMD_WIDTH), np.float32)
    directions[:, :column_count] = gaussian / norms
    return directions


def split_nodes(
    X: Array, rows: Ints, offsets: Longs, rule: int, leaf_size: int, rng: np.random.Generator
) -> tuple[NodeSplits, Array]:
    """Split the nodes `rows[offsets[i]:offsets[i + 1]]`; also return which of `rows` go right.

    A node with at most `leaf_size` rows gets a bounding ball but no split.
    """
    node_count, column_count = len(offsets) - 1, X.shape[1]
    directions = np.empty((node_count, 0), np.float32)
    if rule != COORDINATE:
        directions = _draw_unit_directions(node_count, column_count, rng)
    means, kinds = np.zeros((node_count, column_count)), np.empty(node_count, np.int64)
    radii, thresholds = np.empty(node_count), np.empty(node_count)
    splits = means, radii, kinds, directions, thresholds
    uniforms = rng.random((node_count, 2))
    max_row_count = max(_MAX_SERIAL_VALUES // column_count, leaf_size)
    level = rows, offsets, uniforms, rule, leaf_size, max_row_count
    sizes, goes_right = offsets[1:] - offsets[:-1], np.zeros(len(rows), bool)

    def split_block(start: int, stop: int) -> None:
        scratch = np.empty((2, min(sizes[start:stop].max(), max_row_count)))
        deviations = np.empty(column_count)
        _split_small_nodes(start, stop, X, level, splits, scratch, deviations, goes_right)

    level_work = len(rows) * (column_count + 2 * SIMD_WIDTH)
    run_parallel_blocks(node_count, max(1, (node_count << 20) // level_work), split_block)
    for node in np.flatnonzero(sizes > max_row_count):
        span = slice(offsets[node], offsets[node + 1])
        means[node], radii[node], kinds[node], thresholds[node] = _split_large_node(
            X, rows[span], rule, directions[node], uniforms[node], goes_right[span]
        )
    return NodeSplits(*splits), goes_right
