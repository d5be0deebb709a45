"""Conversion to CSR graphs: from kNN lists, from user input, and from a graph of distinct rows."""

import numpy as np
from scipy.sparse import csr_matrix, diags, issparse

from lowdim._core.arrays import Array, Floats, Ints, Longs, MatrixLike, compute_prefix_sum
from lowdim._core.input_rows import find_first_entry, prepare_input_rows
from lowdim._core.kernels import kernel
from lowdim._core.simd import SIMD_WIDTH, prefetch
from lowdim._core.threads import run_parallel_blocks

# Rank sort is branch-free but quadratic in the degree, so SciPy sorts the few rows above this
# degree. It must be a multiple of 32, to which the kernel pads a row.
_MAX_RANK_SORT_DEGREE = 1024
_PADDING_KEY = np.iinfo(np.int32).max


def convert_knn_to_csr(indices: Ints, values: Array, n_columns: int) -> csr_matrix:
    """Return the directed graph of kNN lists, without the entries whose index is negative."""
    is_valid = indices >= 0
    entries = (values[is_valid], indices[is_valid], compute_prefix_sum(is_valid.sum(axis=1)))
    return csr_matrix(entries, (len(indices), n_columns))


def build_edge_lengths(indices: Ints, distances: Array) -> csr_matrix:
    """Return the symmetric graph of the `distances` in kNN lists."""
    directed = convert_knn_to_csr(indices, distances, len(indices))
    return directed.maximum(directed.T)


def check_graph(graph: MatrixLike) -> csr_matrix:
    """Validate an adjacency matrix. Return it symmetric, without self-loops, and within [0, 1]."""
    weights = prepare_input_rows(csr_matrix(graph if issparse(graph) else np.asarray(graph))).values
    if weights.shape[0] != weights.shape[1]:
        raise ValueError(f"A graph must be square, not of shape {weights.shape}.")
    if negative_entry := find_first_entry(weights, lambda values: values < 0):
        row, column, _ = negative_entry
        raise ValueError(f"The graph has a negative weight at row {row}, column {column}.")
    weights.data /= weights.data.max(initial=0) or 1
    weights = (weights + weights.T) / 2
    if weights.diagonal().any():
        weights = csr_matrix(weights - diags(weights.diagonal()))
    weights = weights.astype(np.float32)
    weights.eliminate_zeros()
    return weights


@kernel(writes="out_indices out_data keys")
def _relabel_nodes(
    start: int,
    stop: int,
    graph: tuple[Array, Array, Floats],
    node_rows: Ints,
    out_indptr: Longs,
    out_indices: Ints,
    out_data: Array,
    keys: Ints,
) -> None:
    """Copy each node's edges to its output row, rank-sorted unless they do not fit in `keys`."""
    indptr, indices, data = graph
    for node in range(start, stop):
        first_edge, degree = indptr[node], indptr[node + 1] - indptr[node]
        offset = out_indptr[node_rows[node]]
        prefetch(out_indptr, node_rows[min(node + 12, stop - 1)])
        prefetch_offset = out_indptr[node_rows[min(node + 4, stop - 1)]]
        for index in range(prefetch_offset, prefetch_offset + 2 * SIMD_WIDTH, SIMD_WIDTH):
            prefetch(out_indices, index)
            prefetch(out_data, index)
        if degree > len(keys):
            for edge in range(degree):
                out_indices[offset + edge] = node_rows[indices[first_edge + edge]]
                out_data[offset + edge] = data[first_edge + edge]
            continue
        padded_degree = (degree + 31) // 32 * 32
        for edge in range(padded_degree):
            keys[edge] = node_rows[indices[first_edge + edge]] if edge < degree else _PADDING_KEY
        for edge in range(degree):
            key, rank = keys[edge], np.int32(0)
            for index in range(padded_degree):
                rank = np.int32(rank + np.int32(keys[index] < key))
            out_indices[offset + rank], out_data[offset + rank] = key, data[first_edge + edge]


def expand_duplicate_nodes(
    graph: csr_matrix, node_rows: Ints, representatives: Ints, duplicate_weight: float = 1
) -> csr_matrix:
    """Relabel node `p` of a symmetric graph as row `node_rows[p]`, with sorted column indices.

    A duplicate, which is a row `i` with `representatives[i] != i`, gets one edge of weight
    `duplicate_weight` to its representative; none if that weight is zero.
    """
    row_count = len(representatives)
    duplicates = np.flatnonzero(representatives != np.arange(row_count, dtype=np.int32))
    duplicates = duplicates if duplicate_weight else duplicates[:0]
    duplicates = duplicates[np.argsort(representatives[duplicates], kind="stable")]
    targets, degrees = representatives[duplicates], np.zeros(row_count, np.int64)
    degrees[node_rows], degrees[duplicates] = np.diff(graph.indptr), 1
    np.add.at(degrees, targets, 1)
    indptr = compute_prefix_sum(degrees)
    data, indices = np.empty(indptr[-1], graph.dtype), np.empty(indptr[-1], np.int32)

    def relabel_block(start: int, stop: int) -> None:
        edges = graph.indptr, graph.indices, graph.data
        keys = np.empty(_MAX_RANK_SORT_DEGREE, np.int32)
        _relabel_nodes(start, stop, edges, node_rows, indptr, indices, data, keys)

    run_parallel_blocks(len(node_rows), 2048, relabel_block)
    # The edges to a representative's duplicates are the last entries of its row.
    ranks_from_end = np.searchsorted(targets, targets, "right") - np.arange(len(duplicates))
    reverse_edges = indptr[targets + 1] - ranks_from_end
    indices[indptr[duplicates]], indices[reverse_edges] = targets, duplicates
    data[indptr[duplicates]] = data[reverse_edges] = duplicate_weight
    expanded = csr_matrix((data, indices, indptr), (row_count, row_count))
    unsorted_rows = np.union1d(targets, np.flatnonzero(degrees > _MAX_RANK_SORT_DEGREE))
    if len(unsorted_rows):
        subgraph = expanded[unsorted_rows]
        subgraph.sort_indices()
        offsets = np.repeat(indptr[unsorted_rows] - subgraph.indptr[:-1], degrees[unsorted_rows])
        entries = offsets + np.arange(subgraph.nnz)
        expanded.indices[entries], expanded.data[entries] = subgraph.indices, subgraph.data
    return expanded
