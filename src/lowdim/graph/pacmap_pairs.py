"""PaCMAP's near and mid-near pairs (Wang, Huang, Rudin and Shaposhnik 2021), as symmetric graphs.

A pair that both of its rows select has weight 2, and any other weight 1.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.graph.fuzzy import fill_missing_distances
from lowdim.graph.symmetrization import symmetrize_graph
from lowdim.neighbors.dataset import IndexedDataset, make_uniform_offsets

_MID_NEAR_DRAWS = 6  # As in the `pacmap` package. More would select nearer rows.


def build_near_pairs(candidates: NeighborLists, pair_count: int) -> csr_matrix:
    r"""Pair each row with the `pair_count` of its `candidates` of the lowest scaled distance.

    That is :math:`d_{ij}^2 / \sigma_i \sigma_j`, where a row's :math:`\sigma` is its mean distance
    to its fourth to sixth neighbors. It keeps the rows of dense regions from becoming hubs.
    """
    row_count, k = candidates.indices.shape
    if k == 0:
        return csr_matrix((row_count, row_count), dtype=np.float32)
    sigmas = fill_missing_distances(candidates.distances[:, :6])[0][:, min(3, k - 1) :].mean(axis=1)
    factors = np.maximum(sigmas / (sigmas.max() or 1), 1e-20) ** -0.5
    selected = np.empty((row_count, min(pair_count, k)), np.int32)

    def select_block(start: int, stop: int) -> None:
        indices = candidates.indices[start:stop]
        distances, is_missing = fill_missing_distances(candidates.distances[start:stop])
        scaled = np.where(is_missing, np.inf, distances * factors[indices])
        ranks = np.argsort(scaled, axis=1)[:, :pair_count]
        selected[start:stop] = np.take_along_axis(np.where(is_missing, -1, indices), ranks, axis=1)

    run_parallel_blocks(row_count, compute_block_size(k, 1 << 16), select_block)
    return symmetrize_graph(selected, np.ones(selected.shape, np.float32), 1, 0)


def build_mid_near_pairs(
    dataset: IndexedDataset, pair_count: int, rng: np.random.Generator
) -> csr_matrix:
    """Pair each row `pair_count` times with the second nearest of six random other rows."""
    row_count, queries = len(dataset), dataset.make_self_queries()
    if row_count == 1:
        return csr_matrix((1, 1), dtype=np.float32)
    rows, selected = (
        np.arange(row_count, dtype=np.int32),
        np.empty((row_count, pair_count), np.int32),
    )
    offsets = make_uniform_offsets(row_count, _MID_NEAR_DRAWS)
    for pair in range(pair_count):
        draws = rng.integers(row_count - 1, size=(row_count, _MID_NEAR_DRAWS), dtype=np.int32)
        draws += draws >= rows[:, None]
        distances = dataset.compute_distances(queries, offsets, draws.ravel()).reshape(draws.shape)
        selected[:, pair] = draws[rows, np.argsort(distances, axis=1)[:, 1]]
    weights, offsets = np.ones(selected.size, np.float32), make_uniform_offsets(*selected.shape)
    pairs = csr_matrix((weights, selected.ravel(), offsets), (row_count, row_count))
    return pairs + pairs.T
