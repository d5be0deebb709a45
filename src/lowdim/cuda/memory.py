"""Device memory: its limits, its release, and transfers to and from the host."""

import functools
from collections.abc import Callable
from typing import Any, cast

import cupy as cp
import numpy as np
from cupyx import empty_pinned
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Matrix
from lowdim._core.input_rows import get_working_dtype
from lowdim._core.memory import format_size
from lowdim._core.threads import run_parallel_blocks
from lowdim.cuda.launch import DeviceArray

# Bytes that a thread passes through pinned memory at once. Smaller blocks spend their time on the
# GIL. Larger ones leave threads idle, and on the host span more than one huge page.
_TRANSFER_BLOCK_SIZE = 1 << 21
# The free memory that CuPy's pool may retain, in scratch arrays. A repeated small fit then
# allocates nothing, and a large one returns its memory to other libraries.
_RETAINED_SCRATCH_COUNT = 2


@functools.cache
def _get_total_memory(device: int) -> int:
    return int(cp.cuda.runtime.memGetInfo()[1])


def get_capacity() -> int:
    """Return the bytes to plan for. The currently free memory must not influence a result."""
    total = _get_total_memory(cp.cuda.runtime.getDevice())
    return int(min(cp.get_default_memory_pool().get_limit() or total, total))


def get_scratch_size() -> int:
    """Return the bytes that one temporary array may take. It is small enough for int32 indices."""
    return min(get_capacity() // 32, 2_000_000_000)


def require_device_memory(size: float, job: str) -> None:
    """Raise `MemoryError` unless the GPU has `size` bytes free."""
    pool = cp.get_default_memory_pool()
    free = cp.cuda.runtime.memGetInfo()[0] + pool.free_bytes()
    if size > (free := min(free, get_capacity() - pool.used_bytes())):
        raise MemoryError(
            f"{job} needs about {format_size(size)} of the GPU's memory, but only "
            f"{format_size(max(free, 0))} is free. Free some, fit a sample and transform the "
            'rest, or use device="cpu".'
        )


def release_cached_memory() -> None:
    """Return the free blocks of CuPy's pool to the driver, unless they are few."""
    pool = cp.get_default_memory_pool()
    if pool.free_bytes() > _RETAINED_SCRATCH_COUNT * get_scratch_size():
        pool.free_all_blocks()


def _transfer_blocks(array: DeviceArray, copy_block: Callable[[slice, Array], None]) -> None:
    """Call `copy_block(rows, pinned_buffer)` for blocks of rows, on all threads.

    One thread's copy in host memory overlaps another's transfer over the bus.
    """
    device, stream = cp.cuda.runtime.getDevice(), cp.cuda.get_current_stream()

    def run_block(start: int, stop: int) -> None:
        with cp.cuda.Device(device), stream:
            buffer = empty_pinned((stop - start, *array.shape[1:]), array.dtype)
            copy_block(slice(start, stop), buffer)

    run_parallel_blocks(
        len(array), max(1, _TRANSFER_BLOCK_SIZE * len(array) // array.nbytes), run_block
    )


def upload(array: Array, dtype: Any = None) -> DeviceArray:
    """Copy an array to the device, in C order."""
    output = cp.empty(array.shape, dtype or array.dtype)

    def copy_block(rows: slice, buffer: Array) -> None:
        buffer[:] = array[rows]
        output[rows].set(buffer)
        cp.cuda.get_current_stream().synchronize()  # Before the buffer is reused.

    if output.nbytes > _TRANSFER_BLOCK_SIZE:
        _transfer_blocks(output, copy_block)
    elif output.size:
        output.set(np.ascontiguousarray(array, output.dtype))
    return output


def download(array: DeviceArray) -> Array:
    """Copy a C-ordered array to the host."""
    if array.nbytes <= _TRANSFER_BLOCK_SIZE:
        return array.get()
    output = np.empty(array.shape, array.dtype)

    def copy_block(rows: slice, buffer: Array) -> None:
        output[rows] = array[rows].get(out=buffer)

    _transfer_blocks(array, copy_block)
    return output


class DeviceMatrix:
    """A matrix on the device, of which host code can read some rows, or all by `np.asarray`.

    A slice stays on the device. `source` is the same matrix on the host, if it may be referenced.
    """

    def __init__(self, array: DeviceArray, source: Array | None = None) -> None:
        self.array, self.source = array, source
        self.shape, self.size, self.dtype = array.shape, array.size, array.dtype

    def as_matrix(self) -> Array:
        """Return `self`, typed as the host array whose shape, slices and rows it imitates."""
        return cast(Array, self)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, rows: Any) -> Any:
        if isinstance(rows, slice):
            return DeviceMatrix(self.array[rows])
        if not np.ndim(rows):
            return self.array[rows].get()
        if not len(rows):
            return np.empty((0, self.shape[1]), self.dtype)
        return download(self.array[upload(rows, np.int32)])

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        values = download(self.array) if self.source is None else self.source
        return np.array(values, dtype, copy=copy)


def adopt_device_array(X: Any) -> DeviceMatrix:
    """Check a CuPy array or a CUDA tensor. It is copied only to change its dtype or order."""
    if hasattr(X, "detach"):
        X = X.detach()
    if "bfloat16" in str(X.dtype):  # NumPy has no such dtype, and float32 holds every value.
        X = X.float() if hasattr(X, "float") else X.astype(np.float32)
    array = cp.asarray(cp.from_dlpack(X))
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"X must be a matrix of real numbers, not {array.dtype} of shape {array.shape}."
        )
    return DeviceMatrix(cp.ascontiguousarray(array, get_working_dtype(array.dtype)))


def to_device(X: Matrix | DeviceMatrix) -> DeviceArray:
    """Return rows on the device, dense and as float32 or float64."""
    if isinstance(X, DeviceMatrix):
        return X.array
    return upload(X.toarray() if isinstance(X, csr_matrix) else X, get_working_dtype(X.dtype))


def get_row_size(X: Matrix | DeviceMatrix) -> int:
    """Return the bytes that a row takes on the device."""
    return int(X.shape[1] * get_working_dtype(X.dtype).itemsize)
