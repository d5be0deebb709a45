import functools
import os
import shutil

import pytest
from sklearn.utils import check_random_state

from lowdim import PCA, TSNE, UMAP
from lowdim.cuda.estimator import load_cuda_backend
from lowdim.graph import eigenvectors
from lowdim.layout.tsne import gradient
from lowdim.manifold import isomap, landmarks, mds
from lowdim.neighbors import kdtree, selection
from lowdim.neighbors.ivf import index


@pytest.fixture(autouse=True)
def seed_global_generator():
    """Seed the generator from which `random_state=None` draws."""
    check_random_state(None).seed(0)


@pytest.fixture(params=["small", "large"])
def small_and_large_paths(request, monkeypatch):
    """Run a test with the default thresholds, and again with the large-data paths forced on."""
    if request.param == "large":
        request.getfixturevalue("large_path")


@pytest.fixture
def large_path(monkeypatch):
    monkeypatch.setattr(gradient, "_MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(gradient, "_MAX_NODES_PER_POINT", 100)
    monkeypatch.setattr(index, "_BRUTE_FORCE_MAX_WORK", 0)
    monkeypatch.setattr(kdtree, "_MIN_ROW_COUNT", 10**9)
    monkeypatch.setattr(eigenvectors, "_MAX_DENSE_NODES", 0)
    monkeypatch.setattr(landmarks, "_DEFAULT_LANDMARK_COUNT", 64)
    monkeypatch.setattr(mds, "_MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(isomap, "_MAX_EXACT_ROWS", 0)
    monkeypatch.setattr(selection, "_NNDESCENT_PAIRS_PER_ROW", 0)


@functools.cache
def get_cuda_skip_reason():
    try:
        load_cuda_backend()
    except (ImportError, RuntimeError) as error:
        return str(error)
    return None


@pytest.fixture
def cuda_backend(monkeypatch):
    """Give `device="cuda"` the GPU, or the simulator if there is none."""
    if get_cuda_skip_reason():
        simulator = pytest.importorskip("cuda_simulator")
        if not shutil.which(simulator.cuda_compiler.COMPILER):
            pytest.skip("The GPU simulator needs a C++ compiler")
        simulator.install(monkeypatch)


@pytest.fixture(params=["cpu", "cuda"])
def device(request, monkeypatch):
    """Run a test with each device as the default. With LOWDIM_SIMULATE_CUDA it needs no GPU."""
    if request.param == "cuda":
        if get_cuda_skip_reason() and not os.environ.get("LOWDIM_SIMULATE_CUDA"):
            pytest.skip(get_cuda_skip_reason())
        request.getfixturevalue("cuda_backend")
        if "large" in request.node.callspec.params.values():
            monkeypatch.setattr("lowdim.cuda.index._MAX_BRUTE_FORCE_ROWS", 0)
            monkeypatch.setattr("lowdim.cuda.index._LIST_SIZE", 64)
            monkeypatch.setattr("lowdim.cuda.tsne._PAIRS_PER_NODE", 4)
    for estimator in (PCA, TSNE, UMAP):
        monkeypatch.setitem(estimator.__init__.__kwdefaults__, "device", request.param)
    return request.param
