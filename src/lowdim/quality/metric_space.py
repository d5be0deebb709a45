"""The two metric spaces that a quality score compares: the input and its embedding."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lowdim._core.arrays import Array, Doubles, Matrix, MatrixLike, is_sparse
from lowdim._core.estimator import MetricLike, RandomStateLike
from lowdim._core.input_rows import prepare_input_rows
from lowdim._core.rng import draw_seed
from lowdim._core.threads import compute_block_size, run_parallel_blocks, use_threads
from lowdim._core.validation import check_matrix, check_n_jobs
from lowdim.metrics.parameterized import find_angle_error
from lowdim.neighbors.dataset import IndexedDataset, make_uniform_offsets
from lowdim.neighbors.searcher import Searcher, SearchOptions

type MetricArguments = tuple[MetricLike, dict[str, Any] | None]
"""A metric name or function, and its keyword arguments."""

# For `search_neighbors`. A missed neighbor is replaced by a slightly farther one, which changes a
# rank score little, so a slower search with higher recall gains little.
_RECALL_TARGET = 0.95


class MetricSpace:
    """A matrix with a metric. `dataset` keeps duplicates, so a position is a row index."""

    def __init__(
        self, X: Matrix, metric: MetricLike, metric_kwds: dict[str, Any] | None, seed: int
    ) -> None:
        options = SearchOptions(metric, metric_kwds, 1, _RECALL_TARGET, False, seed)
        self.searcher, self.row_count = Searcher(options.prepare_rows(X), options), int(X.shape[0])
        rows, values = np.arange(self.row_count, dtype=np.int32), self.searcher.dataset.values
        self.dataset = IndexedDataset(values, self.searcher.metric, rows, np.ones_like(rows))
        if self.searcher.options.is_precomputed and not isinstance(values, np.ndarray):
            raise ValueError("metric='precomputed' requires a dense matrix of all distances.")

    def compute_distances(self, rows: Array, targets: Array) -> Doubles:
        """Return the distances from `rows[i]` to `targets[i]`, before `finalize_distances`."""
        queries, distances = self.dataset.make_self_queries()[rows], np.empty(targets.shape)

        def compute_block(start: int, stop: int) -> None:
            block_targets = targets[start:stop].astype(np.int32)
            pairs = make_uniform_offsets(*block_targets.shape), block_targets.ravel()
            pair_distances = self.dataset.compute_distances(queries[start:stop], *pairs)
            distances[start:stop] = pair_distances.reshape(block_targets.shape)

        cost_per_row = int(targets.shape[1] * self.dataset.pair_cost)
        if targets.size:
            run_parallel_blocks(len(rows), compute_block_size(cost_per_row, 1 << 21), compute_block)
        return distances

    def compute_final_distances(self, rows: Array, targets: Array) -> Doubles:
        """Return the distances from `rows[i]` to `targets[i]`, in the metric's unit."""
        return self.searcher.finalize_distances(self.compute_distances(rows, targets))

    def search_neighbors(self, k: int) -> tuple[Array, Doubles]:
        """Return the approximate `k` nearest other rows of every row, and their distances."""
        searcher = self.searcher.with_options(k=k + 1)
        indices, distances = searcher.expander.expand_self_neighbors(searcher.search_self(), k + 1)
        return indices[:, 1:], distances[:, 1:]


def _build_embedding_space(
    Y: Matrix, metric: MetricLike, metric_kwds: dict[str, Any] | None, seed: int
) -> MetricSpace:
    """Convert UMAP's curved output spaces to the coordinates of the equivalent input metric."""
    if metric not in ("haversine", "hyperboloid"):
        return MetricSpace(Y, metric, metric_kwds, seed)
    if is_sparse(Y):
        raise ValueError("This metric requires a dense Y. Convert it with Y.toarray().")
    points = Y.astype(np.float64)
    if metric == "haversine":
        points[:, 0] = np.pi / 2 - points[:, 0]  # From polar angle to latitude.
        if points.shape[1] == 2 and find_angle_error(points):
            raise ValueError(
                "Y must hold a polar angle from 0 to pi and then a longitude within ±2 pi, in "
                "radians. Convert a latitude with np.pi / 2 - latitude."
            )
        return MetricSpace(points, metric, metric_kwds, seed)
    heights = np.hypot(1, np.linalg.norm(points, axis=1, keepdims=True))
    return MetricSpace(points / (1 + heights), "poincare", metric_kwds, seed)


@contextmanager
def open_metric_spaces(
    X: MatrixLike,
    Y: MatrixLike,
    metric: MetricArguments,
    output_metric: MetricArguments,
    random_state: RandomStateLike,
    n_jobs: int | None,
) -> Iterator[tuple[MetricSpace, MetricSpace, np.random.Generator]]:
    """Validate `X` and `Y`, and yield their spaces and a random generator, under `n_jobs`."""
    rows = check_matrix(X, "X", sparse=True)
    points = check_matrix(Y, "Y", sparse=True)
    seed = draw_seed(random_state)
    if rows.shape[0] != points.shape[0] or rows.shape[0] < 3:
        raise ValueError(
            "X and Y must have the same number of rows, at least 3, "
            f"got {rows.shape[0]} and {points.shape[0]}."
        )
    with use_threads(check_n_jobs(n_jobs)):
        points = prepare_input_rows(points, argument_name="Y").values
        x_space = MetricSpace(rows, *metric, seed)
        try:
            y_space = _build_embedding_space(points, *output_metric, seed)
        except ValueError as error:
            message = f"Cannot measure Y with output_metric={output_metric[0]!r}: {error}"
            raise ValueError(message) from None
        yield x_space, y_space, np.random.default_rng(seed)
