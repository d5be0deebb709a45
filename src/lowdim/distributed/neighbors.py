"""A distributed kNN graph: shuffle rows to overlapping partitions, search each, and merge top-k.

It takes three passes over the data: sampling, ground truth, and the shuffle. Each partition is
searched by the single-machine `Searcher`. The public parameter `cell_size` is a partition's size.
"""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, invert_permutation
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.memory import require_memory
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists
from lowdim._core.progress import track_stage
from lowdim._core.threads import compute_block_size, run_parallel_blocks, use_threads
from lowdim._core.validation import check_integer
from lowdim.distributed.blocks import Blocks
from lowdim.distributed.cluster import require_worker_memory
from lowdim.distributed.ground_truth import GroundTruth, IndexedRows, compute_ground_truth
from lowdim.distributed.partitioning import (
    ROWS_PER_CENTROID,
    CentroidDistances,
    PartitionPlan,
    plan_partitions,
    train_centroids,
)
from lowdim.manifold.pipeline import Nodes
from lowdim.metrics.registry import check_metric
from lowdim.neighbors.dataset import merge_neighbor_lists
from lowdim.neighbors.memory_estimates import estimate_peak_search_memory
from lowdim.neighbors.recall import compute_true_radii, count_true_neighbors
from lowdim.neighbors.searcher import Searcher, SearchOptions, resolve_recall

# More queries calibrate the overlap more precisely, but each is compared with every row. At k=15
# this gives 3,584 pairs, of which a miss rate of 0.005 is 18.
_SAMPLE_QUERY_COUNT = 256
# The fractions of true neighbor pairs that the partitions may split: by default, and if that would
# replicate rows too often. Lower rates raise the recall, and the replication.
_MISS_RATES = 0.005, 0.012
# Larger partitions need less overlap, but a search takes over twice this much memory, and a worker
# should need only 1 GB.
_MAX_PARTITION_BYTES = 1 << 28
# Smaller data is still divided, so that several workers get tasks and none holds half the rows.
_MIN_PARTITION_COUNT, _MAX_PARTITION_FRACTION = 16, 0.45
# The initial estimate of the replication. If it is too low, `plan_partitions` shrinks partitions.
_EXPECTED_REPLICATION = 1.5
# More centroids balance the partitions better, but need a larger sample in the calling process.
_MIN_CENTROID_COUNT, _CENTROIDS_PER_PARTITION = 512, 8
# Up to this many rows form one partition, whose search is cheaper than scheduling several.
_MIN_PARTITION_SIZE = 1024
_MAX_ROW_COUNT = 2**31 - 1  # Neighbor indices are int32.
_UNSUPPORTED_METRICS = ("precomputed", "nan_euclidean", "inner_product")
_DATA_DEPENDENT_PARAMETERS = {"seuclidean": "V", "standardised_euclidean": "V", "mahalanobis": "VI"}


class ShuffleBatch(NamedTuple):
    """Row replicas, each with its destination, its global index and its nearest centroid."""

    partitions: Array
    ids: Ints
    centroid_labels: Ints
    rows: Array


class PartitionNeighbors(NamedTuple):
    """A partition's distinct rows and their neighbors, by global index.

    `duplicate_pairs` has two rows: the indices of the duplicates, and of their representatives.
    """

    ids: Ints
    centroid_labels: Ints
    neighbors: NeighborLists
    duplicate_pairs: Array


@dataclass(frozen=True)
class NodeMapping:
    """Node `p` is the row `ids[p]`, and every row `i` with `representatives[i] == ids[p]`.

    Nodes are ordered by partition, for locality. `centroid_labels` has each one's nearest centroid.
    """

    ids: Ints
    representatives: Ints
    centroid_labels: Ints
    centroids: Floats
    ground_truth: GroundTruth

    def compute_row_nodes(self) -> Ints:
        """Return the node of each input row."""
        return Nodes(self.ids, self.representatives).compute_row_nodes()


def _check_metric(options: SearchOptions) -> None:
    check_metric(metric := options.metric)
    if metric in _UNSUPPORTED_METRICS:
        raise ValueError(
            f"metric={metric!r} cannot be partitioned, so it works only on one machine."
        )
    parameter = _DATA_DEPENDENT_PARAMETERS.get(metric) if isinstance(metric, str) else None
    if parameter and not options.metric_kwds:
        raise ValueError(
            f"metric={metric!r} would estimate {parameter} separately in each partition. Pass "
            f"metric_kwds={{{parameter!r}: ...}}."
        )


def _create_searcher(
    options: SearchOptions, rows: Array, column_names: Array | None = None
) -> Searcher:
    return Searcher(options.prepare_rows(rows, column_names=column_names), options)


def _get_duplicate_pairs(searcher: Searcher, ids: Array) -> Array:
    duplicate_rows = searcher.duplicates.duplicate_rows
    return ids[np.stack([duplicate_rows, searcher.duplicates.representative_index[duplicate_rows]])]


def _sample_block(
    options: SearchOptions, column_names: Array | None, block: Array, row_offset: int, rows: Array
) -> tuple[Array, Array]:
    """Validate a block. Return its sampled `rows`, and its duplicate pairs."""
    searcher = _create_searcher(options, block, column_names)
    ids = row_offset + np.arange(len(block), dtype=np.int32)
    return np.asarray(searcher.values)[rows], _get_duplicate_pairs(searcher, ids)


def _split_replicas(
    boundaries: list[int], partitions: Array, rows: Array, *arrays: Array
) -> list[ShuffleBatch]:
    """Return a batch for each range of partitions. Replica `i` is row `rows[i]` of the `arrays`."""
    order = np.argsort(partitions, kind="stable")
    return [
        ShuffleBatch(partitions[replicas], *(array[rows[replicas]] for array in arrays))
        for replicas in np.split(order, np.searchsorted(partitions[order], boundaries[1:-1]))
    ]


def _split_block(
    boundaries: list[int],
    broadcast: tuple[SearchOptions, PartitionPlan],
    block: Array,
    row_offset: int,
) -> list[ShuffleBatch]:
    """Assign only the distinct rows of a block, so that duplicates cannot skew a partition."""
    options, plan = broadcast
    searcher = _create_searcher(options, block)
    distinct_rows = searcher.duplicates.distinct_rows
    nearest = plan.search_centroids(searcher.dataset.dense_values, distinct_rows)
    positions, partitions = plan.assign_partitions(nearest)
    centroid_labels = np.empty(len(block), np.int32)
    centroid_labels[distinct_rows] = nearest.indices[:, 0]
    ids = row_offset + np.arange(len(block), dtype=np.int32)
    arrays = ids, centroid_labels, np.asarray(searcher.values)
    return _split_replicas(boundaries, partitions, distinct_rows[positions], *arrays)


def _split_batches(boundaries: list[int], *batches: ShuffleBatch) -> list[ShuffleBatch]:
    partitions, *arrays = map(np.concatenate, zip(*batches, strict=True))
    return _split_replicas(boundaries, partitions, np.arange(len(partitions)), *arrays)


def _search_partition(options: SearchOptions, *batches: ShuffleBatch) -> PartitionNeighbors:
    """The batches are in row order, so a local representative is also the global one."""
    _, ids, centroid_labels, rows = map(np.concatenate, zip(*batches, strict=True))
    searcher = _create_searcher(options, rows)
    positions, distances = searcher.search_self()
    distinct_ids = ids[searcher.ids]
    neighbor_ids = np.where(positions >= 0, distinct_ids[positions], positions)
    neighbors = allocate_neighbor_lists(*positions.shape)
    # This sorts ties by global index, as the merge across partitions does.
    merge_neighbor_lists(distinct_ids, NeighborLists(neighbor_ids, distances), neighbors)
    return PartitionNeighbors(
        distinct_ids,
        centroid_labels[searcher.ids],
        neighbors.copy_resized(options.k - 1),
        _get_duplicate_pairs(searcher, ids),
    )


def _merge_partition(neighbors: NeighborLists, result: PartitionNeighbors) -> None:
    """Merge `result` into the global lists. The order of the partitions has no effect."""

    def merge_block(start: int, stop: int) -> None:
        ids, incoming = result.ids[start:stop], result.neighbors.take(slice(start, stop))
        nonempty = np.flatnonzero((neighbors.indices[ids, :1] >= 0).any(axis=1))
        merged = neighbors.take(ids[nonempty])
        merge_neighbor_lists(ids[nonempty], incoming.take(nonempty), merged)
        neighbors.put(ids, incoming)
        neighbors.put(ids[nonempty], merged)

    block_size = compute_block_size(neighbors.indices.shape[1])
    run_parallel_blocks(len(result.ids), block_size, merge_block)


def _estimate_task_memory(blocks: Blocks, row_count: float, k: int) -> int:
    """Return the bytes for the search of one partition: its batches, its rows and their index."""
    zero = np.zeros((), get_working_dtype(blocks.dtype))
    placeholder = np.broadcast_to(zero, (int(row_count), blocks.shape[1]))
    with use_threads(1):
        return placeholder.nbytes + estimate_peak_search_memory(placeholder, True, k)


def resolve_partition_recall(recall: float | None, default: float) -> tuple[float, bool]:
    """As `resolve_recall`, for the search within a partition, which gets half the miss rate."""
    target, is_strict = resolve_recall(recall, default)
    if is_strict and target == 1:
        raise ValueError("recall=1 requires exact search on one machine. Pass a recall below 1.")
    return (1 + target) / 2 if is_strict else target, is_strict


def estimate_lists_memory(row_count: int, k: int) -> int:
    """Return the bytes that this process needs: two copies of the lists, and the row indices."""
    return row_count * (24 * k + 64)


def _compute_partition_sizes(blocks: Blocks, k: int, cell_size: int | None) -> tuple[float, float]:
    """Return the initial size of a partition without overlap, and the maximum with it."""
    row_count, min_size = blocks.shape[0], max(_MIN_PARTITION_SIZE, 32 * k)
    if cell_size is None:
        row_bytes = blocks.shape[1] * get_working_dtype(blocks.dtype).itemsize + 12 * k
        max_size = min(row_count * _MAX_PARTITION_FRACTION, _MAX_PARTITION_BYTES / row_bytes)
        max_size = max(max_size, min_size)
        base_size = min(row_count / _MIN_PARTITION_COUNT, max_size / _EXPECTED_REPLICATION)
        base_size = max(base_size, min_size / 4)
    else:
        max_size = check_integer("cell_size", cell_size, min_size)
        base_size = max_size / _EXPECTED_REPLICATION
    return (2 * row_count, 2 * row_count) if row_count <= max_size else (base_size, max_size)


def _plan_search(
    blocks: Blocks, options: SearchOptions, cell_size: int | None, representatives: Ints
) -> tuple[PartitionPlan, GroundTruth]:
    """Validate all rows, record each block's duplicates in `representatives`, and plan."""
    (row_count, column_count), rng = blocks.shape, np.random.default_rng([options.seed, 2])
    base_size, _ = sizes = _compute_partition_sizes(blocks, options.k, cell_size)
    centroid_count = max(_MIN_CENTROID_COUNT, int(_CENTROIDS_PER_PARTITION * row_count / base_size))
    sample_size = min(
        ROWS_PER_CENTROID * centroid_count, max(row_count // 2, _MIN_PARTITION_SIZE), row_count
    )
    description = f"A sample of {sample_size:,} rows"
    require_memory(20 * sample_size * column_count, description, "Raise cell_size.")
    sample_ids, sample_blocks = np.sort(rng.choice(row_count, sample_size, replace=False)), []
    with track_stage("Sampling"):
        tasks, references = blocks.add_map_layer(
            "sample",
            partial(_sample_block, options, blocks.column_names),
            blocks.split_indices(sample_ids),
        )
        for rows, (duplicate_ids, representative_ids) in tasks.iter_results(references):
            sample_blocks.append(rows)
            representatives[duplicate_ids] = representative_ids
    order = rng.permutation(sample_size)
    sample = _create_searcher(options, np.concatenate(sample_blocks)[order])
    with track_stage("Ground truth"):
        query_rows = np.asarray(sample.values)[:_SAMPLE_QUERY_COUNT].copy()
        queries = IndexedRows(sample_ids[order[:_SAMPLE_QUERY_COUNT]], query_rows)
        ground_truth = compute_ground_truth(blocks, queries, options)
    plan = train_centroids(sample.dataset, rng)

    def search_centroids(rows: Array) -> CentroidDistances:
        values = _create_searcher(options, rows).dataset.dense_values
        return plan.search_centroids(values, np.arange(len(rows), dtype=np.int32))

    true_neighbors = ground_truth.neighbors.indices[:, 1:]
    query_indices = np.repeat(np.arange(len(true_neighbors)), true_neighbors.shape[1])
    neighbor_pairs = (
        search_centroids(queries.rows)[query_indices],
        search_centroids(ground_truth.candidates.rows)[true_neighbors.ravel()],
    )
    # A sampled row represents many rows, but each block sends only one of its duplicates.
    row_weight = row_count / sample_size
    max_weight = max(row_weight, row_count / base_size)
    weights = np.minimum(sample.dataset.multiplicities * row_weight, max_weight)
    miss_rates = (1 - options.recall,) * 2 if options.is_strict else _MISS_RATES
    nearest = plan.search_centroids(sample.dataset.dense_values, sample.dataset.ids)
    plan, largest_size = plan_partitions(plan, nearest, weights, neighbor_pairs, sizes, miss_rates)
    require_worker_memory(
        blocks.tasks.client,
        _estimate_task_memory(blocks, largest_size, options.k),
        f"The search of a partition of {largest_size:,.0f} rows",
        "Lower cell_size, or give the workers more memory or fewer threads.",
    )
    return plan, ground_truth


def measure_recall(nodes: NodeMapping, neighbors: NeighborLists, k: int) -> float:
    """Estimate the recall of `k` neighbors per row, given the result of `search_partitions`."""
    if k == 1:
        return 1.0
    (queries, candidates, true_neighbors), row_nodes = nodes.ground_truth, nodes.compute_row_nodes()
    multiplicities, sample = np.bincount(row_nodes), row_nodes[queries.ids]
    radii = compute_true_radii(true_neighbors, multiplicities[row_nodes[candidates.ids]], k)
    hit_counts = count_true_neighbors(
        neighbors.take(sample), multiplicities, radii, multiplicities[sample] - 1, k - 1
    )
    return float(hit_counts.sum() / (len(sample) * (k - 1)))


def search_partitions(
    blocks: Blocks, options: SearchOptions, cell_size: int | None
) -> tuple[NodeMapping, NeighborLists]:
    """Return the distinct rows as nodes, and the `k - 1` nearest other nodes of each."""
    _check_metric(options)
    if (row_count := blocks.shape[0]) > _MAX_ROW_COUNT:
        raise ValueError(
            f"X has {row_count:,} rows, but a graph has at most {_MAX_ROW_COUNT:,}. Fit a sample."
        )
    representatives = np.arange(row_count, dtype=np.int32)
    plan, ground_truth = _plan_search(blocks, options, cell_size, representatives)
    tasks, neighbors = blocks.tasks.copy(), allocate_neighbor_lists(row_count, options.k - 1)
    sources = blocks.build_calls(tasks.broadcast_value((options, plan)))
    batches = tasks.add_shuffle(_split_block, sources, _split_batches, range(len(plan)))
    # The indices and labels of the rows whose nearest centroid is in each partition.
    primary_rows = [np.empty((2, 0), np.int32)] * len(plan)
    with track_stage("Neighbors"):
        search = partial(_search_partition, options)
        for partition, result in tasks.submit_throttled("search", search, batches):
            _merge_partition(neighbors, result)
            representatives[result.duplicate_pairs[0]] = result.duplicate_pairs[1]
            is_primary = plan.centroid_partitions[result.centroid_labels] == partition
            primary_rows[partition] = np.stack(
                [result.ids[is_primary], result.centroid_labels[is_primary]]
            )
    ids, centroid_labels = np.concatenate(primary_rows, axis=1)
    # A block's representative can itself be the duplicate of a row in an earlier block.
    nodes = NodeMapping(
        ids, representatives[representatives], centroid_labels, plan.centroids, ground_truth
    )
    return nodes, _reindex_neighbors(neighbors, ids)


def _reindex_neighbors(neighbors: NeighborLists, ids: Ints) -> NeighborLists:
    """Return the lists of the rows `ids`, with each neighbor as an index into `ids`."""
    row_nodes = invert_permutation(ids, len(neighbors.indices) + 1)  # The last maps -1 to -1.
    shape = len(ids), (k := min(neighbors.indices.shape[1], len(ids) - 1))
    result = NeighborLists(np.empty(shape, np.int32), np.empty(shape))

    def reindex_block(start: int, stop: int) -> None:
        indices, distances = neighbors.take(ids[start:stop])
        result.indices[start:stop] = row_nodes.take(indices[:, :k])
        result.distances[start:stop] = distances[:, :k]

    run_parallel_blocks(len(ids), compute_block_size(k), reindex_block)
    return result
