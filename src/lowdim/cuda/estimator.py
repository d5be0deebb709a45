"""The `device` parameter. This module can be imported without CuPy."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from sklearn.utils.validation import validate_data

from lowdim._core.arrays import Matrix
from lowdim._core.backend import CPU_BACKEND, Backend, is_cpu_active, use_backend
from lowdim._core.estimator import Estimator
from lowdim._core.optional_imports import import_extra
from lowdim._core.validation import check_choice, validate_input

_CUDA_DEVICE_TYPES = (2, 13)  # DLPack's codes for CUDA device memory and for managed memory.


def load_cuda_backend() -> Backend:
    """Return the GPU's backend. Raise `ImportError` or `RuntimeError` if it is unavailable."""
    # Parsing CUDA's headers is most of the time that a kernel takes to compile.
    os.environ.setdefault("CUPY_NVRTC_USE_PCH", "1")
    import_extra("cupy", "cuda")
    from lowdim.cuda import backend, launch

    launch.check_device()
    return backend


@contextmanager
def use_device(estimator: Estimator, stage_name: str | None, is_fit: bool) -> Iterator[str | None]:
    """Implement `Estimator._select_device` for the `device` parameter, which defaults to "cpu".

    A fit requires the GPU that it requests. Other methods fall back to the CPU.
    """
    backend = CPU_BACKEND
    if check_choice("device", vars(estimator).get("device", "cpu"), ("cpu", "cuda")) == "cuda":
        try:
            backend = load_cuda_backend()
        except ImportError, RuntimeError:
            if is_fit:
                raise
            stage_name = stage_name and f"{stage_name}, on the CPU"
    try:
        with use_backend(backend):
            yield stage_name
    finally:
        if backend is not CPU_BACKEND:
            from lowdim.cuda.memory import release_cached_memory

            release_cached_memory()


def validate_device_input(estimator: Estimator, X: Any, reset: bool) -> Matrix:
    """As `validate_input`, inside the execution context. A device array stays on the GPU."""
    if not hasattr(X, "__dlpack_device__") or X.__dlpack_device__()[0] not in _CUDA_DEVICE_TYPES:
        return validate_input(estimator, X, reset=reset, sparse=True)
    if is_cpu_active():
        raise TypeError('X is in GPU memory. Copy it to the host, or use device="cuda".')
    from lowdim.cuda.memory import adopt_device_array

    matrix = adopt_device_array(X).as_matrix()
    validate_data(estimator, matrix, reset=reset, skip_check_array=True)
    return matrix
