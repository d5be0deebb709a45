r"""UMAP's cross entropy (McInnes, Healy and Melville 2018, section 3.2), as an `Objective`.

.. math:: -\sum_{ij} w_{ij} \log q_{ij} - \gamma \sum_i (\sum_j w_{ij}) E_m \log(1 - q_{im}),
    \quad q = 1 / (1 + (s + \epsilon)^b)

Here m is a random row, and s a squared distance in units for which a = 1. This is the loss that
umap-learn's sampling minimizes, except that the softening :math:`\epsilon` replaces its gradient
clipping. The CPU's and the GPU's kernels compile the forces below, and `ParametricUMAP`
differentiates the losses.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Doubles
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.simd import SimdVector
from lowdim.layout.objective import Attraction, Objective, Repulsion, Schedule
from lowdim.layout.sampled.optimizer import MAX_SHORT_RUN_STEPS
from lowdim.layout.sampled.output_spaces import EuclideanSpace, make_output_space

SOFTENING = 0.004
"""Bounds the forces between nearly coincident points. A larger value blurs more fine structure."""

# The repulsion's weight per negative sample, by the number of components. umap-learn moves both
# ends of a sampled edge and repels one, so a sample counts for about half an edge. In two
# dimensions a larger weight preserves more neighbors. In more it would only fragment classes, and
# in one it would keep points from passing each other.
_REPULSION_WEIGHTS, _DEFAULT_REPULSION_WEIGHT = {1: 0.35, 2: 0.85}, 0.45
# Samples per step for each unit of `negative_sample_rate`. umap-learn draws that many for each
# sampled edge, and a row has several of those per epoch. More cost time and reduce noise.
_SAMPLES_PER_RATE = 8
# A new row starts at a neighbor's point, so it needs few and short steps. Longer ones could carry
# it into another cluster.
_TRANSFORM_STEPS, _TRANSFORM_LEARNING_RATE = 30, 0.25


def compute_attraction_loss(squared: SimdVector, b: float, log1p: Callable[[Any], Any]) -> Any:
    r"""Return :math:`-\log q`, with the `log1p` of the array library."""
    return log1p((squared + SOFTENING) ** b)


def compute_repulsion_loss(squared: SimdVector, b: float, log1p: Callable[[Any], Any]) -> Any:
    r"""Return :math:`-\log(1 - q)`, which is :math:`-\log q` with the exponent negated."""
    return compute_attraction_loss(squared, -b, log1p)


@inline_in_kernel
def compute_attraction(squared: SimdVector, b: float) -> SimdVector:
    """Return the derivative of `compute_attraction_loss` with respect to `squared`, over -b.

    The exponent is b - 1, which is near 0, because the SIMD power's error grows with it.
    """
    softened = squared + SOFTENING
    power = softened ** (b - 1)
    return -power / (1 + softened * power)


@inline_in_kernel
def compute_repulsion(squared: SimdVector, b: float) -> SimdVector:
    """Return the derivative of `compute_repulsion_loss` with respect to `squared`, over -b."""
    softened = squared + SOFTENING
    return 1 / (softened + softened * softened * softened ** (b - 1))


@functools.lru_cache(maxsize=64)
def find_ab_params(spread: float, min_dist: float) -> tuple[float, float]:
    r"""Fit :math:`1 / (1 + a d^{2b})` to 1 up to `min_dist`, then a decay of length `spread`."""
    distances = np.linspace(0, 3, 300)[1:]  # In multiples of `spread`.
    expected = np.exp(-np.maximum(distances - min_dist / spread, 0))

    def compute_residuals(parameters: Doubles) -> Doubles:
        return 1 / (1 + parameters[0] * distances ** (2 * parameters[1])) - expected

    a, b = least_squares(compute_residuals, [1, 1]).x
    return float(a / spread ** (2 * b)), float(b)


@dataclass(frozen=True)
class LayoutOptions:
    """The validated parameters of `lowdim.UMAP` that determine its objective."""

    a: float
    b: float
    n_epochs: int | None = None
    learning_rate: float = 1.0
    repulsion_strength: float = 1.0
    negative_sample_rate: int = 5
    n_components: int = 2
    output_metric: str | Callable[..., object] = "euclidean"
    output_metric_kwds: dict[str, Any] | None = None

    @property
    def length_scale(self) -> float:
        """The distance in the output at which q is 1/2."""
        return float(self.a ** (-0.5 / self.b))

    @property
    def repulsion_weight(self) -> float:
        r"""The weight :math:`\gamma`."""
        weight = _REPULSION_WEIGHTS.get(self.n_components, _DEFAULT_REPULSION_WEIGHT)
        return weight * (self.repulsion_strength * self.negative_sample_rate)

    def make_output_space(self) -> EuclideanSpace:
        """Return the space of `output_metric`."""
        return make_output_space(
            self.output_metric, self.output_metric_kwds, self.length_scale, self.n_components
        )

    def build_objective(self, graph: csr_matrix, schedule: Schedule) -> Objective:
        """Return the objective for `graph`, with the schedule's rate scaled by `learning_rate`."""
        # In a short run, or in more dimensions, minibatches split classes.
        use_minibatches = schedule.step_count > MAX_SHORT_RUN_STEPS and self.n_components <= 2
        sample_count = max(1, _SAMPLES_PER_RATE * self.negative_sample_rate)
        return Objective(
            (Attraction(graph, compute_attraction, self.b, use_minibatches=use_minibatches),),
            Repulsion(
                compute_repulsion,
                sample_count,
                self.b,
                self.repulsion_weight,
                scales_with_degree=True,
            ),
            replace(schedule, learning_rate=schedule.learning_rate * self.learning_rate),
            output_space=self.make_output_space(),
        )

    def build_transform_objective(self, pairs: csr_matrix) -> Objective:
        """Return the objective for the `pairs` of new rows, for `transform_rows`."""
        step_count = _TRANSFORM_STEPS if self.n_epochs is None else self.n_epochs
        schedule = Schedule(min(step_count, _TRANSFORM_STEPS), _TRANSFORM_LEARNING_RATE)
        return self.build_objective(pairs, schedule)
