"""Select the GPU's index, and keep an estimator's rows in device memory if they fit."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, Self

import cupy as cp
import numpy as np
from cupyx import jit
from scipy import sparse

from lowdim._core.arrays import Array, Matrix
from lowdim._core.backend import fall_back_to_cpu
from lowdim._core.input_rows import InputRows
from lowdim._core.rng import hash_splitmix64
from lowdim.cuda.encoding import LANE_COUNT
from lowdim.cuda.index import DeviceIndex, StreamedIndex, get_indexed_row_size, get_shard_size
from lowdim.cuda.launch import DeviceArray, device_function, get_thread_index, int32, kernel
from lowdim.cuda.memory import (
    DeviceMatrix,
    download,
    get_row_size,
    get_scratch_size,
    require_device_memory,
    to_device,
)
from lowdim.metrics.vectors import cosine, euclidean
from lowdim.neighbors import searcher, selection
from lowdim.neighbors.dataset import IndexedDataset
from lowdim.neighbors.index import Index, RecallTarget
from lowdim.neighbors.searcher import Searcher, SearchOptions

_UNPROCESSED_METRICS = ("euclidean", "l2", "sqeuclidean", "cosine")
_SCRATCH_ARRAY_COUNT = 6  # An upper bound on the scratch arrays that a scan holds at once.
_hash_splitmix64 = device_function(hash_splitmix64)


@kernel
def _hash_rows(count: int, values: DeviceArray, bits: DeviceArray, hashes: DeviceArray) -> None:
    """Add a hash of each value to its row's. The extra last element counts non-finite values."""
    t = get_thread_index()
    if t < count:
        i, total = t // LANE_COUNT, np.uint64(0)
        for c in range(t % LANE_COUNT, int32(values.shape[1]), LANE_COUNT):
            value = values[i, c]
            if value - value != 0:
                jit.atomic_add(hashes, len(values), np.uint64(1))
            if value != 0:  # This skips -0.0 too.
                total += _hash_splitmix64(_hash_splitmix64(c + 1) ^ np.uint64(bits[i, c]))
        jit.atomic_add(hashes, i, total)


def _compute_hashes(X: DeviceMatrix, dtype: Any) -> InputRows:
    """Hash rows as they would be in a `dtype`."""
    device_hashes = cp.zeros(len(X) + 1, np.uint64)
    bits = X.array.astype(dtype, copy=False).view(f"u{dtype.itemsize}")
    _hash_rows(len(X) * LANE_COUNT, X.array, bits, device_hashes)
    hashes = download(device_hashes)
    return InputRows(X.as_matrix(), hashes[:-1], not hashes[-1])


def build_index(
    dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator
) -> Index:
    """Implement `Backend.build_index`."""
    is_sparse = sparse.issparse(dataset.values)
    if is_sparse or dataset.metric.distance not in (euclidean, cosine):
        with fall_back_to_cpu("Searching sparse rows" if is_sparse else "Searching by this metric"):
            return selection.build_index(dataset, k, target, rng)
    fits_on_device = dataset.values.shape[0] <= get_shard_size(dataset.values)
    dataset = dataset.select_rows(rng.permutation(len(dataset)))
    return (DeviceIndex if fits_on_device else StreamedIndex)(dataset, k, target, rng)


class DeviceSearcher(Searcher):
    """Keeps its copy of the rows on the GPU, which also validates and hashes them."""

    def _build_index(self, k: int, target: RecallTarget, rng: np.random.Generator) -> Index:
        return build_index(self.dataset, k, target, rng)

    def __init__(self, rows: InputRows, options: SearchOptions) -> None:
        super().__init__(rows, options)
        self.rows = rows

    def get_state(self) -> dict[str, Any]:
        return super().get_state() | {"values": np.asarray(self.values)}

    def with_options(self, **changes: Any) -> Self:
        return type(self)(self.rows, replace(self.options, **changes))

    def iter_query_batches(
        self, X: Matrix, column_names: Array | None = None, require_finite: bool = True
    ) -> Iterator[tuple[slice, InputRows]]:
        row_count, size = X.shape[0], max(1, get_scratch_size() // (get_row_size(X) + 48 * self.k))
        for start in range(0, row_count, size):
            rows = DeviceMatrix(to_device(X[block := slice(start, min(start + size, row_count))]))
            if not (batch := _compute_hashes(rows, self.values.dtype)).is_finite:
                self.options.prepare_rows(X, column_names=column_names)  # Locates the value.
            yield block, batch


def _stays_on_device(X: Matrix, options: SearchOptions) -> bool:
    needs_no_preprocessing = (
        isinstance(options.metric, str) and options.metric in _UNPROCESSED_METRICS
    )
    return needs_no_preprocessing and not sparse.issparse(X) and X.shape[0] <= get_shard_size(X)


def estimate_search_memory(X: Matrix, options: SearchOptions, copy: bool) -> tuple[int, int]:
    """Implement `Backend.estimate_search_memory`. Rows that stay on the GPU need no host memory."""
    if _stays_on_device(X, options):
        return X.shape[0] * (12 * options.k + 64), 0
    if isinstance(X, DeviceMatrix):  # It is copied to the host.
        X, copy = np.broadcast_to(X.dtype.type(0), X.shape), True
    return searcher.estimate_search_memory(X, options, copy)


def create_searcher(
    X: Matrix, options: SearchOptions, copy: bool, column_names: Array | None, working_bytes: int
) -> Searcher:
    """Implement `Backend.create_searcher`, if the rows and `working_bytes` fit on the GPU."""
    (row_count, column_count), is_sparse = X.shape, sparse.issparse(X)
    resident_size = 0 if is_sparse else min(row_count, get_shard_size(X)) * get_indexed_row_size(X)
    scratch = _SCRATCH_ARRAY_COUNT * min(
        get_scratch_size(), 4 * row_count * (row_count + column_count)
    )
    require_device_memory(
        resident_size + max(scratch, 4 * working_bytes),
        f"A fit of {row_count:,} x {column_count:,} values",
    )
    if not _stays_on_device(X, options):
        return Searcher(options.prepare_rows(X, copy, column_names), options)
    array, is_on_device = to_device(X), isinstance(X, DeviceMatrix)
    source = X if isinstance(X, np.ndarray) and not copy else None
    rows = _compute_hashes(
        DeviceMatrix(array.copy() if copy and is_on_device else array, source), array.dtype
    )
    if not rows.is_finite:
        options.prepare_rows(X, column_names=column_names)  # Locates the value.
    return DeviceSearcher(rows, options)
