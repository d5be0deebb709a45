"""PCA's passes over dense rows, in float64. Rows that are not on the GPU stream through it."""

from collections.abc import Callable, Iterator
from typing import Any

import cupy as cp
import numpy as np
from numpy.typing import DTypeLike

from lowdim._core.arrays import Array, Doubles, Matrix
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.progress import pause_progress, report_progress
from lowdim.cuda.launch import DeviceArray, get_thread_index, int32, kernel
from lowdim.cuda.memory import (
    DeviceMatrix,
    get_capacity,
    get_row_size,
    get_scratch_size,
    require_device_memory,
    to_device,
    upload,
)

_ROWS_PER_THREAD = 512  # Fewer add partial sums to download; more leave the GPU idle.


def _iter_blocks(count: int, column_count: int) -> Iterator[slice]:
    """Split rows of `column_count` float64 values into blocks that fit in a scratch array."""
    size = max(1, get_scratch_size() // (8 * column_count))
    for first in range(0, count, size):
        yield slice(first, first + size)
        report_progress(min(1, (first + size) / count))


def prepare_for_passes(X: Matrix) -> Matrix:
    """Upload the rows if they take at most half of the device memory."""
    size, job = X.shape[0] * get_row_size(X), "PCA of {:,} x {:,} values".format(*X.shape)
    needs_upload = not isinstance(X, DeviceMatrix) and size <= get_capacity() // 2
    require_device_memory(size * needs_upload + 4 * min(get_scratch_size(), 2 * size), job)
    return DeviceMatrix(to_device(X)).as_matrix() if needs_upload else X


@kernel
def _sum_powers(
    count: int, rows: DeviceArray, origin: DeviceArray, scale: Any, output: DeviceArray
) -> None:
    t = get_thread_index()
    if t < count:
        chunk, c = t // int32(rows.shape[1]), t % int32(rows.shape[1])
        sums, squares = np.float64(0), np.float64(0)
        for i in range(
            chunk * _ROWS_PER_THREAD,
            min(chunk * _ROWS_PER_THREAD + _ROWS_PER_THREAD, int32(len(rows))),
        ):
            offset = (rows[i, c] - origin[c]) * scale
            sums, squares = sums + offset, squares + offset * offset
        output[chunk, 0, c], output[chunk, 1, c] = sums, squares


def compute_power_sums(X: Matrix, origin: Doubles, scale: float) -> Doubles:
    """Implement `Backend.compute_power_sums`."""
    total, center = np.zeros((2, X.shape[1])), upload(origin)
    for block in _iter_blocks(*X.shape):
        rows = to_device(X[block])
        output = cp.empty((-(-len(rows) // _ROWS_PER_THREAD), *total.shape), np.float64)
        _sum_powers(output.size // 2, rows, center, np.float64(scale), output)
        total += output.get().sum(axis=0)
    return total


@kernel
def _project_rows(
    count: int, rows: DeviceArray, center: DeviceArray, right: DeviceArray, output: DeviceArray
) -> None:
    """cuBLAS would round a row differently in another batch."""
    t = get_thread_index()
    if t < count:
        i, axis, total = t // int32(output.shape[1]), t % int32(output.shape[1]), np.float64(0)
        for c in range(int32(rows.shape[1])):
            total += (rows[i, c] - center[c]) * right[c, axis]
        output[i, axis] = total


def multiply_dense(
    X: Matrix,
    right: Array,
    center: Doubles | None = None,
    is_center_small: bool = False,
    offset: Array | None = None,
) -> Array:
    """Implement `Backend.multiply_dense`, for dense rows."""
    result = np.empty((X.shape[0], right.shape[1]), get_working_dtype(X.dtype))
    origin = upload(np.zeros(len(right)) if center is None else center)
    axes = upload(right, np.float64)
    for block in _iter_blocks(X.shape[0], max(right.shape)):
        output = cp.empty(result[block].shape, result.dtype)
        _project_rows(output.size, to_device(X[block]), origin, axes, output)
        output.get(out=result[block])
    if offset is not None:
        result += offset
    return result


class CenteredMatrix:
    """Implement `Backend.CenteredMatrix`, for dense rows and always in float64."""

    exact_scatter = None  # Integer products would be no faster than float64.

    def __init__(
        self, X: Matrix, mean: Doubles, scale: float, dtype: DTypeLike, is_transposed: bool = False
    ) -> None:
        self.X, self.mean, self.inverse_scale, self.is_transposed = (
            X,
            upload(mean),
            1 / scale,
            is_transposed,
        )
        self.row_count, self.column_count = X.shape[::-1] if is_transposed else X.shape

    def _iter_centered_blocks(self) -> Iterator[tuple[slice, DeviceArray]]:
        X = self.X
        for block in _iter_blocks(self.row_count, self.column_count):
            if self.is_transposed:
                submatrix = (
                    X.array[:, block] if isinstance(X, DeviceMatrix) else to_device(X[:, block])
                )
                centered = (submatrix - self.mean[block]).T
            else:
                centered = to_device(X[block]) - self.mean
            centered *= self.inverse_scale
            yield block, centered

    def _sum_terms(
        self, axis_count: int, column_count: int, compute_term: Callable[[DeviceArray], DeviceArray]
    ) -> Doubles:
        require_device_memory(
            16 * axis_count * column_count, f"A scatter of {axis_count:,} x {column_count:,} values"
        )
        total = cp.zeros((axis_count, column_count), np.float64)
        for _, centered in self._iter_centered_blocks():
            total += compute_term(centered)
        return total.get()

    def multiply(self, right: Array) -> Array:
        output, matrix = np.empty((self.row_count, right.shape[1])), upload(right, np.float64)
        for block, centered in self._iter_centered_blocks():
            output[block] = (centered @ matrix).get()
        return output

    def multiply_scatter(self, right: Doubles) -> Doubles:
        matrix = upload(right)
        with pause_progress():
            return self._sum_terms(
                self.column_count, right.shape[1], lambda centered: centered.T @ (centered @ matrix)
            )

    def compute_scatter(self, basis: Doubles | None = None) -> Doubles:
        matrix = None if basis is None else upload(basis)

        def compute_term(centered: DeviceArray) -> DeviceArray:
            centered = centered if matrix is None else centered @ matrix
            return centered.T @ centered

        axis_count = self.column_count if basis is None else basis.shape[1]
        return self._sum_terms(axis_count, axis_count, compute_term)
