"""Neighborhood preservation: recall, trustworthiness and continuity (Venna and Kaski 2001).

Ranks are exact, but on large data they are computed for a sample of the rows, so the cost is linear
in the row count instead of quadratic.
"""

from typing import Any

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike
from lowdim._core.validation import check_integer
from lowdim.quality.metric_space import MetricSpace, open_metric_spaces
from lowdim.quality.ranks import count_neighbor_ranks, find_nearest_rows
from lowdim.quality.results import Score

# Up to this row count, all pairs are compared: at most 4 million, with no sampling error.
_MAX_EXHAUSTIVE_ROWS = 2000
# Each sampled row is compared with all rows. This bounds the standard error of a score by 0.023.
_DEFAULT_SAMPLE_SIZE = 500
# `row_scores` compares all rows with this many. A rank is resolved to row_count / this value.
_REFERENCE_COUNT = 512


def draw_rows(row_count: int, sample_size: int | str | None, rng: np.random.Generator) -> Ints:
    """Return the sorted indices of the rows to evaluate."""
    if sample_size == "auto":
        sample_size = None if row_count <= _MAX_EXHAUSTIVE_ROWS else _DEFAULT_SAMPLE_SIZE
    size = (
        row_count
        if sample_size is None
        else min(row_count, check_integer("sample_size", sample_size, 2))
    )
    return np.sort(rng.choice(row_count, size, replace=False)).astype(np.int32)


def _check_neighbor_count(k: int, row_count: int) -> int:
    """Return `k`, or raise if the scores are undefined for it."""
    if check_integer("n_neighbors", k, 1) >= row_count / 2:
        raise ValueError(f"n_neighbors={k} must be less than half of n_samples={row_count}.")
    return int(k)


def clamp_neighbor_count(k: int, row_count: int) -> int:
    """Return `k`, reduced to the largest value for which the scores are defined."""
    return min(check_integer("n_neighbors", k, 1), (row_count - 1) // 2)


def compute_rank_scores(ranks: Array, row_count: int) -> Doubles:
    """Return each row's trustworthiness term, from the zero-based `ranks` of its k neighbors."""
    k = ranks.shape[1]
    return 1 - np.maximum(ranks + 1 - k, 0).sum(axis=1) * (2 / (k * (2 * row_count - 3 * k - 1)))


def _rank_neighbors(
    rank_space: MetricSpace,
    neighbor_space: MetricSpace,
    k: int,
    sample_size: int | str | None,
    rng: np.random.Generator,
) -> Array:
    """Find sampled rows' neighbors in `neighbor_space`, and return their ranks in `rank_space`."""
    rows = draw_rows(rank_space.row_count, sample_size, rng)
    neighbors = find_nearest_rows(
        neighbor_space, rows, _check_neighbor_count(k, rank_space.row_count)
    )
    return count_neighbor_ranks(rank_space, rows, rank_space.dataset.ids, neighbors)[0]


def neighbor_recall(
    X: MatrixLike,
    Y: MatrixLike,
    n_neighbors: int = 15,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    sample_size: int | str | None = "auto",
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Score:
    """Return the fraction of a row's neighbors in `Y` that are its neighbors in `X`.

    `sample_size` rows are evaluated, each against all others. "auto" is all rows up to 2,000 and
    otherwise 500, and None is all rows. A row that ties with the last neighbor counts as a
    neighbor.
    """
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        ranks = _rank_neighbors(x_space, y_space, n_neighbors, sample_size, rng)
    return Score.of_mean((ranks < n_neighbors).mean(axis=1), x_space.row_count)


def trustworthiness(
    X: MatrixLike,
    Y: MatrixLike,
    n_neighbors: int = 5,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    sample_size: int | str | None = "auto",
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Score:
    r"""Penalize a row's neighbors in `Y` by how far their ranks r in `X` exceed k.

    .. math:: T = 1 - \frac{2}{n k (2n - 3k - 1)} \sum_i \sum_j \max(0, r_{ij} - k)

    A random embedding scores about 0.5. `sample_size` is as for `neighbor_recall`.
    """
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        ranks = _rank_neighbors(x_space, y_space, n_neighbors, sample_size, rng)
    return Score.of_mean(compute_rank_scores(ranks, x_space.row_count), x_space.row_count)


def continuity(
    X: MatrixLike,
    Y: MatrixLike,
    n_neighbors: int = 5,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    sample_size: int | str | None = "auto",
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Score:
    """Return `trustworthiness` with the spaces swapped: rank each row's `X` neighbors in `Y`."""
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        ranks = _rank_neighbors(y_space, x_space, n_neighbors, sample_size, rng)
    return Score.of_mean(compute_rank_scores(ranks, x_space.row_count), x_space.row_count)


def row_scores(
    X: MatrixLike,
    Y: MatrixLike,
    n_neighbors: int = 15,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Doubles:
    """Return the minimum of each row's trustworthiness and continuity, in [0, 1].

    A low score marks a row that has false neighbors, or is far from its true neighbors. Above 2,000
    rows, ranks are estimated against 512 random rows. `n_neighbors` is clamped to less than half
    the row count.
    """
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        row_count, scores = x_space.row_count, []
        k = clamp_neighbor_count(n_neighbors, row_count)
        references = draw_rows(
            row_count, None if row_count <= _MAX_EXHAUSTIVE_ROWS else _REFERENCE_COUNT, rng
        )
        for rank_space, neighbor_space in ((x_space, y_space), (y_space, x_space)):
            rows, neighbors = rank_space.dataset.ids, neighbor_space.search_neighbors(k)[0]
            ranks = count_neighbor_ranks(rank_space, rows, references, neighbors)[0]
            del neighbors
            scores.append(compute_rank_scores(ranks * (row_count / len(references)), row_count))
    return np.clip(np.minimum(*scores), 0, 1)
