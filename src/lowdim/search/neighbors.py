"""The public API of k-nearest-neighbor search under any metric, with a recall estimate."""

import functools
from dataclasses import KW_ONLY, field
from typing import Any, Self

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from lowdim._core.arrays import Matrix, MatrixLike
from lowdim._core.backend import get_backend
from lowdim._core.estimator import Estimator, MetricLike, RandomStateLike, define_estimator
from lowdim._core.memory import require_memory
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists
from lowdim._core.ownership import is_referable
from lowdim._core.rng import draw_seed
from lowdim._core.schema import FEATURE_FIELDS, Schema, SizeField
from lowdim._core.threads import use_threads
from lowdim._core.validation import check_choice, check_integer, clamp_neighbors, get_column_names
from lowdim.cuda.estimator import use_device, validate_device_input
from lowdim.graph.conversion import convert_knn_to_csr
from lowdim.neighbors.dataset import Queries, make_queries
from lowdim.neighbors.memory_estimates import estimate_query_memory
from lowdim.neighbors.recall import RecallEstimator
from lowdim.neighbors.searcher import (
    Searcher,
    SearchOptions,
    resolve_recall,
    search_and_estimate_recall,
)
from lowdim.search.base import SEARCHER_FIELD, set_search_tags
from lowdim.search.result import Neighbors

DEFAULT_RECALL = 0.9999  # Not strict: each index lowers it to what its work budget allows.
# Queries that a result keeps for its lazy recall estimate. More would be copied for every call, and
# these reach the estimator's standard error at any recall above 0.9.
_RECALL_SAMPLE_SIZE = 2048


@define_estimator
class NeighborIndex(Estimator):
    """An index for exact or approximate nearest-neighbor search.

    Parameters
    ----------
    n_neighbors : int, default=15
        The number of neighbors for which the index is tuned.
    metric : str or callable, default="euclidean"
        A name, "precomputed", or a function of two rows that Numba can compile.
    metric_kwds : dict or None, default=None
        The metric's options.
    recall : float or None, default=None
        The fraction of the true neighbors to find, at any cost; 1 is exact search. The default
        targets 0.99, or more where that is cheap, or less where it exceeds a work budget.
    random_state : int, RandomState, Generator or None, default=None
        Makes the result reproducible on one machine.
    n_jobs : int or None, default=-1
        The number of threads; -1 and None mean all cores. It never changes the result.
    verbose : bool, default=False
        Show progress bars on standard error.
    max_memory : int, str or None, default=None
        The limit on working memory, in bytes or such as "8GB"; by default, the available memory.
    device : {"cpu", "cuda"}, default="cpu"
        The device that searches. With "cuda", `X` may be a CuPy array or a CUDA tensor.

    Attributes
    ----------
    n_samples_fit_ : int
        The number of rows in the index.
    """

    n_neighbors: int = 15
    _: KW_ONLY
    metric: MetricLike = "euclidean"
    metric_kwds: dict[str, Any] | None = None
    recall: float | None = None
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False
    max_memory: int | str | None = None
    device: str = "cpu"

    n_samples_fit_: int = field(init=False)
    _searcher: Searcher = field(init=False)

    state_schema = Schema(
        {**FEATURE_FIELDS, "n_samples_fit_": SizeField("n_samples"), "searcher": SEARCHER_FIELD}
    )
    _select_device = use_device

    def fit(self, X: MatrixLike, y: object = None) -> Self:
        """Index the rows of `X`, dense or sparse; `y` is ignored."""
        self.fit_index(X, copy=not is_referable(X))
        self._searcher.index.release_cached_vectors()
        return self

    def _get_list_length(self) -> int:
        """Validate `n_neighbors`, and return the number of entries in a row of the result."""
        return check_integer("n_neighbors", self.n_neighbors, 1)

    def fit_index(self, X: MatrixLike, copy: bool) -> None:
        """As `fit`, but retain the index's cached vectors for a query that follows.

        :meta private:
        """
        extra_count = self._get_list_length() - int(self.n_neighbors)
        recall, is_strict = resolve_recall(self.recall, DEFAULT_RECALL)
        seed = draw_seed(self.random_state)
        with self._fit_transaction("Index"):
            matrix = validate_device_input(self, X, reset=True)
            row_count, column_count = matrix.shape
            max_n_neighbors = row_count - extra_count
            k = clamp_neighbors(int(self.n_neighbors), max_n_neighbors, row_count) + extra_count
            options = SearchOptions(self.metric, self.metric_kwds, k, recall, is_strict, seed)
            peak_bytes, index_bytes = get_backend().estimate_search_memory(matrix, options, copy)
            require_memory(
                max(peak_bytes, index_bytes + row_count * (24 * k + 48)),
                f"A search of {row_count:,} x {column_count:,} values with n_neighbors={k}",
                "Lower n_neighbors, or pass a memory map, whose copy stays on disk.",
            )
            column_names, working_bytes = get_column_names(self), 8 * row_count * k
            self._searcher = get_backend().create_searcher(
                matrix, options, copy, column_names, working_bytes
            )
            self._searcher.index  # noqa: B018  (The first access builds it.)
            self.n_samples_fit_ = row_count

    def query(self, X: MatrixLike | None = None, n_neighbors: int | None = None) -> Neighbors:
        """Find the indexed rows nearest to each row of `X`.

        Without `X`, find those of each indexed row, which is its own first neighbor. A larger
        `n_neighbors` than that of the fit builds a temporary index.
        """
        self._require_fit("n_samples_fit_")
        searcher, row_count, k = self._searcher, self.n_samples_fit_, self._searcher.options.k
        if n_neighbors is not None:
            k = clamp_neighbors(check_integer("n_neighbors", n_neighbors, 1), row_count, row_count)
        with self._execution_context("Neighbors"):
            queries, query_count, byte_count = None, row_count, 24 * row_count * k
            if X is not None:
                queries = validate_device_input(self, X, reset=False)
                query_count = queries.shape[0]
                byte_count = estimate_query_memory(queries, searcher.values, k, 12 * k)
            operation = f"A search for {k} neighbors of {query_count:,} rows"
            require_memory(byte_count, operation, "Lower n_neighbors, or pass fewer rows.")
            if k > searcher.options.k:
                searcher = searcher.with_options(k=k)
            if queries is None:
                return _search_indexed_rows(searcher, k)
            return self._search_queries(searcher, queries, k)

    def _search_queries(self, searcher: Searcher, X: Matrix, k: int) -> Neighbors:
        query_count, expander, index = X.shape[0], searcher.expander, searcher.index
        result, samples = allocate_neighbor_lists(query_count, k), []
        rng = np.random.default_rng(searcher.options.seed)
        for block, batch in searcher.iter_query_batches(X, get_column_names(self)):
            rows = np.arange(block.stop - block.start)
            neighbors = index.search(make_queries(batch.values, rows), min(k, searcher.k))
            result.put(
                block, expander.expand_query_neighbors(searcher.finalize_neighbors(neighbors), k)
            )
            if not index.is_exact:
                sample_size = min(len(rows), 1 + _RECALL_SAMPLE_SIZE * len(rows) // query_count)
                sample = rng.choice(rows, sample_size, replace=False)
                sample_queries = make_queries(batch.values[sample], np.arange(sample_size))
                samples.append((sample_queries, neighbors.take(sample)))
        lazy_recall = functools.partial(_estimate_query_recall, searcher, samples, k, self.n_jobs)
        return Neighbors(*result, lazy_recall if samples else 1.0)

    def __sklearn_tags__(self) -> Tags:
        return set_search_tags(super().__sklearn_tags__(), self.metric)


def _estimate_query_recall(
    searcher: Searcher, samples: list[tuple[Queries, NeighborLists]], k: int, n_jobs: int | None
) -> float:
    index, rng, recalls = searcher.index, np.random.default_rng(searcher.options.seed), []
    with use_threads(n_jobs):
        for queries, neighbors in samples:
            estimator = RecallEstimator(index.dataset, queries, index.search_exact, k, rng)
            recalls.append(estimator.estimate_recall(neighbors))
    return float(np.average(recalls, weights=[len(queries) for queries, _ in samples]))


def _search_indexed_rows(searcher: Searcher, k: int) -> Neighbors:
    searcher, neighbors, recall = search_and_estimate_recall(searcher, k)
    expanded = searcher.expander.expand_self_neighbors(searcher.finalize_neighbors(neighbors), k)
    return Neighbors(*expanded, recall)


def nearest_neighbors(
    X: MatrixLike,
    n_neighbors: int = 15,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    recall: float | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
    verbose: bool = False,
    max_memory: int | str | None = None,
    device: str = "cpu",
) -> Neighbors:
    """Find the `n_neighbors` rows of `X` nearest to each of its rows, the row itself first.

    `X` is dense or sparse. The other parameters are those of `NeighborIndex`.
    """
    index = NeighborIndex(
        n_neighbors,
        metric=metric,
        metric_kwds=metric_kwds,
        recall=recall,
        random_state=random_state,
        n_jobs=n_jobs,
        verbose=verbose,
        max_memory=max_memory,
        device=device,
    )
    index.fit_index(X, copy=False)
    return index.query()


@define_estimator
class NeighborsTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, NeighborIndex):
    """Transform rows into a sparse graph of their neighbors, like `KNeighborsTransformer`.

    A row of the result is ordered by distance, not by column. From `fit_transform` it starts
    with the row itself, as a stored zero.

    Parameters
    ----------
    n_neighbors : int, default=5
        A row has `n_neighbors + 1` entries in the "distance" mode, and otherwise `n_neighbors`.
    mode : {"distance", "connectivity"}, default="distance"
        Whether the entries are distances or ones.
    metric, metric_kwds, recall, random_state, n_jobs, verbose, max_memory, device
        As for `NeighborIndex`.
    """

    n_neighbors: int = 5
    _: KW_ONLY
    mode: str = "distance"

    def _get_list_length(self) -> int:
        mode = check_choice("mode", self.mode, ("distance", "connectivity"))
        return super()._get_list_length() + (mode == "distance")

    def fit_transform(self, X: MatrixLike, y: object = None) -> csr_matrix:
        """Index the rows of `X`, and return the graph among them."""
        self.fit_index(X, copy=not is_referable(X))
        graph = self._convert_to_graph(self.query())
        self._searcher.index.release_cached_vectors()
        return graph

    def transform(self, X: MatrixLike) -> csr_matrix:
        """Return the graph from the rows of `X` to the indexed rows."""
        if X is None:
            raise ValueError("X must be a 2-D array or a sparse matrix, not None.")
        return self._convert_to_graph(self.query(X))

    def _convert_to_graph(self, neighbors: Neighbors) -> csr_matrix:
        values = (
            neighbors.distances if self.mode == "distance" else np.ones(neighbors.indices.shape)
        )
        return convert_knn_to_csr(neighbors.indices, values, self.n_samples_fit_)

    @property
    def _n_features_out(self) -> int:
        return self.n_samples_fit_
