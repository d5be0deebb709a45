"""Scan a single list of centroids, and extract each query's nearest ones in ascending order.

Most queries stop after a fraction of `n_probe` lists, so a full top-k selection would be wasted.
This is a two-level tournament instead: each SIMD lane of a group of vectors keeps its minimum, and
extracting a centroid rescans only its lane.
"""

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.microkernels import PANEL_WIDTH, TILE_ROWS
from lowdim._core.simd import (
    SIMD_WIDTH,
    allocate_scratch,
    compare_less_mask,
    count_trailing_zeros,
    load,
    reduce_max,
    splat,
    store,
)
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.topk import INVALID_INDEX, pack_entry
from lowdim.neighbors.ivf.lists import (
    TILE_TERM_COUNT,
    InvertedLists,
    allocate_words,
    encode_query,
    finalize_scores,
    score_panels,
)
from lowdim.neighbors.ivf.params import ProbeLimits, is_probed

_GROUP_SIZE = SIMD_WIDTH * SIMD_WIDTH  # A lane of a group then holds 16 scores.
_BLOCK_WORK = 1 << 27  # Words in a block of queries: a few milliseconds.


@inline_in_kernel
def _fill_lane_minima(scores: Floats, biases: Floats, minima: Floats) -> None:
    """Add `biases` to `scores`, and store the minimum of each lane of each group."""
    for start in range(0, len(scores), _GROUP_SIZE):
        lanes = splat(np.inf)
        for offset in range(start, min(start + _GROUP_SIZE, len(scores)), SIMD_WIDTH):
            biased = load(scores, offset) + load(biases, offset)
            store(scores, offset, biased)
            lanes = min(biased, lanes)
        store(minima, start // SIMD_WIDTH, lanes)


@inline_in_kernel
def _extract_minimum(scores: Floats, minima: Floats) -> tuple[float, int]:
    """Return the lowest score and its index, and replace it by infinity. NaN is ignored."""
    lanes = load(minima, 0)
    for offset in range(SIMD_WIDTH, len(minima), SIMD_WIDTH):
        lanes = min(load(minima, offset), lanes)
    score, slot = -reduce_max(-lanes), 0
    for offset in range(0, len(minima), SIMD_WIDTH):
        lane = count_trailing_zeros(~compare_less_mask(splat(score), load(minima, offset)))
        slot = offset + lane if lane < SIMD_WIDTH else slot
    index = start = slot // SIMD_WIDTH * _GROUP_SIZE + slot % SIMD_WIDTH
    lowest = second = np.float32(np.inf)
    for j in range(start, min(start + _GROUP_SIZE, len(scores)), SIMD_WIDTH):
        value = scores[np.uint64(j)]
        index, higher = j if value == score else index, lowest if lowest > value else value
        second, lowest = higher if higher < second else second, value if value < lowest else lowest
    scores[np.uint64(index)], minima[np.uint64(slot)] = np.inf, second
    return score, index


@kernel(writes="words codes scores minima out")
def _scan_centroids(
    queries: Floats,
    center: Floats,
    use_int8: bool,
    panels: Floats,
    scales: Floats,
    norms: Floats,
    limits: ProbeLimits,
    can_stop: Array,
    biases: Floats,
    words: Floats,
    codes: Array,
    scores: Floats,
    minima: Floats,
    out: Doubles,
) -> None:
    terms, n_probe = allocate_scratch(TILE_TERM_COUNT), out.shape[1]
    for start in range(0, len(queries), TILE_ROWS):
        query_count = min(TILE_ROWS, len(queries) - start)
        for i in range(query_count):
            encode_query(queries[start + i], center, use_int8, words, codes, terms, i)
        score_panels(words[:query_count], panels, use_int8, scores, scores.shape[1])
        for i in range(query_count):
            row, entries = scores[i, : len(norms)], out[start + i]
            finalize_scores(row, len(row), terms[3 * i :], use_int8, scales, norms, 0)
            _fill_lane_minima(row, biases, minima)
            first_score, first_index = np.float32(0), 0
            for rank in range(n_probe):
                score, index = _extract_minimum(row, minima)
                if rank == 0:
                    first_score, first_index = np.float32(score), index
                entries[rank] = pack_entry(score, index)
                if can_stop[first_index] and not is_probed(score, first_score, rank, limits):
                    entries[rank:] = pack_entry(score, np.uint32(INVALID_INDEX))
                    break


def scan_centroids(
    centroids: InvertedLists,
    queries: Floats,
    n_probe: int,
    limits: ProbeLimits,
    can_stop: Array,
    biases: Floats,
) -> Doubles:
    """Return the sorted top-k entries of each query's `n_probe` nearest `centroids`.

    `biases` are added to their scores. If `can_stop` is true for the nearest, the first centroid
    beyond `limits` and all later ones are `INVALID_INDEX`, with that centroid's score.
    """
    out, slot_count = np.empty((len(queries), n_probe)), len(centroids.panels) * PANEL_WIDTH
    center, padded_biases = centroids.centroids[0], np.zeros(slot_count, np.float32)
    padded_biases[: len(biases)] = biases
    packed = centroids.use_int8, centroids.panels, centroids.quantization_scales, centroids.norms

    def scan_block(start: int, stop: int) -> None:
        words = allocate_words(TILE_ROWS, len(center), centroids.use_int8)
        scores = np.empty((TILE_ROWS, slot_count + SIMD_WIDTH), np.float32)
        minima = np.empty(-(-slot_count // _GROUP_SIZE) * SIMD_WIDTH, np.float32)
        arguments = (
            *packed,
            limits,
            can_stop,
            padded_biases,
            words,
            words.view(np.int8),
            scores,
            minima,
            out[start:stop],
        )
        _scan_centroids(queries[start:stop], center, *arguments)

    work_per_query = slot_count * (centroids.code_word_count + 8)
    run_parallel_blocks(len(queries), compute_block_size(work_per_query, _BLOCK_WORK), scan_block)
    return out
