"""Divergences between rows of counts or probability masses."""

import math

from lowdim._core.arrays import Array, Doubles
from lowdim._core.kernels import inline_in_kernel


@inline_in_kernel
def _sum_row(x: Array) -> float:
    total = 0.0
    for j in range(len(x)):
        total += x[j]
    return total


@inline_in_kernel
def symmetric_kl(x: Array, y: Array, params: Doubles) -> float:
    r"""Return :math:`\sum (p_j - q_j) \log(p_j / q_j) / 2`, after adding `params[1]` to rows."""
    column_count, z = params[0], params[1]
    x_scale, y_scale = 1 / (_sum_row(x) + z * column_count), 1 / (_sum_row(y) + z * column_count)
    zero_count, divergence = column_count - len(x), 0.0
    for j in range(len(x)):
        if x[j] == 0 and y[j] == 0:
            zero_count += 1
        else:
            p, q = (x[j] + z) * x_scale, (y[j] + z) * y_scale
            divergence += (p - q) * math.log(p / q)
    return (divergence + zero_count * z * (x_scale - y_scale) * math.log(x_scale / y_scale)) / 2


@inline_in_kernel
def jensen_shannon(x: Array, y: Array, params: Doubles) -> float:
    """Return the Jensen-Shannon divergence of two rows that each sum to 1."""
    disjoint_mass, overlap_term = 0.0, 0.0
    for j in range(len(x)):
        p, q = x[j] + 0.0, y[j] + 0.0
        if p > 0 and q > 0:
            overlap_term += p * math.log(2 * p / (p + q)) + q * math.log(2 * q / (p + q))
        else:
            disjoint_mass += p + q
    return max(overlap_term + disjoint_mass * math.log(2), 0.0) / 2


@inline_in_kernel
def _compute_log_beta(a: float, b: float) -> float:
    return math.lgamma(a) + math.lgamma(b) - math.lgamma(a + b)


@inline_in_kernel
def ll_dirichlet(x: Array, y: Array, params: Doubles) -> float:
    """Return the symmetric Dirichlet-multinomial log-likelihood distance between rows of counts.

    It compares the likelihood of each row under the other row's parameters with that under its own.
    Counts below 0.9 are treated as zero.
    """
    n, m = _sum_row(x), _sum_row(y)
    if n == 0 or m == 0:
        return 0.0 if n == m else 2 * math.sqrt(math.log(2))  # The limit for disjoint rows.
    joint_term, x_term, y_term = (
        -_compute_log_beta(n, m),
        -_compute_log_beta(n, n),
        -_compute_log_beta(m, m),
    )
    for j in range(len(x)):
        a, b = x[j] + 0.0, y[j] + 0.0
        joint_term += _compute_log_beta(a, b) if a * b > 0.9 else 0.0
        x_term += _compute_log_beta(a, a) if a > 0.9 or a * b > 0.9 else 0.0
        y_term += _compute_log_beta(b, b) if b > 0.9 or a * b > 0.9 else 0.0
    return math.sqrt(max((joint_term - x_term) / n + (joint_term - y_term) / m, 0.0))
