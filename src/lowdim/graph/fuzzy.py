"""UMAP's fuzzy simplicial set (McInnes, Healy and Melville 2018, section 3.1).

The bisection for sigma runs on one row per SIMD lane, for a fixed number of iterations. A kNN list
is sorted by distance, excludes the row itself, and is padded with index -1 at infinite distance.
"""

import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats, Ints
from lowdim._core.backend import get_backend
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, load, splat, store
from lowdim._core.threads import compute_block_size, run_parallel_blocks

_MIN_SIGMA = 1e-3  # Relative to the row's mean distance, as in umap-learn.
# The bisection interval of log(1 / sigma). At its lower bound every weight is about 1.
LOG_RATES = (-12.0, -math.log(_MIN_SIGMA))
BISECTION_COUNT = 22  # Each costs a pass. These leave a relative error of 2e-6 in sigma.
INFINITE_DISTANCE = 1e10  # Gives a weight of zero at every rate, and keeps products finite.


def fill_missing_distances(distances: Doubles) -> tuple[Doubles, Array]:
    """Return finite, non-negative distances, and a mask of those that were infinite."""
    if (is_missing := np.isinf(distances)).any():
        max_distances = np.where(is_missing, 0, distances).max(axis=1, keepdims=True)
        distances = np.where(is_missing, max_distances, distances)
    # Inner-product distances can be negative.
    return distances - np.minimum(distances[:, :1], 0), is_missing


def apply_simd_kernel(matrix: Array, update_tiles: Callable[[Floats], object]) -> Floats:
    """Return `matrix` as modified by a kernel that takes transposed tiles of `SIMD_WIDTH` rows."""
    row_count, column_count = matrix.shape
    padded = np.zeros((-(-row_count // SIMD_WIDTH) * SIMD_WIDTH, column_count), np.float32)
    padded[:row_count] = matrix
    tiles = padded.reshape(-1, SIMD_WIDTH, column_count).transpose(0, 2, 1).copy()
    update_tiles(tiles)
    return tiles.transpose(0, 2, 1).reshape(-1, column_count)[:row_count]


def compute_connectivity_radii(distances: Doubles, local_connectivity: float) -> Doubles:
    r"""Return :math:`\rho`, the `local_connectivity`-th nonzero distance of each row.

    A fractional value interpolates between two distances. A row with too few takes its largest.
    """
    row_count, neighbor_count = distances.shape
    zero_counts = (distances <= 0).sum(axis=1) if (distances[:, 0] <= 0).any() else 0
    lower_rank, fraction = int(local_connectivity), local_connectivity % 1

    def get_distances(rank: int) -> Doubles:
        columns = np.minimum(zero_counts + rank - 1, neighbor_count - 1)
        return distances[np.arange(row_count), columns] if rank else np.zeros(row_count)

    radii = get_distances(lower_rank)
    return radii + fraction * (get_distances(lower_rank + 1) - radii) if fraction else radii


@kernel(writes="tiles rates")
def _calibrate_memberships(tiles: Floats, target_sum: float, rates: Floats) -> None:
    """Replace each lane's distances d by exp(-rate d), with the rate that gives `target_sum`."""
    low, high = LOG_RATES
    for tile_index in range(len(tiles)):
        tile = tiles[tile_index]
        log_rate, step = splat((low + high) / 2), (high - low) / 4
        for _ in range(BISECTION_COUNT):
            rate, excess = math.exp(log_rate), splat(-target_sum)
            for offset in range(0, tile.size, SIMD_WIDTH):
                excess += math.exp(-rate * load(tile, offset))
            log_rate += min(max(excess * 1e30, -1), 1) * step
            step /= 2
        rate = math.exp(log_rate)
        store(rates, tile_index * SIMD_WIDTH, rate)
        for offset in range(0, tile.size, SIMD_WIDTH):
            store(tile, offset, math.exp(-rate * load(tile, offset)))


def compute_local_memberships(
    distances: Doubles, local_connectivity: float = 1.0
) -> tuple[Floats, Doubles, Doubles]:
    r"""Return the directed membership strengths, and each row's :math:`\sigma` and :math:`\rho`.

    .. math:: a_{ij} = \exp(-\max(0, d_{ij} - \rho_i) / \sigma_i), \quad \sum_j a_{ij} = \log_2 k

    where k counts the row itself. Sigma is at least a thousandth of the row's mean distance.
    """
    row_count, neighbor_count = distances.shape
    weights = np.empty(distances.shape, np.float32)
    sigmas, rhos = np.ones(row_count), np.zeros(row_count)
    target_sum = math.log2(neighbor_count + 1)

    def compute_block(start: int, stop: int) -> None:
        block, is_missing = fill_missing_distances(distances[start:stop])
        radii = rhos[start:stop] = compute_connectivity_radii(block, local_connectivity)
        scales = np.maximum((block / (neighbor_count + 1)).sum(axis=1), 1e-300)
        normalized = np.maximum(block - radii[:, None], 0) / scales[:, None]
        normalized[is_missing] = INFINITE_DISTANCE
        rates = np.empty(len(block) + SIMD_WIDTH, np.float32)
        weights[start:stop] = apply_simd_kernel(
            normalized, lambda tiles: _calibrate_memberships(tiles, target_sum, rates)
        )
        weights[start:stop][is_missing] = 0
        sigmas[start:stop] = scales / rates[: len(block)]

    if neighbor_count:
        run_parallel_blocks(row_count, compute_block_size(neighbor_count, 1 << 16), compute_block)
    return weights, sigmas, rhos


def compute_fuzzy_union(
    indices: Ints, weights: Floats, set_op_mix_ratio: float = 1.0
) -> csr_matrix:
    r"""Symmetrize a directed kNN graph with the probabilistic t-conorm and t-norm.

    .. math:: w_{ij} = m (a_{ij} + a_{ji} - a_{ij} a_{ji}) + (1 - m) a_{ij} a_{ji}

    At `set_op_mix_ratio` m = 1 this is the probability that either edge exists; at 0, that both do.
    """
    return get_backend().symmetrize_graph(
        indices, weights, set_op_mix_ratio, 1 - 2 * set_op_mix_ratio
    )
