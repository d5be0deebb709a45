"""The rules of docs/rules.md, for every manifold estimator."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pandas as pd
import pytest
from helpers import assert_separated, make_blobs, make_low_rank, run_python
from numpy.testing import assert_array_equal
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.utils.estimator_checks import parametrize_with_checks

import lowdim
from lowdim._core import memory

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
ESTIMATORS = [
    lowdim.UMAP(random_state=0),
    lowdim.TSNE(perplexity=10, max_iter=250, random_state=0),
    lowdim.PaCMAP(num_iters=(40, 40, 80), random_state=0),
    lowdim.LocalMAP(num_iters=(40, 40, 80), random_state=0),
    lowdim.Isomap(),
    lowdim.SpectralEmbedding(random_state=0),
    lowdim.ClassicalMDS(),
]


def clone_for_device(estimator, device):
    if "device" in estimator.get_params():
        return clone(estimator).set_params(device=device)
    if device != "cpu":
        pytest.skip("The estimator has no device parameter.")
    return clone(estimator)


@pytest.fixture(params=ESTIMATORS, ids=lambda estimator: type(estimator).__name__)
def model(request, small_and_large_paths, device):
    return clone_for_device(request.param, device)


@parametrize_with_checks(
    [lowdim.UMAP(n_epochs=40), lowdim.TSNE(perplexity=2, max_iter=100), *ESTIMATORS[2:]]
)
def test_scikit_learn_contract(estimator, check, device):
    check(clone_for_device(estimator, device))


@pytest.mark.parametrize("library_name", ["pandas", "polars"])
def test_data_frames_are_accepted_and_returned(model, library_name):
    library = pytest.importorskip(library_name)
    X, _ = make_blobs()
    frame = library.DataFrame(dict(zip("abcdefghij", X.T, strict=True)))
    output = clone(model).set_output(transform=library.__name__).fit_transform(frame)
    assert list(output.columns) == [f"{type(model).__name__.lower()}{i}" for i in range(2)]
    assert_array_equal(output.to_numpy(), model.fit_transform(X))
    with pytest.raises(ValueError, match="feature names"):
        model.fit(frame).transform(frame[list("bacdefghij")])


@pytest.mark.parametrize("column_count", [10, 300])
def test_seeded_results_are_independent_of_n_jobs(model, column_count):
    X = make_low_rank(5000, column_count)
    first, *others = (clone(model).set_params(n_jobs=n).fit(X[:4300]) for n in (1, 2, 5))
    for other in others:
        assert_array_equal(other.embedding_, first.embedding_)
        assert_array_equal(other.transform(X[4300:]), first.transform(X[4300:]))


def test_transform_is_independent_of_the_batch(model):
    X, X_new = make_blobs(1000, columns=40)[0], make_blobs(700, seed=1, columns=40)[0]
    state = pickle.dumps(model.fit(X))
    batch = model.transform(X_new)
    assert_array_equal(np.vstack([model.transform(row[None]) for row in X_new[:20]]), batch[:20])
    assert_array_equal(model.transform(X_new[::-1])[::-1], batch)
    mixed = model.transform(np.vstack([X[:40], X_new[:5]]))
    assert_array_equal(mixed, np.vstack([model.embedding_[:40], batch[:5]]))
    assert pickle.dumps(model) == state


@pytest.mark.parametrize(
    ("dtype", "scale", "offset"),
    [
        ("float32", 1, 1e5),
        ("float64", 1, 1e10),
        ("float32", 1e-30, 0),
        ("float32", 1e30, 0),
        ("float16", 100, 0),
        ("uint8", 5, 100),
        ("int64", 100, 1e15),
    ],
)
def test_clusters_separate_at_any_offset_scale_and_dtype(model, dtype, scale, offset):
    X, y = make_blobs(600, columns=20)
    assert_separated(model.fit_transform((X * scale + offset).astype(dtype)), y)


@pytest.mark.parametrize("scale", [2.0**-900, 2.0**900])
def test_clusters_separate_at_the_extremes_of_float64(small_and_large_paths, device, scale):
    X, y = make_blobs(600, columns=20)
    assert_separated(lowdim.UMAP(random_state=0).fit_transform(X * scale), y)


def test_embedding_is_independent_of_memory_layout(model, tmp_path):
    X = make_blobs(600)[0].astype("float32")
    np.save(tmp_path / "X.npy", X)
    expected = model.fit_transform(X)
    for variant in (
        np.asfortranarray(X),
        np.repeat(X, 2, axis=1)[:, ::2],
        np.load(tmp_path / "X.npy", mmap_mode="r"),
        X.astype(">f4"),
    ):
        assert_array_equal(model.fit_transform(variant), expected)


def test_clusters_separate_despite_an_outlier_and_constant_columns(model):
    X, y = make_blobs(600, columns=20)
    X[0], X[:, 10:] = 1e9, 7
    embedding = model.fit_transform(X)
    assert np.isfinite(embedding).all()
    if not hasattr(model, "landmarks_"):  # The outlier dominates a distance-preserving embedding.
        assert_separated(embedding[1:], y[1:])
    assert np.isfinite(model.transform(np.full((1, 20), -1e15))).all()


def test_zero_rows_under_cosine_give_a_finite_embedding(model):
    X, y = make_blobs(600, columns=20)
    X[:5] = 0
    parameter_name = "distance" if isinstance(model, lowdim.PaCMAP) else "metric"
    embedding = model.set_params(**{parameter_name: "cosine"}).fit_transform(X)
    assert np.isfinite(embedding).all()
    assert_separated(embedding[5:], y[5:])


def test_constant_data_give_a_finite_embedding(model):
    assert np.isfinite(model.fit_transform(np.full((100, 4), 3.0))).all()
    assert np.isfinite(model.transform(np.eye(4))).all()


def test_many_connected_components_stay_separate(model):
    rng = np.random.default_rng(0)
    y = np.repeat(np.arange(40), 20)
    assert_separated(model.fit_transform(100 * rng.random((40, 3))[y] + rng.random((800, 3))), y)


def test_row_order_is_uncorrelated_with_the_embedding(model):
    embedding = model.fit_transform(np.eye(400))  # Every distance ties.
    assert np.abs(spearmanr(np.arange(400), embedding).statistic[0, 1:]).max() < 0.2


@pytest.mark.parametrize(("value", "description"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_nonfinite_value_is_located_and_the_previous_fit_is_preserved(model, value, description):
    frame = pd.DataFrame(make_blobs()[0], columns=list("abcdefghij"))
    expected, invalid_frame = model.fit_transform(frame), frame.copy()
    invalid_frame.iloc[17, 3] = value
    for method in (model.transform, model.fit):
        with pytest.raises(ValueError, match=rf"{description} at row 17, column 3 \('d'\)"):
            method(invalid_frame)
    assert_array_equal(model.transform(frame), expected)


def test_model_copies_writable_training_data(model):
    X, X_new = make_blobs()[0], make_blobs(10, seed=1)[0]
    original = X.copy()
    expected = model.fit(X).transform(X_new)
    assert_array_equal(X, original)
    X[:] = 0
    assert_array_equal(model.transform(X_new), expected)


def test_read_only_array_is_not_copied(model):
    X = make_blobs()[0]
    X.flags.writeable = False
    assert np.shares_memory(model.fit(X)._searcher.values, X)


def test_memory_mapped_model_transforms_identically(model, tmp_path):
    X_new = make_blobs(10, seed=1)[0]
    expected = model.fit(make_blobs(600)[0]).transform(X_new)
    joblib.dump(model, tmp_path / "model")
    assert_array_equal(joblib.load(tmp_path / "model", mmap_mode="r").transform(X_new), expected)


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=str)
def test_pickle_holds_one_lowdim_class_and_loads_in_another_process(estimator, tmp_path):
    model, X_new = clone(estimator).fit(make_blobs()[0]), make_blobs(20, seed=1)[0]
    payload = pickle.dumps((model, X_new))
    assert b"numba" not in payload
    assert payload.count(b"lowdim") == 1  # The estimator's class, and no other.
    (tmp_path / "model.pkl").write_bytes(payload)
    code = """
        import pathlib, pickle, numpy as np
        model, X_new = pickle.loads(pathlib.Path("model.pkl").read_bytes())
        np.save("transformed.npy", model.transform(X_new))
    """
    run_python(code, tmp_path)
    assert_array_equal(np.load(tmp_path / "transformed.npy"), model.transform(X_new))


def test_concurrent_fits_and_transforms_match_serial_ones(model):
    X, X_new = np.random.default_rng(0).normal(size=(2, 500, 10))
    expected = model.fit(X).transform(X_new)

    def fit_and_transform(_):
        return clone(model).fit_transform(X), model.transform(X_new)

    with ThreadPoolExecutor(4) as pool:
        for embedding, transformed in pool.map(fit_and_transform, range(8)):
            assert_array_equal(embedding, model.embedding_)
            assert_array_equal(transformed, expected)


def test_fit_beyond_available_memory_raises(model, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 2e9)
    with pytest.raises(MemoryError, match=r"needs about [\d,.]+ GB of memory, but only 2.0 GB"):
        model.fit(np.broadcast_to(np.float32(1), (10**8, 500)))


def test_progress_is_printed_only_if_verbose(model, capsys):
    model.fit(make_blobs()[0])
    assert capsys.readouterr() == ("", "")
    model.set_params(verbose=True).fit(make_blobs()[0])
    captured = capsys.readouterr()
    assert captured.out == ""
    assert "100%" in captured.err
