"""Exact neighbors of a sample of queries, by distributed brute force and a tree reduction.

They determine how far the partitions overlap, and are the reference for the measured recall.
"""

from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints
from lowdim._core.neighbor_lists import NeighborLists
from lowdim.distributed.blocks import Blocks
from lowdim.neighbors.searcher import SearchOptions
from lowdim.quality.metric_space import MetricSpace
from lowdim.quality.ranks import find_nearest_rows


class IndexedRows(NamedTuple):
    """Rows, with their global indices."""

    ids: Array
    rows: Array


class GroundTruth(NamedTuple):
    """`neighbors` indexes `candidates`: each query's nearest distinct rows, including itself."""

    queries: IndexedRows
    candidates: IndexedRows
    neighbors: NeighborLists


def _search_exact(options: SearchOptions, queries: Array, rows: Array) -> tuple[Ints, Doubles]:
    space = MetricSpace(np.concatenate([rows, queries]), options.metric, options.metric_kwds, 0)
    distinct_rows = space.searcher.duplicates.distinct_rows
    distinct_rows = distinct_rows[distinct_rows < len(rows)]
    query_rows, k = space.dataset.ids[len(rows) :], min(options.k, len(distinct_rows))
    indices = find_nearest_rows(space, query_rows, k, distinct_rows)
    return indices, space.compute_final_distances(query_rows, indices)


def _select_candidates(request: tuple[SearchOptions, Array], *batches: IndexedRows) -> IndexedRows:
    """Keep the rows that are among the nearest neighbors of any query in `request`."""
    ids, rows = batches[0] if len(batches) == 1 else map(np.concatenate, zip(*batches, strict=True))
    selected = np.unique(_search_exact(*request, rows)[0])
    return IndexedRows(ids[selected], rows[selected])


def compute_ground_truth(
    blocks: Blocks, queries: IndexedRows, options: SearchOptions
) -> GroundTruth:
    """Compare the `queries` with every row."""
    request = options, queries.rows

    def search_block(block: Array, row_offset: int) -> IndexedRows:
        return _select_candidates(request, IndexedRows(row_offset + np.arange(len(block)), block))

    tasks, references = blocks.add_map_layer("ground-truth", search_block)
    candidates = tasks.reduce_tree(_select_candidates, references, tasks.broadcast_value(request))
    indices, distances = _search_exact(*request, candidates.rows)
    order = np.argsort(distances, axis=1, kind="stable")
    neighbors = NeighborLists(np.take_along_axis(indices, order, axis=1), np.sort(distances))
    return GroundTruth(queries, candidates, neighbors)
