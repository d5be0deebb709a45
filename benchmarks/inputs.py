"""Synthetic inputs of any size, in the formats that users pass."""

import numpy as np
from scipy import sparse


def generate_clusters(
    row_count: int, column_count: int, seed: int = 0, row_offset: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """Return float32 rows on 40 curved, noisy manifolds of unequal size, and their labels.

    The manifolds depend only on `seed`, so calls with different `row_offset` generate blocks of one
    data set.
    """
    structure_rng, rank = np.random.default_rng(seed), min(column_count, 10)
    proportions, centers = (
        structure_rng.dirichlet(np.full(40, 3.0)),
        structure_rng.normal(size=(40, column_count)),
    )
    rng = np.random.default_rng([seed, row_offset, 1])
    labels = rng.choice(40, row_count, p=proportions)
    X = rng.standard_normal((row_count, column_count), np.float32)
    X *= np.float32(0.03)
    for label, center in enumerate(centers.astype(np.float32)):
        axes = structure_rng.standard_normal((rank, column_count), np.float32) * np.float32(0.3)
        axes *= np.geomspace(1, 0.3, rank, dtype=np.float32)[:, None]
        rows = np.flatnonzero(labels == label)
        X[rows] += center + np.tanh(rng.standard_normal((len(rows), rank), np.float32) @ axes)
    return X, labels


def generate_embeddings(row_count: int, column_count: int, seed: int = 0) -> np.ndarray:
    """Return unit float32 rows like text embeddings: each mixes two of 3,000 related topics.

    The variance of the i-th principal axis falls as 1 / i, so no projection preserves neighbors.
    """
    rng = np.random.default_rng(seed)
    scales = np.arange(1, column_count + 1, dtype=np.float32) ** -0.5
    rotation = np.linalg.qr(rng.standard_normal((column_count, column_count), np.float32))[0]

    def draw_rows(count: int) -> np.ndarray:
        return (rng.standard_normal((count, column_count), np.float32) * scales) @ rotation

    topics = draw_rows(60)[rng.integers(60, size=3000)] + 0.8 * draw_rows(3000)
    X = np.empty((row_count, column_count), np.float32)
    for block in np.array_split(X, 1 + row_count // 100_000):
        first, second = topics[rng.integers(3000, size=(2, len(block)))]
        block[:] = first + 0.5 * second + 1.1 * draw_rows(len(block))
        block /= np.linalg.norm(block, axis=1, keepdims=True)
    return X


def generate_word_counts(
    row_count: int, column_count: int, seed: int = 0
) -> tuple[sparse.csr_matrix, np.ndarray]:
    """Return a sparse document-term matrix with 40 topics, and each row's topic."""
    rng = np.random.default_rng(seed)
    labels, document_length = rng.integers(40, size=row_count), 60
    ranks = (column_count ** rng.random((row_count, document_length))).astype(
        np.int64
    ) - 1  # Zipf's law.
    shifts = (
        (rng.random((row_count, document_length)) < 0.5) * labels[:, None] * (column_count // 40)
    )
    entries = (
        np.ones(row_count * document_length, np.float32),
        ((ranks + shifts) % column_count).ravel(),
    )
    X = sparse.csr_matrix(
        (*entries, np.arange(row_count + 1) * document_length), (row_count, column_count)
    )
    X.sum_duplicates()
    return X, labels


def generate_input(
    row_count: int, column_count: int, input_kind: str = "float32"
) -> tuple[object, np.ndarray]:
    """Return labeled rows of one kind: float32, float64, frame, sparse, duplicates or sorted."""
    if input_kind == "sparse":
        return generate_word_counts(row_count, column_count)
    X, labels = generate_clusters(row_count, column_count)
    if input_kind == "duplicates":  # 90% of the rows are duplicates.
        rows = np.random.default_rng(0).integers(row_count // 10, size=row_count)
    else:
        rows = np.lexsort((X[:, 0], labels)) if input_kind == "sorted" else slice(None)
    if input_kind == "frame":
        import pandas as pd

        return pd.DataFrame(X.astype(np.float64)).add_prefix("x"), labels
    return X[rows].astype(np.float64 if input_kind == "float64" else np.float32), labels[rows]
