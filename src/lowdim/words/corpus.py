"""Read a corpus once, count its words, and spool their integer IDs to disk for later passes."""

import itertools
import os
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO

import numpy as np

from lowdim._core.arrays import Doubles, Ints, Longs, invert_permutation
from lowdim._core.memory import require_additional_memory

type Corpus = str | os.PathLike[str] | Iterable[Iterable[str]]
"""The path of a UTF-8 file with one sentence per line, or tokenized sentences."""

SENTENCE_END = -1
"""The token that ends a sentence. No window crosses it."""
_SENTENCE_MARKER = "\0"  # The word, with ID 0, that becomes `SENTENCE_END`.
# Tokens per chunk. Larger chunks amortize Python overhead and thread barriers, but all pairs of a
# chunk are in memory at once, and the learning rate is constant within it.
_CHUNK_SIZE = 1 << 17
# Tokens per shuffled segment. Shorter segments mix the corpus better, but each one costs a seek and
# loses the pairs that cross its boundary.
_SEGMENT_SIZE = 1 << 10
# Subsampling keeps all words of up to about this count, so that a small corpus keeps its pairs. At
# the default `sample`, it has no effect on corpora of 100,000 words or more.
_MIN_SUBSAMPLING_COUNT = 100


def _iter_file_words(path: str | os.PathLike[str]) -> Iterator[list[str]]:
    """Yield chunks of words. A line is a sentence, and may be as long as the file."""
    with open(path, encoding="utf-8-sig") as file:
        partial_word = ""
        try:
            while text := file.read(8 * _CHUNK_SIZE):
                if _SENTENCE_MARKER in text:
                    raise UnicodeError("it contains a NUL byte")
                words = (partial_word + text).replace("\n", f" {_SENTENCE_MARKER} ").split()
                partial_word = "" if text[-1].isspace() else words.pop()
                yield words
        except UnicodeError as error:
            raise ValueError(f"{path} is not UTF-8 text: {error}.") from None
        yield partial_word.split()


def _iter_sentence_words(sentences: Iterable[Iterable[str]]) -> Iterator[list[str]]:
    words: list[str] = []
    for sentence in sentences:
        if isinstance(sentence, str | bytes) or not isinstance(sentence, Iterable):
            raise ValueError(
                f"A sentence must be a list of words, not {sentence!r:.40}. Split it first."
            )
        words.extend(sentence)
        words.append(_SENTENCE_MARKER)
        if len(words) >= _CHUNK_SIZE:
            yield words
            words = []
    yield words


def count_pairs(tokens: Ints, window: int) -> int:
    """Return the number of unordered token pairs that share a sentence and are within `window`."""
    lengths = np.diff(np.flatnonzero(tokens == SENTENCE_END), prepend=-1, append=len(tokens)) - 1
    max_offsets = np.clip(lengths - 1, 0, window)
    return int((max_offsets * lengths - max_offsets * (max_offsets + 1) // 2).sum())


def require_pair_memory(pair_count: int, bytes_per_pair: int, window: int) -> None:
    """Raise `MemoryError` unless the pairs of one chunk of the corpus fit."""
    job = f"Listing {pair_count:,} pairs of words with window={window}"
    require_additional_memory(
        bytes_per_pair * pair_count, job, "Lower window, or split long sentences."
    )


@dataclass(frozen=True)
class EncodedCorpus:
    """A corpus whose tokens are indices into `words`."""

    words: list[str]
    """The words that occur at least `min_count` times, most frequent first."""
    counts: Longs
    spool: IO[bytes]
    """The corpus as int32 IDs, which number all distinct words by first occurrence."""
    tokens_by_id: Ints
    """Each ID's index in `words`, or -1 for rare words and the sentence marker."""
    spool_length: int

    def iter_chunks(
        self, keep_probabilities: Doubles | None, rng: np.random.Generator
    ) -> Iterator[tuple[Ints, float]]:
        """Yield consecutive chunks of tokens, each with the fraction of the corpus before it.

        Rare words are dropped, and the others are subsampled by `keep_probabilities`. A chunk ends
        at its last sentence boundary, if it has one.
        """
        remainder = np.empty(0, np.int32)
        for start in range(0, self.spool_length, _CHUNK_SIZE):
            ids = self._read_ids(start, _CHUNK_SIZE)
            tokens = np.append(remainder, self._subsample_tokens(ids, keep_probabilities, rng))
            ends = np.flatnonzero(tokens == SENTENCE_END)
            is_last = start + _CHUNK_SIZE >= self.spool_length
            stop = len(tokens) if is_last or not len(ends) else ends[-1] + 1
            yield tokens[:stop], start / self.spool_length
            remainder = tokens[stop:]

    def iter_shuffled_chunks(
        self, keep_probabilities: Doubles | None, rng: np.random.Generator
    ) -> Iterator[tuple[Ints, float]]:
        """Like `iter_chunks`, but each chunk consists of randomly ordered corpus segments."""
        # The random shift moves the segment boundaries in each epoch.
        shifted_starts = np.arange(-rng.integers(_SEGMENT_SIZE), self.spool_length, _SEGMENT_SIZE)
        starts, separator = rng.permutation(shifted_starts).tolist(), np.zeros(1, np.int32)
        segments_per_chunk = _CHUNK_SIZE // _SEGMENT_SIZE
        for first in range(0, len(starts), segments_per_chunk):
            segments = (
                self._read_ids(max(start, 0), _SEGMENT_SIZE + min(start, 0))
                for start in starts[first : first + segments_per_chunk]
            )
            ids = np.concatenate([part for segment in segments for part in (segment, separator)])
            yield self._subsample_tokens(ids, keep_probabilities, rng), first / len(starts)

    def _read_ids(self, start: int, count: int) -> Ints:
        self.spool.seek(4 * start)
        return np.frombuffer(self.spool.read(4 * count), np.int32)

    def _subsample_tokens(
        self, ids: Ints, keep_probabilities: Doubles | None, rng: np.random.Generator
    ) -> Ints:
        tokens = self.tokens_by_id[ids]
        keep_mask = tokens >= 0
        if keep_probabilities is not None:
            keep_mask &= rng.random(len(ids)) < keep_probabilities[tokens]
        return tokens[keep_mask | (ids == 0)]

    def compute_keep_probabilities(self, sample: float) -> Doubles | None:
        r"""Return :math:`\sqrt{t / f} + t / f` for each word frequency f, or None to keep all."""
        ratios = max(sample * self.counts.sum(), _MIN_SUBSAMPLING_COUNT) / self.counts
        return np.sqrt(ratios) + ratios if sample else None


@contextmanager
def read_corpus(corpus: Corpus, min_count: int) -> Iterator[EncodedCorpus]:
    """Encode `corpus`, iterating over it only once. The spool is deleted on exit."""
    if isinstance(corpus, str | os.PathLike):
        chunks = _iter_file_words(corpus)
    elif isinstance(corpus, Iterable):
        chunks = _iter_sentence_words(corpus)
    else:
        raise ValueError(
            f"A corpus must be a path or an iterable of lists of words, not {corpus!r:.40}."
        )
    ids_by_word: dict[str, int] = defaultdict(itertools.count(1).__next__, {_SENTENCE_MARKER: 0})
    counts = np.zeros(1, np.int64)
    with tempfile.TemporaryFile() as spool:
        for words in chunks:
            ids = np.fromiter(map(ids_by_word.__getitem__, words), np.int32, len(words))
            counts = np.pad(counts, (0, len(ids_by_word) - len(counts)))
            np.add.at(counts, ids, 1)
            spool.write(ids.tobytes())
        distinct_words, spool_length = list(ids_by_word), int(counts.sum())
        if invalid_words := [word for word in distinct_words if not isinstance(word, str)]:
            raise ValueError(f"A word must be a string, not {invalid_words[0]!r}.")
        counts[0] = 0
        order = np.argsort(-counts, kind="stable")[: (counts >= min_count).sum()]
        if len(order) < 2:
            raise ValueError(
                f"The corpus has {counts.sum():,} words, and fewer than two of them occur "
                f"min_count={min_count} times."
            )
        del ids_by_word
        yield EncodedCorpus(
            [str(distinct_words[i]) for i in order],
            counts[order],
            spool,
            invert_permutation(order, len(distinct_words)),
            spool_length,
        )
