"""Type aliases for the arrays that the stages exchange, and small array utilities."""

import math
from typing import Any, SupportsFloat, TypeIs

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from scipy.sparse import csc_matrix, csr_matrix, issparse, sparray, spmatrix

type Array = NDArray[Any]
type Floats = NDArray[np.float32]
type Doubles = NDArray[np.float64]
type Ints = NDArray[np.int32]
type Longs = NDArray[np.int64]
type MatrixLike = ArrayLike | sparray | spmatrix
"""User input, before validation."""
type Matrix = Array | csr_matrix
"""Validated input: a 2-D array or a CSR matrix."""

_CACHE_LINE_BYTES = 64
_MAX_EXPONENT = 1000  # Both 2**1000 and its inverse are normal float64 values.


def is_sparse(X: Matrix | csc_matrix) -> TypeIs[csr_matrix | csc_matrix]:
    """Return `scipy.sparse.issparse(X)`, narrowing the type of `X` in both branches."""
    return bool(issparse(X))


def allocate_aligned_zeros(*shape: int, dtype: DTypeLike = np.float32) -> Array:
    """Return zeros aligned to a cache line, so that no vector load spans two lines."""
    byte_count = np.dtype(dtype).itemsize * int(math.prod(shape))
    buffer = np.zeros(byte_count + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + byte_count].view(dtype).reshape(shape)


def compute_prefix_sum(counts: Array) -> Longs:
    """Return the exclusive prefix sum of `counts` followed by the total, like a CSR `indptr`."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def invert_permutation(order: Array, count: int | None = None) -> Ints:
    """Return the index in `order` of each integer in `range(count)`, or -1 if it is absent."""
    inverse = np.full(len(order) if count is None else count, -1, np.int32)
    inverse[order] = np.arange(len(order), dtype=np.int32)
    return inverse


def round_to_power_of_two(value: SupportsFloat) -> float:
    """Return the next power of two above `value`: a scale factor without rounding error."""
    return 2.0 ** min(max(math.frexp(value)[1], -_MAX_EXPONENT), _MAX_EXPONENT)
