"""Block scorers: fast float32 functions that order pairs of rows as their metric does.

Ranks depend only on the order of the distances. Euclidean and cosine pairs are therefore scored by
squared distance, and by matrix multiplication where its cancellation error is small enough.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import (
    Array,
    Doubles,
    Floats,
    Ints,
    Matrix,
    is_sparse,
    round_to_power_of_two,
)
from lowdim._core.memmap import is_memory_mapped
from lowdim._core.simd import SIMD_WIDTH
from lowdim.linear.products import compute_squared_distances
from lowdim.linear.sparse import multiply_csr
from lowdim.metrics.vectors import cosine, euclidean
from lowdim.neighbors.brute import compute_all_distances
from lowdim.neighbors.vector_transform import TransformedVectors, fit_scaling_transform
from lowdim.quality.metric_space import MetricSpace

# Scores within this relative difference are ties. It is about 16 float32 epsilons: less would
# count a row as closer than itself, and more would merge distinct ranks.
ROUNDING_ERROR = 2e-6
# Larger blocks multiply more efficiently, but each thread holds a block of scores: 4 MB here.
_BLOCK_SIZE = 1024
# A smaller input is converted to float32 once, at the cost of a copy, instead of once per block.
_MAX_MATERIALIZED_BYTES = 1 << 28
# With fewer columns, direct differences are cheap, and are more accurate than dot products.
_MIN_MATMUL_DIMENSION = 64
# Dot products are used if squared neighbor distances exceed this fraction of the squared norms.
# Lower takes the fast path more often, but cancellation then loses over 2 of float32's 7 digits.
_MIN_RELATIVE_SQUARED_DISTANCE = 0.01
_FLOAT64_ERROR_RATIO = 1e-8  # An upper bound on float64's rounding error relative to float32's.
_MAX_BLOCK_NANOSECONDS = 1e8  # Longer blocks have less overhead, but delay an interrupt.


class Scorer(NamedTuple):
    """`compute_scores(rows, columns)` approximates `convert_distances` of their distances.

    The error is at most `ROUNDING_ERROR` relative plus `absolute_error`. A call takes up to
    `block_size` rows and columns. If `is_expensive`, transposing a block is faster than scoring it.
    """

    compute_scores: Callable[[Ints, Ints], Floats]
    convert_distances: Callable[[Doubles], Doubles]
    absolute_error: float = 0.0
    block_size: int = _BLOCK_SIZE
    is_expensive: bool = False


def _compute_squared_norms(points: Matrix) -> Array:
    if is_sparse(points):
        return np.asarray(points.power(2).sum(axis=1)).ravel()
    return np.einsum("ij,ij->i", points, points)


def _convert_products(products: Array, left_squares: Array, right_squares: Array) -> Floats:
    """Convert dot products in place to half the squared distances, given the squared norms."""
    np.subtract(right_squares / 2, products, products)
    products += left_squares[:, None] / 2
    return products.astype(np.float32, copy=False)


def _build_dense_scorer(space: MetricSpace, values: Array, radii: Doubles) -> Scorer:
    ids, is_cosine = space.dataset.ids, space.dataset.metric.distance is cosine
    sample = ids[:: 1 + space.row_count // 256].copy()
    transform = fit_scaling_transform(values, sample[:: 1 + len(sample) // 16].copy(), is_cosine)

    def convert_distances(distances: Doubles) -> Doubles:
        return np.square(np.minimum(transform.convert_distances(distances), 1e18))

    points = TransformedVectors(transform, values, ids)
    is_reused = len(radii) > _BLOCK_SIZE
    if is_reused and values.nbytes < _MAX_MATERIALIZED_BYTES and not is_memory_mapped(values):
        points = points.materialize()

    def score_by_differences(left: Ints, right: Ints) -> Floats:
        return compute_squared_distances(points[left], points[right])

    def score_by_products(left: Ints, right: Ints) -> Floats:
        a = points[left]
        b = a if np.array_equal(left, right) else points[right]  # BLAS then uses the symmetry.
        return _convert_products(a @ b.T, _compute_squared_norms(a), _compute_squared_norms(b))

    is_high_dimensional = transform.dimension >= _MIN_MATMUL_DIMENSION
    if is_high_dimensional and radii.size:
        squared_norm = float(np.quantile(_compute_squared_norms(transform(values, sample)), 0.9))
        squared_radius = np.quantile(convert_distances(radii[:: 1 + len(radii) // 256]), 0.1)
        if squared_radius > _MIN_RELATIVE_SQUARED_DISTANCE * squared_norm:
            return Scorer(
                score_by_products,
                lambda distances: convert_distances(distances) / 2,
                ROUNDING_ERROR * squared_norm / 2,
                is_expensive=True,
            )
    return Scorer(score_by_differences, convert_distances, is_expensive=is_high_dimensional)


def _build_sparse_scorer(values: csr_matrix, is_cosine: bool, radii: Doubles) -> Scorer | None:
    """Score by float64 dot products. Return None if those cannot resolve distances like `radii`."""
    points = values.astype(np.float64)
    points.data /= (scale := round_to_power_of_two(np.abs(points.data).max(initial=0)))
    squared_norms, entry_counts = _compute_squared_norms(points), np.diff(points.indptr)
    if is_cosine:
        if (squared_norms[entry_counts > 0] < 1e-280).any():
            return None
        points.data /= np.repeat(np.sqrt(squared_norms), entry_counts)
        squared_norms = np.ones(len(squared_norms))

    def convert_distances(distances: Doubles) -> Doubles:
        return distances if is_cosine else np.square(distances / scale) / 2

    def compute_scores(left: Ints, right: Ints) -> Floats:
        products = multiply_csr(points[left], points[right].T.tocsr())
        return _convert_products(products, squared_norms[left], squared_norms[right])

    error_scale = _FLOAT64_ERROR_RATIO * squared_norms.max()
    scores = convert_distances(radii[radii > 0])
    if not len(scores) or np.quantile(scores, 0.1) <= _MIN_RELATIVE_SQUARED_DISTANCE * error_scale:
        return None
    absolute_error = ROUNDING_ERROR * error_scale
    return Scorer(compute_scores, convert_distances, absolute_error, is_expensive=True)


def _build_generic_scorer(space: MetricSpace, sample_distances: Doubles) -> Scorer:
    """Score by the metric itself, scaled to the range of float32."""
    dataset, finite_distances = space.dataset, sample_distances[np.isfinite(sample_distances)]
    scale = float(np.abs(finite_distances).max(initial=0)) or 1.0

    def convert_distances(distances: Doubles) -> Doubles:
        return np.minimum(distances / scale, 1e37)

    def compute_scores(left: Ints, right: Ints) -> Floats:
        queries = dataset.make_self_queries()[left]
        return compute_all_distances(dataset, queries, right, convert_distances).astype(np.float32)

    block_size = np.sqrt(_MAX_BLOCK_NANOSECONDS / dataset.pair_cost)
    block_size = int(np.clip(block_size, SIMD_WIDTH, _BLOCK_SIZE))
    return Scorer(compute_scores, convert_distances, block_size=block_size)


def _find_zero_rows(values: Matrix) -> Array:
    return np.diff(values.indptr) == 0 if is_sparse(values) else ~np.asarray(values.any(axis=1))


def _correct_zero_rows(scorer: Scorer, values: Matrix) -> Scorer:
    """Give a zero row a cosine distance of 0 from other zero rows, and of 1 from all others."""

    def compute_scores(left: Ints, right: Ints) -> Floats:
        scores = scorer.compute_scores(left, right)
        is_left_zero, is_right_zero = _find_zero_rows(values[left]), _find_zero_rows(values[right])
        scores[is_left_zero] = scores[:, is_right_zero] = scorer.convert_distances(np.ones(1))
        scores[np.ix_(is_left_zero, is_right_zero)] = 0
        return scores

    return scorer._replace(compute_scores=compute_scores)


def select_scorer(space: MetricSpace, radii: Doubles) -> Scorer:
    """Return the fastest scorer that resolves distances like `radii`."""
    values, distance = space.dataset.values, space.dataset.metric.distance
    supports_products, is_cosine = distance in (euclidean, cosine), distance is cosine
    scorer: Scorer | None = None
    if supports_products and not is_sparse(values):
        scorer = _build_dense_scorer(space, values, radii)
    else:
        sample = np.arange(min(space.row_count, 64))
        sample_distances = space.compute_distances(np.arange(1), sample[None])
        if supports_products and is_sparse(values):
            radii = radii if radii.size else sample_distances
            scorer = _build_sparse_scorer(values, is_cosine, radii)
        if scorer is None:
            return _build_generic_scorer(space, sample_distances)
    return _correct_zero_rows(scorer, values) if is_cosine else scorer
