"""A projection on principal axes before the neighbor search, which is PaCMAP's `apply_pca`.

Unlike `lowdim.PCA`, it takes its axes from a sample whose outliers are clipped, and its center and
scale from medians. So one extreme row cannot set the axes or cost the other rows their precision.
"""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats, Matrix
from lowdim._core.input_rows import prepare_input_rows
from lowdim._core.memory import require_memory
from lowdim._core.microkernels import pack_panels
from lowdim._core.schema import ArrayField, NumberField, RecordField, Schema
from lowdim._core.threads import compute_block_size
from lowdim.linear.randomized_pca import clip_outlier_norms, compute_principal_axes
from lowdim.neighbors.vector_transform import VectorTransform, fit_scaling_transform

# The sample has at most this many rows and values, but at least four rows for each axis. The axes
# only have to span the neighbors' differences, so a larger sample would mostly cost time.
_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES = 8192, 1 << 24
_OVERSAMPLING, _POWER_ITERATIONS = 12, 2  # More of either make the last axes more accurate.


@dataclass(frozen=True)
class PcaProjection:
    """Maps a row x to `scale * (x - center) @ axes`, independently of the other rows."""

    center: Doubles
    scale: float
    axes: Floats

    def project_rows(self, values: Matrix) -> Floats:
        """Return the projections of finite `values`. Sparse rows are densified in blocks."""
        row_count, (column_count, component_count) = values.shape[0], self.axes.shape
        if isinstance(values, csr_matrix):
            size = compute_block_size(column_count, 1 << 22)
            blocks = (values[start : start + size] for start in range(0, row_count, size))
            return np.concatenate([self.project_rows(block.toarray()) for block in blocks])
        require_memory(
            4 * row_count * component_count,
            f"apply_pca=True on {row_count:,} rows",
            "Fit a sample, and transform the other rows in batches.",
        )
        panels = pack_panels(self.axes)
        transform = VectorTransform(False, self.center, self.scale, component_count, panels)
        return transform(values, np.arange(row_count, dtype=np.int32))


def fit_projection(
    matrix: Matrix, component_count: int, column_names: Array | None, rng: np.random.Generator
) -> tuple[PcaProjection, Floats]:
    """Fit at most `component_count` axes to a dense `matrix`, and project its rows."""
    row_count, column_count = matrix.shape
    sample_size = min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_VALUES // column_count)
    sample_size = min(row_count, max(sample_size, 4 * component_count))
    require_memory(
        16 * sample_size * column_count + row_count * (4 * component_count + 16),
        f"apply_pca=True on {row_count:,} x {column_count:,} values",
        "Pass apply_pca=False, or fit a sample and transform the rest.",
    )
    values = np.asarray(prepare_input_rows(matrix, column_names=column_names).values)
    rows = rng.choice(row_count, sample_size, replace=False).astype(np.int32)
    scaling = fit_scaling_transform(values, rows, is_angular=False)
    sample = clip_outlier_norms(scaling(values, rows)[:, :column_count])
    sample -= sample.mean(axis=0)
    axes = compute_principal_axes(sample, component_count + _OVERSAMPLING, rng, _POWER_ITERATIONS)
    del sample
    axes = np.ascontiguousarray(axes[:, :component_count])
    projection = PcaProjection(scaling.center, scaling.scale, axes)
    return projection, projection.project_rows(values)


PROJECTION_FIELD = RecordField(
    PcaProjection,
    Schema(
        {
            "center": ArrayField("n_features", (np.float64,), require_finite=True),
            "scale": NumberField(exclude_minimum=True),
            "axes": ArrayField("n_features n_search_features", (np.float32,), require_finite=True),
        }
    ),
    attribute="_projection",
    allow_none=True,
)
