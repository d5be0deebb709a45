"""Brute force: every query is compared with every row.

`search_brute_force` and `compute_all_distances` evaluate the metric itself, in cache-sized tiles.
`scan_all_pairs` selects the top k by a faster float32 score that the caller supplies.
"""

import threading
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, invert_permutation, is_sparse
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.neighbor_lists import (
    NeighborLists,
    allocate_neighbor_lists,
    insert_neighbor,
    merge_candidates,
)
from lowdim._core.simd import (
    SIMD_WIDTH,
    SimdVector,
    compare_less_mask,
    count_trailing_zeros,
    load,
    load_masked,
)
from lowdim._core.threads import compute_block_size, run_parallel_blocks, use_serial_blas
from lowdim._core.topk import INVALID_INDEX
from lowdim.linear.blocks import transpose_block
from lowdim.linear.products import compute_squared_distances
from lowdim.metrics.vectors import euclidean
from lowdim.neighbors.dataset import IndexedDataset, Queries, merge_neighbor_lists
from lowdim.neighbors.index import Index, search_in_blocks
from lowdim.neighbors.vector_transform import fit_scaling_transform

# A chunk is the rows of one kernel call. Longer ones amortize the call, but need larger buffers.
_CHUNK_VALUES, _MIN_CHUNK_SIZE, _MAX_CHUNK_SIZE = 1 << 19, 128, 2048
_TILE_VALUES = 1 << 12  # 16 KB of float32, so that a tile stays in the L1 cache for all queries.
_BLOCK_NANOSECONDS = 1e8  # For a block of queries on one chunk, so that Ctrl-C is seen in time.


def _compute_chunk_distances(
    dataset: IndexedDataset, queries: Queries, start: int, chunk_size: int
) -> Doubles:
    """Return the distances from each query to up to `chunk_size` positions from `start`."""
    size, query_count = min(chunk_size, len(dataset) - start), len(queries)
    tile_size = size if is_sparse(dataset.values) else _TILE_VALUES // dataset.values_per_row
    tile_size = min(max(tile_size, 4), size)
    positions = np.full(size + -size % tile_size, INVALID_INDEX, np.int32)
    positions[:size] = np.arange(start, start + size)
    tiles = positions.reshape(-1, tile_size).repeat(query_count, axis=0)
    tile_queries = queries[np.arange(len(tiles)) % query_count]
    distances = dataset.compute_candidate_distances(tile_queries, tiles)
    by_query = distances.reshape(-1, query_count, tile_size).transpose(1, 0, 2)
    return by_query.reshape(query_count, -1)[:, :size]


def search_brute_force(dataset: IndexedDataset, queries: Queries, k: int) -> NeighborLists:
    """Find the true `k` nearest neighbors of each query, under any metric."""
    chunk_size = _CHUNK_VALUES // dataset.values_per_row
    chunk_size = min(max(chunk_size, _MIN_CHUNK_SIZE), _MAX_CHUNK_SIZE)

    def search_block(block: slice) -> NeighborLists:
        batch = queries[block]
        neighbors = allocate_neighbor_lists(len(batch), k)
        for start in range(0, len(dataset), chunk_size):
            distances = _compute_chunk_distances(dataset, batch, start, chunk_size)
            positions = np.arange(start, start + distances.shape[1], dtype=np.int32)
            candidates = NeighborLists(np.tile(positions, (len(batch), 1)), distances)
            merge_neighbor_lists(batch.self_indices, candidates, neighbors)
        return neighbors

    block_size = int(np.clip(2 * _BLOCK_NANOSECONDS / (chunk_size * dataset.pair_cost), 1, 32))
    return search_in_blocks(len(queries), block_size, k, search_block)


class BruteForceIndex(Index):
    """Exact search without a data structure, like faiss's `IndexFlat`."""

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return search_brute_force(self.dataset, queries, k)


class PrecomputedIndex(Index):
    """A query is its distances to the input rows. Those that a sparse query omits are infinite."""

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        if not is_sparse(queries.values):
            return search_brute_force(self.dataset, queries, k)
        matrix = queries.values
        column_positions = invert_permutation(self.dataset.ids, matrix.shape[1])

        def search_block(block: slice) -> NeighborLists:
            rows = matrix[queries.rows[block]]
            neighbors = allocate_neighbor_lists(rows.shape[0], k)
            offsets, positions = rows.indptr.astype(np.int64), column_positions[rows.indices]
            distances = np.where(positions >= 0, rows.data.astype(np.float64), np.inf)
            merge_candidates(queries.self_indices[block], offsets, positions, distances, *neighbors)
            return neighbors

        block_size = compute_block_size(self.dataset.values_per_row)
        return search_in_blocks(len(queries), block_size, k, search_block)


def compute_all_distances(
    dataset: IndexedDataset,
    queries: Queries,
    rows: Array,
    postprocess: Callable[[Doubles], Doubles],
) -> Doubles:
    """Return `postprocess` of the raw distances from each query to each of the input `rows`."""
    subset = replace(dataset, ids=rows.astype(np.int32))
    result = np.empty((len(queries), len(rows)))
    use_microkernel = dataset.metric.distance is euclidean and not is_sparse(dataset.values)
    if use_microkernel:
        sample_rows = subset.ids[:: 1 + len(rows) // 16].copy()
        transform = fit_scaling_transform(dataset.dense_values, sample_rows, False)
        vectors = transform(dataset.dense_values, subset.ids)

    def fill_block(start: int, stop: int) -> None:
        batch, distances = queries[start:stop], result[start:stop]
        if use_microkernel:
            squares = compute_squared_distances(vectors, transform(batch.dense_values, batch.rows))
            transpose_block(np.ascontiguousarray(squares), distances)
            np.sqrt(distances, out=distances)
            distances /= transform.scale
        elif dataset.metric.distance is None and is_sparse(batch.values):
            distances = batch.values[batch.rows][:, rows].toarray()
        elif len(batch):
            for column in range(0, len(rows), _MIN_CHUNK_SIZE):
                chunk = _compute_chunk_distances(subset, batch, column, _MIN_CHUNK_SIZE)
                distances[:, column : column + _MIN_CHUNK_SIZE] = chunk
        result[start:stop] = postprocess(distances)

    block_size = int(np.clip(_BLOCK_NANOSECONDS / (_MIN_CHUNK_SIZE * dataset.pair_cost), 1, 128))
    run_parallel_blocks(len(queries), block_size, fill_block, track_progress=True)
    return result


@inline_in_kernel
def load_scores(scores: Floats, start: int, count: int) -> tuple[SimdVector, int]:
    """Load a vector of `scores[:count]` from `start`, and return the mask of its valid lanes."""
    if start + SIMD_WIDTH <= count:
        return load(scores, start), (1 << SIMD_WIDTH) - 1
    return load_masked(scores, start, count - start), (1 << (count - start)) - 1


@kernel(writes="indices distances")
def _insert_lowest_scores(
    scores: Floats, rows: Ints, columns: Ints, indices: Ints, distances: Doubles
) -> None:
    for i in range(len(scores)):
        row_scores, threshold = scores[i], np.float32(distances[i, -1])
        for start in range(0, len(columns), SIMD_WIDTH):
            lanes, valid_mask = load_scores(row_scores, start, len(columns))
            # Ties are included, so that the order of the blocks does not affect the result.
            mask = ~compare_less_mask(-lanes, -threshold) & valid_mask
            while mask:
                j, mask = start + count_trailing_zeros(mask), mask & (mask - 1)
                insert_neighbor(indices[i], distances[i], rows[i], columns[j], row_scores[j])
                threshold = np.float32(distances[i, -1])


def scan_all_pairs(
    compute_scores: Callable[[Ints, Ints], Floats],
    rows: Ints,
    columns: Ints,
    k: int,
    *,
    block_size: int,
    use_symmetry: bool = False,
    accumulate: Callable[[slice, Floats], None] | None = None,
) -> Ints:
    """Return for each of `rows` the `k` other `columns` with the lowest scores.

    `rows` and `columns` are sorted, and `compute_scores` receives `block_size` of each. With
    `use_symmetry` they must be equal, and each pair is scored once. `accumulate` receives every
    block of scores with its slice of `rows`, under a lock for that slice.
    """
    neighbors = allocate_neighbor_lists(len(rows), k)
    locks = {i: threading.Lock() for i in range(0, len(rows), block_size)}
    tasks = [(i, j) for i in locks for j in range(i * use_symmetry, len(columns), block_size)]

    def merge_scores(start: int, scores: Floats, block_columns: Ints) -> None:
        block = slice(start, start + block_size)
        with locks[start]:
            if accumulate is not None:
                accumulate(block, scores)
            if k:
                _insert_lowest_scores(scores, rows[block], block_columns, *neighbors.take(block))

    def score_block(task_index: int, _: int) -> None:
        i, j = tasks[task_index]
        left, right = rows[i : i + block_size], columns[j : j + block_size]
        scores = np.ascontiguousarray(compute_scores(left, right))
        if left[0] <= right[-1] and right[0] <= left[-1]:
            scores[np.intersect1d(left, right, True, True)[1:]] = np.inf
        merge_scores(i, scores, right)
        if use_symmetry and i != j:
            transpose_block(scores, transposed := np.empty(scores.shape[::-1], np.float32))
            merge_scores(j, transposed, left)

    with use_serial_blas():
        run_parallel_blocks(len(tasks), 1, score_block)
    return neighbors.indices
