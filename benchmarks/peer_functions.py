"""Functions that run in the peers' worker. Those that take a model or factory accept lowdim's.

Each imports its peer when called, because the main environment imports this module and does not
have the peers.
"""

import functools
import os
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numba
import numpy as np
from scipy import sparse
from sklearn.preprocessing import normalize

UMAP_BACKENDS = ("pynndescent", "rinnd")
ModelFactory = Callable[[], Any]


# Any estimator


def fit_model(make_model: ModelFactory, X: Any) -> Any:
    return make_model().fit(X)


def fit_embedding(make_model: ModelFactory, X: Any, y: Any = None) -> Any:
    """Embed `X`, which may be only the first rows of the data that `y` labels."""
    return make_model().fit_transform(X, None if y is None else y[: X.shape[0]])


def transform_batch(model: Any, X: Any) -> tuple[Any, Any]:
    """Return the embeddings of the training data and of `X`."""
    return model.embedding_, model.transform(X)


def transform_each_row(model: Any, X: Any) -> tuple[Any, Any]:
    """As `transform_batch`, with one call for each row."""
    return model.embedding_, np.vstack([model.transform(row[None]) for row in X])


def invert_embedding(model: Any, embedding: Any, X: Any) -> Any:
    """Reconstruct the first `len(X)` rows from their `embedding`."""
    return model.inverse_transform(embedding[: len(X)])


def list_overlapping_slices(row_count: int) -> list[slice]:
    """Return ten slices, each of which shares 90% of its rows with the next."""
    return [slice(i * row_count // 19, (i + 10) * row_count // 19) for i in range(10)]


def fit_aligned_slices(make_model: ModelFactory, X: Any) -> list[Any]:
    slices = list_overlapping_slices(len(X))
    relations = [
        {row - a.start: row - b.start for row in range(b.start, a.stop)}
        for a, b in pairwise(slices)
    ]
    return list(make_model().fit([X[rows] for rows in slices], relations=relations).embeddings_)


# UMAP, t-SNE and PaCMAP


def make_umap(**params: Any) -> Any:
    import umap

    return umap.UMAP(**params)


def make_fast_umap(backend: str = "pynndescent", **params: Any) -> Any:
    """Return umap-learn in its fastest mode. It runs unseeded, since a seed can disable threads."""
    return make_umap(compatibility_layout=False, nearest_neighbor_backend=backend, **params)


def make_aligned_umap() -> Any:
    import umap

    return umap.AlignedUMAP()


def fit_open_tsne(X: Any) -> Any:
    """Return openTSNE's embedding, an array that also holds its index and optimizer."""
    import openTSNE

    return openTSNE.TSNE(n_jobs=-1).fit(X)


def embed_open_tsne(X: Any) -> Any:
    return np.asarray(fit_open_tsne(X))


def transform_open_tsne(embedding: Any, X: Any) -> tuple[Any, Any]:
    return np.asarray(embedding), np.asarray(embedding.transform(X))


def embed_pacmap(class_name: str, X: Any) -> Any:
    import pacmap

    return getattr(pacmap, class_name)().fit_transform(X)


def compute_tsne_affinities(indices: Any, distances: Any) -> sparse.coo_matrix:
    """Return openTSNE's joint probabilities at perplexity 30."""
    from openTSNE.affinity import joint_probabilities_nn

    return sparse.coo_matrix(joint_probabilities_nn(indices, distances.astype(np.float64), [30]))


def embed_rust_tsne(X: Any) -> Any:
    import manifolds_rs

    return manifolds_rs.TSNE(ann="nndescent", approx="fft_3k").fit_transform(np.asarray(X))


def embed_h2pack_tsne(X: Any) -> Any:
    import tsne_h2pack

    return tsne_h2pack.TSNE().fit_transform(np.asarray(X))


# Neighbor search


def compute_capped_manhattan(x: Any, y: Any) -> float:
    """Manhattan distance with each difference capped, as a user might write it."""
    total = np.float32(0)
    for j in range(len(x)):
        total += min(abs(x[j] - y[j]), np.float32(128))
    return total


@functools.cache
def compile_metric(metric: Any) -> Any:
    """Compile a function in this process: a compiled one is pickled with its Python's bytecode."""
    return numba.njit(fastmath=True)(metric) if callable(metric) else metric


def build_pynndescent_index(X: Any, k: int, metric: Any) -> Any:
    import pynndescent

    return pynndescent.NNDescent(X, metric=compile_metric(metric), n_neighbors=k, n_jobs=-1)


def build_rinnd_index(X: Any, k: int, metric: str, **options: Any) -> Any:
    import rinnd

    X = np.ascontiguousarray(X, np.float32)
    return rinnd.RINND(X, metric=metric, n_neighbors=k, normalize=metric == "cosine", **options)


def build_and_query(build_index: Callable[..., Any], queries: Any, X: Any) -> Any:
    return build_index(X, 15, "euclidean").query(queries, k=15)[0]


def search_pynndescent(X: Any, k: int, metric: Any) -> Any:
    return build_pynndescent_index(X, k, metric).neighbor_graph[0]


def search_rinnd(X: Any, k: int, metric: str) -> Any:
    return _prepend_self(build_rinnd_index(X, k, metric, graph_only=True).neighbor_graph[0], k)


def search_faiss(X: Any, k: int, metric: str) -> Any:
    """Search by Euclidean distance, which on unit vectors ranks as the cosine does."""
    import faiss

    index = faiss.IndexFlatL2(X.shape[1])
    index.add(normalize(X) if metric == "cosine" else np.asarray(X))
    builder = faiss.DeterministicNNDescent()
    builder.K = k
    builder.build(index)
    return _prepend_self(faiss.vector_to_array(builder.ids).reshape(len(X), -1), k)


def _prepend_self(indices: Any, k: int) -> Any:
    return np.column_stack([np.arange(len(indices)), indices[:, : k - 1]])


# Intrinsic dimension and word vectors. A `prepare_` function returns the call to be timed.


def estimate_dimension(estimator_name: str, X: Any) -> float:
    return prepare_dimension(estimator_name, X)().dimension_


def prepare_dimension(estimator_name: str, X: Any) -> Callable[[], Any]:
    import skdim

    model = getattr(skdim.id, estimator_name)()
    return functools.partial(model.fit_pw if estimator_name == "lPCA" else model.fit, X)


def prepare_skipgram(**corpus: Any) -> Callable[[], Any]:
    from gensim.models import Word2Vec

    return functools.partial(Word2Vec, sg=1, workers=len(os.sched_getaffinity(0)), **corpus)


def train_skipgram(corpus_path: str) -> tuple[dict[str, int], Any]:
    vectors = prepare_skipgram(corpus_file=corpus_path)().wv
    return vectors.key_to_index, vectors.vectors


def prepare_word_query(
    method_name: str, argument: Any, words: list[str], vectors: Any
) -> Callable[[], Any]:
    from gensim.models import KeyedVectors

    (model := KeyedVectors(vectors.shape[1])).add_vectors(words, vectors)
    return functools.partial(getattr(model, method_name), argument)
