"""Classical MDS, and landmark MDS triangulation (de Silva and Tenenbaum 2004).

The double-centered Gram matrix is never formed: block Lanczos multiplies by it implicitly.
"""

import math
from typing import NamedTuple

import numpy as np

from lowdim._core.arrays import Array, Doubles, round_to_power_of_two
from lowdim._core.kernels import kernel
from lowdim._core.microkernels import pack_panels
from lowdim._core.row_products import compute_row_products
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.linear.lanczos import compute_leading_eigenpairs
from lowdim.linear.products import multiply_panels

# An eigenvalue below this fraction of the largest is float32 rounding error, which triangulation
# would amplify, and is set to 0.
_EIGENVALUE_TOLERANCE = 1e-6
# The sample for the residual variance: up to 512,000 pairs, so its cost is bounded.
_MAX_RESIDUAL_ROWS, _MAX_RESIDUAL_LANDMARKS = 2000, 256


class MdsProjection(NamedTuple):
    r"""The eigenpairs of :math:`-H D^2 H / 2` for the landmarks, and the means of :math:`D^2`.

    Distances are in units of `scale`.
    """

    scale: float
    eigenvalues: Doubles
    eigenvectors: Doubles
    mean_squared_distances: Doubles

    def compute_landmark_coordinates(self) -> Doubles:
        """Return the coordinates of the landmarks."""
        return self.eigenvectors * np.sqrt(self.eigenvalues) * self.scale

    def triangulate(self, distances: Array) -> Doubles:
        """Return the coordinates of rows, each computed from its `distances` to the landmarks."""
        roots = np.sqrt(np.where(self.eigenvalues > 0, self.eigenvalues, np.inf))
        weights = np.ascontiguousarray((self.eigenvectors / roots / 2).T)
        coordinates = np.empty((len(distances), len(weights)))

        def fill_block(start: int, stop: int) -> None:
            ratios = np.divide(distances[start:stop], self.scale, dtype=np.float64)
            np.square(np.minimum(ratios, 1e100, out=ratios), out=ratios)
            coordinates[start:stop] = compute_row_products(
                np.subtract(self.mean_squared_distances, ratios, ratios), weights
            )

        run_parallel_blocks(
            len(coordinates), compute_block_size(distances.shape[1], 1 << 16), fill_block
        )
        return coordinates * self.scale


def fit_classical_mds(
    distances: Array, n_components: int, rng: np.random.Generator, weights: Doubles | None = None
) -> MdsProjection:
    """Fit MDS to symmetric `distances` without copying them. Missing axes get eigenvalue 0.

    Row i counts `weights[i]` times; the weights have a mean of 1.
    """
    n, scale = len(distances), round_to_power_of_two(distances[0].max()) / 2
    mean_squares, masses = np.empty(n), np.ones((n, 1)) if weights is None else weights[:, None]
    roots = np.sqrt(masses)

    def center_block(block: Doubles) -> Doubles:
        return roots * block - masses * (roots * block).mean(axis=0)

    def read_squares(start: int, stop: int) -> Array:
        return np.square(distances[start:stop] / distances.dtype.type(scale), dtype=np.float32)

    def average_block(start: int, stop: int) -> None:
        mean_squares[start:stop] = np.einsum("ij,j->i", read_squares(start, stop), masses[:, 0]) / n

    def apply_gram_matrix(block: Doubles) -> Doubles:
        panels, product = pack_panels(center_block(block)), np.empty(block.shape)

        def fill_block(start: int, stop: int) -> None:
            centered_rows = read_squares(start, stop)
            centered_rows -= mean_squares[start:stop, None].astype(np.float32)
            product[start:stop] = multiply_panels(centered_rows, panels, block.shape[1])

        run_parallel_blocks(n, block_size, fill_block)
        return roots * ((masses * product).mean(axis=0) - product) / 2

    block_size = max(compute_block_size(n, 1 << 17), 32)
    run_parallel_blocks(n, block_size, average_block)
    values, vectors = compute_leading_eigenpairs(apply_gram_matrix, n, min(n_components, n), rng)
    values = np.where(values > _EIGENVALUE_TOLERANCE * values[0], values, 0)
    padding = (0, n_components - len(values))
    vectors = np.pad(center_block(vectors), [(0, 0), padding])
    return MdsProjection(scale, np.pad(values, padding), vectors, mean_squares)


@kernel(writes="squared_distances sums", fastmath=True)
def _sum_distance_moments(
    targets: Doubles,
    coordinates: Doubles,
    landmarks: Doubles,
    squared_distances: Doubles,
    sums: Doubles,
) -> None:
    """For the first 1, 2, ... axes, sum the distances d, `d**2` and `d * targets`."""
    for i in range(len(targets)):
        for j in range(len(squared_distances)):
            squared_distances[j] = 0
        for axis in range(len(landmarks)):
            value, distance_sum, square_sum, product_sum = coordinates[i, axis], 0.0, 0.0, 0.0
            for j in range(len(squared_distances)):
                square = squared_distances[j] + (value - landmarks[axis, j]) ** 2
                squared_distances[j], distance = square, math.sqrt(square)
                distance_sum += distance
                square_sum += square
                product_sum += distance * targets[i, j]
            sums[0, axis] += distance_sum
            sums[1, axis] += square_sum
            sums[2, axis] += product_sum


def compute_residual_variance(distances: Array, coordinates: Doubles, landmarks: Array) -> Doubles:
    r"""Return :math:`1 - R^2` between distances to landmarks and those on the first 1, 2, ... axes.

    It is computed on evenly spaced subsets of the rows and landmarks.
    """
    row_subset = slice(None, None, 1 + (distances.shape[0] - 1) // _MAX_RESIDUAL_ROWS)
    columns = slice(None, None, 1 + (distances.shape[1] - 1) // _MAX_RESIDUAL_LANDMARKS)
    targets = np.array(distances[row_subset, columns], np.float64, order="C")
    targets /= (scale := targets.max() or 1.0)
    targets -= targets.mean()
    row_points = np.ascontiguousarray(coordinates[row_subset] / scale)
    landmark_points = (coordinates[landmarks[columns]] / scale).T.copy()
    sums = np.zeros((3, coordinates.shape[1]))
    _sum_distance_moments(targets, row_points, landmark_points, np.empty(targets.shape[1]), sums)
    means, mean_squares, covariances = sums / targets.size
    variance_products = (
        np.einsum("ij,ij", targets, targets) / targets.size * (mean_squares - means**2)
    )
    explained = np.divide(
        covariances**2,
        variance_products,
        out=np.ones(len(variance_products)),
        where=variance_products > 0,
    )
    return np.maximum(1 - explained, 0)
