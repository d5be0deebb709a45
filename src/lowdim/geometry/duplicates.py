"""Near-duplicate detection, by a significance test on gaps in the sorted neighbor distances.

Near-duplicates differ by rounding or jitter, far below the spacing of the data. They are not
independent samples, and their small distances would bias the dimension toward zero.
"""

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from lowdim._core.arrays import Array, Doubles, Ints
from lowdim.geometry.lengths import LengthConverter
from lowdim.geometry.local_estimators import compute_inverse_dimensions
from lowdim.neighbors.searcher import Searcher

# The minimum ratio of the next distance to a group's radius, from a pair to a full list. Real
# clusters can also be well separated, and the more rows a group has, the more likely it is one.
_MIN_GAP_RATIOS = (3.0, 12.0)
# The expected fraction of merged rows that are close by chance, which is common in one dimension.
_FALSE_DISCOVERY_RATE = 0.01
# Significant gaps give the scale of the jitter, and groups up to this multiple of it are merged.
# That excludes false discoveries and includes missed groups. A very wide gap is always merged.
_MAX_JITTER_MULTIPLE, _UNCONDITIONAL_GAP_RATIO = 3.0, 1000.0
# A group that fills its neighbor lists has no gap. Its radius must be under this fraction of the
# spacing of a small sample, at which it is one pixel in a plot of its surroundings.
_MAX_GROUP_RADIUS = 3e-3
# Jitter has at least the dimension of the data. Large groups below the first fraction of it are
# tight clusters, unless their radius is below the second fraction of the spacing: float32 rounding.
_MIN_JITTER_DIMENSION_RATIO, _ROUNDING_RADIUS = 0.7, 1e-5
# Near-duplicates that a sample of this size misses change an estimate by under 1%.
_SCREENING_SAMPLE_SIZE = 2000
# About the size of one group, so that the dimensions within and among groups have similar bias.
_GROUP_SAMPLE_SIZE = 60


def _count_before_gap(lengths: Doubles) -> Array:
    r"""Return how many of each row's sorted neighbors are its near-duplicates.

    They precede the row's widest gap. For a Poisson process the spacings
    :math:`j \log(r_{j+1} / r_j)` are independent exponentials, so the ratio of one to the sum of
    those after it has a Lomax distribution, which gives the gap's p-value.
    """
    from scipy.stats import false_discovery_control

    with np.errstate(divide="ignore", invalid="ignore"):
        log_ratios = np.log(lengths[:, 1:] / lengths[:, :-1])
    is_defined = np.isfinite(lengths[:, 1:]) & (lengths[:, 1:] > 0)
    log_ratios, ranks = np.where(is_defined, log_ratios, 0), np.arange(1, lengths.shape[1])
    is_gap = log_ratios > np.log(np.linspace(*_MIN_GAP_RATIOS, len(ranks)))
    counts = (1 + np.where(is_gap, log_ratios, 0).argmax(axis=1)) * is_gap.any(axis=1)
    spacings, is_outer = log_ratios * ranks, is_defined & (ranks > counts[:, None])
    gaps = spacings.sum(axis=1, where=ranks == counts[:, None])
    outer_sums = np.maximum(spacings.sum(axis=1, where=is_outer), 1e-9)
    p_values = (1 + gaps / outer_sums) ** -is_outer.sum(axis=1)
    p_values = np.minimum(p_values, np.exp(-gaps))  # A bound for any dimension from 1 up.
    if not (is_significant := false_discovery_control(p_values) <= _FALSE_DISCOVERY_RATE).any():
        return np.zeros_like(counts)
    radii = lengths[np.arange(len(counts)), counts - 1]
    is_jitter = radii <= _MAX_JITTER_MULTIPLE * np.median(radii[is_significant])
    is_wide_gap = is_significant & (gaps > counts * np.log(_UNCONDITIONAL_GAP_RATIO))
    return np.where(is_jitter | is_wide_gap, counts, 0)


def _find_representatives(positions: Ints, counts: Array, ids: Ints) -> Array:
    """Link each position to its first `counts` neighbors. Return each component's first row."""
    is_linked = np.arange(positions.shape[1]) < counts[:, None]
    edges = np.nonzero(is_linked)[0], positions[is_linked]
    graph = sparse.coo_array((np.ones(len(edges[0]), bool), edges), (len(ids), len(ids)))
    groups, row_order = connected_components(graph, directed=False)[1], np.argsort(ids)
    return row_order[np.unique(groups[row_order], return_index=True)[1]][groups]


def _are_clusters(inner_lengths: Doubles, groups: Array, converter: LengthConverter) -> bool:
    """Return whether the groups that fill their lists are real clusters rather than jitter.

    `inner_lengths` are those lists, and `groups` has the representative of every position.
    """
    k, representatives = inner_lengths.shape[1], np.unique(groups)
    if len(representatives) < k:  # Too few would remain to estimate a dimension.
        return True
    sample = representatives[:: 1 + len(representatives) // _GROUP_SAMPLE_SIZE]
    outer_lengths = np.sort(converter.compute_length_matrix(sample))[:, 1 : k + 1]
    with np.errstate(divide="ignore", invalid="ignore"):
        inner_dimension, outer_dimension = (
            1 / np.median(compute_inverse_dimensions(neighbor_lengths))
            for neighbor_lengths in (inner_lengths, outer_lengths)
        )
    return bool(inner_dimension < _MIN_JITTER_DIMENSION_RATIO * outer_dimension)


def find_near_duplicates(searcher: Searcher, converter: LengthConverter) -> Ints | None:
    """Return for each input row the first row of its group, or None if there are no groups.

    Another call, after these are merged, can find further groups.
    """
    index, k = searcher.index, searcher.k - 1
    ids, spacing = index.dataset.ids, converter.estimate_coarse_spacing()
    radius = _MAX_GROUP_RADIUS * spacing
    sample = index.dataset.make_self_queries()[:: 1 + len(ids) // _SCREENING_SAMPLE_SIZE]
    sample_lengths = converter.convert_to_lengths(index.search(sample, k).distances)
    if not (_count_before_gap(sample_lengths).any() or (sample_lengths[:, -1] <= radius).any()):
        return None
    positions, distances = index.search_self(k)
    neighbor_lengths = converter.convert_to_lengths(distances)
    is_full = neighbor_lengths[:, -1] <= radius
    if radius > 0 and len(full_positions := np.flatnonzero(is_full)):
        # On a densely sampled manifold the full lists form a wide component, which is not a group.
        representatives = _find_representatives(positions, k * is_full, ids)
        is_full &= ~np.isin(
            representatives,
            representatives[full_positions][
                converter.compute_pair_lengths(full_positions, representatives[full_positions])
                > 2 * radius
            ],
        )
        is_tested = is_full & (neighbor_lengths[:, -1] > _ROUNDING_RADIUS * spacing)
        if is_tested.any() and _are_clusters(
            neighbor_lengths[is_tested], representatives, converter
        ):
            is_full &= ~np.isin(representatives, representatives[is_tested])
    # Large groups are merged first, since they distort the spacings of the rows around them.
    counts = k * is_full if is_full.any() else _count_before_gap(neighbor_lengths)
    if not counts.any():
        return None
    return ids[_find_representatives(positions, counts, ids)][searcher.compute_positions()]
