"""A simulated GPU, which runs the code of `lowdim.cuda` unchanged on the CPU.

NumPy implements the few CuPy names that the package uses. The simulator rejects a mix of host and
device arrays, checks calls against CuPy's own signatures, fills new memory with invalid values, and
forbids transfers during graph capture. `cuda_compiler` runs the kernels.
"""

import contextlib
import ctypes
import functools
import inspect
import operator
import sys
from types import SimpleNamespace

import cuda_compiler
import cupy
import numpy as np
from cupyx.jit import _cuda_typerules, _cuda_types
from scipy import fft

from lowdim.cuda import backend, blas, launch, memory  # noqa: F401  (`backend` loads every module.)

LAUNCHED = set()
"""The function and the argument types of each kernel that has run."""
_capture = SimpleNamespace(operations=None)


def _enqueue(operation):
    """Run an operation, or record it if a graph is being captured."""
    if _capture.operations is None:
        operation()
    else:
        _capture.operations.append(operation)


def _require_no_capture():
    assert _capture.operations is None, "This operation cannot be captured in a graph."


def _unwrap(value):
    if isinstance(value, tuple):
        return tuple(map(_unwrap, value))
    if isinstance(value, np.ndarray | list):
        raise TypeError("A host array was passed to the device.")
    return value.values if isinstance(value, Array) else value


def _wrap(function):
    def call(*args, **kwargs):
        with np.errstate(all="ignore"):
            return Array(function(*_unwrap(args), **{k: _unwrap(v) for k, v in kwargs.items()}))

    return call


def _wrap_capturable(function):
    def call(*args, **kwargs):
        output = _wrap(function)(*args, **kwargs)
        if _capture.operations is not None:
            _enqueue(lambda: output.__setitem__(..., _wrap(function)(*args, **kwargs)))
        return output

    return call


class Array:
    __array_ufunc__ = None

    def __init__(self, values):
        self.values = values = np.asarray(values)
        self.shape, self.dtype, self.size = values.shape, values.dtype, values.size
        self.ndim, self.itemsize, self.nbytes = values.ndim, values.itemsize, values.nbytes
        self.data = SimpleNamespace(ptr=values.ctypes.data)

    def __array__(self, *args, **kwargs):
        raise TypeError("A device array was passed to the host.")

    def __len__(self):
        return len(self.values)

    def __dlpack_device__(self):
        return 2, 0

    def __setitem__(self, key, value):
        self.values[_unwrap(key)] = _unwrap(value)

    def get(self, *, out=None):
        _require_no_capture()
        if out is None:
            return self.values.copy()
        assert (out.flags.c_contiguous, out.dtype, out.shape) == (True, self.dtype, self.shape)
        out[...] = self.values
        return out

    def set(self, host):
        _require_no_capture()
        assert (host.dtype, host.shape) == (self.dtype, self.shape)
        assert self.values.flags.c_contiguous
        self.values[...] = host

    T = property(_wrap(np.transpose))
    astype, view = _wrap(np.ndarray.astype), _wrap(np.ndarray.view)
    reshape, copy = _wrap(np.ndarray.reshape), _wrap(np.ndarray.copy)
    __getitem__, __sub__ = _wrap(operator.getitem), _wrap(operator.sub)
    __iadd__, __imul__ = _wrap(operator.iadd), _wrap(operator.imul)
    __matmul__ = _wrap(operator.matmul)


class Stream(contextlib.nullcontext):
    def __init__(self, non_blocking=False):
        super().__init__(self)

    def synchronize(self):
        _require_no_capture()

    def begin_capture(self):
        _capture.operations = []

    def end_capture(self):
        operations, _capture.operations = _capture.operations, None
        return SimpleNamespace(launch=lambda: [operation() for operation in operations])


class Cublas:
    """`gemmEx` for the one form that is used: column-major A^T B, accumulated in float32."""

    def __init__(self):
        self.mode = cupy.cuda.cublas.CUBLAS_DEFAULT_MATH

    def __getattr__(self, name):
        return getattr(cupy.cuda.cublas, name)

    def getMathMode(self, handle):
        return self.mode

    def setMathMode(self, handle, mode):
        self.mode = mode

    def gemmEx(self, handle, transpose_a, transpose_b, m, n, k, alpha, *rest):
        a, b, beta, c, (compute_type, _) = rest[:3], rest[3:6], rest[6], rest[7:10], rest[10:]
        assert (transpose_a, transpose_b) == (self.CUBLAS_OP_T, self.CUBLAS_OP_N)
        assert compute_type == self.CUBLAS_COMPUTE_32F
        assert self.mode & 16, "cuBLAS may add partial sums in float16."
        assert [ctypes.c_float.from_address(x).value for x in (alpha, beta)] == [1, 0]

        def view_matrix(address, data_type, leading_dimension, column_count):
            dtype = np.dtype("f2" if data_type == cupy.cuda.runtime.CUDA_R_16F else "f4")
            size = leading_dimension * column_count * dtype.itemsize
            buffer = (ctypes.c_char * size).from_address(address)
            return np.frombuffer(buffer, dtype).reshape(column_count, leading_dimension)

        left, right = view_matrix(*b, n)[:, :k], view_matrix(*a, m)[:, :k]
        with np.errstate(over="ignore"):
            view_matrix(*c, n)[:, :m] = left.astype(np.float32) @ right.astype(np.float32).T


def _allocate_uninitialized(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(shape, np.nan if dtype.kind in "fc" else 0x77, dtype)


def _check_signatures(module, **functions):
    """Return functions that first check their arguments against those of `module`."""

    def add_check(cupy_function, function):
        signature = inspect.signature(cupy_function)

        def call(*args, **kwargs):
            signature.bind(*args, **kwargs)
            return function(*args, **kwargs)

        return call

    return {
        name: add_check(getattr(module, name), replacement)
        for name, replacement in functions.items()
    }


def _make_namespace():
    numpy_names = ("zeros", "full", "flatnonzero", "searchsorted", "ascontiguousarray")
    pool = SimpleNamespace(get_limit=int, free_bytes=int, used_bytes=int, free_all_blocks=int)
    ffts = {name: _wrap_capturable(getattr(fft, name)) for name in ("rfft2", "irfft2")}
    runtime = SimpleNamespace(
        memGetInfo=lambda: (1 << 32, 1 << 32),
        getDevice=lambda: -1,
        CUDA_R_16F=cupy.cuda.runtime.CUDA_R_16F,
        CUDA_R_32F=cupy.cuda.runtime.CUDA_R_32F,
    )
    return SimpleNamespace(
        **_check_signatures(
            cupy,
            **{name: _wrap(getattr(np, name)) for name in numpy_names},
            empty=_wrap(_allocate_uninitialized),
            argsort=_wrap(functools.partial(np.argsort, kind="stable")),
            asarray=lambda x: x if isinstance(x, Array) else Array(x.copy()),
            get_default_memory_pool=lambda: pool,
        ),
        from_dlpack=lambda x: Array(x.values),
        fft=SimpleNamespace(**_check_signatures(cupy.fft, **ffts)),
        cuda=SimpleNamespace(
            runtime=runtime,
            device=SimpleNamespace(get_cublas_handle=int),
            Device=contextlib.nullcontext,
            Stream=Stream,
            get_current_stream=Stream,
            get_allocator=int,
            using_allocator=contextlib.nullcontext,
        ),
    )


def _get_cuda_type(value):
    if isinstance(value, Array):
        return _cuda_types.CArray(value.dtype, value.ndim, value.values.flags.c_contiguous, True)
    assert isinstance(value, np.generic), f"A kernel cannot take a {type(value)}."
    return _cuda_typerules.get_ctype_from_scalar("cuda", value)


def _launch_kernel(function, block_count, arguments):
    types = tuple(map(_get_cuda_type, arguments))
    LAUNCHED.add((function, types))
    launch_arguments = (function, types, block_count, launch._BLOCK_SIZE, _unwrap(arguments))
    _enqueue(functools.partial(cuda_compiler.run_kernel, *launch_arguments))


def install(monkeypatch):
    """Replace the GPU with the simulator."""
    namespace = _make_namespace()
    for name, module in list(sys.modules.items()):
        if name.startswith("lowdim.cuda.") and hasattr(module, "cp"):
            monkeypatch.setattr(module, "cp", namespace)
    monkeypatch.setattr(launch, "_launch", _launch_kernel)
    monkeypatch.setattr(blas, "cublas", Cublas())
    monkeypatch.setattr(memory, "empty_pinned", _allocate_uninitialized)
