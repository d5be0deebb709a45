"""The result types of the quality scores."""

from dataclasses import dataclass

import numpy as np

from lowdim._core.arrays import Array, Doubles


@dataclass(frozen=True, repr=False)
class Score:
    """A value and its standard error from sampling, which is 0 if nothing was sampled."""

    value: float
    standard_error: float

    @classmethod
    def of_mean(cls, values: Array, population: float = np.inf) -> Score:
        """Estimate a mean from a sample drawn without replacement."""
        variance = np.var(values) / max(len(values) - 1, 1) * (1 - len(values) / population)
        return cls(float(np.mean(values)), float(np.sqrt(variance)))

    def __float__(self) -> float:
        return self.value

    def __repr__(self) -> str:
        return f"{self.value:.3f}" + (
            f" ± {self.standard_error:.3f}" if self.standard_error else ""
        )


@dataclass(frozen=True, repr=False)
class Report:
    """Three local scores and two global scores. Each is 1 for a perfect embedding."""

    recall: Score
    trustworthiness: Score
    continuity: Score
    triplet_accuracy: Score
    distance_correlation: Score

    def __repr__(self) -> str:
        return "\n".join(
            f"{name.replace('_', ' '):<21}{score}" for name, score in vars(self).items()
        )


@dataclass(frozen=True, repr=False, eq=False)
class Distortion:
    """The distances of sampled pairs of distinct rows, in the input and in the embedding.

    `stress` is the normalized stress: the RMS error of the embedded distances at their optimal
    scale, relative to the RMS input distance.
    """

    original: Doubles
    embedded: Doubles
    stress: Score

    @property
    def ratios(self) -> Doubles:
        """The ratio of each pair's embedded distance to its input distance."""
        return self.embedded / self.original

    @property
    def eps(self) -> float:
        """The maximum relative change in a pair's squared distance."""
        return float(np.abs(self.ratios**2 - 1).max())

    def __repr__(self) -> str:
        low, median, high = np.quantile(self.ratios, [0.01, 0.5, 0.99])
        return (
            f"Distortion of {len(self.original):,} pairs: ratio {median:.3g} "
            f"(98% from {low:.3g} to {high:.3g}), stress {self.stress}"
        )
