"""Train the coarse quantizer by hierarchical k-means, and assign each vector to an inverted list.

Unlike in a plain IVF index, outliers get separate lists, and oversized lists are split.
"""

import math
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, compute_prefix_sum
from lowdim._core.counting_sort import group_by_label
from lowdim._core.microkernels import INT8_LIMIT, get_max_code_norm
from lowdim._core.topk import get_indices, get_scores
from lowdim.linear.kmeans import run_hierarchical_kmeans
from lowdim.neighbors.ivf.coarse_quantizer import CoarseQuantizer
from lowdim.neighbors.ivf.lists import InvertedLists, build_inverted_lists, compute_list_means
from lowdim.neighbors.vector_transform import TransformedVectors

# Training time is proportional to this. A centroid's error is then a fifth of its list's radius.
_SAMPLES_PER_CENTROID = 24
_MAX_LIST_SIZE_FACTOR = 8  # Times the requested size. It bounds the cost of one probe.
# Centroids are stored as int8 if, for all but this fraction of a sample, the quantization error is
# within this ratio of the distance to the nearest centroid. Larger errors would reorder the probes.
_MAX_IMPRECISE_FRACTION, _MAX_QUANTIZATION_ERROR_RATIO = 0.05, 0.06
_ERROR_SAMPLE_SIZE = 256  # That fraction then has a standard error of 0.014.
# Ratios to the geometric mean of a list's squared distances: of their arithmetic mean, which is
# under 2 for Gaussian points in any dimension above 1, and of one outlier's.
_DOMINATED_RATIO, _OUTLIER_RATIO = 3, 9
_AMBIGUITY_SAMPLE_SIZE = 64  # The mean then has an error of about a tenth.
_MIN_REFINED_CENTROIDS = 32  # Fewer form one level, which has had its iterations of k-means.
_BATCH_COUNT = 4  # An iteration on a quarter of the vectors gains as much as one on all of them.
# The ratios of a scan's cost to an assignment's above which each further iteration pays. On text
# embeddings the first three shorten the scan by 30%, 13% and 7%; on images the first, by 10%.
_ITERATION_COST_RATIOS = (2.5, 4, 6, 15)
# The cost of encoding a vector and adding it to a mean, in scanned centroids, and that of an
# iteration's Python code, in multiply-adds of a full assignment.
_VECTOR_OVERHEAD, _ITERATION_OVERHEAD = 80, 1e8
# This weight shortens the scan of word vectors by 30%. Below the ambiguity it lengthens scans by
# about 5%. The maximum, relative to the median variance, keeps lists of outliers reachable.
_VARIANCE_WEIGHT, _MIN_BIASED_AMBIGUITY, _MAX_VARIANCE_RATIO = 0.5, 16, 1.3


@dataclass(frozen=True)
class ListAssignment:
    """List `i` is the next `sizes[i]` vectors of `order`. Adjacent lists tend to be close in space.

    `use_int8_centroids` is whether scalar quantization resolves the centroids.
    """

    order: Ints
    sizes: Array
    use_int8_centroids: bool


def compute_list_size(row_count: int, k: int) -> int:
    """Return the list size that balances the costs of the coarse quantizer and of the scan.

    The balance grows as the square root of `row_count`, but with a lower factor once
    the coarse quantizer scans only a local subset of the centroids.
    """
    root = math.sqrt(row_count)
    return int(max(min(0.7 * root, 384), 0.12 * root, 128, k))


def train_quantizer(
    vectors: Floats | TransformedVectors, list_size: int, allow_int8: bool
) -> ListAssignment:
    """Partition shuffled `vectors` into lists of about `list_size`."""
    return _assign_lists(vectors, *_train_centroids(vectors, list_size, allow_int8), list_size)


def train_refined_quantizer(
    vectors: TransformedVectors, list_size: int, allow_int8: bool
) -> tuple[ListAssignment, float]:
    """Like `train_quantizer`, with the mini-batch iterations of k-means that a search repays.

    Also return the centroids' `CoarseQuantizer.measure_ambiguity`, which predicts the probe count.
    """
    centroids, use_int8 = _train_centroids(vectors, list_size, allow_int8)
    if len(centroids) < _MIN_REFINED_CENTROIDS:
        return _assign_lists(vectors, centroids, use_int8, list_size), 1.0
    held_out = vectors[-_AMBIGUITY_SAMPLE_SIZE:]
    ambiguity = CoarseQuantizer(centroids, use_int8).measure_ambiguity(held_out)
    overhead = _VECTOR_OVERHEAD + _ITERATION_OVERHEAD / math.prod(vectors.shape)
    cost_ratio = ambiguity * list_size / (len(centroids) + overhead)
    for iteration in range(sum(cost_ratio > ratio for ratio in _ITERATION_COST_RATIOS)):
        batch = vectors.select_rows(np.arange(iteration % _BATCH_COUNT, len(vectors), _BATCH_COUNT))
        labels = CoarseQuantizer(centroids, use_int8).assign_lists(batch)[0]
        order, sizes = group_by_label(labels, len(centroids))
        centroids[sizes > 0] = compute_list_means(batch.select_rows(order), sizes[sizes > 0])
    return _assign_lists(vectors, centroids, use_int8, list_size), ambiguity


def compute_centroid_biases(lists: InvertedLists, ambiguity: float) -> Floats | None:
    """Return what to add to the score of each centroid, or None.

    In high intrinsic dimension, the nearest member of a list is farther from a query than the
    centroid is, by an amount that grows with the variance of the list.
    """
    if ambiguity < _MIN_BIASED_AMBIGUITY:
        return None
    max_variance = _MAX_VARIANCE_RATIO * np.median(np.repeat(lists.variances, lists.sizes))
    return (_VARIANCE_WEIGHT * np.minimum(lists.variances, max_variance)).astype(np.float32)


def _train_centroids(
    vectors: Floats | TransformedVectors, list_size: int, allow_int8: bool
) -> tuple[Floats, bool]:
    """Return the centroids of a sample, and whether to store them as int8."""
    sample = vectors[: len(vectors) * _SAMPLES_PER_CENTROID // list_size]
    centroids, sample_scores = run_hierarchical_kmeans(
        sample, _SAMPLES_PER_CENTROID, _assign_child_centroids
    )
    return centroids, allow_int8 and _can_quantize_centroids(centroids, sample, sample_scores)


def _assign_lists(
    vectors: Floats | TransformedVectors, centroids: Floats, use_int8: bool, list_size: int
) -> ListAssignment:
    """Assign among all centroids, not only those in a vector's branch of the hierarchy."""
    labels, scores = CoarseQuantizer(centroids, use_int8).assign_lists(vectors)
    order, sizes = group_by_label(2 * labels + _mark_outliers(labels, scores), 2 * len(centroids))
    sizes = _split_oversized_lists(sizes[sizes > 0], _MAX_LIST_SIZE_FACTOR * list_size)
    return ListAssignment(order, sizes, use_int8)


def _assign_child_centroids(
    vectors: Floats, parents: Ints, centroids: Floats, child_counts: Array
) -> tuple[Ints, Floats]:
    """Run the assignment step of k-means as an IVF scan, with one list for each parent."""
    lists = build_inverted_lists(centroids, child_counts)
    nearest = lists.scan_in_parallel(vectors, 1, parents[:, None])
    return get_indices(nearest)[:, 0], get_scores(nearest)[:, 0]


def _can_quantize_centroids(centroids: Floats, sample: Floats, sample_scores: Floats) -> bool:
    residuals = sample[-_ERROR_SAMPLE_SIZE:] - centroids.mean(axis=0)
    scales = np.maximum(
        np.abs(residuals).max(axis=1) / INT8_LIMIT,
        np.linalg.norm(residuals, axis=1) / get_max_code_norm(),
    )
    errors = scales / math.sqrt(12)  # The standard deviation of uniform rounding.
    max_errors = _MAX_QUANTIZATION_ERROR_RATIO * np.sqrt(sample_scores[-_ERROR_SAMPLE_SIZE:])
    return bool((errors > max_errors).mean() < _MAX_IMPRECISE_FRACTION)


def _mark_outliers(labels: Ints, scores: Floats) -> Array:
    """Mark the vectors that are far from their centroid, in the lists that such vectors dominate.

    They get a separate list. Otherwise they would move the mean of the list away from its other
    members, whose neighbors would then never probe it.
    """
    sizes = np.maximum(np.bincount(labels), 1)
    geometric_means = np.exp(np.bincount(labels, np.log(scores)) / sizes)
    is_dominated = np.bincount(labels, scores) / sizes > _DOMINATED_RATIO * geometric_means
    return scores > np.where(is_dominated, _OUTLIER_RATIO * geometric_means, np.inf)[labels]


def _split_oversized_lists(sizes: Array, max_size: int) -> Array:
    """Split evenly the lists that k-means could not, such as those of coincident vectors."""
    split_counts = -(-sizes // max_size)
    offsets = compute_prefix_sum(split_counts)
    ranks = np.arange(offsets[-1]) - np.repeat(offsets[:-1], split_counts)
    return (np.repeat(sizes, split_counts) + ranks) // np.repeat(split_counts, split_counts)
