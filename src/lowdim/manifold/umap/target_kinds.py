"""Infer whether an integer target is a quantity, such as an age, or a label, such as a postal code.

The values alone seldom show it, but the kNN graph does: neighbors have similar quantities, and
equal or unrelated labels.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles
from lowdim.graph.set_operations import get_edge_rows

# Up to this many distinct integers are always classes: scikit-learn's threshold for its warning
# that labels may be a regression target.
_MAX_UNTESTED_LEVELS = 20
# The levels are ordered if neighbors differ by under this fraction of what random pairs do. A
# target of which the features explain a fifth of the variance reaches it.
_MAX_ORDERED_RATIO = 0.9
# Edges join equal quantities about as often as adjacent ones, and labels this many times as often.
_MIN_CLASS_RATIO = 2.0
# Both ratios must hold by this many standard errors. More leaves more targets to the fallback rule,
# and fewer lets sampling noise decide.
_MARGIN_STANDARD_ERRORS = 4.0
# Enough edges for ratios within 1%, and negligible in memory next to the graph.
_MAX_SAMPLED_EDGES = 200_000


def _is_ordered(rank_differences: Array, level_counts: Array) -> bool:
    """Return whether neighbors of unequal levels have closer ranks than such random pairs."""
    if not len(differences := rank_differences[rank_differences > 0]):
        return False
    frequencies = level_counts / level_counts.sum()
    cdf = np.cumsum(frequencies)
    random_difference = 2 * (cdf * (1 - cdf)).sum() / (1 - np.square(frequencies).sum())
    margin = _MARGIN_STANDARD_ERRORS * differences.std() / np.sqrt(len(differences))
    return bool(differences.mean() + margin < _MAX_ORDERED_RATIO * random_difference)


def _is_clustered(rank_differences: Array, level_counts: Array) -> bool:
    """Return whether a pair of equal levels is far likelier an edge than one of adjacent levels."""
    equal_pair_count = (level_counts * (level_counts - 1) / 2).sum()
    pair_ratio = equal_pair_count / (level_counts[1:] * level_counts[:-1]).sum()
    threshold = _MIN_CLASS_RATIO * pair_ratio * (np.count_nonzero(rank_differences == 1) + 1)
    margin = _MARGIN_STANDARD_ERRORS * np.sqrt(threshold + 1)
    return bool(np.count_nonzero(rank_differences == 0) > threshold + margin)


def is_quantity(targets: Doubles, graph: csr_matrix) -> bool:
    """Return whether the integer `targets` of the graph's nodes, NaN if missing, are quantities."""
    is_labeled = ~np.isnan(targets)
    levels, level_counts = np.unique(targets[is_labeled], return_counts=True)
    if len(levels) <= _MAX_UNTESTED_LEVELS:
        return False
    stride = 1 + graph.nnz // _MAX_SAMPLED_EDGES
    rows, columns = get_edge_rows(graph)[::stride], graph.indices[::stride]
    is_tested = (rows < columns) & is_labeled[rows] & is_labeled[columns]
    ranks = np.searchsorted(levels, targets)
    rank_differences = np.abs(ranks[rows[is_tested]] - ranks[columns[is_tested]])
    is_ordered = _is_ordered(rank_differences, level_counts)
    if is_ordered != _is_clustered(rank_differences, level_counts):
        return is_ordered
    is_label_encoded = 0 <= levels[0] <= 1 and levels[-1] < 2 * len(levels)
    min_class_size = 2 if is_label_encoded else len(levels)
    return bool(level_counts.mean() < min_class_size)
