"""The other estimators and functions compared with peers, across input sizes and formats.

A workload takes a matrix, and returns lowdim's call and a function that prepares the peer's call.
"""

import io
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import joblib
import numpy as np
from scipy import linalg
from sklearn import decomposition, manifold, neighbors, random_projection

import lowdim
from benchmarks import peer_functions
from benchmarks.inputs import generate_input
from benchmarks.peer_worker import PeerMethod
from benchmarks.timing import Row, time_repeated

ROW_COUNTS = (200, 5000, 100_000)
# Larger dense inputs are skipped, to bound memory. This admits 100,000 x 1,000.
_MAX_ELEMENT_COUNT = 110_000_000
Call = Callable[[], Any]
Workload = Callable[[Any], tuple[Call, Callable[[], Call] | PeerMethod | None]]


class Case(NamedTuple):
    """One table row. The peer runs on inputs of up to `max_peer_rows` rows."""

    label: str
    prepare_calls: Workload
    column_count: int
    input_kind: str = "float32"
    max_peer_rows: int = ROW_COUNTS[-1]


def _make_estimators(name: str, params: dict[str, Any]) -> tuple[Any, Any]:
    """Return lowdim's estimator and scikit-learn's."""
    if name == "RandomProjection":
        kind = "Sparse" if params.get("method") == "sparse" else "Gaussian"
        peer = getattr(random_projection, kind + name)(params["n_components"])
    else:
        peer = getattr(decomposition if name == "PCA" else manifold, name)(**params)
    if "n_jobs" in peer.get_params():
        peer.set_params(n_jobs=-1)
    return getattr(lowdim, name)(**params), peer


def make_fit_workload(name: str, **params: Any) -> Workload:
    def prepare_calls(X: Any) -> Any:
        model, peer_model = _make_estimators(name, params)
        return partial(model.fit_transform, X), lambda: partial(peer_model.fit_transform, X)

    return prepare_calls


def make_method_workload(
    name: str, method: str = "transform", row_count: int | None = None, **params: Any
) -> Workload:
    """Call a method of a fitted model on the first `row_count` training rows, perturbed."""

    def prepare_calls(X: Any) -> Any:
        def prepare_call(model: Any) -> Call:
            model.fit(X)
            rows = model.transform(X) if method == "inverse_transform" else X[:row_count] * 1.001
            return partial(getattr(model, method), rows)

        lowdim_model, peer_model = _make_estimators(name, params)
        prepare_peer = partial(prepare_call, peer_model) if hasattr(peer_model, method) else None
        return prepare_call(lowdim_model), prepare_peer

    return prepare_calls


def prepare_partial_fit(X: Any) -> Any:
    def fit_incrementally(estimator_class: Any) -> None:
        model = estimator_class(10)
        for batch in np.array_split(X, max(4, len(X) // 5000)):
            model.partial_fit(batch)

    run_peer = partial(fit_incrementally, decomposition.IncrementalPCA)
    return partial(fit_incrementally, lowdim.PCA), lambda: run_peer


def prepare_column_selection(X: Any) -> Any:
    def select_by_pivoted_qr() -> Any:
        return X[:, linalg.qr(X - X.mean(axis=0), mode="r", pivoting=True)[1][:20]]

    return partial(lowdim.ColumnSelector(20).fit_transform, X), lambda: select_by_pivoted_qr


def make_tree_build_workload(name: str, **params: Any) -> Workload:
    return lambda X: (
        partial(getattr(lowdim, name)(**params).fit, X),
        lambda: partial(neighbors.KDTree, X),
    )


def make_tree_query_workload(name: str, k: int, query_count: int = 2000) -> Workload:
    return lambda X: (
        partial(getattr(lowdim, name)().fit(X).query, X[:query_count] * 1.001, k),
        lambda: partial(neighbors.KDTree(X).query, X[:query_count] * 1.001, k),
    )


def make_dimension_workload(method: str, peer: str | None = None) -> Workload:
    run_lowdim = lowdim.geometry.intrinsic_dimension
    return lambda X: (
        partial(run_lowdim, X, method),
        peer and PeerMethod(peer_functions.prepare_dimension, peer, X),
    )


def make_trustworthiness_workload(k: int) -> Workload:
    def prepare_calls(X: Any) -> Any:
        Y = lowdim.PCA(2).fit_transform(X)
        run_lowdim = partial(lowdim.quality.trustworthiness, X, Y, k)
        return run_lowdim, lambda: partial(manifold.trustworthiness, X, Y, n_neighbors=k)

    return prepare_calls


def make_peerless_workload(prepare: Callable[[Any], Call]) -> Workload:
    """Time a call that has no equivalent in a peer."""
    return lambda X: (prepare(X), None)


def make_quality_workload(name: str, **options: Any) -> Workload:
    function = getattr(lowdim.quality, name)
    return make_peerless_workload(
        lambda X: partial(function, X, lowdim.PCA(2).fit_transform(X), **options)
    )


def make_word_training_workload(name: str, **params: Any) -> Workload:
    """Train on sentences whose words are ten random column indices of each sparse row."""

    def prepare_calls(X: Any) -> Any:
        rng = np.random.default_rng(0)
        sentences = [rng.permutation(row)[:10].astype(str).tolist() for row in X.tolil().rows]
        peer = PeerMethod(peer_functions.prepare_skipgram, sentences=sentences)
        return partial(getattr(lowdim, name)(**params).fit, sentences), peer

    return prepare_calls


def make_word_query_workload(method: str) -> Workload:
    """Query word vectors, with each row as the vector of one word."""

    def prepare_calls(X: Any) -> Any:
        words, model = [f"w{i}" for i in range(len(X))], lowdim.WordVectors()
        model.vectors_, model.vocabulary_ = X, {word: i for i, word in enumerate(words)}
        peer_method, argument = ("__getitem__", words) if method == "transform" else (method, "w7")
        peer = PeerMethod(peer_functions.prepare_word_query, peer_method, argument, words, X)
        return partial(getattr(model, method), argument), peer

    return prepare_calls


def prepare_vae_epoch(X: Any) -> Any:
    from benchmarks.networks import train_reference_vae

    X = (X > 0).astype(np.float32)
    model = lowdim.VAE(max_epochs=1, patience=None)
    return partial(model.fit, X), lambda: lambda: next(train_reference_vae(X, (256, 128), 256))


def make_network_workload(name: str, method: str = "transform") -> Workload:
    def prepare(X: Any) -> Call:
        model = getattr(lowdim, name)(max_epochs=1).fit(X[:1000])
        rows = model.transform(X) if method == "inverse_transform" else X
        return partial(getattr(model, method), rows)

    return make_peerless_workload(prepare)


def prepare_png_rendering(X: Any) -> Any:
    from matplotlib.figure import Figure

    labels = (X[:, 2] > 0) + 2 * (X[:, 1] > 0)

    def draw_scatter(ax: Any) -> None:
        ax.legend(*ax.scatter(*X[:, :2].T, s=3, c=labels, linewidths=0).legend_elements())

    def render_png(plot: Callable[..., Any]) -> None:
        plot(ax=(figure := Figure()).subplots())
        figure.savefig(io.BytesIO(), format="png")

    run_lowdim = partial(lowdim.plot.embedding, X[:, :2], labels)
    return partial(render_png, run_lowdim), lambda: partial(render_png, draw_scatter)


def make_save_load_workload(name: str) -> Workload:
    def prepare_calls(X: Any) -> Any:
        def save_and_load(write: Any, read: Any) -> None:
            with tempfile.TemporaryDirectory() as directory:
                write(model, path := Path(directory) / "model")
                read(path)

        model = getattr(lowdim, name)().fit(X)
        peer = partial(save_and_load, joblib.dump, joblib.load)
        return partial(save_and_load, lowdim.save, lowdim.load), lambda: peer

    return prepare_calls


def list_cases() -> list[Case]:
    def make_pca_workload(n_components: int) -> Workload:
        return make_fit_workload("PCA", n_components=n_components)

    def make_projection_workload(method: str, n_components: int = 50) -> Workload:
        return make_fit_workload("RandomProjection", n_components=n_components, method=method)

    def make_graph_workload(name: str, k: int, n_components: int = 2) -> Workload:
        return make_fit_workload(name, n_neighbors=k, n_components=n_components)

    small_size, medium_size, _ = ROW_COUNTS
    make_pca_method_workload = partial(make_method_workload, "PCA", n_components=10)
    make_spectral_workload = partial(make_graph_workload, "SpectralEmbedding")
    isomap_transform = make_method_workload("Isomap", row_count=200, n_neighbors=15)
    return [
        Case("`PCA(1)`", make_pca_workload(1), 3, "float64"),
        Case("`PCA(2)`", make_pca_workload(2), 50, "frame"),
        Case("`PCA(50)`", make_pca_workload(50), 300, "sorted"),
        Case("`PCA(10)`", make_pca_workload(10), 1000, "duplicates"),
        Case("`PCA(2)`", make_pca_workload(2), 20_000),
        Case("`PCA(20)`", make_pca_workload(20), 20_000, "sparse"),
        Case("`PCA(10).transform`", make_pca_method_workload(), 100, "float64"),
        Case("`PCA(10).transform`, one row", make_pca_method_workload(row_count=1), 100),
        Case("`PCA(10).inverse_transform`", make_pca_method_workload("inverse_transform"), 100),
        Case("`PCA(10).partial_fit`", prepare_partial_fit, 100),
        Case("Gaussian map to 2", make_projection_workload("gaussian", 2), 10, "float64"),
        Case("Gaussian map to 50", make_projection_workload("gaussian"), 20_000, "sparse"),
        Case(
            "Gaussian map, one row",
            make_method_workload("RandomProjection", row_count=1, n_components=50),
            300,
        ),
        Case("Sparse map to 50", make_projection_workload("sparse"), 300, "frame"),
        Case("Sparse map to 50", make_projection_workload("sparse"), 20_000, "sparse"),
        Case("Hadamard map to 50", make_projection_workload("hadamard"), 1000),
        Case("Orthonormal map to 50", make_projection_workload("orthonormal"), 1000),
        Case("`ColumnSelector(20)`", prepare_column_selection, 200),
        Case("`Isomap`, 5 neighbors", make_graph_workload("Isomap", 5), 3, "float64", medium_size),
        Case(
            "`Isomap(10)`, 50 neighbors",
            make_graph_workload("Isomap", 50, 10),
            50,
            "sorted",
            small_size,
        ),
        Case("`Isomap.transform`, 200 rows", isomap_transform, 50, max_peer_rows=medium_size),
        Case("`ClassicalMDS`", make_fit_workload("ClassicalMDS"), 50, "frame", small_size),
        Case(
            "`ClassicalMDS(50)`",
            make_fit_workload("ClassicalMDS", n_components=50),
            300,
            "duplicates",
            small_size,
        ),
        Case(
            "`SpectralEmbedding`, 15 neighbors",
            make_spectral_workload(15),
            50,
            max_peer_rows=medium_size,
        ),
        Case(
            "`SpectralEmbedding(10)`, 100 neighbors",
            make_spectral_workload(100, 10),
            3,
            "float64",
            medium_size,
        ),
        Case("`KDTree.fit`", make_tree_build_workload("KDTree"), 3, "float64"),
        Case("`KDTree.fit`", make_tree_build_workload("KDTree"), 50, "duplicates"),
        Case("`RPTree.fit`", make_tree_build_workload("RPTree"), 8, "sorted"),
        Case('`RPTree(rule="mean").fit`', make_tree_build_workload("RPTree", rule="mean"), 100),
        Case("`KDTree.query`, 5 neighbors", make_tree_query_workload("KDTree", 5), 3, "float64"),
        Case("`KDTree.query`, 200 neighbors", make_tree_query_workload("KDTree", 200), 8),
        Case("`KDTree.query`, one row", make_tree_query_workload("KDTree", 15, 1), 8),
        Case("`RPTree.query`, 15 neighbors", make_tree_query_workload("RPTree", 15, 500), 50),
        Case(
            "`RPTree.quantize`",
            make_peerless_workload(lambda X: partial(lowdim.RPTree().fit(X).quantize, X)),
            50,
        ),
        Case(
            "Dimension by `mle`",
            make_dimension_workload("mle", "MLE"),
            50,
            max_peer_rows=medium_size,
        ),
        Case("Dimension by `twonn`", make_dimension_workload("twonn", "TwoNN"), 3, "float64"),
        Case(
            "Dimension by `local_pca`",
            make_dimension_workload("local_pca", "lPCA"),
            50,
            "frame",
            small_size,
        ),
        Case("Dimension by `covering`", make_dimension_workload("covering"), 50),
        Case("Dimension by `doubling`", make_dimension_workload("doubling"), 50),
        Case(
            "`reach`",
            make_peerless_workload(lambda X: partial(lowdim.geometry.reach, X, dimension=2)),
            3,
        ),
        Case(
            "`trustworthiness`, 5 neighbors",
            make_trustworthiness_workload(5),
            3,
            "float64",
            medium_size,
        ),
        Case(
            "`trustworthiness`, 50 neighbors",
            make_trustworthiness_workload(50),
            20_000,
            "sparse",
            medium_size,
        ),
        Case("`assess`", make_quality_workload("assess"), 50, "duplicates"),
        Case("`row_scores`", make_quality_workload("row_scores"), 50, "sorted"),
        Case("`distortion`, geodesic", make_quality_workload("distortion", geodesic=True), 50),
        Case(
            "`bounds.measured`",
            make_peerless_workload(lambda X: partial(lowdim.bounds.measured, X, 0.5)),
            300,
        ),
        Case("`Word2Vec`", make_word_training_workload("Word2Vec"), 20_000, "sparse"),
        Case(
            "`Word2Vec` by SVD",
            make_word_training_workload("Word2Vec", solver="svd", negative=1),
            20_000,
            "sparse",
        ),
        Case("`GloVe`", make_word_training_workload("GloVe"), 20_000, "sparse"),
        Case("`most_similar`", make_word_query_workload("most_similar"), 100),
        Case("`WordVectors.transform`", make_word_query_workload("transform"), 100),
        Case("`VAE`, one epoch", prepare_vae_epoch, 100),
        Case("`VAE.score`", make_network_workload("VAE", "score"), 100),
        Case(
            "`LinearAutoencoder.inverse_transform`",
            make_network_workload("LinearAutoencoder", "inverse_transform"),
            100,
        ),
        Case("`ParametricUMAP.transform`", make_network_workload("ParametricUMAP"), 100, "frame"),
        Case("`plot.embedding` to PNG", prepare_png_rendering, 3),
        Case("`save` and `load` a `KDTree`", make_save_load_workload("KDTree"), 50),
    ]


def measure_case(case: Case, row_counts: tuple[int, ...] = ROW_COUNTS) -> tuple[float, Row]:
    """Return the minimum speed ratio of a case, and its table row."""
    row, ratios = {"Work": case.label, "Columns": f"{case.column_count:,}, {case.input_kind}"}, []
    for row_count in row_counts:
        row[f"{row_count:,} rows"] = ""
        if case.input_kind != "sparse" and row_count * case.column_count > _MAX_ELEMENT_COUNT:
            continue
        run_lowdim, prepare_peer = case.prepare_calls(
            generate_input(row_count, case.column_count, case.input_kind)[0]
        )
        seconds = time_repeated(lambda call=run_lowdim: call)
        cell = f"{float(f'{1000 * seconds:.2g}'):,g}"
        if prepare_peer and row_count <= case.max_peer_rows:
            ratios.append(time_repeated(prepare_peer) / seconds)
            cell += f" (**{ratios[-1]:.2f}x**)" if ratios[-1] < 1 else f" ({ratios[-1]:.1f}x)"
        row[f"{row_count:,} rows"] = cell
    return min(ratios, default=np.inf), row


def sweep_estimators() -> Iterator[Row]:
    for _, row in sorted(map(measure_case, list_cases()), key=lambda pair: pair[0]):
        yield row


TABLES = {"wide": sweep_estimators}
