"""Choose `n_probe` and the other IVF search parameters for a recall target.

`run_calibration_search` searches a sample with far larger parameters than any target needs, and
treats the result as ground truth. `CalibrationResult.choose_search_params` then takes quantiles of
the ranks at which the true neighbors appeared, among the lists and among the candidates.
"""

import functools
import math
from dataclasses import dataclass, replace

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Ints
from lowdim._core.kernels import kernel
from lowdim._core.microkernels import estimate_scan_rate
from lowdim._core.neighbor_lists import allocate_neighbor_lists
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.topk import get_indices, get_scores
from lowdim.neighbors.index import HIGH_RECALL, RecallTarget
from lowdim.neighbors.ivf.coarse_quantizer import CoarseQuantizer
from lowdim.neighbors.ivf.lists import InvertedLists
from lowdim.neighbors.ivf.params import IVFSearchParams, compute_probe_cost
from lowdim.neighbors.ivf.store import VectorStore
from lowdim.neighbors.local_join import LOCAL_JOIN_NEIGHBOR_COUNTS
from lowdim.neighbors.recall import ReferenceSample

# Queries, for k <= 30. With 15 neighbors each, a miss rate of 1% is about 75 observed misses.
_CALIBRATION_SAMPLE_SIZE = 512
# Calibration quadruples `n_probe` from here until that suffices. Above this many words for each
# vector, probes are expensive, and it starts with an eighth as many.
_INITIAL_N_PROBE, _MAX_CHEAP_WORD_COUNT = 128, 256

# The time limits of a target that is not strict: pairs of a recall, and the maximum words that a
# query scans to reach it. Data that misses even the last has no meaningful neighbors.
_WORK_BUDGETS = [(0.992, 180_000), (0.88, 5_000_000)]
MAX_SCANNED_WORDS = _WORK_BUDGETS[-1][1]
# More columns, neighbors and rows slow down any search, so the budgets grow with them.
_WORDS_PER_COLUMN, _BASE_NEIGHBOR_COUNT, _BASE_ROW_COUNT = 450, 50, 200_000
_NEGLIGIBLE_WORK = 2e9  # Words for all queries together, which any dataset may spend.

# In a larger dataset, a random row access also misses the TLB, which makes a local join slower.
_LARGE_DATASET_VALUES = 1 << 27
# Up to this dimension a local join is cheap, and repairs the poorly chosen probes of outliers.
_MAX_CHEAP_JOIN_DIMENSION = 32
_DESCENT_MISS_RATE = 0.12  # A local join reduces a miss rate m to about m (m + this).
# Reverse edges leave at most the fraction a + b m of a miss rate m: 0.81 on images, 0.72 on text
# embeddings and 0.4 on tables. The slope is a margin for noise, where few edges are mutual.
_REVERSE_MISS_FRACTION, _REVERSE_MISS_SLOPE = 0.78, 1.5
_REVERSE_EDGE_NANOSECONDS = 20.0
_MAX_REVERSE_WORK_FRACTION = 0.02  # At this cost they are added even if they replace no probes.

# A query is searched again at this multiple of the mean miss rate. With the floor, that is a recall
# of 0.9, and affects about 1% of the rows of images and embeddings.
_MISS_RATE_MARGIN, _MIN_MISS_RATE = 4, 0.025
# A group with many equally near lists lowers the affordable probe cost for all rows. Each row
# therefore scans this fraction of the mean number of lists, which few uniform rows fall below.
_MIN_N_PROBE_FRACTION = 0.4
# Ordinary rows are above this times the square of the sample's lowest decile: the more that a
# projection drops, the more it varies between rows.
_SCORE_RATIO_MARGIN = 0.7
# Margins below a low quantile of the sample's last probe costs. About 1% of ordinary rows are below
# the strict one, and hardly any below the other.
_STRICT_COST_MARGIN, _COST_MARGIN, _LOW_COST_FRACTION = 0.7, 0.4, 0.02
# An outlier's radius is this multiple of one that this fraction of the sample exceeds. A group that
# is larger than the fraction affects the calibration itself.
_OUTLIER_MARGIN, _OUTLIER_FRACTION = 1.5, 0.03
# In high dimension the radii concentrate, so it may instead exceed that one by this multiple of its
# excess over the median: over 5 standard deviations in all, if radii were normal.
_OUTLIER_SPREAD_MARGIN = 2


@kernel(writes="out")
def _fill_ranks(rankings: Ints, items: Ints, out: Ints) -> None:
    for i in range(len(rankings)):
        for j in range(items.shape[1]):
            rank = 0
            while rank < rankings.shape[1] and rankings[i, rank] != items[i, j]:
                rank += 1
            out[i, j] = rank


def _find_ranks(rankings: Ints, items: Array) -> Ints:
    """Return the index of `items[i, j]` in `rankings[i]`, or that row's length if it is absent."""
    ranks = np.empty(items.shape, np.int32)
    _fill_ranks(np.ascontiguousarray(rankings), items.astype(np.int32), ranks)
    return ranks


@dataclass(frozen=True)
class CalibrationResult:
    """For each sampled query: its nearest centroids, its candidates, and its true neighbors."""

    lists: InvertedLists
    nearest_centroids: Doubles
    candidates: Ints
    candidate_scores: Floats
    ground_truth: Ints
    radii: Doubles
    """The distance from each query to its last true neighbor, after the vector transform."""
    reference: ReferenceSample

    @functools.cached_property
    def _probe_ranks(self) -> Ints:
        """The rank of each true neighbor's list among the query's nearest centroids."""
        list_indices = np.searchsorted(self.lists.row_offsets, self.ground_truth, side="right") - 1
        return _find_ranks(get_indices(self.nearest_centroids), list_indices)

    @functools.cached_property
    def _candidate_ranks(self) -> Ints:
        """The rank of each true neighbor among the query's candidates."""
        return _find_ranks(self.candidates, self.ground_truth)

    @functools.cached_property
    def _probe_costs(self) -> Floats:
        return compute_probe_cost(get_scores(self.nearest_centroids))

    @functools.cached_property
    def _neighbor_costs(self) -> Floats:
        """The probe cost of each true neighbor's list."""
        return np.take_along_axis(self._probe_costs, self._probe_ranks, axis=1)

    @functools.cached_property
    def _probe_work(self) -> Array:
        """The contribution of each probe to the mean words that a query scans."""
        list_work = self.lists.sizes * (self.lists.code_word_count / len(self.ground_truth))
        return list_work[get_indices(self.nearest_centroids)]

    @functools.cached_property
    def _work_by_cost(self) -> tuple[Floats, Doubles]:
        """The sorted probe costs, and the mean words that a query scans up to each."""
        order = np.argsort(self._probe_costs, axis=None)
        return self._probe_costs.ravel()[order], np.cumsum(self._probe_work.ravel()[order])

    def _estimate_work(self, params: IVFSearchParams) -> float:
        return float(self._probe_work[self._probe_costs <= params.max_probe_cost].sum())

    def _estimate_miss_rate(self, max_work: float) -> float:
        if self._probe_work.sum() <= max_work:
            return 0.0
        costs, work = self._work_by_cost
        max_probe_cost = costs[min(int(np.searchsorted(work, max_work)), len(work) - 1)]
        probe_miss_rate = (self._neighbor_costs > max_probe_cost).mean()
        return float(min(2 * probe_miss_rate, probe_miss_rate + 0.02))

    def _is_converged(self, target: RecallTarget) -> bool:
        """Return whether every list was probed, or the last three quarters had few neighbors."""
        n_probe = self.nearest_centroids.shape[1]
        late_fraction = (self._probe_ranks >= n_probe // 4).mean()
        return bool(n_probe == len(self.lists) or late_fraction <= _compute_stage_miss_rate(target))

    def has_enough_probes(self, target: RecallTarget) -> bool:
        """Return whether this search has converged, or is already far beyond the work budget."""
        exceeds_budget = self._probe_work.sum() > 2 * MAX_SCANNED_WORDS
        return self._is_converged(target) or bool(exceeds_budget and not target.is_strict)

    def get_reference(self, target: RecallTarget) -> ReferenceSample | None:
        """Return the sample's result, unless more probes or candidates might still improve it."""
        is_accurate = self._is_converged(target) and self.is_encoding_accurate(target)
        return self.reference if is_accurate else None

    def is_encoding_accurate(self, target: RecallTarget) -> bool:
        """Return whether the last quarter of the candidates contained almost no true neighbor."""
        rank = _compute_upper_quantile(self._candidate_ranks, _compute_stage_miss_rate(target))
        return rank < 0.75 * self.candidates.shape[1]

    def choose_search_params(
        self, target: RecallTarget, column_count: int
    ) -> tuple[IVFSearchParams, IVFSearchParams]:
        """Return the cheapest parameters that meet `target`: for `search`, and `search_self`."""
        k, row_count = self.ground_truth.shape[1], self.lists.row_offsets[-1]
        miss_rate = 1 - target.recall
        if not target.is_strict:
            min_budget = max(_NEGLIGIBLE_WORK / row_count, _WORDS_PER_COLUMN * column_count)
            scale = max(1, k / _BASE_NEIGHBOR_COUNT) * max(1, row_count / _BASE_ROW_COUNT) ** 0.4
            affordable_miss_rate = min(
                max(1 - recall, self._estimate_miss_rate(scale * max(budget, min_budget)))
                for recall, budget in _WORK_BUDGETS
            )
            miss_rate = max(miss_rate, affordable_miss_rate)
        params = self._choose_params_for_miss_rate(miss_rate, target.is_strict)
        if k not in LOCAL_JOIN_NEIGHBOR_COUNTS:
            return params, params

        # A local join allows fewer probes. Solve m (m + _DESCENT_MISS_RATE) = miss_rate for m.
        scan_miss_rate = math.sqrt(miss_rate + _DESCENT_MISS_RATE**2 / 4) - _DESCENT_MISS_RATE / 2
        reduced_params = self._choose_params_for_miss_rate(scan_miss_rate, target.is_strict)
        access_nanoseconds = 30 if row_count * column_count < _LARGE_DATASET_VALUES else 100
        join_work = k**2 / 2 * (access_nanoseconds + column_count / 4) * estimate_scan_rate()
        # Misses that concentrate in one group mean that it resembles noise, where joins fail.
        is_uniform = 2 * params.max_miss_rate >= _MISS_RATE_MARGIN * miss_rate
        if is_uniform and self._estimate_work(reduced_params) + join_work < self._estimate_work(
            params
        ):
            return params, replace(reduced_params, refine_with_nndescent=True)
        use_join = column_count <= _MAX_CHEAP_JOIN_DIMENSION and target.recall > HIGH_RECALL
        if use_join:
            return params, replace(params, refine_with_nndescent=True)

        # Reverse edges allow fewer probes too. They rarely help outliers, so the checks stay.
        work, reverse_work = self._estimate_work(params), k * _REVERSE_EDGE_NANOSECONDS
        reverse_work *= estimate_scan_rate()
        if is_uniform and not target.is_strict:
            kept_fraction = min(_REVERSE_MISS_FRACTION + _REVERSE_MISS_SLOPE * miss_rate, 1)
            reduced_params = self._choose_params_for_miss_rate(miss_rate / kept_fraction, False)
            if self._estimate_work(reduced_params) + reverse_work < work:
                return params, replace(
                    reduced_params, add_reverse_edges=True, max_miss_rate=params.max_miss_rate
                )
        is_negligible = reverse_work < _MAX_REVERSE_WORK_FRACTION * work
        return params, replace(params, add_reverse_edges=is_negligible)

    def _choose_params_for_miss_rate(self, miss_rate: float, is_strict: bool) -> IVFSearchParams:
        """Choose `rerank_count`, `max_probe_cost` and `n_probe`, which share the `miss_rate`."""
        costs, neighbor_costs = self._probe_costs, self._neighbor_costs
        # The sample is too small to show very rare misses, so a strict target adds a margin.
        margin = 1.5 if is_strict and miss_rate * neighbor_costs.size < 4 else 1
        last_rank = _compute_upper_quantile(self._candidate_ranks, min(miss_rate / 2, 0.02))
        rerank_count = int(max(last_rank * margin + 1, self.ground_truth.shape[1] + 3))
        probe_miss_rate = max(miss_rate / 2, miss_rate - 0.02)
        max_probe_cost = _compute_upper_quantile(neighbor_costs, probe_miss_rate) * margin
        probed_ranks = self._probe_ranks[neighbor_costs <= max_probe_cost]
        last_probe = _compute_upper_quantile(probed_ranks, miss_rate / 16)
        n_probe = int(min((last_probe + 1) * margin, costs.shape[1]))
        probed_fraction = (costs[:, :n_probe] <= max_probe_cost).mean()
        min_n_probe = int(_MIN_N_PROBE_FRACTION * n_probe * probed_fraction)

        # The thresholds at which a query is searched again.
        is_missed = (neighbor_costs > max_probe_cost) & (self._probe_ranks >= min_n_probe)
        typical_rate = miss_rate if is_strict else _estimate_typical_miss_rate(is_missed, miss_rate)
        low_cost = _compute_upper_quantile(costs[:, n_probe - 1], 1 - _LOW_COST_FRACTION)
        last_scores = self.candidate_scores[:, min(rerank_count, self.candidates.shape[1]) - 1]
        low_score_ratio = _compute_upper_quantile(last_scores / self.radii**2, 0.9)
        high_radius = _compute_upper_quantile(self.radii, _OUTLIER_FRACTION)
        spread = high_radius - _compute_upper_quantile(self.radii, 0.5)
        return IVFSearchParams(
            rerank_count=rerank_count,
            n_probe=n_probe,
            max_probe_cost=max_probe_cost,
            min_n_probe=min_n_probe,
            max_miss_rate=_MISS_RATE_MARGIN * typical_rate,
            min_score_ratio=_SCORE_RATIO_MARGIN * min(low_score_ratio, 1) ** 2,
            min_last_probe_cost=low_cost * (_STRICT_COST_MARGIN if is_strict else _COST_MARGIN),
            max_radius=min(
                _OUTLIER_MARGIN * high_radius, high_radius + _OUTLIER_SPREAD_MARGIN * spread
            ),
        )


def run_calibration_search(
    store: VectorStore,
    quantizer: CoarseQuantizer,
    k: int,
    target: RecallTarget,
    rng: np.random.Generator,
) -> CalibrationResult:
    """Search a sample of the indexed rows for `k` neighbors, counting the row itself."""
    dataset, lists, other_count = store.dataset, store.lists, max(k - 1, 1)
    rerank_count = k + min(2 * k, 64 + k // 2) + 35
    sample_size = min(_CALIBRATION_SAMPLE_SIZE * 30 // max(k, 30), len(dataset) // 24)
    sample_size = min(max(sample_size, _CALIBRATION_SAMPLE_SIZE // 4), len(dataset) // 8)
    sample = np.sort(rng.choice(len(dataset), sample_size, replace=False))
    queries, vectors = dataset.make_self_queries()[sample], store.vectors[sample]
    neighbors = allocate_neighbor_lists(sample_size, other_count)
    block_size = compute_block_size(rerank_count * dataset.values_per_row, 1 << 22)

    def rerank_block(start: int, stop: int) -> None:
        block = slice(start, stop)
        reranked = dataset.rerank_candidates(queries[block], candidates[block], other_count)
        neighbors.put(block, reranked)

    n_probe = max(
        _INITIAL_N_PROBE // (8 if lists.code_word_count > _MAX_CHEAP_WORD_COUNT else 1), k
    )
    while True:
        n_probe = n_probe if 2 * n_probe < len(lists) else len(lists)
        nearest_centroids = quantizer.search_lists(vectors, n_probe, lists.sizes, other_count)
        entries = lists.scan_in_parallel(vectors, rerank_count, get_indices(nearest_centroids))
        candidates = get_indices(entries)
        run_parallel_blocks(sample_size, block_size, rerank_block)
        radii = np.clip(store.transform.convert_distances(neighbors.distances[:, -1]), 1e-18, 1e18)
        scores, reference = get_scores(entries), ReferenceSample(sample, neighbors.distances)
        result = CalibrationResult(
            lists, nearest_centroids, candidates, scores, neighbors.indices, radii, reference
        )
        if result.has_enough_probes(target):
            return result
        n_probe *= 4


def _estimate_typical_miss_rate(is_missed: Array, mean_rate: float) -> float:
    """Return the miss rate of most queries, which a difficult minority does not raise.

    It follows from the fraction of the queries that miss none of up to 15 neighbors.
    """
    is_missed = is_missed[:, :: -(-is_missed.shape[1] // 15)]
    rate = 1 - (~is_missed.any(axis=1)).mean() ** (1 / is_missed.shape[1])
    return float(max(min(rate, mean_rate), _MIN_MISS_RATE))


def _compute_stage_miss_rate(target: RecallTarget) -> float:
    """Return the miss rate allowed to each of the two stages: probing, and top-k selection."""
    recall = target.recall if target.is_strict else min(target.recall, _WORK_BUDGETS[0][0])
    return (1 - recall) / 2


def _compute_upper_quantile(values: Array, fraction_above: float) -> float:
    rank = math.ceil((1 - fraction_above) * (values.size - 1))
    return float(np.partition(values, rank, axis=None)[rank])
