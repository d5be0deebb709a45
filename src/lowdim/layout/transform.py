"""Out-of-sample extension: optimize the points of new rows while the fitted embedding stays fixed.

Each row is optimized independently, so batch size and order do not affect it. It starts at the
point of one of its neighbors, since their mean may lie between clusters.
"""

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Floats, Ints
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.layout.objective import Objective
from lowdim.layout.sampled.ellpack import build_query_ellpack
from lowdim.layout.sampled.optimizer import optimize_query_points
from lowdim.layout.tsne.barnes_hut import RepulsionTree

# The fitted rows that repel new rows. More represent the embedding better, but every block of new
# rows converts their coordinates.
_MAX_NEGATIVE_SAMPLES = 2048
_CANDIDATE_COUNT = 8  # Nearest neighbors that are tried as the initial point; each costs k pairs.
# t-SNE's steps have a normalized length, which decays linearly from this fraction of the kernel's
# width. A row can travel about five widths, and each step costs a traversal of the tree.
_TSNE_STEPS, _TSNE_LEARNING_RATE = 25, 0.4
_TSNE_SORT_CELL_WIDTH = 4  # Points in one cell of this grid visit mostly the same tree nodes.


def draw_negative_samples(rows: Ints, rng: np.random.Generator) -> Ints:
    """Draw the fitted `rows` that represent the whole embedding in repelling new rows."""
    return rng.choice(rows, min(len(rows), _MAX_NEGATIVE_SAMPLES), replace=False)


def build_query_pairs(neighbors: Ints, weights: Floats, fitted_row_count: int) -> csr_matrix:
    """Return the pairs for `transform_rows`: k entries for each new row, the nearest first."""
    row_count, k = neighbors.shape
    entries = weights.ravel(), neighbors.ravel(), np.arange(row_count + 1) * k
    return csr_matrix(entries, (row_count, fitted_row_count))


def transform_rows(objective: Objective, embedding: Floats, negative_samples: Ints) -> Floats:
    """Return the coordinates of new rows that minimize `objective` in a fitted `embedding`.

    The objective has one attraction, whose pairs come from `build_query_pairs`.
    """
    pairs, space = objective.attractions[0].pairs, objective.output_space
    row_count, k, sample_count = pairs.shape[0], int(pairs.indptr[1]), len(negative_samples)
    neighbors, weights = pairs.indices.reshape(row_count, k), pairs.data.reshape(row_count, k)
    coordinates = np.empty((row_count, embedding.shape[1]), np.float32)

    def transform_block(start: int, stop: int) -> None:
        block_weights = weights[start:stop]
        rows = np.append(negative_samples, neighbors[start:stop])
        fixed_points = space.convert_to_internal(embedding.take(rows, axis=0))
        indices = np.arange(sample_count, len(rows), dtype=np.int32).reshape(-1, k)
        edges = build_query_ellpack(indices, block_weights)
        neighbor_points = fixed_points[sample_count:].reshape(stop - start, k, -1)
        points = _select_initial_points(neighbor_points, block_weights)
        points = optimize_query_points(objective, edges, points, fixed_points, sample_count)
        coordinates[start:stop] = space.convert_to_output(points)

    block_size = compute_block_size(k * embedding.shape[1], 1 << 15)
    run_parallel_blocks(row_count, block_size, transform_block)
    return coordinates


def transform_tsne_rows(
    embedding: Floats, tree: RepulsionTree, neighbors: Ints, weights: Floats
) -> Floats:
    """Return for each new row the point that minimizes KL(its `weights` || its normalized q)."""
    neighbor_points = embedding[neighbors]
    points = _select_initial_points(neighbor_points, weights)
    order = np.lexsort(np.floor(points / _TSNE_SORT_CELL_WIDTH).T)
    points, weights = points[order], weights[order].T
    neighbor_points = neighbor_points[order].transpose(1, 0, 2).copy()
    velocity = np.zeros_like(points)
    for rate in np.linspace(_TSNE_LEARNING_RATE, 0, _TSNE_STEPS, endpoint=False, dtype=np.float32):
        sums = tree.compute_sums(points)
        force = sums[:, :-1] / sums[:, -1:]
        for targets, weight in zip(neighbor_points, weights, strict=True):
            offsets = targets - points
            force += offsets * (weight / (1 + sum(x * x for x in offsets.T)))[:, None]
        velocity = (velocity + force / np.sqrt(sum(x * x for x in force.T) + 1e-30)[:, None]) / 2
        points += rate * velocity
    return points[np.argsort(order)]


def _select_initial_points(neighbor_points: Floats, weights: Floats) -> Floats:
    """Return for each row the neighbor's point at which its edges have the lowest Cauchy loss."""
    axes = neighbor_points.transpose(2, 0, 1)
    squared = sum((x[:, :_CANDIDATE_COUNT, None] - x[:, None]) ** 2 for x in axes)
    ranks: Array = np.einsum("ijk,ik->ij", np.log1p(squared), weights).argmin(axis=1)
    return neighbor_points[np.arange(len(ranks)), ranks]
