import pickle
from itertools import pairwise

import numpy as np
import pytest
from helpers import compute_accuracy
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_digits

from lowdim import AlignedUMAP

X, y = load_digits(return_X_y=True)
SLICES = [slice(200 * i, 200 * i + 600) for i in range(4)]
DATASETS, RELATION = [X[rows] for rows in SLICES], {i + 200: i for i in range(400)}


def compute_drift(embeddings):
    """Return the mean distance between related rows, relative to the embeddings' scale."""
    pairs = pairwise(embeddings)
    return np.mean([np.linalg.norm(a[200:] - b[:400], axis=1).mean() / a.std() for a, b in pairs])


def test_related_rows_stay_close_and_each_embedding_separates_classes():
    models = [AlignedUMAP(alignment_regularisation=r, random_state=0) for r in (0, 0.01, 1)]
    unregularized, default, strong = (
        compute_drift(model.fit_transform(DATASETS, relations=[RELATION] * 3)) for model in models
    )
    assert strong < default < min(unregularized, 0.15)
    for embedding, rows in zip(models[1].embeddings_, SLICES, strict=True):
        assert compute_accuracy(embedding[::2], y[rows][::2], embedding[1::2], y[rows][1::2]) > 0.93
    serial = clone(models[1]).set_params(n_jobs=1).fit(DATASETS, relations=[RELATION] * 3)
    assert_array_equal(serial.embeddings_, models[1].embeddings_)


def test_update_appends_an_embedding_and_leaves_the_others_unchanged():
    model = AlignedUMAP(n_neighbors=[10, 20, 30], random_state=0)
    expected = model.fit(
        DATASETS[:3], [y[rows] for rows in SLICES[:3]], relations=[RELATION] * 2
    ).embeddings_
    model = pickle.loads(pickle.dumps(model)).update(DATASETS[3], relations=RELATION, min_dist=0.2)
    assert_array_equal(model.embeddings_[:3], expected)
    assert compute_drift(model.embeddings_[2:]) < 0.2
    assert [mapper.n_neighbors for mapper in model.mappers_] == [10, 20, 30, 30]
    assert_array_equal(model.mappers_[3].transform(DATASETS[3]), model.embeddings_[3])


@pytest.mark.parametrize(
    "relations", [None, [RELATION], [RELATION, RELATION, {0: 600}], [RELATION, RELATION, {"a": 1}]]
)
def test_invalid_relations_raise(relations):
    with pytest.raises(ValueError, match="relations"):
        AlignedUMAP(n_epochs=5).fit(DATASETS, relations=relations)
