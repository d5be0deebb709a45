"""The Numba decorators for all compiled CPU code: `kernel` and `inline_in_kernel`."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, cast

import numba
import numpy as np
from numba.extending import overload

from lowdim._core.kernel_cache import KernelCache, compute_function_digest

# Kernels never allocate. Without reference counts, threads that share an array do not contend.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}


def _make_name_unique(function: Any) -> None:
    """Append a hash of a closure's values to its name, from which Numba derives its symbols.

    Numba distinguishes closures by a per-process counter, which cached code from two processes can
    share.
    """
    if function.__closure__:
        function.__qualname__ += f"_{compute_function_digest(function)[:8]}"


def _make_read_only(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        value = value.view(np.ndarray)
        value.flags.writeable = False
    return tuple(map(_make_read_only, value)) if type(value) is tuple else value


def kernel[**P, R](
    *, writes: str, cache: bool = True, fastmath: bool = False
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function on first use, to run without the GIL.

    `writes` lists, separated by spaces, the array parameters that the function modifies. The others
    are passed read-only, so one specialization serves both writable and memory-mapped input.
    `fastmath` allows sums to be reassociated for vectorization. With `cache`, compiled code is
    stored on disk if a cache directory is writable.
    """

    def compile_kernel(function: Callable[P, R]) -> Callable[P, R]:
        parameters = inspect.signature(function).parameters
        if unknown := sorted(set(writes.split()) - set(parameters)):
            raise TypeError(
                f"writes lists {unknown}, but {function.__name__} has no such parameter."
            )
        write_flags = [name in writes.split() for name in parameters]
        flags = {"reassoc", "contract", "nsz"} if fastmath else False
        dispatcher = numba.njit(nogil=True, fastmath=flags, **_JIT_OPTIONS)(function)
        if cache:
            _make_name_unique(function)
            with contextlib.suppress(RuntimeError):  # Numba found no writable directory.
                dispatcher._cache = KernelCache(function)

        @functools.wraps(function)
        def call_kernel(*args: Any) -> Any:
            pairs = zip(args, write_flags, strict=True)
            return dispatcher(
                *[arg if is_written else _make_read_only(arg) for arg, is_written in pairs]
            )

        return cast(Callable[P, R], call_kernel)

    return compile_kernel


def inline_in_kernel[F: Callable[..., Any]](function: F) -> F:
    """Register a function for inlining in kernels. It remains callable as plain Python.

    A literal integer argument remains a compile-time constant, so loops over it are unrolled.
    """

    def get_implementation(*_: Any) -> F:
        return function

    options = {**_JIT_OPTIONS, "forceinline": True}
    overload(function, jit_options=options, strict=False, prefer_literal=True)(get_implementation)
    return function
