"""The Johnson-Lindenstrauss lemma (1984) and Gordon's theorem, for Gaussian random projections.

Both are solved numerically for the dimension, the first with exact chi-squared tails instead of a
Chernoff bound.
"""

import math
from collections.abc import Callable

from scipy import special

from lowdim._core.validation import check_integer, check_number

# Ends the search for an `eps` that float64 cannot resolve. It is far above any usable dimension,
# and costs only 200 doublings.
_MAX_DIMENSION = 1 << 200


def check_fraction(name: str, value: object) -> float:
    """Return a number strictly between 0 and 1."""
    if (number := check_number(name, value, 0, 1, exclude_minimum=True)) == 1:
        raise ValueError(f"{name} must be below 1, not {value!r}.")
    return number


def find_smallest_passing(predicate: Callable[[int], bool], maximum: int) -> int | None:
    """Find by exponential search a k of at most `maximum` that satisfies `predicate`.

    k - 1 does not satisfy it, so k is the smallest if `predicate` is monotonic.
    """
    low, high = 0, 1
    while not predicate(high):
        if high >= maximum:
            return None
        low, high = high, min(2 * high, maximum)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if predicate(middle) else (middle, high)
    return high


def _solve_for_dimension(
    compute_failure_probability: Callable[[float, float], float], eps: float, delta: float
) -> int:
    eps, delta = check_fraction("eps", eps), check_fraction("delta", delta)
    dimension = find_smallest_passing(
        lambda k: compute_failure_probability(float(k), eps) <= delta, _MAX_DIMENSION
    )
    if dimension is None:
        raise ValueError(f"eps={eps} is too small to compute a dimension for. Raise eps.")
    return dimension


def for_points(n_points: int, eps: float = 0.1, delta: float = 0.01) -> int:
    r"""Return the dimension that preserves all squared distances of `n_points` within 1 ± eps.

    This is the Johnson-Lindenstrauss lemma with exact tails: the smallest k for which

    .. math:: \binom{n}{2} \Pr(|\chi^2_k / k - 1| > \epsilon) \le \delta

    A Gaussian projection then fails with probability at most `delta`.
    """
    pair_count = math.comb(check_integer("n_points", n_points, 2), 2)

    def compute_failure_probability(k: float, eps: float) -> float:
        return pair_count * (special.chdtr(k, k * (1 - eps)) + special.chdtrc(k, k * (1 + eps)))

    return _solve_for_dimension(compute_failure_probability, eps, delta)


def compute_gordon_dimension(gaussian_width: float, eps: float, delta: float) -> int:
    r"""Return the dimension that preserves a set of unit vectors whose Gaussian width is w.

    By Gordon's theorem, their images under a k x D standard normal matrix have norms from
    :math:`k / \sqrt{k + 1} - w - s` to :math:`\sqrt k + w + t`, except with probability
    :math:`e^{-s^2/2} + e^{-t^2/2}`.
    """

    def compute_failure_probability(k: float, eps: float) -> float:
        lower_margin = k / math.sqrt(k + 1) - math.sqrt(k * (1 - eps)) - gaussian_width
        upper_margin = math.sqrt(k * (1 + eps)) - math.sqrt(k) - gaussian_width
        return sum(math.exp(-(max(margin, 0) ** 2) / 2) for margin in (lower_margin, upper_margin))

    return _solve_for_dimension(compute_failure_probability, eps, delta)


def for_subspace(dim: int, eps: float = 0.1, delta: float = 0.01) -> int:
    """Return the dimension that preserves every squared norm in a subspace within 1 ± eps.

    A Gaussian projection then fails with probability at most `delta`. The Gaussian width of the
    subspace's unit sphere is at most `sqrt(dim)`. For `dim=1` the exact tail of one vector is used.
    """
    if check_integer("dim", dim, 1) == 1:
        return for_points(2, eps, delta)
    return compute_gordon_dimension(math.sqrt(dim), eps, delta)
