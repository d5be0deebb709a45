"""PCA, random projections, neighbor search, UMAP and `transform` on a Dask cluster."""

from lowdim._core.optional_imports import import_extra

import_extra("distributed", "dask")

from lowdim.distributed.api import fit, fit_transform, nearest_neighbors, transform  # noqa: E402
from lowdim.distributed.cluster import local_client  # noqa: E402

__all__ = ["fit", "fit_transform", "local_client", "nearest_neighbors", "transform"]
