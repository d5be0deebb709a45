"""The public result of a nearest-neighbor search."""

import functools
from collections.abc import Callable

from lowdim._core.arrays import Doubles, Ints


class Neighbors:
    """The nearest indexed rows of each query, by ascending distance.

    Attributes
    ----------
    indices : ndarray of shape (n_samples, n_neighbors), int32
    distances : ndarray of shape (n_samples, n_neighbors), float64
        The exact distances to those rows.
    recall : float
        The fraction of the true neighbors that were found, estimated by exact search for a sample
        of the queries. A tie with the last true neighbor counts; the row itself does not.
    """

    def __init__(
        self, indices: Ints, distances: Doubles, recall: float | Callable[[], float]
    ) -> None:
        self.indices, self.distances, self._recall = indices, distances, recall

    @functools.cached_property
    def recall(self) -> float:
        return self._recall() if callable(self._recall) else self._recall

    def __reduce__(self) -> tuple[type[Neighbors], tuple[Ints, Doubles, float]]:
        return Neighbors, (self.indices, self.distances, self.recall)

    def __repr__(self) -> str:
        row_count, k = self.indices.shape
        return f"Neighbors({row_count:,} rows, {k} each, recall={self.recall:.3f})"
