"""The base class of the manifold estimators: the searcher of the training rows, and `transform`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csr_matrix
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags

from lowdim._core.arrays import Array, Doubles, Ints, Matrix, MatrixLike, invert_permutation
from lowdim._core.backend import CPU_BACKEND, get_backend, use_backend
from lowdim._core.estimator import Estimator, MetricLike
from lowdim._core.memory import require_memory
from lowdim._core.ownership import is_referable
from lowdim._core.validation import check_integer, get_column_names
from lowdim.cuda.estimator import use_device, validate_device_input
from lowdim.manifold.pipeline import KnnGraph, search_neighbors
from lowdim.neighbors.dataset import Queries, make_queries
from lowdim.neighbors.memory_estimates import estimate_query_memory
from lowdim.neighbors.searcher import (
    Searcher,
    SearchOptions,
    resolve_recall,
)
from lowdim.search.base import set_search_tags


def _stack_rows[Rows: (Array, csr_matrix)](blocks: list[Rows]) -> Rows:
    if isinstance(blocks[0], np.ndarray):
        return np.concatenate(blocks)
    return csr_matrix(sparse.vstack(blocks))


class GraphEmbedding(ClassNamePrefixFeaturesOutMixin, TransformerMixin, Estimator):
    """An estimator that embeds rows by their distances to the training rows.

    A subclass's `fit` calls `_create_searcher`, passes `_find_neighbors` to the pipeline, and sets
    `embedding_`. For `transform`, it implements `_transform_from_neighbors`.
    """

    n_components: int
    metric: MetricLike
    embedding_: Array
    _searcher: Searcher

    _output_dtype: ClassVar[str] = "float32"
    _select_device = use_device

    def fit(self, X: MatrixLike, y: ArrayLike | None = None) -> Self:
        """Embed the rows of `X`."""
        raise NotImplementedError

    def fit_transform(self, X: MatrixLike, y: ArrayLike | None = None) -> Array:
        """Fit the model, and return a copy of `embedding_`."""
        return np.array(self.fit(X, y).embedding_)

    def transform(self, X: MatrixLike) -> Array:
        """Return coordinates in the fitted embedding for each row of `X`, independently.

        A training row gets its fitted coordinates; a duplicated one, those of its first occurrence.
        """
        self._require_fit("embedding_")
        return self._transform_batches(X, self.embedding_, self._transform_queries)

    def get_metric(self) -> tuple[MetricLike, dict[str, Any] | None]:
        """Return the metric and its options, which scikit-learn and umap-learn name differently.

        :meta private:
        """
        return self.metric, vars(self).get("metric_params", vars(self).get("metric_kwds"))

    @contextmanager
    def _fit_transaction(self, stage_name: str | None = None) -> Iterator[None]:
        """Also delete the attributes of an earlier fit; a failure restores them."""
        with super()._fit_transaction(stage_name):
            for attribute in self.state_schema.attributes:
                if attribute in vars(self):
                    delattr(self, attribute)
            yield

    def _validate_training_input(self, X: MatrixLike) -> Matrix:
        return validate_device_input(self, X, reset=True)

    def _validate_query_input(self, X: MatrixLike) -> Matrix:
        return validate_device_input(self, X, reset=False)

    def _check_n_components(self, row_count: int) -> int:
        if (n_components := check_integer("n_components", self.n_components, 1)) > row_count:
            raise ValueError(f"n_components={n_components} must be at most n_samples={row_count}.")
        return n_components

    def _create_searcher(
        self,
        X: MatrixLike,
        matrix: Matrix,
        k: int,
        default_recall: float,
        seed: int,
        working_bytes: int,
        require_finite: bool = True,
    ) -> Searcher:
        """Store a searcher of `matrix`, the validated `X`, for `k` neighbors with the row itself.

        Raise `MemoryError` unless the search fits in memory, and `working_bytes` more after it.
        """
        (row_count, column_count), must_copy = matrix.shape, not is_referable(X)
        recall_target = resolve_recall(vars(self).get("recall"), default_recall)
        options = SearchOptions(*self.get_metric(), k, *recall_target, seed, require_finite)
        peak_bytes, retained_bytes = get_backend().estimate_search_memory(
            matrix, options, must_copy
        )
        require_memory(
            max(peak_bytes, retained_bytes + working_bytes),
            f"{type(self).__name__} of {row_count:,} x {column_count:,} values",
            "Use fewer neighbors or landmarks, pass a memory map, whose copy stays on disk, or fit "
            "a sample and transform the rest.",
        )
        column_names = get_column_names(self)
        self._searcher = get_backend().create_searcher(
            matrix, options, must_copy, column_names, working_bytes
        )
        return self._searcher

    def _find_neighbors(self) -> KnnGraph:
        """Run the pipeline's first stage, and store the searcher that numbers its nodes."""
        knn = search_neighbors(self._searcher)
        self._searcher = knn.nodes.searcher or self._searcher
        return knn

    def _transform_from_neighbors(self, neighbors: Ints, distances: Doubles) -> Array:
        """Return coordinates for new rows, given the training rows that are nearest to each."""
        raise NotImplementedError

    def _get_transform_neighbor_count(self) -> int:
        return self._searcher.k

    def _search_training_rows(self, queries: Queries) -> tuple[Ints, Doubles]:
        """Return row indices and distances. A missing neighbor is row 0 at an infinite distance."""
        nodes, distances = self._searcher.search(queries, self._get_transform_neighbor_count())
        return np.where(nodes >= 0, self._searcher.ids[nodes], 0), distances

    def _transform_queries(self, queries: Queries) -> Array:
        neighbors, distances = self._search_training_rows(queries)
        # New rows are optimized on the CPU, so their weights stay there.
        with use_backend(CPU_BACKEND):
            return self._transform_from_neighbors(neighbors, distances)

    def _transform_batches[Rows: (Array, csr_matrix)](
        self,
        X: MatrixLike,
        fitted: Rows,
        transform_queries: Callable[[Queries], Rows],
        require_finite: bool = True,
    ) -> Rows:
        """Return a training row's row of `fitted`, and `transform_queries` of any other row."""
        searcher, results = self._searcher, []
        with self._execution_context("Transform"):
            matrix = self._validate_query_input(X)
            row_bytes = 2 * fitted[0].nbytes if isinstance(fitted, np.ndarray) else 24 * searcher.k
            require_memory(
                estimate_query_memory(matrix, searcher.values, searcher.k, row_bytes),
                f"Transforming {matrix.shape[0]:,} rows",
                "Transform them in batches.",
            )
            column_names = get_column_names(self)
            for _, batch in searcher.iter_query_batches(matrix, column_names, require_finite):
                training_rows = searcher.find_identical_rows(batch)
                is_new = training_rows < 0
                blocks = [fitted[training_rows[~is_new]]]
                if is_new.any():
                    queries = make_queries(batch.values, np.flatnonzero(is_new))
                    blocks.append(transform_queries(queries))
                order = invert_permutation(np.argsort(is_new, kind="stable"))
                results.append(_stack_rows(blocks)[order])
        return _stack_rows(results)

    @property
    def _n_features_out(self) -> int:
        return int(self.embedding_.shape[1])

    def __sklearn_tags__(self) -> Tags:
        tags = set_search_tags(super().__sklearn_tags__(), self.get_metric()[0])
        tags.transformer_tags.preserves_dtype = [self._output_dtype]
        return tags
