"""The rules of docs/rules.md, for every estimator, on seeded inputs of many shapes.

tests/manifold/test_rules.py tests the graph-based estimators further, so they are omitted here from
the tests that it covers.
"""

import contextlib
import gc
import multiprocessing
import pickle
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import joblib
import numpy as np
import pytest
from helpers import make_blobs
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.base import BaseEstimator, clone

import lowdim
from lowdim._core import threads
from lowdim.linear.random_projections import METHODS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL_NETWORK_PARAMS = {"hidden_layer_sizes": 8, "max_epochs": 2}
GRAPH_ESTIMATORS = [
    lowdim.UMAP(n_epochs=20),
    lowdim.TSNE(perplexity=1.5, max_iter=20),
    lowdim.PaCMAP(num_iters=(5, 5, 10)),
    lowdim.LocalMAP(num_iters=(5, 5, 10)),
    lowdim.Isomap(n_neighbors=5),
    lowdim.SpectralEmbedding(),
    lowdim.ClassicalMDS(),
]
REDUCERS = [
    lowdim.PCA(2),
    lowdim.PCA(2, svd_solver="arpack", whiten=True),
    lowdim.ColumnSelector(2),
    *(lowdim.RandomProjection(2, method=method) for method in METHODS),
    lowdim.LinearAutoencoder(max_epochs=2),
    lowdim.VAE(**SMALL_NETWORK_PARAMS),
    lowdim.ParametricUMAP(**SMALL_NETWORK_PARAMS),
]
INDEXES = [lowdim.NeighborIndex(), lowdim.NeighborsTransformer(1)]
TREES = [lowdim.KDTree(8), lowdim.RPTree(8), lowdim.RPTree(8, rule="mean")]
COLLECTION_ESTIMATORS = [
    lowdim.AlignedUMAP(n_epochs=20),
    lowdim.Word2Vec(8, min_count=1, epochs=1),
    lowdim.Word2Vec(8, min_count=1, negative=1, solver="svd"),
    lowdim.GloVe(8, min_count=1, epochs=2),
]
NON_GRAPH_ESTIMATORS = REDUCERS + INDEXES + TREES
MATRIX_ESTIMATORS = GRAPH_ESTIMATORS + NON_GRAPH_ESTIMATORS
X, X_NEW = (
    np.round(make_blobs(row_count, seed, columns=45)[0] * 4)
    for row_count, seed in [(203, 0), (30, 1)]
)


def parametrize_models(models):
    return pytest.mark.parametrize("model", models, ids=str, indirect=True)


@pytest.fixture
def model(request):
    estimator = clone(request.param)
    return (
        estimator.set_params(random_state=0)
        if "random_state" in estimator.get_params()
        else estimator
    )


def fit_model(model, rows):
    """Fit any estimator on a matrix. For a word model, each row is a sentence."""
    if isinstance(model, lowdim.AlignedUMAP):
        return model.fit([rows, rows[::-1]], relations=[{i: len(rows) - 1 - i for i in range(9)}])
    return model.fit(rows.astype(str).tolist() if isinstance(model, lowdim.WordVectors) else rows)


def compute_output(model, rows):
    """Return a fitted model's dense output for `rows`: its transform or query distances."""
    if isinstance(model, lowdim.WordVectors):
        return model.transform(["0.0", "4.0"])
    model = model.mappers_[-1] if isinstance(model, lowdim.AlignedUMAP) else model
    output = (
        model.transform(rows) if hasattr(model, "transform") else model.query(rows, 2).distances
    )
    return output.toarray() if sparse.issparse(output) else output


def generate_random_matrix(seed):
    """Return a heavy-tailed matrix with random scale, zeros, constant columns and duplicates."""
    rng = np.random.default_rng(seed)
    row_count, column_count = [(2, 2), (3, 200), (17, 3), (33, 17), (130, 33), (70, 2)][seed]
    rows = rng.standard_t(2, (row_count, column_count)) * 10.0 ** rng.integers(-8, 9)
    rows[rng.random(rows.shape) < rng.choice([0, 0.7])] = 0
    rows[:, 2:][:, rng.random(column_count - 2) < 0.3] = 7
    rows[:2, 0] = 1, 2
    rows[2:] = rows[rng.integers(rng.choice([2, row_count]), size=row_count - 2)]
    return rows.astype(np.float32 if seed % 2 else np.float64)


def test_every_public_estimator_is_covered():
    exports = (getattr(lowdim, name) for name in lowdim.__all__)
    public_estimators = {
        cls for cls in exports if isinstance(cls, type) and issubclass(cls, BaseEstimator)
    }
    assert public_estimators - {lowdim.WordVectors} == {
        type(estimator) for estimator in MATRIX_ESTIMATORS + COLLECTION_ESTIMATORS
    }


@parametrize_models(MATRIX_ESTIMATORS)
@pytest.mark.parametrize("seed", range(6))
def test_output_is_finite_and_input_is_unmodified(model, seed):
    rows, original = generate_random_matrix(seed), generate_random_matrix(seed)
    output = compute_output(model.fit(rows), np.vstack([rows, 3 * rows[:2] + 1]))
    assert len(output) == len(rows) + 2
    assert np.isfinite(output).all()
    _, first_indices, inverse = np.unique(rows, axis=0, return_index=True, return_inverse=True)
    assert_array_equal(output[: len(rows)], output[first_indices[inverse]])
    assert_array_equal(rows, original)


@parametrize_models(REDUCERS[:-1] + INDEXES)
@pytest.mark.parametrize("rows", [np.zeros((5, 3)), np.full((3, 200), 0.1), np.eye(2)])
@pytest.mark.parametrize("convert", [np.array, sparse.csr_array])
def test_degenerate_rows_give_finite_output(model, rows, convert):
    assert np.isfinite(compute_output(model.fit(convert(rows)), convert(rows))).all()


@parametrize_models(REDUCERS)
@pytest.mark.parametrize("library_name", ["pandas", "polars"])
def test_dataframe_input_and_output(model, library_name):
    library = pytest.importorskip(library_name)
    frame = library.DataFrame(dict(zip("abcdefghij", X.T, strict=False)))
    output = model.set_output(transform=library.__name__).fit_transform(frame)
    assert list(output.columns) == list(model.get_feature_names_out())
    assert_array_equal(output.to_numpy(), model.fit_transform(X[:, :10]).to_numpy())
    with pytest.raises(ValueError, match="feature names"):
        model.fit(frame).transform(frame[list("bacdefghij")])


@parametrize_models(NON_GRAPH_ESTIMATORS + COLLECTION_ESTIMATORS)
def test_seeded_result_is_independent_of_n_jobs_and_concurrent_calls(model):
    rows = np.round(make_blobs(2100, columns=45)[0] * 4)

    def fit_with_threads(n_jobs):
        return compute_output(fit_model(clone(model).set_params(n_jobs=n_jobs), rows), X_NEW)

    with ThreadPoolExecutor(3) as pool:
        expected, *results = pool.map(fit_with_threads, [1, 2, 5])
    assert expected.std() > 0
    for actual in results:
        assert_array_equal(actual, expected)


@parametrize_models(NON_GRAPH_ESTIMATORS)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_output_is_independent_of_batch_and_model_is_unmodified(model, dtype):
    for convert in [np.array, sparse.csr_array][: 1 + model.__sklearn_tags__().input_tags.sparse]:
        rows = (X / 3).astype(dtype)
        initial_state = pickle.dumps(model.fit(convert(rows[50:])))
        batch = compute_output(model, convert(rows))
        assert_array_equal(
            [compute_output(model, convert(row[None]))[0] for row in rows[:9]], batch[:9]
        )
        assert_array_equal(compute_output(model, convert(rows[::-1]))[::-1], batch)
        assert pickle.dumps(model) == initial_state


@parametrize_models(NON_GRAPH_ESTIMATORS)
def test_result_is_independent_of_dtype_and_memory_order(model):
    rows = X.astype(np.float32)
    expected = compute_output(model.fit(rows), X_NEW)
    for variant in (np.asfortranarray(rows), X.astype("f2"), X.astype("i1"), X.astype(">f4")):
        assert_array_equal(compute_output(model.fit(variant), X_NEW), expected)


@parametrize_models(GRAPH_ESTIMATORS + REDUCERS + INDEXES)
def test_result_is_independent_of_sparse_format(model):
    half_values = sparse.coo_array(X / 2)
    duplicate_entries = sparse.coo_array(
        (np.tile(half_values.data, 2), np.tile(half_values.coords, 2)), X.shape
    )
    csr_structure = np.tile(np.arange(45)[::-1], len(X)), np.arange(len(X) + 1) * 45
    unsorted_with_zeros = sparse.csr_array((X[:, ::-1].ravel(), *csr_structure))
    expected = compute_output(model.fit(sparse.csc_matrix(X)), X_NEW)
    for variant in (duplicate_entries, unsorted_with_zeros):
        assert_array_equal(compute_output(model.fit(variant), X_NEW), expected)
    assert_array_equal(unsorted_with_zeros.indices, np.tile(np.arange(45)[::-1], len(X)))


@parametrize_models(GRAPH_ESTIMATORS + REDUCERS + INDEXES)
def test_sparse_indices_are_checked_before_they_are_used(model):
    rows, corrupted = sparse.csr_array(X), sparse.csr_array(X)
    for column in (-1, 10**6):
        corrupted.indices[7] = column
        for call in (model.fit, lambda X_query: compute_output(model.fit(rows), X_query)):
            with pytest.raises(ValueError, match="ind"):
                call(corrupted)


@parametrize_models(
    [
        lowdim.PCA(2, whiten=True),
        lowdim.LinearAutoencoder(max_epochs=2),
        lowdim.VAE(**SMALL_NETWORK_PARAMS),
    ]
)
@pytest.mark.parametrize(("scale", "offset"), [(2.0**-100, 0), (2.0**100, 0), (1, 2.0**30)])
def test_result_is_invariant_to_scale_and_offset(model, scale, offset):
    expected = model.fit(X).transform(X_NEW)
    assert_allclose(
        model.fit(X * scale + offset).transform(X_NEW * scale + offset), expected, atol=0.02
    )


@parametrize_models(NON_GRAPH_ESTIMATORS)
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_nonfinite_value_is_located_and_previous_fit_is_preserved(model, value):
    expected, corrupted = compute_output(model.fit(X), X_NEW), X.copy()
    corrupted[17, 4] = value
    calls = [
        model.fit,
        getattr(model, "fit_transform", model.fit),
        lambda X_query: compute_output(model, X_query),
    ]
    for convert in [np.array, sparse.csr_array][: 1 + model.__sklearn_tags__().input_tags.sparse]:
        for call in calls:
            with pytest.raises(ValueError, match="row 17, column 4"):
                call(convert(corrupted))
    assert_array_equal(compute_output(model, X_NEW), expected)


@parametrize_models(NON_GRAPH_ESTIMATORS + COLLECTION_ESTIMATORS)
def test_state_is_portable_independent_of_input_and_usable_read_only(model, tmp_path):
    rows = X.copy()
    expected = compute_output(fit_model(model, rows), X_NEW)
    rows[:] = 0
    assert not any(module_name in pickle.dumps(model) for module_name in (b"numba", b"torch"))
    joblib.dump(model, tmp_path / "pickle")
    lowdim.save(model, tmp_path / "model")
    for copy in (joblib.load(tmp_path / "pickle", mmap_mode="r"), lowdim.load(tmp_path / "model")):
        assert_array_equal(compute_output(copy, X_NEW), expected)


@parametrize_models(MATRIX_ESTIMATORS + COLLECTION_ESTIMATORS)
def test_interrupted_fit_leaves_model_unchanged(model, monkeypatch):
    initial_state = pickle.dumps(fit_model(model, X))

    @contextlib.contextmanager
    def raise_interrupt_on_exit(n_jobs):
        with threads.use_threads(n_jobs):
            yield
        raise KeyboardInterrupt

    monkeypatch.setattr("lowdim._core.estimator.use_threads", raise_interrupt_on_exit)
    with pytest.raises(KeyboardInterrupt):
        fit_model(model, X[:100, :20])
    assert pickle.dumps(model) == initial_state


def _fit_and_compute_output(model):
    return compute_output(fit_model(model, X), X_NEW)


@pytest.mark.skipif(sys.platform != "linux", reason="fork is reliable on Linux only")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
@parametrize_models(MATRIX_ESTIMATORS + COLLECTION_ESTIMATORS)
def test_forked_process_gives_identical_result(model):
    expected = _fit_and_compute_output(model)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_array_equal(
            pool.apply_async(_fit_and_compute_output, [clone(model)]).get(90), expected
        )


@parametrize_models(NON_GRAPH_ESTIMATORS + COLLECTION_ESTIMATORS)
def test_progress_is_shown_only_if_verbose(model, capsys):
    fit_model(model, X)
    assert capsys.readouterr() == ("", "")
    fit_model(model.set_params(verbose=True), X)
    assert "100%" in capsys.readouterr().err


@parametrize_models(
    [lowdim.UMAP(n_epochs=5), lowdim.PCA(2), lowdim.Isomap(n_neighbors=5), lowdim.RPTree()]
)
def test_repeated_fits_leak_neither_memory_nor_threads(model):
    """A leak grows in every round, but a resized hash table of the interpreter in only one."""
    lowdim_filter = tracemalloc.Filter(True, f"{Path(lowdim.__file__).parent}/*", all_frames=True)

    def measure_memory_after_round():
        for i in range(3):
            model.fit(X + i)
            for row in X_NEW[:4] + i:
                compute_output(model, row[None])
        gc.collect()
        sys._clear_internal_caches()  # The type cache holds up to 4,096 attribute names.
        return sum(
            trace.size
            for trace in tracemalloc.take_snapshot().filter_traces([lowdim_filter]).traces
        )

    compute_output(model.fit(X), X_NEW)
    thread_count = threading.active_count()
    tracemalloc.start(6)
    try:
        allocated_bytes = [measure_memory_after_round() for _ in range(5)]
    finally:
        tracemalloc.stop()
    assert allocated_bytes[0] > 0
    assert np.diff(allocated_bytes).min() < 4 * len(X)
    assert threading.active_count() <= thread_count
