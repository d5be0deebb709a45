"""The pruning of t-SNE's graph."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from lowdim.layout.tsne.pruning import prune_edges


@pytest.mark.parametrize("min_weight", [0, 0.6, 9])
def test_pruning_matches_dense_formula(min_weight):
    graph = sparse.random(60, 60, 0.2, "csr", np.float32, np.random.default_rng(0))
    graph = graph + graph.T
    weights = graph.toarray()
    strong = np.where(weights >= min_weight, weights, 0)
    ratios = weights.sum(axis=1) / np.where(strong.any(axis=1), strong.sum(axis=1), 1)
    expected = strong * np.sqrt(np.outer(ratios, ratios))
    assert_allclose(prune_edges(graph, min_weight).toarray(), expected, rtol=1e-5)
