"""The GPU's stages against independent references: on a GPU, or else on the simulator."""

import pickle
import re
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import assert_separated, compute_accuracy, make_blobs, make_low_rank, run_python
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn import decomposition
from sklearn.datasets import load_digits
from sklearn.manifold import trustworthiness

import lowdim
from lowdim import PCA, TSNE, UMAP, NeighborIndex, _cpu_backend, nearest_neighbors
from lowdim._core.backend import use_backend
from lowdim.cuda.estimator import load_cuda_backend
from lowdim.graph.fuzzy import compute_fuzzy_union, compute_local_memberships
from lowdim.graph.perplexity import compute_conditional_probabilities
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule
from lowdim.layout.tsne import gradient, optimizer
from lowdim.layout.umap.objective import SOFTENING, compute_attraction, compute_repulsion

pytest.importorskip("cupy", reason="CuPy has no build for this platform")

from lowdim.cuda import backend, blas, index, ivf_scan, linear, memory, search

# One worker runs them all, and so compiles each kernel once.
pytestmark = [pytest.mark.usefixtures("cuda_backend"), pytest.mark.xdist_group("cuda")]
DIGITS, LABELS = load_digits(return_X_y=True)
DIGITS = DIGITS.astype(np.float32)
GPU_OPTIONS = {"device": "cuda", "random_state": 0}


@pytest.fixture
def small_device(monkeypatch):
    """Plan for 3 MB, so that rows stream, and every stage runs in many blocks."""
    for module in (memory, index, linear):
        monkeypatch.setattr(module, "get_capacity", lambda: 3 << 20)
    for module in (search, linear):
        monkeypatch.setattr(module, "require_device_memory", lambda *_: None)
    monkeypatch.setattr(memory, "_TRANSFER_BLOCK_SIZE", 1 << 12)


@pytest.fixture
def inverted_lists(monkeypatch):
    monkeypatch.setattr(index, "_MAX_BRUTE_FORCE_ROWS", 0)
    monkeypatch.setattr(index, "_LIST_SIZE", 64)
    monkeypatch.setattr(index, "_TUNING_SAMPLE_SIZE", 256)


@pytest.fixture
def query_counts(monkeypatch):
    """The number of queries in each pass of each scan, by the precision of its products."""
    counts, run = {}, ivf_scan.Scanner._run_pass

    def count_queries(self, queries, dtype, *arguments):
        counts[dtype] = counts.get(dtype, 0) + len(queries)
        return run(self, queries, dtype, *arguments)

    monkeypatch.setattr(ivf_scan.Scanner, "_run_pass", count_queries)
    return counts


def compute_recall(neighbors, queries, X, metric="euclidean"):
    """Check that the distances are exact, and return the fraction of true neighbors."""
    true_distances = cdist(queries, X, metric)
    actual = np.take_along_axis(true_distances, neighbors.indices, axis=1)
    assert_allclose(neighbors.distances, actual, rtol=1e-6, atol=1e-12)
    assert (np.diff(np.sort(neighbors.indices)) > 0).all()
    return (
        actual <= np.sort(true_distances)[:, actual.shape[1] - 1, None] * (1 + 1e-9) + 1e-14
    ).mean()


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "correlation"])
def test_float16_pass_is_exact_for_ordinary_rows(metric, query_counts):
    X = make_low_rank(1100, 50) + 5
    model = NeighborIndex(metric=metric, **GPU_OPTIONS).fit(X[:1000])
    assert compute_recall(model.query(), X[:1000], X[:1000], metric) == 1
    assert compute_recall(model.query(X[1000:]), X[1000:], X[:1000], metric) == 1
    assert query_counts[np.float16] == 1100
    assert query_counts.get(np.float32, 0) < 110


@pytest.mark.parametrize(("separation", "last_dtype"), [(400, np.float32), (1e6, None)])
def test_distant_tight_clusters_need_higher_precision(separation, last_dtype, query_counts):
    X, y = make_blobs(450)
    X = (X + separation * np.eye(10)[y]).astype(np.float32)
    assert compute_recall(nearest_neighbors(X, **GPU_OPTIONS), X, X) == 1
    assert list(query_counts)[-1] == last_dtype


def test_violation_of_the_error_bound_is_detected(monkeypatch):
    X = make_low_rank(600, 50)

    def multiply_imprecisely(left, right, tiles, output):
        blas.multiply_tiles(left, right, tiles, output)
        if output.dtype == np.float16:
            errors = np.random.default_rng(0).uniform(0.5, 1.05, output.shape)
            output.set(output.get() * errors.astype(np.float16))

    monkeypatch.setattr(ivf_scan, "multiply_tiles", multiply_imprecisely)
    assert compute_recall(nearest_neighbors(X, **GPU_OPTIONS), X, X) == 1


def test_outliers_duplicates_and_zero_rows():
    X = make_low_rank(300, 12)
    X[0], X[1:3], X[3], X[4:8] = 1e30, 0.0, -0.0, X[8]
    assert compute_recall(nearest_neighbors(X, **GPU_OPTIONS), X, X) == 1
    cosine_neighbors = nearest_neighbors(X, metric="cosine", **GPU_OPTIONS)
    assert_allclose(
        cosine_neighbors.distances, nearest_neighbors(X, metric="cosine").distances, atol=1e-6
    )
    assert len(NeighborIndex(**GPU_OPTIONS).fit(X)._searcher.ids) == 294


def test_ties_give_equal_in_degrees():
    neighbors = nearest_neighbors(np.eye(100, dtype=np.float32), 6, **GPU_OPTIONS)
    assert_array_equal(np.bincount(neighbors.indices.ravel()), 6)


@pytest.mark.parametrize("seed", range(12))
def test_search_is_exact_for_random_shapes_and_ties(seed):
    rng = np.random.default_rng(seed)
    row_count, column_count = int(2 * 1000 ** rng.random()), int(100 ** rng.random())
    k = int(rng.integers(1, min(row_count, 100) + 1))
    X = rng.normal(size=(row_count + 9, column_count)) * 10.0 ** rng.integers(-3, 4)
    X = np.sign(X) if seed % 3 == 0 else X.astype(np.float32 if seed % 2 else np.float64)
    model = NeighborIndex(k, **GPU_OPTIONS).fit(X[9:])
    assert compute_recall(model.query(), X[9:], X[9:]) == 1
    assert compute_recall(model.query(X[:9]), X[:9], X[9:]) == 1


def test_inverted_lists_find_near_duplicates_for_any_tile_size(
    inverted_lists, query_counts, monkeypatch
):
    X = make_low_rank(3000, 20, rank=3)
    X[:200] = X[0] + 1e-5 * np.random.default_rng(0).normal(size=(200, 20))
    model = NeighborIndex(recall=0.97, **GPU_OPTIONS)
    expected = model.fit(X).query()
    assert model._searcher.index.n_probe is not None
    assert query_counts[None] >= 200
    assert (
        compute_recall(
            SimpleNamespace(indices=expected.indices[:200], distances=expected.distances[:200]),
            X[:200],
            X,
        )
        > 0.9
    )
    monkeypatch.setattr(ivf_scan, "get_scratch_size", lambda: 1 << 19)
    # Only the tiles limit a batch.
    monkeypatch.setattr(ivf_scan, "get_candidate_capacity", lambda k: 1)
    assert_array_equal(model.fit(X).query().indices, expected.indices)


def test_ivf_meets_the_recall_target_with_few_probes(inverted_lists):
    X = make_low_rank(3300, 20, rank=3)
    model = NeighborIndex(recall=0.97, **GPU_OPTIONS).fit(X[:3000])
    assert model._searcher.index.n_probe < 12
    indexed, new = model.query(), model.query(X[3000:])
    assert (
        0.97
        < compute_recall(indexed, X[:3000], X[:3000])
        == pytest.approx(indexed.recall, abs=0.015)
    )
    assert compute_recall(new, X[3000:], X[:3000]) == 1
    assert_array_equal(model.query(X[3007:3008]).indices, new.indices[7:8])


def test_rows_beyond_device_memory_are_sharded(small_device):
    X = make_low_rank(1000, 200)
    model = NeighborIndex(**GPU_OPTIONS).fit(X[:900])
    assert model._searcher.index.shard_size == 450
    assert compute_recall(model.query(), X[:900], X[:900]) == 1
    assert compute_recall(model.query(X[900:]), X[900:], X[:900]) == 1


def make_incomplete_neighbors():
    neighbors = nearest_neighbors(DIGITS[:300], 15)
    indices, distances = neighbors.indices[:, 1:].copy(), neighbors.distances[:, 1:].copy()
    distances[:20, :3], distances[20:30] = 0, distances[20:30] - 100
    indices[30:40, 9:], distances[30:40, 9:] = -1, np.inf
    indices[40], distances[40] = -1, np.inf
    return indices, distances


@pytest.mark.parametrize("connectivity", [0, 1, 2.5, 40])
def test_memberships_match_the_cpu(connectivity):
    distances = make_incomplete_neighbors()[1]
    actual, expected = (
        f(distances, connectivity)
        for f in (backend.compute_local_memberships, compute_local_memberships)
    )
    assert_allclose(actual[0], expected[0], atol=1e-3)
    for actual_part, expected_part in zip(actual[1:], expected[1:], strict=True):
        assert_allclose(np.delete(actual_part, 40), np.delete(expected_part, 40), rtol=1e-2)


def test_probabilities_match_the_cpu():
    distances = make_incomplete_neighbors()[1]
    expected = compute_conditional_probabilities(distances, 5)
    assert_allclose(backend.compute_conditional_probabilities(distances, 5), expected, atol=2e-3)


@pytest.mark.parametrize("mix", [0, 0.3, 1])
def test_fuzzy_union_matches_its_formula(mix):
    indices, distances = make_incomplete_neighbors()
    weights, a = compute_local_memberships(distances)[0], np.zeros((300, 301))
    np.put_along_axis(a, indices, weights, axis=1)
    a = a[:, :300]
    with use_backend(load_cuda_backend()):
        graph = compute_fuzzy_union(indices, weights, mix)
    assert_allclose(
        graph.toarray(), mix * (1 - (1 - a) * (1 - a.T)) + (1 - mix) * a * a.T, atol=1e-6
    )
    assert graph.data.all()
    assert (graph != graph.T).nnz == 0


def test_expanded_graph_matches_the_cpu():
    X = make_low_rank(300, 10)[np.arange(340) % 300]
    actual, expected = (UMAP(n_epochs=0, device=device).fit(X).graph_ for device in ("cuda", "cpu"))
    assert actual.has_canonical_format
    assert abs(actual - expected).max() < 1e-3


@pytest.mark.parametrize("components", [1, 2, 5])
def test_umap_step_follows_the_gradient(components):
    rng, b, repulsion_weight = np.random.default_rng(0), 0.9, 4.0
    points, graph = rng.normal(size=(40, components)), sparse.random(40, 40, 0.3, "csr", "f4", rng)
    s = cdist(points, points, "sqeuclidean") + SOFTENING
    q, w = 1 / (1 + s**b), graph.toarray()
    slopes = -w * (1 - q) / s + repulsion_weight * w.sum(axis=1, keepdims=True) / 40 * q / s
    force = slopes.sum(axis=1)[:, None] * points - slopes @ points
    objective = Objective(
        (Attraction(graph, compute_attraction, b),),
        Repulsion(compute_repulsion, 100_000, b, repulsion_weight, scales_with_degree=True),
        Schedule(1, 0.1),
    )
    displacements = backend.run_optimizer(objective, points, 0, (), int)[0] - points
    expected = 0.1 * force / np.linalg.norm(force, axis=1, keepdims=True)
    assert np.quantile(np.abs(displacements - expected).max(axis=1), 0.9) < 0.005


@pytest.mark.parametrize("size", [1e-4, 4])
@pytest.mark.parametrize(("components", "error"), [(1, 0.002), (2, 0.005), (3, 1e-4)])
def test_tsne_forces_match_the_gradient(components, error, size, monkeypatch):
    monkeypatch.setattr(gradient, "_MAX_EXACT_ROWS", 0)
    monkeypatch.setattr("lowdim.cuda.tsne._PAIRS_PER_NODE", 1)
    rng, row_count = np.random.default_rng(0), 900
    points = size * rng.normal(size=(row_count, components))
    graph = sparse.random(row_count, row_count, 0.01, "csr", np.float32, rng)
    tsne_optimizer = backend.TsneOptimizer(
        graph, points, optimizer.TsneOptions((1, 1), (1, 1), (1, 1))
    )
    tsne_optimizer.start_stage(0)
    q = 1 / (1 + cdist(points, points, "sqeuclidean"))
    assert tsne_optimizer.compute_forces() == pytest.approx(q.sum() - row_count, rel=error / 2)
    assert components == 3 or tsne_optimizer.mesh is not None
    for actual, weights, limit in [
        (tsne_optimizer.attraction.get().sum(axis=1), -graph.toarray() * q, 1e-4),
        (tsne_optimizer.repulsion.get(), q**2, error),
    ]:
        expected = weights.sum(axis=1)[:, None] * points - weights @ points
        assert np.linalg.norm(actual[:, :components] - expected) < limit * np.linalg.norm(expected)


def test_small_clusters_exert_no_net_force_on_themselves(monkeypatch):
    """Such a force would align them with the mesh, in stripes."""
    monkeypatch.setattr(gradient, "_MAX_EXACT_ROWS", 0)
    monkeypatch.setattr("lowdim.cuda.tsne._PAIRS_PER_NODE", 0)
    rng = np.random.default_rng(0)
    points = np.repeat(rng.uniform(0, 35, (12, 2)), 25, axis=0) + 0.05 * rng.normal(size=(300, 2))
    graph = sparse.identity(300, np.float32, "csr")
    tsne_optimizer = backend.TsneOptimizer(
        graph, points, optimizer.TsneOptions((1, 1), (1, 1), (1, 1))
    )
    tsne_optimizer.start_stage(0)
    tsne_optimizer.compute_forces()
    weights = (1 + cdist(points, points, "sqeuclidean")) ** -2
    expected = (weights.sum(axis=1)[:, None] * points - weights @ points).reshape(12, 25, 2)
    actual = tsne_optimizer.repulsion.get().reshape(12, 25, 2)
    assert tsne_optimizer.mesh is not None
    assert_allclose(actual.sum(axis=1), expected.sum(axis=1), rtol=0.02, atol=0.005)


@pytest.mark.parametrize(
    "model", [UMAP(n_epochs=100), UMAP(n_epochs=60, n_components=5), TSNE(max_iter=200)], ids=str
)
def test_fit_quality_matches_the_cpu(model):
    X, new = DIGITS[:1200:2], DIGITS[1:1200:2]
    expected = pickle.loads(pickle.dumps(model.set_params(device="cpu", random_state=0).fit(X)))
    Z = model.set_params(device="cuda").fit_transform(X)
    assert trustworthiness(X, Z) > trustworthiness(X, expected.embedding_) - 0.005
    transformed = model.transform(new)
    assert compute_accuracy(Z, LABELS[:1200:2], transformed, LABELS[1:1200:2]) > 0.93
    assert_array_equal(model.transform(np.vstack([new[7], X[3]])), [transformed[7], Z[3]])
    assert_array_equal(pickle.loads(pickle.dumps(model)).transform(new), transformed)
    if isinstance(model, TSNE):
        assert model.kl_divergence_ == pytest.approx(expected.kl_divergence_, rel=0.05)


def test_seed_fixes_a_supervised_ivf_fit_with_snapshots(inverted_lists, monkeypatch):
    monkeypatch.setattr("lowdim.manifold.initialization._MAX_UNCLUSTERED_NODES", 0)
    X, y = make_blobs(900)
    first, second = (
        UMAP(n_epochs=[10, 40], n_jobs=row_count, **GPU_OPTIONS).fit(X.astype(np.float32), y)
        for row_count in (1, 3)
    )
    assert_separated(first.embedding_, y)
    assert_array_equal(first.embedding_list_, second.embedding_list_)
    assert not np.array_equal(*first.embedding_list_)


@pytest.mark.parametrize(
    "model", [UMAP(n_epochs=20, **GPU_OPTIONS), PCA(3, **GPU_OPTIONS)], ids=["UMAP", "PCA"]
)
def test_device_input_stays_on_the_device_and_gives_the_same_result(model, monkeypatch):
    X, new = DIGITS[:300], DIGITS[290:320]
    expected = model.fit_transform(X), model.transform(new)
    monkeypatch.delattr(memory.DeviceMatrix, "__array__")
    assert_array_equal(model.fit_transform(memory.upload(X.astype(np.uint8))), expected[0])
    model.fit(device_rows := memory.upload(X))
    device_rows.set(np.zeros_like(X))
    assert_array_equal(model.transform(memory.upload(new)), expected[1])
    with pytest.raises(ValueError, match="10 features"):
        model.transform(memory.upload(new[:, :10]))
    with pytest.raises(TypeError, match="X is in GPU memory"):
        model.set_params(device="cpu").fit(device_rows)


@pytest.mark.parametrize("model", [UMAP(n_epochs=0, **GPU_OPTIONS), PCA(3, **GPU_OPTIONS)], ids=str)
def test_a_missing_value_is_located(model):
    X = DIGITS[:50].copy()
    model.fit(X)
    X[17, 3] = np.inf
    for method in (model.fit, model.transform):
        with pytest.raises(ValueError, match="infinity at row 17, column 3"):
            method(memory.upload(X))


@pytest.mark.parametrize(
    ("model", "convert", "stage_name"),
    [
        (UMAP(n_epochs=30, metric="manhattan"), memory.upload, "Searching by this metric"),
        (UMAP(n_epochs=30), sparse.csr_matrix, "Searching sparse rows"),
        (UMAP(n_epochs=30, densmap=True), np.array, "This objective"),
        (TSNE(max_iter=100, method="barnes_hut"), np.array, "Barnes-Hut"),
        (PCA(2), sparse.csr_matrix, "Sparse rows"),
        (PCA(2, svd_solver="randomized"), memory.upload, "The randomized solver"),
    ],
)
def test_unsupported_stage_falls_back_to_the_cpu_and_is_reported(
    model, convert, stage_name, capsys
):
    X, y = make_blobs(150)
    Z = model.set_params(verbose=True, **GPU_OPTIONS).fit_transform(convert(X.astype(np.float32)))
    assert_separated(Z, y)
    assert f"{stage_name}, on the CPU" in capsys.readouterr().err


@pytest.mark.parametrize("shape", [(4000, 120), (120, 4000), (200, 60)])
@pytest.mark.parametrize("solver", ["full", "arpack"])
def test_pca_matches_scikit_learn_when_streamed_and_when_not(shape, solver, small_device):
    X = make_low_rank(*shape) + 100
    actual = PCA(5, svd_solver=solver, **GPU_OPTIONS).fit(X)
    expected = decomposition.PCA(5, svd_solver="full").fit(X.astype(float))
    assert_allclose(actual.singular_values_, expected.singular_values_, rtol=1e-6)
    assert_allclose(Z := actual.transform(X), expected.transform(X), atol=1e-3)
    assert_allclose(actual.inverse_transform(Z), expected.inverse_transform(Z), atol=1e-3)


@pytest.mark.parametrize("model", [UMAP(n_epochs=8), TSNE(max_iter=8), PCA(2)], ids=str)
def test_fit_calls_no_cpu_stage(model, monkeypatch):
    for name in _cpu_backend.__all__:
        module = sys.modules[getattr(_cpu_backend, name).__module__]
        monkeypatch.setattr(module, name, lambda *_, name=name: pytest.fail(f"{name} was called"))
    assert np.isfinite(model.set_params(**GPU_OPTIONS).fit_transform(DIGITS[:200])).all()


def test_bfloat16_tensors_are_converted():
    class Tensor:
        """Mimics a bfloat16 tensor of PyTorch, which DLPack cannot pass to NumPy's dtypes."""

        dtype = "torch.bfloat16"

        def __dlpack_device__(self):
            return 2, 0

        def float(self):
            return memory.upload(DIGITS[:100])

    model = PCA(3, **GPU_OPTIONS)
    assert_array_equal(model.fit_transform(Tensor()), model.fit_transform(DIGITS[:100]))


def test_free_blocks_are_released_after_a_large_job(monkeypatch):
    releases = []
    pool = SimpleNamespace(
        get_limit=int, used_bytes=int, free_all_blocks=lambda: releases.append(1)
    )
    monkeypatch.setattr(memory.cp, "get_default_memory_pool", lambda: pool)
    for free_size, expected_count in [(1 << 20, 0), (36 << 30, 1)]:
        pool.free_bytes = lambda size=free_size: size
        PCA(2, **GPU_OPTIONS).fit(DIGITS[:100])
        assert len(releases) == expected_count


def test_an_invalidated_capture_falls_back_to_direct_launches(monkeypatch):
    model = UMAP(n_epochs=20, **GPU_OPTIONS)
    expected = model.fit_transform(DIGITS[:200])

    def fail_capture(self):
        raise RuntimeError("cudaErrorStreamCaptureInvalidated")

    monkeypatch.setattr("lowdim.cuda.launch.CapturedStep._capture", fail_capture)
    assert_array_equal(model.fit_transform(DIGITS[:200]), expected)


def test_job_beyond_device_memory_raises_before_it_starts(monkeypatch):
    monkeypatch.setattr(memory, "get_capacity", lambda: 2_000_000)
    monkeypatch.delattr(search, "to_device")
    with pytest.raises(MemoryError, match=r"needs about \d+ MB of the GPU's memory, but only"):
        UMAP(**GPU_OPTIONS).fit(DIGITS)


@pytest.mark.parametrize("missing", ["gpu", "cupy"])
def test_without_a_gpu_a_model_transforms_but_a_fit_raises(missing, tmp_path):
    X, y = make_blobs()
    model = UMAP(n_epochs=40, **GPU_OPTIONS).fit(X[:200].astype(np.float32))
    lowdim.save(model, tmp_path / "model")
    np.save(tmp_path / "new.npy", X[200:].astype(np.float32))
    code = f"""
        import os, sys, numpy as np, lowdim
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        sys.modules.update({{"cupy": None}} if {missing == "cupy"} else {{}})
        model, new = lowdim.load("model"), np.load("new.npy")
        np.save("transformed.npy", model.transform(new))
        try:
            model.fit(new)
        except (ImportError, RuntimeError) as error:
            print(error)
    """
    assert re.search("needs an NVIDIA GPU|cupy is required", run_python(code, tmp_path))
    assert (
        compute_accuracy(model.embedding_, y[:200], np.load(tmp_path / "transformed.npy"), y[200:])
        > 0.95
    )
