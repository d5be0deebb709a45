"""Dense Euclidean and cosine search: brute force, an inverted file (IVF), or shard by shard."""

import math
from dataclasses import replace
from functools import partial

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Matrix
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists, merge_candidates
from lowdim._core.progress import pause_progress, report_progress
from lowdim.cuda.coarse_quantizer import (
    CoarseQuantizer,
    select_probe_lists,
    sort_by_label,
    train_quantizer,
)
from lowdim.cuda.encoding import Points, RobustScaler
from lowdim.cuda.ivf_scan import Scanner
from lowdim.cuda.memory import (
    DeviceMatrix,
    download,
    get_capacity,
    get_row_size,
    get_scratch_size,
    to_device,
    upload,
)
from lowdim.linear.randomized_pca import clip_outlier_norms, compute_principal_axes
from lowdim.metrics.vectors import cosine
from lowdim.neighbors.dataset import IndexedDataset, Queries, make_queries, make_uniform_offsets
from lowdim.neighbors.index import Index, RecallTarget

_MAX_BRUTE_FORCE_ROWS = 150_000  # Up to this, training a quantizer costs more than it saves.
# Smaller lists lower the candidates for a given recall, but each list is one call of cuBLAS.
_LIST_SIZE, _MAX_LIST_COUNT = 2048, 4096
# k-means iterations, and sampled points per centroid. Better centroids lower `n_probe`,
# while the groups of an initialization need only be compact.
_INDEX_TRAINING_SIZE, _GROUPING_TRAINING_SIZE = (8, 128), (3, 32)
_TUNING_SAMPLE_SIZE = 1024  # The recall of this many queries has a standard error of 0.003.
_PCA_SAMPLE_SIZE = 4096  # As in `layout/initialization/methods.py`.


def get_indexed_row_size(X: Matrix) -> int:
    """Return the bytes for a row on the device, with its codes in both precisions."""
    return get_row_size(X) + 6 * int(X.shape[1] + 24) + 32


def get_shard_size(X: Matrix) -> int:
    """Return the number of such rows that the device searches at once."""
    return max(1, get_capacity() // 3 // get_indexed_row_size(X))


def _needs_lists(row_count: int, target: RecallTarget) -> bool:
    return row_count > _MAX_BRUTE_FORCE_ROWS and target.recall < 1


class DeviceIndex(Index):
    """Holds a shuffled dataset on the device.

    Only the search among its own rows probes `n_probe` lists, since only for those was the recall
    measured. New queries may come from another distribution, and are compared with every row.
    """

    def __init__(
        self, dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator
    ) -> None:
        row_count, angular = len(dataset), dataset.metric.distance is cosine
        points = Points.from_rows(to_device(dataset.values), angular, dataset.ids)
        self.scaler, list_sizes = RobustScaler(points, angular), None
        self.quantizer: CoarseQuantizer | None = None
        self.n_probe: int | None = None
        if _needs_lists(row_count, target):
            list_count = min(-(-row_count // _LIST_SIZE), _MAX_LIST_COUNT)
            quantizer = train_quantizer(points, self.scaler, list_count, _INDEX_TRAINING_SIZE, rng)
            order, list_sizes = sort_by_label(quantizer.labels), np.bincount(quantizer.labels)
            dataset, points = dataset.select_rows(order), points[order]
            labels = np.repeat(np.arange(len(list_sizes), dtype=np.int32), list_sizes)
            self.quantizer = replace(quantizer, labels=labels)
        super().__init__(dataset)
        self.scanner = Scanner(points, self.scaler, list_sizes)
        if self.quantizer is not None:
            self_indices = rng.choice(
                row_count, min(row_count, _TUNING_SAMPLE_SIZE), replace=False
            ).astype(np.int32)
            with pause_progress():
                ground_truth = self._search_points(
                    points[self_indices], self_indices, min(max(k, 2), row_count) - 1, False
                )
            self.n_probe = self.quantizer.choose_probe_count(
                points[self_indices], ground_truth.indices, target
            )
        self.is_exact = self.n_probe is None

    def search_self(self, k: int) -> NeighborLists:
        self_indices = np.arange(len(self.dataset), dtype=np.int32)
        return self._search_points(self.scanner.points, self_indices, k, True)

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return self.search_rows(queries, k, False)

    def search_rows(self, queries: Queries, k: int, use_lists: bool) -> NeighborLists:
        """Search for rows that are on the host or on the device, in blocks."""
        if queries.values is self.dataset.values:
            points = replace(self.scanner.points, ids=upload(queries.rows))
            return self._search_points(points, queries.self_indices, k, use_lists)
        neighbors = allocate_neighbor_lists(len(queries), k)
        size = max(1, get_scratch_size() // (get_row_size(queries.values) + 12 * k))
        for first in range(0, len(queries), size):
            batch = queries[block := slice(first, first + size)]
            if isinstance(batch.values, DeviceMatrix):
                points = Points.from_rows(batch.values.array, self.scaler.angular, batch.rows)
            else:
                points = Points.from_rows(to_device(batch.values[batch.rows]), self.scaler.angular)
            neighbors.put(block, self._search_points(points, batch.self_indices, k, use_lists))
        return neighbors

    def _search_points(
        self, points: Points, self_indices: Ints, k: int, use_lists: bool
    ) -> NeighborLists:
        select_probes = None
        if use_lists and self.quantizer is not None and self.n_probe is not None:
            select_probes = partial(select_probe_lists, self.quantizer.centroids, self.n_probe)
        neighbors = NeighborLists(
            *map(download, self.scanner.find_nearest(points, k, self_indices, select_probes))
        )
        if select_probes is not None:  # The probed lists may hold fewer than k points.
            incomplete = np.flatnonzero(neighbors.indices[:, -1:] < 0)
            with pause_progress():
                exact = self._search_points(points[incomplete], self_indices[incomplete], k, False)
            neighbors.put(incomplete, exact)
        return neighbors

    def compute_clusters(
        self, max_unclustered_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Array]:
        points, row_count = self.scanner.points, len(self.dataset)
        if row_count <= max_unclustered_count:
            return download(self.scaler.standardize(points)), np.arange(row_count)
        count = int(
            np.clip(min(row_count / 128, 1.4 * math.sqrt(row_count)), 1, _MAX_LIST_COUNT // 2)
        )
        quantizer = self.quantizer
        if quantizer is None or len(quantizer.centroids.points) < count:
            quantizer = train_quantizer(points, self.scaler, count, _GROUPING_TRAINING_SIZE, rng)
        return quantizer.get_centroids(), quantizer.labels

    def get_vectors(self, component_count: int, rng: np.random.Generator) -> Floats:
        points, scaler, row_count = self.scanner.points, self.scaler, len(self.dataset)
        sample = points[rng.choice(row_count, min(row_count, _PCA_SAMPLE_SIZE), replace=False)]
        rows = clip_outlier_norms(download(scaler.standardize(sample)))
        basis = upload(
            compute_principal_axes(rows - rows.mean(axis=0), component_count, rng, n_iter=3)
        )
        blocks = scaler.split_blocks(points)
        return np.concatenate([download(scaler.standardize(points[b]) @ basis) for b in blocks])


class StreamedIndex(Index):
    """For a shuffled dataset too large for the device: every query is run against each shard."""

    def __init__(
        self, dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator
    ) -> None:
        super().__init__(dataset)
        self.k, self.target, self.seed = k, target, int(rng.integers(2**31))
        shard_count = -(-len(dataset) // get_shard_size(dataset.values))
        self.shard_size = -(-len(dataset) // shard_count)
        self.is_exact = not _needs_lists(self.shard_size, target)

    def search_self(self, k: int) -> NeighborLists:
        return self._search_shards(self.dataset.make_self_queries(), k, self.target)

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return self._search_shards(queries, k, RecallTarget(1))

    def _search_shards(self, queries: Queries, k: int, target: RecallTarget) -> NeighborLists:
        neighbors, dataset = allocate_neighbor_lists(len(queries), k), self.dataset
        for first in range(0, len(dataset), self.shard_size):
            ids = dataset.ids[block := slice(first, first + self.shard_size)]
            rows = np.arange(len(ids), dtype=np.int32)
            shard = IndexedDataset(
                dataset.values[ids], dataset.metric, rows, dataset.multiplicities[block]
            )
            with pause_progress():
                rng = np.random.default_rng([self.seed, first])
                index = DeviceIndex(shard, self.k + 1, target, rng)
                all_queries = make_queries(queries.values, queries.rows)
                positions, distances = index.search_rows(all_queries, k + 1, True)
            candidates = (first + index.dataset.ids)[positions].ravel()  # Missing ones are at inf.
            merge_candidates(
                queries.self_indices,
                make_uniform_offsets(*positions.shape),
                candidates,
                distances.ravel(),
                *neighbors,
            )
            del index  # Frees the device for the next shard.
            report_progress(first / len(dataset))
        return neighbors
