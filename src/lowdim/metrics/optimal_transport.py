"""Optimal transport distances between distributions that sum to 1.

The end of `params` is scratch space.
"""

import math

import numpy as np

from lowdim._core.arrays import Array, Doubles
from lowdim._core.kernels import inline_in_kernel

_MASS_TOLERANCE = 1e-12  # Remaining mass below this is treated as float64 rounding error.
# Bounds the time per pair. Only a small `regularization` converges slowly enough to reach it.
_MAX_SINKHORN_ITERATIONS = 1000
_SINKHORN_TOLERANCE = 1e-7  # On the L1 error of the marginal: about float32 precision.


@inline_in_kernel
def circular_kantorovich(x: Array, y: Array, params: Doubles) -> float:
    """Return the p-norm of the median-centered differences of two CDFs, for p = `params[1]`."""
    n, p, differences = len(x), params[1], params[2:]
    for j in range(n):
        difference, index = x[j] - y[j], j
        while index and differences[index - 1] > difference:
            differences[index] = differences[index - 1]
            index -= 1
        differences[index] = difference
    median, power_sum = (differences[(n - 1) // 2] + differences[n // 2]) / 2, 0.0
    for j in range(n):
        power_sum += abs(differences[j] - median) ** p
    return power_sum ** (1 / p)


@inline_in_kernel
def kantorovich(x: Array, y: Array, params: Doubles) -> float:
    """Return the exact transport cost, by successive shortest paths with potentials `u` and `v`."""
    n = len(x)
    cost, flow, scratch = params[1:], params[1 + n * n :], params[1 + 2 * n * n :]
    supply, demand, u, v = scratch, scratch[n:], scratch[2 * n :], scratch[3 * n :]
    distances, is_visited, sink_parents, source_parents = (
        scratch[4 * n :],
        scratch[5 * n :],
        scratch[6 * n :],
        scratch[7 * n :],
    )
    for index in range(n * n):
        flow[index] = 0
    for j in range(n):
        supply[j], demand[j], u[j], v[j] = x[j], y[j], 0, 0
    for root in range(n):
        while supply[root] > _MASS_TOLERANCE:
            for j in range(n):
                distances[j] = cost[root * n + j] - u[root] - v[j]
                is_visited[j], sink_parents[j], source_parents[j] = y[j] <= 0, root, -1
            while True:  # Dijkstra's algorithm, up to the nearest sink with unmet demand.
                sink = -1
                for j in range(n):
                    if not is_visited[j] and (sink < 0 or distances[j] < distances[sink]):
                        sink = j
                if sink < 0 or demand[sink] > _MASS_TOLERANCE:
                    break
                is_visited[sink] = 1
                for i in range(n):
                    if i != root and source_parents[i] < 0 and flow[i * n + sink] > 0:
                        source_parents[i] = sink
                        for j in range(n):
                            path_length = distances[sink] + cost[i * n + j] - u[i] - v[j]
                            if not is_visited[j] and path_length < distances[j]:
                                distances[j], sink_parents[j] = path_length, i
            if sink < 0:  # The remaining supply is rounding error, or `y` has no mass.
                break
            u[root] += distances[sink]
            for j in range(n):
                u[j] += (
                    distances[sink] - distances[int(source_parents[j])]
                    if source_parents[j] >= 0
                    else 0.0
                )
                v[j] -= distances[sink] - distances[j] if is_visited[j] and y[j] > 0 else 0.0
            amount, i = min(supply[root], demand[sink]), int(sink_parents[sink])
            while i != root:
                amount = min(amount, flow[i * n + int(source_parents[i])])
                i = int(sink_parents[int(source_parents[i])])
            supply[root] -= amount
            demand[sink] -= amount
            while sink >= 0:
                i = int(sink_parents[sink])
                flow[i * n + sink] += amount
                sink = int(source_parents[i])
                if sink >= 0:
                    flow[i * n + sink] -= amount
    total_cost = 0.0
    for index in range(n * n):
        total_cost += flow[index] * cost[index]
    return total_cost


@inline_in_kernel
def sinkhorn(x: Array, y: Array, params: Doubles) -> float:
    """Return the Sinkhorn distance (Cuturi 2013). `params` holds the cost and Gibbs matrices."""
    n = len(x)
    cost, gibbs, u = params[1:], params[1 + n * n :], params[1 + 2 * n * n :]
    v = u[n:]
    for i in range(n):
        u[i] = x[i]
    for _ in range(_MAX_SINKHORN_ITERATIONS):
        for j in range(n):
            v[j] = 1e-300
        for i in range(n):
            for j in range(n):
                v[j] += u[i] * gibbs[i * n + j]
        for j in range(n):
            v[j] = y[j] / v[j]
        error = 0.0
        for i in range(n):
            row_sum = 1e-300
            for j in range(n):
                row_sum += gibbs[i * n + j] * v[j]
            error += abs(u[i] * row_sum - x[i])
            u[i] = x[i] / row_sum
        if error < _SINKHORN_TOLERANCE:
            break
    total_cost = 0.0
    for i in range(n):
        for j in range(n):
            total_cost += u[i] * gibbs[i * n + j] * v[j] * cost[i * n + j]
    return total_cost if math.isfinite(total_cost) else np.nan
