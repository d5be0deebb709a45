"""The interface that every nearest-neighbor index implements, and the recall target."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Doubles, Floats
from lowdim._core.neighbor_lists import NeighborLists
from lowdim._core.threads import run_parallel_blocks
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.recall import RecallEstimator, ReferenceSample
from lowdim.neighbors.vector_transform import TransformedVectors

HIGH_RECALL = 0.999
"""A target above this selects slower, more accurate algorithms for low-dimensional rows.

It is above the default targets of UMAP and t-SNE, and below that of `NeighborIndex`.
"""


@dataclass(frozen=True)
class RecallTarget:
    """The fraction of the true neighbors to find.

    Unless `is_strict`, an index lowers the target where it would exceed a work budget.
    """

    recall: float
    is_strict: bool = False


class Index(ABC):
    """Finds the positions in `dataset` that are nearest to queries, with their raw distances."""

    is_exact = True
    """Whether `search` and `search_self` always return the true neighbors."""
    reference: ReferenceSample | None = None
    """A sample that bounds the recall of `search_self` without any exact search."""

    def __init__(self, dataset: IndexedDataset) -> None:
        self.dataset = dataset

    @abstractmethod
    def search_exact(self, queries: Queries, k: int, radii: Doubles | None = None) -> NeighborLists:
        """Find the true `k` nearest neighbors. Upper bounds on the `radii` may prune the search."""

    def search(self, queries: Queries, k: int) -> NeighborLists:
        """Find `k` neighbors of each query. A result does not depend on the other queries."""
        return self.search_exact(queries, k)

    def search_self(self, k: int) -> NeighborLists:
        """Find `k` neighbors of each position, excluding itself: the kNN graph."""
        return self.search(self.dataset.make_self_queries(), k)

    def create_recall_estimator(self, k: int, rng: np.random.Generator) -> RecallEstimator:
        """Return an estimator for the recall of `search_self(k)`."""
        queries = self.dataset.make_self_queries()
        return RecallEstimator(self.dataset, queries, self.search_exact, k, rng)

    def compute_clusters(
        self, max_unclustered_count: int, rng: np.random.Generator
    ) -> tuple[Floats, Array] | None:
        """Return the centroids of compact clusters, and the label of each position.

        In a dataset of at most `max_unclustered_count` rows, each is a cluster. Like
        `get_vectors`, this returns None if the index does not store vectors.
        """
        return None

    def get_vectors(
        self, component_count: int, rng: np.random.Generator
    ) -> Floats | TransformedVectors | None:
        """Return vectors that roughly preserve the first `component_count` principal components."""
        return None

    def release_cached_vectors(self) -> None:  # noqa: B027  (Most indexes cache none.)
        """Free the vectors that only speed up `search_self`."""


def search_in_blocks(
    query_count: int, block_size: int, k: int, search_block: Callable[[slice], NeighborLists]
) -> NeighborLists:
    """Run `search_block` on blocks of the queries in parallel, and concatenate the results."""
    neighbors = NeighborLists(np.empty((query_count, k), np.int32), np.empty((query_count, k)))

    def fill_block(start: int, stop: int) -> None:
        neighbors.put(slice(start, stop), search_block(slice(start, stop)))

    if query_count and k:
        run_parallel_blocks(query_count, block_size, fill_block, track_progress=True)
    return neighbors
