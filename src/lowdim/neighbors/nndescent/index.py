"""NN-descent (Dong, Charikar and Li 2011): build a kNN graph by repeated local joins.

Unlike in the paper, the iteration stops when a sample meets the recall target, the candidate sets
grow when it converges early, and regions with low recall are searched again. New queries run a beam
search on the graph.
"""

import functools

import numpy as np

from lowdim._core.arrays import Array, Doubles
from lowdim._core.memory import require_additional_memory
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists
from lowdim._core.progress import pause_progress, report_progress
from lowdim._core.topk import INVALID_INDEX
from lowdim.neighbors.brute import search_brute_force
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.index import Index, RecallTarget, search_in_blocks
from lowdim.neighbors.local_join import CandidateSets, build_candidate_sets, run_local_join
from lowdim.neighbors.nndescent.beam_search import run_beam_search
from lowdim.neighbors.nndescent.initialization import select_seed_strategy
from lowdim.neighbors.recall import RecallEstimator

# Bounds on the neighbors of each row that enter the first joins. Too few converge to a poor graph,
# and the cost of a join is quadratic in their number.
_MIN_CANDIDATES, _MAX_CANDIDATES = 14, 32
# Below this fraction of new candidates, another join would find little, so the sets grow instead.
_CONVERGENCE_THRESHOLD = 0.02
# The time limits of a target that is not strict: pairs of a recall, and the maximum distances for
# each row to reach it, at k <= 15.
_WORK_BUDGETS = [(0.99, 300), (0.95, 1200), (0.88, 5000)]
# The memory of a list entry with its join buffers, and the list length that is reserved at first.
# The sets can then grow once, from 14 to 21, without another reservation.
_BYTES_PER_ENTRY, _RESERVED_LIST_LENGTH = 40, 24
_BEAM_COST_RATIO = 3  # A distance in a beam search costs this many sequential ones in brute force.
# A random sample of this fraction meets most groups of 100 rows. It and as many outliers add about
# a tenth to the distances that NN-descent computes.
_CHECKED_FRACTION = 0.01
# A row is in a poor region if a wider beam replaces more than this rate of its neighbors, and more
# than this multiple of the mean rate. Where that exceeds the last value, every region is poor.
_MAX_MISS_RATE, _MISS_RATE_MARGIN, _MAX_REPAIRABLE_RATE = 0.15, 4, 0.6
_BEAM_FACTORS = (2, 8, 32)  # The first is a cheap check; the last takes about 5,000 distances.
# A query is isolated if its radius is twice that of its last neighbor. Its neighbors may lie in
# clusters that the graph does not connect, so only exact search finds them.
_ISOLATED_SCORE = 1 / 3
# Unless the target is strict, exact search is limited to 32 distances for each indexed row or half
# a second in all, and to 5 ms for a query.
_EXACT_ROW_BUDGET, _NEGLIGIBLE_NANOSECONDS, _MAX_QUERY_NANOSECONDS = 32, 5e8, 5e6
# At most one row in 8 is checked, or this many, so that a repair cannot dominate the build time.
_REPAIR_DIVISOR, _MIN_REPAIR_BUDGET = 8, 2000


def _compute_miss_rates(neighbors: NeighborLists, reference: NeighborLists, k: int) -> Doubles:
    """Return the fraction of each query's first `k` neighbors beyond its `reference` radius."""
    return (neighbors.distances[:, :k] > reference.distances[:, k - 1 : k]).mean(axis=1)


class NNDescentIndex(Index):
    """An approximate kNN graph under any metric."""

    is_exact = False

    def __init__(
        self, dataset: IndexedDataset, k: int, target: RecallTarget, rng: np.random.Generator
    ) -> None:
        """Find `k` neighbors of each position, excluding itself."""
        self._k, self._target = k, target
        self._candidate_count = min(max(k, _MIN_CANDIDATES), _MAX_CANDIDATES)
        list_length = max(k, self._candidate_count)
        require_additional_memory(
            len(dataset) * (_BYTES_PER_ENTRY * max(k, _RESERVED_LIST_LENGTH) - 12 * k + 128),
            f"NN-descent on {len(dataset):,} rows",
            "Lower n_neighbors, or use metric='euclidean' or 'cosine' on dense rows.",
            self,
        )
        self._seeds = select_seed_strategy(dataset, list_length, rng)
        super().__init__(self._seeds.dataset)
        self._recall_estimator = super().create_recall_estimator(k, rng)
        self._neighbors = allocate_neighbor_lists(len(dataset), list_length)
        self._seeds.initialize_neighbors(self._neighbors)
        self._recall_estimator.extend_sample(self._neighbors)
        self._run_descent()
        incomplete = np.flatnonzero(self._neighbors.indices[:, k - 1] == INVALID_INDEX)
        queries = self.dataset.make_self_queries()[incomplete]
        self._neighbors.put(incomplete, self.search_exact(queries, max(k, self._candidate_count)))
        self._repair_regions(rng)

    def search(self, queries: Queries, k: int) -> NeighborLists:
        beam_width, is_strict = max(self._beam_width, k), self._target.is_strict
        neighbors = self._search_graph_in_blocks(queries, beam_width, k)
        # The beam was calibrated on indexed rows, and may be too narrow for outliers.
        scores = self._compute_outlier_scores(neighbors)
        brute_force_cost = len(self.dataset) * self.dataset.pair_cost
        needs_exact_search = scores > max(self._outlier_threshold, _ISOLATED_SCORE)
        needs_exact_search &= is_strict or brute_force_cost <= _MAX_QUERY_NANOSECONDS
        outliers = np.flatnonzero((scores > self._outlier_threshold) & ~needs_exact_search)
        lists = neighbors.take(outliers)
        max_miss_rate = 1 - self._target.recall if is_strict else _MAX_MISS_RATE
        unconverged = self._widen_beam(queries[outliers], lists, k, beam_width, max_miss_rate)[1]
        neighbors.put(outliers, lists)
        needs_exact_search[outliers[unconverged]] = is_strict
        needs_exact_search |= neighbors.indices[:, -1] == INVALID_INDEX
        neighbors.put(needs_exact_search, self.search_exact(queries[needs_exact_search], k))
        return neighbors

    def search_self(self, k: int) -> NeighborLists:
        return self._neighbors.copy_resized(k)

    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        return search_brute_force(self.dataset, queries, k)

    def create_recall_estimator(self, k: int, rng: np.random.Generator) -> RecallEstimator:
        return self._recall_estimator if k == self._k else super().create_recall_estimator(k, rng)

    def _run_descent(self) -> None:
        """Run local joins until the sample meets the target. Grow the sets if they converge."""
        row_count, sample = len(self.dataset), self._recall_estimator.sample
        pairs_per_row, previous_indices = 0.0, None
        while not self._should_stop(self._neighbors.take(sample), pairs_per_row):
            indices = self._neighbors.indices[:, : self._candidate_count].copy()
            sets, previous_indices = build_candidate_sets(indices, previous_indices), indices
            pairs_per_row += run_local_join(self.dataset, sets, self._neighbors) / row_count
            report_progress(pairs_per_row / (pairs_per_row + 100))
            new_count = (sets.old_offsets - sets.offsets[:-1]).sum()
            if new_count <= _CONVERGENCE_THRESHOLD * len(sets.members):
                previous_indices = None
                self._grow_candidate_count()
                pairs_per_row += self._candidate_count**2 / 2  # The next join's minimum cost.

    def _grow_candidate_count(self) -> None:
        row_count = len(self.dataset)
        increment = min(self._candidate_count // 2, row_count - self._candidate_count)
        self._candidate_count += increment
        if self._candidate_count > max(self._k, _RESERVED_LIST_LENGTH):
            require_additional_memory(
                row_count * increment * _BYTES_PER_ENTRY,
                f"NN-descent on {row_count:,} rows with {self._candidate_count} candidates each",
                "Fit a sample of the rows.",
                self,
            )
        self._neighbors = self._neighbors.copy_resized(max(self._candidate_count, self._k))

    def _should_stop(self, sample_neighbors: NeighborLists, pairs_per_row: float) -> bool:
        """Return whether the sample meets the target, or `pairs_per_row` exceeds the budget."""
        recalls = self._recall_estimator.compute_query_recalls(sample_neighbors)
        recall = recalls.mean() - self._target.is_strict * recalls.std() / np.sqrt(len(recalls))
        budgets = [(1, np.inf)] if self._target.is_strict else _WORK_BUDGETS
        scale = max(1, self._k / 15)
        return pairs_per_row > len(self.dataset) or not any(
            recall < min(budget_recall, self._target.recall) and pairs_per_row < max_pairs * scale
            for budget_recall, max_pairs in budgets
        )

    def _repair_regions(self, rng: np.random.Generator) -> None:
        """Find and search again the groups of rows whose recall is far below the mean.

        A wider beam checks the outliers and a random sample. Wherever it finds many misses, it
        also checks the adjacent rows.
        """
        row_count, list_length = self._neighbors.indices.shape
        graph, estimator = self._graph, self._recall_estimator
        recall = estimator.compute_query_recalls(self._neighbors.take(estimator.sample)).mean()
        max_miss_rate = max(_MAX_MISS_RATE, _MISS_RATE_MARGIN * (1 - recall))
        is_checked = rng.random(len(self.dataset)) < _CHECKED_FRACTION
        scores = self._compute_outlier_scores(self._neighbors)
        is_checked |= scores > self._outlier_threshold
        self._search_outliers_exactly(scores, max_miss_rate)
        pending = np.flatnonzero(is_checked)
        budget = max(row_count // _REPAIR_DIVISOR, _MIN_REPAIR_BUDGET)
        while len(pending := pending[:budget]) and max_miss_rate < _MAX_REPAIRABLE_RATE:
            queries, lists = (
                self.dataset.make_self_queries()[pending],
                self._neighbors.take(pending),
            )
            rows = pending[self._widen_beam(queries, lists, self._k, list_length, max_miss_rate)[0]]
            self._neighbors.put(pending, lists)
            budget -= len(pending)
            adjacent = [graph.members[graph.offsets[i] : graph.offsets[i + 1]] for i in rows]
            pending = np.unique(np.concatenate([rows, *adjacent]))
            pending = pending[~is_checked[pending]]
            is_checked[pending] = True
        del self._graph  # Queries rebuild it from the repaired lists.

    def _search_outliers_exactly(self, scores: Doubles, max_miss_rate: float) -> None:
        """Take the rows by descending score, in growing batches, until a batch has few misses."""
        row_count, list_length = self._neighbors.indices.shape
        affordable_count = int(_NEGLIGIBLE_NANOSECONDS / (row_count * self.dataset.pair_cost))
        pending = np.argsort(-scores, kind="stable")[: max(_EXACT_ROW_BUDGET, affordable_count)]
        batch_size = _EXACT_ROW_BUDGET // 4
        while len(pending):
            rows, pending = pending[:batch_size], pending[batch_size:]
            with pause_progress():
                exact = self.search_exact(self.dataset.make_self_queries()[rows], list_length)
            miss_rate = _compute_miss_rates(self._neighbors.take(rows), exact, self._k).mean()
            self._neighbors.put(rows, exact)
            if miss_rate <= max_miss_rate:
                return
            batch_size *= 2

    def _compute_outlier_scores(self, neighbors: NeighborLists) -> Doubles:
        """Return the relative excess of each query's radius over that of its last neighbor."""
        rank = min(self._k, neighbors.indices.shape[1]) - 1
        radii = neighbors.distances[:, rank]
        neighbor_radii = self._neighbors.distances[neighbors.indices[:, rank], self._k - 1]
        with np.errstate(invalid="ignore", over="ignore"):
            return np.nan_to_num((radii - neighbor_radii) / (abs(radii) + abs(neighbor_radii)))

    @functools.cached_property
    def _outlier_threshold(self) -> float:
        scores = self._compute_outlier_scores(self._neighbors)
        return max(float(np.quantile(scores, 1 - _CHECKED_FRACTION)), 0)

    def _widen_beam(
        self,
        queries: Queries,
        neighbors: NeighborLists,
        k: int,
        beam_width: int,
        max_miss_rate: float,
    ) -> tuple[Array, Array]:
        """Improve `neighbors` with wider beams, while that replaces many of the first `k`.

        Return the indices of the queries that the first beam improved, and those that the last did.
        """
        pending, improved, list_length = np.arange(len(queries)), [], neighbors.indices.shape[1]
        for factor in _BEAM_FACTORS:
            batch, before, width = queries[pending], neighbors.take(pending), factor * beam_width
            with pause_progress():
                if len(self.dataset) <= _BEAM_COST_RATIO * width * self._candidate_count:
                    after = self.search_exact(batch, list_length)
                else:
                    after = self._search_graph_in_blocks(batch, width, list_length, before)
            neighbors.put(pending, after)
            pending = pending[_compute_miss_rates(before, after, k) > max_miss_rate]
            improved.append(pending)
            if not len(pending):
                break
        return improved[0], improved[-1]

    @functools.cached_property
    def _graph(self) -> CandidateSets:
        return build_candidate_sets(self._neighbors.indices[:, : self._candidate_count].copy())

    @functools.cached_property
    def _beam_width(self) -> int:
        """The smallest width at which the sample meets the target, each row excluding itself."""
        sample = self.dataset.make_self_queries()[self._recall_estimator.sample]
        width, pairs_per_node = max(self._k + 1, 8), self._candidate_count / 2
        while not self._should_stop(self._search_graph(sample, width), width * pairs_per_node):
            width += width // 2
        return width

    def _search_graph_in_blocks(
        self, queries: Queries, beam_width: int, k: int, initial: NeighborLists | None = None
    ) -> NeighborLists:
        def search_block(block: slice) -> NeighborLists:
            block_initial = None if initial is None else initial.take(block)
            return self._search_graph(queries[block], beam_width, block_initial).copy_resized(k)

        query_cost = beam_width * self._candidate_count * self.dataset.pair_cost
        block_size = int(np.clip(2e7 / query_cost, 16, 256))
        return search_in_blocks(len(queries), block_size, k, search_block)

    def _search_graph(
        self, queries: Queries, beam_width: int, initial: NeighborLists | None = None
    ) -> NeighborLists:
        graph = self._graph
        if initial is None:
            entry_points = self._seeds.find_entry_points(queries)
            initial = self.dataset.rerank_candidates(queries, entry_points, beam_width)
        beams = initial.copy_resized(beam_width)
        run_beam_search(self.dataset, graph, 2 * self._candidate_count, queries, beams)
        return beams
