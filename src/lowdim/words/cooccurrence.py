"""Co-occurrence counts, and the SVD of the shifted positive PMI (Levy and Goldberg 2014)."""

import numpy as np
from scipy.sparse import csr_matrix
from sklearn.utils.extmath import randomized_svd

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.progress import report_progress
from lowdim._core.threads import use_serial_blas
from lowdim.graph.set_operations import get_edge_rows, replace_weights
from lowdim.words.corpus import SENTENCE_END, EncodedCorpus, count_pairs, require_pair_memory

_ZERO_TOLERANCE = 1e-5  # Relative to the largest entry: about 100 float32 roundings.


def count_cooccurrences(
    corpus: EncodedCorpus,
    weights: Doubles,
    keep_probabilities: Doubles | None,
    rng: np.random.Generator,
) -> csr_matrix:
    """Return symmetric counts, where two words `offset` apart add `weights[offset - 1]`."""
    n = len(corpus.words)
    partial_counts: list[csr_matrix] = []
    for tokens, fraction in corpus.iter_chunks(keep_probabilities, rng):
        require_pair_memory(count_pairs(tokens, len(weights)), 64, len(weights))
        sentence_ids, rows, columns, values = np.cumsum(tokens == SENTENCE_END), [], [], []
        for offset, weight in enumerate(weights, 1):
            a, b = tokens[:-offset], tokens[offset:]
            is_pair = (sentence_ids[:-offset] == sentence_ids[offset:]) & (a != SENTENCE_END)
            a, b = a[is_pair], b[is_pair]
            rows.append(np.maximum(a, b))
            columns.append(np.minimum(a, b))
            values.append(np.full(len(a), weight))
            if not len(a):  # No sentence is longer than this offset.
                break
        indices = np.concatenate(rows), np.concatenate(columns)
        partial_counts.append(csr_matrix((np.concatenate(values), indices), (n, n)))
        # Merging matrices of similar size keeps the total cost at O(n log n).
        while len(partial_counts) > 1 and partial_counts[-2].nnz < 2 * partial_counts[-1].nnz:
            partial_counts.append(partial_counts.pop() + partial_counts.pop())
        report_progress(fraction)
    lower_triangle = sum(partial_counts[1:], partial_counts[0])
    return lower_triangle + lower_triangle.T


def compute_shifted_pmi(counts: csr_matrix, negative: int, exponent: float) -> csr_matrix:
    r"""Return :math:`\max(0, \log \frac{P(c | w)}{P_n(c)} - \log k)`, where k is `negative`."""
    totals = np.asarray(counts.sum(axis=1)).ravel()
    noise = (totals + 1e-300) ** exponent
    expected = negative * noise / noise.sum()
    ratios = counts.data / totals[get_edge_rows(counts)] / expected[counts.indices]
    return replace_weights(counts, np.log(ratios))


def factorize_matrix(
    matrix: csr_matrix, n_components: int, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    r"""Return :math:`U \sqrt S` and :math:`V \sqrt S`, zero-padded to `n_components` columns."""
    count = min(n_components, matrix.shape[0])
    with use_serial_blas():
        left, singular_values, right = randomized_svd(
            matrix, count, n_iter=4, n_oversamples=20, random_state=rng.integers(2**31)
        )
    words, contexts = (
        np.pad(factor * np.sqrt(singular_values), [(0, 0), (0, n_components - count)])
        for factor in (left, right.T)
    )
    return words, contexts


def find_nonzero_vectors(vectors: Floats) -> Array:
    """Return a mask of the rows of a factor that exceed rounding error."""
    magnitudes = np.abs(vectors).max(axis=1)
    return np.asarray(magnitudes > _ZERO_TOLERANCE * magnitudes.max())
