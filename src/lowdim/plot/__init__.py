"""Plots of embeddings and their diagnostics.

Each function takes and returns a Matplotlib `Axes`, except `interactive`, which returns HTML.
"""

from lowdim.plot.curves import dimension_curve, residual_variance, scree, tree_radii
from lowdim.plot.distances import distortion_histogram, shepard
from lowdim.plot.overlays import connectivity, thumbnails
from lowdim.plot.page.builder import check_interactive, interactive
from lowdim.plot.scatter import embedding, trust

__all__ = [
    "check_interactive",
    "connectivity",
    "dimension_curve",
    "distortion_histogram",
    "embedding",
    "interactive",
    "residual_variance",
    "scree",
    "shepard",
    "thumbnails",
    "tree_radii",
    "trust",
]
