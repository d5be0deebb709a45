"""t-SNE's perplexity-calibrated affinities (van der Maaten and Hinton 2008).

They are computed over the kNN lists only, with one row per SIMD lane.
"""

import math

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Doubles, Floats, Ints
from lowdim._core.backend import get_backend
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, load, splat, store
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.graph.fuzzy import INFINITE_DISTANCE, apply_simd_kernel, fill_missing_distances

# The bisection interval of log(beta), for squared distances scaled to [0, 1]. The lower bound gives
# a uniform distribution, and the upper one resolves differences of 1e-13.
LOG_RATES = (-10.0, 30.0)
BISECTION_COUNT = 18  # Each costs a pass. These leave a relative error of 8e-5 in beta.


@kernel(writes="tiles")
def _calibrate_probabilities(tiles: Floats, perplexity: float) -> None:
    """Replace each lane's squared distances by a Gaussian distribution of this `perplexity`."""
    low, high = LOG_RATES
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        log_rate, step = splat((low + high) / 2), (high - low) / 4
        for _ in range(BISECTION_COUNT + 1):
            rate, weight_sum, energy = math.exp(log_rate), splat(0), splat(0)
            for offset in range(0, tile.size, SIMD_WIDTH):
                exponent = min(rate * load(tile, offset), 60)
                weight = math.exp(-exponent)
                weight_sum, energy = weight_sum + weight, energy + weight * exponent
            excess = weight_sum * math.exp(energy / weight_sum) - perplexity
            log_rate += min(max(excess * 1e30, -1), 1) * step
            step /= 2
        for offset in range(0, tile.size, SIMD_WIDTH):
            store(tile, offset, math.exp(-min(rate * load(tile, offset), 60)) / weight_sum)


def compute_conditional_probabilities(distances: Doubles, perplexity: float) -> Floats:
    r"""Return :math:`p_{j|i} \propto \exp(-\beta_i d_{ij}^2)` for each row's neighbors.

    Beta brings the row's entropy as close as possible to the logarithm of `perplexity`.
    """
    probabilities = np.empty(distances.shape, np.float32)

    def compute_block(start: int, stop: int) -> None:
        block, is_missing = fill_missing_distances(distances[start:stop])
        squares = np.square(block / np.maximum(block[:, -1:], 1e-300))
        shifted_squares = np.where(is_missing, INFINITE_DISTANCE, squares - squares[:, :1])
        probabilities[start:stop] = apply_simd_kernel(
            shifted_squares, lambda tiles: _calibrate_probabilities(tiles, perplexity)
        )
        probabilities[start:stop][is_missing] = 0

    if distances.size:
        block_size = compute_block_size(distances.shape[1], 1 << 16)
        run_parallel_blocks(len(distances), block_size, compute_block)
    return probabilities


def compute_joint_probabilities(indices: Ints, conditional: Floats) -> csr_matrix:
    r"""Return :math:`n p_{ij} = (p_{j|i} + p_{i|j}) / 2`, so that a row sums to about 1."""
    return get_backend().symmetrize_graph(indices, conditional, 0.5, 0.0)
