"""Behavior that requires a separate process: imports, the kernel cache, fork and signals."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from helpers import run_python

import lowdim

FIT_SCRIPT = """
    import numpy as np, lowdim
    from numba.core import event
    X = np.random.default_rng(0).normal(size=(600, 20))
    with event.install_recorder("numba:compile") as compiled:
        model = lowdim.UMAP(random_state=0).fit(X)
        assert np.isfinite(model.transform(X[:5] + 1)).all()
    print(len(compiled.buffer), lowdim.__file__)
"""


@pytest.fixture
def package_copy_env(tmp_path):
    """Put a copy of the package first on the path, and return the environment for that."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(lowdim.__file__).parent, tmp_path / "lowdim", ignore=ignore)
    env = {**os.environ, "PYTHONPATH": str(tmp_path)}
    env.pop("NUMBA_CACHE_DIR", None)
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # The first process loads source, and later bytecode.
    return env


def test_import_does_not_load_large_dependencies(tmp_path):
    loaded = run_python("import sys, lowdim; print(*sys.modules)", tmp_path).split()
    assert not {"numba", "numpy", "sklearn", "matplotlib"} & set(loaded)


def test_embed_does_not_import_slow_modules(tmp_path):
    code = """
        import sys, numpy as np, lowdim.cli
        np.save("X.npy", np.random.default_rng(0).normal(size=(200, 10)))
        assert lowdim.cli.run_command(["embed", "X.npy", "-o", "Y.npy"]) == 0
        print(*sys.modules)
    """
    assert not {"scipy.stats", "matplotlib"} & set(run_python(code, tmp_path).split())


def test_fit_compiles_nothing_after_the_compile_command(tmp_path):
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    code = "import lowdim.cli; print(lowdim.cli.run_command(['compile', '--methods', 'UMAP']))"
    assert run_python(code, tmp_path, env).split() == ["0"]
    assert run_python(FIT_SCRIPT, tmp_path, env).split()[0] == "0"


def test_kernels_recompile_only_after_an_inlined_function_changes(tmp_path, package_copy_env):
    def count_compilations():
        return int(run_python(FIT_SCRIPT, tmp_path, package_copy_env).split()[0])

    assert count_compilations() > 0
    assert count_compilations() == 0
    with (tmp_path / "lowdim" / "layout" / "umap" / "objective.py").open("a") as file:
        file.write("# An edit.\n")
    assert count_compilations() > 0


KERNEL_MODULE = """
import numpy as np
from numba.core import event
from lowdim._core.kernels import kernel

def make_kernel(offset):
    @kernel(writes="")
    def add_offset(values):
        return values[0] + offset
    return add_offset

def count_compilations(cases):
    with event.install_recorder("numba:compile") as recorder:
        kernels = [(make_kernel(offset), offset, dtype) for offset, dtype in cases]
        for add_offset, offset, dtype in 2 * kernels:
            assert add_offset(np.full(1, 3, dtype)) == 3 + offset
    return len(recorder.buffer) // 2
"""


def test_cache_tolerates_concurrent_writers_and_corruption(tmp_path):
    (tmp_path / "example_kernels.py").write_text(KERNEL_MODULE)
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def count_compilations(cases):
        code = f"import example_kernels; print(example_kernels.count_compilations({cases}))"
        return int(run_python(code, tmp_path, env))

    cases = [(offset, dtype) for offset in (1, 2) for dtype in ("f4", "f8", "i4")]
    with ThreadPoolExecutor(2) as pool:  # Both assign the same symbols to different code.
        assert list(pool.map(count_compilations, [cases[:3], cases[3:]])) == [3, 3]
    assert count_compilations(cases) == 0
    paths = sorted((tmp_path / "cache").rglob("*.nbc"))
    contents = [path.read_bytes() for path in paths]
    middle = len(contents[0]) // 2
    zeroed = contents[2][:middle] + bytes(512) + contents[2][middle + 512 :]
    for path, content in zip(paths, [b"", contents[1][:middle], zeroed, contents[4]], strict=False):
        path.write_bytes(content)
    assert count_compilations(cases) == 4
    assert count_compilations(cases) == 0


def test_fit_succeeds_without_a_writable_cache_directory(tmp_path, package_copy_env):
    # Unlike permissions, a file at a directory's path also prevents root from writing.
    for directory in {source.parent for source in tmp_path.rglob("*.py")}:
        (directory / "__pycache__").touch()
    (tmp_path / "file").touch()
    home = str(tmp_path / "file" / "home")
    env = {**package_copy_env, "HOME": home, "XDG_CACHE_HOME": home}
    assert tmp_path.name in run_python(FIT_SCRIPT, tmp_path, env)
    code = "import sys, lowdim.cli; sys.stderr = sys.stdout; lowdim.cli.run_command(['compile'])"
    assert "No kernel cache directory is writable" in run_python(code, tmp_path, env)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is reliable on Linux only")
def test_fit_after_fork(tmp_path):
    code = """
        import multiprocessing, numpy as np, lowdim
        X = np.random.default_rng(0).normal(size=(3000, 10))
        def fit():
            return lowdim.UMAP(n_jobs=2, random_state=0).fit_transform(X)
        expected = fit()
        with multiprocessing.get_context("fork").Pool(1) as pool:
            print(np.array_equal(pool.apply_async(fit).get(90), expected))
    """
    assert run_python(code, tmp_path).split() == ["True"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigint_stops_a_long_fit_and_its_threads(tmp_path):
    code = """
        import os, signal, threading, numpy as np, lowdim
        signal.signal(signal.SIGINT, signal.default_int_handler)
        X = np.random.default_rng(0).normal(size=(20000, 5))
        model = lowdim.UMAP(n_epochs=4, n_jobs=2).fit(X)
        before = model.embedding_
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            model.set_params(n_epochs=5_000_000).fit(X[:, :4])
        except KeyboardInterrupt:
            for thread in set(threading.enumerate()) - {threading.main_thread()}:
                thread.join()
            print(model.embedding_ is before, model.n_features_in_)
    """
    assert run_python(code, tmp_path).split() == ["True", "5"]
