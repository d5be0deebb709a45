"""The dimension at which a random projection preserves squared distances within 1 ± eps."""

from lowdim.bounds.analytic import for_points, for_subspace
from lowdim.bounds.empirical import Measurement, measured
from lowdim.bounds.manifold import ManifoldBound, for_manifold

__all__ = ["ManifoldBound", "Measurement", "for_manifold", "for_points", "for_subspace", "measured"]
