"""Upper bounds on the memory of a search, excluding the input matrix, and its block sizes."""

import numpy as np

from lowdim._core.arrays import Matrix, is_sparse
from lowdim._core.input_rows import estimate_copy_size
from lowdim._core.memmap import estimate_allocation_size
from lowdim._core.threads import compute_block_size, get_thread_count
from lowdim.metrics.metric import Metric
from lowdim.neighbors.local_join import LOCAL_JOIN_NEIGHBOR_COUNTS

_BATCH_BYTES = 1 << 27  # Larger batches of queries share more inverted lists, but use more memory.
_FIXED_OVERHEAD_BYTES = 1 << 23  # A margin for the allocations that do not grow with the input.
_INDEXING_BYTES_PER_ROW = 72  # Its hash, its duplicate group, and its index in each permutation.
_KD_TREE_BYTES_PER_ROW = 96  # Sorting a kd-tree takes up to 16 float32 columns, keys and indices.
_PADDING_FACTOR = 1.15  # Each inverted list is padded to full panels: on average by 16 of 128 rows.


def compute_query_block_size(dimension: int) -> int:
    """Return the maximum number of query vectors that a thread processes at a time."""
    return min(4096, max(128, compute_block_size(dimension, 1 << 22)))


def compute_query_batch_size(values: Matrix, k: int) -> int:
    """Return the number of queries in one batch of a search among `values`."""
    return max(256, _BATCH_BYTES // _estimate_bytes_per_query(values, k))


def _estimate_bytes_per_query(values: Matrix, k: int) -> int:
    values_per_row = values.nnz // values.shape[0] if is_sparse(values) else values.shape[1]
    return int(16 * values_per_row + 48 * k + 128)


def _estimate_scratch_memory(X: Matrix, k: int) -> int:
    """Return the bytes that all threads need for their current blocks of `X`."""
    row_count, column_count = X.shape
    dimension = 16 if is_sparse(X) else column_count
    active_row_count = min(row_count, get_thread_count() * compute_query_block_size(dimension))
    byte_count = active_row_count * (12 * dimension + 100 * k + 3000)
    if is_sparse(X):  # The buffers of `compute_pair_distances`, for blocks of at least 8 rows.
        active_thread_count = min(get_thread_count(), -(-row_count // 8))
        byte_count += active_thread_count * (4 * column_count + 24 * min(column_count, 2 * X.nnz))
    return int(byte_count)


def estimate_index_memory(X: Matrix, copy: bool, k: int) -> int:
    """Return the bytes that stay allocated after a search, plus the scratch space of any stage."""
    row_count, column_count = X.shape
    storage_bytes: float
    if is_sparse(X):  # An inverted index also has an offset for each column.
        storage_bytes = 12 * X.nnz + 4 * column_count
    else:  # One int8 code for each column, or one float32 for each of up to 16.
        code_size = max(column_count, min(4 * column_count, 64))
        code_bytes = estimate_allocation_size(X, row_count * code_size)
        pca_sample_bytes = 16 * min(row_count, 1800) * column_count
        storage_bytes = _PADDING_FACTOR * (code_bytes + 8 * row_count) + pca_sample_bytes
    return int(
        estimate_copy_size(X, copy)
        + storage_bytes
        + _INDEXING_BYTES_PER_ROW * row_count
        + _estimate_scratch_memory(X, k)
        + _FIXED_OVERHEAD_BYTES
    )


def estimate_metric_memory(metric: Metric, values: Matrix) -> int:
    """Return the bytes of a metric's preprocessed rows, and of its dense copies of sparse rows."""
    if is_sparse(values):
        preprocessed_bytes = 0 if metric.preprocess is None else 20 * values.nnz
        buffer_bytes = 24 * values.shape[1] if metric.sparse_layout == "dense" else 0
        return int(preprocessed_bytes + get_thread_count() * buffer_bytes)
    if metric.preprocess is None:
        return 0
    row_bytes = np.asarray(metric.preprocess(values[:1])).nbytes
    return estimate_allocation_size(values, len(values) * row_bytes)


def estimate_peak_search_memory(X: Matrix, copy: bool, k: int) -> int:
    """Return the peak bytes of building an index of `X` and searching it for its own rows."""
    join_bytes_per_row = 20 * k + 64 if k - 1 in LOCAL_JOIN_NEIGHBOR_COUNTS else 32
    build_bytes = 36 * X.nnz if is_sparse(X) else 0
    bytes_per_row = max(12 * k + join_bytes_per_row, _KD_TREE_BYTES_PER_ROW)
    return int(estimate_index_memory(X, copy, k) + build_bytes + X.shape[0] * bytes_per_row)


def estimate_query_memory(queries: Matrix, values: Matrix, k: int, bytes_per_result: int) -> int:
    """Return the bytes of a search for `queries` among `values`, including its results."""
    query_count = queries.shape[0]
    is_on_host = is_sparse(queries) or isinstance(queries, np.ndarray)
    copy_bytes = estimate_copy_size(queries, False) if is_on_host else 0
    batch_size = min(query_count, compute_query_batch_size(values, k))
    return int(
        copy_bytes
        + batch_size * _estimate_bytes_per_query(values, k)
        + _estimate_scratch_memory(queries, k)
        + query_count * (bytes_per_result + 8)
    )


def estimate_subindex_memory(values: Matrix, row_count: int, k: int) -> int:
    """Return the additional bytes to index `row_count` of the dense rows `values`."""
    code_bytes = _PADDING_FACTOR * max(values.shape[1], 64)
    byte_count = row_count * (code_bytes + _INDEXING_BYTES_PER_ROW + 44 * k + 64)
    return max(int(byte_count) - _FIXED_OVERHEAD_BYTES, 0)
