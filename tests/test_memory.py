"""`max_memory` bounds the measured peak allocation, and memory maps are not copied into memory."""

import gc
import re
import tracemalloc

import numpy as np
import pytest
from helpers import make_low_rank
from numpy.testing import assert_array_equal
from scipy import sparse

import lowdim
from lowdim._core import memmap, memory

RNG = np.random.default_rng(0)
X_NARROW, X_WIDE = make_low_rank(60_000, 20, rank=6), make_low_rank(30_000, 500, rank=6)
X_NOISE = RNG.normal(size=(20_000, 40)).astype(np.float32)
X_SPARSE = sparse.random(8000, 5000, 0.004, "csr", random_state=RNG)
X_VERY_WIDE = sparse.random(300, 2_000_000, 2e-6, "csr", random_state=RNG)


def measure_peak_memory(job):
    gc.collect()  # So that the collections inside do not depend on earlier tests.
    tracemalloc.start()
    try:
        result = job()
        return result, tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def run_at_minimum_memory_limit(job):
    """Raise `max_memory` to the size in each MemoryError, and check the job's peak against it."""
    limit = 1e6
    while True:
        try:
            job(limit)  # Untraced, since it may compile.
            break
        except MemoryError as error:
            required_bytes = 1e6 * int(re.search(r"needs about (\d+) MB", str(error))[1])
            assert required_bytes > limit
            limit = required_bytes
    result, peak_bytes = measure_peak_memory(lambda: job(limit))
    assert peak_bytes <= limit
    return result, limit


def make_umap_job(X, y=None, **params):
    params = {"n_epochs": 8, "random_state": 0, "n_jobs": 1} | params
    return lambda limit: lowdim.UMAP(max_memory=limit, **params).fit_transform(X, y)


def make_search_job(X, k=15, **params):
    params |= {"random_state": 0, "n_jobs": 1}
    return lambda limit: lowdim.nearest_neighbors(X, k, max_memory=limit, **params).indices


def make_fit_job(name, X, **params):
    params |= {"random_state": 0, "n_jobs": 1}
    return lambda limit: getattr(lowdim, name)(max_memory=limit, **params).fit_transform(X)


JOBS = {
    "UMAP": make_umap_job(X_NARROW),
    "UMAP of noise": make_umap_job(X_NOISE),
    "supervised": make_umap_job(X_NOISE, RNG.integers(5, size=len(X_NOISE))),
    "numeric targets": make_umap_job(X_NOISE, X_NOISE[:, 0], target_metric="l2"),
    "densMAP": make_umap_job(X_NOISE, densmap=True, output_dens=False),
    "many components": make_umap_job(X_NARROW[:20_000], n_components=20, init="pca"),
    "spectral initialization": make_umap_job(X_NOISE, init="spectral"),
    "t-SNE": make_fit_job("TSNE", X_NOISE[:10_000], max_iter=10),
    "PaCMAP": make_fit_job("PaCMAP", X_NOISE, num_iters=(2, 2, 2)),
    "projected LocalMAP": make_fit_job("LocalMAP", X_WIDE, num_iters=(2, 2, 2)),
    "search": make_search_job(X_NARROW),
    "many neighbors": make_search_job(X_NOISE[:8000], 100),
    "NN-descent": make_search_job(X_NOISE[:10_000], metric="chebyshev"),
    "preprocessed rows": make_search_job(X_WIDE[:10_000], metric="correlation"),
    "sparse search": make_search_job(X_SPARSE, metric="cosine"),
    "PCA": make_fit_job("PCA", X_WIDE, n_components=20),
    "PCA of wide rows": make_fit_job("PCA", X_WIDE.T[:, :8000], n_components=20),
    "very wide sparse search": make_search_job(X_VERY_WIDE),
    "very wide sparse UMAP": make_umap_job(X_VERY_WIDE, init="pca"),
    "very wide sparse t-SNE": make_fit_job("TSNE", X_VERY_WIDE, max_iter=10),
    "very wide seuclidean": make_search_job(X_VERY_WIDE[:40], 3, metric="seuclidean"),
    "very wide sparse PCA": make_fit_job("PCA", X_VERY_WIDE, n_components=2),
    "very wide projection": make_fit_job(
        "RandomProjection", X_VERY_WIDE, n_components=2, method="sparse"
    ),
    "very wide Hadamard": make_fit_job(
        "RandomProjection", X_VERY_WIDE[:4], n_components=2, method="hadamard"
    ),
    "unpacked bits": make_search_job(RNG.integers(256, size=(3000, 200)), metric="bit_hamming"),
    "sparse PCA": make_fit_job("PCA", X_SPARSE, n_components=20),
    "projection": make_fit_job("RandomProjection", X_WIDE, n_components=100),
}


@pytest.mark.parametrize("name", JOBS)
def test_peak_memory_is_within_the_reported_requirement(name):
    result, _ = run_at_minimum_memory_limit(JOBS[name])
    if name in ("UMAP", "search", "preprocessed rows"):  # These have optional allocations.
        assert_array_equal(result, JOBS[name](None))


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize(
    "job",
    [make_umap_job, make_search_job, lambda X: make_fit_job("PCA", X, n_components=5)],
    ids=["UMAP", "search", "PCA"],
)
def test_a_memory_map_stays_on_disk_and_gives_the_same_result(job, dtype, tmp_path):
    np.save(tmp_path / "X.npy", rows := X_WIDE.astype(dtype))
    memmap_job = job(np.load(tmp_path / "X.npy", mmap_mode="r+"))
    result, limit = run_at_minimum_memory_limit(memmap_job)
    assert measure_peak_memory(lambda: memmap_job(limit))[1] < X_WIDE.nbytes
    assert_array_equal(result, job(rows)(None))


def test_the_memory_limit_does_not_select_the_search(monkeypatch):
    X = np.random.default_rng(0).integers(40, size=(6000, 3)).astype(np.float32)  # With many ties.
    expected = make_search_job(X)(None)
    monkeypatch.setattr("lowdim.neighbors.vector_transform.try_allocate_optional", lambda *_: None)
    monkeypatch.setattr("lowdim.neighbors.ivf.lists.try_allocate_optional", lambda *_: None)
    assert_array_equal(make_search_job(X)(None), expected)


def test_insufficient_memory_raises_before_input_is_read():
    X = np.broadcast_to(np.float32(np.nan), (10**9, 50))
    with pytest.raises(MemoryError, match=r"about [\d,.]+ GB of memory, but max_memory allows 1.0"):
        lowdim.UMAP(max_memory="1GB").fit(X)


def test_transform_respects_max_memory():
    model = lowdim.UMAP(n_epochs=8, n_jobs=1, random_state=0).fit(X_NARROW[:5000])
    run_at_minimum_memory_limit(
        lambda limit: model.set_params(max_memory=limit).transform(X_NARROW)
    )


@pytest.mark.parametrize(
    ("value", "size"), [("3GB", 3e9), (" 1.5 gib", 1.5 * 2**30), ("500M", 5e8), (2_000_000, 2e6)]
)
def test_parse_size(value, size):
    assert memory.parse_size(value) == size


@pytest.mark.parametrize("value", ["lots", "8", 8, -1, True, np.nan, "3 GB each"])
def test_invalid_max_memory_raises(value):
    with pytest.raises(ValueError, match="max_memory must be a size"):
        lowdim.PCA(max_memory=value).fit(X_NOISE)


def test_full_disk_error_reports_size_and_tmpdir(monkeypatch):
    def raise_disk_full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(memmap.os, "posix_fallocate", raise_disk_full, raising=False)
    with pytest.raises(OSError, match=r"temporary file of 400 MB.*TMPDIR"):
        memmap.allocate_temporary_array((10**6, 100), np.float32)
