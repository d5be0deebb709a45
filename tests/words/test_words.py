import collections
import itertools
import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.metrics.pairwise import cosine_similarity

import lowdim
from lowdim import GloVe, Word2Vec
from lowdim.words import corpus as corpus_module
from lowdim.words import models
from lowdim.words.cooccurrence import count_cooccurrences
from lowdim.words.similarity import find_top_cosine

# Written by `KeyedVectors.save_word2vec_format` of gensim 4.4. The first value's bytes include a
# space and a newline, which the binary format also uses as delimiters.
GENSIM_FILES = Path(__file__).with_name("gensim_files")
GENSIM_WORDS = ["king", "queen", "man", "woman", "naïve", "東京", "</s>", "3.14"]
MODELS = [Word2Vec(12, sample=0), Word2Vec(12, negative=1, solver="svd", sample=0), GloVe(12)]


def generate_sentences(n=4000):
    """The word "r2c1" occurs with the context words of row 2 and column 1."""
    rng = np.random.default_rng(0)
    for r, c in rng.integers(4, size=(n, 2)):
        contexts = [f"{kind}{i}_{rng.integers(3)}" for kind, i in [("row", r), ("column", c)] * 2]
        yield [*contexts[:2], f"r{r}c{c}", *contexts[2:]]


@pytest.fixture(params=MODELS, ids=["sgd", "svd", "glove"])
def model(request):
    return clone(request.param).set_params(random_state=0)


def test_similar_words_and_analogies(model):
    model.fit(generate_sentences())
    assert model.most_similar("row1_0", topn=1)[0][0] in {
        "row1_1",
        "row1_2",
        *(f"r1c{c}" for c in range(4)),
    }
    assert "r2c1" in dict(model.analogy("r0c0", "r0c1", "r2c0", topn=7))
    assert_array_equal(model.transform(["r1c1"])[0], model.vectors_[model.vocabulary_["r1c1"]])
    with pytest.raises(KeyError, match="'row1_9' is not in the vocabulary"):
        model.transform(["row1_9"])


def test_vectors_are_independent_of_n_jobs_and_corpus_type(model, tmp_path):
    (path := tmp_path / "corpus.txt").write_text(
        "".join("\t".join(s) + " \r\n" for s in generate_sentences()), "utf-8-sig"
    )
    from_file = clone(model).set_params(n_jobs=1).fit(path)
    assert_array_equal(
        model.set_params(n_jobs=3).fit(generate_sentences()).vectors_, from_file.vectors_
    )
    assert pickle.loads(pickle.dumps(model)).vocabulary_ == from_file.vocabulary_


def test_skip_gram_factorizes_the_shifted_pmi():
    rng = np.random.default_rng(0)
    joint = rng.uniform(0.2, 1, (12, 12)) ** 2 * np.outer(*[np.linspace(1, 2, 12)] * 2)
    joint = (joint + joint.T) / 2 / joint.sum()
    pairs = np.column_stack(np.divmod(rng.choice(144, 200_000, p=joint.ravel()), 12)).astype(str)
    model = Word2Vec(
        16,
        window=1,
        negative=3,
        epochs=8,
        sample=0,
        ns_exponent=1,
        learning_rate=0.01,
        random_state=0,
    )
    model.fit(pairs.tolist())
    rows = [model.vocabulary_[str(word)] for word in range(12)]
    pmi = np.log(joint / np.outer(joint.sum(axis=1), joint.sum(axis=0)))
    errors = model.vectors_[rows] @ model.context_vectors_[rows].T - (pmi - np.log(3))
    assert np.abs(errors).mean() < 0.06 < 0.3 < pmi.std()


def test_counts_do_not_depend_on_the_chunks(monkeypatch, tmp_path):
    corpus = list(itertools.islice(generate_sentences(), 300))
    (path := tmp_path / "corpus.txt").write_text("\n".join(map(" ".join, corpus)))
    monkeypatch.setattr(corpus_module, "_CHUNK_SIZE", 16)
    with corpus_module.read_corpus(path, 18) as encoded:
        counts = count_cooccurrences(encoded, np.array([1, 0.5]), None, None).toarray()
    expected = np.zeros_like(counts)
    for sentence in corpus:
        rows = [encoded.words.index(word) for word in sentence if word in encoded.words]
        for (i, a), (j, b) in itertools.permutations(enumerate(rows), 2):
            expected[a, b] += (abs(i - j) <= 2) / abs(i - j)
    assert len(encoded.words) < 40
    assert_allclose(counts, expected)


def count_reference_cooccurrences(corpus, vocabulary, weights):
    counts = np.zeros((len(vocabulary),) * 2)
    for sentence in corpus:
        for (i, a), (j, b) in itertools.permutations(enumerate(sentence), 2):
            counts[vocabulary[a], vocabulary[b]] += weights[abs(i - j) - 1]
    return counts


def test_svd_solver_factorizes_the_positive_shifted_pmi():
    model = Word2Vec(40, 4, 2, solver="svd", sample=0, random_state=0).fit(generate_sentences(500))
    counts = count_reference_cooccurrences(
        generate_sentences(500), model.vocabulary_, [1, 0.75, 0.5, 0.25]
    )
    noise = counts.sum(axis=0) ** 0.75
    ratios = counts / counts.sum(axis=1, keepdims=True) / (2 * noise / noise.sum())
    expected = np.log(np.maximum(ratios, 1))
    assert_allclose(model.vectors_ @ model.context_vectors_.T, expected, atol=1e-4)


def test_glove_weights_a_pair_by_its_inverse_distance(monkeypatch):
    calls, train = [], models.train_glove
    monkeypatch.setattr(models, "train_glove", lambda *args: calls.append(args) or train(*args))
    model = GloVe(4, 4, epochs=1, random_state=0).fit(generate_sentences(500))
    expected = count_reference_cooccurrences(
        generate_sentences(500), model.vocabulary_, [1, 1 / 2, 1 / 3, 1 / 4]
    )
    assert_allclose(calls[0][0].toarray(), expected)


def test_subsampling_keeps_words_at_word2vecs_rate():
    with corpus_module.read_corpus([["frequent"] * 9 + ["rare"]] * 10_000, 1) as encoded:
        chunks = encoded.iter_chunks(
            encoded.compute_keep_probabilities(0.01), np.random.default_rng(0)
        )
        tokens = np.concatenate([chunk for chunk, _ in chunks])
    counts = np.array([90_000, 10_000])
    assert_allclose(np.bincount(tokens[tokens >= 0]), (np.sqrt(counts / 1000) + 1) * 1000, 0.05)


def test_load_vectors_keeps_the_first_vector_of_a_duplicate_word(tmp_path):
    (path := tmp_path / "vectors.txt").write_text("a 1 2\nb 3 4\na 5 6\n")
    assert lowdim.load_vectors(path).transform(["a", "b"]).tolist() == [[1, 2], [3, 4]]


def test_glove_fits_the_log_counts():
    losses = GloVe(16, epochs=100, random_state=0).fit(generate_sentences()).loss_curve_
    assert losses[-1] < losses[0] / 20


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.bin", "headerless.txt"])
def test_load_vectors_reads_gensim_files(name):
    model = lowdim.load_vectors(GENSIM_FILES / name)
    assert list(model.vocabulary_) == GENSIM_WORDS
    expected = np.loadtxt(
        GENSIM_FILES / "headerless.txt", "f4", usecols=range(1, 6), encoding="utf-8"
    )
    assert_array_equal(model.vectors_, expected)
    # The result of gensim's `most_similar(["東京", "queen"], ["king"], 3)`.
    words, similarities = zip(*model.analogy("king", "東京", "queen", 3), strict=True)
    assert words == ("naïve", "</s>", "man")
    assert_allclose(similarities, [0.721658, 0.188041, 0.113714], atol=1e-5)


def test_save_vectors_writes_the_text_format_of_gensim(tmp_path):
    def parse_file(path):
        header, *lines = (line.split(" ") for line in path.read_text("utf-8").splitlines())
        return header, [(word, np.array(values, "f4").tolist()) for word, *values in lines]

    lowdim.save_vectors(lowdim.load_vectors(GENSIM_FILES / "vectors.bin"), tmp_path / "a.txt")
    assert parse_file(tmp_path / "a.txt") == parse_file(GENSIM_FILES / "vectors.txt")


def test_save_vectors_writes_the_binary_format_of_gensim(tmp_path):
    """The original word2vec ends each entry with a newline, which gensim skips but omits."""
    model = lowdim.load_vectors(GENSIM_FILES / "vectors.txt")
    lowdim.save_vectors(model, tmp_path / "a.bin")
    expected = (GENSIM_FILES / "vectors.bin").read_bytes()
    for vector in model.vectors_:
        expected = expected.replace(vector.tobytes(), vector.tobytes() + b"\n")
    assert (tmp_path / "a.bin").read_bytes() == expected


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.bin"])
def test_vector_files_round_trip_and_truncation_is_detected(name, tmp_path):
    model = Word2Vec(8, epochs=1, random_state=0).fit(
        [*generate_sentences(500), *[["naïve", "東京"]] * 5]
    )
    lowdim.save_vectors(model, path := tmp_path / name)
    assert_array_equal(lowdim.load_vectors(path).transform(model.vocabulary_), model.vectors_)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=name):
        lowdim.load_vectors(path)


@pytest.mark.parametrize(
    ("corpus", "message"),
    [
        ([], "has 0 words"),
        ([["a", "b"]], "min_count=5"),
        (["a whole sentence"], "Split it"),
        ([[1, 2]] * 9, "string"),
        ([[f"sentence number {index % 9}"] for index in range(90)], "Split each sentence"),
        ([[f"w{index % 9}", f"id{index}"] for index in range(90)], "lower min_count"),
    ],
)
def test_invalid_corpus_error_states_the_cause(model, corpus, message):
    with pytest.raises(ValueError, match=message):
        model.fit(corpus)


@pytest.mark.parametrize("shape", [(2, 1), (7, 16), (8, 35)])
def test_top_cosine_matches_scikit_learn_with_a_zero_row(shape):
    vectors = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    vectors[-1] = 0
    rows, cosines = find_top_cosine(vectors, [0], [], 99)
    assert sorted(rows) == list(range(1, len(vectors)))
    assert_allclose(cosines, cosine_similarity(vectors)[0, rows], atol=1e-6)


def test_a_word_without_context_is_not_in_the_vocabulary(model):
    with pytest.warns(UserWarning, match="1 of the 41 words, such as 'heading'"):
        model.fit([*generate_sentences(1000), *[["heading"]] * 200])
    assert list(model.vocabulary_.values()) == list(range(40))
    assert "heading" not in model.vocabulary_
    counts = collections.Counter(itertools.chain(*generate_sentences(1000)))
    assert dict(zip(model.vocabulary_, model.counts_, strict=True)) == counts
    assert model.most_similar("row1_0", topn=1)[0][0].startswith(("row1", "r1"))


def test_many_sentences_of_one_word_do_not_stop_the_fit(model):
    isolated = [[f"item{index % 20}"] for index in range(200)]
    with pytest.warns(UserWarning, match="20 of the 60 words"):
        model.fit([*generate_sentences(1000), *isolated])
    assert set(model.vocabulary_) == set(itertools.chain(*generate_sentences(1000)))


def test_svd_solver_raises_instead_of_returning_zero_vectors():
    rng = np.random.default_rng(0)
    corpus = [[f"{i % 3}_{j}" for j in rng.integers(10, size=12)] for i in range(600)]
    corpus += [["rare", "pair"]] * 10
    with pytest.raises(ValueError, match=r"\d\d of the 32 words.*negative=5"):
        Word2Vec(8, solver="svd", sample=0, random_state=0).fit(corpus)
    model = Word2Vec(8, solver="svd", negative=1, random_state=0).fit(corpus)
    assert np.linalg.norm(model.vectors_, axis=1).min() > 0.1


def test_subsampling_keeps_the_pairs_of_a_small_corpus():
    corpus = [["left", "middle", "right"]] * 50
    expected = Word2Vec(4, sample=0, random_state=0).fit(corpus).context_vectors_
    actual = Word2Vec(4, random_state=0).fit(corpus).context_vectors_
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.3)


@pytest.mark.parametrize("window", [1, 2, 10**6])
def test_pair_count_matches_enumeration(window):
    tokens = np.array([0, 1, 2, 3, -1, -1, 4, -1, 5, 6], np.int32)
    pairs = itertools.combinations(range(len(tokens)), 2)
    expected = sum(j - i <= window and -1 not in tokens[i : j + 1] for i, j in pairs)
    assert corpus_module.count_pairs(tokens, window) == expected


@pytest.mark.parametrize("name", ["vectors.txt", "vectors.bin"])
@pytest.mark.parametrize("word", ["a\r", "\r", "\ra\rb", "a\x0b\x0c", "a\xa0\u2028", "a\tb", "a b"])
def test_a_word_with_whitespace_round_trips_or_is_rejected(word, name, tmp_path):
    model = lowdim.WordVectors()
    model.vocabulary_, model.vectors_ = {word: 0, "a": 1}, np.eye(2, dtype=np.float32)
    if " " in word or ("\t" in word and name == "vectors.txt"):
        with pytest.raises(ValueError, match="cannot hold the word"):
            lowdim.save_vectors(model, tmp_path / name)
        return
    lowdim.save_vectors(model, tmp_path / name)
    loaded = lowdim.load_vectors(tmp_path / name)
    assert loaded.vocabulary_ == model.vocabulary_
    assert_array_equal(loaded.vectors_, model.vectors_)


@pytest.mark.parametrize("content", [b"caf\xe9 au lait\n", "a b\n".encode("utf-16-le")])
def test_a_file_that_is_not_utf8_raises_an_error_with_its_path(content, tmp_path):
    (path := tmp_path / "corpus.txt").write_bytes(10 * content)
    with pytest.raises(ValueError, match=r"corpus\.txt is not UTF-8"):
        Word2Vec().fit(path)


def test_divergence_is_an_error():
    with pytest.raises(ValueError, match="Lower learning_rate"):
        Word2Vec(learning_rate=50, sample=0, random_state=0).fit(generate_sentences())


def test_most_similar_ranks_all_the_other_words_of_the_latest_fit():
    model = GloVe(20, epochs=1, random_state=0)
    for corpus in (
        generate_sentences(300),
        ([word.upper() for word in sentence] for sentence in generate_sentences(400)),
    ):
        word, *others = model.fit(corpus).vocabulary_
        unit_vectors = model.vectors_ / np.linalg.norm(model.vectors_, axis=1, keepdims=True)
        cosines = unit_vectors[1:] @ unit_vectors[0]
        words, actual = zip(*model.most_similar(word, topn=1000), strict=True)
        assert list(words) == [others[row] for row in np.argsort(-cosines)]
        assert_allclose(actual, np.sort(cosines)[::-1], atol=1e-6)
