"""Exact search among the inverted lists that each query probes; by default, among all points.

Scores come from float16 products. Queries whose result the rounding bound cannot certify are
scanned again in float32, and then by direct differences. So a result depends neither on how the
GPU rounds a product nor on the other queries.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from lowdim._core.arrays import Array, Ints, compute_prefix_sum
from lowdim._core.progress import report_progress
from lowdim._core.topk import INVALID_INDEX
from lowdim.cuda.blas import Tile, multiply_tiles
from lowdim.cuda.encoding import LANE_COUNT, Points, RobustScaler, finish_distance, sum_squares
from lowdim.cuda.launch import DeviceArray, float64, get_thread_index, int32, kernel
from lowdim.cuda.memory import download, get_scratch_size, upload
from lowdim.cuda.rerank import DeviceNeighbors, rerank_candidates
from lowdim.cuda.topk import (
    GROUP_SIZE,
    ScoreLayout,
    get_candidate_capacity,
    locate_scores,
    select_candidates,
)

type ProbeSelector = Callable[[Points], DeviceArray]
"""Returns the distinct lists that each query probes, as the rows of an int32 matrix."""

_MAX_BATCH_SIZE = 1 << 17  # This many queries saturate a GPU; more would only take memory.
_MAX_DIRECT_SCORE = 3e38  # Below float32's infinity, which marks padding.


@kernel
def _pad_ids(count: int, positions: DeviceArray, ids: DeviceArray, padded: DeviceArray) -> None:
    slot = get_thread_index()
    if slot < count:
        padded[slot] = ids[positions[slot]] if positions[slot] >= 0 else -1


@kernel
def _assign_rows(count: int, probes: DeviceArray, counts: DeviceArray, rows: DeviceArray) -> None:
    """Give each probe a row in its list's tile. The order is arbitrary, and changes no result."""
    pair = get_thread_index()
    if pair < count:
        rows[pair] = jit.atomic_add(counts, probes[pair], 1)


@kernel
def _gather_query_codes(
    count: int,
    probes: DeviceArray,
    rows: DeviceArray,
    first_rows: DeviceArray,
    words: DeviceArray,
    gathered: DeviceArray,
) -> None:
    t, word_count = get_thread_index(), int32(words.shape[1])
    if t < count:
        pair, word = t // word_count, t % word_count
        q, p = pair // int32(probes.shape[1]), pair % int32(probes.shape[1])
        gathered[first_rows[probes[q, p]] + rows[q, p], word] = words[q, word]


@kernel
def _score_directly(
    count: int,
    probes: DeviceArray,
    rows: DeviceArray,
    tile_starts: DeviceArray,
    list_starts: DeviceArray,
    x: DeviceArray,
    x_factors: DeviceArray,
    x_ids: DeviceArray,
    y: DeviceArray,
    y_factors: DeviceArray,
    y_ids: DeviceArray,
    scale: Any,
    scores: DeviceArray,
) -> None:
    """Score by the distance itself, which involves no product and so no cancellation."""
    t = get_thread_index()
    if t < count:
        threads_per_probe, probe_count = count // int32(probes.size), int32(probes.shape[1])
        q, p = t // threads_per_probe // probe_count, t // threads_per_probe % probe_count
        start, first, group_count = locate_scores(probes, rows, tile_starts, list_starts, q, p)
        i = x_ids[q]
        for column in range(t % threads_per_probe, group_count * GROUP_SIZE, threads_per_probe):
            j, score = y_ids[first * GROUP_SIZE + column], float64(np.inf)
            if j >= 0:
                a, b = x_factors[i], y_factors[j]
                distance = finish_distance(sum_squares(x, i, a, y, j, b, 0, 1), x, i, a, y, j, b)
                score = min(distance * scale, _MAX_DIRECT_SCORE)
            scores[start * GROUP_SIZE + column] = score


@dataclass(frozen=True)
class _Batch:
    """Queries, the position that each skips, its row in the output, and its inexactness flag."""

    points: Points
    self_indices: DeviceArray
    output_rows: DeviceArray
    flags: DeviceArray

    def __len__(self) -> int:
        return len(self.points)

    def __getitem__(self, rows: slice) -> _Batch:
        return _Batch(
            self.points[rows], self.self_indices[rows], self.output_rows[rows], self.flags[rows]
        )


class Scanner:
    """Searches points, which are numbered by position and stored list by list.

    `list_sizes` are those of the inverted lists; by default there is one. Each list is padded to
    a multiple of `GROUP_SIZE`.
    """

    def __init__(
        self, points: Points, scaler: RobustScaler, list_sizes: Array | None = None
    ) -> None:
        self.points, self.scaler, point_count = points, scaler, len(points)
        sizes = np.array([point_count]) if list_sizes is None else list_sizes
        self._list_starts = compute_prefix_sum(-(-sizes // GROUP_SIZE))
        self._slot_count = int(self._list_starts[-1]) * GROUP_SIZE
        padding = np.diff(self._list_starts) * GROUP_SIZE - sizes
        padded_before = np.repeat(np.cumsum(sizes), padding)
        self._positions = upload(
            np.insert(np.arange(point_count, dtype=np.int32), padded_before, INVALID_INDEX)
        )
        self._padded = replace(points, ids=cp.empty(self._slot_count, np.int32))
        _pad_ids(self._slot_count, self._positions, points.ids, self._padded.ids)
        self._half_codes = self._encode_candidates(np.float16)
        self._all_groups = upload(self._list_starts[[0, -1]], np.int32)
        self._device_list_starts = upload(self._list_starts, np.int32)
        self._zeros = cp.zeros((_MAX_BATCH_SIZE, 1), np.int32)
        self._row_numbers = upload(np.arange(_MAX_BATCH_SIZE, dtype=np.int32)[:, None])

    def _encode_candidates(self, dtype: Any) -> DeviceArray:
        codes = cp.empty((self._slot_count, self.scaler.code_size), dtype)
        for block in self.scaler.split_blocks(self._padded):
            self.scaler.encode(self._padded[block], False, codes[block])
        return codes

    def find_nearest(
        self,
        queries: Points,
        k: int,
        self_indices: Ints | None = None,
        select_probes: ProbeSelector | None = None,
    ) -> DeviceNeighbors:
        """Find the `k` nearest points of each query, except the one in `self_indices`."""
        count = len(queries)
        output = DeviceNeighbors(cp.empty((count, k), np.int32), cp.empty((count, k), np.float64))
        self_indices = (
            np.full(count, INVALID_INDEX, np.int32) if self_indices is None else self_indices
        )
        pending = np.arange(count if k else 0, dtype=np.int32)
        for dtype in (np.float16, np.float32, None):
            if len(pending):
                points = queries if len(pending) == count else queries[pending]
                flags = cp.empty(len(pending), np.bool_)
                batch = _Batch(points, upload(self_indices[pending]), upload(pending), flags)
                self._run_pass(batch, dtype, select_probes, output)
                pending = pending[:0] if dtype is None else pending[download(flags)]
        return output

    def _run_pass(
        self,
        queries: _Batch,
        dtype: Any,
        select_probes: ProbeSelector | None,
        output: DeviceNeighbors,
    ) -> None:
        """Scan by codes of a `dtype`, or with None by direct differences."""
        codes = (
            self._half_codes if dtype == np.float16 else dtype and self._encode_candidates(dtype)
        )
        candidate_capacity = get_candidate_capacity(output.positions.shape[1])
        query_size = 8 * (LANE_COUNT + 4) * candidate_capacity + 4 * self.scaler.code_size
        if select_probes is None:
            query_size = max(query_size, self._slot_count * np.dtype(dtype or "f4").itemsize)
        batch_size = max(1, min(get_scratch_size() // query_size, _MAX_BATCH_SIZE))
        for start in range(0, len(queries), batch_size):
            batch = queries[start : start + batch_size]
            if select_probes is None:
                self._scan_all_lists(batch, codes, output)
            else:
                self._scan_probed_lists(batch, select_probes(batch.points), codes, output)
            if dtype == np.float16:
                report_progress(start / len(queries))

    def _scan_all_lists(self, batch: _Batch, codes: DeviceArray, output: DeviceNeighbors) -> None:
        count = len(batch)
        probes, rows, tile_starts = self._zeros[:count], self._row_numbers[:count], self._zeros[0]
        layout = ScoreLayout(probes, rows, tile_starts, self._all_groups, self._positions)
        tiles = [Tile(0, count, 0, self._slot_count, 0)]
        self._scan_tiles(batch, layout, tiles, None, codes, output)

    def _scan_probed_lists(
        self, batch: _Batch, probes: DeviceArray, codes: DeviceArray, output: DeviceNeighbors
    ) -> None:
        """Score each list against all the queries that probe it, as one tile."""
        lengths = np.diff(self._list_starts) * GROUP_SIZE
        device_counts, rows = cp.zeros(len(lengths), np.int32), cp.empty(probes.shape, np.int32)
        _assign_rows(probes.size, probes.reshape(-1), device_counts, rows.reshape(-1))
        counts = device_counts.get()
        first_rows, offsets = compute_prefix_sum(counts), compute_prefix_sum(counts * lengths)
        item_count = max(int(offsets[-1]), probes.size * self.scaler.code_size)
        size = item_count * (4 if codes is None else codes.itemsize)
        if size > get_scratch_size() and len(batch) > 1:
            # The lists differ in size, so a margin of 10% avoids splitting a part again.
            step = max(1, int(0.9 * len(batch) * get_scratch_size() / size))
            for part in (slice(start, start + step) for start in range(0, len(batch), step)):
                self._scan_probed_lists(batch[part], probes[part], codes, output)
            return
        tile_starts = upload(offsets // GROUP_SIZE, np.int32)
        layout = ScoreLayout(probes, rows, tile_starts, self._device_list_starts, self._positions)
        fields = (
            first_rows[:-1],
            counts,
            self._list_starts[:-1] * GROUP_SIZE,
            lengths,
            offsets[:-1],
        )
        tiles = list(map(Tile._make, np.column_stack(fields)[counts > 0].tolist()))
        self._scan_tiles(batch, layout, tiles, upload(first_rows, np.int32), codes, output)

    def _scan_tiles(
        self,
        batch: _Batch,
        layout: ScoreLayout,
        tiles: list[Tile],
        first_rows: DeviceArray | None,
        codes: DeviceArray | None,
        output: DeviceNeighbors,
    ) -> None:
        """`first_rows` locates each list's queries among the gathered codes, if there are lists."""
        scaler, probes, last = self.scaler, layout.probes, tiles[-1]
        score_count = last.output_offset + last.left_count * last.right_count
        scores = cp.empty(score_count, np.float32 if codes is None else codes.dtype)
        if codes is None:
            certification, thread_count = None, score_count // probes.size * probes.size
            pairs = (*layout.arrays, *batch.points.arrays, *self._padded.arrays)
            _score_directly(thread_count, *pairs, np.float64(scaler.scale), scores)
        else:
            query_codes = cp.empty((len(batch), scaler.code_size), codes.dtype)
            certification = scaler.encode(batch.points, True, query_codes), batch.flags
            if first_rows is not None:
                words = query_codes.view(np.int64)
                gathered = cp.empty((probes.size, words.shape[1]), np.int64)
                _gather_query_codes(gathered.size, probes, layout.rows, first_rows, words, gathered)
                query_codes = gathered.view(codes.dtype)
            multiply_tiles(query_codes, codes, tiles, scores)
        candidate_lists = select_candidates(
            scores, layout, batch.self_indices, output.positions.shape[1]
        )
        destination = output, batch.output_rows
        rerank_candidates(
            candidate_lists,
            batch.points,
            batch.self_indices,
            self.points,
            scaler,
            destination,
            certification,
        )
