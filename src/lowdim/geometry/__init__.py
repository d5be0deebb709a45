"""Geometry of a data set: its intrinsic dimension, and its reach (a bound on curvature)."""

from lowdim.geometry.curvature import Reach, reach
from lowdim.geometry.dimension import Dimension, intrinsic_dimension

__all__ = ["Dimension", "Reach", "intrinsic_dimension", "reach"]
