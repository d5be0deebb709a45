"""Transform dense rows into float32 vectors whose Euclidean distances rank like the metric's.

Like faiss's `VectorTransform`, it normalizes, centers and optionally applies PCA. The center and
the scale are medians, and are applied in float64, so offsets and outliers cost no precision.
"""

from dataclasses import dataclass, replace

import numpy as np

from lowdim._core.arrays import (
    Array,
    Doubles,
    Floats,
    Ints,
    allocate_aligned_zeros,
    round_to_power_of_two,
)
from lowdim._core.kernels import kernel
from lowdim._core.memmap import estimate_allocation_size
from lowdim._core.memory import try_allocate_optional
from lowdim._core.microkernels import pack_panels
from lowdim._core.simd import SIMD_WIDTH, get_prefetch_distance, prefetch_row
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.linear.products import compute_squared_distances, multiply_matrices, multiply_panels
from lowdim.linear.randomized_pca import clip_outlier_norms, compute_principal_axes
from lowdim.metrics.vectors import compute_inverse_norm

_MAX_COORDINATE = 1e12  # After scaling. Its square, summed over any dimension, fits in float32.
_RELATIVE_ROUNDING_ERROR = 1e-6  # Of a vector's norm: about eight times float32's epsilon.
_MEDIAN_SAMPLE_SIZE = 15  # The center need only be near the data, and this tolerates 7 outliers.
_MAX_PCA_DIMS = 192  # Fewer dimensions scan faster, but need more candidates for the same recall.
_MIN_PCA_DIMS = 4 * SIMD_WIDTH  # With a lower limit, the input is small and PCA saves little.
# Fractions of the squared distance between neighbors. PCA keeps the fewest dimensions that retain
# the first, and is not used below the second. Calibration rejects a projection that ranks poorly.
_TARGET_RETAINED_FRACTION, _MIN_RETAINED_FRACTION = 0.8, 0.6


@kernel(writes="out", fastmath=True)
def _fill_inverse_norms(values: Array, ids: Ints, out: Doubles) -> None:
    for i in range(len(ids)):
        out[i] = compute_inverse_norm(values[ids[i]])


@kernel(writes="out")
def _standardize_rows(
    values: Array, ids: Ints, factors: Doubles, center: Doubles, scale: float, out: Floats
) -> None:
    prefetch_distance = get_prefetch_distance(values)
    for i in range(len(ids)):
        row, vector, factor = values[ids[i]], out[i], factors[i]
        prefetch_row(values[ids[min(i + prefetch_distance, len(ids) - 1)]])
        for j in range(len(row)):
            value = (row[j] * factor - center[j]) * scale
            value = value if value < _MAX_COORDINATE else _MAX_COORDINATE
            vector[j] = value if value > -_MAX_COORDINATE else -_MAX_COORDINATE


def _compute_row_factors(values: Array, ids: Ints, is_angular: bool) -> Doubles:
    factors = np.ones(len(ids))
    if is_angular:
        _fill_inverse_norms(values, ids, factors)
    return factors


@dataclass(frozen=True)
class VectorTransform:
    """Normalizes rows if `is_angular`, centers and scales them, and projects them on `pca_axes`.

    `pca_axes` are packed as panels. A `dimension` above `SIMD_WIDTH` is zero-padded to a multiple.
    """

    is_angular: bool
    center: Doubles
    scale: float
    dimension: int
    pca_axes: Floats | None = None

    def __call__(self, values: Array, ids: Ints) -> Floats:
        """Return the vectors of `values[ids]`."""
        vectors = allocate_aligned_zeros(len(ids), self.dimension)

        def transform_block(start: int, stop: int) -> None:
            rows, out, axes = ids[start:stop], vectors[start:stop], self.pca_axes
            scaled = out if axes is None else np.empty((len(rows), values.shape[1]), np.float32)
            factors = _compute_row_factors(values, rows, self.is_angular)
            _standardize_rows(values, rows, factors, self.center, self.scale, scaled)
            if axes is not None:
                out[:] = multiply_panels(scaled, axes, self.dimension)

        block_size = max(compute_block_size(values.shape[1], 1 << 18), 32)
        run_parallel_blocks(len(ids), block_size, transform_block)
        return vectors

    def convert_distances(self, distances: Doubles) -> Doubles:
        """Convert the metric's raw distances to Euclidean ones between unprojected vectors."""
        with np.errstate(over="ignore"):
            return (np.sqrt(2 * distances) if self.is_angular else distances) * self.scale


@dataclass(frozen=True)
class TransformedVectors:
    """The vectors of `values[ids]`: computed on access, or read from `cache[cache_rows]`."""

    transform: VectorTransform
    values: Array
    ids: Ints
    cache: Floats | None = None
    cache_rows: Ints | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def shape(self) -> tuple[int, int]:
        """The number of vectors, and their dimension."""
        return len(self.ids), self.transform.dimension

    def __getitem__(self, subset: Array | slice) -> Floats:
        if self.cache is None or self.cache_rows is None:
            return self.transform(self.values, np.ascontiguousarray(self.ids[subset]))
        return self.cache.take(self.cache_rows[subset], axis=0)

    def select_rows(self, indices: Array) -> TransformedVectors:
        """Return the vectors at `indices`, without computing or copying them."""
        cache_rows = None if self.cache_rows is None else self.cache_rows[indices]
        return replace(self, ids=self.ids[indices], cache_rows=cache_rows)

    def materialize(self) -> TransformedVectors:
        """Cache the vectors if memory allows, unless they would copy a large memory map."""
        byte_count = 4 * len(self) * self.transform.dimension
        is_full_size = self.transform.pca_axes is None
        if is_full_size and not estimate_allocation_size(self.values, byte_count):
            return self
        if (cache := try_allocate_optional(byte_count, lambda: self[:])) is None:
            return self
        return replace(self, cache=cache, cache_rows=np.arange(len(self), dtype=np.int32))


def compute_rounding_bounds(vectors: Floats) -> Floats:
    """Return a bound on the float32 rounding error of the distances from each vector."""
    return _RELATIVE_ROUNDING_ERROR * np.sqrt(np.einsum("ij,ij->i", vectors, vectors)) + 1e-18


def fit_scaling_transform(values: Array, shuffled_ids: Ints, is_angular: bool) -> VectorTransform:
    """Fit a center and a scale by medians. The scale is a power of two, so it is exact."""
    ids = shuffled_ids[:_MEDIAN_SAMPLE_SIZE]
    sample = values[ids] * _compute_row_factors(values, ids, is_angular)[:, None]
    center = np.sort(sample, axis=0)[len(ids) // 2]
    deviations = np.sort(np.abs(sample / 2 - center / 2).max(axis=1))
    deviations = deviations[deviations > 0]
    scale = 1.0
    if len(deviations):
        scale /= round_to_power_of_two(deviations[(len(deviations) - 1) // 2])
    dimension = values.shape[1]
    if dimension > SIMD_WIDTH:
        dimension += -dimension % SIMD_WIDTH
    return VectorTransform(is_angular, center, scale, dimension)


def fit_pca_transform(
    scaling: VectorTransform, values: Array, shuffled_ids: Ints, rng: np.random.Generator
) -> VectorTransform | None:
    """Add PCA to `scaling`, or return None if it would not preserve distances between neighbors."""
    max_dimension = min(_MAX_PCA_DIMS, values.shape[1] // 2, len(shuffled_ids) // 48)
    max_dimension -= max_dimension % SIMD_WIDTH
    if max_dimension < _MIN_PCA_DIMS:
        return None
    training_size = 8 * max_dimension
    sample = scaling(values, shuffled_ids[: training_size + max_dimension])[:, : values.shape[1]]
    median = np.sort(sample[:_MEDIAN_SAMPLE_SIZE], axis=0)[_MEDIAN_SAMPLE_SIZE // 2]
    sample = clip_outlier_norms(sample - median)
    axes = compute_principal_axes(sample[:training_size], max_dimension, rng, n_iter=1)
    retained = _compute_retained_fractions(sample, training_size, axes)
    retained = retained[SIMD_WIDTH - 1 :: SIMD_WIDTH]
    if retained[-1] < _MIN_RETAINED_FRACTION:
        return None
    vector_count = 1 + int(np.searchsorted(retained, _TARGET_RETAINED_FRACTION))
    dimension = min(max_dimension, SIMD_WIDTH * vector_count)
    return replace(scaling, dimension=dimension, pca_axes=pack_panels(axes[:, :dimension]))


def _compute_retained_fractions(sample: Floats, training_size: int, axes: Floats) -> Doubles:
    """Return, for each number of `axes`, the mean fraction of a squared distance that they retain.

    The distances are those from each held-out row to its nearest training row.
    """
    projected = multiply_matrices(sample, axes)
    training, held_out = projected[:training_size], projected[training_size:]
    nearest = compute_squared_distances(held_out, training).argmin(axis=1)
    differences = sample[training_size:] - sample[nearest]
    retained = np.cumsum((held_out - training[nearest]) ** 2, axis=1, dtype=np.float64)
    totals = np.einsum("ij,ij->i", differences, differences)
    return (retained / (totals[:, None] + 1e-30)).mean(axis=0)
