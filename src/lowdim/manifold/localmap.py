"""LocalMAP (Wang, Sun, Huang and Rudin 2025): PaCMAP with a local last phase.

In that phase, near pairs that are distant in the embedding attract less, and far pairs are drawn
among the rows within `low_dist_thres` in the embedding. The `pacmap` package redraws them by
rejection sampling. Here importance weights give about the same expected force: all rows are
sampled, the distant ones exert no force, and the rest are scaled by the inverse of their fraction.
"""

import math
from dataclasses import KW_ONLY, dataclass, replace
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Floats
from lowdim._core.estimator import define_estimator
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SimdVector
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim._core.validation import check_number
from lowdim.layout.objective import Attraction, Objective
from lowdim.linear.products import compute_squared_distances, multiply_matrices
from lowdim.manifold import pacmap
from lowdim.manifold.pacmap import PaCMAP, PacmapMethod, PairGraph

# Rows from which the fraction within the radius is estimated, and steps between the estimates. The
# fraction changes slowly, over the embedding and over time, so more of either would only cost time.
_DENSITY_SAMPLE_SIZE, _DENSITY_INTERVAL = 256, 50
# A row's weight is this linear function of its importance weight w, which is 1 if the radius covers
# the whole embedding. With w itself, fewer neighbors were preserved than by the package. With
# 1.1 w, mutual pairs escaped from Gaussian noise, and 1.4 w split classes of Fashion-MNIST.
_WEIGHT_SLOPE, _WEIGHT_INTERCEPT = 1.22, -0.37
_SAMPLE_COUNT = 60  # More than PaCMAP's, since those beyond the radius are wasted.
_MAX_ROW_WEIGHT = 100  # The package gives up on a far pair after this many rejected draws.


@inline_in_kernel
def compute_local_attraction(squared: SimdVector, scale: float) -> SimdVector:
    """Return PaCMAP's attraction over the square root of its d."""
    return pacmap.compute_attraction(squared, scale) / math.sqrt(squared + 1)


@inline_in_kernel
def compute_local_repulsion(squared: SimdVector, inverse_squared_radius: float) -> SimdVector:
    """Return PaCMAP's repulsion within the radius, and 0 beyond it."""
    is_within = min(max((1 - squared * inverse_squared_radius) * 1e6, 0), 1)
    return is_within * pacmap.compute_repulsion(squared, 0)


def compute_importance_weights(points: Floats, radius: float) -> Floats:
    """Return each point's weight of the repulsion from the points within `radius` of it.

    A point with the fraction p of all points in that ball draws each of them with weight 1 / p. It
    is also drawn by them, so its weight averages that with their mean 1 / p.
    """
    sample = points[:: 1 + len(points) // _DENSITY_SAMPLE_SIZE]
    weights = np.empty(len(points), np.float32)

    def invert_fractions(counts: Array) -> Array:
        return len(sample) / np.maximum(counts, len(sample) / _MAX_ROW_WEIGHT)

    sample_counts = (compute_squared_distances(sample, sample) <= radius**2).sum(axis=1)
    summands = np.column_stack([np.ones(len(sample)), invert_fractions(sample_counts)])

    def weigh_block(start: int, stop: int) -> None:
        is_within = compute_squared_distances(points[start:stop], sample) <= radius**2
        counts, sums = multiply_matrices(is_within, summands).T
        weights[start:stop] = (invert_fractions(counts) + sums / np.maximum(counts, 1)) / 2

    run_parallel_blocks(len(points), compute_block_size(len(sample), 1 << 17), weigh_block)
    return weights


@dataclass(frozen=True)
class LocalmapMethod(PacmapMethod):
    """PaCMAP's stages, with far pairs within `radius` in the last phase."""

    # The package's. With PaCMAP's 20, more classes of Fashion-MNIST were split.
    extra_candidate_count: ClassVar[int] = 50

    radius: float

    def _build_local_objective(self, graph: PairGraph, step_count: int, rate: float) -> Objective:
        objective = super()._build_local_objective(graph, step_count, rate)
        attraction = Attraction(
            graph.weights, compute_local_attraction, pacmap.NEAR_SCALE, weight=self.radius / 2
        )
        repulsion = replace(
            objective.repulsion,
            formula=compute_local_repulsion,
            sample_count=_SAMPLE_COUNT,
            parameter=self.radius**-2,
            compute_row_weights=self._compute_row_weights,
            update_interval=_DENSITY_INTERVAL,
        )
        return replace(objective, attractions=(attraction,), repulsion=repulsion)

    def _compute_row_weights(self, points: Floats) -> Floats:
        return _WEIGHT_SLOPE * compute_importance_weights(points, self.radius) + _WEIGHT_INTERCEPT


@define_estimator
class LocalMAP(PaCMAP):
    """PaCMAP with locally adjusted pairs (Wang, Sun, Huang and Rudin 2025).

    It separates adjacent clusters more clearly than `PaCMAP`, whose other parameters and whose
    attributes it has, and preserves large distances less well.

    Parameters
    ----------
    low_dist_thres : float, default=10.0
        The distance in the embedding within which far pairs are drawn in the last phase. The
        attraction of near pairs is proportional to it.
    """

    _: KW_ONLY
    low_dist_thres: float = 10.0

    def _create_method(self, row_count: int, init: str | ArrayLike | None) -> LocalmapMethod:
        radius = check_number("low_dist_thres", self.low_dist_thres, 1e-6, 1e6)
        return LocalmapMethod(**vars(super()._create_method(row_count, init)), radius=radius)
