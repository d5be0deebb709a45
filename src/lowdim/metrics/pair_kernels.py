"""Distances for lists of row pairs: the only kernels that are compiled per metric."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.extending import is_jitted

from lowdim._core.arrays import Array, Doubles, Ints, Longs, Matrix, is_sparse
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.simd import get_prefetch_distance, prefetch_row
from lowdim.metrics.metric import Distance, Metric
from lowdim.metrics.vectors import compute_cosine, compute_euclidean, cosine, euclidean

Pairs = tuple[Ints, Longs, Ints, Ints]
"""`(rows, offsets, ids, candidates)` pairs the left row `rows[i]` with each of the right rows
`ids[candidates[offsets[i]:offsets[i + 1]]]`. A negative candidate has an infinite distance."""
Scratch = tuple[Array, Array, Ints]
"""Buffers for the two rows' values, and for column indices."""
CsrArrays = tuple[Array, Array, Array]
"""`(indptr, indices, data)`."""

# Exceeds the number of built-in distances, and bounds the compiled code kept for custom ones.
_KERNEL_CACHE_SIZE = 128
# Variants that prefetch a later row while they run, which saves a tenth of the time on long rows.
_PREFETCHING_DISTANCES: dict[Distance, Callable[[Array, Array, Array], float]] = {
    euclidean: compute_euclidean,
    cosine: compute_cosine,
}


@inline_in_kernel
def _copy_row(row: Array, out: Array) -> Array:
    for j in range(len(row)):
        out[j] = row[j]
    return out


@inline_in_kernel
def _get_row_entries(matrix: CsrArrays, row: int) -> tuple[Array, Array]:
    indptr, indices, data = matrix
    return indices[indptr[row] : indptr[row + 1]], data[indptr[row] : indptr[row + 1]]


@inline_in_kernel
def _densify_row(entries: tuple[Array, Array], out: Array) -> Array:
    for j in range(len(out)):
        out[j] = 0
    for j in range(len(entries[0])):
        out[entries[0][j]] = entries[1][j]
    return out


def _compile_kernel(function: Callable[..., None], distance: Distance) -> Callable[..., None]:
    """Only kernels for built-in distances are cached on disk, where the key is our source."""
    is_builtin = not is_jitted(distance)
    return kernel(writes="params scratch out", cache=is_builtin, fastmath=True)(function)


@functools.lru_cache(maxsize=_KERNEL_CACHE_SIZE)
def _build_dense_kernel(distance: Distance, copy: bool) -> Callable[..., None]:
    prefetching_distance = _PREFETCHING_DISTANCES.get(distance)

    def compute_dense_pairs(
        left: Array, right: Array, pairs: Pairs, params: Any, scratch: Scratch, out: Doubles
    ) -> None:
        (rows, offsets, ids, candidates), (x, y, _) = pairs, scratch
        prefetch_distance, last = get_prefetch_distance(right), len(candidates) - 1
        for i in range(len(rows)):
            a = left[rows[i]]
            for pair in range(np.uint64(offsets[i]), np.uint64(offsets[i + 1])):
                upcoming = candidates[np.uint64(min(int(np.int64(pair)) + prefetch_distance, last))]
                upcoming_row = right[np.uint32(ids[np.uint32(max(upcoming, 0))])]
                prefetch_row(upcoming_row)
                if candidates[pair] >= 0:
                    b = right[np.uint32(ids[np.uint32(candidates[pair])])]
                    if copy:
                        out[pair] = distance(_copy_row(a, x), _copy_row(b, y), params)
                    elif prefetching_distance is not None:
                        out[pair] = prefetching_distance(a, b, upcoming_row)
                    else:
                        out[pair] = distance(a, b, params)

    return _compile_kernel(compute_dense_pairs, distance)


@functools.lru_cache(maxsize=_KERNEL_CACHE_SIZE)
def _build_union_kernel(distance: Distance) -> Callable[..., None]:
    """Build a kernel that passes `distance` the union of two sparse rows' columns.

    The left row's columns come first, and `slots` maps a column to its index plus one, which
    replaces the branches of a sorted merge.
    """

    def compute_union_pairs(
        left: CsrArrays, right: CsrArrays, pairs: Pairs, params: Any, scratch: Scratch, out: Doubles
    ) -> None:
        (rows, offsets, ids, candidates), (x, y, slots) = pairs, scratch
        for i in range(len(rows)):
            columns, values = _get_row_entries(left, rows[i])
            for j in range(len(columns)):
                slots[columns[j]], x[j] = j + 1, values[j]
            for pair in range(offsets[i], offsets[i + 1]):
                if candidates[pair] < 0:
                    continue
                right_columns, right_values = _get_row_entries(right, ids[candidates[pair]])
                union_size = len(columns)
                for j in range(union_size):
                    y[j] = 0
                for j in range(len(right_columns)):
                    slot = slots[np.uint32(right_columns[j])]
                    y[np.uint32(slot - 1 + (union_size + 1) * (slot == 0))] = right_values[j]
                    union_size += slot == 0
                out[pair] = distance(x[:union_size], y[:union_size], params)
            for j in range(len(columns)):
                slots[columns[j]], x[j] = 0, 0

    return _compile_kernel(compute_union_pairs, distance)


@functools.lru_cache(maxsize=_KERNEL_CACHE_SIZE)
def _build_sparse_kernel(distance: Callable[..., float], as_pairs: bool) -> Callable[..., None]:
    def compute_sparse_pairs(
        left: CsrArrays, right: CsrArrays, pairs: Pairs, params: Any, scratch: Scratch, out: Doubles
    ) -> None:
        (rows, offsets, ids, candidates), (x, y, columns) = pairs, scratch
        for i in range(len(rows)):
            for pair in range(offsets[i], offsets[i + 1]):
                if candidates[pair] >= 0:
                    a = _get_row_entries(left, rows[i])
                    b = _get_row_entries(right, ids[candidates[pair]])
                    if as_pairs:
                        n, m = len(a[0]), len(b[0])
                        a_copy = _copy_row(a[0], columns[:n]), _copy_row(a[1], x[:n])
                        b_copy = _copy_row(b[0], columns[n : n + m]), _copy_row(b[1], y[:m])
                        out[pair] = distance(a_copy, b_copy, params)
                    else:
                        out[pair] = distance(_densify_row(a, x), _densify_row(b, y), params)

    return _compile_kernel(compute_sparse_pairs, distance)


@kernel(writes="out")
def _gather_precomputed(left: Array, pairs: Pairs, out: Doubles) -> None:
    rows, offsets, ids, candidates = pairs
    for i in range(len(rows)):
        for pair in range(offsets[i], offsets[i + 1]):
            if candidates[pair] >= 0:
                out[pair] = left[rows[i], ids[candidates[pair]]]


def _allocate_scratch(metric: Metric, left: Matrix, right: Matrix) -> Scratch:
    row_length = column_count = right.shape[1]
    if is_sparse(left) and is_sparse(right) and metric.sparse_layout != "dense":
        row_length = min(column_count, left.nnz + right.nnz)
    x, y = np.zeros((2, row_length), metric.copy_dtype or np.result_type(left.dtype, right.dtype))
    return x, y, np.zeros(max(column_count, 2 * row_length), np.int32)


def compute_pair_distances(metric: Metric, left: Matrix, right: Matrix, pairs: Pairs) -> Doubles:
    """Return the distances of `pairs` of preprocessed rows, without `metric.postprocess`.

    `left` and `right` are both dense or both sparse. Precomputed distances are dense.
    """
    rows, offsets, ids, candidates = pairs
    out, params = np.full(len(candidates), np.inf), metric.params
    if isinstance(params, np.ndarray):
        params = params.copy()
        params[0] = right.shape[1]
    arguments = pairs, params, _allocate_scratch(metric, left, right), out
    if metric.distance is None:
        _gather_precomputed(np.asarray(left), pairs, out)
    elif is_sparse(left) and is_sparse(right):
        if metric.sparse_layout == "union":
            compute_pairs = _build_union_kernel(metric.distance)
        else:
            compute_pairs = _build_sparse_kernel(metric.distance, metric.sparse_layout == "pairs")
        compute_pairs(*((X.indptr, X.indices, X.data) for X in (left, right)), *arguments)
    else:
        _build_dense_kernel(metric.distance, bool(metric.copy_dtype))(left, right, *arguments)
    if np.isnan(out).any():
        pair = np.isnan(out).argmax()
        row = rows[np.searchsorted(offsets, pair, side="right") - 1]
        raise ValueError(f"metric returned NaN for rows {row} and {ids[candidates[pair]]}.")
    return out
