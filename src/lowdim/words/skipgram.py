r"""Skip-gram with negative sampling (Mikolov et al. 2013).

For each word w and context c in its window, it maximizes

.. math:: \log \sigma(w \cdot c) + \sum_{i=1}^k \log \sigma(-w \cdot n_i), \quad n_i \sim f^{0.75}

For stratified SGD, the two terms are separate events that each lie in one block: the first in its
context's group, and the second in a group drawn in proportion to its noise probability.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Floats, Ints, Longs
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.progress import report_progress
from lowdim._core.rng import draw_bounded_integer, hash_splitmix64
from lowdim._core.simd import SIMD_WIDTH, allocate_scratch, load, prefetch_row, splat, store
from lowdim._core.threads import run_parallel_blocks
from lowdim.words.corpus import SENTENCE_END, EncodedCorpus, count_pairs, require_pair_memory
from lowdim.words.stratified_sgd import (
    BLOCK_COUNT,
    GROUP_COUNT,
    compute_dot_product,
    initialize_vectors,
    run_strata,
)

_NEGATIVE_EVENT = -1  # The context of an event that draws negative samples.
# Events that share one draw of negative samples. Reuse keeps those vectors in L1, but correlates
# the updates.
_EVENTS_PER_DRAW = 4
# Tokens per task of event generation: 16 tasks per chunk. It seeds the draws, so it is fixed.
_EVENT_BLOCK_TOKENS = 1 << 13
# Events to prefetch ahead: enough to cover memory latency, and few enough to stay in L1.
_PREFETCH_DISTANCE = 4
# The sigmoid lookup table. Beyond ±8 the sigmoid is within 0.0004 of its limits, and these steps
# give an error under 0.001 in 8 KiB.
_MAX_LOGIT, _SIGMOID_STEPS = 8.0, 2048
_SIGMOID_TABLE = (
    1 / (1 + np.exp(-np.linspace(-_MAX_LOGIT, _MAX_LOGIT, _SIGMOID_STEPS + 1)))
).astype(np.float32)


@dataclass(frozen=True)
class SkipGramOptions:
    """The parameters of `lowdim.Word2Vec`."""

    n_components: int
    window: int
    negative: int
    epochs: int
    sample: float
    ns_exponent: float
    learning_rate: float


@kernel(writes="cursors events")
def _generate_events(
    tokens: Ints,
    start: int,
    stop: int,
    window: int,
    seed: int,
    group_table: Array,
    cursors: Longs,
    events: Ints,
) -> None:
    """Write each block's events at its cursor. With empty `events`, only advance the cursors."""
    state = hash_splitmix64(seed + start)
    for i in range(start, stop):
        word = tokens[i]
        if word == SENTENCE_END:
            continue
        state, window_reduction = draw_bounded_integer(state, window)
        for direction in (-1, 1):
            for distance in range(1, window - np.int64(window_reduction) + 1):
                j = i + direction * distance
                if j < 0 or j >= len(tokens) or tokens[j] == SENTENCE_END:
                    break
                state, slot = draw_bounded_integer(state, len(group_table))
                for group, context in (
                    (tokens[j] % GROUP_COUNT, tokens[j]),
                    (np.int64(group_table[slot]), np.int32(_NEGATIVE_EVENT)),
                ):
                    block = word % GROUP_COUNT * GROUP_COUNT + group
                    if len(events):
                        events[cursors[block], 0], events[cursors[block], 1] = word, context
                    cursors[block] += 1


@inline_in_kernel
def _draw_negatives(
    state: np.uint64, unigram_table: Ints, out: Ints, contexts: Floats
) -> np.uint64:
    for j in range(len(out)):
        state, offset = draw_bounded_integer(state, len(unigram_table))
        out[j] = unigram_table[offset]
        prefetch_row(contexts[out[j]])
    return state


@functools.cache
def _build_training_kernel(padded_size: int) -> Callable[..., None]:
    @kernel(writes="negatives steps words contexts")
    def train_block(
        events: Ints,
        unigram_table: Ints,
        seed: int,
        learning_rate: np.float32,
        sigmoid: Floats,
        negatives: Ints,
        steps: Floats,
        words: Floats,
        contexts: Floats,
    ) -> None:
        word_update, negative_event_count = allocate_scratch(padded_size), 0
        state = _draw_negatives(hash_splitmix64(seed), unigram_table, negatives[0], contexts)
        state = _draw_negatives(state, unigram_table, negatives[1], contexts)
        for i in range(len(events)):
            next_event = events[min(i + _PREFETCH_DISTANCE, len(events) - 1)]
            prefetch_row(words[next_event[0]])
            prefetch_row(contexts[max(next_event[1], 0)])
            word, is_positive = words[events[i, 0]], events[i, 1] != _NEGATIVE_EVENT
            targets = (
                events[i, 1:]
                if is_positive
                else negatives[negative_event_count // _EVENTS_PER_DRAW % 2]
            )
            for j in range(len(targets)):
                logit = compute_dot_product(word, contexts[targets[j]], padded_size)
                table_index = (logit + np.float32(_MAX_LOGIT)) * np.float32(
                    _SIGMOID_STEPS / 2 / _MAX_LOGIT
                )
                table_index = table_index if table_index > 0 else np.float32(0)
                probability = sigmoid[
                    np.int32(table_index + np.float32(0.5))
                    if table_index < _SIGMOID_STEPS
                    else _SIGMOID_STEPS
                ]
                steps[j] = (np.float32(is_positive) - probability) * learning_rate
            for offset in range(0, padded_size, SIMD_WIDTH):
                store(word_update, offset, splat(0))
            for j in range(len(targets)):
                context, step = contexts[targets[j]], splat(steps[j])
                for offset in range(0, padded_size, SIMD_WIDTH):
                    context_values = load(context, offset)
                    store(word_update, offset, load(word_update, offset) + step * context_values)
                    store(context, offset, context_values + step * load(word, offset))
            for offset in range(0, padded_size, SIMD_WIDTH):
                store(word, offset, load(word, offset) + load(word_update, offset))
            negative_event_count += not is_positive
            if not is_positive and negative_event_count % _EVENTS_PER_DRAW == 0:
                state = _draw_negatives(
                    state,
                    unigram_table,
                    negatives[(negative_event_count // _EVENTS_PER_DRAW + 1) % 2],
                    contexts,
                )

    return train_block


def _build_unigram_table(weights: Array, size: int) -> Ints:
    """Return a sampling table in which each index occurs in proportion to its weight."""
    quantiles = (np.arange(size) + 0.5) * (weights.sum() / size)
    indices = np.searchsorted(np.cumsum(weights), quantiles)
    return np.minimum(indices, len(weights) - 1).astype(np.int32)


def train_skipgram(
    corpus: EncodedCorpus, options: SkipGramOptions, rng: np.random.Generator
) -> tuple[Floats, Floats, Array]:
    """Return the word vectors, the context vectors, and a mask of the words that had a context.

    The learning rate decays linearly to zero.
    """
    n, weights = len(corpus.words), corpus.counts**options.ns_exponent
    words = initialize_vectors(n, options.n_components, 1 / options.n_components, rng)
    contexts = initialize_vectors(n, options.n_components, 0, rng)
    train_block = _build_training_kernel(words.shape[1])
    unigram_tables = [
        _build_unigram_table(weights[g::GROUP_COUNT], 4096 + 2 * n) * GROUP_COUNT + g
        for g in range(min(GROUP_COUNT, n))
    ]
    group_weights = np.bincount(np.arange(n) % GROUP_COUNT, weights)
    group_table = _build_unigram_table(group_weights, 4096).astype(np.uint8)
    has_context = np.zeros(n, bool)

    def train_chunk(tokens: Ints, progress: float) -> None:
        # A pair gives two events in each direction, of 8 bytes, which are copied once.
        require_pair_memory(count_pairs(tokens, options.window), 64, options.window)
        is_pair = (tokens[:-1] != SENTENCE_END) & (tokens[1:] != SENTENCE_END)
        has_context[tokens[:-1][is_pair]] = has_context[tokens[1:][is_pair]] = True
        seed, events_by_start = int(rng.integers(2**62)), {}
        learning_rate = np.float32(options.learning_rate * max(1 - progress, 1e-3))

        def generate_block(start: int, stop: int) -> None:
            arguments = (tokens, start, stop, options.window, seed, group_table)
            counts = np.zeros(BLOCK_COUNT, np.int64)
            _generate_events(*arguments, counts, np.empty((0, 2), np.int32))
            cursors, events = np.cumsum(counts) - counts, np.empty((counts.sum(), 2), np.int32)
            _generate_events(*arguments, cursors, events)
            events_by_start[start] = np.split(events, cursors[:-1])

        def update_blocks(blocks: Longs) -> None:
            scratch = (
                np.empty((2, options.negative), np.int32),
                np.empty(options.negative, np.float32),
            )
            starts = sorted(events_by_start)
            for block in blocks.tolist():
                events = np.concatenate([events_by_start[start][block] for start in starts])
                if len(events):
                    unigram_table = unigram_tables[block % GROUP_COUNT]
                    train_block(
                        events,
                        unigram_table,
                        seed - 1 - block,
                        learning_rate,
                        _SIGMOID_TABLE,
                        *scratch,
                        words,
                        contexts,
                    )

        run_parallel_blocks(len(tokens), _EVENT_BLOCK_TOKENS, generate_block)
        run_strata(update_blocks, 2 * options.window * len(tokens), rng)

    keep_probabilities = corpus.compute_keep_probabilities(options.sample)
    for epoch in range(options.epochs):
        for tokens, fraction in corpus.iter_shuffled_chunks(keep_probabilities, rng):
            train_chunk(tokens, progress := (epoch + fraction) / options.epochs)
            report_progress(progress)
    return (
        words[:, : options.n_components].copy(),
        contexts[:, : options.n_components].copy(),
        has_context,
    )
