"""Build the sdist and the wheel into dist/, and test the wheel in a new virtual environment.

The environment is outside the checkout. `make check-install` runs this script and provides uv.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
UV = (sys.executable, "-m", "uv", "--quiet")
# These need no extra, and compile few kernels beyond those of the example workflow.
QUICK_TESTS = (
    "tests/core/test_simd.py",
    "tests/core/test_threads.py",
    "tests/io/tables/test_arrays.py",
    "tests/io/test_atomic.py",
    "tests/io/tables/test_delimited.py",
    "tests/io/tables/test_parquet.py",
    "tests/io/tables/test_workbooks.py",
    "tests/manifold/test_umap.py",
)

LIBRARY_SCRIPT = """
import sys
import numpy as np
from sklearn.datasets import load_digits
import lowdim

assert lowdim.__file__.startswith(sys.prefix), lowdim.__file__
X, y = load_digits(return_X_y=True)
lowdim.save(lowdim.UMAP(random_state=0).fit(X[:1500]), "model")
lowdim.plot.embedding(lowdim.load("model").transform(X[1500:]), y[1500:]).figure.savefig("new.png")
header = ",".join([f"pixel{j}" for j in range(64)] + ["digit"])
np.savetxt("digits.csv", np.column_stack([X, y]), "%d", ",", header=header, comments="")
"""
CLI_ARGUMENTS = "embed digits.csv -o out.csv --plot out.png --color digit --seed 0"
RESULT_CHECK_SCRIPT = """
import platform
import numpy as np
from matplotlib.image import imread
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

embedding = np.loadtxt("out.csv", delimiter=",", skiprows=1, usecols=(1, 2))
score = trustworthiness(load_digits().data, embedding)
assert score > 0.98, score
assert min(imread(name).std() for name in ("new.png", "out.png")) > 0.02, "An image is blank."
print(f"Python {platform.python_version()}: trustworthiness {score:.3f}")
"""


def run_command(*command: str | Path, cwd: Path = ROOT) -> None:
    """Run `command` without PYTHONPATH, which could point at the checkout; exit if it fails."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if subprocess.run(command, cwd=cwd, env=environment).returncode:
        sys.exit(f"Command failed: {' '.join(map(str, command))}")


def build_wheel() -> Path:
    """Build the wheel from the sdist, and check that it has exactly the files of `src/lowdim`."""
    shutil.rmtree(output_directory := ROOT / "dist", ignore_errors=True)
    run_command(*UV, "build", "--python", sys.executable, "--out-dir", output_directory)
    [wheel] = output_directory.glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        packaged = {name for name in archive.namelist() if ".dist-info/" not in name}
    expected = {
        path.relative_to(ROOT / "src").as_posix()
        for path in (ROOT / "src/lowdim").rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    if packaged != expected:
        sys.exit(f"{wheel.name} and src/lowdim differ in {sorted(packaged ^ expected)}.")
    return wheel


def check_wheel(wheel: Path, base_python: str, work_directory: Path) -> None:
    """Run the example workflow with only the required dependencies, and then `QUICK_TESTS`."""
    run_command(*UV, "venv", "--python", base_python, work_directory / "venv")
    python = work_directory / "venv/bin/python"
    run_command(*UV, "pip", "install", "--python", python, wheel)
    run_command(python, "-c", LIBRARY_SCRIPT, cwd=work_directory)
    run_command(python.with_name("lowdim"), *CLI_ARGUMENTS.split(), cwd=work_directory)
    run_command(python, "-c", RESULT_CHECK_SCRIPT, cwd=work_directory)
    run_command(*UV, "pip", "install", "--python", python, "--group", "test")
    run_command(
        python, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-k", "not h5ad", *QUICK_TESTS
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="path of the interpreter on which to install the wheel")
    base_python = parser.parse_args().python
    with tempfile.TemporaryDirectory(prefix="lowdim-install-") as work_directory:
        check_wheel(build_wheel(), base_python, Path(work_directory).resolve())


if __name__ == "__main__":
    main()
