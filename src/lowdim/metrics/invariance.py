"""Canonical forms: map all rows that are equivalent under a metric's invariance to one row."""

from collections.abc import Callable

import numpy as np

from lowdim._core.arrays import Array
from lowdim.metrics import preprocessing
from lowdim.metrics.metric import Invariance


def _normalize_rows(X: Array) -> Array:
    """Scale each nonzero row to unit norm, dividing by its maximum first to avoid overflow."""
    max_magnitudes = np.abs(X).max(axis=1, keepdims=True)
    scaled = X / np.where(max_magnitudes > 0, max_magnitudes, 1)
    return np.asarray(scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1))


CANONICAL_FORMS: dict[Invariance, Callable[[Array], Array]] = {
    "scale": _normalize_rows,
    "shift": preprocessing.center_rows,
    "affine": lambda X: _normalize_rows(preprocessing.center_rows(X)),
    "monotone": lambda X: _normalize_rows(preprocessing.compute_centered_ranks(X)),
    "support": lambda X: np.asarray(preprocessing.binarize_rows(X)),
}
