"""Fuzzy and perplexity weights, and their symmetrization by sorting edge keys.

Each stage takes and returns host arrays, and implements its namesake in `lowdim.graph`.
"""

import math
from dataclasses import dataclass
from typing import Any

import cupy as cp
import numpy as np
from cupy import exp
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Doubles, Floats, Ints
from lowdim.cuda.launch import DeviceArray, device_function, get_thread_index, int32, kernel
from lowdim.cuda.memory import download, upload
from lowdim.graph import fuzzy, perplexity
from lowdim.graph.symmetrization import MIN_EDGE_WEIGHT

_MIN_SCALE = np.float64(1e-300)  # Avoids a division by zero in a row of duplicates.
_FUZZY_LOW, _FUZZY_HIGH = fuzzy.LOG_RATES
_PERPLEXITY_LOW, _PERPLEXITY_HIGH = perplexity.LOG_RATES


@dataclass(frozen=True)
class Edges:
    """The three arrays of a CSR matrix."""

    starts: DeviceArray
    columns: DeviceArray
    weights: DeviceArray

    @classmethod
    def from_csr(cls, graph: csr_matrix) -> Edges:
        """Copy a graph to the GPU."""
        starts, columns = upload(graph.indptr, np.int64), upload(graph.indices, np.int32)
        return cls(starts, columns, upload(graph.data, np.float32))

    @property
    def arrays(self) -> tuple[DeviceArray, DeviceArray, DeviceArray]:
        """The arguments for a kernel."""
        return self.starts, self.columns, self.weights


@device_function
def _count_neighbors(distances: DeviceArray, i: int) -> Any:
    """Count the neighbors of a row that are not missing."""
    neighbor_count = 0
    for slot in range(int32(distances.shape[1])):
        neighbor_count += int32(distances[i, slot] < np.inf)
    return neighbor_count


@device_function
def _get_distance(distances: DeviceArray, i: int, neighbor_count: int, slot: int) -> Any:
    """Return a distance as `fill_missing_distances` does."""
    return distances[i, min(slot, neighbor_count - 1)] - min(distances[i, 0], 0)


@kernel
def _solve_memberships(
    count: int,
    distances: DeviceArray,
    connectivity_rank: int,
    fraction: Any,
    target: float,
    scaled_distances: DeviceArray,
    weights: DeviceArray,
    sigmas: DeviceArray,
    rhos: DeviceArray,
) -> None:
    i = get_thread_index()
    if i >= count:
        return
    k, neighbor_count = int32(distances.shape[1]), _count_neighbors(distances, i)
    if neighbor_count == 0:
        return
    zero_count, scale, rho = 0, np.float64(0), np.float64(0)
    for slot in range(k):
        zero_count += int32(_get_distance(distances, i, neighbor_count, slot) <= 0)
        scale += _get_distance(distances, i, neighbor_count, slot) / np.float64(k + 1)
    if connectivity_rank > 0:
        rho = _get_distance(distances, i, neighbor_count, zero_count + connectivity_rank - 1)
    rho += fraction * (
        _get_distance(distances, i, neighbor_count, zero_count + connectivity_rank) - rho
    )
    scale = max(scale, _MIN_SCALE)
    for slot in range(neighbor_count):
        scaled_distances[slot, i] = (
            max(_get_distance(distances, i, neighbor_count, slot) - rho, 0) / scale
        )
    log_rate, step = (_FUZZY_LOW + _FUZZY_HIGH) / 2, (_FUZZY_HIGH - _FUZZY_LOW) / 4
    for _ in range(fuzzy.BISECTION_COUNT):
        rate, total = exp(log_rate), 0.0
        for slot in range(neighbor_count):
            total += exp(-rate * scaled_distances[slot, i])
        log_rate += step if total > target else -step
        step /= 2
    for slot in range(neighbor_count):
        weights[i, slot] = exp(-exp(log_rate) * scaled_distances[slot, i])
    sigmas[i], rhos[i] = scale / exp(log_rate), rho


def compute_local_memberships(
    distances: Doubles, local_connectivity: float = 1.0
) -> tuple[Floats, Doubles, Doubles]:
    """Implement `Backend.compute_local_memberships`."""
    row_count, k = distances.shape
    results = (
        cp.zeros((row_count, k), np.float32),
        cp.full(row_count, 1, np.float64),
        cp.zeros(row_count, np.float64),
    )
    connectivity = int(min(local_connectivity, k)), np.float64(local_connectivity % 1)
    device_distances = upload(distances, np.float64)
    scaled_distances = cp.empty((k, row_count), np.float32)
    _solve_memberships(
        row_count, device_distances, *connectivity, math.log2(k + 1), scaled_distances, *results
    )
    return download(results[0]), download(results[1]), download(results[2])


@kernel
def _solve_perplexities(
    count: int,
    distances: DeviceArray,
    target_perplexity: float,
    scaled_distances: DeviceArray,
    weights: DeviceArray,
) -> None:
    i = get_thread_index()
    if i >= count:
        return
    neighbor_count = _count_neighbors(distances, i)
    if neighbor_count == 0:
        return
    scale = max(_get_distance(distances, i, neighbor_count, neighbor_count - 1), _MIN_SCALE)
    nearest = _get_distance(distances, i, neighbor_count, 0) / scale
    for slot in range(neighbor_count):
        distance = _get_distance(distances, i, neighbor_count, slot) / scale
        scaled_distances[slot, i] = (distance - nearest) * (distance + nearest)
    log_rate = (_PERPLEXITY_LOW + _PERPLEXITY_HIGH) / 2
    step, rate, total = (_PERPLEXITY_HIGH - _PERPLEXITY_LOW) / 4, 0.0, 0.0
    for _ in range(perplexity.BISECTION_COUNT + 1):
        rate, total, entropy_sum = exp(log_rate), 0.0, 0.0
        for slot in range(neighbor_count):
            exponent = min(rate * scaled_distances[slot, i], 60)
            total, entropy_sum = total + exp(-exponent), entropy_sum + exp(-exponent) * exponent
        log_rate += step if total * exp(entropy_sum / total) > target_perplexity else -step
        step /= 2
    for slot in range(neighbor_count):
        weights[i, slot] = exp(-min(rate * scaled_distances[slot, i], 60)) / total


def compute_conditional_probabilities(distances: Doubles, perplexity: float) -> Floats:
    """Implement `Backend.compute_conditional_probabilities`."""
    scaled_distances, probabilities = (
        cp.empty(distances.shape[::-1], np.float32),
        cp.zeros(distances.shape, np.float32),
    )
    _solve_perplexities(
        len(distances),
        upload(distances, np.float64),
        float(perplexity),
        scaled_distances,
        probabilities,
    )
    return download(probabilities)


@device_function
def _make_edge_key(row: int, column: int) -> Any:
    return (np.int64(row) << 32) | np.int64(column)


@kernel
def _emit_both_directions(
    count: int, indices: DeviceArray, weights: DeviceArray, keys: DeviceArray, values: DeviceArray
) -> None:
    t = get_thread_index()
    if t < count:
        i, slot = t // int32(indices.shape[1]), t % int32(indices.shape[1])
        j, weight = indices[i, slot], weights[i, slot]
        if j < 0:  # A missing neighbor becomes a self-loop of weight zero.
            j, weight = i, 0.0
        reverse_index = np.int64(count) + t
        keys[t], keys[reverse_index] = _make_edge_key(i, j), _make_edge_key(j, i)
        values[t], values[reverse_index] = weight, weight


@kernel
def _relabel_edges(
    count: int, starts: DeviceArray, columns: DeviceArray, node_rows: DeviceArray, keys: DeviceArray
) -> None:
    i = get_thread_index()
    if i < count:
        for edge in range(starts[i], starts[i + 1]):
            keys[edge] = _make_edge_key(node_rows[i], node_rows[columns[edge]])


@kernel
def _merge_directions(
    count: int,
    keys: DeviceArray,
    values: DeviceArray,
    sum_coefficient: Any,
    product_coefficient: Any,
    merged: DeviceArray,
) -> None:
    """Give the first of two equal keys the weight of both."""
    t = get_thread_index()
    if t < count:
        a, b = np.float64(values[t]), np.float64(0)
        if t + 1 < count and keys[min(t + 1, count - 1)] == keys[t]:
            b = np.float64(values[t + 1])
        weight = sum_coefficient * (a + b) + product_coefficient * (a * b)
        is_second = t > 0 and keys[max(t - 1, 0)] == keys[t]
        merged[t] = np.float64(0) if is_second or weight < MIN_EDGE_WEIGHT else weight


def _build_csr(
    keys: DeviceArray,
    values: DeviceArray,
    row_count: int,
    sum_coefficient: float,
    product_coefficient: float,
) -> csr_matrix:
    """Sort edges by their keys, merge duplicates, and drop those of zero weight."""
    if not len(keys):
        return csr_matrix((row_count, row_count), dtype=np.float32)
    order, merged = cp.argsort(keys), cp.empty(len(keys), np.float32)
    keys = keys[order]
    _merge_directions(
        len(keys),
        keys,
        values[order],
        np.float64(sum_coefficient),
        np.float64(product_coefficient),
        merged,
    )
    nonzero = cp.flatnonzero(merged)
    keys = keys[nonzero]
    starts = cp.searchsorted(keys, upload(np.arange(row_count + 1, dtype=np.int64) << 32))
    return csr_matrix(
        tuple(map(download, (merged[nonzero], keys.astype(np.int32), starts))),
        (row_count, row_count),
    )


def symmetrize_graph(
    indices: Ints, weights: Floats, sum_coefficient: float, product_coefficient: float
) -> csr_matrix:
    """Implement `Backend.symmetrize_graph`."""
    keys, values = cp.empty(2 * indices.size, np.int64), cp.empty(2 * indices.size, np.float32)
    _emit_both_directions(
        indices.size, upload(indices, np.int32), upload(weights, np.float32), keys, values
    )
    return _build_csr(keys, values, len(indices), sum_coefficient, product_coefficient)


def expand_duplicate_nodes(graph: csr_matrix, node_rows: Ints, representatives: Ints) -> csr_matrix:
    """Implement `Backend.expand_duplicate_nodes`, for weights."""
    duplicates = np.flatnonzero(representatives != np.arange(len(representatives))).astype(np.int64)
    first_rows, edges = (
        representatives[duplicates].astype(np.int64),
        Edges.from_csr(graph),
    )
    count = graph.nnz + 2 * len(duplicates)
    keys, values = cp.empty(count, np.int64), cp.full(count, 1, np.float32)
    _relabel_edges(len(node_rows), edges.starts, edges.columns, upload(node_rows), keys)
    keys[graph.nnz :] = upload(
        np.concatenate([duplicates << 32 | first_rows, first_rows << 32 | duplicates])
    )
    values[: graph.nnz] = edges.weights
    return _build_csr(keys, values, len(representatives), 1, 0)
