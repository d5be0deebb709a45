"""Intrinsic dimension compared with scikit-dimension, and trustworthiness with scikit-learn."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
from sklearn import manifold

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.peer_functions import estimate_dimension
from benchmarks.peer_worker import PeerMethod
from benchmarks.timing import Row, compare_methods, format_number, time_call


def _get_value_score(result: Any) -> dict[str, float]:
    return {"Value": float(result)}


def _time_without_peer(workload: str, method: Any, X: Any) -> Row:
    method(X[:6000])
    seconds, result = time_call(method, X)
    return {
        "Work": workload,
        "Method": "lowdim",
        "Seconds": format_number(seconds),
        "Value": f"{result:.3f}",
    }


def compare_measures() -> Iterator[Row]:
    X, geometry, quality = load_dataset("fashion")[0], lowdim.geometry, lowdim.quality
    for method, peer_name in [("mle", "MLE"), ("twonn", "TwoNN")]:
        peers = {"scikit-dimension": PeerMethod(estimate_dimension, peer_name)}
        run_lowdim = partial(geometry.intrinsic_dimension, method=method)
        yield from compare_methods(
            f"`{method}`, 20,000 rows", X[:20_000], run_lowdim, peers, _get_value_score, run_count=1
        )
    Y = lowdim.UMAP().fit_transform(X[:10_000])
    peers = {"scikit-learn": lambda rows: manifold.trustworthiness(rows, Y[: len(rows)])}

    def compute_trustworthiness(rows: Any) -> Any:
        return quality.trustworthiness(rows, Y[: len(rows)], sample_size=None)

    yield from compare_methods(
        "Trustworthiness of all of 10,000 rows",
        X[:10_000],
        compute_trustworthiness,
        peers,
        _get_value_score,
        run_count=1,
        warmup_row_count=2000,
    )
    for method in ("mle", "twonn", "local_pca", "covering", "doubling"):
        yield _time_without_peer(
            f"`{method}`, 70,000 rows",
            lambda rows, method=method: geometry.intrinsic_dimension(rows, method).dimension,
            X,
        )
    yield _time_without_peer("Reach, 70,000 rows", lambda rows: geometry.reach(rows).reach, X)
    X_large = np.random.default_rng(0).standard_normal((1_000_000, 50), np.float32)
    workload = "`assess`, 1,000,000 x 50 Gaussian values"
    yield _time_without_peer(
        workload, lambda rows: quality.assess(rows, rows[:, :2]).trustworthiness.value, X_large
    )


TABLES = {"measures": compare_measures}
