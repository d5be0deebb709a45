"""A Johnson-Lindenstrauss bound for manifolds, like that of Baraniuk and Wakin (2009).

The constants differ: chaining bounds the Gaussian width of the unit chords, and Gordon's theorem
gives the dimension. docs/bounds.md has the proof.
"""

import math
from dataclasses import dataclass

import numpy as np

from lowdim._core.validation import check_integer, check_number
from lowdim.bounds.analytic import compute_gordon_dimension

_NET_RADII = 0.5 ** np.arange(1, 100)  # Finer nets add less to the width than its rounding error.


@dataclass(frozen=True, repr=False)
class ManifoldBound:
    """`n_components` dimensions suffice. The `ambient` dimension is None if it was not passed."""

    n_components: int
    eps: float
    delta: float
    ambient: int | None

    @property
    def reduces(self) -> bool | None:
        """Whether the bound is below the ambient dimension."""
        return None if self.ambient is None else self.n_components < self.ambient

    def __index__(self) -> int:
        return self.n_components

    def __repr__(self) -> str:
        text = (
            f"{self.n_components:,} dimensions preserve all squared distances on the manifold "
            f"within 1 ± {self.eps:g}, with probability {1 - self.delta:.12g}."
        )
        if self.reduces is False:
            text += (
                f"\nThat is not below ambient={self.ambient}. "
                "lowdim.bounds.measured(X, eps) measures the dimension that X needs."
            )
        return text


def _compute_chord_width(dim: int, log_volume_ratio: float) -> float:
    """Bound the Gaussian width of the unit chords, by chaining through nets of halving radius.

    The ratio is the manifold's volume over that of a Euclidean ball whose radius is the reach.
    """
    spacing = _NET_RADII**2 / 8  # Of a net on the manifold, in units of the reach.
    log_point_counts = log_volume_ratio - dim * (
        np.log(spacing / 2) + np.log1p(-((spacing / 4) ** 2)) / 2
    )
    log_chord_counts = np.logaddexp(
        2 * log_point_counts, log_point_counts + dim * np.log1p(4 / _NET_RADII)
    )
    expected_maxima = np.sqrt(2 * log_chord_counts)
    increments = (_NET_RADII[:-1] + _NET_RADII[1:]) * expected_maxima[1:]
    return float((expected_maxima[:-1] + np.cumsum(increments[::-1])[::-1]).min())


def for_manifold(
    dim: int,
    eps: float = 0.1,
    delta: float = 0.01,
    *,
    reach: float | None = None,
    volume: float | None = None,
    covering_number: int | None = None,
    ambient: int | None = None,
) -> ManifoldBound:
    """Return the dimension that preserves all squared distances on a manifold within 1 ± eps.

    A Gaussian projection then fails with probability at most `delta`. The manifold is smooth,
    compact and without boundary. The constants are lowdim's own, and far from tight.

    Parameters
    ----------
    dim : int
        The intrinsic dimension.
    reach, volume : float
        A lower bound on its distance from its medial axis, and an upper bound on its
        `dim`-dimensional volume.
    covering_number : int
        Instead of those: the number of balls of radius `reach / 2`, centered on it, that cover it.
    ambient : int, optional
        The ambient dimension. The result reports whether the bound is below it.
    """
    dim = check_integer("dim", dim, 1)
    if covering_number is not None and volume is None:
        ball_count = check_integer("covering_number", covering_number, 1)
        log_volume_ratio = math.log(ball_count) + dim * math.log(4 / 7)
    elif covering_number is None and volume is not None and reach is not None:
        log_ball_volume = dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1)
        log_ball_volume += dim * math.log(check_number("reach", reach, exclude_minimum=True))
        log_volume = math.log(check_number("volume", volume, exclude_minimum=True))
        log_volume_ratio = log_volume - log_ball_volume
    else:
        raise ValueError("Pass either reach and volume, or covering_number.")
    # The volume within one reach of any point is at least this.
    if log_volume_ratio < dim * math.log(0.75) / 2:
        raise ValueError(
            f"volume={volume} is too small for a manifold without boundary that has dim={dim} and "
            f"reach={reach}. Check the values and their units."
            if covering_number is None
            else f"covering_number={covering_number} is too small for a manifold without boundary "
            f"that has dim={dim}."
        )
    ambient = None if ambient is None else check_integer("ambient", ambient, dim + 1)
    width = _compute_chord_width(dim, log_volume_ratio)
    return ManifoldBound(compute_gordon_dimension(width, eps, delta), eps, delta, ambient)
