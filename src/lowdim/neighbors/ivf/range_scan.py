"""Scan inverted lists for every vector that may be within a given distance of each query.

The triangle inequality prunes entire lists. Within a list, the distance between two decoded vectors
exceeds the true one by at most their quantization errors, so the int8 scan omits no vector.
"""

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, Longs
from lowdim._core.kernels import kernel
from lowdim._core.microkernels import PANEL_WIDTH, TILE_ROWS
from lowdim._core.simd import SIMD_WIDTH, allocate_scratch, compare_less_mask, load
from lowdim.metrics.vectors import euclidean
from lowdim.neighbors.ivf.lists import (
    TILE_TERM_COUNT,
    InvertedLists,
    allocate_words,
    encode_query,
    finalize_scores,
    score_panels,
)

LOWER_BOUND_FACTOR = 0.999
"""Keeps the distance to a centroid a lower bound under float32 rounding."""

# The error of a coordinate, in quantization scales: half of one from rounding, and a margin that
# covers the float32 cancellation in a score.
_MAX_COORDINATE_ERROR = 0.55
_TILE_SCORE_COUNT = TILE_ROWS * PANEL_WIDTH


@kernel(writes="members words codes masks")
def _fill_range_masks(
    queries: Floats,
    bounds: Floats,
    first_panel: int,
    list_radii: Floats,
    centroids: Floats,
    row_offsets: Longs,
    panel_offsets: Longs,
    use_int8: bool,
    panels: Floats,
    scales: Floats,
    norms: Floats,
    list_range: tuple[int, int],
    members: Ints,
    words: Floats,
    codes: Array,
    masks: Array,
) -> None:
    scores, terms = allocate_scratch(_TILE_SCORE_COUNT), allocate_scratch(TILE_TERM_COUNT)
    error_factor = np.float32(_MAX_COORDINATE_ERROR * np.sqrt(centroids.shape[1]))
    for list_index in range(list_range[0], list_range[1]):
        centroid, member_count = centroids[list_index], 0
        for query in range(len(queries)):
            distance = euclidean(queries[query], centroid, scales) * LOWER_BOUND_FACTOR
            members[member_count] = query
            member_count += distance - list_radii[list_index] <= bounds[query]
        stop_panel = min(panel_offsets[list_index + 1], first_panel + masks.shape[1])
        for start in range(0, member_count, TILE_ROWS):
            tile = members[start : min(start + TILE_ROWS, member_count)]
            for i in range(len(tile)):
                encode_query(queries[tile[i]], centroid, use_int8, words, codes, terms, i)
            for panel in range(max(panel_offsets[list_index], first_panel), stop_panel):
                slot, chunk = panel * PANEL_WIDTH, panels[panel : panel + 1]
                score_panels(words[: len(tile)], chunk, use_int8, scores, PANEL_WIDTH)
                for i in range(len(tile)):
                    row, query_terms, mask = scores[i * PANEL_WIDTH :], terms[3 * i :], 0
                    finalize_scores(row, PANEL_WIDTH, query_terms, use_int8, scales, norms, slot)
                    query_scale = query_terms[0] * np.float32(-0.5)
                    for j in (0, SIMD_WIDTH):
                        error = (load(scales, slot + j) + query_scale) * error_factor
                        limit = error + bounds[tile[i]]
                        mask |= compare_less_mask(load(row, j), limit * limit) << j
                    masks[tile[i], panel - first_panel] = mask


def scan_range(
    lists: InvertedLists, queries: Floats, bounds: Floats, start_panel: int, stop_panel: int
) -> Array:
    """Return a uint32 mask for each query and panel, of the slots that may be below its bound."""
    masks = np.zeros((len(queries), stop_panel - start_panel), np.uint32)
    first, last = np.searchsorted(lists.panel_offsets, [start_panel, stop_panel - 1], "right") - 1
    words = allocate_words(TILE_ROWS, queries.shape[1], lists.use_int8)
    buffers = np.empty(len(queries), np.int32), words, words.view(np.int8), masks
    fields = (lists.radii, *lists.get_kernel_arguments())
    _fill_range_masks(queries, bounds, start_panel, *fields, (first, last + 1), *buffers)
    return masks


def unpack_masks(masks: Array, panel_positions: Longs) -> tuple[Longs, Ints]:
    """Convert the result of `scan_range` to CSR offsets and the positions of each query."""
    query_indices, panels = np.nonzero(masks)
    bits = np.unpackbits(masks[query_indices, panels].view(np.uint8), bitorder="little")
    mask_indices, slots = np.divmod(np.flatnonzero(bits.view(bool)), PANEL_WIDTH)
    offsets = np.searchsorted(query_indices[mask_indices], np.arange(len(masks) + 1))
    return offsets, (panel_positions[panels][mask_indices] + slots).astype(np.int32)
