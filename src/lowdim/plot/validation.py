"""Validate the arguments of the plotting functions."""

import numpy as np
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Doubles


def check_points(points: ArrayLike) -> Doubles:
    """Return `points` as a finite float64 matrix with one column per component."""
    points = np.asarray(points, np.float64)
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim != 2 or not points.size:
        raise ValueError(f"points must have shape (n_samples, n_components), got {points.shape}.")
    if not np.isfinite(points).all():
        raise ValueError(
            f"points has NaN or infinity at row {np.argwhere(~np.isfinite(points))[0, 0]}."
        )
    return points


def check_column(values: ArrayLike, row_count: int, parameter_name: str) -> Array:
    """Return `values` as an array of shape (`row_count`,)."""
    # NumPy would convert a NaN in a list of strings to the string "nan".
    has_strings = isinstance(values, list | tuple) and any(isinstance(v, str) for v in values)
    column = np.asarray(values, object if has_strings else None)
    if column.shape != (row_count,):
        raise ValueError(
            f"{parameter_name} must have {row_count} values, got shape {column.shape}."
        )
    return column


def check_color(values: ArrayLike, row_count: int) -> Array:
    """Return a label or a number for each row. A mix of numbers and None becomes float64."""
    column = check_column(values, row_count, "color")
    if column.dtype.kind == "O" and all(v is None or type(v) in (int, float) for v in column):
        return column.astype(np.float64)
    return column


def check_trust(scores: ArrayLike, row_count: int, parameter_name: str) -> Doubles:
    """Return a score in [0, 1], or NaN, for each row."""
    scores = check_column(scores, row_count, parameter_name).astype(np.float64)
    if len(invalid_rows := np.flatnonzero((scores < 0) | (scores > 1))):
        raise ValueError(
            f"{parameter_name} must be between 0 and 1, but row {invalid_rows[0]} has "
            f"{scores[invalid_rows[0]]:g}. Pass the result of lowdim.quality.row_scores."
        )
    return scores


def check_curve(values: ArrayLike, parameter_name: str) -> Doubles:
    """Return `values` as a nonempty 1-D float64 array."""
    curve = np.asarray(values)
    if curve.ndim != 1 or not curve.size or curve.dtype.kind not in "iuf":
        raise ValueError(
            f"{parameter_name} must be a 1-D array of numbers, got {type(values).__name__} "
            f"of shape {curve.shape}."
        )
    return curve.astype(np.float64)
