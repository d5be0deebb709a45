"""Blockwise operations on rows that are in memory, memory-mapped or on a cluster."""

import mmap
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Array, Matrix
from lowdim._core.memmap import allocate_like_source
from lowdim._core.threads import compute_block_size

# Larger blocks and batches amortize the cost of each call, and need more temporary memory. A few
# megabytes are negligible under a small max_memory.
_BLOCK_VALUE_COUNT = 1 << 20
_BATCH_BYTES = 1 << 22


class RemoteRows(ABC):
    """A dense matrix whose row blocks are read by worker processes."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @abstractmethod
    def __getitem__(self, rows: Array) -> Array:
        """Fetch the rows with the ascending indices `rows`."""

    @abstractmethod
    def apply_to_blocks[T](self, function: Callable[[Array, int], T]) -> Iterator[T]:
        """Yield `function(block, row_offset)` for each block, computed on the workers."""

    @abstractmethod
    def map_row_blocks(
        self, function: Callable[[Array], Array], keep_mask: Array | None
    ) -> RemoteRows:
        """Return the matrix that results from filtering each block and applying `function`."""


type FeatureMatrix = Matrix | RemoteRows


def apply_to_blocks[T](X: FeatureMatrix, function: Callable[[Matrix, int], T]) -> Iterator[T]:
    """Yield `function(block, row_offset)` for each row block. A sparse matrix is one block."""
    if isinstance(X, RemoteRows):
        return X.apply_to_blocks(function)
    if not isinstance(X, np.ndarray):
        return iter([function(X, 0)])
    return (function(block, row_offset) for block, row_offset in _iter_blocks(X))


def map_row_blocks(
    X: FeatureMatrix, function: Callable[[Array], Array], keep_mask: Array | None = None
) -> FeatureMatrix:
    """Apply `function` to each block of the dense rows that `keep_mask` selects (by default all).

    The result is read-only, and is stored like `X`: in memory, memory-mapped or remotely.
    """
    if isinstance(X, RemoteRows):
        return X.map_row_blocks(function, keep_mask)
    assert isinstance(X, np.ndarray)
    row_count = len(X) if keep_mask is None else int(keep_mask.sum())
    empty_block, start = function(X[:0]), 0
    result = allocate_like_source(X, (row_count, empty_block.shape[1]), empty_block.dtype)
    for block, row_offset in _iter_blocks(X):
        if keep_mask is not None:
            block = block[keep_mask[row_offset : row_offset + len(block)]]
        result[start : start + len(block)] = function(block)
        start += len(block)
    result.flags.writeable = False
    return result


def select_rows(X: FeatureMatrix, keep_mask: Array) -> FeatureMatrix:
    """Return the rows of `X` that `keep_mask` selects."""
    if isinstance(X, np.ndarray | RemoteRows):
        return map_row_blocks(X, lambda block: block, keep_mask)
    return X[keep_mask]


def select_columns(X: FeatureMatrix, column_indices: list[int]) -> FeatureMatrix:
    """Return the columns of `X` in the order of `column_indices`."""
    indices = np.array(column_indices, np.intp)
    if isinstance(X, np.ndarray | RemoteRows):
        return map_row_blocks(X, lambda block: block.take(indices, axis=1))
    return X[:, indices]


def compute_batch_size(table: pa.Table) -> int:
    """Return the number of rows of `table` that occupy about `_BATCH_BYTES`."""
    return int(max(1, _BATCH_BYTES * len(table) // max(table.nbytes, len(table), 1)))


def spool_batches(batches: Iterable[pa.Table]) -> pa.Table:
    """Concatenate one or more batches, in a memory-mapped temporary file if they are large."""
    remaining_batches, buffered_batches, buffered_bytes = iter(batches), [], 0
    for batch in remaining_batches:
        buffered_batches.append(batch)
        buffered_bytes += batch.nbytes
        if buffered_bytes > _BATCH_BYTES:
            break
    else:
        return pa.concat_tables(buffered_batches)
    with tempfile.TemporaryFile(prefix="lowdim-") as file:
        with pa.ipc.new_stream(file, buffered_batches[0].schema) as stream:
            for batch in chain(buffered_batches, remaining_batches):
                stream.write_table(batch)
        file.flush()
        memory_map = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return pa.ipc.open_stream(pa.py_buffer(memory_map)).read_all()


def filter_rows(table: pa.Table, keep_mask: Array) -> pa.Table:
    """Return the rows that `keep_mask` selects from a `table` that may be larger than memory."""
    batch_size = compute_batch_size(table)
    return spool_batches(
        table.slice(start, batch_size).filter(keep_mask[start : start + batch_size])
        for start in range(0, len(table), batch_size)
    )


def _iter_blocks(X: Array) -> Iterator[tuple[Array, int]]:
    block_size = compute_block_size(X.shape[1], _BLOCK_VALUE_COUNT)
    return ((X[start : start + block_size], start) for start in range(0, len(X), block_size))
