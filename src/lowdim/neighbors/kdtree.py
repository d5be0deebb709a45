"""Exact search among low-dimensional dense rows with a kd-tree.

Four binary levels form one node, so that one SIMD operation tests the bounding boxes of its 16
children. A leaf is one panel. The tree selects candidates in float32, which are then re-ranked.
"""

import math

import numpy as np

from lowdim._core.arrays import (
    Array,
    Doubles,
    Floats,
    Ints,
    Longs,
    allocate_aligned_zeros,
    compute_prefix_sum,
)
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.microkernels import PANEL_WIDTH
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.progress import pause_progress
from lowdim._core.simd import (
    SIMD_WIDTH,
    allocate_scratch,
    compare_less_mask,
    count_trailing_zeros,
    load,
    reduce_max,
    splat,
    store,
)
from lowdim._core.threads import run_parallel_blocks
from lowdim._core.topk import (
    TopKBuffers,
    allocate_topk_buffers,
    get_indices,
    get_scores,
    push_candidates,
)
from lowdim.linear.kmeans import compute_cluster_means
from lowdim.metrics.vectors import cosine
from lowdim.neighbors.brute import BruteForceIndex
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.index import HIGH_RECALL, Index, RecallTarget, search_in_blocks
from lowdim.neighbors.ivf.index import build_ivf_subindex
from lowdim.neighbors.ivf.lists import build_inverted_lists
from lowdim.neighbors.ivf.reliability import RELIABLE, UNRESOLVED, classify_unresolved
from lowdim.neighbors.ivf.store import VectorStore
from lowdim.neighbors.ivf.subindex import refine_groups
from lowdim.neighbors.ivf.training import compute_list_size, train_quantizer
from lowdim.neighbors.vector_transform import TransformedVectors, fit_scaling_transform

_MIN_ROW_COUNT = 1000  # Fewer rows fill about 30 panels, which leaves a tree little to prune.
# Unless the target exceeds `HIGH_RECALL`. In more dimensions, an approximate IVF search is faster.
_MAX_DIMENSION = 4
_SUBTREE_SIZE = SIMD_WIDTH * PANEL_WIDTH  # The rows under one lowest node: one list in the store.
_CALIBRATION_QUERY_COUNT = 128  # They only estimate the mean number of leaves that a query scans.
_LEAF_COST_RATIO = 4  # A panel reached by traversal costs as much as this many in a linear scan.
_MAX_LEAVES_PER_QUERY = 96  # For 15 neighbors. Beyond that, an approximate search is faster.
_STACK_SIZE = 8 * SIMD_WIDTH  # Eight levels hold more rows than int32 can index.


def _compute_tree_order(vectors: Floats) -> Ints:
    """Order `vectors` so that every aligned range of 2**n panels is a subtree of a kd-tree."""
    row_count, dimension = vectors.shape
    order, node_size = np.arange(row_count, dtype=np.int32), 1 << (row_count - 1).bit_length()

    def split_nodes(start: int, stop: int) -> None:
        nodes = order[start:stop].reshape(-1, min(node_size, stop - start))
        sample = vectors.take(nodes[:, :: node_size // min(node_size // 8, 64)].T, axis=0)
        split_axes = sample.var(axis=0).argmax(axis=1)
        keys = vectors.take(nodes * np.int64(dimension) + split_axes[:, None])
        nodes[:] = np.take_along_axis(nodes, keys.argpartition(node_size // 2, axis=1), axis=1)

    while node_size > PANEL_WIDTH:
        if aligned_count := row_count // node_size * node_size:
            run_parallel_blocks(aligned_count, max(node_size, 1 << 15), split_nodes)
        if row_count - aligned_count > node_size // 2:
            split_nodes(aligned_count, row_count)
        node_size //= 2
    return order


def _build_bounding_boxes(panels: Floats) -> tuple[Floats, Longs]:
    """Return the boxes of each node's children, and the first node of each level.

    A box is one lane: its lower bounds, followed by its negated upper bounds.
    """
    bounds = np.hstack([panels.min(axis=2), -panels.max(axis=2)])
    levels: list[Floats] = []
    while len(bounds) > 1:
        bounds = np.pad(bounds, [(0, -len(bounds) % SIMD_WIDTH), (0, 0)], constant_values=np.inf)
        levels.insert(0, bounds.reshape(-1, SIMD_WIDTH, bounds.shape[1]).transpose(0, 2, 1))
        bounds = levels[0].min(axis=2)
    level_offsets = compute_prefix_sum(np.array([len(level) for level in levels]))
    boxes = allocate_aligned_zeros(level_offsets[-1], *levels[0].shape[1:])
    return np.concatenate(levels, out=boxes), level_offsets[:-1]


@inline_in_kernel
def _score_boxes(query: Floats, boxes: Floats, out: Floats, offset: int) -> None:
    squares, dimension = splat(0), len(boxes) // 2
    for j in range(dimension):
        below = load(boxes, j * SIMD_WIDTH) - query[j]
        above = load(boxes, (dimension + j) * SIMD_WIDTH) + query[j]
        difference = max(max(below, above), 0)
        squares += difference * difference
    store(out, offset, squares)


@inline_in_kernel
def _score_leaf(query: Floats, panel: Floats, padding: Floats, out: Floats) -> None:
    left, right = load(padding, 0), load(padding, SIMD_WIDTH)  # Two chains hide the FMA latency.
    for j in range(len(panel)):
        left_difference = load(panel, j * PANEL_WIDTH) - query[j]
        right_difference = load(panel, j * PANEL_WIDTH + SIMD_WIDTH) - query[j]
        left += left_difference * left_difference
        right += right_difference * right_difference
    store(out, 0, left)
    store(out, SIMD_WIDTH, right)


@kernel(writes="top_k")
def _traverse_tree(
    queries: Floats,
    boxes: Floats,
    level_offsets: Longs,
    panels: Floats,
    padding: Floats,
    k: int,
    top_k: TopKBuffers,
) -> int:
    """Search depth first, nearest child first. Return the number of leaves scanned."""
    stack, scores = allocate_scratch(_STACK_SIZE), allocate_scratch(PANEL_WIDTH)
    leaf_count, thresholds = 0, top_k.limits
    for i in range(len(queries)):
        query, depth, node = queries[i], 0, 0
        _score_boxes(query, boxes[0], stack, 0)
        while depth >= 0:
            box_scores = load(stack, depth * SIMD_WIDTH)
            min_score = -reduce_max(-box_scores)
            if not min_score < thresholds[i]:
                depth, node = depth - 1, node // SIMD_WIDTH
                continue
            lane = count_trailing_zeros(~compare_less_mask(splat(min_score), box_scores))
            stack[depth * SIMD_WIDTH + lane], child = np.inf, node * SIMD_WIDTH + lane
            if depth + 1 < len(level_offsets):
                depth, node = depth + 1, child
                _score_boxes(query, boxes[level_offsets[depth] + node], stack, depth * SIMD_WIDTH)
            else:
                _score_leaf(query, panels[child], padding[child * PANEL_WIDTH :], scores)
                push_candidates(top_k, i, k, scores, PANEL_WIDTH, child * PANEL_WIDTH)
                leaf_count += 1
    return leaf_count


class KDTreeIndex(Index):
    """`dataset` and `vectors` must be in the order of the leaves."""

    def __init__(
        self, dataset: IndexedDataset, vectors: TransformedVectors, target: RecallTarget
    ) -> None:
        super().__init__(dataset)
        sizes = np.diff(np.arange(0, len(vectors), _SUBTREE_SIZE), append=len(vectors))
        self._store = VectorStore(dataset, vectors, build_inverted_lists(vectors, sizes))
        self._boxes, self._level_offsets = _build_bounding_boxes(self._store.lists.panels)
        self._target = target

    def select_candidates(self, vectors: Floats, count: int) -> tuple[Doubles, int]:
        """Return the top `count` entries of each vector, and the number of leaves scanned."""
        top_k, lists = allocate_topk_buffers(len(vectors), count), self._store.lists
        leaf_count = _traverse_tree(
            vectors, self._boxes, self._level_offsets, lists.panels, lists.norms, count, top_k
        )
        return top_k.sort_top_k(count), leaf_count

    def search(self, queries: Queries, k: int) -> NeighborLists:
        return self._search_vectors(queries, self._store.transform_queries(queries), k, False)

    def search_self(self, k: int) -> NeighborLists:
        return self._search_vectors(self.dataset.make_self_queries(), self._store.vectors, k, True)

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return self._store.search_exact(queries, k, radii, self.search)

    def _search_vectors(
        self, queries: Queries, vectors: TransformedVectors, k: int, is_self_search: bool
    ) -> NeighborLists:
        """Traverse and re-rank, then repeat the queries whose neighbors float32 cannot resolve."""
        statuses, transform = np.full(len(queries), RELIABLE, np.int8), self._store.transform

        def search_block(block: slice) -> NeighborLists:
            block_vectors = vectors[block]
            entries = self.select_candidates(block_vectors, k + is_self_search + 2)[0]
            neighbors, distances = self.dataset.rerank_with_distances(
                queries[block], get_indices(entries), k
            )
            radii = transform.convert_distances(neighbors.distances[:, -1])
            last_distances = transform.convert_distances(distances[:, -1])
            last_scores = get_scores(entries)[:, -1]
            classify_unresolved(block_vectors, radii, last_distances, last_scores, statuses[block])
            return neighbors

        block_size = self._store.compute_scan_block_size(len(queries), k, k + 2, n_probe=1)
        neighbors = search_in_blocks(len(queries), block_size, k, search_block)
        if statuses.any():
            with pause_progress():
                if is_self_search:
                    self.is_exact &= refine_groups(
                        self._store, self._build_subindex, neighbors, statuses
                    )
                rows = np.flatnonzero((statuses == UNRESOLVED) & neighbors.distances.any(axis=1))
                upper_bounds = neighbors.distances[rows, -1]
                neighbors.put(rows, self.search_exact(queries[rows], k, upper_bounds))
        return neighbors

    def _build_subindex(self, subset: IndexedDataset, k: int, rng: np.random.Generator) -> Index:
        if (tree := build_kdtree_index(subset, k, self._target)) is not None:
            return tree
        if self._target.recall == 1:
            return BruteForceIndex(subset)
        return build_ivf_subindex(subset, k, rng, target=self._target)

    def compute_clusters(
        self, max_unclustered_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Array]:
        """Run k-means, because a subtree may span several clusters."""
        vectors, row_count = self._store.vectors[:], len(self.dataset)
        if row_count <= max_unclustered_count:
            return vectors, np.arange(row_count)
        permutation = rng.permutation(row_count)
        assignment = train_quantizer(vectors[permutation], compute_list_size(row_count, 0), False)
        labels, sizes = np.empty(row_count, np.int32), assignment.sizes
        labels[permutation[assignment.order]] = np.repeat(np.arange(len(sizes)), sizes)
        return compute_cluster_means(vectors, labels, sizes), labels

    def get_vectors(self, component_count: int, rng: np.random.Generator) -> TransformedVectors:
        return self._store.vectors

    def release_cached_vectors(self) -> None:
        self._store.release_cached_vectors()


def build_kdtree_index(dataset: IndexedDataset, k: int, target: RecallTarget) -> KDTreeIndex | None:
    """Index a shuffled dense `dataset`, or return None if the tree would prune too few leaves."""
    values, row_count = dataset.dense_values, len(dataset)
    max_dimension = SIMD_WIDTH if target.recall > HIGH_RECALL else _MAX_DIMENSION
    if values.shape[1] > max_dimension or row_count < max(_MIN_ROW_COUNT, 16 * k):
        return None
    transform = fit_scaling_transform(values, dataset.ids, dataset.metric.distance is cosine)
    vectors = TransformedVectors(transform, values, dataset.ids).materialize()
    order = _compute_tree_order(vectors[:] if vectors.cache is None else vectors.cache)
    index = KDTreeIndex(dataset.select_rows(order), vectors.select_rows(order), target)
    leaf_count = index.select_candidates(vectors[:_CALIBRATION_QUERY_COUNT], k + 2)[1]
    max_leaves = row_count / PANEL_WIDTH / _LEAF_COST_RATIO
    if target.recall != 1:
        max_leaves = min(max_leaves, _MAX_LEAVES_PER_QUERY * math.sqrt(k / 15))
    return index if leaf_count / _CALIBRATION_QUERY_COUNT <= max_leaves else None
