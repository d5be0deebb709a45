r"""densMAP's density term (Narayan, Berger and Cho 2021), as an `ExtraTerm` of UMAP's objective.

It maximizes the correlation between the rows' log radii in the input and in the embedding, where

.. math:: R_i = \sum_j q_{ij} s_{ij} / \sum_j q_{ij}

over a row's edges, for squared distances s. umap-learn samples its gradient along with the edges;
here it is computed from all edges before each step.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Doubles, Floats, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.simd import SIMD_WIDTH, SimdVector, gather_pairs, load, splat, store
from lowdim._core.threads import run_parallel_blocks
from lowdim.layout.sampled.ellpack import SlicedEllpack, transpose_to_lanes
from lowdim.layout.umap.objective import SOFTENING

_STRENGTH = 0.75  # umap-learn clips this force, which weakens it by about as much.
_BLOCK_SLICES = 512  # Slices per parallel task, to amortize its overhead.

type _Inputs = tuple[Longs, Ints, Floats, Floats, Floats, np.float32]
"""The `arrays` of a `SlicedEllpack`, the points as rows and as lanes, and UMAP's exponent b."""


@dataclass(frozen=True)
class DensityOptions:
    """UMAP's `dens_lambda`, `dens_frac` and `dens_var_shift`."""

    weight: float
    step_fraction: float
    variance_shift: float


def compute_log_radii(graph: csr_matrix, distances: csr_matrix, power: int) -> Doubles:
    """Return the log of each row's weighted mean of `distances ** power` over its edges.

    A row without edges is more isolated than any other, so it gets the largest radius.
    """
    scale = float(np.median(distances.data)) if distances.nnz else 1.0
    scale = scale or float(distances.max()) or 1.0
    ratios = distances.astype(np.float64)
    ratios.data = np.minimum(ratios.data, 1e100 * scale) / scale
    sums, degrees = (
        np.asarray(matrix.sum(axis=1)).ravel()
        for matrix in (graph.multiply(ratios.power(power)), graph)
    )
    radii = np.divide(sums, degrees, out=np.zeros(len(sums)), where=degrees > 0)
    radii[degrees == 0] = radii.max() or 1.0
    return np.log(radii + 1e-8) + power * np.log(scale)


@inline_in_kernel
def _measure_edges(
    points: Floats, column_indices: Ints, line: int, slice_points: Floats, b: np.float32
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return the softened squared lengths of a line of edges, their q, and its derivative."""
    squared = splat(SOFTENING)
    for c in range(0, points.shape[1], 2):
        x, y = gather_pairs(points, points.shape[1], c, column_indices, line * SIMD_WIDTH)
        x, y = load(slice_points, c * SIMD_WIDTH) - x, load(slice_points, (c + 1) * SIMD_WIDTH) - y
        squared += x * x + y * y
    power = squared ** (b - 1)
    q = 1 / (1 + squared * power)
    return squared, q, -b * power * q * q


@inline_in_kernel
def _load_edge_mask(weights: Floats, line: int) -> SimdVector:
    """Return 0 for padding, and 1 for an edge whose weight is at least 0.001."""
    return min(load(weights, line * SIMD_WIDTH) * 1e3, 1)


@kernel(writes="sums")
def _sum_radius_terms(start: int, stop: int, inputs: _Inputs, sums: Floats) -> None:
    """Write the denominator of each row's R to `sums[0]`, and its numerator to `sums[1]`."""
    offsets, column_indices, weights, points, lanes, b = inputs
    for s in range(start, stop):
        denominator = numerator = splat(1e-20)
        for line in range(offsets[s], offsets[s + 1]):
            squared, q, _ = _measure_edges(points, column_indices, line, lanes[s], b)
            q *= _load_edge_mask(weights, line)
            denominator, numerator = denominator + q, numerator + q * squared
        store(sums[0], s * SIMD_WIDTH, denominator)
        store(sums[1], s * SIMD_WIDTH, numerator)


@kernel(writes="forces")
def _compute_forces(
    start: int, stop: int, inputs: _Inputs, row_gains: Floats, gains: Floats, forces: Floats
) -> None:
    """`gains` are the derivatives by each R's numerator and denominator, the latter negated."""
    offsets, column_indices, weights, points, lanes, b = inputs
    component_count = forces.shape[1] - 1
    for s in range(start, stop):
        for c in range(component_count):
            store(forces[s], c * SIMD_WIDTH, splat(0))
        for line in range(offsets[s], offsets[s + 1]):
            squared, q, derivative = _measure_edges(points, column_indices, line, lanes[s], b)
            first = line * SIMD_WIDTH
            numerator_gain, denominator_gain = gather_pairs(row_gains, 2, 0, column_indices, first)
            factor = (numerator_gain + load(gains[0], s * SIMD_WIDTH)) * (q + derivative * squared)
            factor -= (denominator_gain + load(gains[1], s * SIMD_WIDTH)) * derivative
            factor *= _load_edge_mask(weights, line)
            for c in range(component_count):
                pair = gather_pairs(points, points.shape[1], c - c % 2, column_indices, first)
                offset = c * SIMD_WIDTH
                difference = load(lanes[s], offset) - (pair[1] if c % 2 else pair[0])
                store(forces[s], offset, load(forces[s], offset) + factor * difference)


@dataclass(frozen=True)
class DensityTerm:
    """The gradient of the correlation with `log_radii`. The edges must not be in minibatches."""

    log_radii: Doubles
    b: float
    options: DensityOptions

    def bind(self, edges: SlicedEllpack, coefficients: Floats) -> Callable[[Floats], None]:
        """Return the function that writes the gradient at some points to `coefficients`."""
        row_count = len(self.log_radii)
        centered = self.log_radii[edges.order] - self.log_radii.mean()
        expected = (centered / max(centered.std(), 1e-6)).astype(np.float32)
        strength = _STRENGTH * self.options.weight * float(edges.weights.sum()) / row_count / self.b

        def update_gradient(points: Floats) -> None:
            lanes = transpose_to_lanes(points, points.shape[1])
            inputs = (*edges.arrays, points, lanes, np.float32(self.b))
            sums, gains = np.zeros((2, 2, len(points)), np.float32)
            run_parallel_blocks(
                edges.slice_count,
                _BLOCK_SLICES,
                lambda start, stop: _sum_radius_terms(start, stop, inputs, sums),
            )
            denominators, numerators = sums[:, :row_count]
            actual = np.log(numerators / denominators)
            actual -= actual.mean()
            variance = float((actual * actual).mean()) + self.options.variance_shift + 1e-12
            residuals = expected - float((actual * expected).mean()) / variance * actual
            residuals *= strength / variance**0.5 * (denominators > 1e-12)
            gains[:, :row_count] = residuals / numerators, residuals / denominators
            outputs = np.ascontiguousarray(gains.T), gains, coefficients
            run_parallel_blocks(
                edges.slice_count,
                _BLOCK_SLICES,
                lambda start, stop: _compute_forces(start, stop, inputs, *outputs),
            )

        return update_gradient
