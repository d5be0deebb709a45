import shlex
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import zarr
from helpers import assert_separated, make_blobs
from numpy.testing import assert_allclose

from lowdim import cli

pytestmark = pytest.mark.xdist_group("cluster commands")
X, y = make_blobs(1500)


@pytest.fixture
def run_cli(client, tmp_path, monkeypatch, capsys):
    """Run a command, with CLUSTER replaced by the scheduler's flag, and return its stderr."""
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(X).add_prefix("x").assign(kind=y, part=np.arange(1500) // 400)
    frame.loc[700, "x3"] = np.nan
    frame.to_parquet("parts", partition_cols=["part"])

    def run_cli(command, expected_status=0):
        command = command.replace("CLUSTER", f"--scheduler {client.scheduler.address}")
        exit_status, output = cli.run_command(shlex.split(command)), capsys.readouterr()
        assert exit_status == expected_status, output.err
        return output.err

    return run_cli


@pytest.mark.parametrize("missing", ["drop", "mean"])
def test_distributed_preprocessing_matches_single_machine(run_cli, missing):
    command = f"embed parts --method pca --scale --exclude kind --missing {missing}"
    run_cli(f"{command} -o local.csv")
    run_cli(f"{command} -o out.csv --save m CLUSTER")
    run_cli("transform m parts -o transformed.csv CLUSTER")
    for name in ("out.csv", "transformed.csv"):
        pd.testing.assert_frame_equal(pd.read_csv(name), pd.read_csv("local.csv"), atol=1e-9)


def test_subprocess_without_client_connects_to_scheduler(run_cli, client):
    command = "embed parts --method pca --missing drop"
    run_cli(f"{command} -o local.npy")
    command = f"{command} -o out.npy --scheduler {client.scheduler.address}"
    subprocess.run([sys.executable, "-m", "lowdim.cli", *command.split()], check=True)
    assert_allclose(np.load("out.npy"), np.load("local.npy"), atol=1e-9)


def test_umap_of_npy_and_zarr_with_color_column(run_cli):
    np.save("a.npy", np.column_stack([X, y]).T)
    zarr.create_array("a.zarr", data=np.column_stack([X, y]), chunks=(400, 11))
    run_cli("embed a.npy --transpose --color column11 -o out.csv --html out.html CLUSTER")
    written = pd.read_csv("out.csv")
    assert_allclose(written.column11, y)
    assert_separated(written[["umap1", "umap2"]].to_numpy(), y)
    run_cli("embed a.zarr --exclude column11 --sample 300 --save m -o out.npy CLUSTER")
    run_cli("transform m a.zarr -o transformed.npy --workers 1")
    assert_separated(np.load("out.npy"), y)
    assert_allclose(np.load("transformed.npy"), np.load("out.npy"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("CLUSTER", "parquet: row 301 of column 'x3' is missing"),
        ("CLUSTER --save m", "pass --sample"),
        ("CLUSTER --method tsne", "Fit it to a sample"),
        ("CLUSTER --workers 2", "only one"),
        ("CLUSTER -o out.h5ad", "would hold all the rows"),
        ("--sample 100", "need --scheduler or --workers"),
    ],
)
def test_unsupported_flags_fail(run_cli, flags, message):
    assert message in run_cli(f"embed parts -o out.csv {flags}", 1)
