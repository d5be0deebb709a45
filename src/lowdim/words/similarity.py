"""Brute-force top-k cosine similarity search for one query."""

import math

import numpy as np

from lowdim._core.arrays import Doubles, Floats, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.simd import SIMD_WIDTH, SimdVector, load, load_masked, reduce_sum, splat
from lowdim._core.threads import compute_block_size, run_parallel_blocks


@inline_in_kernel
def _reduce_cosine(products: SimdVector, squares: SimdVector) -> np.float32:
    square = reduce_sum(squares)
    return reduce_sum(products) / np.sqrt(square) if 0 < square < np.inf else np.float32(0)


@kernel(writes="out")
def _compute_cosines(vectors: Floats, query: Floats, out: Floats) -> None:
    """Scan both halves of `vectors` at once: two read streams use more memory bandwidth."""
    vector_stop, half = len(query) // SIMD_WIDTH * SIMD_WIDTH, len(vectors) // 2
    for i in range(len(vectors) - half):
        upper, lower = vectors[i], vectors[i + half]
        ax = bx = aa = bb = splat(0)
        for offset in range(0, vector_stop, SIMD_WIDTH):
            a, b, x = load(upper, offset), load(lower, offset), load(query, offset)
            ax, bx, aa, bb = ax + a * x, bx + b * x, aa + a * a, bb + b * b
        if vector_stop < len(query):
            tail_size = len(query) - vector_stop
            a, b = (
                load_masked(upper, vector_stop, tail_size),
                load_masked(lower, vector_stop, tail_size),
            )
            x = load_masked(query, vector_stop, tail_size)
            ax, bx, aa, bb = ax + a * x, bx + b * x, aa + a * a, bb + b * b
        out[i], out[i + half] = _reduce_cosine(ax, aa), _reduce_cosine(bx, bb)


def _normalize_vector(vector: Floats | Doubles) -> Doubles:
    vector = vector.astype(np.float64, copy=False)
    return vector / (math.sqrt(vector.dot(vector)) or 1)


def find_top_cosine(
    vectors: Floats, positive_rows: list[int], negative_rows: list[int], count: int
) -> tuple[Longs, Floats]:
    """Return the `count` other rows nearest by cosine to a sum of unit vectors, and the cosines."""
    vectors = np.ascontiguousarray(vectors, np.float32)
    n, n_components = vectors.shape
    unit_sum, cosines = np.zeros(n_components), np.empty(n, np.float32)
    for row in positive_rows:
        unit_sum += _normalize_vector(vectors[row])
    for row in negative_rows:
        unit_sum -= _normalize_vector(vectors[row])
    query = _normalize_vector(unit_sum).astype(np.float32)
    block_size = compute_block_size(n_components, 1 << 21)
    run_parallel_blocks(
        n,
        block_size,
        lambda start, stop: _compute_cosines(vectors[start:stop], query, cosines[start:stop]),
    )
    cosines.put(positive_rows + negative_rows, -2)  # Below any cosine, to exclude them.
    threshold = np.partition(cosines, rank := max(n - count, 0))[rank]
    (top_rows,) = (cosines >= max(threshold, -1.5)).nonzero()
    top_rows = top_rows[(-cosines[top_rows]).argsort(kind="stable")[:count]]
    return top_rows, cosines[top_rows]
