r"""GloVe (Pennington, Socher and Manning 2014), trained by stratified AdaGrad.

.. math:: \sum_{ij} \min(1, X_{ij} / x_{max})^{3/4} (w_i \cdot c_j + b_i + b'_j - \log X_{ij})^2

AdaGrad keeps one accumulator per vector instead of one per component.
"""

import functools
import math
from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Doubles, Floats, Ints, Longs, compute_prefix_sum
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.progress import report_progress
from lowdim._core.simd import SIMD_WIDTH, load, prefetch_row, reduce_sum, splat, store
from lowdim.graph.set_operations import get_edge_rows
from lowdim.words.stratified_sgd import (
    BLOCK_COUNT,
    GROUP_COUNT,
    compute_dot_product,
    initialize_vectors,
    run_strata,
)

# Pairs to prefetch ahead: enough to cover memory latency, and few enough to stay in L1.
_PREFETCH_DISTANCE = 6
# Gradient clipping. It is far above a typical error in a log count, so it only limits divergence.
_MAX_GRADIENT = 10.0
# The scalar state of a word or context: its bias, and AdaGrad's two accumulators.
_BIAS, _BIAS_SQUARES, _VECTOR_SQUARES = range(3)

type _TrainingData = tuple[Longs, Ints, Floats]
type _ModelState = tuple[np.float32, np.float32, Floats, Floats, Floats]


@inline_in_kernel
def _train_block(
    pairs: Ints,
    targets: Floats,
    learning_rate: np.float32,
    inverse_size: np.float32,
    words: Floats,
    contexts: Floats,
    scalar_state: Floats,
    padded_size: int,
) -> float:
    loss, limit = 0.0, np.float32(_MAX_GRADIENT)
    for i in range(len(pairs)):
        next_pair = pairs[min(i + _PREFETCH_DISTANCE, len(pairs) - 1)]
        prefetch_row(words[next_pair[0]])
        prefetch_row(contexts[next_pair[1]])
        word, context = words[pairs[i, 0]], contexts[pairs[i, 1]]
        word_state = scalar_state[0, pairs[i, 0] % GROUP_COUNT, pairs[i, 0] // GROUP_COUNT]
        context_state = scalar_state[1, pairs[i, 1] % GROUP_COUNT, pairs[i, 1] // GROUP_COUNT]
        error = (
            compute_dot_product(word, context, padded_size)
            + word_state[_BIAS]
            + context_state[_BIAS]
            - targets[i, 0]
        )
        gradient = targets[i, 1] * error
        loss += float(gradient * error)
        gradient = -limit if gradient < -limit else limit if gradient > limit else gradient
        word_step = splat(learning_rate * gradient / math.sqrt(word_state[_VECTOR_SQUARES]))
        context_step = splat(learning_rate * gradient / math.sqrt(context_state[_VECTOR_SQUARES]))
        word_squares = context_squares = splat(0)
        for offset in range(0, padded_size, SIMD_WIDTH):
            w, c = load(word, offset), load(context, offset)
            word_squares, context_squares = word_squares + w * w, context_squares + c * c
            store(word, offset, w - word_step * c)
            store(context, offset, c - context_step * w)
        word_state[_VECTOR_SQUARES] += (
            gradient * gradient * inverse_size * reduce_sum(context_squares)
        )
        context_state[_VECTOR_SQUARES] += (
            gradient * gradient * inverse_size * reduce_sum(word_squares)
        )
        for state in (word_state, context_state):
            state[_BIAS] -= learning_rate * gradient / math.sqrt(state[_BIAS_SQUARES])
            state[_BIAS_SQUARES] += gradient * gradient
    return loss


@functools.cache
def _build_training_kernel(padded_size: int) -> Callable[..., None]:
    @kernel(writes="model losses", fastmath=True)
    def train_blocks(
        blocks: Longs, data: _TrainingData, model: _ModelState, losses: Doubles
    ) -> None:
        offsets, pairs, targets = data
        learning_rate, inverse_size, words, contexts, scalar_state = model
        for block in blocks:
            span = slice(offsets[block], offsets[block + 1])
            losses[block] = _train_block(
                pairs[span],
                targets[span],
                learning_rate,
                inverse_size,
                words,
                contexts,
                scalar_state,
                padded_size,
            )

    return train_blocks


def train_glove(
    counts: csr_matrix,
    n_components: int,
    epochs: int,
    x_max: float,
    learning_rate: float,
    rng: np.random.Generator,
) -> tuple[Floats, Floats, Doubles]:
    """Return the word vectors, the context vectors, and the mean loss of each epoch."""
    n, order = counts.shape[0], rng.permutation(counts.nnz)
    pairs = np.column_stack([get_edge_rows(counts), counts.indices]).astype(np.int32)
    blocks = (pairs[:, 0] % GROUP_COUNT * GROUP_COUNT + pairs[:, 1] % GROUP_COUNT).astype(np.uint8)
    order = order[np.argsort(blocks[order], kind="stable")]
    offsets = compute_prefix_sum(np.bincount(blocks, minlength=BLOCK_COUNT))
    pairs, values = pairs.take(order, axis=0), counts.data.astype(np.float32)[order]
    targets = np.column_stack([np.log(values), np.minimum(values / np.float32(x_max), 1) ** 0.75])
    words, contexts = (
        initialize_vectors(n, n_components, 0.5 / n_components, rng) for _ in range(2)
    )
    # Each group is contiguous and padded, to prevent false sharing between threads.
    scalar_state = np.ones((2, GROUP_COUNT, n // GROUP_COUNT + SIMD_WIDTH, 3), np.float32)
    scalar_state[..., _BIAS] = 0
    train_blocks, losses = _build_training_kernel(words.shape[1]), np.zeros(BLOCK_COUNT)
    model = np.float32(learning_rate), np.float32(1 / n_components), words, contexts, scalar_state
    data = offsets, pairs, targets
    loss_curve = np.empty(epochs)
    for epoch in range(epochs):
        run_strata(lambda blocks: train_blocks(blocks, data, model, losses), len(pairs), rng)
        loss_curve[epoch] = losses.sum() / max(len(pairs), 1)
        report_progress((epoch + 1) / epochs)
    return words[:, :n_components].copy(), contexts[:, :n_components].copy(), loss_curve
