"""Exact search among sparse rows with an inverted index, as in text retrieval.

Each column has a posting list of the rows that store it. A query accumulates its overlap with every
row term at a time, and the top candidates are re-ranked by exact distance. This is unrelated to the
IVF index of dense rows.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Ints, Matrix, is_sparse, round_to_power_of_two
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists, insert_neighbor
from lowdim._core.progress import pause_progress
from lowdim._core.rng import draw_bounded_integer, hash_splitmix64
from lowdim._core.threads import compute_block_size
from lowdim.metrics import binary, elementwise, vectors
from lowdim.neighbors.brute import search_brute_force
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.index import Index, search_in_blocks

_EUCLIDEAN, _COSINE, _MANHATTAN, _JACCARD = range(4)
_SUPPORTED_DISTANCES = (vectors.euclidean, vectors.cosine, elementwise.manhattan, binary.jaccard)
# Scores in one vectorized threshold test. A longer chunk more often needs the scalar pass.
_CHUNK_SIZE = 128
# Candidates beyond `k`, for the rounding error of the sums. A query whose last candidate is not
# resolved tries the next count, and after the last falls back to brute force.
_EXTRA_CANDIDATE_COUNTS = (2, 64, 1024)
_RESOLUTION = 1e-10  # Of a query's self-overlap. Below this, a score has under 5 exact digits.
_MAX_SCALED_VALUE = 1e140  # Sums of its square fit in float64.


def _as_csr(values: Matrix) -> csr_matrix:
    assert is_sparse(values)
    return values


def estimate_sparse_query_cost(dataset: IndexedDataset) -> float:
    """Return the estimated nanoseconds for one query, or infinity for an unsupported metric."""
    if dataset.metric.distance not in _SUPPORTED_DISTANCES:
        return np.inf
    values = _as_csr(dataset.values)
    frequencies = np.unique(values.indices, return_counts=True)[1].astype(np.float64)
    return float(np.square(frequencies).sum() / values.shape[0] + len(dataset))


@inline_in_kernel
def _compute_score(metric_code: int, overlap: float, query_norm: float, row_norm: float) -> float:
    """Return a score that ranks like the metric. A norm is the overlap of a row with itself."""
    if metric_code == _JACCARD:
        return -overlap / max(query_norm + row_norm - overlap, 1.0)
    return -overlap if metric_code == _COSINE else row_norm - 2 * overlap


@kernel(writes="overlaps indices scores")
def _scan_posting_lists(
    metric_code: int,
    queries: tuple[Array, Array, Doubles],
    query_norms: Doubles,
    self_indices: Ints,
    postings: tuple[Array, Array, Doubles],
    norms: Doubles,
    overlaps: Doubles,
    indices: Ints,
    scores: Doubles,
) -> None:
    query_offsets, query_columns, query_values = queries
    posting_offsets, posting_rows, posting_values = postings
    for i in range(len(self_indices)):
        for entry in range(query_offsets[i], query_offsets[i + 1]):
            value, column = query_values[entry], query_columns[entry]
            begin, end = posting_offsets[column], posting_offsets[column + 1]
            rows, row_values = posting_rows[begin:end], posting_values[begin:end]
            if metric_code == _MANHATTAN:
                for j in range(len(rows)):
                    overlaps[np.uint32(rows[j])] += (
                        abs(value) + abs(row_values[j]) - abs(value - row_values[j])
                    ) / 2
            else:
                for j in range(len(rows)):
                    overlaps[np.uint32(rows[j])] += value * row_values[j]
        # Ties go to the row scanned first. Starting just after the query would link tied rows into
        # a cycle, so the scan starts at a pseudorandom row.
        first_row = (
            np.int64(draw_bounded_integer(hash_splitmix64(self_indices[i]), len(overlaps))[1])
            if self_indices[i] >= 0
            else 0
        )
        for range_start, range_stop in ((first_row, len(overlaps)), (0, first_row)):
            for start in range(range_start, range_stop, _CHUNK_SIZE):
                chunk = overlaps[start : min(start + _CHUNK_SIZE, range_stop)]
                chunk_norms, threshold, hit_count = norms[start:], scores[i, -1], 0
                for j in range(len(chunk)):
                    chunk[j] = _compute_score(metric_code, chunk[j], query_norms[i], chunk_norms[j])
                    hit_count += chunk[j] < threshold
                for j in range(len(chunk) if hit_count else 0):
                    if chunk[j] < threshold:
                        position = np.int32(start + j)
                        insert_neighbor(indices[i], scores[i], self_indices[i], position, chunk[j])
                        threshold = scores[i, -1]
                for j in range(len(chunk)):
                    chunk[j] = 0


def _find_column_offsets(values: csr_matrix, metric_code: int) -> csr_matrix:
    """Return, as one row, the first row's values in the columns that every row stores.

    Subtracting it changes no distance, and avoids cancellation in a column such as a timestamp.
    """
    offsets = csr_matrix(values[:1], dtype=np.float64, copy=True)
    columns, counts = np.unique(values.indices, return_counts=True)
    is_full = np.isin(offsets.indices, columns[counts == values.shape[0]])
    offsets.data *= is_full & (metric_code in (_EUCLIDEAN, _MANHATTAN))
    offsets.eliminate_zeros()
    return offsets


class SparseInvertedIndex(Index):
    """The search time is proportional to the number of pairs of entries that share a column."""

    def __init__(self, dataset: IndexedDataset) -> None:
        super().__init__(dataset)
        values = _as_csr(dataset.values)
        self._metric_code = _SUPPORTED_DISTANCES.index(dataset.metric.distance)
        self._column_offsets = _find_column_offsets(values, self._metric_code)
        magnitudes = np.abs(values.data[:: 1 + values.nnz // 1000])
        needs_scaling = len(magnitudes) and self._metric_code != _JACCARD
        self._scale = round_to_power_of_two(np.median(magnitudes)) if needs_scaling else 1.0
        rows, self._norms = self._standardize_rows(values[dataset.ids])
        self._postings = rows.tocsc()

    def _standardize_rows(self, rows: csr_matrix) -> tuple[csr_matrix, Doubles]:
        """Scale `rows` so that squares cannot overflow, and return each one's self-overlap too."""
        row_count = rows.shape[0]
        if self._column_offsets.nnz:
            rows = rows - self._column_offsets[np.zeros(row_count, np.int32)]
        entry_rows = np.repeat(np.arange(row_count), np.diff(rows.indptr))
        values = rows.data.astype(np.float64)
        if self._metric_code == _COSINE:
            max_magnitudes = np.zeros(row_count)
            np.maximum.at(max_magnitudes, entry_rows, np.abs(values))
            values /= max_magnitudes[entry_rows]
            values /= np.sqrt(np.bincount(entry_rows, values**2))[entry_rows]
        else:
            with np.errstate(over="ignore"):
                values = np.clip(values / self._scale, -_MAX_SCALED_VALUE, _MAX_SCALED_VALUE)
        terms = np.abs(values) if self._metric_code == _MANHATTAN else values**2
        norms = np.bincount(entry_rows, terms, row_count).astype(np.float64)
        return csr_matrix((values, rows.indices, rows.indptr), rows.shape), norms

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        work_per_query = len(self.dataset) + self._postings.nnz // 16
        block_size = min(compute_block_size(work_per_query, 1 << 25), 512)
        return search_in_blocks(
            len(queries), block_size, k, lambda block: self._search_block(queries[block], k)
        )

    def _search_block(self, queries: Queries, k: int) -> NeighborLists:
        postings = (self._postings.indptr, self._postings.indices, self._postings.data)
        # Two zero rows have no overlap but are at distance 0, so one is always a candidate.
        zero_row = np.flatnonzero(self._norms == 0)[:1].astype(np.int32)
        neighbors, pending = allocate_neighbor_lists(len(queries), k), np.arange(len(queries))
        for extra_count in _EXTRA_CANDIDATE_COUNTS:
            batch = queries[pending]
            rows, norms = self._standardize_rows(_as_csr(batch.values)[batch.rows])
            top_k = allocate_neighbor_lists(len(batch), k + extra_count)
            query_arrays = (rows.indptr, rows.indices, rows.data), norms, batch.self_indices
            overlaps = np.zeros(len(self._norms))
            _scan_posting_lists(
                self._metric_code, *query_arrays, postings, self._norms, overlaps, *top_k
            )
            candidates = np.hstack([top_k.indices, np.tile(zero_row, (len(batch), 1))])
            neighbors.put(pending, self.dataset.rerank_candidates(batch, candidates, k))
            pending = pending[top_k.distances[:, -1] + norms < _RESOLUTION * norms]
            if self._metric_code == _JACCARD or not len(pending):  # Jaccard's counts are exact.
                return neighbors
        with pause_progress():
            neighbors.put(pending, search_brute_force(self.dataset, queries[pending], k))
        return neighbors
