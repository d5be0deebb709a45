"""The parameters of an IVF search, and the adaptive selection of the lists that a query probes.

A plain IVF index scans `n_probe` lists for every query. Here that is the maximum: a query stops
at the first list whose probe cost is too high. `tuning` chooses the values.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lowdim._core.arrays import Doubles, Floats, Ints
from lowdim._core.kernels import inline_in_kernel, kernel
from lowdim._core.topk import INVALID_INDEX, MIN_SCORE, get_indices, get_scores


class ProbeLimits(NamedTuple):
    """The fields of `IVFSearchParams` at which a query stops. By default it never does."""

    max_probe_cost: float = np.inf
    min_n_probe: int = 1


@dataclass(frozen=True)
class IVFSearchParams:
    """How many lists a query scans, how many candidates it re-ranks, and when it is repeated."""

    rerank_count: int
    """The top-k size of the scan. These candidates are re-ranked by exact distance."""
    n_probe: int = 0
    """The maximum number of lists to scan. Zero scans all, without the coarse quantizer."""
    max_probe_cost: float = np.inf
    """Lists with a higher `compute_probe_cost` are skipped."""
    min_n_probe: int = 1
    """The number of lists that are scanned at any probe cost."""
    add_reverse_edges: bool = False
    """Whether `search_self` merges each row into the lists of its neighbors."""
    refine_with_nndescent: bool = False
    """Whether reverse edges and one local join follow `search_self`."""
    max_miss_rate: float = 1.0
    """A query is repeated if it is estimated to miss a larger fraction of its neighbors."""
    min_score_ratio: float = 0.0
    """A query is repeated if its last candidate's score is below this times its squared radius."""
    min_last_probe_cost: float = 0.0
    """A query is repeated if the cost of its last probe is below this."""
    max_radius: float = np.inf
    """A query is repeated if its radius, after the vector transform, exceeds this."""

    @property
    def probe_limits(self) -> ProbeLimits:
        """The limits in the form that kernels accept."""
        return ProbeLimits(self.max_probe_cost, self.min_n_probe)


@inline_in_kernel
def evaluate_probe_cost(score: Any, first_score: Any, rank: Any) -> Any:
    r"""Return how unlikely the list at `rank` is to contain a neighbor, for scalars or arrays.

    .. math:: (d_r^2 / d_0^2 - 1) \sqrt{r + 1}

    A query near the boundary of its list thus probes more lists than one near the centroid, which
    reaches the recall of a fixed `n_probe` in a third less work.
    """
    return (score / first_score - np.float32(1)) * np.sqrt(np.float32(rank + 1))


def compute_probe_cost(centroid_scores: Floats) -> Floats:
    """Return `evaluate_probe_cost` for each query's sorted `centroid_scores`."""
    ranks = np.arange(centroid_scores.shape[1])
    with np.errstate(over="ignore"):
        costs: Floats = evaluate_probe_cost(centroid_scores, centroid_scores[:, :1], ranks)
    return costs


@inline_in_kernel
def is_probed(score: Any, first_score: Any, rank: int, limits: ProbeLimits) -> bool:
    """Return whether the list at `rank` is within `limits`. The nearest list always is."""
    min_score = np.float32(MIN_SCORE)
    cost = evaluate_probe_cost(max(score, min_score), max(first_score, min_score), rank)
    return bool(rank < limits.min_n_probe or cost <= limits.max_probe_cost)


@kernel(writes="out")
def _fill_probe_lists(lists: Ints, scores: Floats, limits: ProbeLimits, out: Ints) -> None:
    for i in range(len(out)):
        for rank in range(out.shape[1]):
            if not is_probed(scores[i, rank], scores[i, 0], rank, limits):
                break
            out[i, rank] = lists[i, rank]


def select_probe_lists(nearest_centroids: Doubles, limits: ProbeLimits) -> Ints:
    """Return each query's list indices, with -1 from the first that is beyond `limits`."""
    out = np.full(nearest_centroids.shape, INVALID_INDEX, np.int32)
    _fill_probe_lists(get_indices(nearest_centroids), get_scores(nearest_centroids), limits, out)
    return out
