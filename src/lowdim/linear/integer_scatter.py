"""The exact scatter matrix of small integers, such as pixels and counts, from int16 products."""

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, allocate_aligned_zeros
from lowdim._core.kernels import kernel
from lowdim._core.microkernels import (
    PANEL_WIDTH,
    TILE_ROWS,
    compute_int16_product_tile,
    has_fast_int8,
)
from lowdim._core.threads import compute_block_size
from lowdim.linear.blocks import read_dense_block, sum_blocks, transpose_block

# A word holds one column's values in two rows. A deeper panel converts its int32 sums less often,
# but lowers the largest offset: a sum of 512 products of offsets up to 2047 fits in int32.
_PANEL_WORD_COUNT = 256
_MAX_OFFSET = 2047
# With few columns the packing outweighs the faster products. With many, each thread's float64
# accumulator is too large: 128 MiB at this maximum.
_MIN_COLUMN_COUNT, _MAX_COLUMN_COUNT = 96, 4096
# Multiply-adds per block. Larger blocks allocate and sum fewer accumulators, but delay interrupts.
_BLOCK_WORK = 1 << 34


@kernel(writes="words")
def _pack_row_pairs(rows: Array, origin: Array, words: Ints) -> bool:
    """Pack `rows - origin` as int16 pairs, and return whether all are integers within the limit."""
    has_error = np.int32(0)
    limit = rows.dtype.type(_MAX_OFFSET)
    for i in range(len(rows)):
        row, target, shift = rows[i], words[i // 2], np.int32(16 * (i % 2))
        keep_mask = np.int32(0xFFFF * (i % 2))
        for j in range(len(row)):
            offset = np.int32(max(-limit, min(limit, row[j] - origin[j])))
            has_error = np.int32(
                has_error | np.int32(rows.dtype.type(offset) + origin[j] != row[j])
            )
            target[j] = (target[j] & keep_mask) | ((offset & np.int32(0xFFFF)) << shift)
    return bool(has_error == 0)


@kernel(writes="panel tile sums")
def _add_lower_triangle(
    words: Floats, columns: Floats, panel: Floats, tile: Ints, sums: Doubles
) -> None:
    """Add the lower triangle of the Gram matrix to `sums`, which has one row per panel."""
    for p in range(len(sums)):
        for w in range(len(words)):
            source, target = words[w, p * PANEL_WIDTH : (p + 1) * PANEL_WIDTH], panel[w]
            for j in range(PANEL_WIDTH):
                target[j] = source[j]
        for first in range(p * PANEL_WIDTH, len(columns), TILE_ROWS):
            compute_int16_product_tile(columns, first, panel, tile, 0, PANEL_WIDTH)
            totals = sums[p, first * PANEL_WIDTH : (first + TILE_ROWS) * PANEL_WIDTH]
            for index in range(len(totals)):
                totals[index] += tile[index]


def compute_integer_scatter(X: Array, mean: Doubles) -> Doubles | None:
    """Return the centered scatter matrix, or None if the int16 path does not apply."""
    row_count, column_count = X.shape
    if not (has_fast_int8() and _MIN_COLUMN_COUNT <= column_count <= _MAX_COLUMN_COUNT):
        return None
    first_row, origin = read_dense_block(X[:1]), np.rint(mean)
    if np.abs(origin).max() > 1 << 22 or (first_row != np.rint(first_row)).any():
        return None
    panel_count, cast_origin = -(-column_count // PANEL_WIDTH), origin.astype(first_row.dtype)
    invalid_blocks: list[int] = []

    def compute_term(start: int, stop: int) -> Doubles:
        words = allocate_aligned_zeros(_PANEL_WORD_COUNT, panel_count * PANEL_WIDTH)
        columns = allocate_aligned_zeros(column_count, _PANEL_WORD_COUNT)
        panel = allocate_aligned_zeros(_PANEL_WORD_COUNT, PANEL_WIDTH)
        tile = np.empty(TILE_ROWS * PANEL_WIDTH, np.int32)
        sums = np.zeros((panel_count, column_count * PANEL_WIDTH))
        for index in range(start, stop, 2 * _PANEL_WORD_COUNT):
            rows = read_dense_block(X[index : min(index + 2 * _PANEL_WORD_COUNT, stop)])
            words[len(rows) // 2 :] = 0
            if invalid_blocks or not _pack_row_pairs(rows, cast_origin, words.view(np.int32)):
                invalid_blocks.append(index)
                break
            transpose_block(words, columns)
            _add_lower_triangle(words, columns, panel, tile, sums)
        return sums

    block_size = max(
        compute_block_size(column_count * column_count, _BLOCK_WORK), 8 * _PANEL_WORD_COUNT
    )
    sums = sum_blocks(
        row_count, block_size, (panel_count, column_count * PANEL_WIDTH), compute_term
    )
    if invalid_blocks:
        return None
    lower = (
        sums.reshape(panel_count, column_count, PANEL_WIDTH)
        .transpose(1, 0, 2)
        .reshape(column_count, -1)[:, :column_count]
    )
    scatter = np.where(np.tri(column_count, dtype=bool), lower, lower.T)
    scatter -= np.outer(mean - origin, row_count * (mean - origin))
    return scatter
