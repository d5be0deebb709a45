"""The `recall` parameter of the graph methods, and their warning about low recall."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from lowdim import TSNE, UMAP, Isomap, SpectralEmbedding
from lowdim.neighbors.nndescent import index

NOISE = np.random.default_rng(0).normal(size=(2000, 60))


@pytest.fixture
def low_search_budget(large_path, monkeypatch):
    """Stop NN-descent after its initialization, as its budget does on large noise."""
    monkeypatch.setattr(index, "_WORK_BUDGETS", [(0.99, 0)])


@pytest.mark.usefixtures("low_search_budget")
@pytest.mark.parametrize(
    "model",
    [UMAP(n_epochs=0), TSNE(perplexity=5, max_iter=0), Isomap(), SpectralEmbedding(n_neighbors=10)],
    ids=lambda model: type(model).__name__,
)
def test_fit_with_low_recall_warns_with_remedy(model, monkeypatch):
    monkeypatch.setattr("lowdim.manifold.spectral._MAX_EXACT_ROWS", 0)
    with pytest.warns(UserWarning, match=r"measured recall of [1-8]?\d\.\d%.*recall=0.95.*PaCMAP"):
        model.set_params(metric="chebyshev", random_state=0).fit(NOISE)


@pytest.mark.usefixtures("low_search_budget")
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("recall", [0.95, 1])
def test_umap_graph_meets_requested_recall(recall):
    model = UMAP(metric="chebyshev", recall=recall, transform_mode="graph", random_state=0)
    edges = model.fit_transform(NOISE).toarray() > 0
    expected = np.argsort(cdist(NOISE, NOISE, "chebyshev"))[:, 1:15]
    assert np.take_along_axis(edges, expected, axis=1).mean() >= recall


@pytest.mark.usefixtures("low_search_budget")
def test_tsne_with_recall_1_has_the_divergence_of_exact_neighbors():
    options = {"perplexity": 5, "max_iter": 0, "init": NOISE[:, :2], "random_state": 0}
    actual = TSNE(metric="chebyshev", recall=1, **options).fit(NOISE)
    expected = TSNE(metric="precomputed", **options).fit(cdist(NOISE, NOISE, "chebyshev"))
    assert actual.kl_divergence_ == pytest.approx(expected.kl_divergence_, rel=1e-4)


@pytest.mark.parametrize("estimator", [UMAP, TSNE])
def test_invalid_recall_raises(estimator):
    with pytest.raises(ValueError, match="recall"):
        estimator(recall=0).fit(NOISE)
