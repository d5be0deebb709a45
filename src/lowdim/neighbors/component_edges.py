"""The shortest edges between the connected components of a kNN graph, as in Borůvka's algorithm."""

import numpy as np
from scipy.sparse import csr_matrix
from scipy.sparse.csgraph import connected_components

from lowdim._core.arrays import Array, Doubles
from lowdim.neighbors.dataset import IndexedDataset, make_queries
from lowdim.neighbors.index import RecallTarget
from lowdim.neighbors.selection import build_index

# Up to this many components, one search for each costs about as much as two for each label bit.
_MAX_PAIRWISE_COMPONENTS = 8


def _find_cut_edges(
    dataset: IndexedDataset, side_mask: Array, target: RecallTarget, rng: np.random.Generator
) -> tuple[Array, Array, Doubles]:
    """Return the edge from each position outside `side_mask` to the nearest one inside."""
    index = build_index(dataset.select_rows(np.flatnonzero(side_mask)), 2, target, rng)
    sources = np.flatnonzero(~side_mask)
    nearest, distances = index.search(make_queries(dataset.values, dataset.ids[sources]), 1)
    order = np.argsort(dataset.ids)
    destinations = order[np.searchsorted(dataset.ids[order], index.dataset.ids[nearest[:, 0]])]
    return sources, destinations, distances[:, 0]


def find_component_edges(
    dataset: IndexedDataset, component_labels: Array, target: RecallTarget, rng: np.random.Generator
) -> tuple[Array, Array, Doubles]:
    """Return the endpoints and raw distances of finite edges that connect the components.

    Among few components, each pair gets its shortest edge. Many components are bisected by each
    bit of their labels, which finds each one's shortest edge in a logarithmic number of searches.
    """
    edges, labels = [], component_labels
    while (count := int(labels.max()) + 1) > 1:
        if count <= _MAX_PAIRWISE_COMPONENTS:
            side_masks = [labels == label for label in range(1, count)]
        else:
            bits = range((count - 1).bit_length())
            side_masks = [(labels >> bit) & 1 == side for bit in bits for side in (0, 1)]
        cuts = (_find_cut_edges(dataset, mask, target, rng) for mask in side_masks)
        sources, destinations, distances = map(np.concatenate, zip(*cuts, strict=True))
        order = np.argsort(distances, kind="stable")[: np.isfinite(distances).sum()]
        label_pairs = [labels[sources[order]], labels[destinations[order]]]
        low, high = np.sort(label_pairs, axis=0).astype(np.int64)
        shortest = np.sort(np.unique(low * count + high, return_index=True)[1])
        selected = order[shortest]
        edges.append((sources[selected], destinations[selected], distances[selected]))
        if not len(shortest):
            break
        if count > _MAX_PAIRWISE_COMPONENTS:  # Only each component's shortest edge is certain.
            endpoints = np.column_stack([low[shortest], high[shortest]]).ravel()
            shortest = shortest[np.unique(endpoints, return_index=True)[1] // 2]
        entries = np.ones(len(shortest)), (low[shortest], high[shortest])
        adjacency = csr_matrix(entries, (count, count))
        labels = connected_components(adjacency, directed=False)[1][labels]
    sources, destinations, distances = map(np.concatenate, zip(*edges, strict=True))
    unique = np.unique(np.sort([sources, destinations], axis=0), axis=1, return_index=True)[1]
    return sources[unique], destinations[unique], distances[unique]
