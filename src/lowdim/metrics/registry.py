"""The registry of metric names."""

import difflib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lowdim._core.arrays import Matrix, is_sparse
from lowdim.metrics import binary, distributions, elementwise, parameterized, preprocessing, vectors
from lowdim.metrics.custom import compile_custom_metric
from lowdim.metrics.metric import Metric

_ANGULAR = Metric(vectors.cosine, invariance="scale", cost=2)
_COSINE = replace(_ANGULAR, is_squared=True)
_JACCARD = Metric(binary.jaccard, preprocess=preprocessing.binarize_rows, invariance="support")
_HELLINGER = replace(
    _ANGULAR, preprocess=preprocessing.compute_square_roots, postprocess=np.sqrt, non_negative=True
)
_PACKED_BIT_OPTIONS: dict[str, Any] = {
    "preprocess": preprocessing.unpack_bits,
    "supports_sparse": False,
    "invariance": None,
}

# A key lists a metric's aliases, separated by spaces. A value is the metric or its builder.
_METRICS: dict[str, Metric | Callable[..., Metric]] = {
    "euclidean l2": Metric(vectors.euclidean),
    "sqeuclidean": Metric(vectors.euclidean, postprocess=np.square, is_squared=True),
    "nan_euclidean": Metric(
        elementwise.nan_euclidean,
        preprocess=preprocessing.append_presence_mask,
        supports_sparse=False,
    ),
    "manhattan l1 taxicab cityblock": Metric(elementwise.manhattan),
    "chebyshev linf linfty linfinity": Metric(elementwise.chebyshev),
    "minkowski wminkowski weighted_minkowski": parameterized.build_minkowski,
    "seuclidean standardised_euclidean": parameterized.build_seuclidean,
    "mahalanobis": parameterized.build_mahalanobis,
    "canberra": Metric(elementwise.canberra, cost=6),
    "braycurtis": Metric(elementwise.braycurtis, cost=3),
    "hamming": Metric(elementwise.hamming, cost=2),
    "cosine direct_cosine": _COSINE,
    "dot": replace(_COSINE, postprocess=lambda d: np.minimum(d, 1)),
    "true_angular": replace(
        _ANGULAR, postprocess=lambda d: np.arcsin(np.sqrt(np.minimum(d / 2, 1))) * 2 / np.pi
    ),
    "correlation": parameterized.build_correlation,
    "spearmanr": replace(
        _COSINE,
        preprocess=preprocessing.compute_centered_ranks,
        supports_sparse=False,
        invariance="monotone",
    ),
    "inner_product": Metric(vectors.inner_product, merges_duplicates=False),
    "tsss": Metric(vectors.tsss, is_squared=True, cost=8),
    "haversine": parameterized.build_haversine,
    "poincare": Metric(vectors.poincare, preprocess=preprocessing.check_unit_ball, cost=5),
    "hellinger": _HELLINGER,
    "softmax_hellinger": replace(
        _ANGULAR,
        preprocess=preprocessing.compute_softmax_roots,
        postprocess=np.sqrt,
        supports_sparse=False,
        invariance="shift",
    ),
    "symmetric_kl symmetric-kl symmetric_kullback_liebler": parameterized.build_symmetric_kl,
    "jensen_shannon jensen-shannon": Metric(
        distributions.jensen_shannon,
        preprocess=preprocessing.normalize_row_sums,
        non_negative=True,
        is_squared=True,
        invariance="scale",
        cost=120,
    ),
    "ll_dirichlet": Metric(distributions.ll_dirichlet, non_negative=True, cost=1000),
    "wasserstein_1d wasserstein-1d kantorovich_1d kantorovich-1d": (
        parameterized.build_wasserstein_1d
    ),
    "circular_kantorovich circular_wasserstein": parameterized.build_circular_kantorovich,
    "kantorovich wasserstein": parameterized.build_kantorovich,
    "sinkhorn": parameterized.build_sinkhorn,
    "jaccard": _JACCARD,
    "dice": replace(_JACCARD, postprocess=lambda d: d / (2 - np.minimum(d, 1))),
    "sokalsneath": replace(_JACCARD, postprocess=lambda d: 2 * d / (1 + d)),
    "matching": lambda X: parameterized.build_weighted_mismatch(X, 1),
    "rogerstanimoto sokalmichener": lambda X: parameterized.build_weighted_mismatch(X, 2),
    "kulsinski": replace(_JACCARD, distance=binary.kulsinski),
    "russellrao": replace(_JACCARD, distance=binary.russellrao),
    "yule": replace(_JACCARD, distance=binary.yule),
    "bit_hamming": Metric(
        vectors.euclidean, postprocess=lambda d: np.rint(d**2), **_PACKED_BIT_OPTIONS
    ),
    "bit_jaccard": replace(_JACCARD, **_PACKED_BIT_OPTIONS),
    "categorical": Metric(elementwise.hamming, postprocess=np.sign),
    "hierarchical_categorical": parameterized.build_hierarchical_categorical,
    "ordinal": parameterized.build_ordinal,
    "count": parameterized.build_count,
    "string myers": parameterized.build_levenshtein,
    "precomputed": lambda X: Metric(None, non_negative=True, merges_duplicates=not is_sparse(X)),
}
_METRICS_BY_NAME = {name: entry for names, entry in _METRICS.items() for name in names.split()}
METRIC_NAMES = sorted(_METRICS_BY_NAME)


def check_metric(metric: object, name: str = "metric") -> None:
    """Raise `ValueError` unless `metric` is a registered name or a callable."""
    if not callable(metric) and not (isinstance(metric, str) and metric in _METRICS_BY_NAME):
        suggestions = difflib.get_close_matches(str(metric).lower(), METRIC_NAMES, 4)
        hint = f"Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
        raise ValueError(
            f"{name}={metric!r} is unknown. {hint or 'Choose from ' + str(METRIC_NAMES)}"
        )


def resolve_metric(metric: Any, kwds: Mapping[str, Any] | None, X: Matrix) -> Metric:
    """Return the `Metric` for a name or a callable, configured for the training rows `X`."""
    check_metric(metric)
    if not isinstance(kwds, Mapping | None):
        raise ValueError(f"metric_kwds must be a dict or None, not {kwds!r}.")
    if callable(metric):
        return compile_custom_metric(metric, kwds or {}, X)
    entry = _METRICS_BY_NAME[metric]
    build_metric: Callable[..., Metric] = entry if callable(entry) else lambda X: entry
    signature = inspect.signature(build_metric)
    try:
        bound_arguments = signature.bind(X, **(kwds or {}))
    except TypeError as error:
        option_names = ", ".join(list(signature.parameters)[1:]) or "none"
        raise ValueError(
            f"metric_kwds: {error}. The options of {metric!r}: {option_names}."
        ) from None
    resolved = build_metric(*bound_arguments.args, **bound_arguments.kwargs)
    if is_sparse(X) and not resolved.supports_sparse:
        raise ValueError(f"metric={metric!r} requires dense rows. Pass X.toarray().")
    return resolved
