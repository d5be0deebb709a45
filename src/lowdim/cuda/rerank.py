"""Re-rank candidate lists by float64 distances, and certify that rounding lost no neighbor."""

from typing import Any, NamedTuple

import cupy as cp
import numpy as np

from lowdim._core.topk import INVALID_INDEX
from lowdim.cuda.encoding import (
    LANE_COUNT,
    Points,
    RobustScaler,
    bound_score,
    finish_distance,
    sum_lanes,
    sum_squares,
)
from lowdim.cuda.launch import DeviceArray, float64, get_thread_index, int32, kernel
from lowdim.cuda.topk import KEY_MASK, CandidateLists, get_position

_PARALLEL_LIMIT = np.float64(1e-29)  # A smaller squared chord between unit vectors is rounding.


class DeviceNeighbors(NamedTuple):
    """The positions of each query's neighbors, nearest first, and their distances."""

    positions: DeviceArray
    distances: DeviceArray


@kernel
def _sum_pair_squares(
    count: int,
    x: DeviceArray,
    x_factors: DeviceArray,
    x_ids: DeviceArray,
    y: DeviceArray,
    y_factors: DeviceArray,
    y_ids: DeviceArray,
    self_indices: DeviceArray,
    keys: DeviceArray,
    counts: DeviceArray,
    partial_sums: DeviceArray,
) -> None:
    t, size = get_thread_index(), int32(keys.shape[1])
    if t < count:
        q, slot = t // LANE_COUNT // size, t // LANE_COUNT % size
        if slot < counts[q]:
            i, j, lane = (
                x_ids[q],
                y_ids[get_position(keys[q, slot], self_indices[q])],
                t % LANE_COUNT,
            )
            partial_sums[t] = sum_squares(x, i, x_factors[i], y, j, y_factors[j], lane, LANE_COUNT)


@kernel
def _finish_pair_distances(
    count: int,
    x: DeviceArray,
    x_factors: DeviceArray,
    x_ids: DeviceArray,
    y: DeviceArray,
    y_factors: DeviceArray,
    y_ids: DeviceArray,
    self_indices: DeviceArray,
    keys: DeviceArray,
    counts: DeviceArray,
    partial_sums: DeviceArray,
    distances: DeviceArray,
    score_bits: DeviceArray,
) -> None:
    t, size = get_thread_index(), int32(keys.shape[1])
    if t < count:
        q, slot = t // size, t % size
        if slot < counts[q]:
            i, j = x_ids[q], y_ids[get_position(keys[q, slot], self_indices[q])]
            total = sum_lanes(partial_sums, t)
            distances[q, slot] = finish_distance(total, x, i, x_factors[i], y, j, y_factors[j])
            score_bits[q, slot] = keys[q, slot] >> 32


@kernel
def _write_nearest(
    count: int,
    self_indices: DeviceArray,
    keys: DeviceArray,
    counts: DeviceArray,
    distances: DeviceArray,
    angular: bool,
    output_rows: DeviceArray,
    nearest_positions: DeviceArray,
    nearest_distances: DeviceArray,
) -> None:
    """Sort each candidate list by counting the candidates that precede each one."""
    t, size = get_thread_index(), int32(keys.shape[1])
    if t >= count:
        return
    q, slot = t // size, t % size
    rank, position, distance = slot, INVALID_INDEX, float64(np.inf)
    if slot < counts[q]:
        key, distance, rank = keys[q, slot], distances[q, slot], 0
        for other in range(counts[q]):
            other_distance = distances[q, other]
            if other_distance < distance or (
                other_distance == distance and (keys[q, other] & KEY_MASK) < (key & KEY_MASK)
            ):
                rank += 1
        position = get_position(key, self_indices[q])
        if angular:
            squared = distance * distance
            distance = min(squared / 2, 2) if squared > _PARALLEL_LIMIT else np.float64(0)
    if rank < nearest_positions.shape[1]:
        nearest_positions[output_rows[q], rank] = position
        nearest_distances[output_rows[q], rank] = distance


@kernel
def _flag_inexact_queries(
    count: int,
    counts: DeviceArray,
    thresholds: DeviceArray,
    scores: DeviceArray,
    distances: DeviceArray,
    norms: DeviceArray,
    scale: Any,
    eps: Any,
    code_size: int,
    k: int,
    flags: DeviceArray,
) -> None:
    """A query is exact if no candidate as near as its `k` nearest can score above the threshold.

    The bound itself is checked on the candidate list, in case the GPU multiplies less precisely.
    """
    q = get_thread_index()
    if q < count:
        threshold, certified, violations = np.float64(thresholds[q]), 0, 0
        for slot in range(counts[q]):
            bound = bound_score(distances[q, slot] * scale, norms[q], eps, code_size)
            certified += int32(bound < threshold)
            violations += int32(bound < np.float64(scores[q, slot]))
        flags[q] = threshold < np.inf and (certified < k or violations > 0)


def rerank_candidates(
    candidate_lists: CandidateLists,
    queries: Points,
    self_indices: DeviceArray,
    candidates: Points,
    scaler: RobustScaler,
    output: tuple[DeviceNeighbors, DeviceArray],
    certification: tuple[DeviceArray, DeviceArray] | None,
) -> None:
    """Write each query's nearest candidates to `output`: the lists, and the row for each query.

    `certification` holds the norms of the queries' codes, and receives a flag for each query that
    may miss a neighbor because of rounding.
    """
    keys, counts, thresholds = (
        candidate_lists.keys,
        candidate_lists.counts,
        candidate_lists.thresholds,
    )
    pairs = (*queries.arrays, *candidates.arrays, self_indices, keys, counts)
    partial_sums = cp.empty(keys.size * LANE_COUNT, np.float64)
    distances = cp.empty(keys.shape, np.float64)
    scores = cp.empty(keys.shape, thresholds.dtype)
    _sum_pair_squares(partial_sums.size, *pairs, partial_sums)
    score_bits = scores.view(f"i{scores.itemsize}")
    _finish_pair_distances(keys.size, *pairs, partial_sums, distances, score_bits)
    neighbors, rows = output
    _write_nearest(
        keys.size, self_indices, keys, counts, distances, scaler.angular, rows, *neighbors
    )
    if certification is not None:
        norms, flags = certification
        rounding = (
            np.float64(scaler.scale),
            np.float64(np.finfo(scores.dtype).eps),
            scaler.code_size,
        )
        candidate_arrays = (counts, thresholds, scores, distances, norms)
        _flag_inexact_queries(
            len(keys), *candidate_arrays, *rounding, neighbors.positions.shape[1], flags
        )
