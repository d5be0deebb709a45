"""Decode the feature columns of a Parquet dataset into a matrix, in bounded batches."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from lowdim._core.arrays import Array, compute_prefix_sum
from lowdim._core.memmap import allocate_temporary_array
from lowdim._core.memory import fits_in_memory
from lowdim._core.threads import get_thread_count, run_parallel_blocks, use_threads
from lowdim.io.tables.column_inference import extract_numbers, reject_text_values, stack_columns
from lowdim.io.tables.errors import make_row_locator
from lowdim.io.tables.parquet_dataset import ParquetPart

# Larger batches amortize each Arrow call; this is 4 MB of float64 for each copy in each thread.
_BATCH_VALUE_COUNT = 1 << 19
# More threads decode faster, but each holds decoded pages, for which this allowance is reserved.
_MAX_READER_THREADS, _BYTES_PER_READER = 4, 100e6
# Smaller tasks balance the threads better, but each opens its file again.
_TASK_BYTES = 1 << 26


@dataclass(frozen=True)
class FeatureColumns:
    """A group of feature columns that are read together."""

    schema: pa.Schema
    names: list[str]
    feature_counts: list[int]  # For each column: 1 for a scalar, or the length of its vectors.
    decimal: str

    def read_rows(self, file: ParquetPart, rows: range, out: Array) -> None:
        """Write the values in `rows` of `file` to `out`."""
        start, batch_size = 0, max(1, _BATCH_VALUE_COUNT // sum(self.feature_counts))
        for batch in file.iter_batches(self.schema, rows, batch_size):
            locate_row, parsed_columns = make_row_locator(str(file.path), rows.start + start), []
            for column, name, feature_count in zip(
                batch.columns, self.names, self.feature_counts, strict=True
            ):
                values = extract_numbers(column, name, locate_row, self.decimal, feature_count)
                reject_text_values(column, name, locate_row, values, self.decimal)
                parsed_columns.append(values)
            out[start : start + len(batch)] = stack_columns(parsed_columns)
            start += len(batch)


@dataclass(frozen=True)
class StoredMatrix:
    """A feature matrix that has not been read yet: the `column_groups` of all `files`."""

    files: list[ParquetPart]
    column_groups: list[FeatureColumns]
    dtype: np.dtype[Any]

    @property
    def column_offsets(self) -> Array:
        """The first matrix column of each group, followed by the column count."""
        feature_counts = [sum(group.feature_counts) for group in self.column_groups]
        return compute_prefix_sum(np.array(feature_counts, np.int64))

    def iter_row_group_ranges(self, max_bytes: int) -> Iterator[tuple[ParquetPart, range]]:
        """Yield ranges of complete row groups: at most `max_bytes`, or else a single group."""
        max_row_count = max_bytes / (self.column_offsets[-1] * self.dtype.itemsize)
        for file in self.files:
            start = 0
            for stop, next_stop in pairwise([*file.row_group_offsets[1:], np.inf]):
                if next_stop - start > max_row_count and stop > start:
                    yield file, range(start, int(stop))
                    start = int(stop)

    def read_ranges(
        self, ranges: Sequence[tuple[ParquetPart, range]], allocate: Callable[..., Array] = np.empty
    ) -> Array:
        """Read and concatenate row `ranges`, in an array from `allocate(shape, dtype)`."""
        row_offsets = compute_prefix_sum(np.array([len(rows) for _, rows in ranges]))
        column_offsets = self.column_offsets
        matrix = allocate((int(row_offsets[-1]), int(column_offsets[-1])), self.dtype)

        def read_tile(task_index: int, _: int) -> None:
            i, j = divmod(task_index, len(self.column_groups))
            rows, columns = slice(*row_offsets[i : i + 2]), slice(*column_offsets[j : j + 2])
            self.column_groups[j].read_rows(*ranges[i], matrix[rows, columns])

        run_parallel_blocks(len(ranges) * len(self.column_groups), 1, read_tile)
        return matrix

    def read_all(self) -> Array:
        """Read every row in this process, into a temporary file if the matrix is large."""
        thread_count = min(_MAX_READER_THREADS, get_thread_count())
        with use_threads(thread_count if fits_in_memory(thread_count * _BYTES_PER_READER) else 1):
            ranges = list(self.iter_row_group_ranges(_TASK_BYTES))
            return self.read_ranges(ranges, allocate_temporary_array)
