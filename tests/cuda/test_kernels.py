"""Every kernel becomes CUDA source that compiles for an H100, with no driver."""

import inspect
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import make_blobs

from lowdim import PCA, TSNE, UMAP

cupy = pytest.importorskip("cupy", reason="CuPy has no build for this platform")

import cuda_compiler  # noqa: E402
import cuda_simulator  # noqa: E402
from cupyx.jit import _cuda_types  # noqa: E402

pytestmark = [
    pytest.mark.xdist_group("cuda"),
    pytest.mark.skipif(not shutil.which(cuda_compiler.COMPILER), reason="No C++ compiler"),
]
# These touch every score or run in every step, and most GPUs are slow at float64.
FLOAT32_KERNELS = {
    "_find_packed_minima",
    "_collect_candidates",
    "_compute_forces",
    "_apply_adam",
    "_compute_attraction",
    "_spread_points",
    "_fill_planes",
    "_multiply_spectra",
    "_interpolate_fields",
}


def use_int64_indices(kind):
    """Return the type that an array has if it is larger than 2 GB."""
    if isinstance(kind, _cuda_types.CArray):
        return _cuda_types.CArray(kind.dtype, kind._ndim, kind._c_contiguous, False)
    return kind


@pytest.fixture(scope="module")
def kernels():
    """The source of the kernels for all the types that fits and transforms give them."""
    with pytest.MonkeyPatch.context() as patch:
        cuda_simulator.install(patch)
        patch.setattr("lowdim.cuda.index._MAX_BRUTE_FORCE_ROWS", 0)
        patch.setattr("lowdim.cuda.index._LIST_SIZE", 8)
        patch.setattr("lowdim.layout.tsne.gradient._MAX_EXACT_ROWS", 0)
        patch.setattr("lowdim.cuda.tsne._PAIRS_PER_NODE", 1)
        X, y = make_blobs(600)
        X[:, 2:] *= 0.01
        X += 1e6 * np.eye(10)[y]
        for fit_dtype in (np.float32, np.float64):
            models = [UMAP(5, n_epochs=4, metric="cosine"), UMAP(5, n_epochs=4), PCA(2)]
            models += [TSNE(n, perplexity=2, max_iter=4) for n in (2, 3)]
            for model in models:
                model.set_params(device="cuda", random_state=0).fit(X.astype(fit_dtype))
                for query_dtype in (np.float32, np.float64):
                    model.transform(X[:20].astype(query_dtype) + 1)
    signatures = set(cuda_simulator.LAUNCHED)
    signatures |= {(f, tuple(map(use_int64_indices, types))) for f, types in signatures}
    return [cuda_compiler.translate_kernel(*signature) for signature in signatures]


def test_every_kernel_is_translated(kernels):
    defined = {
        value.__name__
        for name, module in sys.modules.items()
        if name.startswith("lowdim.cuda.")
        for value in vars(module).values()
        if inspect.isfunction(value) and value.__code__.co_qualname == "kernel.<locals>.run_kernel"
    }
    defined.add("_compute_forces")  # It is built for each objective.
    assert defined > FLOAT32_KERNELS
    assert {kernel.func_name for kernel in kernels} == defined
    for kernel in kernels:
        assert kernel.func_name not in FLOAT32_KERNELS or "double" not in kernel.code


def test_kernels_compile_for_hopper_without_register_spills(kernels):
    from cuda import pathfinder
    from cuda.bindings import nvrtc

    if (cuda_headers := pathfinder.find_nvidia_header_directory("cudart")) is None:
        pytest.skip("CUDA's headers are missing")
    cupy_headers = Path(cupy.__file__).parent / "_core" / "include"
    cccl_headers = [cupy_headers / "cupy" / "_cccl" / name for name in ("thrust", "libcudacxx")]
    include_options = (f"-I{path}" for path in (*cccl_headers, cupy_headers, cuda_headers))
    options = (*kernels[0].options, *include_options)
    headers = [f"cupy/{name}" for name in ("carray.cuh", "atomics.cuh", "math_constants.h")]
    source = "".join(f"#include <{header}>\n" for header in [*headers, "cupy/float16.cuh"])
    for i, kernel in enumerate(kernels):
        source += f"namespace k{i} {{\n{kernel.code}\n}}\n".replace('extern "C"', "")
    options += ("-arch=sm_90", "-ftz=true", "--device-as-default-execution-space", "-Xptxas=-v")
    program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], [])[1]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.decode()
    frames = re.findall(rb"(\d+) bytes stack frame, (\d+) bytes spill", log)
    assert len(frames) >= len(kernels)
    assert set(frames) == {(b"0", b"0")}
