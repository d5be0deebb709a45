"""Builders for the metrics that take options or depend on the training rows `X`.

The keyword parameters of a builder are the public `metric_kwds` keys of its metric.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg, special

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse
from lowdim._core.memory import require_additional_memory
from lowdim._core.threads import compute_block_size, use_serial_blas
from lowdim._core.validation import check_number
from lowdim.metrics import distributions, elementwise, optimal_transport, preprocessing, vectors
from lowdim.metrics.metric import Distance, Metric

_ANGLE_TOLERANCE = 0.005  # Accepts pi / 2 or 2 pi rounded to two decimals.
_MAX_COUNT = 1e7  # `count` builds a float64 lookup table of this length at most: 80 MB.


def _check_positive_option(name: str, value: float) -> float:
    return check_number(f"metric_kwds[{name!r}]", value, exclude_minimum=True)


def _check_array_option(
    name: str, value: ArrayLike | None, shape: tuple[int, ...], minimum: float = 0
) -> Doubles:
    array = np.asarray(value, np.float64)
    if array.shape != shape or not (np.isfinite(array) & (array >= minimum)).all():
        constraint = "finite" if minimum < 0 else "finite, non-negative"
        raise ValueError(f"metric_kwds[{name!r}] must be {constraint} values of shape {shape}.")
    return array


def _pack_params(*parts: float | Doubles, scratch_size: int = 0) -> Doubles:
    """Concatenate a slot for the column count, the flattened `parts`, and scratch space."""
    return np.concatenate([[0.0], *map(np.ravel, parts), np.zeros(scratch_size)])


def _check_column_count(X: Matrix, column_count: int, name: str) -> None:
    if X.shape[1] != column_count:
        raise ValueError(f"metric={name!r} requires {column_count} column(s), not {X.shape[1]}.")


def _estimate_second_moment(X: Array, sum_products: Callable[[Doubles], Doubles]) -> Doubles:
    """Return `sum_products(centered X) / (n - 1)`, accumulated over blocks of rows."""
    origin, block_size = X[0].astype(np.float64), compute_block_size(X.shape[1])
    blocks = [X[start : start + block_size] for start in range(0, len(X), block_size)]
    mean = sum((block - origin).sum(axis=0) for block in blocks) / len(X)
    total = sum(sum_products(block - origin - mean) for block in blocks)
    return np.asarray(total) / max(len(X) - 1, 1)


def build_minkowski(X: Matrix, p: float = 2, w: ArrayLike | None = None) -> Metric:
    """Build the Minkowski metric of order `p`, with optional column weights `w`."""
    p = p if p == np.inf else _check_positive_option("p", p)
    special_cases = {1: elementwise.manhattan, 2: vectors.euclidean, np.inf: elementwise.chebyshev}
    if p in special_cases:
        metric = Metric(special_cases[p])
    else:
        metric = Metric(elementwise.minkowski, _pack_params(p), cost=150)
    if w is None:
        return metric
    weights = _check_array_option("w", w, X.shape[1:])
    factors = weights ** (1 / p) * (weights > 0)
    return replace(metric, preprocess=preprocessing.build_column_scaler(factors))


def build_seuclidean(
    X: Matrix, sigma: ArrayLike | None = None, V: ArrayLike | None = None
) -> Metric:
    """Build standardized Euclidean. `sigma` and `V` both give variances, by default those of X."""
    if sigma is not None or V is not None:
        name, value = ("V", V) if sigma is None else ("sigma", sigma)
        variances = _check_array_option(name, value, X.shape[1:])
    elif is_sparse(X):
        from sklearn.utils.sparsefuncs import mean_variance_axis

        n, column_count = X.shape
        job = f"metric='seuclidean' on {column_count:,} columns"
        require_additional_memory(64 * column_count + 12 * X.nnz, job, "Remove the empty columns.")
        variances = mean_variance_axis(X.astype(np.float64), 0)[1] * n / max(n - 1, 1)
    else:
        variances = _estimate_second_moment(X, lambda block: np.square(block).sum(axis=0))
    return build_minkowski(X, w=1 / np.where(variances > 0, variances, np.inf))


def build_mahalanobis(
    X: Matrix, vinv: ArrayLike | None = None, VI: ArrayLike | None = None
) -> Metric:
    """Build the Mahalanobis metric as Euclidean distance after whitening.

    `vinv` and `VI` both give the inverse covariance, by default the pseudoinverse for `X`.
    """
    if is_sparse(X):
        return Metric(vectors.euclidean, supports_sparse=False)
    name, precision = ("VI", VI) if vinv is None else ("vinv", vinv)
    job = f"metric='mahalanobis' on {X.shape[1]:,} columns"
    require_additional_memory(64 * X.shape[1] ** 2, job, "Reduce the columns with PCA first.")
    with use_serial_blas():
        if precision is None:
            matrix = _estimate_second_moment(X, lambda block: block.T @ block)
        else:
            matrix = _check_array_option(name, precision, X.shape[1:] * 2, -np.inf)
        scales = np.sqrt(np.where(matrix.diagonal() > 0, matrix.diagonal(), 1))
        eigenvalues, axes = linalg.eigh((matrix + matrix.T) / 2 / np.outer(scales, scales))
    if eigenvalues[0] < -1e-6 * abs(eigenvalues[-1]):  # Beyond the rounding of float32 input.
        raise ValueError(f"metric_kwds[{name!r}] must be positive semi-definite.")
    power, is_nonzero = -1 if precision is None else 1, eigenvalues > 1e-12 * eigenvalues[-1]
    factors = np.where(is_nonzero, np.sqrt(np.where(is_nonzero, eigenvalues, 1)) ** power, 0)
    whitening = scales[:, None] ** power * axes * factors
    return Metric(vectors.euclidean, preprocess=preprocessing.build_linear_transform(whitening))


def build_correlation(X: Matrix) -> Metric:
    """Build the cosine distance of centered rows. Sparse rows are centered implicitly."""
    metric = Metric(
        vectors.cosine, preprocess=preprocessing.center_rows, is_squared=True, invariance="affine"
    )
    if is_sparse(X):
        return replace(metric, distance=vectors.correlation, preprocess=None, cost=5)
    return metric


def find_angle_error(X: Array) -> str | None:
    """Describe a latitude or longitude of `X` that is out of range for radians, if any."""
    for name, angles, limit in ("latitude", X[:, 0], np.pi / 2), ("longitude", X[:, 1], 2 * np.pi):
        if abs(extreme := max(angles.min(), angles.max(), key=abs)) > limit + _ANGLE_TOLERANCE:
            return (
                f"metric='haversine' takes latitude and then longitude in radians, but X has a "
                f"{name} of {extreme:g}, outside ±{limit:.3g}. "
                "Convert degrees with numpy.radians(X)."
            )
    return None


def build_haversine(X: Matrix) -> Metric:
    """Build the great-circle distance as a function of the chord length."""
    _check_column_count(X, 2, "haversine")
    return Metric(
        vectors.euclidean,
        preprocess=preprocessing.convert_to_unit_vectors,
        find_unit_error=find_angle_error,
        postprocess=lambda chord: 2 * np.arcsin(np.minimum(chord / 2, 1)),
        supports_sparse=False,
    )


def build_weighted_mismatch(X: Matrix, weight: int) -> Metric:
    """Build the fraction of mismatched binary columns, each of which counts `weight` times."""

    def convert_to_fraction(distance: Doubles) -> Doubles:
        mismatch_count = np.rint(distance**2)
        return weight * mismatch_count / (X.shape[1] + (weight - 1) * mismatch_count)

    return Metric(
        vectors.euclidean,
        preprocess=preprocessing.binarize_rows,
        postprocess=convert_to_fraction,
        invariance="support",
    )


def build_symmetric_kl(X: Matrix, z: float = 1e-11) -> Metric:
    """Build the symmetrized Kullback-Leibler divergence, with additive smoothing `z`."""
    return Metric(
        distributions.symmetric_kl,
        _pack_params(_check_positive_option("z", z)),
        non_negative=True,
        is_squared=True,
        invariance="scale",
        cost=80,
    )


def build_wasserstein_1d(X: Matrix, p: float = 1) -> Metric:
    """Build the Minkowski distance between the rows' cumulative distribution functions."""
    return replace(
        build_minkowski(X, p),
        preprocess=preprocessing.compute_row_cdfs,
        non_negative=True,
        supports_sparse=False,
        invariance="scale",
    )


def build_circular_kantorovich(X: Matrix, p: float = 1) -> Metric:
    """Build the optimal transport distance between histograms on a circle."""
    return replace(
        build_wasserstein_1d(X),
        distance=optimal_transport.circular_kantorovich,
        params=_pack_params(_check_positive_option("p", p), scratch_size=X.shape[1]),
        cost=200 + 2 * X.shape[1],
    )


def _build_transport_metric(X: Matrix, distance: Distance, params: Doubles) -> Metric:
    return Metric(
        distance,
        params,
        preprocessing.normalize_row_sums,
        sparse_layout="dense",
        non_negative=True,
        invariance="scale",
        cost=30 * X.shape[1] ** 2,
    )


def build_kantorovich(X: Matrix, cost: ArrayLike) -> Metric:
    """Build the exact optimal transport distance for the ground `cost` matrix."""
    n = X.shape[1]
    params = _pack_params(_check_array_option("cost", cost, (n, n)), scratch_size=n * n + 8 * n)
    return _build_transport_metric(X, optimal_transport.kantorovich, params)


def build_sinkhorn(X: Matrix, cost: ArrayLike, regularization: float = 1.0) -> Metric:
    """Build the entropy-regularized optimal transport distance for the ground `cost` matrix."""
    n, regularization = X.shape[1], _check_positive_option("regularization", regularization)
    cost_matrix = _check_array_option("cost", cost, (n, n))
    params = _pack_params(cost_matrix, np.exp(-cost_matrix / regularization), scratch_size=2 * n)
    return _build_transport_metric(X, optimal_transport.sinkhorn, params)


def build_ordinal(X: Matrix, support_size: float = 1.0) -> Metric:
    """Build the absolute difference divided by `support_size`."""
    divisor = _check_positive_option("support_size", support_size)
    return Metric(elementwise.manhattan, postprocess=lambda distance: distance / divisor)


def build_count(X: Matrix, poisson_lambda: float = 1.0, normalisation: float = 1.0) -> Metric:
    """Build the sum of the Poisson negative log-probabilities of the counts between two values."""
    rate = _check_positive_option("poisson_lambda", poisson_lambda)
    divisor = _check_positive_option("normalisation", abs(normalisation))

    def accumulate_log_losses(rows: Array) -> Array:
        if rows.max() > _MAX_COUNT:
            raise ValueError(f"metric='count' takes counts up to 1e7, not {rows.max():g}.")
        k = np.arange(int(rows.max()))
        sums = np.cumsum(rate - k * np.log(rate) + special.gammaln(k + 1))
        return np.append(0, sums)[rows.astype(np.int64)] / divisor

    return Metric(
        elementwise.manhattan,
        preprocess=accumulate_log_losses,
        non_negative=True,
        supports_sparse=False,
    )


def build_hierarchical_categorical(
    X: Matrix, cat_hierarchy: Sequence[Mapping[float, Hashable]]
) -> Metric:
    """Build the fraction of hierarchy levels at which two categories differ.

    Each level of `cat_hierarchy`, finest first, maps every category to a group that is nested in a
    group of the next level.
    """
    _check_column_count(X, 1, "hierarchical_categorical")
    levels = [
        (level, {group: code for code, group in enumerate(dict.fromkeys(level.values()))})
        for level in cat_hierarchy
    ]

    def encode_groups(rows: Array) -> Array:
        try:
            encoded = [[codes[level[x]] for level, codes in levels] for x in rows[:, 0].tolist()]
        except KeyError as error:
            raise ValueError(f"metric_kwds['cat_hierarchy'] has no category {error}.") from None
        return np.array(encoded, float)

    return Metric(elementwise.hamming, preprocess=encode_groups, supports_sparse=False)


def build_levenshtein(X: Matrix, normalisation: float = 1.0, max_distance: float = 20) -> Metric:
    """Build the edit distance, capped at `max_distance` and divided by `normalisation`."""
    divisor = _check_positive_option("normalisation", normalisation)
    max_distance = check_number("metric_kwds['max_distance']", max_distance)
    return Metric(
        elementwise.levenshtein,
        _pack_params(scratch_size=X.shape[1] + 1),
        postprocess=lambda edit_count: np.minimum(edit_count, max_distance) / divisor,
        sparse_layout="dense",
        cost=20 * X.shape[1],
    )
