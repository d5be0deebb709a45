r"""t-SNE's repulsion in one or two dimensions, by the particle-mesh method with one convolution.

The points are spread on a mesh by cubic B-splines. Convolved with :math:`q = 1 / (1 + r^2)`, they
give a potential, whose finite differences are interpolated at each point by the same splines. That
conserves momentum. The splines' derivative would not: a small cluster would exert a force on
itself, which aligns such clusters with the mesh.
"""

import math
from typing import Any

import numpy as np
from scipy import fft

from lowdim._core.arrays import Array, Floats
from lowdim._core.kernels import inline_in_kernel, kernel

# The largest spacing, by the number of components; q has width 1. A finer mesh is more accurate
# but has larger FFTs. In one dimension, a coarse one would keep points from passing each other.
_SPACINGS = {1: 0.15, 2: 0.6}
# The nine-point central difference of Bogey and Bailly (2004), which is accurate up to high
# frequencies. The five-point one halves the width of clusters as small as a cell.
_STENCIL, _STENCIL_RADIUS = (0.841570125, -0.244678632, 0.059463585, -0.007650904), 4
_MIN_CELL_COUNT = 32  # Across a small embedding, whose FFTs are cheap at any such resolution.
_MARGIN = 4 + _STENCIL_RADIUS  # Nodes beyond the points that the spline and the stencil read.
# Lengths with fast FFTs, far enough apart that a growing embedding rarely needs a new spectrum.
_FFT_SIZES = tuple(size << shift for shift in range(12) for size in (8, 9, 10, 12, 14, 15))
# The mesh underestimates the repulsion within a cluster about as small as a cell. Such clusters
# show in the ratio of the sum of squared densities to Z: it is under 0.07 for ordinary embeddings,
# and up to 0.23 if all points lie in them.
_MAX_CLUMPING = 0.075


@inline_in_kernel
def evaluate_spline(x: np.float32) -> tuple[Any, Any]:
    """Return the first of four nodes, and their weights."""
    node = np.int32(x)
    t, third, half = x - np.float32(node), np.float32(1 / 3), np.float32(0.5)
    s = np.float32(1) - t
    t_term, s_term = half * t * t, half * s * s
    a, d = s_term * s * third, t_term * t * third
    b = third + third + t_term * (t - np.float32(2))
    return node, (a, b, np.float32(1) - a - b - d, d)


@kernel(writes="mesh", fastmath=True)
def _spread_points(points: Floats, origin: Floats, scale: np.float32, mesh: Floats) -> None:
    for i in range(len(points)):
        row, row_weights = evaluate_spline((points[i, 0] - origin[0]) * scale)
        column, column_weights = evaluate_spline((points[i, 1] - origin[1]) * scale)
        row, column = row + _STENCIL_RADIUS, column + _STENCIL_RADIUS
        for r in range(4):
            for c in range(4):
                mesh[np.uint32(row + r), np.uint32(column + c)] += (
                    row_weights[r] * column_weights[c]
                )


@kernel(writes="gradient", fastmath=True)
def _compute_gradient(potential: Floats, gradient: Floats) -> None:
    """Write a plane for each axis. `potential` has `_STENCIL_RADIUS` more nodes on every side."""
    for row in range(gradient.shape[1]):
        center_row = row + _STENCIL_RADIUS
        for column in range(gradient.shape[2]):
            center_column = column + _STENCIL_RADIUS
            x = y = np.float32(0)
            for k in range(_STENCIL_RADIUS):
                weight, step = np.float32(_STENCIL[k]), np.uint64(k + 1)
                r, c = np.uint64(center_row), np.uint64(center_column)
                x += weight * (potential[r + step, c] - potential[r - step, c])
                y += weight * (potential[r, c + step] - potential[r, c - step])
            gradient[0, row, column], gradient[1, row, column] = x, y


@kernel(writes="repulsion", fastmath=True)
def _interpolate_forces(
    points: Floats, origin: Floats, scale: np.float32, gradient: Floats, repulsion: Floats
) -> None:
    for i in range(len(points)):
        row, row_weights = evaluate_spline((points[i, 0] - origin[0]) * scale)
        column, column_weights = evaluate_spline((points[i, 1] - origin[1]) * scale)
        x = y = np.float32(0)
        for r in range(4):
            for c in range(4):
                weight = row_weights[r] * column_weights[c]
                x += weight * gradient[0, np.uint32(row + r), np.uint32(column + c)]
                y += weight * gradient[1, np.uint32(row + r), np.uint32(column + c)]
        repulsion[i, 0] = np.float32(-0.5) * scale * x
        repulsion[i, 1] = np.float32(-0.5) * scale * y


class ParticleMesh:
    """A mesh that is resized as the embedding grows."""

    def __init__(self, component_count: int) -> None:
        self.component_count, self.max_spacing = component_count, _SPACINGS[component_count]
        self.spacing, self.shape, self.origin = 0.0, (0, 0), np.zeros(2, np.float32)
        self._spectrum: Array | None = None
        self.is_accurate = True
        """False if the last `compute_repulsion` found clusters too small for the cells."""

    def resize(self, points: Floats) -> int:
        """Fit the mesh around the points, and return the number of its nodes."""
        self.origin = np.array([points[:, 0].min(), points[:, 1].min()])
        extents = np.array([points[:, 0].max(), points[:, 1].max()]) - self.origin
        ideal_ratio = max(float(extents.max()), 1e-12) / _MIN_CELL_COUNT / self.max_spacing
        spacing = self.max_spacing * 2.0 ** min(0, math.floor(math.log2(ideal_ratio)))
        row_count, column_count = (
            next((s for s in _FFT_SIZES if s >= extent / spacing + _MARGIN), 1 << 30)
            for extent in extents
        )
        if (spacing, (row_count, column_count)) != (self.spacing, self.shape):
            self.spacing, self.shape, self._spectrum = spacing, (row_count, column_count), None
        return row_count * column_count

    @property
    def _q_offset(self) -> float:
        """Subtracted from q on a tiny mesh, where float32 could not resolve its gradient."""
        return float(self.spacing * max(self.shape) < 2)

    def _get_spectrum(self) -> Array:
        """Return the Fourier transform of q, deconvolved by the splines of both transfers."""
        if self._spectrum is None:
            x, y = (self.spacing * np.arange(size + 1) for size in self.shape)
            quadrant = fft.dctn(1 / (1 + x[:, None] ** 2 + y**2) - self._q_offset, type=1)
            x_gain, y_gain = (
                ((2 + np.cos(np.linspace(0, np.pi, size + 1))) / 3) ** 2 for size in self.shape
            )
            quadrant = (quadrant / x_gain[:, None] / y_gain).astype(np.float32)
            self._spectrum = np.vstack([quadrant, quadrant[-2:0:-1]])
        return self._spectrum

    def compute_repulsion(self, points: Floats, repulsion: Floats) -> float:
        r"""Set `repulsion` to :math:`\sum_j q_{ij}^2 (y_i - y_j)`, and return Z."""
        row_count, column_count = self.shape
        positions = (points, self.origin, np.float32(1 / self.spacing))
        _spread_points(*positions, mesh := np.zeros((row_count, 2 * column_count), np.float32))
        transform = fft.fft(fft.rfft(mesh), 2 * row_count, axis=0, overwrite_x=True)
        transform *= self._get_spectrum()
        transform = fft.ifft(transform, axis=0, overwrite_x=True)[: row_count + _STENCIL_RADIUS]
        potential = fft.irfft(transform, overwrite_x=True)
        gradient = np.empty((2, *(size - _STENCIL_RADIUS for size in self.shape)), np.float32)
        _compute_gradient(potential, gradient)
        _interpolate_forces(*positions, gradient, repulsion)
        # Rounding error would grow into a hidden second axis.
        repulsion[:, self.component_count :] = 0
        density = mesh[:, :column_count]
        row_sums = np.einsum("ij,ij->i", density, potential[:row_count, :column_count])
        q_sum = float(row_sums.sum(dtype=np.float64)) + self._q_offset * len(points) ** 2
        q_sum -= len(points)  # The pairs of each point with itself.
        is_clumped = float(np.einsum("ij,ij", density, density)) >= _MAX_CLUMPING * q_sum
        self.is_accurate = self.spacing < self.max_spacing or not is_clumped
        return q_sum
