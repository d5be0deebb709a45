"""Compile the CUDA source that `cupyx.jit` generates with a C++ compiler, to run on the CPU.

The kernels then have the integer types, divisions and roundings that they have on a GPU. Threads
run sequentially, the last one first, and every index is checked.
"""

import ctypes
import functools
import hashlib
import os
import re
import subprocess
import tempfile
import warnings
from pathlib import Path

import numpy as np
from cupyx.jit import _compile, _cuda_types

COMPILER = os.environ.get("CXX", "g++")
# No standard header is included, since parsing one would take most of the compile time.
_PRELUDE = r"""
#define __device__ static
#define __global__ static
#define CUDART_INF __builtin_inf()
#define CUDART_INF_F __builtin_inff()
#define NAN __builtin_nanf("")
static thread_local struct { unsigned x; } threadIdx, blockIdx, blockDim;
struct float16 {
  _Float16 value;
  float16() = default;
  float16(float x) : value(x) {}
  operator float() const { return value; }
};
namespace STD {
template <class... T> struct tuple {};
template <class H, class... T> struct tuple<H, T...> { H head; tuple<T...> tail; };
template <class A, class B> using pair = tuple<A, B>;
inline tuple<> make_tuple() { return {}; }
template <class H, class... T> tuple<H, T...> make_tuple(H h, T... t) {
  return {h, make_tuple(t...)};
}
template <class A, class B> pair<A, B> make_pair(A a, B b) { return make_tuple(a, b); }
template <int i, class T> auto get(T t) {
  if constexpr (i == 0) return t.head; else return get<i - 1>(t.tail);
}
}
struct IndexError {};
template <class T, int ndim, bool contiguous, bool index32> struct CArray {
  T* data; long long sizes[3], strides[3];
  template <int axis = 0, class I> T& _indexing(I index, long long offset = 0) const {
    if constexpr (axis == ndim) return *(T*)((char*)data + offset);
    else {
      long long i = index.head;
      if (i < 0 || i >= sizes[axis]) throw IndexError();
      return _indexing<axis + 1>(index.tail, offset + i * strides[axis]);
    }
  }
  T& operator[](long long i) const { return _indexing(STD::make_tuple(i)); }
  const long long* shape() const { return sizes; }
  long long size() const { return sizes[0] * sizes[1] * sizes[2]; }
  auto get_shape() const {
    return STD::make_tuple(sizes[0], sizes[1], sizes[2]);
  }
};
template <class T> T atomicAdd(T* p, T x) { T old = *p; *p += x; return old; }
template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return b > a ? b : a; }
template <class T> bool isnan(T x) { return x != x; }
template <class T> T _floor_divide(T a, T b) {
  return b == 0 ? 0 : a / b - ((a < 0) != (b < 0) && a % b != 0);
}
#define UNARY(name) inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
UNARY(sqrt) UNARY(floor) UNARY(exp) UNARY(log)
#define powf __builtin_powf
#define hypot __builtin_hypot
"""
_ENTRY_POINT = """
extern "C" int run(unsigned block_count, unsigned block_size, void** arguments) {{
  blockDim.x = block_size;
  try {{
    for (blockIdx.x = block_count; blockIdx.x--;)
      for (threadIdx.x = block_size; threadIdx.x--;) {name}({arguments});
  }} catch (IndexError) {{ return 1; }}
  return 0;
}}
"""
_FLAGS = ("-std=c++17", "-O2", "-march=native", "-fwrapv", "-fno-strict-aliasing", "-w")


def translate_kernel(function, types):
    """Return a kernel as `cupyx.jit` would pass it to NVRTC."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Decorator .* in JIT", RuntimeWarning)
        attributes = ['extern "C"', "__global__"]
        return _compile.transpile(function, attributes, "cuda", types, _cuda_types.void)


@functools.cache
def compile_kernel(function, types):
    """Return the entry point of a kernel. Libraries are cached in `__pycache__` by their source."""
    kernel = translate_kernel(function, types)
    arguments = ", ".join(f"*({kind}*)arguments[{i}]" for i, kind in enumerate(types))
    body = re.sub(r'#include .*|extern "C"', "", kernel.code)
    source = _PRELUDE + body + _ENTRY_POINT.format(name=kernel.func_name, arguments=arguments)
    digest = hashlib.sha256(source.encode()).hexdigest()[:24]
    library = Path(__file__).parent / "__pycache__" / f"{kernel.func_name}-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as directory:
            output = Path(directory) / library.name
            command = [COMPILER, *_FLAGS, "-shared", "-fPIC", "-x", "c++", "-", "-o", output]
            result = subprocess.run(command, input=source, text=True, capture_output=True)
            assert result.returncode == 0, result.stderr
            output.replace(library)
    return ctypes.CDLL(library).run


def _pack_argument(value):
    if not isinstance(value, np.ndarray):
        return np.array(value)
    padding = [1] * (3 - value.ndim)
    return np.array([value.ctypes.data, *value.shape, *padding, *value.strides, *padding], np.int64)


def run_kernel(function, types, block_count, block_size, values):
    """Run a kernel on NumPy arrays and scalars."""
    packed = [_pack_argument(value) for value in values]
    pointers = (ctypes.c_void_p * len(packed))(*(value.ctypes.data for value in packed))
    if compile_kernel(function, types)(block_count, block_size, pointers):
        raise IndexError(f"An index is out of bounds in the kernel {function.__name__}.")
