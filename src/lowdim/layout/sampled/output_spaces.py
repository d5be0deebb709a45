"""The spaces of UMAP's `output_metric`, and their coordinates in the output and in the kernel."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lowdim._core.arrays import Array, Floats
from lowdim.layout.initialization.methods import fit_to_radius
from lowdim.layout.sampled import output_metrics
from lowdim.layout.sampled.output_metrics import OutputMetric
from lowdim.metrics.custom import compile_gradient_metric

# The norm of a point that represents a direction. A step turns it by learning rate / norm, so this
# is of the order of a planar embedding's radius, for which the learning rates were chosen.
_SPHERE_NORM = 10.0
_OUTSIDE_RADIUS_RATIO = 1.1  # Visibly outside the embedding, without shrinking it in a plot.


class EuclideanSpace:
    """Euclidean space. The kernel's internal coordinates are in multiples of `length_scale`."""

    extra_component_count = 0
    """The number of internal coordinates beyond those of the output."""

    def __init__(self, length_scale: float = 1.0) -> None:
        self.length_scale = np.float32(length_scale)
        self.metric: OutputMetric = output_metrics.measure_euclidean
        self.metric_data: np.float32 | tuple[object, ...] = self.length_scale

    def convert_to_internal(self, embedding: Array) -> Floats:
        """Convert output coordinates to the kernel's."""
        return np.asarray(embedding / self.length_scale, np.float32)

    def convert_to_output(self, points: Floats) -> Floats:
        """Convert the kernel's coordinates to the output's."""
        return points * self.length_scale

    def normalize_initialization(self, initial_embedding: Array, radius: float) -> Floats:
        """Return internal coordinates for an `initial_embedding` with any origin and scale."""
        return fit_to_radius(initial_embedding, radius)

    def rescale_embedding(self, points: Floats, radius: float) -> Floats:
        """Center internal coordinates, and scale them to `radius`."""
        return fit_to_radius(points, radius)

    def move_outside_embedding(self, coordinates: Floats, embedding: Floats) -> Floats:
        """Move `coordinates` radially to just beyond the farthest point of `embedding`."""
        center = embedding.mean(axis=0)
        offsets = coordinates - center
        offsets[~offsets.any(axis=1), 0] = 1
        max_distance = np.linalg.norm(embedding - center, axis=1).max()
        radius = _OUTSIDE_RADIUS_RATIO * max_distance + self.length_scale
        return center + offsets * (radius / np.linalg.norm(offsets, axis=1, keepdims=True))


class HyperbolicSpace(EuclideanSpace):
    """The hyperboloid model. The output has all coordinates but the height."""

    def __init__(self, length_scale: float) -> None:
        super().__init__(length_scale)
        self.metric = output_metrics.measure_hyperbolic


class SphericalSpace(EuclideanSpace):
    """The unit sphere. The output is the polar angle and the longitude; the kernel uses vectors."""

    extra_component_count = 1

    def __init__(self, length_scale: float) -> None:
        super().__init__(length_scale)
        self.metric = output_metrics.measure_spherical

    def convert_to_internal(self, embedding: Array) -> Floats:
        polar_angle, longitude = embedding.T
        sine = np.sin(polar_angle)
        axes = [sine * np.cos(longitude), sine * np.sin(longitude), np.cos(polar_angle)]
        return (_SPHERE_NORM * np.column_stack(axes)).astype(np.float32)

    def convert_to_output(self, points: Floats) -> Floats:
        x, y, z = points.T
        return np.column_stack([np.arctan2(np.hypot(x, y), z), np.arctan2(y, x)])

    def normalize_initialization(self, initial_embedding: Array, radius: float) -> Floats:
        return self.rescale_embedding(fit_to_radius(initial_embedding, radius), radius)

    def rescale_embedding(self, points: Floats, radius: float) -> Floats:
        return self.convert_to_internal(self.convert_to_output(points))

    def move_outside_embedding(self, coordinates: Floats, embedding: Floats) -> Floats:
        return coordinates  # A sphere has no boundary.


_SPACES: dict[str, type[EuclideanSpace]] = {
    "euclidean": EuclideanSpace,
    "l2": EuclideanSpace,
    "haversine": SphericalSpace,
    "hyperboloid": HyperbolicSpace,
}


def make_output_space(
    metric: str | Callable[..., object],
    metric_kwds: dict[str, Any] | None,
    length_scale: float,
    component_count: int,
) -> EuclideanSpace:
    """Validate `output_metric` and `output_metric_kwds`, and return their space."""
    if callable(metric):
        space = EuclideanSpace(length_scale)
        function, options = compile_gradient_metric(metric, metric_kwds or {}, component_count)
        space.metric = output_metrics.make_custom_metric(function)
        space.metric_data = (space.length_scale, *options)
        return space
    if not isinstance(metric, str) or metric not in _SPACES:
        raise ValueError(
            f"output_metric must be one of {', '.join(map(repr, _SPACES))}, or a function that "
            f"returns a distance and its gradient, not {metric!r}."
        )
    if metric_kwds:
        raise ValueError(f"output_metric={metric!r} takes no output_metric_kwds.")
    if metric == "haversine" and component_count != 2:
        raise ValueError(f"output_metric='haversine' needs n_components=2, not {component_count}.")
    return _SPACES[metric](length_scale)
