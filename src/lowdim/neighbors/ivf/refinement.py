"""Repeat the IVF queries whose result is unreliable, with larger `n_probe` and `rerank_count`.

The cost for each query is bounded, unless the recall target is strict.
"""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lowdim._core.arrays import Array
from lowdim._core.neighbor_lists import NeighborLists
from lowdim.neighbors.dataset import Queries, merge_neighbor_lists
from lowdim.neighbors.ivf.params import IVFSearchParams
from lowdim.neighbors.ivf.reliability import HIGH_RESIDUAL, RELIABLE, TRUNCATED, UNRESOLVED
from lowdim.neighbors.ivf.tuning import MAX_SCANNED_WORDS
from lowdim.neighbors.vector_transform import TransformedVectors

if TYPE_CHECKING:
    from lowdim.neighbors.ivf.index import IVFIndex

_GROWTH_FACTOR = 4  # For each round. The earlier rounds then add a third to the cost of the last.
_COST_GROWTH_FACTOR = _GROWTH_FACTOR**0.5  # A probe cost grows as the square root of its rank.
_MAX_ROUNDS = 4  # From about 20 candidates to 5,000: under a millisecond for each query.
_UNRESOLVED_ROUNDS = 2  # The candidates then cover any group that is too small for a subindex.
_MAX_RERANK_COUNT = 8192  # The bound of `_MAX_ROUNDS`, for a search that starts with many.


def _increase_params(index: IVFIndex, params: IVFSearchParams, status: int) -> IVFSearchParams:
    lists, row_count, rerank_count = index.store.lists, len(index.dataset), params.rerank_count
    if index.has_approximate_scores or status == UNRESOLVED:
        max_rerank_count = min(max(_MAX_RERANK_COUNT, rerank_count), row_count)
        rerank_count = min(rerank_count * _GROWTH_FACTOR, max_rerank_count)
    max_n_probe = len(lists)
    if not index.target.is_strict:
        affordable_n_probe = MAX_SCANNED_WORDS * len(lists) // (row_count * lists.code_word_count)
        max_n_probe = min(max_n_probe, affordable_n_probe)
    max_probe_cost = _COST_GROWTH_FACTOR * params.max_probe_cost
    return replace(
        params,
        rerank_count=rerank_count,
        n_probe=min(params.n_probe * _GROWTH_FACTOR, max(max_n_probe, params.n_probe)),
        max_probe_cost=np.inf if status == HIGH_RESIDUAL else max_probe_cost,
        min_n_probe=params.min_n_probe * _GROWTH_FACTOR,
        min_last_probe_cost=params.min_last_probe_cost * _COST_GROWTH_FACTOR,
    )


def refine_queries(
    index: IVFIndex,
    queries: Queries,
    vectors: TransformedVectors,
    params: IVFSearchParams,
    neighbors: NeighborLists,
    statuses: Array,
) -> None:
    """Improve the `neighbors` whose status is not reliable, each independently of the others."""
    k, statuses = neighbors.indices.shape[1], statuses.copy()
    statuses[(neighbors.distances == 0).all(axis=1)] = RELIABLE
    # With a single list, another scan would cost as much as exact search.
    unresolved_rounds = 0 if index.quantizer is None else _UNRESOLVED_ROUNDS
    rounds = {TRUNCATED: _MAX_ROUNDS, HIGH_RESIDUAL: _MAX_ROUNDS, UNRESOLVED: unresolved_rounds}
    pending_by_status = {status: np.flatnonzero(statuses == status) for status in rounds}
    for status, pending in pending_by_status.items():
        # Estimates are noisy, so a query that failed one test must pass a stricter one.
        retry_params = replace(params, max_miss_rate=params.max_miss_rate / 2)
        if status == HIGH_RESIDUAL:  # Continue until the scores, as lower bounds, prove the result.
            retry_params = replace(retry_params, min_score_ratio=1.0)
        for _ in range(rounds[status]):
            if not len(pending):
                break
            retry_params = _increase_params(index, retry_params, status)
            result, statuses[pending] = index.scan_and_rerank(
                queries[pending], vectors.select_rows(pending), k, retry_params
            )
            merged = neighbors.take(pending)
            merge_neighbor_lists(queries.self_indices[pending], result, merged)
            neighbors.put(pending, merged)
            pending = pending[statuses[pending] != RELIABLE]
    needs_exact_search = statuses != RELIABLE if index.target.is_strict else statuses == UNRESOLVED
    if len(pending := np.flatnonzero(needs_exact_search)):
        upper_bounds = neighbors.distances[pending, -1]
        neighbors.put(pending, index.search_exact(queries[pending], k, upper_bounds))
