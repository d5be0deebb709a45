"""The coarse quantizer of the IVF index: it finds the centroids nearest to each vector.

The centroids are scanned exhaustively, with scalar quantization where that resolves them. A block
of nearby vectors scans only the centroids that are near a sample of the block.
"""

import functools

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints, Longs
from lowdim._core.counting_sort import group_by_label
from lowdim._core.threads import run_parallel_blocks
from lowdim._core.topk import INVALID_INDEX, get_indices, get_scores
from lowdim.neighbors.ivf.centroid_scan import scan_centroids
from lowdim.neighbors.ivf.lists import InvertedLists, build_single_list
from lowdim.neighbors.ivf.params import ProbeLimits
from lowdim.neighbors.memory_estimates import compute_query_block_size
from lowdim.neighbors.vector_transform import TransformedVectors

# With fewer centroids, a block needs most of them, so selecting a subset saves nothing.
_MIN_LOCAL_SEARCH_CENTROIDS = 1024
# One vector in this many scans all centroids: a longer stride is faster, but omits more of them.
# It is multiplied by up to 4 as centroids are added, since lists grow and a block spans fewer.
_SAMPLE_STRIDE, _CENTROIDS_PER_STRIDE = 24, 4096
# A sample may omit the centroids of a vector at twice the median distance, so that one scans all.
_OUTLIER_RATIO = 4
_MIN_LIST_SIZE = 16  # From this size, a member moves the centroid by at most a sixteenth.
# A larger list is clamped only if the step to the next score is twice that over so many further
# ranks, on a log scale. That is rare within a cluster, so ordinary rows probe no more lists.
_LOOKAHEAD = 4
# Quantizing a vector and a centroid adds about scale^2 / 6 per coordinate to their score. Below
# this many scale^2 per coordinate, the score is mostly that error.
_MIN_QUANTIZED_SCORE = 0.25
_NO_LIMITS = ProbeLimits()
# A search for a recall of 0.98 probes about 1.5 times the lists within this ratio. More than the
# maximum count would change no decision.
_AMBIGUOUS_SCORE_RATIO, _MAX_AMBIGUITY = 1.5, 96


def _clamp_small_list_scores(nearest_centroids: Doubles, list_sizes: Longs, min_size: int) -> None:
    """Raise, in place, the scores of a query's first lists to that of its `min_size`-th row's.

    Probe costs are relative to the lowest score. The centroid of a list with a few outliers almost
    coincides with them, which would make the cost of every other list too high.
    """
    lists, scores = get_indices(nearest_centroids), get_scores(nearest_centroids)
    last_rank = scores.shape[1] - 1
    if len(rows := np.flatnonzero(list_sizes[lists[:, 0]] < min_size)):
        ranks = (list_sizes[lists[rows]].cumsum(axis=1) < min_size).sum(axis=1)
        reference = scores[rows, np.minimum(ranks, last_rank)]
        is_small = list_sizes[lists[rows, 0]] < _MIN_LIST_SIZE
        lookahead = scores[rows, np.minimum(ranks + _LOOKAHEAD, last_rank)]
        is_isolated = 3 * np.log(reference) > np.log(scores[rows, 0]) + 2 * np.log(lookahead)
        reference *= is_small | is_isolated
        scores[rows] = np.maximum(scores[rows], reference[:, None])


class CoarseQuantizer:
    """Searches `centroids`. Results are sorted top-k entries of list indices and scores.

    A score is a squared distance, plus the centroid's entry in `biases`.
    """

    def __init__(self, centroids: Floats, use_int8: bool, biases: Floats | None = None) -> None:
        self._centroids, self._use_int8 = centroids, use_int8
        self._biases = np.zeros(len(centroids), np.float32) if biases is None else biases
        self._packed_centroids = build_single_list(centroids, use_int8)

    def measure_ambiguity(self, vectors: Floats) -> float:
        """Return the mean number of centroids whose score is near the lowest one of a vector."""
        count, can_stop = (
            min(_MAX_AMBIGUITY, len(self._centroids)),
            np.zeros_like(self._biases, bool),
        )
        scores = get_scores(self._search_centroids(vectors, count, _NO_LIMITS, can_stop))
        return float((scores < _AMBIGUOUS_SCORE_RATIO * scores[:, :1]).sum(axis=1).mean())

    def search_lists(
        self,
        vectors: Floats,
        n_probe: int,
        list_sizes: Longs,
        k: int,
        limits: ProbeLimits = _NO_LIMITS,
        is_local: bool = False,
    ) -> Doubles:
        """Return the `n_probe` nearest lists of each vector, for a search of `k` neighbors.

        Entries beyond `limits` may be invalid (see `scan_centroids`). With `is_local`, the vectors
        are near each other.
        """
        search = self._search_local_centroids if is_local else self._search_centroids
        min_size = max(k, _MIN_LIST_SIZE)
        nearest = search(vectors, n_probe, limits, list_sizes >= min_size)
        _clamp_small_list_scores(nearest, list_sizes, min_size)
        return nearest

    def _search_centroids(
        self, vectors: Floats, n_probe: int, limits: ProbeLimits, can_stop: Array
    ) -> Doubles:
        options = n_probe, limits, can_stop, self._biases
        nearest = scan_centroids(self._packed_centroids, vectors, *options)
        if len(rows := self._find_unresolved(self._packed_centroids, nearest)):
            nearest[rows] = scan_centroids(self._float32_centroids, vectors[rows], *options)
        return nearest

    @functools.cached_property
    def _float32_centroids(self) -> InvertedLists:
        return build_single_list(self._centroids)

    def _find_unresolved(self, scanned: InvertedLists, nearest: Doubles) -> Longs:
        """Return the vectors within quantization error of a centroid, such as near-duplicates."""
        scales = scanned.quantization_scales[get_indices(nearest)[:, 0]]
        min_scores = _MIN_QUANTIZED_SCORE * self._centroids.shape[1] * scales**2
        return np.flatnonzero(get_scores(nearest)[:, 0] < min_scores)

    def _search_local_centroids(
        self, vectors: Floats, n_probe: int, limits: ProbeLimits, can_stop: Array
    ) -> Doubles:
        """Approximate `_search_centroids` for nearby `vectors`, by scanning a subset."""
        centroid_count = len(self._centroids)
        has_few_centroids = centroid_count < max(_MIN_LOCAL_SEARCH_CENTROIDS, 16 * n_probe)
        if has_few_centroids or len(vectors) < 32 * _SAMPLE_STRIDE:
            return self._search_centroids(vectors, n_probe, limits, can_stop)
        stride = _SAMPLE_STRIDE * min(1 + centroid_count // _CENTROIDS_PER_STRIDE, 4)
        sample = vectors[::stride].copy()
        sample_nearest = self._search_centroids(sample, n_probe + 16, _NO_LIMITS, can_stop)
        subset = np.unique(get_indices(sample_nearest))
        packed_subset = build_single_list(self._centroids[subset], self._use_int8)
        options = n_probe, limits, can_stop[subset], self._biases[subset]
        nearest = scan_centroids(packed_subset, vectors, *options)
        unresolved = self._find_unresolved(packed_subset, nearest)
        get_indices(nearest)[:] = np.append(subset, INVALID_INDEX)[get_indices(nearest)]
        min_scores = get_scores(nearest)[:, 0]
        outliers = np.flatnonzero(min_scores > _OUTLIER_RATIO * np.median(min_scores))
        if len(rows := np.union1d(outliers, unresolved)):
            nearest[rows] = self._search_centroids(vectors[rows], n_probe, limits, can_stop)
        return nearest

    def assign_lists(self, vectors: Floats | TransformedVectors) -> tuple[Ints, Floats]:
        """Return the approximately nearest centroid of each vector, and its squared distance."""
        nearest, order = np.empty((len(vectors), 1)), None
        block_size = compute_query_block_size(vectors.shape[1])
        can_stop = np.zeros(len(self._centroids), bool)
        if len(self._centroids) >= _MIN_LOCAL_SEARCH_CENTROIDS:  # Sort, to make the blocks local.
            subset = self._centroids[::12].copy()
            subset_quantizer = CoarseQuantizer(subset, self._use_int8)
            order = group_by_label(subset_quantizer.assign_lists(vectors)[0], len(subset))[0]
        else:
            block_size //= 2

        def assign_block(start: int, stop: int) -> None:
            rows = slice(start, stop) if order is None else order[start:stop]
            nearest[rows] = self._search_local_centroids(vectors[rows], 1, _NO_LIMITS, can_stop)

        run_parallel_blocks(len(vectors), block_size, assign_block)
        return get_indices(nearest)[:, 0], get_scores(nearest)[:, 0]
