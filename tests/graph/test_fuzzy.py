import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_matrix
from scipy.spatial import KDTree

import lowdim
from lowdim.graph.conversion import expand_duplicate_nodes
from lowdim.graph.fuzzy import compute_fuzzy_union, compute_local_memberships

X = np.random.default_rng(0).normal(size=(400, 6)).astype(np.float32)
DISTANCES, INDICES = KDTree(X).query(X, 15)


@pytest.mark.parametrize("local_connectivity", [0, 0.5, 1, 2.5])
@pytest.mark.parametrize("mix_ratio", [1, 0.3, 0])
def test_graph_matches_umap_learn(local_connectivity, mix_ratio):
    fuzzy_simplicial_set = pytest.importorskip("umap.umap_").fuzzy_simplicial_set

    params = {"local_connectivity": float(local_connectivity), "set_op_mix_ratio": float(mix_ratio)}
    knn = {"knn_indices": INDICES, "knn_dists": DISTANCES.astype(np.float32)}
    expected = fuzzy_simplicial_set(X, 15, np.random.RandomState(0), "euclidean", **knn, **params)
    graph = lowdim.UMAP(n_epochs=0, **params).fit(X).graph_
    assert graph.has_canonical_format
    assert_allclose(graph.toarray(), expected[0].toarray(), atol=1e-3)


@pytest.mark.parametrize("scale", [1e-200, 1, 1e200])
def test_memberships_match_their_formula_at_any_scale(scale):
    distances = DISTANCES[:, 1:] * scale
    weights, sigmas, rhos = compute_local_memberships(distances)
    assert_allclose(rhos, distances[:, 0])
    assert_allclose(weights, np.exp(-(distances - rhos[:, None]) / sigmas[:, None]), atol=1e-4)
    assert_allclose(weights.sum(axis=1), np.log2(15), rtol=1e-3)


def test_union_is_one_minus_the_probability_of_neither_edge():
    weights = np.random.default_rng(1).random((400, 14), np.float32)
    directed = np.zeros((400, 400))
    np.put_along_axis(directed, INDICES[:, 1:], weights, axis=1)
    union = compute_fuzzy_union(INDICES[:, 1:].astype(np.int32), weights)
    assert_allclose(union.toarray(), 1 - (1 - directed) * (1 - directed.T), atol=1e-6)


def test_expansion_relabels_nodes_and_links_duplicates_to_their_representatives():
    rng = np.random.default_rng(0)
    weights = rng.random((1100, 1100)) * (rng.random((1100, 1100)) < 0.01)
    weights[0] = 1  # A degree above the limit of the rank sort.
    weights = (np.triu(weights, 1) + np.triu(weights, 1).T).astype(np.float32)
    node_rows, duplicates = np.split(rng.permutation(1150).astype(np.int32), [1100])
    representatives = np.arange(1150, dtype=np.int32)
    representatives[duplicates] = targets = rng.choice(node_rows[:9], 50)
    dense = np.zeros((1150, 1150), np.float32)
    dense[np.ix_(node_rows, node_rows)] = weights
    dense[duplicates, targets] = dense[targets, duplicates] = 1
    expected = csr_matrix(dense)
    actual = expand_duplicate_nodes(csr_matrix(weights), node_rows, representatives)
    assert np.array_equal(actual.indices, expected.indices)
    assert np.array_equal(actual.data, expected.data)
