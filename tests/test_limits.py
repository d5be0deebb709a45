"""A parameter above its limit is rejected before any computation, with an error that names it."""

import pytest
from helpers import make_blobs

import lowdim
from lowdim._core import limits, memory

X, CORPUS = make_blobs(60)[0], [["a", "b", "c"]] * 9


@pytest.mark.parametrize(
    ("name", "parameter", "limit"),
    [
        ("UMAP", "n_components", limits.MAX_LAYOUT_COMPONENTS),
        ("UMAP", "n_epochs", limits.MAX_ITERATIONS),
        ("UMAP", "negative_sample_rate", limits.MAX_NEGATIVE_SAMPLES),
        ("TSNE", "n_components", limits.MAX_TSNE_COMPONENTS),
        ("TSNE", "max_iter", limits.MAX_ITERATIONS),
        ("PaCMAP", "n_components", limits.MAX_LAYOUT_COMPONENTS),
        ("PaCMAP", "num_iters", limits.MAX_ITERATIONS),
        ("PCA", "n_jobs", limits.MAX_THREADS),
        ("RandomProjection", "n_components", 2**31 - 1),
        ("VAE", "max_epochs", limits.MAX_ITERATIONS),
        ("Word2Vec", "n_components", limits.MAX_VECTOR_COMPONENTS),
        ("Word2Vec", "window", limits.MAX_WINDOW),
        ("Word2Vec", "negative", limits.MAX_NEGATIVE_SAMPLES),
        ("Word2Vec", "epochs", limits.MAX_ITERATIONS),
        ("GloVe", "window", limits.MAX_WINDOW),
        ("GloVe", "epochs", limits.MAX_ITERATIONS),
    ],
)
def test_parameter_above_limit_raises(name, parameter, limit):
    model = getattr(lowdim, name)(**{parameter: limit + 1})
    with pytest.raises(ValueError, match=f"{parameter}={limit + 1} exceeds the limit of {limit:,}"):
        model.fit(CORPUS if isinstance(model, lowdim.WordVectors) else X)


@pytest.mark.parametrize(
    ("model", "data", "remedy"),
    [
        (lowdim.LinearAutoencoder(10**9), X, "n_components"),
        (lowdim.VAE(hidden_layer_sizes=(10**5, 10**5)), X, "hidden units"),
        (lowdim.ParametricUMAP(hidden_layer_sizes=10**9), X, "hidden units"),
        (lowdim.Word2Vec(window=10**5, sample=0), [["a", "b"] * 10**5], "Lower window"),
        (lowdim.GloVe(window=10**5), [["a", "b"] * 10**5], "Lower window"),
    ],
)
def test_model_larger_than_available_memory_raises(model, data, remedy, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1e9)
    with pytest.raises(MemoryError, match=remedy):
        model.fit(data)


def test_sizes_above_row_count_are_clamped():
    assert lowdim.KDTree(10**30).fit(X).n_node_samples_.tolist() == [60]
    with pytest.warns(UserWarning, match="using 59"):
        result = lowdim.geometry.intrinsic_dimension(X, n_neighbors=10**12, random_state=0)
    expected = lowdim.geometry.intrinsic_dimension(X, n_neighbors=59, random_state=0)
    assert result.dimension == pytest.approx(expected.dimension)


@pytest.mark.parametrize("name", ["triplet_accuracy", "distortion"])
def test_sample_size_larger_than_available_memory_raises(name, monkeypatch):
    monkeypatch.setattr(memory, "get_available_memory", lambda: 1e8)
    with pytest.raises(MemoryError, match="Lower sample_size"):
        getattr(lowdim.quality, name)(X, X[:, :2], sample_size=10**7)


def test_patience_has_no_limit():
    assert len(lowdim.LinearAutoencoder(max_epochs=2, patience=2**63).fit(X).loss_curve_) > 0
