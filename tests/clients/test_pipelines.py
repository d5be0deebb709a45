import numpy as np
from bertopic import BERTopic
from helpers import make_blobs
from sklearn.datasets import load_digits
from sklearn.metrics import adjusted_rand_score
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline

import lowdim

TEXTS = np.array(["goal match team", "star orbit planet", "bread flour oven"])


def make_topic_model():
    return BERTopic(
        umap_model=lowdim.UMAP(n_components=5, min_dist=0.0, metric="cosine", random_state=0)
    )


def test_bertopic_fits_transforms_and_saves(tmp_path):
    (X, y), (X_new, y_new) = make_blobs(450, columns=32), make_blobs(30, 1, columns=32)
    model = make_topic_model()
    topics, _ = model.fit_transform(TEXTS[y].tolist(), X, y=np.where(np.arange(450) < 90, y, -1))
    assert adjusted_rand_score(topics, y) > 0.95
    model.save(str(tmp_path / "topics"), serialization="pickle")
    predicted_topics, _ = BERTopic.load(str(tmp_path / "topics")).transform(
        TEXTS[y_new].tolist(), X_new
    )
    assert adjusted_rand_score(predicted_topics, y_new) > 0.9


def test_duplicate_documents_do_not_change_other_topics():
    X, y = make_blobs(450, columns=32)
    rows = np.append(np.arange(450), np.repeat(np.arange(6), 12))
    expected, actual = (
        make_topic_model().fit_transform(TEXTS[y[subset]].tolist(), X[subset])[0]
        for subset in (rows[:450], rows)
    )
    assert adjusted_rand_score(expected[6:], actual[6:450]) > 0.95


def test_grid_search_in_two_processes():
    X, y = load_digits(return_X_y=True)
    pipeline = make_pipeline(lowdim.UMAP(random_state=0), KNeighborsClassifier())
    search = GridSearchCV(pipeline, {"umap__n_components": [2, 4]}, cv=2, n_jobs=2).fit(X, y)
    assert min(search.cv_results_["mean_test_score"]) > 0.9
