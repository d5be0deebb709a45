r"""An objective for the sampled optimizer: pairs of rows, force formulas and a schedule.

The force on point :math:`y_i`, for squared distances :math:`s`, is

.. math:: \sum_{A} \alpha_A \sum_j w^A_{ij} f_A(s_{ij}) (y_i - y_j)
    + \gamma r_i E_m [g(s_{im}) (y_i - y_m)]

Each `Attraction` A supplies the pairs :math:`w^A`, the formula :math:`f_A` and the weight
:math:`\alpha_A`. The `Repulsion` supplies :math:`g`, :math:`\gamma` and the row weights :math:`r`,
and its expectation over all rows m is estimated from negative samples.

A method defines its formulas and builds an `Objective` in its own file, as `layout.umap.objective`
does, and passes it to `layout.sampled.optimizer.minimize_objective`.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
from scipy.sparse import csr_matrix

from lowdim._core.arrays import Doubles, Floats
from lowdim._core.simd import SimdVector
from lowdim.layout.sampled.ellpack import SlicedEllpack
from lowdim.layout.sampled.output_spaces import EuclideanSpace

type Formula = Callable[[SimdVector, float], SimdVector]
"""Maps a squared distance and one parameter to the factor of :math:`y_i - y_j` in the force.

A negative factor attracts. It must be finite at distance 0, since padding and negative samples can
pair a point with itself. Decorate it with `inline_in_kernel` and use only arithmetic operators:
the same function is then compiled for SIMD vectors and for the GPU.
"""

type StepWeights = float | Doubles
"""One weight for all steps, or one for each step."""


@dataclass(frozen=True)
class Attraction:
    """A force between the pairs of rows that are the edges of a weighted graph.

    Edge (i, j) moves only row i, so `pairs` is symmetric except in `transform_rows`. With
    `use_minibatches`, a step applies only some of each row's edges, with larger weights.
    """

    pairs: csr_matrix
    formula: Formula
    parameter: float = 0.0
    weight: StepWeights = 1.0
    use_minibatches: bool = False


@dataclass(frozen=True)
class Repulsion:
    """A force from all rows, whose mean is estimated from `sample_count` new samples in each step.

    A row's weight is 1, or with `scales_with_degree` its weighted degree in the first attraction.
    `compute_row_weights` replaces that weight: it maps the current points, in any order, to a
    weight for each, and is called every `update_interval` steps.
    """

    formula: Formula
    sample_count: int
    parameter: float = 0.0
    weight: StepWeights = 1.0
    scales_with_degree: bool = False
    compute_row_weights: Callable[[Floats], Floats] | None = None
    update_interval: int = 1


@dataclass(frozen=True)
class Schedule:
    """The parameters of Adam, whose learning rate decays polynomially.

    The rate is `learning_rate` times the fraction of steps that remain, to the `decay_power`.
    """

    step_count: int
    learning_rate: float
    decay_power: float = 1.0
    beta1: float = 0.55  # More momentum crosses gaps sooner, but overshoots in dense clusters.
    beta2: float = 0.95  # A memory of 20 steps follows forces that change within a short run.

    def compute_learning_rates(self) -> Floats:
        """Return the learning rate of each step, including Adam's bias correction."""
        steps = np.arange(self.step_count)
        correction = np.sqrt(1 - self.beta2 ** (steps + 1)) / (1 - self.beta1 ** (steps + 1))
        remaining = 1 - steps / max(self.step_count, 1)
        return np.asarray(self.learning_rate * remaining**self.decay_power * correction, np.float32)


class ExtraTerm(Protocol):
    """A further force f - k y on each point y, such as a spring or densMAP's gradient."""

    def bind(self, edges: SlicedEllpack, coefficients: Floats) -> Callable[[Floats], None] | None:
        """Fill `coefficients`, or return a function that does so from the points before each step.

        Its shape is (slices, components + 1, lanes): the components of f, then k. `edges` are those
        of the first attraction, and define the lane order.
        """


@dataclass(frozen=True)
class Objective:
    """Everything that the sampled optimizer needs to know about a method."""

    attractions: tuple[Attraction, ...]
    repulsion: Repulsion
    schedule: Schedule
    extra_term: ExtraTerm | None = None
    output_space: EuclideanSpace = field(default_factory=EuclideanSpace)
