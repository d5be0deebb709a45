"""Inverted lists with 8-bit scalar quantization, and the scan that selects a query's top k.

A vector is stored as float32, or as one int8 code for each coordinate of its residual from the
centroid of its list. Codes are scored up to four times as fast. Each vector has its own
quantization scale, so its error is small relative to its residual, wherever the list lies.

Queries are grouped by list, so that a register tile scores several queries against one panel.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import (
    Array,
    Doubles,
    Floats,
    Ints,
    Longs,
    allocate_aligned_zeros,
    compute_prefix_sum,
)
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.memmap import allocate_temporary_array, estimate_allocation_size
from lowdim._core.memory import try_allocate_optional
from lowdim._core.microkernels import (
    INT8_LIMIT,
    PANEL_WIDTH,
    TILE_ROWS,
    compute_int8_product_tile,
    compute_squared_distance_tile,
    convert_int8_products,
    get_max_code_norm,
)
from lowdim._core.simd import (
    SIMD_WIDTH,
    SimdVector,
    allocate_scratch,
    load,
    prefetch_row,
    reduce_max,
    reduce_sum,
    splat,
    store,
)
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.topk import TopKBuffers, allocate_topk_buffers, push_candidates
from lowdim.linear.kmeans import compute_cluster_means
from lowdim.metrics.vectors import euclidean
from lowdim.neighbors.vector_transform import TransformedVectors

# Panels scored before top-k selection. More give a tighter first threshold, but the scores of a
# tile should stay in the L1 cache.
_CHUNK_PANELS = 24
# Padded, so that the rows of a tile map to different cache sets.
_SCORE_STRIDE = _CHUNK_PANELS * PANEL_WIDTH + SIMD_WIDTH
_TILE_SCORE_COUNT = TILE_ROWS * _SCORE_STRIDE
TILE_TERM_COUNT = TILE_ROWS * 3  # Each query's scale, squared norm and bias.
_NEGLIGIBLE_BYTES = 1 << 20  # Smaller panels take less time to fill than a memory check does.


@inline_in_kernel
def _encode_vector(
    vector: Floats, centroid: Floats, use_int8: bool, words: Floats, codes: Array, bias: SimdVector
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Copy `vector` to `words`, or quantize its residual and add `bias` into their view `codes`.

    Return the quantization scale, the squared norm of the decoded residual, and the codes' sum.
    """
    if not use_int8:
        for j in range(len(words)):
            words[j] = vector[j]
        return np.float32(0), np.float32(0), np.float32(0)
    max_magnitudes = squares = splat(1e-30)
    for j in range(0, len(vector), SIMD_WIDTH):
        residual = load(vector, j) - load(centroid, j)
        max_magnitudes, squares = max(max_magnitudes, abs(residual)), squares + residual * residual
    scale = max(
        reduce_max(max_magnitudes) * np.float32(1 / INT8_LIMIT),
        np.sqrt(reduce_sum(squares)) * np.float32(1.01 / get_max_code_norm()),
    )
    while True:  # Rounding can raise the norm of the codes above the maximum.
        squares = sums = splat(0)
        for j in range(0, len(vector), SIMD_WIDTH):
            code = round((load(vector, j) - load(centroid, j)) * (np.float32(1) / scale))
            squares += code * code
            sums += code
            store(codes, j, code + bias)
        if reduce_sum(squares) <= get_max_code_norm() * get_max_code_norm():
            squared_norm = np.float32(reduce_sum(squares) * scale * scale)
            return np.float32(scale), squared_norm, reduce_sum(sums)
        scale *= np.float32(1.03)


@kernel(writes="panels scales norms radii variances words codes")
def _pack_lists(
    start: int,
    stop: int,
    vectors: Floats,
    centroids: Floats,
    row_offsets: Longs,
    panel_offsets: Longs,
    use_int8: bool,
    panels: Floats,
    scales: Floats,
    norms: Floats,
    radii: Floats,
    variances: Floats,
    words: Floats,
    codes: Array,
) -> None:
    for list_index in range(start, stop):
        radii[list_index] = variances[list_index] = 0
        centroid, size = (
            centroids[list_index],
            row_offsets[list_index + 1] - row_offsets[list_index],
        )
        for member in range(size):
            vector = vectors[row_offsets[list_index] - row_offsets[start] + member]
            distance = euclidean(vector, centroid, scales)
            radii[list_index] = max(radii[list_index], distance)
            variances[list_index] += distance * distance / size
            scale, norm, _ = _encode_vector(
                vector, centroid, use_int8, words[0], codes[0], np.float32(INT8_LIMIT)
            )
            slot = panel_offsets[list_index] * PANEL_WIDTH + member
            scales[slot], norms[slot] = scale, norm
            panel = panels[slot // PANEL_WIDTH]
            for j in range(len(panel)):
                panel[j, slot % PANEL_WIDTH] = words[0, j]


@inline_in_kernel
def encode_query(
    query: Floats,
    centroid: Floats,
    use_int8: bool,
    words: Floats,
    codes: Array,
    terms: Floats,
    tile_row: int,
) -> None:
    """Fill `tile_row` of `words` and its three `terms`, for a scan of the list of `centroid`."""
    scale, norm, code_sum = _encode_vector(
        query, centroid, use_int8, words[tile_row], codes[tile_row], np.float32(0)
    )
    terms[3 * tile_row] = np.float32(-2) * scale
    terms[3 * tile_row + 1] = norm
    terms[3 * tile_row + 2] = code_sum * np.float32(INT8_LIMIT)


@inline_in_kernel
def score_panels(words: Floats, panels: Floats, use_int8: bool, out: Floats, stride: int) -> None:
    """Write the tile results of query `i` in `words` to `out`, from the offset `i * stride`."""
    for j in range(len(panels)):
        if use_int8:
            compute_int8_product_tile(words, 0, panels[j], out, j * PANEL_WIDTH, stride)
        else:
            compute_squared_distance_tile(words, 0, panels[j], out, j * PANEL_WIDTH, stride)


@inline_in_kernel
def finalize_scores(
    scores: Floats,
    count: int,
    query_terms: Floats,
    use_int8: bool,
    scales: Floats,
    norms: Floats,
    slot: int,
) -> SimdVector:
    """Convert a query's tile results for the vectors from `slot` on into squared distances.

    Return a lower bound on them.
    """
    query_scale, query_norm, bias = query_terms[0], query_terms[1], query_terms[2]
    if not use_int8:  # This only masks the padding, which is in the last panel.
        for j in range(count - PANEL_WIDTH, count, SIMD_WIDTH):
            store(scores, j, load(scores, j) + load(norms, slot + j))
        return np.float32(-np.inf)
    minima = splat(np.inf)
    for start in range(0, count, PANEL_WIDTH):
        for j in (start, start + SIMD_WIDTH):
            product = convert_int8_products(load(scores, j), bias) * load(scales, slot + j)
            squares = product * query_scale + query_norm + load(norms, slot + j)
            store(scores, j, squares)
            minima = min(squares, minima)
    return -reduce_max(-minima)


@kernel(writes="top_k heads links words codes")
def _scan_lists(
    queries: Floats,
    probe_lists: Ints,
    centroids: Floats,
    row_offsets: Longs,
    panel_offsets: Longs,
    use_int8: bool,
    panels: Floats,
    scales: Floats,
    norms: Floats,
    k: int,
    top_k: TopKBuffers,
    heads: Ints,
    links: Ints,
    words: Floats,
    codes: Array,
) -> None:
    # Bucket the (query, probe) requests by list, in linked lists. First probes have separate
    # buckets, which are scanned first, to tighten the top-k thresholds early.
    list_count, n_probe = len(centroids), probe_lists.shape[1]
    for query in range(len(probe_lists)):
        for probe in range(n_probe):
            if probe_lists[query, probe] < 0:
                break
            bucket = probe_lists[query, probe] + (list_count if probe else 0)
            links[TILE_ROWS + query * n_probe + probe] = heads[bucket]
            heads[bucket] = query * n_probe + probe
    scores, terms = allocate_scratch(_TILE_SCORE_COUNT), allocate_scratch(TILE_TERM_COUNT)
    for bucket in range(2 * list_count):
        list_index, request = bucket % list_count, heads[bucket]
        centroid = centroids[list_index]
        while request >= 0:
            query_count = 0
            while request >= 0 and query_count < TILE_ROWS:
                query = links[query_count] = int(np.uint32(request) // np.uint32(n_probe))
                encode_query(queries[query], centroid, use_int8, words, codes, terms, query_count)
                request = links[TILE_ROWS + request]
                query_count += 1
            next_request = request
            for _ in range(TILE_ROWS):
                if next_request >= 0:
                    prefetch_row(queries[np.uint32(next_request) // np.uint32(n_probe)])
                    next_request = links[TILE_ROWS + next_request]
            first_panel, stop_panel = panel_offsets[list_index], panel_offsets[list_index + 1]
            for start in range(first_panel, stop_panel, _CHUNK_PANELS):
                panel_count = min(_CHUNK_PANELS, stop_panel - start)
                chunk = panels[start : start + panel_count]
                score_panels(words[:query_count], chunk, use_int8, scores, _SCORE_STRIDE)
                position = row_offsets[list_index] + (start - first_panel) * PANEL_WIDTH
                count, slot = panel_count * PANEL_WIDTH, start * PANEL_WIDTH
                for i in range(query_count):
                    row = scores[i * _SCORE_STRIDE :]
                    query, query_terms = links[i], terms[3 * i :]
                    low = finalize_scores(row, count, query_terms, use_int8, scales, norms, slot)
                    if low < top_k.limits[query]:
                        push_candidates(top_k, query, k, row, count, position)


def allocate_words(count: int, dimension: int, use_int8: bool) -> Floats:
    return allocate_aligned_zeros(count, dimension // (4 if use_int8 else 1))


@dataclass(frozen=True)
class InvertedLists:
    """List `i` holds the positions `row_offsets[i]:row_offsets[i + 1]`, padded to full panels.

    `quantization_scales` and the squared residual `norms` have one entry for each panel slot. Both
    are zero without `use_int8`, and a padding slot has a norm of NaN. `radii` are the maximum
    distances from each centroid to the vectors of its list, and `variances` their mean squares.
    """

    centroids: Floats
    row_offsets: Longs
    panel_offsets: Longs
    use_int8: bool
    panels: Floats
    quantization_scales: Floats
    norms: Floats
    radii: Floats
    variances: Floats

    def __len__(self) -> int:
        return len(self.centroids)

    @property
    def sizes(self) -> Longs:
        """The number of vectors in each list."""
        return np.diff(self.row_offsets)

    @property
    def code_word_count(self) -> int:
        """The number of 32-bit words in a stored vector, which is the unit of scan cost."""
        return int(self.panels.shape[1])

    def compute_panel_positions(self) -> Longs:
        """Return the position of each panel's first vector, followed by the number of vectors."""
        padding = self.panel_offsets * PANEL_WIDTH - self.row_offsets
        repeats = np.append(np.diff(self.panel_offsets), 1)
        return np.arange(len(self.panels) + 1) * PANEL_WIDTH - np.repeat(padding, repeats)

    def get_kernel_arguments(self) -> tuple[Floats, Longs, Longs, bool, Floats, Floats, Floats]:
        """Return the fields that the packing and scanning kernels share."""
        return (
            self.centroids,
            self.row_offsets,
            self.panel_offsets,
            self.use_int8,
            self.panels,
            self.quantization_scales,
            self.norms,
        )

    def scan_top_k(self, queries: Floats, k: int, probe_lists: Ints | None = None) -> Doubles:
        """Return each query's sorted top-`k` entries from its `probe_lists`, by default all lists.

        A row of `probe_lists` ends at its first -1. An entry packs a position and a score, which
        estimates the squared distance (see `lowdim._core.topk`).
        """
        if probe_lists is None:
            probe_lists = np.tile(np.arange(len(self), dtype=np.int32), (len(queries), 1))
        top_k = allocate_topk_buffers(len(queries), k)
        heads = np.full(2 * len(self), -1, np.int32)
        links = np.empty(TILE_ROWS + probe_lists.size, np.int32)  # Starts with a tile's queries.
        words = allocate_words(TILE_ROWS, self.centroids.shape[1], self.use_int8)
        buffers = (top_k, heads, links, words, words.view(np.int8))
        probe_lists = np.ascontiguousarray(probe_lists)
        _scan_lists(queries, probe_lists, *self.get_kernel_arguments(), k, *buffers)
        return top_k.sort_top_k(k)

    def scan_in_parallel(self, queries: Floats, k: int, probe_lists: Ints) -> Doubles:
        """Run `scan_top_k` on blocks of the queries in parallel."""
        scanned_rows = int(self.row_offsets[-1]) * probe_lists.shape[1] // len(self)
        work_per_query = scanned_rows * (self.code_word_count + 8)
        block_size = min(compute_block_size(work_per_query, 1 << 28), 2048)
        results: dict[int, Doubles] = {}

        def scan_block(start: int, stop: int) -> None:
            results[start] = self.scan_top_k(queries[start:stop], k, probe_lists[start:stop])

        run_parallel_blocks(len(queries), block_size, scan_block)
        return np.concatenate([results[start] for start in sorted(results)])


def _allocate_panels(
    vectors: Floats | TransformedVectors, panel_count: int, use_int8: bool
) -> Floats:
    """Allocate in memory, or in a temporary file if `estimate_index_memory` did not count them."""
    dimension = unpadded_dimension = vectors.shape[1]
    source = vectors.values if isinstance(vectors, TransformedVectors) else None
    if source is not None:
        unpadded_dimension = min(dimension, source.shape[1])
    word_count = -(-unpadded_dimension // 4) if use_int8 else unpadded_dimension
    shape = (panel_count, word_count, PANEL_WIDTH)
    byte_count = 4 * math.prod(shape)
    is_counted = use_int8 or dimension <= SIMD_WIDTH or byte_count <= _NEGLIGIBLE_BYTES
    if is_counted and estimate_allocation_size(source, byte_count):
        return allocate_aligned_zeros(*shape)
    panels = try_allocate_optional(byte_count, lambda: allocate_aligned_zeros(*shape))
    return allocate_temporary_array(shape, np.float32) if panels is None else panels


def _fill_list_means(
    vectors: Floats | TransformedVectors,
    sizes: Array,
    means: Floats,
    visit_block: Callable[[int, int, Floats], None],
) -> None:
    """Fill `means` by blocks of lists, then pass each range and its vectors to `visit_block`."""
    row_offsets = compute_prefix_sum(sizes)

    def fill_block(start: int, stop: int) -> None:
        members = vectors[row_offsets[start] : row_offsets[stop]]
        labels = np.repeat(np.arange(stop - start, dtype=np.int32), sizes[start:stop])
        means[start:stop] = compute_cluster_means(members, labels, sizes[start:stop])
        visit_block(start, stop, members)

    block_size = max(1, (1 << 18) * len(sizes) // math.prod(vectors.shape))
    run_parallel_blocks(len(sizes), block_size, fill_block)


def compute_list_means(vectors: TransformedVectors, sizes: Array) -> Floats:
    """Return the means of consecutive ranges of `sizes` vectors."""
    means = np.empty((len(sizes), vectors.shape[1]), np.float32)
    _fill_list_means(vectors, sizes, means, lambda *_: None)
    return means


def build_inverted_lists(
    vectors: Floats | TransformedVectors, sizes: Array, use_int8: bool = False
) -> InvertedLists:
    """Store consecutive ranges of `sizes` vectors as lists, whose centroids are their means."""
    dimension, row_offsets = vectors.shape[1], compute_prefix_sum(sizes)
    panel_offsets = compute_prefix_sum(-(-sizes // PANEL_WIDTH))
    slot_count = panel_offsets[-1] * PANEL_WIDTH
    lists = InvertedLists(
        centroids=np.empty((len(sizes), dimension), np.float32),
        row_offsets=row_offsets,
        panel_offsets=panel_offsets,
        use_int8=use_int8,
        panels=_allocate_panels(vectors, panel_offsets[-1], use_int8),
        quantization_scales=np.zeros(slot_count, np.float32),
        norms=np.full(slot_count, np.nan, np.float32),  # NaN is below no top-k threshold.
        radii=np.empty(len(sizes), np.float32),
        variances=np.empty(len(sizes), np.float32),
    )

    def pack_block(start: int, stop: int, members: Floats) -> None:
        words = allocate_words(1, dimension, use_int8)
        buffers = (lists.radii, lists.variances, words, words.view(np.int8))
        _pack_lists(start, stop, members, *lists.get_kernel_arguments(), *buffers)

    _fill_list_means(vectors, sizes, lists.centroids, pack_block)
    return lists


def build_single_list(
    vectors: Floats | TransformedVectors, use_int8: bool = False
) -> InvertedLists:
    """Store all `vectors` in one list, for an exhaustive scan."""
    return build_inverted_lists(vectors, np.array([len(vectors)]), use_int8)
