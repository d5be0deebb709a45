"""Deduplicate rows by hash, so that each distinct row is indexed once."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Ints, Matrix, is_sparse

_BLOCK_VALUES = 1 << 18  # Compared in one step. The temporary arrays then take a few megabytes.


@dataclass(frozen=True)
class DuplicateGroups:
    """The groups of equal rows in a matrix.

    `representative_index[i]` is the first row that equals row `i`. `hashes` are sorted and unique,
    and `hash_rows[j]` is the first row with `hashes[j]`.
    """

    representative_index: Ints
    hashes: NDArray[np.uint64]
    hash_rows: Ints

    @property
    def distinct_rows(self) -> Ints:
        """The first row of each group, in ascending order."""
        rows = np.arange(len(self.representative_index))
        return np.flatnonzero(self.representative_index == rows).astype(np.int32)

    @property
    def duplicate_rows(self) -> Array:
        """The rows that equal an earlier one."""
        rows = np.arange(len(self.representative_index))
        return np.flatnonzero(self.representative_index != rows)

    def find_identical_rows(
        self, values: Matrix, queries: Matrix, query_hashes: NDArray[np.uint64]
    ) -> Ints:
        """Return the first row of `values` that equals each query, or -1."""
        slots = np.minimum(np.searchsorted(self.hashes, query_hashes), len(self.hashes) - 1)
        rows = np.where(self.hashes[slots] == query_hashes, self.hash_rows[slots], np.int32(-1))
        matches = np.flatnonzero(rows >= 0)
        rows[matches[_mark_unequal_rows(values, rows[matches], queries, matches)]] = -1
        return rows


def _mark_unequal_rows(
    left: Matrix, left_rows: Array, right: Matrix, right_rows: Array
) -> NDArray[np.bool_]:
    """Compare pairs of rows by value, to detect hash collisions. NaN equals NaN."""
    is_unequal = np.empty(len(left_rows), bool)
    block_size = max(1, left.shape[0] * _BLOCK_VALUES // max(left.size, 1))
    for start in range(0, len(is_unequal), block_size):
        block = slice(start, start + block_size)
        is_unequal[block] = _count_differences(left[left_rows[block]], right[right_rows[block]])
    return is_unequal


def _count_differences(a: Matrix, b: Matrix) -> Array:
    if is_sparse(a) or is_sparse(b):
        are_both_nan = csr_matrix(csr_matrix(a != a).multiply(b != b))
        return csr_matrix(a != b).count_nonzero(axis=1) - are_both_nan.count_nonzero(axis=1)
    return ((a != b) & ((a == a) | (b == b))).sum(axis=1)


def find_duplicates(values: Matrix, row_hashes: NDArray[np.uint64]) -> DuplicateGroups:
    """Group the equal rows of `values`, given the hash of each."""
    order = np.argsort(row_hashes).astype(np.int32)
    hashes = row_hashes[order]
    starts = np.flatnonzero(np.concatenate([[True], hashes[1:] != hashes[:-1]]))
    hash_rows = np.minimum.reduceat(order, starts)
    representatives = np.empty_like(order)
    representatives[order] = np.repeat(hash_rows, np.diff(starts, append=len(order)))
    matches = np.flatnonzero(representatives != np.arange(len(order)))
    collisions = matches[_mark_unequal_rows(values, representatives[matches], values, matches)]
    representatives[collisions] = collisions
    return DuplicateGroups(representatives, hashes[starts], hash_rows)


def keep_duplicates_separate(values: Matrix, row_hashes: NDArray[np.uint64]) -> DuplicateGroups:
    """Return one group for each row, with the hashes that `find_identical_rows` needs."""
    rows = np.arange(values.shape[0], dtype=np.int32)
    return replace(find_duplicates(values, row_hashes), representative_index=rows)
