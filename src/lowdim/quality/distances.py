"""Global scores from sampled pairs: triplet accuracy, rank correlation and normalized stress.

The standard error of a statistic that is not a mean is estimated by the method of batch means.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowdim._core.arrays import Array, Doubles, MatrixLike
from lowdim._core.estimator import MetricLike, RandomStateLike
from lowdim._core.memory import require_memory
from lowdim._core.validation import check_integer
from lowdim.graph.shortest_paths import build_distance_graph, compute_shortest_paths
from lowdim.quality.metric_space import MetricSpace, open_metric_spaces
from lowdim.quality.results import Distortion, Score

# More batches stabilize the standard error, but bias it once a batch has few pairs.
_BATCH_COUNT = 20
# Source nodes for geodesic pairs. More decorrelate the pairs, but each costs one graph search.
_GEODESIC_SOURCE_COUNT = 160
_BYTES_PER_SAMPLE = 200  # The indices, distances and ranks of a triplet.


def _check_sample_size(sample_size: int) -> int:
    size = check_integer("sample_size", sample_size, 2 * _BATCH_COUNT)
    require_memory(_BYTES_PER_SAMPLE * size, f"sample_size={size}", "Lower sample_size.")
    return size


def _draw_other_rows(rows: Array, row_count: int, rng: np.random.Generator) -> Array:
    """Return two distinct random row indices for each of `rows`, both different from it."""
    offsets = rng.integers(1, [row_count, row_count - 1], (len(rows), 2))
    offsets[:, 1] += offsets[:, 1] >= offsets[:, 0]
    return (rows[:, None] + offsets) % row_count


def draw_triplets(
    x_space: MetricSpace, y_space: MetricSpace, size: int, rng: np.random.Generator
) -> tuple[Doubles, Doubles]:
    """Return the distances from random rows to two others, in the input and in the embedding."""
    rows = rng.integers(x_space.row_count, size=_check_sample_size(size))
    targets = _draw_other_rows(rows, x_space.row_count, rng)
    return x_space.compute_distances(rows, targets), y_space.compute_distances(rows, targets)


def score_triplets(original: Doubles, embedded: Doubles) -> Score:
    """Return the triplet accuracy. A triplet that ties in only one space counts as one half."""
    a, b = (
        (distances[:, 0] > distances[:, 1]) * 1 - (distances[:, 0] < distances[:, 1])
        for distances in (original, embedded)
    )
    return Score.of_mean(1 - np.abs(a - b) / 2)


def _estimate_by_batches(
    statistic: Callable[[Doubles, Doubles], float], original: Doubles, embedded: Doubles
) -> Score:
    """Return `statistic` of all pairs, with a standard error from its variance across batches."""
    batch_count = min(_BATCH_COUNT, len(original))
    batch_values = list(
        map(
            statistic,
            np.array_split(original, batch_count),
            np.array_split(embedded, batch_count),
            strict=True,
        )
    )
    return Score(
        float(statistic(original, embedded)), Score.of_mean(np.array(batch_values)).standard_error
    )


def _compute_centered_ranks(values: Doubles) -> Doubles:
    _, inverse, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - counts / 2)[inverse] - len(values) / 2


def _compute_cosine(a: Doubles, b: Doubles) -> float:
    a, b = (vector / (np.abs(vector).max() or 1) for vector in (a, b))
    return float((a * b).sum() / (np.sqrt((a * a).sum() * (b * b).sum()) or 1))


def _compute_spearman(original: Doubles, embedded: Doubles) -> float:
    return _compute_cosine(_compute_centered_ranks(original), _compute_centered_ranks(embedded))


def _compute_stress(original: Doubles, embedded: Doubles) -> float:
    """Return the normalized stress at the optimal scale: the sine of the angle between the two."""
    return float(np.sqrt(max(1 - _compute_cosine(original, embedded) ** 2, 0)))


def compute_rank_correlation(original: Doubles, embedded: Doubles) -> Score:
    """Return Spearman's correlation of the input and embedded distances of pairs."""
    return _estimate_by_batches(_compute_spearman, original, embedded)


def triplet_accuracy(
    X: MatrixLike,
    Y: MatrixLike,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    sample_size: int = 20_000,
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Score:
    """Return the fraction of random triplets whose order of distances the embedding preserves.

    A random embedding scores 0.5.
    """
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        return score_triplets(*draw_triplets(x_space, y_space, sample_size, rng))


def distance_correlation(
    X: MatrixLike,
    Y: MatrixLike,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    sample_size: int = 20_000,
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Score:
    """Return Spearman's correlation of the distances of random pairs in `X` and in `Y`."""
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        original, embedded = draw_triplets(x_space, y_space, sample_size, rng)
    return compute_rank_correlation(original[:, 0], embedded[:, 0])


def distortion(
    X: MatrixLike,
    Y: MatrixLike,
    *,
    geodesic: bool = False,
    n_neighbors: int = 10,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    output_metric: MetricLike = "euclidean",
    output_metric_kwds: dict[str, Any] | None = None,
    sample_size: int = 20_000,
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
) -> Distortion:
    """Compare the distances of random pairs in the embedding with those in the input.

    With `geodesic`, input distances are shortest paths in the graph of `n_neighbors`. Pairs at
    distance zero, or with no path, are omitted.
    """
    size = _check_sample_size(sample_size)
    metrics = (metric, metric_kwds), (output_metric, output_metric_kwds)
    with open_metric_spaces(X, Y, *metrics, random_state, n_jobs) as (x_space, y_space, rng):
        if geodesic:
            searcher = x_space.searcher.with_options(
                k=check_integer("n_neighbors", n_neighbors, 1) + 1
            )
            graph, scale = build_distance_graph(searcher.search_self(), n_neighbors)
            rows = rng.integers(x_space.row_count, size=_GEODESIC_SOURCE_COUNT)
            targets = rng.integers(x_space.row_count, size=size)
            nodes = searcher.compute_positions()
            source_indices = np.arange(size) * _GEODESIC_SOURCE_COUNT // size
            paths = compute_shortest_paths(graph, nodes[rows], nodes[targets])
            paths = paths[source_indices, np.arange(size)]
            rows, original = rows[source_indices], paths.astype(np.float64) * scale
        else:
            rows = rng.integers(x_space.row_count, size=size)
            targets = _draw_other_rows(rows, x_space.row_count, rng)[:, 0]
            original = x_space.compute_final_distances(rows, targets[:, None])[:, 0]
        embedded = y_space.compute_final_distances(rows, targets[:, None])[:, 0]
    if not (keep_mask := (original > 0) & np.isfinite(original)).any():
        raise ValueError(
            "Distortion is undefined: no sampled pair has a finite, nonzero distance in X."
        )
    original, embedded = original[keep_mask], embedded[keep_mask]
    return Distortion(original, embedded, _estimate_by_batches(_compute_stress, original, embedded))
