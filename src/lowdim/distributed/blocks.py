"""A matrix as lazy row blocks, which the workers read again in each pass instead of caching."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.task_spec import Task, TaskRef
from numpy.typing import DTypeLike

from lowdim._core.arrays import Array, compute_prefix_sum
from lowdim._core.input_rows import InvalidEntryError
from lowdim.distributed.tasks import TaskGraph, inline_calls
from lowdim.io.tables.blocks import RemoteRows


@dataclass(frozen=True)
class Blocks(RemoteRows):
    """Block `b` is the result of `loaders[b]`, and starts at `row_offsets[b]`. None is empty."""

    tasks: TaskGraph
    loaders: list[Task]
    row_offsets: Array
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    column_names: Array | None = None

    def add_map_layer(
        self, name: str, function: Callable[..., Any], *block_arguments: Sequence[Any]
    ) -> tuple[TaskGraph, list[TaskRef]]:
        """Return a new graph that calls `function(block, row_offset, *arguments)` on each block.

        Each of `block_arguments` has one element for each block.
        """
        tasks = self.tasks.copy()
        calls = self.build_calls(tasks.broadcast_value(function), *block_arguments)
        return tasks, tasks.add_layer(name, call_on_block, calls)

    def build_calls(self, broadcast: TaskRef, *block_arguments: Sequence[Any]) -> list[list[Any]]:
        """Return the argument list `[broadcast, block, row_offset, *arguments]` of each block."""
        calls = zip(self.loaders, self.row_offsets[:-1].tolist(), *block_arguments, strict=True)
        return [[broadcast, *call] for call in calls]

    def split_indices(self, rows: Array) -> list[Array]:
        """Split sorted global row indices into each block's local indices."""
        by_block = np.split(rows, np.searchsorted(rows, self.row_offsets[1:-1]))
        offsets = self.row_offsets[:-1]
        return [indices - offset for indices, offset in zip(by_block, offsets, strict=True)]

    def fetch_rows(self, rows: Array, prepare_block: Callable[[Array], Array]) -> Array:
        """Apply `prepare_block` to every block, and fetch the sorted `rows` of the result."""
        tasks, references = self.add_map_layer(
            "sample",
            lambda block, _, indices: prepare_block(block)[indices],
            self.split_indices(rows),
        )
        return np.concatenate(list(tasks.iter_results(references)))

    def __getitem__(self, rows: Array) -> Array:
        return self.fetch_rows(rows, np.asarray)

    def apply_to_blocks[T](self, function: Callable[[Array, int], T]) -> Iterator[T]:
        tasks, references = self.add_map_layer("apply", function)
        return tasks.iter_results(references)

    def map_row_blocks(self, function: Callable[[Array], Array], keep_mask: Array | None) -> Blocks:
        template = function(np.zeros((0, self.shape[1]), self.dtype))
        block_sizes = np.diff(self.row_offsets).tolist()
        masks: Sequence[Array | slice] = [slice(None)] * len(block_sizes)
        if keep_mask is not None:
            masks = np.split(keep_mask, self.row_offsets[1:-1])
            block_sizes = [int(mask.sum()) for mask in masks]
        tasks = self.tasks.copy()
        map_block = tasks.broadcast_value(lambda block, _, mask: function(block[mask]))
        loaders = inline_calls(call_on_block, self.build_calls(map_block, masks))
        return create_blocks(tasks, loaders, block_sizes, template.shape[1], template.dtype)


def call_on_block[T](
    function: Callable[..., T], block: Array, row_offset: int, *arguments: object
) -> T:
    """Call `function` on a block. The row index in an `InvalidEntryError` is made global."""
    try:
        return function(block, row_offset, *arguments)
    except InvalidEntryError as error:
        raise error.shift_row(row_offset) from None


def create_blocks(
    tasks: TaskGraph,
    loaders: list[Task],
    block_sizes: Sequence[int],
    column_count: int,
    dtype: DTypeLike,
) -> Blocks:
    """Return the matrix that consists of the nonempty blocks."""
    row_offsets = compute_prefix_sum(np.array([size for size in block_sizes if size], np.int64))
    loaders = [loader for loader, size in zip(loaders, block_sizes, strict=True) if size]
    shape = int(row_offsets[-1]), column_count
    return Blocks(tasks, loaders, row_offsets, shape, np.dtype(dtype))
