"""Distributed PCA: a tree reduction of each block's moments and scatter matrix.

The eigendecomposition runs on the client. Forming a scatter matrix squares the condition number, so
a second pass, in the basis of the first one's eigenvectors, refines very small components.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from scipy import linalg

from lowdim._core.arrays import Array, Doubles
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.memory import require_memory
from lowdim._core.threads import use_serial_blas
from lowdim._core.validation import check_choice
from lowdim.decomposition.base import compute_finite_moments
from lowdim.decomposition.pca import PCA, resolve_n_components
from lowdim.distributed.blocks import Blocks
from lowdim.distributed.cluster import require_worker_memory
from lowdim.linear.centered import CenteredMatrix
from lowdim.linear.lanczos import normalize_signs
from lowdim.linear.moments import Moments
from lowdim.linear.svd import (
    FLOAT32_TOLERANCE,
    FLOAT64_TOLERANCE,
    Spectrum,
    compute_subspace_spectrum,
    count_required_components,
)

# An upper estimate of the n_features x n_features float64 matrices that one merge or the
# eigendecomposition holds. A higher count rejects wide inputs that would fit in memory.
_SCATTER_COPY_COUNT = 12


class Scatter(NamedTuple):
    """The sum of the centered rows' outer products, in units of `moments.scale` squared."""

    moments: Moments
    matrix: Doubles


def _compute_block_scatter(
    column_names: Array | None, basis: Doubles | None, block: Array, first_row: int
) -> Scatter:
    moments = compute_finite_moments(block, column_names)
    dtype = get_working_dtype(block.dtype) if basis is None else np.dtype(np.float64)
    centered = CenteredMatrix(block, moments.mean, moments.scale, dtype)
    return Scatter(moments, centered.compute_scatter(basis))


def _merge_scatters(basis: Doubles | None, *parts: Scatter) -> Scatter:
    """Add the within-group scatter matrices to the between-group scatter of their means."""
    moments = reduce(Moments.merge, [part.moments for part in parts])
    mean_shifts = np.array(
        [(group.mean - moments.mean) * np.sqrt(group.n_rows) for group, _ in parts]
    )
    with use_serial_blas():
        mean_shifts = mean_shifts / moments.scale
        if basis is not None:
            mean_shifts = mean_shifts @ basis
        matrix = mean_shifts.T @ mean_shifts
    for group, group_matrix in parts:
        if group.norms.any():
            matrix += group_matrix * (group.scale / moments.scale) ** 2
    return Scatter(moments, matrix)


def _compute_scatter(blocks: Blocks, basis: Doubles | None = None) -> Scatter:
    compute_block = partial(_compute_block_scatter, blocks.column_names, basis)
    tasks, references = blocks.add_map_layer("scatter", compute_block)
    return tasks.reduce_tree(_merge_scatters, references, tasks.broadcast_value(basis))


def fit_pca(model: PCA, blocks: Blocks) -> None:
    """Fit `model` in one pass over the blocks, or two if a requested component is very small."""
    (row_count, column_count), dtype = blocks.shape, get_working_dtype(blocks.dtype)
    requested_components = resolve_n_components(model.n_components, row_count, column_count)
    check_choice("svd_solver", model.svd_solver, ("auto", "full", "covariance_eigh"))
    requirement = (
        8 * _SCATTER_COPY_COUNT * column_count**2,
        f"PCA of {column_count:,} columns",
        "Reduce the columns with RandomProjection first, or fit a sample.",
    )
    require_memory(*requirement)
    require_worker_memory(blocks.tasks.client, *requirement)
    moments, scatter = _compute_scatter(blocks)
    with use_serial_blas():
        eigenvalues, axes = linalg.eigh(scatter, driver="evd")
    singular_values, axes = np.sqrt(np.maximum(eigenvalues[::-1], 0)), axes[:, ::-1]
    variance_ratios = moments.compute_variance_ratios(singular_values * moments.scale)
    count = min(count_required_components(requested_components, variance_ratios), *blocks.shape)
    tolerance = FLOAT32_TOLERANCE if dtype == np.float32 else FLOAT64_TOLERANCE
    if singular_values[count - 1] ** 2 < tolerance * singular_values[0] ** 2:
        scatter = _compute_scatter(blocks, axes).matrix
        with use_serial_blas():
            singular_values, axes = compute_subspace_spectrum(scatter, axes)
    spectrum = Spectrum(singular_values * moments.scale, normalize_signs(axes))
    model.set_decomposition(moments, spectrum, count, dtype)
