"""Compute all five scores of an embedding together, sharing their passes over the data."""

from typing import Any

from lowdim._core.arrays import MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike
from lowdim.quality.distances import compute_rank_correlation, draw_triplets, score_triplets
from lowdim.quality.metric_space import open_metric_spaces
from lowdim.quality.neighborhoods import clamp_neighbor_count, compute_rank_scores, draw_rows
from lowdim.quality.ranks import count_neighbor_ranks, find_nearest_rows
from lowdim.quality.results import Report, Score

_TRIPLET_COUNT = 20_000  # Bounds the accuracy's standard error by 0.004; cost is linear.


def assess(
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
) -> Report:
    """Return recall, trustworthiness, continuity, triplet accuracy and distance correlation.

    `n_neighbors` is clamped to less than half the row count. `sample_size` is as for
    `neighbor_recall`.
    """
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        row_count, all_rows = x_space.row_count, x_space.dataset.ids
        rows = draw_rows(row_count, sample_size, rng)
        k = clamp_neighbor_count(n_neighbors, row_count)
        x_ranks, neighbors = count_neighbor_ranks(
            x_space, rows, all_rows, find_nearest_rows(y_space, rows, k), k
        )
        y_ranks = count_neighbor_ranks(y_space, rows, all_rows, neighbors)[0]
        original, embedded = draw_triplets(x_space, y_space, _TRIPLET_COUNT, rng)
    return Report(
        Score.of_mean((x_ranks < k).mean(axis=1), row_count),
        Score.of_mean(compute_rank_scores(x_ranks, row_count), row_count),
        Score.of_mean(compute_rank_scores(y_ranks, row_count), row_count),
        score_triplets(original, embedded),
        compute_rank_correlation(original[:, 0], embedded[:, 0]),
    )
