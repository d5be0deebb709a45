"""UMAP's inverse transform, by kNN interpolation of the training rows in the embedding.

umap-learn optimizes each row instead, which limits it to dense input and few components.
"""

import numpy as np

from lowdim._core.arrays import Floats, Matrix
from lowdim._core.backend import get_backend
from lowdim._core.threads import compute_block_size, run_parallel_blocks
from lowdim.graph.conversion import convert_knn_to_csr
from lowdim.search.neighbors import NeighborIndex


def interpolate_inverse(
    values: Matrix, embedding: Floats, queries: Floats, k: int, n_jobs: int | None
) -> Matrix:
    """Return for each query the membership-weighted mean of its `k` nearest points' `values`."""
    index = NeighborIndex(min(k, len(embedding)), random_state=0, n_jobs=n_jobs).fit(embedding)
    neighbors = index.query(queries)
    memberships = (
        get_backend().compute_local_memberships(neighbors.distances)[0].astype(values.dtype)
    )
    memberships /= memberships.sum(axis=1, keepdims=True)
    weights = convert_knn_to_csr(neighbors.indices, memberships, len(embedding))
    if not isinstance(values, np.ndarray):
        return weights @ values
    rows = np.empty((len(queries), values.shape[1]), values.dtype)

    def interpolate_block(start: int, stop: int) -> None:
        rows[start:stop] = weights[start:stop] @ values

    block_size = compute_block_size(k * values.shape[1], 1 << 22)
    run_parallel_blocks(len(rows), block_size, interpolate_block)
    return rows
