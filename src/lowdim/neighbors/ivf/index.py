"""Inverted-file (IVF) index for dense Euclidean and cosine search (Jégou, Douze and Schmid 2011).

The coarse quantizer finds a query's `n_probe` nearest inverted lists. A scan of those selects the
top `rerank_count` candidates, and re-ranking by exact distance selects the top k.

Unlike in the paper, the codes come from PCA and scalar quantization instead of product
quantization, `tuning` chooses `n_probe` from a recall target, and unreliable queries are repeated.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.microkernels import has_fast_int8
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists
from lowdim._core.progress import pause_progress
from lowdim._core.simd import SIMD_WIDTH
from lowdim._core.topk import INVALID_INDEX, get_indices, get_scores
from lowdim.metrics.vectors import cosine
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.index import Index, RecallTarget, search_in_blocks
from lowdim.neighbors.ivf.coarse_quantizer import CoarseQuantizer
from lowdim.neighbors.ivf.lists import build_inverted_lists, build_single_list
from lowdim.neighbors.ivf.params import IVFSearchParams, select_probe_lists
from lowdim.neighbors.ivf.refinement import refine_queries
from lowdim.neighbors.ivf.reliability import (
    HIGH_RESIDUAL,
    RELIABLE,
    TRUNCATED,
    classify_probe_limited,
    classify_unresolved,
    estimate_miss_counts,
)
from lowdim.neighbors.ivf.store import VectorStore
from lowdim.neighbors.ivf.subindex import refine_groups
from lowdim.neighbors.ivf.training import (
    compute_centroid_biases,
    compute_list_size,
    train_refined_quantizer,
)
from lowdim.neighbors.ivf.tuning import MAX_SCANNED_WORDS, run_calibration_search
from lowdim.neighbors.local_join import add_reverse_neighbors, build_candidate_sets, run_local_join
from lowdim.neighbors.vector_transform import (
    TransformedVectors,
    VectorTransform,
    fit_pca_transform,
    fit_scaling_transform,
)

# Multiply-adds for all pairs. Up to this, one exhaustive list is exact and takes little time.
_BRUTE_FORCE_MAX_WORK = 2e9
_MAX_UNSORTED_QUERIES = 512  # Fewer fill only a few blocks, so sorting them by list gains little.
_MIN_RATE_NEIGHBORS = 4  # With fewer, a miss rate would allow less than its estimate's error.
_SUBINDEX_RECALL = 0.998  # Strict, if even a full scan of the subindex is within the budget.


class IVFIndex(Index):
    """Positions are sorted by list. Without a `quantizer` there is one list, and search is exact.

    `query_params` apply to `search`, and `self_params` to `search_self`.
    """

    def __init__(
        self,
        store: VectorStore,
        quantizer: CoarseQuantizer | None,
        query_params: IVFSearchParams,
        self_params: IVFSearchParams,
        target: RecallTarget,
    ) -> None:
        super().__init__(store.dataset)
        self.store, self.quantizer, self.target = store, quantizer, target
        self.query_params, self.self_params = query_params, self_params
        self.is_exact = quantizer is None

    @property
    def has_approximate_scores(self) -> bool:
        """Whether the scan ranks quantized or projected vectors."""
        return self.store.lists.use_int8 or self.store.transform.pca_axes is not None

    def search(self, queries: Queries, k: int) -> NeighborLists:
        vectors = self.store.transform_queries(queries)
        if self.quantizer is None or len(queries) <= _MAX_UNSORTED_QUERIES:
            return self._search_vectors(queries, vectors, k, False)
        # Sorted by nearest list, the queries of a block probe mostly the same lists.
        vectors = vectors.materialize()
        order = np.argsort(self.quantizer.assign_lists(vectors)[0])
        neighbors = allocate_neighbor_lists(len(queries), k)
        result = self._search_vectors(queries[order], vectors.select_rows(order), k, False)
        neighbors.put(order, result)
        return neighbors

    def search_self(self, k: int) -> NeighborLists:
        dataset = self.dataset
        neighbors = self._search_vectors(dataset.make_self_queries(), self.store.vectors, k, True)
        use_join = self.self_params.refine_with_nndescent and k > 1
        if use_join or (self.self_params.add_reverse_edges and k):
            add_reverse_neighbors(neighbors)
        if use_join:
            run_local_join(dataset, build_candidate_sets(neighbors.indices), neighbors)
        return neighbors

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return self.store.search_exact(queries, k, radii, self.search)

    def _search_vectors(
        self, queries: Queries, vectors: TransformedVectors, k: int, is_self_search: bool
    ) -> NeighborLists:
        params = self.self_params if is_self_search else self.query_params
        params = replace(params, rerank_count=max(params.rerank_count, k + 2))
        neighbors, statuses = self.scan_and_rerank(queries, vectors, k, params, is_self_search)
        if statuses.any():
            with pause_progress():
                if is_self_search:
                    build_subindex = partial(build_ivf_subindex, target=self.target)
                    self.is_exact &= refine_groups(self.store, build_subindex, neighbors, statuses)
                refine_queries(self, queries, vectors, params, neighbors, statuses)
        return neighbors

    def scan_and_rerank(
        self,
        queries: Queries,
        vectors: TransformedVectors,
        k: int,
        params: IVFSearchParams,
        is_self_search: bool = False,
    ) -> tuple[NeighborLists, Array]:
        """Search once. Return the neighbors, and the status of each query (see `reliability`)."""
        lists, transform = self.store.lists, self.store.transform
        all_statuses = np.full(len(queries), RELIABLE, np.int8)
        max_miss_count = params.max_miss_rate * max(k, _MIN_RATE_NEIGHBORS)

        def search_block(block: slice) -> NeighborLists:
            block_vectors, statuses = vectors[block], all_statuses[block]
            entries, centroids = self.select_candidates(block_vectors, k, params, is_self_search)
            neighbors, distances = self.dataset.rerank_with_distances(
                queries[block], get_indices(entries), k
            )
            scores, raw_radii = get_scores(entries), neighbors.distances[:, -1]
            radii = transform.convert_distances(raw_radii)
            if self.has_approximate_scores:
                miss_counts = estimate_miss_counts(scores, distances, raw_radii, transform)
                statuses[miss_counts > max_miss_count] = TRUNCATED
            if centroids is not None and params.n_probe < len(lists):
                classify_probe_limited(
                    centroids, lists.row_offsets, neighbors.indices, radii, params, statuses
                )
            if self.has_approximate_scores:  # Near-duplicates may have equal codes, and score zero.
                is_distorted = np.sqrt(scores[:, -1]) < np.sqrt(params.min_score_ratio) * radii
                statuses[is_distorted] = TRUNCATED if transform.pca_axes is None else HIGH_RESIDUAL
            last_distances = transform.convert_distances(distances[:, -1])
            classify_unresolved(block_vectors, radii, last_distances, scores[:, -1], statuses)
            return neighbors

        block_size = self.store.compute_scan_block_size(
            len(queries), k, params.rerank_count, params.n_probe
        )
        return search_in_blocks(len(queries), block_size, k, search_block), all_statuses

    def select_candidates(
        self, vectors: Floats, k: int, params: IVFSearchParams, is_self_search: bool
    ) -> tuple[Doubles, Doubles | None]:
        """Probe and scan the lists for more than `k` candidates for each vector.

        With `is_self_search`, `vectors` are consecutive positions. Return the top-k entries of the
        candidates, and those of the nearest centroids, or None if every list is scanned.
        """
        lists, rerank_count = self.store.lists, max(params.rerank_count, k + 2)
        probe_lists = nearest_centroids = None
        if self.quantizer is not None and params.n_probe:
            nearest_centroids = self.quantizer.search_lists(
                vectors, params.n_probe, lists.sizes, k, params.probe_limits, is_self_search
            )
            probe_lists = select_probe_lists(nearest_centroids, params.probe_limits)
        entries = lists.scan_top_k(vectors, rerank_count, probe_lists)
        if len(incomplete := np.flatnonzero(get_indices(entries)[:, k] == INVALID_INDEX)):
            entries[incomplete] = lists.scan_top_k(vectors[incomplete], rerank_count)
        return entries, nearest_centroids

    def compute_clusters(
        self, max_unclustered_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Array]:
        if len(self.dataset) <= max_unclustered_count or self.quantizer is None:
            return self.store.vectors[:], np.arange(len(self.dataset))
        lists = self.store.lists
        return lists.centroids, np.repeat(np.arange(len(lists)), lists.sizes)

    def get_vectors(self, component_count: int, rng: np.random.Generator) -> TransformedVectors:
        return self.store.vectors

    def release_cached_vectors(self) -> None:
        self.store.release_cached_vectors()


def build_ivf_index(
    dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator
) -> IVFIndex:
    """Index a shuffled dense `dataset` for `k` neighbors, counting the row itself.

    The index uses the fastest encoding that calibration shows to be accurate enough.
    """
    values, row_count = dataset.dense_values, len(dataset)
    scaling = fit_scaling_transform(values, dataset.ids, dataset.metric.distance is cosine)
    brute_force_work = row_count**2 * (scaling.dimension + SIMD_WIDTH)
    if brute_force_work <= _BRUTE_FORCE_MAX_WORK or row_count <= max(8 * k, 256):
        vectors, params = TransformedVectors(scaling, values, dataset.ids), IVFSearchParams(k + 2)
        store = VectorStore(dataset, vectors, build_single_list(vectors))
        return IVFIndex(store, None, params, params, target)
    for transform, use_int8 in _iter_lossy_encodings(scaling, dataset, rng):
        index, is_accurate = _build_calibrated_index(dataset, transform, use_int8, k, target, rng)
        if is_accurate:
            return index
        del index  # Lowers the peak memory of the next build.
    return _build_calibrated_index(dataset, scaling, False, k, target, rng)[0]


def build_ivf_subindex(
    subset: IndexedDataset, k: int, rng: np.random.Generator, *, target: RecallTarget
) -> IVFIndex:
    """Index a shuffled `subset` of the rows, whose distances the parent index cannot rank."""
    if not target.is_strict and len(subset) * subset.values_per_row // 4 <= MAX_SCANNED_WORDS:
        target = RecallTarget(min(target.recall, _SUBINDEX_RECALL), is_strict=True)
    return build_ivf_index(subset, k, target, rng)


def _iter_lossy_encodings(
    scaling: VectorTransform, dataset: IndexedDataset, rng: np.random.Generator
) -> Iterator[tuple[VectorTransform, bool]]:
    """Yield pairs of a transform and `use_int8`, from the fastest to the most accurate."""
    use_int8 = has_fast_int8() and scaling.dimension > SIMD_WIDTH
    if (pca := fit_pca_transform(scaling, dataset.dense_values, dataset.ids, rng)) is not None:
        yield pca, use_int8
    if use_int8:
        yield scaling, True


def _build_calibrated_index(
    dataset: IndexedDataset,
    transform: VectorTransform,
    use_int8: bool,
    k: int,
    target: RecallTarget,
    rng: np.random.Generator,
) -> tuple[IVFIndex, bool]:
    """Train, fill and tune an index. Also return whether its encoding is accurate enough."""
    vectors = TransformedVectors(transform, dataset.dense_values, dataset.ids).materialize()
    list_size = compute_list_size(len(dataset), k)
    assignment, ambiguity = train_refined_quantizer(vectors, list_size, use_int8)
    vectors, dataset = vectors.select_rows(assignment.order), dataset.select_rows(assignment.order)
    store = VectorStore(dataset, vectors, build_inverted_lists(vectors, assignment.sizes, use_int8))
    biases = compute_centroid_biases(store.lists, ambiguity)
    quantizer = CoarseQuantizer(store.lists.centroids, assignment.use_int8_centroids, biases)
    calibration = run_calibration_search(store, quantizer, k, target, rng)
    query_params, self_params = calibration.choose_search_params(target, dataset.values_per_row)
    index = IVFIndex(store, quantizer, query_params, self_params, target)
    index.reference = calibration.get_reference(target)
    return index, calibration.is_encoding_accurate(target)
