"""UMAP's fuzzy graph: the record, its directed weights, user-supplied kNN lists, and its radii."""

import warnings
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Array, Doubles, Floats, Ints
from lowdim._core.backend import get_backend
from lowdim._core.neighbor_lists import NeighborLists, allocate_neighbor_lists, merge_candidates
from lowdim.graph.conversion import build_edge_lengths, expand_duplicate_nodes
from lowdim.graph.fuzzy import compute_fuzzy_union
from lowdim.layout.densmap import compute_log_radii
from lowdim.manifold.pipeline import WeightedGraph
from lowdim.manifold.umap.options import GraphOptions
from lowdim.neighbors.dataset import make_uniform_offsets
from lowdim.neighbors.searcher import Searcher, SearchOptions

_EMBEDDING_SEARCH_RECALL = 0.99  # A missed neighbor barely changes a radius, which is a mean.


@dataclass(frozen=True)
class UmapGraph(WeightedGraph):
    """A fuzzy graph. `lengths` holds the distances along its edges, if densMAP needs them.

    `disconnected_nodes` have no neighbor within the disconnection distance. `negative_samples` are
    the input rows that repel new rows in `transform`.
    """

    lengths: csr_matrix | None = None
    disconnected_nodes: Array | None = None
    negative_samples: Ints | None = None

    def expand_weights(self) -> csr_matrix:
        """Return `weights` with a row and a column for each input row."""
        return get_backend().expand_duplicate_nodes(
            self.weights, self.nodes.rows, self.nodes.representatives
        )

    def expand_lengths(self) -> csr_matrix | None:
        """Return `lengths` with a row and a column for each input row."""
        if self.lengths is None:
            return None
        return expand_duplicate_nodes(self.lengths, self.nodes.rows, self.nodes.representatives, 0)


def compute_cutoff_memberships(distances: Doubles, options: GraphOptions) -> Floats:
    """Return the directed weights of kNN lists; zero from the disconnection distance on."""
    if options.disconnection_distance < np.inf:
        distances = np.where(distances < options.disconnection_distance, distances, np.inf)
    return get_backend().compute_local_memberships(distances, options.local_connectivity)[0]


def warn_disconnected_rows(row_count: int) -> None:
    """Warn that `row_count` rows have no edge."""
    warnings.warn(
        f"{row_count} row(s) have no neighbor within disconnection_distance, so they get arbitrary "
        "coordinates outside the embedding.",
        stacklevel=4,
    )


def check_precomputed_knn(
    indices: ArrayLike, distances: ArrayLike, row_count: int, k: int, parameter_name: str
) -> NeighborLists:
    """Validate a user's kNN lists, and return the `k - 1` nearest other rows of each row.

    A list may be in any order, may include the row itself, and may be padded with -1 or infinity.
    """
    indices, distances = np.asarray(indices), np.asarray(distances)
    if indices.ndim != 2 or indices.shape != distances.shape or len(indices) != row_count:
        raise ValueError(
            f"{parameter_name} requires indices and distances of one shape, with {row_count} rows, "
            f"not {indices.shape} and {distances.shape}."
        )
    if indices.shape[1] < k:
        raise ValueError(
            f"{parameter_name} has {indices.shape[1]} columns, too few for n_neighbors={k}."
        )
    if (
        indices.dtype.kind not in "iuf"
        or not ((indices >= -1) & (indices < row_count) & (indices == np.rint(indices))).all()
    ):
        raise ValueError(f"{parameter_name} requires integer indices from -1 to {row_count - 1}.")
    if (has_nan := np.isnan(distances).any(axis=1)).any():
        raise ValueError(f"{parameter_name} has a NaN distance in row {has_nan.argmax()}.")
    order = np.lexsort((distances, indices))
    indices = np.take_along_axis(indices, order, axis=1)
    distances = np.take_along_axis(distances, order, axis=1)
    is_repeated = np.diff(indices, prepend=indices[:, :1] + 1) == 0
    distances = np.where((indices < 0) | is_repeated, np.inf, distances.astype(np.float64))
    neighbors = allocate_neighbor_lists(row_count, k - 1)
    all_rows, offsets = np.arange(row_count, dtype=np.int32), make_uniform_offsets(*indices.shape)
    candidates = indices.astype(np.int32).ravel(), distances.ravel()
    merge_candidates(all_rows, offsets, *candidates, *neighbors)
    return neighbors


def compute_density_radii(graph: UmapGraph, embedding: Floats, k: int) -> tuple[Floats, Floats]:
    """Return each row's log mean squared edge length in the input, and log mean in the embedding.

    The second is over the fuzzy graph of the `k` nearest neighbors in the embedding.
    """
    if graph.lengths is None:
        raise ValueError("output_dens=True requires graph_dists_. Fit with it before combining.")
    options = SearchOptions("euclidean", None, k, _EMBEDDING_SEARCH_RECALL, False, 0)
    searcher = Searcher(options.prepare_rows(embedding[graph.nodes.rows]), options)
    indices, distances = searcher.search_self()
    lengths = build_edge_lengths(indices, distances)
    memberships = get_backend().compute_local_memberships(distances)[0]
    del distances
    weights = compute_fuzzy_union(indices, memberships)
    del indices, memberships
    input_radii = compute_log_radii(graph.weights, graph.lengths, 2)
    embedding_radii = compute_log_radii(weights, lengths, 1)[searcher.compute_positions()]
    row_nodes = graph.nodes.compute_row_nodes()
    return input_radii[row_nodes].astype(np.float32), embedding_radii[row_nodes].astype(np.float32)
