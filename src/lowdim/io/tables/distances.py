"""Recognize a pairwise distance matrix, which must not be read as features."""

import numpy as np

from lowdim.io.tables.arrays import convert_to_dense
from lowdim.io.tables.table import Table

_SAMPLE_SIZE = 64  # A principal submatrix of this size is cheap, and is not symmetric by chance.
_MIN_ROW_COUNT = 3  # A smaller matrix has a single distance.
_TOLERANCE = 1e-3  # Relative to the largest value. It covers rounding in text and in float32.


def check_not_distance_matrix(table: Table, source: object) -> None:
    """Raise `ValueError` if the features are a full or triangular distance matrix."""
    row_count, column_count = table.features.shape
    # 1 if numeric row names were read as a feature, and -1 if the first column was excluded.
    offset, size = column_count - row_count, min(row_count, column_count)
    if size < _MIN_ROW_COUNT or abs(offset) > 1:
        return
    rows = np.linspace(0, size - 1, min(size, _SAMPLE_SIZE)).astype(np.intp)
    sample = convert_to_dense(table.features[rows + (offset < 0)][:, rows + (offset > 0)])
    sample = np.nan_to_num(sample.astype(np.float64))
    tolerance = _TOLERANCE * sample.max()
    if sample.min() < -tolerance or sample.diagonal().max() > tolerance:
        return
    indices = np.triu_indices(len(rows), 1)
    upper, lower = sample[indices], sample.T[indices]
    is_triangular = not (upper.any() and lower.any())
    distances = np.maximum(upper, lower)
    # An adjacency matrix is symmetric too, but it is binary or mostly zero.
    if (distances > 0).mean() <= 0.5 or np.isin(distances, (0, 1)).all():
        return
    if is_triangular or np.abs(upper - lower).max() <= tolerance:
        remedies = ["fill in its other triangle"] * is_triangular
        remedies += [f"pass --exclude {table.feature_names[0]}"] * (offset > 0)
        remedies += ["pass its first column to --include"] * (offset < 0)
        remedies += ["pass --metric precomputed to `lowdim embed`, `compare` or `score`"]
        raise ValueError(
            f"{source} is a {row_count:,} x {row_count:,} distance matrix, not features: "
            f"{', and '.join(remedies)}. To use its columns as features, select them with "
            "--columns."
        )
