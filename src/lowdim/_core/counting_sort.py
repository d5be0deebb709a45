"""Parallel stable counting sort by integer label.

Threads partition the labels, not the items, so no per-thread histograms are merged.
"""

import numpy as np

from lowdim._core.arrays import Array, Ints, Longs, compute_prefix_sum
from lowdim._core.kernels import kernel
from lowdim._core.threads import Task, get_thread_count, run_parallel_blocks

# Every thread reads all items, so another thread pays off only when the scattered writes that it
# takes over outweigh that scan and its wake-up time.
_MIN_ITEMS_PER_THREAD = 1 << 17


def run_by_target_range(target_count: int, item_count: int, task: Task) -> None:
    """Run `task(start, stop)`, which scans all items in order, on one range of targets per thread.

    Each target has one writer and receives its items in the same order for any thread count.
    """
    range_count = max(1, min(get_thread_count(), item_count // _MIN_ITEMS_PER_THREAD))
    run_parallel_blocks(target_count, max(1, -(-target_count // range_count)), task)


@kernel(writes="sizes")
def _count_labels(start: int, stop: int, labels: Ints, sizes: Longs) -> None:
    for label in labels:
        if start <= label < stop:
            sizes[label] += 1


@kernel(writes="cursors order")
def _scatter_items(start: int, stop: int, labels: Ints, cursors: Longs, order: Ints) -> None:
    for item in range(len(labels)):
        if start <= labels[item] < stop:
            order[cursors[labels[item]]] = item
            cursors[labels[item]] += 1


def count_group_sizes(labels: Ints, count: int) -> Longs:
    """Return the number of items with each label in `range(count)`."""
    sizes = np.zeros(count, np.int64)
    run_by_target_range(
        count, len(labels) // 4, lambda start, stop: _count_labels(start, stop, labels, sizes)
    )
    return sizes


def group_by_label(labels: Array, count: int) -> tuple[Ints, Longs]:
    """Return the stable argsort of `labels`, and the size of each of the `count` groups."""
    labels = np.ascontiguousarray(labels, np.int32)
    sizes = count_group_sizes(labels, count)
    cursors, order = compute_prefix_sum(sizes), np.empty(len(labels), np.int32)

    def scatter_range(start: int, stop: int) -> None:
        _scatter_items(start, stop, labels, cursors, order)

    run_by_target_range(count, len(labels) // 4, scatter_range)
    return order, sizes
