"""Column means, variances and missing-value counts, accumulated over row blocks."""

import warnings
from typing import NamedTuple

import numpy as np
from sklearn.utils.sparsefuncs import mean_variance_axis

from lowdim._core.arrays import Array, Doubles, Longs, Matrix
from lowdim.io.tables.blocks import FeatureMatrix, apply_to_blocks


class ColumnMoments(NamedTuple):
    """The count, the mean and the population variance of each column's non-missing values."""

    counts: Longs
    means: Doubles
    variances: Doubles


class MissingValues(NamedTuple):
    """A mask of the rows without NaN, and the number of NaN in each column."""

    is_complete_row: Array
    column_counts: Array


def compute_means(X: FeatureMatrix) -> Doubles:
    """Return the column means of a matrix without missing values."""
    return np.sum([*apply_to_blocks(X, _sum_block)], axis=0) / X.shape[0]


def compute_moments(X: FeatureMatrix) -> ColumnMoments:
    """Merge the moments of each block by the pairwise update formula, which avoids cancellation."""
    counts, means, variances = np.zeros((3, X.shape[1]))
    for block_counts, block_means, block_variances in apply_to_blocks(X, _compute_block_moments):
        counts += block_counts
        weights, deltas = block_counts / np.maximum(counts, 1), block_means - means
        variances += (
            weights * (block_variances - variances) + weights * (1 - weights) * deltas * deltas
        )
        means += weights * deltas
    return ColumnMoments(counts.astype(np.int64), means, variances)


def find_missing_values(X: FeatureMatrix) -> MissingValues:
    """Locate the NaN entries of `X`, by row and by column."""
    row_masks, column_counts = zip(*apply_to_blocks(X, _find_block_missing_values), strict=True)
    return MissingValues(np.concatenate(row_masks), np.sum(column_counts, axis=0))


def _sum_block(block: Matrix, row_offset: int) -> Doubles:
    block = block if isinstance(block, np.ndarray) else block.astype(np.float64)
    return np.asarray(block.sum(axis=0, dtype=np.float64)).ravel()


def _compute_block_moments(block: Matrix, row_offset: int) -> Doubles:
    counts = block.shape[0] - _find_block_missing_values(block, row_offset).column_counts
    block = block.astype(np.float64, copy=False)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # For all-NaN columns.
        if isinstance(block, np.ndarray):
            means, variances = np.nanmean(block, axis=0), np.nanvar(block, axis=0)
        else:
            means, variances = mean_variance_axis(block, axis=0)
    return np.where(counts > 0, [counts, means, variances], 0.0)


def _find_block_missing_values(block: Matrix, row_offset: int) -> MissingValues:
    is_nan = block != block  # Unlike `np.isnan`, this supports sparse matrices.
    row_counts, column_counts = (np.asarray(is_nan.sum(axis=axis)).ravel() for axis in (1, 0))
    return MissingValues(row_counts == 0, column_counts)
