import json
import shlex
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.utils import check_random_state

from lowdim import cli


@pytest.fixture(autouse=True)
def blobs(tmp_path, monkeypatch):
    """Change to a temporary directory that contains three clusters as a.csv and a.npz."""
    monkeypatch.chdir(tmp_path)
    y = np.repeat([0, 1, 2], 20)
    X = np.random.default_rng(0).normal(size=(60, 5)) + 5 * y[:, None]
    np.savez("a.npz", X=X, y=y)
    rows = [f"{i:03},{y[i]}," + ",".join(map(str, row)) for i, row in enumerate(X.tolist())]
    Path("a.csv").write_text("\n".join(["subject,kind,a,b,c,d,e", *rows]))
    return SimpleNamespace(X=X, y=y)


@pytest.fixture
def run_cli(capsys):
    """Run a command, check its exit status, and return the captured output."""

    def run_cli(command, expected_status=0):
        check_random_state(None).seed(0)  # A command without --seed draws its seed from this.
        with warnings.catch_warnings():
            # Python ignores these outside pytest. Imports emit them, depending on the test order.
            for category in (DeprecationWarning, PendingDeprecationWarning, ResourceWarning):
                warnings.simplefilter("ignore", category)
            exit_status = cli.run_command(shlex.split(command))
        output = capsys.readouterr()
        assert exit_status == expected_status, output.err
        return output

    return run_cli


@pytest.fixture
def run_json(run_cli):
    """Run a command with --json, and parse all of its standard output as strict JSON."""
    return lambda command: json.loads(run_cli(f"{command} --json").out, parse_constant=pytest.fail)


@pytest.fixture
def read_files():
    """Return the content of each file in the working directory, by name."""
    return lambda: {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.fixture
def run_failing_command(run_cli, read_files):
    """Run a command that must fail without changing a file, and return its one error line."""

    def run_failing_command(command, expected_status=1):
        original_files = read_files()
        output = run_cli(command, expected_status)
        assert (output.out, read_files()) == ("", original_files)
        errors = [line for line in output.err.splitlines() if line.startswith("Error: ")]
        assert errors == output.err.splitlines()[-1:]
        return errors[0]

    return run_failing_command
