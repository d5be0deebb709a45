"""The documentation's examples run, its links resolve, and its API reference is complete."""

import inspect
import re
import shlex
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest
from helpers import make_blobs

import lowdim
from lowdim import cli

ROOT = Path(__file__).parents[1]
PYTHON_BLOCK_PATTERN = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
# Commands that require a cluster or a GPU are tested in tests/distributed and tests/cuda.
COMMAND_PATTERN = re.compile(r"^lowdim (?!.*--(?:scheduler|device))(.*)", re.MULTILINE)
SHELL_BLOCK_PATTERN = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page",
    [path for path in PAGES if PYTHON_BLOCK_PATTERN.search(path.read_text("utf-8"))],
    ids=lambda path: path.name,
)
def test_python_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    matplotlib.use("agg")
    namespace = {}
    exec("\n".join(PYTHON_BLOCK_PATTERN.findall(page.read_text("utf-8"))), namespace)
    results = {name: getattr(value, "embedding_", value) for name, value in namespace.items()}
    for name, result in results.items():
        if isinstance(result, np.ndarray) and result.dtype.kind == "f":
            assert np.isfinite(result).all(), name
            assert np.ptp(result) > 0, name


@pytest.mark.parametrize(
    "page", ["README.md", "docs/choosing.md", "docs/command-line.md", "docs/words.md"]
)
def test_command_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["cells.csv", "more.csv"]):
        X, y = make_blobs(200, seed)
        table = pd.DataFrame(X).add_prefix("gene").assign(type=np.array(["B", "T", "NK"])[y])
        table.to_csv(name, index=False)
    words = np.random.default_rng(0).integers(60, size=(300, 10))
    np.savetxt("corpus.txt", words, "word%d")
    commands = COMMAND_PATTERN.findall(
        "".join(SHELL_BLOCK_PATTERN.findall((ROOT / page).read_text("utf-8")))
    )
    assert {cli.run_command(shlex.split(command, comments=True)) for command in commands} == {0}


def test_api_reference_lists_every_public_name():
    documented_names = re.findall(
        r":: lowdim\.(\w+)$", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE
    )
    assert sorted([*documented_names, "__version__"]) == sorted(dir(lowdim))


@pytest.mark.parametrize("name", [name for name in dir(lowdim) if name != "__version__"])
def test_public_signatures_can_be_inspected(name):
    """An annotation whose import is under `TYPE_CHECKING` would raise `NameError`."""
    value = getattr(lowdim, name)
    if not inspect.ismodule(value):
        inspect.signature(value)
    for member_name, function in inspect.getmembers(value, inspect.isfunction):
        if not member_name.startswith("_"):
            inspect.signature(function)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve_and_benchmark_tables_are_populated(page):
    text = page.read_text("utf-8")
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []
    assert re.findall(r"<!-- (\S+) -->\n(?!\|)", text) == []
