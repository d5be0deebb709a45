"""Best-first beam search on a kNN graph with its reverse edges.

All queries of a block advance together, and each expands several nodes in one step, so that the
metric's kernel receives long batches of pairs.
"""

import numpy as np

from lowdim._core.arrays import Ints, Longs
from lowdim._core.kernels import kernel
from lowdim._core.neighbor_lists import NeighborLists
from lowdim.neighbors.dataset import IndexedDataset, Queries
from lowdim.neighbors.local_join import CandidateSets, contains_item, mark_if_unvisited

# Each step has a fixed cost in Python, while a large step expands nodes that a smaller one would
# have pruned. A wide beam serves few queries, so it takes larger steps.
_MIN_EXPANSIONS_PER_STEP, _STEPS_PER_BEAM = 4, 8
_VISITED_TABLE_SIZE = 1 << 10  # 8 KB for each query. A collision only costs a repeated distance.


@kernel(writes="expanded expanded_counts visited candidate_offsets candidates")
def _expand_nearest_nodes(
    beams: Ints,
    adjacency: Ints,
    adjacency_offsets: Longs,
    expanded: Ints,
    expanded_counts: Ints,
    visited: Longs,
    candidate_offsets: Longs,
    candidates: Ints,
    step_size: int,
) -> int:
    """List the unvisited neighbors of each beam's nearest unexpanded nodes. Count those nodes."""
    candidate_count = expansion_count = 0
    for i in range(len(beams)):
        max_count = min(expanded_counts[i] + step_size, expanded.shape[1])
        for node in beams[i]:
            if node < 0 or expanded_counts[i] == max_count:
                break
            if not contains_item(expanded[i, : expanded_counts[i]], node):
                expanded[i, expanded_counts[i]] = node
                expanded_counts[i] += 1
                expansion_count += 1
                for neighbor in adjacency[adjacency_offsets[node] : adjacency_offsets[node + 1]]:
                    candidates[candidate_count] = neighbor
                    candidate_count += mark_if_unvisited(visited[i], 0, neighbor)
        candidate_offsets[i + 1] = candidate_count
    return expansion_count


def run_beam_search(
    dataset: IndexedDataset,
    graph: CandidateSets,
    max_degree: int,
    queries: Queries,
    beams: NeighborLists,
) -> None:
    """Improve each query's list in `beams` until all its nodes are expanded, or 4 beam widths."""
    query_count, beam_width = beams.indices.shape
    step_size = max(_MIN_EXPANSIONS_PER_STEP, beam_width // _STEPS_PER_BEAM)
    offsets = np.zeros(query_count + 1, np.int64)
    candidates = np.empty(query_count * step_size * max_degree + 1, np.int32)
    state = (
        np.empty((query_count, 4 * beam_width), np.int32),
        np.zeros(query_count, np.int32),
        np.zeros((query_count, _VISITED_TABLE_SIZE), np.int64),
    )
    while _expand_nearest_nodes(
        beams.indices, graph.members, graph.offsets, *state, offsets, candidates, step_size
    ):
        dataset.update_neighbors(queries, offsets, candidates[: offsets[-1]], beams)
