r"""The reach of a manifold, from a sample of it (Aamari et al. 2019).

.. math:: \tau = \min_{p \ne q} |q - p|^2 / (2 \operatorname{dist}(q - p, T_p))

where :math:`T_p` is the tangent space at p. Here, tangent spaces are estimated by local PCA with a
quadratic correction, close pairs are excluded, and both p (a base) and q (a target) are sampled.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from lowdim._core.arrays import Array, Doubles, Longs
from lowdim._core.kernels import kernel
from lowdim._core.memory import limit_memory
from lowdim._core.rng import draw_seed
from lowdim._core.threads import run_parallel_blocks, use_serial_blas, use_threads
from lowdim._core.validation import check_integer, check_n_jobs
from lowdim.geometry.dimension import search_distinct_rows
from lowdim.geometry.local_estimators import estimate_mle_dimension

# More neighbors average out noise in a tangent space, but make the resolution coarser.
_NEIGHBOR_COUNT = 20
# The quadratic fit needs d (d + 3) neighbors, 54 at this dimension. Above it, the fit is linear.
_MAX_QUADRATIC_DIMENSION = 6
# In neighborhood radii. Closer pairs would measure the error of the tangent space rather than
# curvature, but a larger value makes the resolution coarser.
_MIN_PAIR_SEPARATION = 3
# Angles with a smaller squared sine are treated as rounding error, so that flat data has infinite
# reach. A larger value would also hide slight curvature.
_MIN_SQUARED_SINE = 1e-6
# Relative to the trace of the Gram matrix: enough to zero an undetermined coefficient in float64,
# and too small to bias the others.
_RIDGE_FACTOR = 1e-12
# More bases and targets are more likely to include the bottleneck, and the time is proportional to
# their product. The base count is the largest in its range that fits the budget of multiply-adds.
_WORK_BUDGET = 3e10
_MIN_BASE_COUNT, _MAX_BASE_COUNT = 100, 5000
_MAX_TARGET_COUNT = 20_000


@dataclass(frozen=True, repr=False)
class Reach:
    """The distance from a manifold to its medial axis.

    This is the minimum radius of curvature, or half the narrowest gap if that is smaller. `rows` is
    the pair at that bottleneck, or None for flat data, whose reach is infinite. A reach below
    `resolution` cannot be detected at this sampling density, and noise lowers the estimate toward
    it. `noise` is the median residual of the local surface fits of this `dimension`.
    """

    reach: float
    rows: tuple[int, int] | None
    resolution: float
    noise: float
    dimension: int

    @property
    def condition_number(self) -> float:
        """The reciprocal of the reach."""
        return 1 / self.reach

    def __repr__(self) -> str:
        location = (
            "flat" if self.rows is None else f"between rows {self.rows[0]} and {self.rows[1]}"
        )
        return (
            f"Reach {self.reach:.3g} ({location}) in {self.dimension} dimension(s); "
            f"resolution {self.resolution:.3g}; noise {self.noise:.2g}"
        )


def _solve_least_squares(design: Doubles, targets: Doubles) -> Doubles:
    """Solve a batch of small problems by the normal equations, which is much faster than SVD."""
    gram = design.mT @ design
    ridge = _RIDGE_FACTOR * np.einsum("kii->k", gram) + 1e-300
    gram += ridge[:, None, None] * np.eye(design.shape[2])
    return np.linalg.inv(gram) @ design.mT @ targets


def _fit_tangent_spaces(offsets: Doubles, dimension: int) -> tuple[Doubles, Doubles]:
    """Return a tangent basis, as rows, at each neighborhood's first point, and the RMS residual.

    Curvature biases the principal axes, so they are replaced by the Jacobian of a quadratic fit.
    """
    centered = offsets - offsets.mean(axis=1, keepdims=True)
    if centered.shape[2] <= centered.shape[1]:
        axes = np.linalg.eigh(centered.mT @ centered)[1][..., -dimension:]
    else:
        gram_eigenvectors = np.linalg.eigh(centered @ centered.mT)[1][..., -dimension:]
        axes = np.linalg.qr(centered.mT @ gram_eigenvectors)[0]
    a, b = np.triu_indices(dimension * (dimension <= _MAX_QUADRATIC_DIMENSION))
    for _ in range(2):
        tangent_coordinates = offsets @ axes
        design = np.concatenate(
            [tangent_coordinates, tangent_coordinates[..., a] * tangent_coordinates[..., b]], axis=2
        )
        coefficients = _solve_least_squares(design, offsets)
        axes = np.linalg.qr(coefficients[:, :dimension].mT)[0]
    return axes.mT, np.sqrt(np.square(offsets - design @ coefficients).sum(axis=2).mean(axis=1))


@kernel(writes="scratch curvatures best_targets")
def _maximize_curvatures(
    products: Doubles,
    base_products: Doubles,
    min_squared_distances: Doubles,
    target_squared_norms: Doubles,
    scratch: Doubles,
    curvatures: Doubles,
    best_targets: Longs,
) -> None:
    """For each base, maximize the curvature of a tangent circle through one of the targets.

    `products[i]` has the dot products of the targets with base i, then with its tangent vectors.
    `base_products[i]` has the same for the base in place of the targets. A base with no target
    beyond `min_squared_distances[i]` gets curvature -1.
    """
    for i in range(len(products)):
        for t in range(len(target_squared_norms)):
            scratch[t] = 0
        for axis in range(1, base_products.shape[1]):
            projections, origin = products[i, axis], base_products[i, axis]
            for t in range(len(target_squared_norms)):
                scratch[t] += (projections[t] - origin) ** 2
        dot_products, base_squared_norm = products[i, 0], base_products[i, 0]
        min_squared_distance = min_squared_distances[i]
        for t in range(len(target_squared_norms)):
            squared_distance = target_squared_norms[t] - 2 * dot_products[t] + base_squared_norm
            squared_normal = squared_distance - scratch[t]
            tolerance = _MIN_SQUARED_SINE * squared_distance + 1e-13 * target_squared_norms[t]
            squared_normal = squared_normal if squared_normal > tolerance else 0.0
            scratch[t] = (
                squared_normal / squared_distance / squared_distance
                if squared_distance > min_squared_distance
                else -1.0
            )
        max_value, best_targets[i] = -1.0, 0
        for t in range(len(target_squared_norms)):
            if scratch[t] > max_value:
                max_value, best_targets[i] = scratch[t], t
        curvatures[i] = 2 * math.sqrt(max_value) if max_value >= 0 else -1.0


def reach(
    X: ArrayLike, *, dimension: int | None = None, random_state: Any = None, n_jobs: int | None = -1
) -> Reach:
    """Estimate the reach of the manifold on which the dense rows of `X` lie.

    Duplicates and near-duplicates count once. `dimension` is that of the manifold; the default is
    its rounded maximum likelihood estimate. Large data is sampled: the tangent spaces at up to
    5,000 rows, fewer with many columns, are tested against up to 20,000 rows.
    """
    rng = np.random.default_rng(seed := draw_seed(random_state))
    with use_threads(check_n_jobs(n_jobs)), limit_memory(None):
        searcher, _ = search_distinct_rows(
            X, "euclidean", None, _NEIGHBOR_COUNT, seed, sparse=False
        )
        values, row_count = np.asarray(searcher.values), len(searcher.dataset)
        order = rng.permutation(row_count)
        queries = searcher.index.dataset.make_self_queries()[order[:_MAX_BASE_COUNT]]
        neighbors = searcher.index.search(queries, searcher.k - 1)
        max_dimension = min(values.shape[1], row_count - 2)
        if dimension is None:
            estimate = estimate_mle_dimension(neighbors.distances)
            dimension = max(1, min(round(estimate.dimension), max_dimension))
        elif check_integer("dimension", dimension, 1) > max_dimension:
            raise ValueError(
                f"dimension={dimension} must be at most {max_dimension} "
                f"for X of shape {values.shape}."
            )
        target_rows = searcher.ids[order[:_MAX_TARGET_COUNT]]
        work_per_base = len(target_rows) * values.shape[1] * (dimension + 1)
        base_count = int(np.clip(_WORK_BUDGET / work_per_base, _MIN_BASE_COUNT, _MAX_BASE_COUNT))
        term_count = (
            dimension * (dimension + 3) // 2 if dimension <= _MAX_QUADRATIC_DIMENSION else dimension
        )
        queries, neighbors = queries[:base_count], neighbors.take(slice(base_count))
        if (k := min(2 * term_count, row_count - 1)) > _NEIGHBOR_COUNT:
            neighbors = searcher.index.search_exact(queries, k)
        neighborhoods = np.column_stack([queries.rows, searcher.ids[neighbors.indices]])
        radii = neighbors.distances[:, -1]
        scale = float(np.median(radii))
        curvatures, best_targets, noise = _compute_base_curvatures(
            values, neighborhoods, radii / scale, target_rows, scale, dimension
        )
    if curvatures[bottleneck := int(curvatures.argmax())] < 0:
        raise ValueError(
            f"The {row_count:,} distinct rows of X are too few to estimate the reach at "
            f"dimension={dimension}: no pair is {_MIN_PAIR_SEPARATION} neighborhood radii apart."
        )
    pair = (
        (int(neighborhoods[bottleneck, 0]), int(best_targets[bottleneck]))
        if curvatures[bottleneck]
        else None
    )
    reach_value = scale / curvatures[bottleneck] if pair else np.inf
    return Reach(
        float(reach_value),
        pair,
        _MIN_PAIR_SEPARATION / 2 * scale,
        float(np.median(noise) * scale),
        dimension,
    )


def _compute_base_curvatures(
    values: Array,
    neighborhoods: Array,
    radii: Doubles,
    target_rows: Array,
    scale: float,
    dimension: int,
) -> tuple[Doubles, Array, Doubles]:
    """Return each base's maximum curvature, the target row that attains it, and its residual.

    The bases are the first `len(neighborhoods)` of `target_rows`, and each is the first row of its
    neighborhood. Distances are in units of `scale`.
    """
    origin = np.median(values[target_rows[:101]], axis=0).astype(np.float64)
    targets = np.clip((values[target_rows] - origin) / scale, -1e100, 1e100)
    target_squared_norms = np.einsum("ij,ij->i", targets, targets)
    min_squared_distances = (_MIN_PAIR_SEPARATION * np.maximum(radii, 1)) ** 2
    curvatures, noise = np.empty((2, len(neighborhoods)))
    best_targets = np.empty(len(neighborhoods), np.int64)

    def process_block(start: int, stop: int) -> None:
        block = slice(start, stop)
        points = values[neighborhoods[block]].astype(np.float64)
        offsets = (points - points[:, :1]) / (scale * radii[block, None, None])
        tangents, residuals = _fit_tangent_spaces(offsets, dimension)
        frames = np.concatenate([targets[block, None], tangents], axis=1)
        products = (frames.reshape(-1, len(origin)) @ targets.T).reshape(
            stop - start, -1, len(target_rows)
        )
        base_products = (frames @ targets[block, :, None])[..., 0]
        scratch = np.empty(len(target_rows))
        _maximize_curvatures(
            products,
            base_products,
            min_squared_distances[block],
            target_squared_norms,
            scratch,
            curvatures[block],
            best_targets[block],
        )
        noise[block] = residuals * radii[block]

    # Bounds a block's `products` to 128 rows, and its `points` to 2**21 values.
    block_size = min(128 // (dimension + 1), (1 << 21) // (neighborhoods.shape[1] * len(origin)))
    with use_serial_blas():
        run_parallel_blocks(len(neighborhoods), max(1, block_size), process_block)
    return curvatures, target_rows[best_targets], noise
