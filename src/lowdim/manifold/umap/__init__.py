"""UMAP and its variants."""

from lowdim.manifold.umap.estimator import UMAP

__all__ = ["UMAP"]
