"""A dataset with its transformed vectors in inverted lists, and exact range search among them.

The IVF index and the kd-tree each hold one. PCA can only shorten a distance, so a `range_scan` of
the vectors finds every row within a radius.
"""

import math
import threading
from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.microkernels import PANEL_WIDTH
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists, merge_candidates
from lowdim._core.progress import report_progress
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.linear.products import compute_squared_distances
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.ivf.lists import InvertedLists, build_single_list
from lowdim.neighbors.ivf.range_scan import LOWER_BOUND_FACTOR, scan_range, unpack_masks
from lowdim.neighbors.memory_estimates import compute_query_block_size
from lowdim.neighbors.vector_transform import TransformedVectors, compute_rounding_bounds

# Queries in one pass over the rows. More amortize the pass, but together they prune fewer lists.
_EXACT_BATCH_SIZE = 256
# In scanned words: the time of a block's Python code, and the most that keeps Ctrl-C responsive.
_BLOCK_OVERHEAD, _MAX_BLOCK_WORK = 1 << 22, 1 << 32
_MIN_BLOCK_SIZE, _MAX_BLOCK_COUNT = 128, 16  # Smaller blocks fill the tiles of fewer lists.
_UPPER_BOUND_FACTOR = 1.001  # Keeps a radius valid under rounding, and admits hardly any more rows.
# If quantization error admits more of the pairs, as in thousands of dimensions, a float32 scan is
# faster than their exact distances.
_MAX_CANDIDATE_FRACTION = 0.2


class VectorStore:
    """`dataset`, `vectors` and `lists` all number the rows by the same positions."""

    def __init__(
        self, dataset: IndexedDataset, vectors: TransformedVectors, lists: InvertedLists
    ) -> None:
        self.dataset, self.vectors, self.lists = dataset, vectors, lists
        self.transform = vectors.transform

    def transform_queries(self, queries: Queries) -> TransformedVectors:
        """Return the vectors of `queries`, which are computed on access."""
        return TransformedVectors(self.transform, queries.dense_values, queries.rows)

    def release_cached_vectors(self) -> None:
        """Compute `vectors` on access from now on."""
        self.vectors = TransformedVectors(self.transform, self.vectors.values, self.dataset.ids)

    def compute_scan_block_size(
        self, query_count: int, k: int, rerank_count: int, n_probe: int
    ) -> int:
        """Return the queries in one block of a scan, bounded by time, load balance and memory."""
        row_count = len(self.dataset)
        scanned_rows = n_probe * row_count // len(self.lists) or row_count
        work = scanned_rows * (self.lists.code_word_count + 8)
        work += rerank_count * 8 * self.dataset.values_per_row
        # This count balances the overhead of each block against the idle time after the last one.
        # A power of two divides evenly among threads.
        block_count = min(
            max(math.isqrt(work * query_count // _BLOCK_OVERHEAD), 1), _MAX_BLOCK_COUNT
        )
        block_count = 1 << block_count.bit_length() - 1
        max_size = compute_query_block_size(self.transform.dimension)
        return min(
            compute_block_size(work, _MAX_BLOCK_WORK),
            max(-(-query_count // block_count), _MIN_BLOCK_SIZE),
            max_size,
            compute_block_size(rerank_count + n_probe, max_size * (2 * k + 64)),
        )

    def find_rows_within(self, center: Floats, radius: float) -> tuple[Array, Floats]:
        """Return the positions whose vectors are within `radius` of `center`, and the distances."""
        lists = self.lists
        centroid_distances = np.sqrt(compute_squared_distances(lists.centroids, center)[:, 0])
        lower_bounds = centroid_distances * LOWER_BOUND_FACTOR - lists.radii
        list_indices = np.flatnonzero(lower_bounds <= radius)
        ranges = [np.arange(*lists.row_offsets[i : i + 2]) for i in list_indices]
        squares = [compute_squared_distances(self.vectors[rows], center)[:, 0] for rows in ranges]
        distances = np.sqrt(np.concatenate(squares))
        return np.concatenate(ranges)[distances <= radius], distances[distances <= radius]

    def search_exact(
        self,
        queries: Queries,
        k: int,
        radii: Doubles | None,
        search_approximate: Callable[[Queries, int], NeighborLists],
    ) -> NeighborLists:
        """Find the true `k` nearest within `radii`, by default those of `search_approximate`."""
        neighbors = allocate_neighbor_lists(len(queries), k)
        if k:
            radii = search_approximate(queries, k).distances[:, -1] if radii is None else radii
            for start in range(0, len(queries), _EXACT_BATCH_SIZE):
                batch = slice(start, start + _EXACT_BATCH_SIZE)
                self._merge_rows_within(queries[batch], radii[batch], neighbors.take(batch))
                report_progress(start / len(queries))
        return neighbors

    def _merge_rows_within(
        self, queries: Queries, radii: Doubles, neighbors: NeighborLists
    ) -> None:
        """Merge into `neighbors` every row that may be within a query's radius."""
        lists, lock = self.lists, threading.Lock()
        query_vectors = self.transform(queries.dense_values, queries.rows)
        radii = np.minimum(self.transform.convert_distances(radii), 1e18) * _UPPER_BOUND_FACTOR
        bounds = (radii + compute_rounding_bounds(query_vectors)).astype(np.float32)
        panel_positions = lists.compute_panel_positions()

        def search_panels(start: int, stop: int) -> None:
            masks = scan_range(lists, query_vectors, bounds, start, stop)
            positions = panel_positions[start:stop]
            candidate_fraction = np.bitwise_count(masks).mean() / PANEL_WIDTH
            if lists.use_int8 and candidate_fraction > _MAX_CANDIDATE_FRACTION:
                chunk = build_single_list(self.vectors[positions[0] : panel_positions[stop]])
                masks = scan_range(chunk, query_vectors, bounds, 0, len(chunk.panels))
                positions = positions[0] + chunk.compute_panel_positions()
            offsets, candidates = unpack_masks(masks, positions)
            distances = self.dataset.compute_distances(queries, offsets, candidates)
            with lock:
                merge_candidates(queries.self_indices, offsets, candidates, distances, *neighbors)

        block_size = compute_query_block_size(self.transform.dimension) // PANEL_WIDTH
        run_parallel_blocks(len(lists.panels), block_size, search_panels)
