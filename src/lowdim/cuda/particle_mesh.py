"""t-SNE's repulsion by a particle mesh (Hockney and Eastwood 1988), with no host synchronization.

The mesh has a fixed shape. In every step it is stretched over the points' bounding box, and the
kernels are sampled and transformed again. Densities are accumulated in fixed point, so the order of
the atomic additions changes nothing.

The force has its own convolution kernel, and is interpolated by the splines that spread the points.
That conserves momentum. The slope of the interpolated potential does not: a small cluster then
exerts a force on itself, which aligns such clusters with the mesh.
"""

import math
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

from lowdim.cuda.launch import (
    DeviceArray,
    device_function,
    float32,
    get_thread_index,
    int32,
    kernel,
)
from lowdim.cuda.memory import upload
from lowdim.cuda.reduction import reduce_pairs
from lowdim.layout.tsne.particle_mesh import evaluate_spline

# The largest node spacing, by components. For many small clusters, 0.35 leaves the divergence 8%
# above that of Barnes-Hut, and 0.6 35%. On a line, a coarse mesh keeps points from passing.
_MAX_SPACINGS = {1: 0.1, 2: 0.3}
_MIN_SIZE = 128  # Smaller FFTs are no faster, and each size needs its own plans.
_MAX_SIZES = {1: 1 << 20, 2: 4096}  # The planes of the second take 4 GB.
_SPLINE_WIDTH = 4  # The nodes that a cubic B-spline covers.
_FIXED_POINT_ONE = float(1 << 32)  # Leaves 32 bits of a uint64 density for the count of points.
_evaluate_spline = device_function(evaluate_spline)


@device_function
def _get_spacing(minima: DeviceArray, maxima: DeviceArray, size: int) -> Any:
    """Reserve nodes for the last point's spline, and half a node for rounding."""
    span = max(maxima[0] - minima[0], maxima[1] - minima[1], 1e-12)
    return span / (float32(size - _SPLINE_WIDTH) - 0.5)


@device_function
def _get_offset(spacing: Any, size: int) -> Any:
    """Return what is subtracted from q, which on a tiny mesh is too near 1 for float32."""
    return 1.0 if spacing * float32(size) < 2 else 0.0


@device_function
def _add_row(mesh: DeviceArray, row: int, weight: Any, y: Any) -> None:
    column, (a, b, c, d) = _evaluate_spline(y)
    jit.atomic_add(mesh, (row, column), np.uint64(weight * a * _FIXED_POINT_ONE))
    jit.atomic_add(mesh, (row, column + 1), np.uint64(weight * b * _FIXED_POINT_ONE))
    jit.atomic_add(mesh, (row, column + 2), np.uint64(weight * c * _FIXED_POINT_ONE))
    jit.atomic_add(mesh, (row, column + 3), np.uint64(weight * d * _FIXED_POINT_ONE))


@kernel
def _spread_points(
    count: int, points: DeviceArray, minima: DeviceArray, maxima: DeviceArray, mesh: DeviceArray
) -> None:
    i = get_thread_index()
    if i < count:
        scale = 1 / _get_spacing(minima, maxima, int32(len(mesh)))
        row, weights = _evaluate_spline((points[i, 0] - minima[0]) * scale)
        y = (points[i, 1] - minima[1]) * scale
        _add_row(mesh, row, weights[0], y)
        _add_row(mesh, row + 1, weights[1], y)
        _add_row(mesh, row + 2, weights[2], y)
        _add_row(mesh, row + 3, weights[3], y)


@device_function
def _get_odd_offset(index: int, period: int) -> Any:
    """Return the signed offset of a node in a periodic mesh; zero where both signs apply."""
    return float32(index if 2 * index < period else index - period if 2 * index > period else 0)


@kernel
def _fill_planes(
    count: int, minima: DeviceArray, maxima: DeviceArray, mesh: DeviceArray, planes: DeviceArray
) -> None:
    """Write the zero-padded density and the sum of the three kernels, and clear the mesh.

    The kernels are q, x q^2 and y q^2, whose symmetries separate them again after the FFT.
    """
    t, height, width = get_thread_index(), int32(planes.shape[1]), int32(planes.shape[2])
    if t < count:
        row, column, density = t // width, t % width, 0.0
        if row < mesh.shape[0] and column < mesh.shape[1]:
            density = float32(mesh[row, column]) / _FIXED_POINT_ONE
            mesh[row, column] = np.uint64(0)
        spacing = _get_spacing(minima, maxima, int32(len(mesh)))
        x = spacing * float32(min(row, height - row))
        y = spacing * float32(min(column, width - column))
        squared = x * x + y * y
        q = 1 / (1 + squared)
        even = -squared * q if _get_offset(spacing, int32(len(mesh))) > 0 else q
        odd = (_get_odd_offset(row, height) + _get_odd_offset(column, width)) * spacing * q * q
        planes[0, row, column], planes[1, row, column] = density, even + odd


@kernel
def _multiply_spectra(
    count: int,
    spectra: DeviceArray,
    row_factors: DeviceArray,
    column_factors: DeviceArray,
    products: DeviceArray,
) -> None:
    """Complex numbers are pairs of columns. The spectrum of q is real, and those of the forces
    are imaginary: one is odd in the row frequency, and the other is even."""
    t, height, width = get_thread_index(), int32(spectra.shape[1]), int32(spectra.shape[2]) >> 1
    if t < count:
        row, c = t // width, t % width * 2
        factor = row_factors[row] * column_factors[c >> 1]
        real, imaginary = factor * spectra[0, row, c], factor * spectra[0, row, c + 1]
        direct, mirrored = spectra[1, row, c + 1], spectra[1, (height - row) % height, c + 1]
        q, x, y = spectra[1, row, c], (direct - mirrored) / 2, (direct + mirrored) / 2
        products[0, row, c], products[0, row, c + 1] = q * real, q * imaginary
        products[1, row, c], products[1, row, c + 1] = -x * imaginary, x * real
        products[2, row, c], products[2, row, c + 1] = -y * imaginary, y * real


@device_function
def _interpolate_row(fields: DeviceArray, field: int, row: int, y: Any) -> Any:
    column, weights = _evaluate_spline(y)
    left = weights[0] * fields[field, row, column] + weights[1] * fields[field, row, column + 1]
    right = weights[2] * fields[field, row, column + 2]
    return left + right + weights[3] * fields[field, row, column + 3]


@device_function
def _interpolate_field(fields: DeviceArray, field: int, x: Any, y: Any) -> Any:
    row, weights = _evaluate_spline(x)
    value = weights[0] * _interpolate_row(fields, field, row, y)
    value += weights[1] * _interpolate_row(fields, field, row + 1, y)
    value += weights[2] * _interpolate_row(fields, field, row + 2, y)
    return value + weights[3] * _interpolate_row(fields, field, row + 3, y)


@kernel
def _interpolate_fields(
    count: int,
    points: DeviceArray,
    minima: DeviceArray,
    maxima: DeviceArray,
    fields: DeviceArray,
    repulsion: DeviceArray,
    q_sums: DeviceArray,
) -> None:
    i, size = get_thread_index(), int32(fields.shape[1]) >> 1
    if i < count:
        spacing = _get_spacing(minima, maxima, size)
        scale = 1 / spacing
        x, y = (points[i, 0] - minima[0]) * scale, (points[i, 1] - minima[1]) * scale
        offset = _get_offset(spacing, size) * float32(count)
        q_sums[i] = _interpolate_field(fields, 0, x, y) + offset - 1
        repulsion[i, 0] = _interpolate_field(fields, 1, x, y)
        # On a line the second coordinate must stay exactly zero.
        repulsion[i, 1] = _interpolate_field(fields, 2, x, y) if maxima[1] > minima[1] else 0.0


def choose_mesh_shape(points: DeviceArray, component_count: int) -> tuple[int, int]:
    """Return the nodes along each axis that resolve q over the points' current extent."""
    _, minima, maxima = reduce_pairs(points)
    span = float((maxima.get() - minima.get()).max())
    required = min(
        span / _MAX_SPACINGS[component_count] + _SPLINE_WIDTH, _MAX_SIZES[component_count]
    )
    size = max(_MIN_SIZE, 1 << math.ceil(math.log2(required)))
    return size, size if component_count == 2 else _SPLINE_WIDTH


def _compute_deconvolution(length: int) -> DeviceArray:
    """Return factors that undo two passes through the spline, and normalize an FFT."""
    response = (2 + np.cos(2 * np.pi * np.arange(length) / length)) / 3
    return upload(1 / (response**2 * length), np.float32)


class ParticleMesh:
    """The buffers for one `shape` of mesh."""

    def __init__(self, shape: tuple[int, int]) -> None:
        self.shape, self._mesh = shape, cp.zeros(shape, np.uint64)
        self._planes = cp.empty((2, 2 * shape[0], 2 * shape[1]), np.float32)
        self._products = cp.empty((3, 2 * shape[0], shape[1] + 1), np.complex64)
        self._factors = [_compute_deconvolution(2 * size) for size in shape]

    def compute_repulsion(
        self, points: DeviceArray, repulsion: DeviceArray, q_sums: DeviceArray
    ) -> None:
        """Set each point's `repulsion`, and its sum of q over the other points."""
        point_count, bounds, products = len(points), reduce_pairs(points)[1:], self._products
        _spread_points(point_count, points, *bounds, self._mesh)
        _fill_planes(self._planes.size // 2, *bounds, self._mesh, self._planes)
        spectra = cp.fft.rfft2(self._planes).view(np.float32)
        _multiply_spectra(products.size // 3, spectra, *self._factors, products.view(np.float32))
        fields = cp.fft.irfft2(products, norm="forward")
        _interpolate_fields(point_count, points, *bounds, fields, repulsion, q_sums)
