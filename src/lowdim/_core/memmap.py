"""Memory-mapped arrays. A large array derived from a memory map is file-backed too."""

import mmap
import os
import tempfile

import numpy as np
import psutil
from numpy.typing import DTypeLike

from lowdim._core.arrays import Array
from lowdim._core.memory import format_size, require_additional_memory

# Smaller arrays stay in memory: they would save little, and a file costs system calls and I/O.
_MAX_IN_MEMORY_BYTES = 1 << 24
_DISK_DIRECTORY = "/var/tmp"  # For large temporary files on the Linux systems whose /tmp is tmpfs.
_REMEDY = "Set TMPDIR to a directory on a disk with enough free space"


def is_memory_mapped(X: object) -> bool:
    """Return whether `X` is a memory map, or a view of one."""
    while isinstance(X, np.ndarray):
        X = X.base
    return isinstance(X.obj if isinstance(X, memoryview) else X, mmap.mmap)


def _is_in_memory(directory: str) -> bool:
    """Return whether the files in `directory` take memory that the system cannot reclaim."""
    path = os.path.join(os.path.realpath(directory), "")
    file_systems = {
        os.path.join(partition.mountpoint, ""): partition.fstype
        for partition in psutil.disk_partitions(all=True)
    }
    mount_point = max(filter(path.startswith, file_systems), key=len, default="")
    return file_systems.get(mount_point) in ("tmpfs", "ramfs")


def _choose_directory() -> str:
    """Return the system's temporary directory, unless it is the default one and in memory."""
    directory = tempfile.gettempdir()
    is_default = directory == "/tmp" and "TMPDIR" not in os.environ
    if is_default and _is_in_memory(directory) and os.access(_DISK_DIRECTORY, os.W_OK):
        return _DISK_DIRECTORY
    return directory


def allocate_temporary_array(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return zeros. A large array is backed by a temporary file that is deleted with it."""
    size = np.dtype(dtype).itemsize * int(np.prod(shape))
    if size <= _MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    directory = _choose_directory()
    description = f"temporary file of {format_size(size)} in {directory}"
    with tempfile.TemporaryFile(prefix="lowdim-", dir=directory) as file:
        try:
            array = np.memmap(file, dtype, "r+", shape=shape)  # This creates a sparse file.
            if _is_in_memory(directory):
                require_additional_memory(
                    size, f"A {description}, a tmpfs,", f"{_REMEDY}.", array.base
                )
            if hasattr(os, "posix_fallocate"):  # Otherwise a full disk causes SIGBUS later.
                os.posix_fallocate(file.fileno(), 0, size)
        except OSError as error:
            message = f"Cannot write a {description}: {error.strerror}. {_REMEDY}"
            raise OSError(error.errno, message) from None
        return np.asarray(array)


def allocate_like_source(source: object, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an array to be filled, which is file-backed if it is large and `source` is."""
    if is_memory_mapped(source):
        return allocate_temporary_array(shape, dtype)
    return np.empty(shape, dtype)


def estimate_allocation_size(source: object, size: int) -> int:
    """Return the memory that `allocate_like_source` uses for an array of `size` bytes."""
    return 0 if size > _MAX_IN_MEMORY_BYTES and is_memory_mapped(source) else size
