"""PaCMAP and LocalMAP, compared with the `pacmap` package."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import lowdim
from benchmarks.datasets import load_dataset
from benchmarks.peer_functions import embed_pacmap, fit_embedding
from benchmarks.peer_worker import PeerMethod
from benchmarks.score import compute_embedding_scores, compute_outlier_ratio
from benchmarks.timing import Row, compare_methods


def _compute_scores(X: Any, y: Any, Z: Any) -> dict[str, float]:
    return compute_embedding_scores(X, Z, y) | {"outlier_ratio": compute_outlier_ratio(Z)}


def compare_pacmap() -> Iterator[Row]:
    for class_name in ("PaCMAP", "LocalMAP"):
        for dataset_name in ("fashion", "mnist", "pbmc"):
            X, y, _ = load_dataset(dataset_name)
            X = X.astype(np.float32)
            yield from compare_methods(
                f"{class_name}, `{dataset_name}`",
                X,
                partial(fit_embedding, getattr(lowdim, class_name)),
                {"pacmap": PeerMethod(embed_pacmap, class_name)},
                partial(_compute_scores, X, y),
            )


TABLES = {"pacmap": compare_pacmap}
