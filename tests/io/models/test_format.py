import io
import json
import pickle
import zipfile

import joblib
import numba
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from saved_models import (
    ESTIMATOR_NAMES,
    LABELS,
    NEW_ROWS,
    X,
    compute_output,
    fit_model,
    read_document,
    replace_members,
    set_seed,
)
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.decomposition import PCA

import lowdim
from lowdim._core.memory import limit_memory

DISTANCES = cdist(X, X)


@pytest.mark.parametrize("name", ESTIMATOR_NAMES)
def test_round_trip_preserves_all_attributes_and_the_output(name, tmp_path):
    model = fit_model(name)
    assert model.__getstate__()["extra_attributes"] == {}, "state_schema must declare these"
    lowdim.save(model, tmp_path / "model")
    joblib.dump(model, tmp_path / "joblib")
    for copy in (lowdim.load(tmp_path / "model"), joblib.load(tmp_path / "joblib", mmap_mode="r")):
        assert copy.get_params() == model.get_params()
        assert vars(copy).keys() == vars(model).keys()
        assert_array_equal(compute_output(copy), compute_output(model))


def test_round_trip_preserves_frames_sparse_rows_and_generators(tmp_path):
    frame = pd.DataFrame(X, columns=list("abcd"))
    for rows, rng in [
        (frame, np.random.RandomState(1)),
        (sparse.csr_array(X), np.random.default_rng(1)),
    ]:
        model = lowdim.UMAP(random_state=rng, init=frame[["a", "b"]], n_epochs=[3, 9])
        model.fit(rows, LABELS)
        lowdim.save(model.set_output(transform="pandas"), tmp_path / "model")
        copy = lowdim.load(str(tmp_path / "model"))
        assert copy.transform(rows * 1.1).equals(model.transform(rows * 1.1))
        assert copy.random_state.random() == rng.random()
        assert (copy.graph_ != model.graph_).nnz == 0


def test_round_trip_preserves_user_attributes(tmp_path):
    model = lowdim.PCA(2).fit(X)
    model.labels_ = LABELS
    lowdim.save(model, tmp_path / "model")
    for copy in (lowdim.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.labels_, LABELS)


@pytest.mark.parametrize(
    "model",
    [
        lowdim.UMAP(transform_mode="graph"),
        lowdim.UMAP(output_metric="hyperboloid", n_epochs=[0, 5]),
        lowdim.UMAP(densmap=True, output_dens=True),
        lowdim.RandomProjection(3, method="sparse"),
        lowdim.RandomProjection(3, method="hadamard"),
        lowdim.Isomap(n_landmarks=9),
        lowdim.Isomap(radius=20),
        lowdim.SpectralEmbedding(affinity="heat"),
        lowdim.TSNE(max_iter=0),
        lowdim.KDTree(100),
    ],
    ids=str,
)
def test_optional_state_passes_validation(model, tmp_path):
    lowdim.save(set_seed(model), tmp_path / "unfitted")
    lowdim.save(lowdim.load(tmp_path / "unfitted").fit(X), tmp_path / "model")
    assert compute_output(lowdim.load(tmp_path / "model")).shape[0] == len(NEW_ROWS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("model", "rows"),
    [
        (lowdim.PCA(), X[:1]),
        (lowdim.PCA(), X * 1e200),
        (lowdim.ColumnSelector(), sparse.csr_array(X.astype(np.float32))),
        (lowdim.RPTree(2, rule="mean"), X.astype(np.int8)),
        (lowdim.KDTree(), X[:1]),
        (lowdim.NeighborIndex(metric="precomputed"), sparse.csr_array(DISTANCES)),
        (lowdim.ClassicalMDS(3, metric="precomputed"), DISTANCES.astype(np.float32)),
        (lowdim.ClassicalMDS(), np.ones((9, 2))),
        (lowdim.Isomap(), X * 1e200),
        (lowdim.SpectralEmbedding(affinity="precomputed"), (DISTANCES < 3).astype(int)),
        (lowdim.SpectralEmbedding(affinity="heat"), X * 1e200),
        (lowdim.TSNE(perplexity=2, max_iter=5), np.ones((9, 2))),
        (lowdim.UMAP(transform_mode="graph", output_dens=True), X),
        (lowdim.UMAP(output_dens=True, unique=True, n_epochs=[2, 4]), np.vstack([X, X])),
    ],
    ids=lambda value: type(value).__name__,
)
def test_state_fitted_to_unusual_input_passes_validation(model, rows, tmp_path):
    lowdim.save(set_seed(model).fit(rows), tmp_path / "model")
    assert vars(lowdim.load(tmp_path / "model")).keys() == vars(model).keys()


def test_partial_fit_resumes_after_loading(tmp_path):
    lowdim.save(model := lowdim.PCA(2).partial_fit(X), tmp_path / "model")
    actual = lowdim.load(tmp_path / "model").partial_fit(NEW_ROWS)
    assert_array_equal(actual.components_, model.partial_fit(NEW_ROWS).components_)


def test_combined_umap_round_trips(tmp_path):
    lowdim.save(model := fit_model("UMAP") * fit_model("UMAP"), tmp_path / "model")
    assert_array_equal(lowdim.load(tmp_path / "model").embedding_, model.embedding_)


@numba.njit
def compute_chebyshev_distance(x, y):
    return np.abs(x - y).max()


def test_user_defined_metric_must_be_passed_to_load(tmp_path):
    model = lowdim.UMAP(metric=compute_chebyshev_distance, random_state=0).fit(X)
    lowdim.save(model, tmp_path / "model")
    with pytest.raises(TypeError, match=r"load\(path, metric="):
        lowdim.load(tmp_path / "model")
    copy = lowdim.load(tmp_path / "model", metric=compute_chebyshev_distance)
    assert_array_equal(compute_output(copy), compute_output(model))


def edit_document(**changes):
    return lambda path: replace_members(
        path, {"model.json": json.dumps(read_document(path) | changes)}
    )


def write_oversized_shape(path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (10**14,)}
    np.lib.format.write_array_header_1_0(buffer := io.BytesIO(), header)
    replace_members(path, {"0.npy": buffer.getvalue()})


def write_object_array(path):
    np.save(buffer := io.BytesIO(), np.array([{}], dtype=object))
    replace_members(path, {"0.npy": buffer.getvalue()})


def overwrite_array_bytes(path):
    content = path.read_bytes()
    path.write_bytes(content[:250] + b"random" + content[256:])


@pytest.mark.parametrize(
    ("corrupt_file", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-200]), "truncated"),
        (lambda path: joblib.dump(PCA(), path), "not a lowdim model"),
        (overwrite_array_bytes, "corrupt"),
        (edit_document(format="other"), "not a lowdim model"),
        (edit_document(version=99), "version 99.*Upgrade"),
        (edit_document(model={"estimator": ["save", {}]}), "corrupt"),
        (edit_document(model=3), "corrupt"),
        (edit_document(preprocessing={"dict": [["feature_names"], [3]]}), "corrupt.*feature_names"),
        (write_object_array, "corrupt"),
        (write_oversized_shape, "corrupt"),
    ],
)
def test_invalid_file_raises_with_the_cause(corrupt_file, message, tmp_path):
    lowdim.save(fit_model("UMAP"), path := tmp_path / "model")
    corrupt_file(path)
    with pytest.raises(ValueError, match=message):
        lowdim.load(path)


def test_failed_save_preserves_the_existing_file(tmp_path):
    (path := tmp_path / "model").write_text("old")
    for model in (PCA(), lowdim.UMAP(tqdm_kwds={"file": io.StringIO()})):
        with pytest.raises(TypeError, match=r"lowdim\.save"):
            lowdim.save(model, path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("content", ["array", "repeated array", "text", "values"])
def test_memory_limit_applies_to_the_decompressed_size(content, tmp_path):
    model = lowdim.PCA(2).fit(X)
    model.payload = "PAYLOAD"
    lowdim.save(model, path := tmp_path / "model")
    np.save(array := io.BytesIO(), np.zeros(6_000_000 if content == "array" else 100_000, "u1"))
    payload = {
        "array": {"array": "large.npy"},
        "repeated array": [{"array": "large.npy"}] * 60,
        "text": "a" * 6_000_000,
        "values": [[]] * 100_000,
    }[content]
    document = json.dumps(read_document(path)).replace('"PAYLOAD"', json.dumps(payload))
    members = {"model.json": document, "large.npy": array.getvalue()}
    replace_members(path, members, zipfile.ZIP_DEFLATED)
    assert path.stat().st_size < 100_000
    with limit_memory("5MB"), pytest.raises(MemoryError, match="The model in"):
        lowdim.load(path)
    assert lowdim.load(path).n_components == 2
