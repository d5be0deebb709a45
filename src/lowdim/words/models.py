"""The word embedding estimators, `Word2Vec` and `GloVe`, and their base class for queries."""

import difflib
import warnings
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, field
from itertools import compress
from typing import Self

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats, Longs
from lowdim._core.estimator import Estimator, RandomStateLike, define_estimator
from lowdim._core.limits import (
    MAX_ITERATIONS,
    MAX_NEGATIVE_SAMPLES,
    MAX_VECTOR_COMPONENTS,
    MAX_WINDOW,
)
from lowdim._core.memory import require_memory
from lowdim._core.progress import track_stage
from lowdim._core.rng import draw_seed
from lowdim._core.schema import (
    INTEGER_DTYPES,
    ArrayField,
    InstanceField,
    Schema,
    Sizes,
    State,
    require_valid,
)
from lowdim._core.threads import use_threads
from lowdim._core.validation import check_choice, check_integer, check_n_jobs, check_number
from lowdim.words.cooccurrence import (
    compute_shifted_pmi,
    count_cooccurrences,
    factorize_matrix,
    find_nonzero_vectors,
)
from lowdim.words.corpus import Corpus, EncodedCorpus, read_corpus
from lowdim.words.glove import train_glove
from lowdim.words.similarity import find_top_cosine
from lowdim.words.skipgram import SkipGramOptions, train_skipgram

Words = str | Iterable[str]

# Words that occur only alone, as in headings or baskets of one item, cannot be trained.
# If they are most of the vocabulary, the corpus is not split into words.
_MAX_ISOLATED_FRACTION = 0.5
# The SVD of real text omits about 1% of the words. Above this fraction, a parameter is unsuitable.
_MAX_OMITTED_FRACTION = 0.1
_NO_CONTEXT_MESSAGE = (
    "no other word remains in their sentences after min_count and subsampling. Split each "
    "sentence into words, with one sentence on each line of a file, or lower min_count."
)

# A cache of each model's word list, which takes as long to build as a query. It is not saved.
_word_lists: weakref.WeakKeyDictionary[WordVectors, list[str]] = weakref.WeakKeyDictionary()


def _describe_untrained(corpus: EncodedCorpus, is_trained: Array) -> str:
    return (
        f"{np.count_nonzero(~is_trained):,} of the {len(corpus.words):,} words, such as "
        f"{corpus.words[is_trained.argmin()]!r:.60}, get no vector"
    )


def _check_vocabulary(state: State, sizes: Sizes) -> None:
    is_valid = list(state["vocabulary_"].values()) == list(range(sizes["n_words"]))
    require_valid(is_valid, "vocabulary_", "list the rows of vectors_ in order")


_VECTOR_FIELDS = {
    "vectors_": ArrayField("n_words n_components"),
    "vocabulary_": InstanceField(dict),
}
_TRAINED_FIELDS = {**_VECTOR_FIELDS, "counts_": ArrayField("n_words", INTEGER_DTYPES)}


class WordVectors(Estimator):
    """Word vectors, with lookup, similarity and analogy queries.

    Attributes
    ----------
    vectors_ : ndarray of shape (n_words, n_components), float32
    vocabulary_ : dict
        Each word's row, the most frequent word first.
    """

    vectors_: Floats
    vocabulary_: dict[str, int]
    # Only the subclasses, which are trained, have these.
    n_components: int
    min_count: int
    learning_rate: float
    random_state: RandomStateLike
    counts_: Longs

    state_schema = Schema(_VECTOR_FIELDS, _check_vocabulary)

    def transform(self, X: Words) -> Floats:
        """Return a row for each of the words `X`."""
        self._require_fit("vectors_")
        rows = self._get_rows(X)
        return self.vectors_[rows]

    def most_similar(
        self, positive: Words, negative: Words = (), topn: int = 10
    ) -> list[tuple[str, float]]:
        """Return the other words nearest, by cosine, to a sum of unit vectors, with the cosines."""
        self._require_fit("vectors_")
        positive_rows, negative_rows = self._get_rows(positive), self._get_rows(negative)
        if not positive_rows + negative_rows:
            raise ValueError("most_similar requires at least one word in positive or negative.")
        with use_threads(check_n_jobs(vars(self).get("n_jobs"))):
            top_rows, cosines = find_top_cosine(
                self.vectors_, positive_rows, negative_rows, check_integer("topn", topn, 1)
            )
        return list(zip(self._get_words(top_rows.tolist()), cosines.tolist(), strict=True))

    def analogy(self, a: str, b: str, c: str, topn: int = 1) -> list[tuple[str, float]]:
        """Complete "a is to b as c is to ..."."""
        return self.most_similar([b, c], [a], topn)

    def _get_words(self, rows: list[int]) -> list[str]:
        words = _word_lists.get(self, [])
        if not all(row < len(words) and self.vocabulary_.get(words[row]) == row for row in rows):
            words = _word_lists[self] = list(self.vocabulary_)
        return [words[row] for row in rows]

    def _get_rows(self, words: Words) -> list[int]:
        words = [words] if isinstance(words, str) else words
        try:
            return [self.vocabulary_[word] for word in words]
        except KeyError as error:
            suggestions = difflib.get_close_matches(
                str(error.args[0]), list(self.vocabulary_)[:20_000], 3
            )
            hint = f" Did you mean {' or '.join(map(repr, suggestions))}?" if suggestions else ""
            raise KeyError(f"{error} is not in the vocabulary.{hint}") from None

    def fit(self, X: Corpus, y: object = None) -> Self:
        """Raise `TypeError`: vectors that were read from a file cannot be trained."""
        raise TypeError("These vectors were read from a file. Fit a Word2Vec or a GloVe instead.")

    @contextmanager
    def _open_training_corpus(
        self, X: Corpus
    ) -> Iterator[tuple[EncodedCorpus, np.random.Generator]]:
        n_components = check_integer("n_components", self.n_components, 1, MAX_VECTOR_COMPONENTS)
        min_count = check_integer("min_count", self.min_count, 1)
        rng = np.random.default_rng(draw_seed(self.random_state))
        with self._fit_transaction(), read_corpus(X, min_count) as corpus:
            job = f"{len(corpus.words):,} vectors of n_components={n_components}"
            require_memory(24 * len(corpus.words) * n_components, job, "Raise min_count.")
            yield corpus, rng
            if not np.abs(self.vectors_).max() < 1e6:
                raise ValueError(f"Training diverged. Lower learning_rate={self.learning_rate}.")

    def _set_vocabulary(
        self, corpus: EncodedCorpus, is_trained: Array, cause: str, **vectors: Floats
    ) -> None:
        """Store the trained words, and their rows of `vectors` under those attribute names."""
        if not is_trained.all():
            summary = _describe_untrained(corpus, is_trained)
            if np.mean(~is_trained) > _MAX_ISOLATED_FRACTION:
                raise ValueError(f"{summary}: {cause}")
            warnings.warn(f"{summary} and are not in the vocabulary: {cause}", stacklevel=3)
            vectors = {name: matrix[is_trained] for name, matrix in vectors.items()}
        for name, matrix in vectors.items():
            setattr(self, name, matrix)
        self.vocabulary_ = {
            word: row for row, word in enumerate(compress(corpus.words, is_trained))
        }
        self.counts_ = corpus.counts[is_trained]


@define_estimator
class Word2Vec(WordVectors):
    r"""Skip-gram with negative sampling (Mikolov et al. 2013), by SGD or matrix factorization.

    At the optimum, the dot product of a word vector and a context vector is their pointwise mutual
    information (PMI) minus :math:`\log k` (Levy and Goldberg 2014).

    Parameters
    ----------
    n_components : int, default=100
    window : int, default=5
        The maximum distance to a context word. Each word's window is shortened at random, so
        closer contexts have more weight.
    negative : int, default=5
        k, the number of negative samples per pair.
    min_count : int, default=5
        Words with fewer occurrences are ignored.
    epochs : int, default=5
        The number of passes over the corpus with solver="sgd".
    solver : {"sgd", "svd"}, default="sgd"
        "svd" factorizes the positive part of the shifted PMI matrix.
    sample : float, default=0.001
        Words with a higher frequency, and a count above 100, are subsampled. 0 disables this.
    ns_exponent : float, default=0.75
        Negative samples are drawn in proportion to this power of the word frequencies.
    learning_rate : float, default=0.025
        The initial learning rate of solver="sgd", which decays linearly to zero.
    random_state : int, RandomState, Generator or None, default=None
        Fixes the result on one machine.
    n_jobs : int or None, default=-1
        The thread count, of which training uses up to 8; -1 and None mean all cores. It never
        changes the result.
    verbose : bool, default=False
        Show progress bars on standard error.

    Attributes
    ----------
    vectors_, context_vectors_ : ndarray of shape (n_words, n_components), float32
    vocabulary_ : dict
        Each word's row, the most frequent word first.
    counts_ : ndarray of shape (n_words,)
    """

    n_components: int = 100
    window: int = 5
    negative: int = 5
    min_count: int = 5
    epochs: int = 5
    _: KW_ONLY
    solver: str = "sgd"
    sample: float = 1e-3
    ns_exponent: float = 0.75
    learning_rate: float = 0.025
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False

    context_vectors_: Floats = field(init=False)

    state_schema = Schema(
        {**_TRAINED_FIELDS, "context_vectors_": ArrayField("n_words n_components")},
        _check_vocabulary,
    )

    def fit(self, X: Corpus, y: object = None) -> Self:
        """Train on the path of a UTF-8 file with one sentence per line, or on lists of words."""
        options = SkipGramOptions(
            check_integer("n_components", self.n_components, 1, MAX_VECTOR_COMPONENTS),
            check_integer("window", self.window, 1, MAX_WINDOW),
            check_integer("negative", self.negative, 1, MAX_NEGATIVE_SAMPLES),
            check_integer("epochs", self.epochs, 1, MAX_ITERATIONS),
            check_number("sample", self.sample, 0, 1),
            check_number("ns_exponent", self.ns_exponent, -1, 2),
            check_number("learning_rate", self.learning_rate, exclude_minimum=True),
        )
        solver = check_choice("solver", self.solver, ("sgd", "svd"))
        with self._open_training_corpus(X) as (corpus, rng):
            cause = _NO_CONTEXT_MESSAGE
            if solver == "sgd":
                with track_stage("Training"):
                    words, contexts, is_trained = train_skipgram(corpus, options, rng)
            else:
                with track_stage("Counting"):
                    weights = 1 - np.arange(options.window) / options.window
                    counts = count_cooccurrences(
                        corpus, weights, corpus.compute_keep_probabilities(options.sample), rng
                    )
                with track_stage("Factorizing"):
                    matrix = compute_shifted_pmi(counts, options.negative, options.ns_exponent)
                    words, contexts = factorize_matrix(matrix, options.n_components, rng)
                is_trained = find_nonzero_vectors(words)
                if omitted_count := np.count_nonzero(np.diff(counts.indptr)[~is_trained]):
                    cause = (
                        f"they have no context with a PMI above log(negative={options.negative}) "
                        f"within the first n_components={options.n_components} singular vectors. "
                        "Lower negative, raise n_components, or use solver='sgd'."
                    )
                    if omitted_count > _MAX_OMITTED_FRACTION * len(corpus.words):
                        raise ValueError(f"{_describe_untrained(corpus, is_trained)}: {cause}")
            self._set_vocabulary(
                corpus, is_trained, cause, vectors_=words, context_vectors_=contexts
            )
        return self


@define_estimator
class GloVe(WordVectors):
    """Weighted least squares on log co-occurrence counts (Pennington et al. 2014).

    Parameters
    ----------
    n_components : int, default=100
    window : int, default=10
        The maximum distance to a context word. A pair is weighted by its inverse distance.
    min_count : int, default=5
        Words with fewer occurrences are ignored.
    epochs : int, default=25
    x_max : float, default=10.0
        The count from which a pair has full weight. 100 suits billions of words.
    learning_rate : float, default=0.1
        AdaGrad's initial learning rate.
    random_state, n_jobs, verbose
        As for `Word2Vec`.

    Attributes
    ----------
    vectors_ : ndarray of shape (n_words, n_components), float32
        The sum of each word's two vectors.
    vocabulary_, counts_
        As for `Word2Vec`.
    loss_curve_ : ndarray of shape (epochs,)
    """

    n_components: int = 100
    window: int = 10
    min_count: int = 5
    epochs: int = 25
    _: KW_ONLY
    x_max: float = 10.0
    learning_rate: float = 0.1
    random_state: RandomStateLike = None
    n_jobs: int | None = -1
    verbose: bool = False

    loss_curve_: Doubles = field(init=False)

    state_schema = Schema({**_TRAINED_FIELDS, "loss_curve_": ArrayField("*")}, _check_vocabulary)

    def fit(self, X: Corpus, y: object = None) -> Self:
        """Train on the path of a UTF-8 file with one sentence per line, or on lists of words."""
        window = check_integer("window", self.window, 1, MAX_WINDOW)
        epochs = check_integer("epochs", self.epochs, 1, MAX_ITERATIONS)
        x_max = check_number("x_max", self.x_max, exclude_minimum=True)
        learning_rate = check_number("learning_rate", self.learning_rate, exclude_minimum=True)
        with self._open_training_corpus(X) as (corpus, rng):
            with track_stage("Counting"):
                counts = count_cooccurrences(corpus, 1 / np.arange(1, window + 1), None, rng)
            with track_stage("Training"):
                require_memory(
                    40 * counts.nnz, f"{counts.nnz:,} pairs of words", "Raise min_count."
                )
                words, contexts, self.loss_curve_ = train_glove(
                    counts, self.n_components, epochs, x_max, learning_rate, rng
                )
            has_context = np.diff(counts.indptr) > 0
            self._set_vocabulary(
                corpus, has_context, _NO_CONTEXT_MESSAGE, vectors_=words + contexts
            )
        return self
