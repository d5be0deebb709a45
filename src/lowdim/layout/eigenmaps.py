"""Laplacian eigenmaps (Belkin and Niyogi 2003), and their Nyström extension to new rows.

Each connected component is embedded separately, since the lowest eigenvectors of a disconnected
graph only indicate its components.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components

from lowdim._core.arrays import Array, Doubles, compute_prefix_sum
from lowdim.graph.eigenvectors import compute_laplacian_eigenvectors
from lowdim.graph.set_operations import get_edge_rows
from lowdim.layout.initialization.methods import RADIUS_QUANTILE, fit_to_radius

_MAX_EIGENVALUE = 0.999  # Closer to 1, the extension would amplify errors over a thousandfold.
# The radius of a connected component with all the rows, where the centers lie within radius 1.
# Larger ones would overlap more, and smaller ones show less of their structure.
_COMPONENT_RADIUS = 0.5


class Eigenmap(NamedTuple):
    """Each row's point and connected component, and each component's center and eigenvalues."""

    points: Array
    component_labels: Array
    centers: Doubles
    eigenvalues: Doubles

    def extend(self, edges: csr_matrix) -> Doubles:
        r"""Embed new rows by the Nyström formula, in the component of each one's strongest edge.

        .. math:: y = \sum_j w_j y_j / ((1 - \lambda) \sum_j w_j)

        A row without `edges` is mapped to the origin.
        """
        rows = get_edge_rows(edges)
        labels = self.component_labels[np.asarray(edges.argmax(axis=1)).ravel()]
        is_internal = self.component_labels[edges.indices] == labels[rows]
        weights = edges.data.astype(np.float64) * is_internal
        degrees = np.bincount(rows, weights, edges.shape[0])[:, None]
        sums = csr_matrix((weights, edges.indices, edges.indptr), edges.shape) @ self.points
        offsets = sums / np.where(degrees > 0, degrees, 1) - self.centers[labels]
        shrinkage = np.where(self.eigenvalues < _MAX_EIGENVALUE, 1 - self.eigenvalues, 1)
        return (self.centers[labels] + offsets / shrinkage[labels]) * (degrees > 0)


def compute_eigenmap(
    graph: csr_matrix,
    n_components: int,
    compute_reference_points: Callable[[], Array],
    rng: np.random.Generator,
    tolerance: float | None = None,
) -> Eigenmap:
    """Embed a symmetric graph; `tolerance` is that of `compute_laplacian_eigenvectors`.

    If it is disconnected, each connected component is centered at the mean of its rows in
    `compute_reference_points()`.
    """
    label_count, labels = connected_components(graph, directed=False)
    centers, eigenvalues = np.zeros((2, label_count, n_components))
    if label_count == 1:
        eigenvalues[0], points = compute_laplacian_eigenvectors(graph, n_components, rng, tolerance)
        return Eigenmap(points, labels, centers, eigenvalues)
    order, offsets = np.argsort(labels, kind="stable"), compute_prefix_sum(np.bincount(labels))
    graph = graph[order][:, order]
    points = fit_to_radius(compute_reference_points(), 1.0).astype(np.float64)
    for label, (start, stop) in enumerate(pairwise(offsets)):
        rows = order[start:stop]
        centers[label] = points[rows].mean(axis=0)
        if stop - start > n_components + 1:
            eigenvalues[label], vectors = compute_laplacian_eigenvectors(
                graph[start:stop, start:stop], n_components, rng, tolerance
            )
            radius = _COMPONENT_RADIUS * ((stop - start) / len(labels)) ** (1 / n_components)
            norm = np.quantile(np.linalg.norm(vectors, axis=1), RADIUS_QUANTILE, method="higher")
            points[rows] = centers[label] + vectors * (radius / norm)
    return Eigenmap(points, labels, centers, eigenvalues)
