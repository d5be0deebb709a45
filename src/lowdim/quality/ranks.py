"""Exact neighbor ranks by blocked brute force, without storing the distance matrix.

The rank of a neighbor is the number of rows with a lower score, so no sort is needed.
"""

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, Longs
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, compare_less_mask, count_bits
from lowdim.neighbors.brute import load_scores, scan_all_pairs
from lowdim.quality.metric_space import MetricSpace
from lowdim.quality.rank_kernels import ROUNDING_ERROR, select_scorer


@kernel(writes="counts")
def _count_scores_below(scores: Floats, thresholds: Floats, counts: Longs) -> None:
    """Add to `counts[i, j]` the number of `scores[i]` that are below `thresholds[i, j]`."""
    for i in range(len(scores)):
        row_thresholds, row_counts, max_threshold = thresholds[i], counts[i], np.float32(-np.inf)
        for threshold in row_thresholds:
            max_threshold = threshold if threshold > max_threshold else max_threshold
        for start in range(0, scores.shape[1], SIMD_WIDTH):
            lanes, valid_mask = load_scores(scores[i], start, scores.shape[1])
            if compare_less_mask(lanes, max_threshold) & valid_mask:
                for j in range(len(row_thresholds)):
                    mask = compare_less_mask(lanes, row_thresholds[j]) & valid_mask
                    row_counts[j] += count_bits(mask)


def count_neighbor_ranks(
    space: MetricSpace, rows: Ints, columns: Ints, targets: Array, k: int = 0
) -> tuple[Longs, Ints]:
    """Compare each of `rows` with all other rows in `columns`. Both are sorted row indices.

    Return the zero-based rank of each `targets[i, j]` by distance from `rows[i]`, in which ties get
    the lowest rank, and the `k` nearest `columns` of each row.
    """
    scorer = select_scorer(space, radii := space.compute_distances(rows, targets))
    target_scores = scorer.convert_distances(radii)
    thresholds = np.asarray(
        target_scores - ROUNDING_ERROR * np.abs(target_scores) - scorer.absolute_error, np.float32
    )
    ranks = np.zeros(targets.shape, np.int64)

    def count_block(block: slice, scores: Floats) -> None:
        _count_scores_below(scores, thresholds[block], ranks[block])

    neighbors = scan_all_pairs(
        scorer.compute_scores,
        rows,
        columns,
        k,
        block_size=scorer.block_size,
        use_symmetry=scorer.is_expensive and len(rows) == len(columns) == space.row_count,
        accumulate=count_block if targets.size else None,
    )
    return ranks, neighbors


def find_nearest_rows(space: MetricSpace, rows: Ints, k: int, columns: Ints | None = None) -> Ints:
    """Return the exact `k` nearest other rows of each of `rows`, among `columns` or all rows."""
    columns = space.dataset.ids if columns is None else columns
    return count_neighbor_ranks(space, rows, columns, np.empty((len(rows), 0), np.int32), k)[1]
