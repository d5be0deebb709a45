"""The entry point of kNN search: it validates, preprocesses and deduplicates rows for an index."""

import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Ints, Matrix, invert_permutation, is_sparse
from lowdim._core.backend import get_backend
from lowdim._core.estimator import MetricLike
from lowdim._core.input_rows import InputRows, prepare_input_rows
from lowdim._core.memory import require_additional_memory
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.threads import run_parallel_blocks
from lowdim._core.validation import check_number
from lowdim.metrics.metric import check_range, preprocess_rows
from lowdim.metrics.registry import resolve_metric
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.duplicate_expansion import DuplicateExpander
from lowdim.neighbors.duplicates import find_duplicates, keep_duplicates_separate
from lowdim.neighbors.index import Index, RecallTarget
from lowdim.neighbors.memory_estimates import (
    compute_query_batch_size,
    estimate_index_memory,
    estimate_metric_memory,
    estimate_peak_search_memory,
)


@dataclass(frozen=True)
class SearchOptions:
    """`k` counts the row itself. Without `require_finite`, the metric handles NaN and inf."""

    metric: MetricLike
    metric_kwds: dict[str, Any] | None
    k: int
    recall: float
    is_strict: bool
    seed: int
    require_finite: bool = True

    @property
    def is_precomputed(self) -> bool:
        """Whether each row contains distances."""
        return isinstance(self.metric, str) and self.metric == "precomputed"

    def prepare_rows(
        self, X: Matrix, copy: bool = False, column_names: Array | None = None
    ) -> InputRows:
        """Check the values of `X`, and convert it to the layout that a search reads."""
        allow: Literal["", "nan", "nan inf"] = "nan" if self.metric == "nan_euclidean" else ""
        if not self.require_finite and (callable(self.metric) or self.is_precomputed):
            allow = "nan inf"
        return prepare_input_rows(
            X if is_sparse(X) else np.asarray(X),  # This downloads a device matrix.
            copy=copy,
            column_names=column_names,
            allow=allow,
            keep_explicit_zeros=self.is_precomputed,
        )


def resolve_recall(recall: float | None, default: float) -> tuple[float, bool]:
    """Validate a `recall` parameter. Return the target, and whether it is strict."""
    if recall is None:
        return default, False
    return check_number("recall", recall, 0, 1, exclude_minimum=True), True


class Searcher:
    """Finds neighbors among the distinct rows. Results are positions, which index `ids`.

    Rows that are equal after the metric's preprocessing are duplicates. `k` is `options.k`, or the
    number of distinct rows if that is lower. An `is_restored` searcher comes from a saved model.
    """

    def _build_index(self, k: int, target: RecallTarget, rng: np.random.Generator) -> Index:
        return get_backend().build_index(self.dataset, k, target, rng)

    def __init__(self, rows: InputRows, options: SearchOptions, is_restored: bool = False) -> None:
        self.options, self.values, self._is_restored = options, rows.values, is_restored
        row_count, column_count = rows.values.shape
        if options.is_precomputed and row_count != column_count:
            raise ValueError(
                f"metric='precomputed' requires a square matrix, not {row_count} x {column_count}."
            )
        self.metric = resolve_metric(options.metric, options.metric_kwds, rows.values)
        find_error, values = self.metric.find_unit_error, rows.values
        if is_restored and find_error and not is_sparse(values) and (error := find_error(values)):
            # Release 0.2.0 fitted such rows, and its models must still load and transform.
            warnings.warn(f"The model was fitted to invalid rows; refit it: {error}", stacklevel=2)
            self.metric = replace(self.metric, find_unit_error=None)
        check_range(self.metric, options.metric, rows.values)
        if byte_count := estimate_metric_memory(self.metric, rows.values):
            operation = f"metric={options.metric!r} on {row_count:,} x {column_count:,} values"
            remedy = "Pass a memory map, or fewer rows or columns."
            require_additional_memory(byte_count, operation, remedy, self)
        rows = self._preprocess_rows(rows)
        group_rows = find_duplicates if self.metric.merges_duplicates else keep_duplicates_separate
        self.duplicates = group_rows(rows.values, rows.hashes)
        self._set_dataset(rows.values, rows.is_finite)

    def _preprocess_rows(self, rows: InputRows) -> InputRows:
        if self.metric.preprocess is None:
            return rows
        return prepare_input_rows(preprocess_rows(self.metric, rows.values), allow="nan inf")

    def _set_dataset(self, values: Matrix, is_finite: bool) -> None:
        ids = self.duplicates.distinct_rows
        multiplicities = np.bincount(self.duplicates.representative_index)[ids].astype(np.int32)
        self.dataset = IndexedDataset(values, self.metric, ids, multiplicities, is_finite)
        self.k = min(self.options.k, len(ids))

    def merge_rows(self, representatives: Ints) -> None:
        """Treat each input row `i` as a duplicate of `representatives[i]`. Discard the index."""
        self.duplicates = replace(self.duplicates, representative_index=representatives)
        self._set_dataset(self.dataset.values, self.dataset.is_finite)
        for cached_property in ("index", "expander"):
            vars(self).pop(cached_property, None)

    @functools.cached_property
    def index(self) -> Index:
        """The index of the distinct rows, which is built on first access."""
        target = RecallTarget(self.options.recall, self.options.is_strict)
        rng = np.random.default_rng(self.options.seed)
        index = self._build_index(self.k, target, rng)
        if self._is_restored:
            index.release_cached_vectors()
        return index

    @property
    def ids(self) -> Ints:
        """The input row at each position."""
        return self.index.dataset.ids

    def compute_positions(self) -> Ints:
        """Return the position of each input row."""
        positions = invert_permutation(self.ids, self.values.shape[0])
        return positions[self.duplicates.representative_index]

    @functools.cached_property
    def expander(self) -> DuplicateExpander:
        """The converter from positions to all the input rows."""
        return DuplicateExpander(self.compute_positions())

    def get_state(self) -> dict[str, Any]:
        """Return the rows and the options, from which `from_state` builds an equal searcher."""
        return {"values": self.values, **vars(self.options)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Restore a searcher from the result of `get_state`."""
        options = SearchOptions(**{key: state[key] for key in state if key != "values"})
        return cls(options.prepare_rows(state["values"]), options, is_restored=True)

    def with_options(self, **changes: Any) -> Self:
        """Return a new searcher of the same rows, with some fields of `options` replaced."""
        options = replace(self.options, **changes)
        return type(self)(options.prepare_rows(self.values), options)

    def iter_query_batches(
        self, X: Matrix, column_names: Array | None = None, require_finite: bool = True
    ) -> Iterator[tuple[slice, InputRows]]:
        """Check `X`, and yield preprocessed batches, dense or sparse like the indexed rows."""
        require_finite = require_finite and self.options.require_finite
        options = replace(self.options, require_finite=require_finite)
        rows = options.prepare_rows(X, column_names=column_names)
        check_range(self.metric, options.metric, rows.values)
        needs_conversion = is_sparse(X) != is_sparse(self.values) and not options.is_precomputed
        row_count, batch_size = X.shape[0], compute_query_batch_size(self.values, self.k)
        for start in range(0, row_count, batch_size):
            block, batch = slice(start, min(start + batch_size, row_count)), rows
            if row_count > batch_size:
                batch = InputRows(rows.values[block], rows.hashes[block], rows.is_finite)
            if needs_conversion:
                batch = options.prepare_rows(
                    batch.values.toarray() if is_sparse(batch.values) else csr_matrix(batch.values)
                )
            yield block, self._preprocess_rows(batch)

    def find_identical_rows(self, batch: InputRows) -> Ints:
        """Return the first input row that equals each row of `batch`, or -1."""
        if is_sparse(batch.values) != is_sparse(self.values):
            return np.full(len(batch.hashes), -1, np.int32)
        return self.duplicates.find_identical_rows(self.dataset.values, batch.values, batch.hashes)

    def search_self(self) -> NeighborLists:
        """Return the `k - 1` nearest other positions of each position, and their distances."""
        neighbors = self.index.search_self(self.k - 1)
        self.index.release_cached_vectors()
        return self.finalize_neighbors(neighbors)

    def search(self, queries: Queries, k: int) -> NeighborLists:
        """Return the `k` nearest positions of preprocessed `queries`, and their distances."""
        return self.finalize_neighbors(self.index.search(queries, k))

    def finalize_neighbors(self, neighbors: NeighborLists) -> NeighborLists:
        """Apply `finalize_distances` to an index's result."""
        return NeighborLists(neighbors.indices, self.finalize_distances(neighbors.distances))

    def finalize_distances(self, raw_distances: Doubles) -> Doubles:
        """Convert the raw distances that an index ranks by to those of the metric."""
        if self.metric.postprocess is None:
            return raw_distances
        distances, postprocess = np.empty(raw_distances.shape), self.metric.postprocess
        source, out = raw_distances.reshape(-1), distances.reshape(-1)

        def convert_block(start: int, stop: int) -> None:
            is_finite = np.isfinite(block := source[start:stop])
            converted = postprocess(np.where(is_finite, block, 0))
            out[start:stop] = np.where(is_finite, converted, np.inf)

        run_parallel_blocks(len(source), 1 << 16, convert_block)
        return distances


def search_and_estimate_recall(
    searcher: Searcher, k: int, sufficient_recall: float | None = None
) -> tuple[Searcher, NeighborLists, float]:
    """Find the `k - 1` nearest other positions of each position, and estimate the recall.

    Distances are raw. If a strict target is missed, the index is rebuilt with a higher one, so the
    searcher that numbers the positions is returned too. An estimate that is significantly above
    `sufficient_recall` is not refined, and that lower bound is returned.
    """
    options, rng = searcher.options, np.random.default_rng(searcher.options.seed)
    for next_target in (1 - (1 - options.recall) / 4, 1.0, None):
        index, other_count = searcher.index, min(k, searcher.k) - 1
        neighbors, recall = index.search_self(other_count), 1.0
        if other_count and not index.is_exact:
            min_recall = index.reference.compute_min_recall(neighbors) if index.reference else 0
            if sufficient_recall and min_recall > sufficient_recall:
                return searcher, neighbors, sufficient_recall
            estimator = index.create_recall_estimator(k - 1, rng)
            if sufficient_recall and estimator.is_significantly_above(neighbors, sufficient_recall):
                return searcher, neighbors, sufficient_recall
            recall = estimator.estimate_recall(neighbors)
        if recall >= options.recall or not options.is_strict:
            break
        searcher = searcher.with_options(recall=next_target)
    return searcher, neighbors, recall


def estimate_search_memory(X: Matrix, options: SearchOptions, copy: bool) -> tuple[int, int]:
    """Return the host bytes of a search: at its peak, and those that stay allocated."""
    peak_bytes = estimate_peak_search_memory(X, copy, options.k)
    return peak_bytes, estimate_index_memory(X, copy, options.k)


def create_searcher(
    X: Matrix, options: SearchOptions, copy: bool, column_names: Array | None, working_bytes: int
) -> Searcher:
    """Create a searcher of `X`. A GPU first checks that `X` and `working_bytes` fit its memory."""
    return Searcher(options.prepare_rows(X, copy, column_names), options)
