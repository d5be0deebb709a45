import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import linalg
from sklearn.neighbors import kneighbors_graph

from lowdim.graph.eigenvectors import compute_laplacian_eigenvectors


@pytest.mark.parametrize("node_count", [100, 1200])
def test_eigenvectors_solve_the_generalized_eigenproblem(node_count):
    rng = np.random.default_rng(0)
    graph = kneighbors_graph(rng.random((node_count, 2)) * [3.3, 1], 10)
    graph = (graph + graph.T).tocsr()
    degrees = np.diag(graph.toarray().sum(axis=1))
    laplacian = degrees - graph.toarray()
    expected_values, expected_vectors = linalg.eigh(laplacian, degrees, subset_by_index=(1, 3))
    values, vectors = compute_laplacian_eigenvectors(graph, 3, rng)
    assert_allclose(values, expected_values, rtol=1e-2)
    assert linalg.subspace_angles(vectors, expected_vectors).max() < 0.02
