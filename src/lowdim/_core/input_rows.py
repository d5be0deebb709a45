"""Validate the values of an input matrix, copy it if required, and hash its rows, in one pass."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Matrix, is_sparse
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.memmap import allocate_like_source, estimate_allocation_size
from lowdim._core.rng import hash_splitmix64
from lowdim._core.threads import compute_block_size, run_parallel_blocks

# Values per block of a dense copy. A block spans whole 2 MiB huge pages, so that two threads
# rarely wait on the same page fault; larger blocks balance the load less evenly.
_COPY_BLOCK_VALUES = 1 << 20


class InvalidEntryError(ValueError):
    """A matrix entry is invalid. The location is stored in fields, so a caller can adjust it."""

    def __init__(
        self,
        argument_name: str,
        value: str,
        row: int,
        column: int,
        column_name: str | None,
        remedy: str,
    ) -> None:
        # Unpickling calls the constructor with these arguments.
        super().__init__(argument_name, value, row, column, column_name, remedy)
        self.argument_name, self.value, self.remedy = argument_name, value, remedy
        self.row, self.column, self.column_name = row, column, column_name

    def __str__(self) -> str:
        name = "" if self.column_name is None else f" ({self.column_name!r})"
        return (
            f"{self.argument_name} contains {self.value} at row {self.row}, "
            f"column {self.column}{name}, counting from 0. {self.remedy}"
        )

    def shift_row(self, offset: int) -> InvalidEntryError:
        """Return the error for a matrix in which the checked block starts at row `offset`."""
        location = self.row + offset, self.column, self.column_name
        return InvalidEntryError(self.argument_name, self.value, *location, self.remedy)


@dataclass(frozen=True)
class InputRows[M: Matrix = Matrix]:
    """Float32 or float64 rows, C-ordered or canonical CSR. Equal rows have equal hashes."""

    values: M
    hashes: NDArray[np.uint64]
    is_finite: bool


@inline_in_kernel
def _hash_entry(value: float, column: int) -> Any:
    bits = np.float64(np.float64(value) + 0.0).view(np.uint64)  # Adding zero converts -0.0 to 0.0.
    return hash_splitmix64(bits + np.uint64(column) * np.uint64(0x9E3779B97F4A7C15))


@kernel(writes="hashes")
def _hash_dense_rows(values: Array, hashes: NDArray[np.uint64]) -> bool:
    """Fill `hashes`, and return whether all values are finite."""
    is_finite = True
    for i in range(len(values)):
        row_hash = np.uint64(0)
        for j in range(values.shape[1]):
            is_finite &= bool(abs(values[i, j]) < np.inf)
            row_hash += _hash_entry(values[i, j], j)
        hashes[i] = row_hash
    return is_finite


@kernel(writes="hashes")
def _hash_sparse_rows(
    indptr: Array, indices: Array, data: Array, hashes: NDArray[np.uint64]
) -> None:
    for i in range(len(hashes)):
        for entry in range(indptr[i], indptr[i + 1]):
            hashes[i] += _hash_entry(data[entry], indices[entry])


def get_working_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return float32 if it represents every value of `dtype` exactly, and otherwise float64."""
    return np.dtype(np.float32 if np.can_cast(dtype, np.float32) else np.float64)


def _has_kernel_layout(X: Array) -> bool:
    return bool(X.flags.c_contiguous and X.flags.aligned and X.dtype == get_working_dtype(X.dtype))


def estimate_copy_size(X: Matrix, copy: bool) -> int:
    """Return the bytes that `prepare_input_rows` allocates for a copy, excluding files."""
    item_size = get_working_dtype(X.dtype).itemsize
    if is_sparse(X):
        return int(X.nnz * (item_size + 4))
    if copy or not _has_kernel_layout(X):
        return estimate_allocation_size(X, int(X.size * item_size))
    return 0


def find_first_entry(
    X: Matrix, predicate: Callable[[Array], Array]
) -> tuple[int, int, float] | None:
    """Return the row, column and value of the first stored entry that satisfies `predicate`."""
    if is_sparse(X):
        for entry in np.flatnonzero(predicate(X.data))[:1]:
            row = int(np.searchsorted(X.indptr, entry, "right") - 1)
            return row, X.indices[entry], X.data[entry]
        return None
    block_size = compute_block_size(X.shape[1])
    for start in range(0, len(X), block_size):
        for row, column in np.argwhere(predicate(X[start : start + block_size]))[:1]:
            return start + row, column, X[start + row, column]
    return None


def _prepare_sparse_rows(X: csr_matrix, keep_explicit_zeros: bool) -> InputRows[csr_matrix]:
    # A matrix built from the arrays does not inherit the input's format flags, which may be stale.
    arrays = X.data.astype(get_working_dtype(X.dtype)), X.indices.copy(), X.indptr.copy()
    values = csr_matrix(arrays, X.shape)
    values.check_format()
    values.sum_duplicates()
    if not keep_explicit_zeros and not values.data.all():
        values.eliminate_zeros()
    hashes = np.zeros(X.shape[0], np.uint64)

    def hash_block(start: int, stop: int) -> None:
        _hash_sparse_rows(values.indptr[start:], values.indices, values.data, hashes[start:stop])

    run_parallel_blocks(len(hashes), compute_block_size(values.nnz // X.shape[0]), hash_block)
    return InputRows(values, hashes, bool(np.isfinite(values.data).all()))


def _prepare_dense_rows(X: Array, copy: bool) -> InputRows[Array]:
    copy = copy or not _has_kernel_layout(X)
    values = allocate_like_source(X, X.shape, get_working_dtype(X.dtype)) if copy else X
    hashes, finite_flags = np.empty(len(X), np.uint64), []

    def prepare_block(start: int, stop: int) -> None:
        if copy:
            values[start:stop] = X[start:stop]
        finite_flags.append(_hash_dense_rows(values[start:stop], hashes[start:stop]))

    run_parallel_blocks(len(X), compute_block_size(X.shape[1], _COPY_BLOCK_VALUES), prepare_block)
    return InputRows(values, hashes, all(finite_flags))


def prepare_input_rows[M: (Array, csr_matrix, Matrix)](
    X: M,
    *,
    copy: bool = False,
    column_names: Array | None = None,
    allow: Literal["", "nan", "nan inf"] = "",
    keep_explicit_zeros: bool = False,
    argument_name: str = "X",
) -> InputRows[M]:
    """Validate a real matrix. Copy it if `copy` is true or the kernels cannot read its layout.

    `allow` lists the permitted non-finite values. `argument_name` and `column_names` appear in the
    error message.
    """
    rows: InputRows[Any]
    if is_sparse(X):
        rows = _prepare_sparse_rows(X.tocsr(), keep_explicit_zeros)
    else:
        rows = _prepare_dense_rows(X, copy)
    if not rows.is_finite and allow != "nan inf":
        raise_if_nonfinite(rows.values, column_names, bool(allow), argument_name)
    return rows


def raise_if_nonfinite(
    X: Matrix, column_names: Array | None, allow_nan: bool = False, argument_name: str = "X"
) -> None:
    """Raise `InvalidEntryError` for the first NaN or infinity, if there is one."""
    if invalid_entry := find_first_entry(X, np.isinf if allow_nan else lambda x: ~np.isfinite(x)):
        row, column, value = invalid_entry
        raise InvalidEntryError(
            argument_name,
            "NaN" if np.isnan(value) else "infinity",
            row,
            column,
            None if column_names is None else column_names[column],
            "Drop or fill such values first.",
        )
