"""Data and checks that several test files share."""

import subprocess
import sys
import textwrap

import numpy as np
from numpy.testing import assert_allclose
from scipy.spatial import KDTree


def make_blobs(n=300, seed=0, columns=10):
    """Return three well-separated clusters, in random order, and their labels."""
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % 3)
    return 10 * np.eye(3, columns)[y] + rng.normal(size=(n, columns)), y


def make_low_rank(n, columns, rank=8, seed=0):
    """Return float32 rows near a curved manifold of dimension `rank`."""
    rng = np.random.default_rng(seed)
    manifold = np.tanh(rng.normal(size=(n, rank)) @ rng.normal(size=(rank, columns)) / 3)
    return (manifold + 0.01 * rng.normal(size=manifold.shape)).astype(np.float32)


def compute_accuracy(reference, reference_labels, queries, query_labels):
    """Return the 1-NN classification accuracy of `queries` against `reference`."""
    return np.mean(reference_labels[KDTree(reference).query(queries)[1]] == query_labels)


def assert_separated(Z, y):
    assert len(Z) == len(y)
    assert np.isfinite(Z).all()
    assert compute_accuracy(Z[::2], y[::2], Z[1::2], y[1::2]) > 0.95


def assert_equal_up_to_sign(actual, expected, tolerance=1e-3):
    signs = np.sign((actual * expected).sum(axis=0))
    assert_allclose(actual * signs, expected, atol=tolerance * np.abs(expected).max())


def run_python(code, cwd, env=None):
    """Run code in a new interpreter, so that a crash or a hang fails one test only."""
    command = [sys.executable, "-c", textwrap.dedent(code)]
    process = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=300)
    assert process.returncode == 0, process.stderr
    return process.stdout
