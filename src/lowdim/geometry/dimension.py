"""Intrinsic dimension across scales.

The estimators are in `local_estimators` and `covering`. This module merges near-duplicates first,
and evaluates a local estimator at coarser scales by repeated subsampling.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lowdim._core.arrays import Doubles, MatrixLike
from lowdim._core.memory import limit_memory, require_memory
from lowdim._core.rng import draw_seed
from lowdim._core.threads import use_threads
from lowdim._core.validation import (
    check_choice,
    check_integer,
    check_matrix,
    check_n_jobs,
    clamp_neighbors,
)
from lowdim.geometry import covering, local_estimators
from lowdim.geometry.duplicates import find_near_duplicates
from lowdim.geometry.lengths import LengthConverter
from lowdim.geometry.local_estimators import Estimate
from lowdim.neighbors.brute import compute_all_distances
from lowdim.neighbors.index import Index, RecallTarget
from lowdim.neighbors.memory_estimates import estimate_peak_search_memory
from lowdim.neighbors.searcher import Searcher, SearchOptions
from lowdim.neighbors.selection import build_index

# More neighbors lower the variance, but add bias from curvature and boundaries. TwoNN uses two by
# definition, and local PCA needs several times as many rows as the dimension it is to resolve.
_DEFAULT_NEIGHBOR_COUNTS = {"mle": 20, "twonn": 2, "local_pca": 64}
_COVER_ESTIMATORS = {
    "covering": covering.estimate_covering_dimension,
    "doubling": covering.estimate_doubling_dimension,
}
_MIN_ROW_COUNT = 20  # About one default neighborhood. With fewer rows, no estimate is local.
# More rows resolve finer scales, at quadratic cost: this distance matrix takes 200 MB.
_COVER_SAMPLE_SIZE = 5000
# Each costs an eigendecomposition. The standard error of their mean is 5% of `spread`.
_LOCAL_PCA_SAMPLE_SIZE = 400
# Less gives more points on the curve and more searches. Here they add a third to the rows searched.
_SUBSAMPLING_FACTOR = 4
# A missed neighbor inflates a distance, which biases the estimate; a higher target is slower.
_RECALL_TARGET = 0.985
_MAX_MERGE_PASSES = 4  # A group that is partly merged, or nested in another, needs a further pass.
_BYTES_PER_NEIGHBOR = 48  # Six float64 arrays while near-duplicates are tested.


@dataclass(frozen=True, repr=False, eq=False)
class Dimension:
    """An estimate of intrinsic dimension.

    `curve` is the dimension at each of the `scales`, which are increasing radii in the metric's
    unit. Noise raises it at the smallest scales, and curvature and boundaries bias it at the
    largest. `spread` is a standard deviation: across rows ("mle", "local_pca"), balls ("doubling")
    or scales ("covering"), or of the estimate ("twonn"). "mle" also sets `per_row`.
    """

    method: str
    dimension: float
    spread: float
    scales: Doubles
    curve: Doubles
    per_row: Doubles | None = None

    def __float__(self) -> float:
        return self.dimension

    def __repr__(self) -> str:
        curve = ", ".join(f"{value:.1f}" for value in self.curve)
        summary = f"{self.dimension:.2f} ± {self.spread:.2f}"
        return f"Dimension {summary} by {self.method}; from fine to coarse: {curve}"


def _check_row_count(searcher: Searcher) -> None:
    if len(searcher.dataset) < _MIN_ROW_COUNT:
        raise ValueError(
            f"X must have at least {_MIN_ROW_COUNT} distinct rows, but has "
            f"{len(searcher.dataset)}. Near-duplicates count as one row."
        )


def search_distinct_rows(
    X: MatrixLike,
    metric: Any,
    metric_kwds: dict[str, Any] | None,
    k: int,
    seed: int,
    sparse: bool = True,
) -> tuple[Searcher, LengthConverter]:
    """Validate `X`, merge near-duplicates, and return a searcher for at least `k` neighbors."""
    matrix, k = check_matrix(X, "X", sparse=sparse), max(k, _DEFAULT_NEIGHBOR_COUNTS["mle"])
    k = min(k, matrix.shape[0])
    options = SearchOptions(metric, metric_kwds, k + 1, _RECALL_TARGET, False, seed)
    row_count = matrix.shape[0]
    require_memory(
        estimate_peak_search_memory(matrix, False, k) + _BYTES_PER_NEIGHBOR * row_count * k,
        f"A search of {row_count:,} rows",
        "Pass a sample.",
    )
    _check_row_count(searcher := Searcher(options.prepare_rows(matrix), options))
    converter = LengthConverter(searcher)
    for _ in range(_MAX_MERGE_PASSES):
        if (representatives := find_near_duplicates(searcher, converter)) is None:
            break
        searcher.merge_rows(representatives)
        _check_row_count(searcher)
        converter = LengthConverter(searcher)
    return searcher, converter


def _run_local_estimator(
    method: str, index: Index, converter: LengthConverter, k: int, rng: np.random.Generator
) -> Estimate:
    dataset = index.dataset
    if method == "local_pca":
        queries = dataset.make_self_queries()[
            rng.permutation(len(dataset))[:_LOCAL_PCA_SAMPLE_SIZE]
        ]
        positions, distances = index.search(queries, k)
        neighborhoods = np.column_stack([queries.rows, dataset.ids[positions]])
        return local_estimators.estimate_local_pca_dimension(
            dataset.values, neighborhoods, converter.convert_to_lengths(distances)
        )
    distances = converter.convert_to_lengths(index.search_self(k).distances)
    if not 0 < distances.max() < np.inf:
        raise ValueError(
            f"Each row of X must have {k} neighbors at finite distances, not all of them zero."
        )
    # An approximate search can leave a few pairs at distance zero unmerged.
    max_distances = np.where(distances[:, -1:] > 0, distances[:, -1:], 1)
    distances = np.where(distances > 0, distances, 1e-3 * max_distances)
    if method == "mle":
        return local_estimators.estimate_mle_dimension(distances)
    return local_estimators.estimate_twonn_dimension(distances)


def intrinsic_dimension(
    X: MatrixLike,
    method: str = "mle",
    *,
    n_neighbors: int | None = None,
    metric: Any = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    random_state: Any = None,
    n_jobs: int | None = -1,
) -> Dimension:
    """Estimate the intrinsic dimension of the rows of `X`, which is dense or sparse.

    Duplicates and near-duplicates count once.

    Parameters
    ----------
    method : {"mle", "twonn", "local_pca", "covering", "doubling"}, default="mle"
        "mle" and "twonn" fit the growth of the neighbor distances. "local_pca" counts the
        principal components of a neighborhood with over 5% of the first one's variance.
        "covering" is the slope of log(cover size) against log(1 / radius). "doubling" is log2 of
        the number of half-radius balls that cover a ball: about twice a manifold's dimension,
        since the balls overlap. The last two sample up to 5,000 rows, and cannot resolve a
        dimension above about log2 of the sample size.
    n_neighbors : int or None, default=None
        For "mle" (20) and "local_pca" (64).
    metric, metric_kwds, random_state, n_jobs
        As for `lowdim.NeighborIndex`. "local_pca" is Euclidean. A squared distance, such as
        "cosine", is replaced by its square root.
    """
    check_choice("method", method, [*_DEFAULT_NEIGHBOR_COUNTS, *_COVER_ESTIMATORS])
    if n_neighbors is not None and method not in ("mle", "local_pca"):
        raise ValueError(f"method={method!r} does not accept n_neighbors={n_neighbors}.")
    if method == "local_pca" and metric not in ("euclidean", "l2"):
        raise ValueError(f"method='local_pca' requires metric='euclidean', got {metric!r}.")
    k = _DEFAULT_NEIGHBOR_COUNTS.get(method, 1)
    if n_neighbors is not None:
        k = check_integer("n_neighbors", n_neighbors, 2)
    rng, per_row = np.random.default_rng(seed := draw_seed(random_state)), None
    with use_threads(check_n_jobs(n_jobs)), limit_memory(None):
        searcher, converter = search_distinct_rows(X, metric, metric_kwds, k, seed)
        row_count = len(searcher.dataset)
        shuffled = searcher.dataset.select_rows(rng.permutation(row_count))
        if method in _COVER_ESTIMATORS:
            sample = shuffled.select_rows(np.arange(min(row_count, _COVER_SAMPLE_SIZE)))
            distances = compute_all_distances(
                sample, sample.make_self_queries(), sample.ids, converter.convert_to_lengths
            )
            np.fill_diagonal(distances, 0)
            overall, curve = _COVER_ESTIMATORS[method](distances)
        else:
            k = (
                min(k, row_count - 1)
                if n_neighbors is None
                else clamp_neighbors(k, row_count - 1, row_count)
            )
            overall = _run_local_estimator(method, searcher.index, converter, k, rng)
            curve = [overall]
            # A subsample has larger neighbor distances, so it measures a coarser scale.
            while (row_count := row_count // _SUBSAMPLING_FACTOR) > max(2 * k, _MIN_ROW_COUNT):
                subsample = shuffled.select_rows(np.arange(row_count))
                index = build_index(subsample, k + 1, RecallTarget(searcher.options.recall), rng)
                curve.append(_run_local_estimator(method, index, converter, k, rng))
            if overall.per_row is not None:
                per_row = overall.per_row[searcher.compute_positions()]
    scales, values = np.array(sorted((estimate.scale, estimate.dimension) for estimate in curve)).T
    scales = converter.convert_to_distances(scales)
    return Dimension(
        method, float(overall.dimension), float(overall.spread), scales, values, per_row
    )
