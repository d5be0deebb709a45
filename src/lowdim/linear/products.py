"""Dense products and pairwise squared distances, independent of the batch and thread count."""

import numpy as np
from numpy.typing import DTypeLike

from lowdim._core.arrays import Array, Floats, allocate_aligned_zeros
from lowdim._core.kernels import kernel
from lowdim._core.microkernels import (
    PANEL_WIDTH,
    TILE_ROWS,
    compute_product_tile,
    compute_squared_distance_tile,
    pack_panels,
)
from lowdim._core.threads import compute_block_size, run_parallel_blocks


@kernel(writes="out")
def _fill_tiles(
    start: int, stop: int, rows: Array, panels: Array, is_distance: bool, out: Array
) -> None:
    stride = out.shape[1]
    for p in range(len(panels)):
        for first_row in range(start, stop, TILE_ROWS):
            offset = first_row * stride + p * PANEL_WIDTH
            if is_distance:
                compute_squared_distance_tile(rows, first_row, panels[p], out, offset, stride)
            else:
                compute_product_tile(rows, first_row, panels[p], out, offset, stride)


def _compute_all_pairs(rows: Array, panels: Array, column_count: int, is_distance: bool) -> Array:
    rows = np.ascontiguousarray(rows, panels.dtype)
    out = allocate_aligned_zeros(
        -(-len(rows) // TILE_ROWS) * TILE_ROWS, len(panels) * PANEL_WIDTH, dtype=rows.dtype
    )
    block_size = max(compute_block_size(rows.shape[1], 1 << 17), 32)
    run_parallel_blocks(
        len(rows),
        block_size,
        lambda start, stop: _fill_tiles(start, stop, rows, panels, is_distance, out),
    )
    return out[: len(rows), :column_count]


def multiply_panels(rows: Array, panels: Array, column_count: int) -> Array:
    """Multiply by a matrix of `column_count` columns from `pack_panels`, in its dtype."""
    return _compute_all_pairs(rows, panels, column_count, False)


def multiply_matrices(left: Array, right: Array) -> Floats:
    """Return `left @ right` in float32."""
    return multiply_panels(left, pack_panels(right), right.shape[1])


def compute_squared_distances(left: Array, right: Array, dtype: DTypeLike = np.float32) -> Array:
    """Return the squared distance from each row of `left` to each of `right`."""
    return _compute_all_pairs(left, pack_panels(right.T, dtype), len(right), True)
