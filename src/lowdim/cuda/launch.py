"""Launch kernels written in Python, which `cupyx.jit` translates to CUDA, and capture CUDA graphs.

The threads of a kernel never synchronize, and communicate only through integer atomics. Their
order therefore cannot change a result, and a CPU can check a kernel by running them sequentially.

In a kernel and among its arguments, a Python float is a float32 and an int is an int32. A variable
keeps the type of its first value. An index is not checked, and a negative one does not wrap.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import cupy as cp
import numpy as np
from cupyx import jit

type DeviceArray = Any
"""A CuPy array."""

# Casts in a kernel. Shapes are 64-bit integers, whose arithmetic is slow on a GPU.
int32: Any = np.int32
float32: Any = np.float32
float64: Any = np.float64

_BLOCK_SIZE = 128  # No kernel shares memory, so small blocks cost nothing and balance the load.
_SCALAR_TYPES: dict[type, Any] = {bool: np.bool_, int: np.int32, float: np.float32}


def check_device() -> None:
    """Raise `RuntimeError` unless a GPU and its driver are available."""
    try:
        cp.cuda.runtime.getDevice()
        cp.cuda.get_current_stream().synchronize()  # Fails in a forked process.
    except RuntimeError as error:
        raise RuntimeError(
            f'device="cuda" needs an NVIDIA GPU and a driver for CUDA 13 ({error}). '
            'Use device="cpu".'
        ) from None


def _wrap_function(function: Callable[..., Any], device: bool) -> Any:
    with warnings.catch_warnings(action="ignore", category=FutureWarning):
        return jit.rawkernel(device=device)(function)


def device_function(function: Callable[..., Any]) -> Any:
    """Make a function callable from kernels. It may be one that Numba compiles as well."""
    return _wrap_function(function, device=True)


def _get_type_key(argument: Any) -> Any:
    """Return the properties of an argument on which `cupyx.jit` specializes a kernel."""
    if isinstance(argument, cp.ndarray):
        return argument.dtype, argument.ndim, argument._c_contiguous, argument._index_32_bits
    return type(argument)


# `cupyx.jit` infers the types again on every launch, which takes 60 microseconds. A launch of the
# compiled function takes under 10.
_compiled: dict[tuple[Any, ...], Any] = {}


def _launch(function: Callable[..., None], block_count: int, arguments: tuple[Any, ...]) -> None:
    shape = (block_count, 1, 1), (_BLOCK_SIZE, 1, 1)
    key = (function, cp.cuda.runtime.getDevice(), *map(_get_type_key, arguments))
    if (compiled := _compiled.get(key)) is not None:
        compiled(*shape, arguments)
        return
    jit_kernel = _wrap_function(function, device=False)
    with warnings.catch_warnings():
        # The translator warns of every decorator, but lowdim's do not change a function's body.
        warnings.filterwarnings("ignore", "Decorator .* in JIT", RuntimeWarning)
        jit_kernel(*shape, arguments)
    [(_compiled[key], _)] = jit_kernel._cache.values()


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """Make a function a kernel, whose first argument is the thread count.

    The last block has surplus threads, which the function must ignore.
    """

    @functools.wraps(function)
    def run_kernel(count: int, *arguments: Any) -> None:
        if count := int(count):
            typed = (
                _SCALAR_TYPES[type(value)](value) if type(value) in _SCALAR_TYPES else value
                for value in (count, *arguments)
            )
            _launch(function, -(-count // _BLOCK_SIZE), tuple(typed))

    return run_kernel


@device_function
def get_thread_index() -> Any:
    """Return the index of this thread in the grid."""
    return int32(jit.grid(1))


class CapturedStep:
    """Repeats a sequence of launches through a CUDA graph.

    `step` must not synchronize, and whatever varies between calls must be in device memory. The
    first call runs it directly, which compiles its kernels and plans its FFTs.
    """

    def __init__(self, step: Callable[[], None]) -> None:
        self._step, self._has_run = step, False
        self._replay: Callable[[], None] | None = None
        self._allocations: list[Any] = []

    def __call__(self) -> None:
        if not self._has_run:
            self._step()
            self._has_run = True
            return
        if self._replay is None:
            try:
                self._replay = self._capture().launch
            except RuntimeError:
                # Another thread invalidates a capture by synchronizing the device or by freeing
                # memory. Nothing has run then, and a fault of the step itself will recur.
                self._replay = self._step
        self._replay()

    def _capture(self) -> Any:
        launch_stream, allocate = cp.cuda.get_current_stream(), cp.cuda.get_allocator()

        def allocate_and_retain(size: int) -> Any:
            """The graph holds raw pointers, so its temporary arrays must outlive the capture."""
            with launch_stream:
                self._allocations.append(allocate(size))
            return self._allocations[-1]

        with (
            cp.cuda.Stream(non_blocking=True) as stream,
            cp.cuda.using_allocator(allocate_and_retain),
        ):
            stream.begin_capture()
            try:
                self._step()
            finally:
                graph = stream.end_capture()
        return graph
