"""Landmark MDS (de Silva and Tenenbaum 2004), which `ClassicalMDS` and `Isomap` share.

Here the landmarks are a weighted, stratified sample, so that a small, far cluster is represented.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, Ints
from lowdim._core.progress import pause_progress
from lowdim._core.schema import (
    FEATURE_FIELDS,
    ArrayField,
    IndexField,
    NumberField,
    Schema,
    TupleField,
)
from lowdim._core.validation import check_integer
from lowdim.linear.classical_mds import MdsProjection, compute_residual_variance, fit_classical_mds
from lowdim.neighbors.searcher import Searcher
from lowdim.search.base import SEARCHER_FIELD

# Time and memory are linear in it, and the sampling error falls with its square root.
_DEFAULT_LANDMARK_COUNT = 512
# The median distance to this many random rows identifies the far rows. Each costs as much as a
# landmark, and the median tolerates three that are far rows themselves.
_PILOT_COUNT = 8
# Relative to the median distance. A missed cluster nearer than this has little of the variance.
_FAR_RATIO = 3.0
_MAX_FAR_FRACTION = 0.25  # Of the landmarks. More would undersample the other rows.


LANDMARK_MDS_FIELDS = {
    **FEATURE_FIELDS,
    "searcher": SEARCHER_FIELD,
    "embedding_": ArrayField("n_samples n_components"),
    "landmarks_": IndexField("n_landmarks", "n_samples"),
    "eigenvalues_": ArrayField("n_components"),
    "residual_variance_": ArrayField("n_components"),
    "projection": TupleField(
        MdsProjection,
        Schema(
            {
                "scale": NumberField(exclude_minimum=True),
                "eigenvalues": ArrayField("n_components"),
                "eigenvectors": ArrayField("n_landmarks n_components"),
                "mean_squared_distances": ArrayField("n_landmarks"),
            }
        ),
        attribute="_projection",
    ),
}


class LandmarkSample(NamedTuple):
    """The distances from every row to the rows `landmarks`, and their weights unless equal."""

    distances: Array
    landmarks: Array
    weights: Doubles | None


def resolve_landmark_count(
    n_landmarks: int | str | None, n_components: int, row_count: int, is_exact_by_default: bool
) -> int:
    """Validate the parameter `n_landmarks`, and return the number of landmarks."""
    if n_landmarks is None:
        return row_count
    if isinstance(n_landmarks, str) and n_landmarks == "auto":
        default_count = max(_DEFAULT_LANDMARK_COUNT, 8 * n_components)
        return row_count if is_exact_by_default else min(row_count, default_count)
    return min(row_count, check_integer("n_landmarks", n_landmarks, n_components + 1))


def measure_landmarks(
    searcher: Searcher,
    count: int,
    compute_distances: Callable[[Array], Array],
    rng: np.random.Generator,
) -> LandmarkSample:
    """Select `count` landmarks, and call `compute_distances` from every row to them."""
    landmarks, weights = np.arange(row_count := searcher.values.shape[0]), None
    if count < row_count:
        landmarks, weights = _sample_landmarks(searcher.dataset.ids, count, compute_distances, rng)
    return LandmarkSample(compute_distances(landmarks), landmarks, weights)


def fit_landmark_mds(
    searcher: Searcher, sample: LandmarkSample, n_components: int, rng: np.random.Generator
) -> tuple[MdsProjection, Doubles, Doubles, Doubles]:
    """Return the projection, the embedding, the eigenvalues and the residual variances."""
    distances, landmarks, weights = sample
    if len(landmarks) == len(distances):
        projection = fit_classical_mds(distances, n_components, rng, weights)
        points = projection.compute_landmark_coordinates()
    else:
        projection = fit_classical_mds(distances[landmarks], n_components, rng, weights)
        points = projection.triangulate(distances)
    with np.errstate(over="ignore"):
        eigenvalues = projection.eigenvalues * projection.scale * projection.scale
    embedding = points[searcher.duplicates.representative_index]
    residual_variance = compute_residual_variance(distances, points, landmarks)
    return projection, embedding, eigenvalues, residual_variance


def _sample_landmarks(
    rows: Ints, count: int, compute_distances: Callable[[Array], Array], rng: np.random.Generator
) -> tuple[Array, Doubles | None]:
    """Return `count` of the `rows`, sorted, and their sample weights if those are not equal.

    `compute_distances` returns the distances from every row to the rows in its argument. A small,
    far cluster can hold most of the variance, and a uniform sample that missed it would project it
    among the other rows. So far rows form a stratum, whose weights keep the covariance unbiased.
    """
    shuffled = rng.permutation(rows)
    with pause_progress():
        distances = np.median(compute_distances(shuffled[:_PILOT_COUNT]), axis=1)[shuffled]
    is_far = distances > _FAR_RATIO * np.median(distances)
    far_rows, near_rows = shuffled[is_far], shuffled[~is_far]
    far_count = min(len(far_rows), int(_MAX_FAR_FRACTION * count))
    if count >= len(rows) or far_count <= count * is_far.mean():
        return np.sort(shuffled[:count]), None
    sample_sizes = np.array([far_count, count - far_count])
    landmarks = np.concatenate([far_rows[:far_count], near_rows[: count - far_count]])
    weights = np.repeat(np.array([len(far_rows), len(near_rows)]) / sample_sizes, sample_sizes)
    order = np.argsort(landmarks)
    return landmarks[order], weights[order] / weights.mean()
