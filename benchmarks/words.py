"""Word vectors compared with gensim, scored against human similarity ratings of word pairs."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy.stats import spearmanr

import lowdim
from benchmarks.datasets import get_dataset_path
from benchmarks.peer_functions import prepare_skipgram, train_skipgram
from benchmarks.peer_worker import PeerMethod, RemoteObject
from benchmarks.timing import Row, format_number, time_call

_SIMILARITY_DATASETS = {"WordSim-353": "wordsim353", "SimLex-999": "simlex999"}
_SKIPGRAM_RUN_COUNT = 5  # Its scores vary as much between seeds as between libraries.


def compute_rating_correlation(vocabulary: dict[str, int], vectors: Any, name: str) -> float:
    """Return Spearman's correlation of cosines with ratings, over in-vocabulary pairs."""
    lines = (line.lower().split("\t") for line in get_dataset_path(name).read_text().splitlines())
    pairs = np.array(
        [
            (vocabulary[a], vocabulary[b], float(rating))
            for a, b, rating in lines
            if a in vocabulary and b in vocabulary
        ]
    )
    a, b = (vectors[pairs[:, i].astype(int)] for i in (0, 1))
    cosines = (a * b).sum(axis=1) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1) + 1e-30)
    return spearmanr(cosines, pairs[:, 2]).statistic


def compare_word_vectors() -> Iterator[Row]:
    path, peer_seconds = str(get_dataset_path("gcide")), None
    RemoteObject(prepare_skipgram)  # Imports gensim before it is timed.
    models = {
        "gensim, skip-gram": None,
        "`Word2Vec`": lowdim.Word2Vec(),
        '`Word2Vec(solver="svd")`': lowdim.Word2Vec(solver="svd"),
        "`GloVe`": lowdim.GloVe(),
    }
    for name, model in models.items():
        if model is not None:
            model.fit([[str(i % 97), str(i % 97 + 1)] for i in range(20_000)])
        runs = []
        for _ in range(_SKIPGRAM_RUN_COUNT if name == "`Word2Vec`" else 1):
            seconds, result = time_call(
                PeerMethod(train_skipgram) if model is None else model.fit, path
            )
            word_vectors = result if model is None else (model.vocabulary_, model.vectors_)
            runs.append(
                [
                    seconds,
                    *(
                        compute_rating_correlation(*word_vectors, key)
                        for key in _SIMILARITY_DATASETS.values()
                    ),
                ]
            )
        seconds, *means = np.mean(runs, axis=0)
        peer_seconds = peer_seconds or seconds
        scores = {key: f"{mean:.3f}" for key, mean in zip(_SIMILARITY_DATASETS, means, strict=True)}
        yield {
            "Method": name,
            "Seconds": format_number(seconds),
            "Ratio": f"{peer_seconds / seconds:.1f}x",
            **scores,
        }


TABLES = {"words": compare_word_vectors}
