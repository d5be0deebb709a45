"""Convert a metric's distances to lengths, which satisfy the triangle inequality.

Dimension is the exponent with which volume grows with length. Cosine distance, for example, grows
as the square of an angle, which would halve every estimate.
"""

import numpy as np
from scipy import sparse

from lowdim._core.arrays import Array, Doubles
from lowdim.neighbors.dataset import make_uniform_offsets
from lowdim.neighbors.searcher import Searcher

# Enough random rows for a stable median, and few enough that most belong to different groups of
# near-duplicates. The spacing is the distance to the nearest 5% of them.
_SAMPLE_SIZE, _SPACING_QUANTILE = 100, 0.05
# Squared lengths violate the triangle inequality at every obtuse angle, which tens of percent of
# the triangles among neighbors have. The tolerance is for rounding, and the fraction for outliers.
_TRIANGLE_TOLERANCE, _MIN_VIOLATION_FRACTION = 1.01, 0.02


class LengthConverter:
    """Converts a searcher's distances. A callable or precomputed metric is tested for squaring."""

    def __init__(self, searcher: Searcher) -> None:
        self.searcher, self.dataset, options = searcher, searcher.index.dataset, searcher.options
        self.has_all_pairs = not (options.is_precomputed and sparse.issparse(searcher.values))
        self.sample = np.random.default_rng(options.seed).permutation(len(self.dataset))
        self.sample = self.sample[:_SAMPLE_SIZE]
        self.is_squared = searcher.metric.is_squared
        if (callable(options.metric) or options.is_precomputed) and self.has_all_pairs:
            self.is_squared = self._violates_triangle_inequality()

    def convert_to_lengths(self, distances: Doubles) -> Doubles:
        """Convert the index's internal distances to lengths."""
        distances = self.searcher.finalize_distances(distances)
        if (distances < 0).any():
            raise ValueError(
                f"metric={self.searcher.options.metric!r} returned negative distances."
            )
        return np.sqrt(distances) if self.is_squared else distances

    def convert_to_distances(self, lengths: Doubles) -> Doubles:
        """Convert lengths to the metric's distances."""
        return np.square(lengths) if self.is_squared else lengths

    def compute_pair_lengths(self, left: Array, right: Array) -> Doubles:
        """Return the length between each pair of positions `left[i]` and `right[i]`."""
        queries, starts = self.dataset.make_self_queries()[left], make_uniform_offsets(len(left), 1)
        return self.convert_to_lengths(
            self.dataset.compute_distances(queries, starts, right.astype(np.int32))
        )

    def compute_length_matrix(self, positions: Array) -> Doubles:
        """Return the square matrix of the lengths among `positions`."""
        count = len(positions)
        return self.compute_pair_lengths(
            positions.repeat(count), np.tile(positions, count)
        ).reshape(count, -1)

    def estimate_coarse_spacing(self) -> float:
        """Return the typical length between near rows of a small sample, or 0 if it is unknown."""
        if not self.has_all_pairs:
            return 0.0
        sorted_lengths = np.sort(self.compute_length_matrix(self.sample))
        nearest = sorted_lengths[:, 1 + int(_SPACING_QUANTILE * len(sorted_lengths))]
        return float(np.nan_to_num(np.median(nearest), posinf=0))

    def _violates_triangle_inequality(self) -> bool:
        neighbors = self.searcher.index.search(
            self.dataset.make_self_queries()[self.sample], self.searcher.k - 1
        )
        sides = self.convert_to_lengths(neighbors.distances)
        bases = self.compute_pair_lengths(
            neighbors.indices[:, :-1].ravel(), neighbors.indices[:, 1:].ravel()
        )
        side_sums = (sides[:, :-1] + sides[:, 1:]).ravel()
        return bool(np.mean(bases > _TRIANGLE_TOLERANCE * side_sums) > _MIN_VIOLATION_FRACTION)
