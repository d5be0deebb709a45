"""A fitted model does not depend on memory or files that its caller can still change."""

import os
import tempfile
from types import SimpleNamespace

import numpy as np
import pandas as pd
import psutil
import pytest
from helpers import make_blobs
from numpy.testing import assert_array_equal

import lowdim
from lowdim._core import memmap
from lowdim._core.memory import limit_memory
from lowdim._core.ownership import borrow_rows

X, X_NEW = make_blobs(120)[0], make_blobs(20, seed=1)[0]
ESTIMATOR_NAMES = ["UMAP", "TSNE", "PaCMAP", "Isomap", "ClassicalMDS", "SpectralEmbedding"]
ESTIMATOR_NAMES += ["NeighborIndex", "NeighborsTransformer", "KDTree", "RPTree"]
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def compute_output(model):
    return model.query(X_NEW).distances if hasattr(model, "query") else model.transform(X_NEW)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_a_view_of_a_frame_is_copied(name):
    frame = pd.DataFrame(X.copy(), copy=False)
    view = frame.to_numpy()
    assert view.flags.c_contiguous
    assert not view.flags.writeable
    expected = compute_output(model := getattr(lowdim, name)().fit(view))
    frame.iloc[:] = X[::-1] + 1
    assert_array_equal(view, X[::-1] + 1)
    assert_array_equal(compute_output(model), expected)


def test_a_read_only_buffer_is_copied():
    buffer = bytearray(X.tobytes())
    model = lowdim.KDTree().fit(np.frombuffer(memoryview(buffer).toreadonly()).reshape(X.shape))
    expected = compute_output(model)
    buffer[:] = bytes(len(buffer))
    assert_array_equal(compute_output(model), expected)


@pytest.mark.parametrize("mode", ["r", "r+", "c"])
@pytest.mark.parametrize("name", ["UMAP", "NeighborIndex", "KDTree"])
def test_a_memory_map_is_copied_to_a_temporary_file(name, mode, tmp_path, monkeypatch):
    monkeypatch.setattr(memmap, "_MAX_IN_MEMORY_BYTES", 0)
    np.save(path := tmp_path / "rows.npy", X)
    model = getattr(lowdim, name)().fit(np.load(path, mmap_mode=mode))
    expected = compute_output(model)
    np.save(path, X[::-1] + 1)  # The same size: a failure must not end the run with SIGBUS.
    assert_array_equal(compute_output(model), expected)
    assert memmap.is_memory_mapped(
        model._training_rows if name == "KDTree" else model._searcher.values
    )


def test_borrowed_rows_are_not_copied():
    with borrow_rows():
        assert np.shares_memory(lowdim.KDTree().fit(X)._training_rows, X)
    assert not np.shares_memory(lowdim.KDTree().fit(X)._training_rows, X)


def mock_tmpfs(monkeypatch, directory):
    """Report `directory` as a tmpfs on a disk, and make it the temporary directory."""
    partitions = [
        SimpleNamespace(mountpoint=str(directory), fstype="tmpfs"),
        SimpleNamespace(mountpoint="/", fstype="ext4"),
    ]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: partitions)
    monkeypatch.setattr(tempfile, "tempdir", str(directory))


def test_a_copy_in_tmpfs_counts_toward_max_memory(tmp_path, monkeypatch):
    np.save(path := tmp_path / "rows.npy", np.tile(X[:, :1], 50_000).astype(np.float32))
    rows, model = np.load(path, mmap_mode="r"), lowdim.KDTree(leaf_size=200, n_jobs=1)
    mock_tmpfs(monkeypatch, tmp_path)
    with limit_memory(rows.nbytes), pytest.raises(MemoryError, match=r"tmpfs.*Set TMPDIR"):
        model.fit(rows)
    (disk_directory := tmp_path.with_name(f"{tmp_path.name}-disk")).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(disk_directory))
    with limit_memory(rows.nbytes):
        assert memmap.is_memory_mapped(model.fit(rows)._training_rows)


def test_a_default_temporary_directory_in_tmpfs_is_avoided(tmp_path, monkeypatch):
    mock_tmpfs(monkeypatch, os.path.realpath("/tmp"))
    monkeypatch.setattr(tempfile, "tempdir", "/tmp")
    monkeypatch.setattr(memmap, "_DISK_DIRECTORY", str(tmp_path))
    monkeypatch.delenv("TMPDIR", raising=False)
    assert memmap._choose_directory() == str(tmp_path)
    monkeypatch.setenv("TMPDIR", "/tmp")
    assert memmap._choose_directory() == "/tmp"
