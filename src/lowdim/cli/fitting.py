"""Run an estimator locally or on a cluster, with a progress display."""

import warnings
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

import lowdim
from lowdim._core.arrays import Array
from lowdim._core.progress import show_progress
from lowdim._core.threads import use_threads
from lowdim._core.validation import check_n_jobs
from lowdim.cli.messages import print_message
from lowdim.io.tables.arrays import convert_to_dense
from lowdim.io.tables.blocks import FeatureMatrix, RemoteRows
from lowdim.io.tables.number_parsing import MISSING_PATTERN, match_fields

if TYPE_CHECKING:
    from distributed import Client

    from lowdim.cli.methods import EmbeddingEstimator


def fit_model(
    model: EmbeddingEstimator, X: FeatureMatrix, y: Array | None = None, **cluster_arguments: Any
) -> Array:
    """Fit `model`, and return the embedding. `cluster_arguments` apply only if `X` is remote."""
    try:
        with show_progress(True):
            result = (
                lowdim.distributed.fit_transform(model, X, y, **cluster_arguments)
                if isinstance(X, RemoteRows)
                else model.fit_transform(X, y)
            )
    except TypeError as error:  # --set can give a parameter any type.
        raise ValueError(f"{type(model).__name__}: {error}") from error
    except RuntimeError as error:
        if getattr(model, "device", "cpu") == "cpu":
            raise
        raise ValueError(str(error)) from error  # The device does not exist, or it failed.
    return convert_to_dense(result[0] if isinstance(result, tuple) else result)


def encode_target(labels: Array) -> Array:
    """Return a column as `y` for supervised UMAP, with None for each missing string."""
    if labels.dtype.kind == "f":
        return labels
    is_missing = match_fields(pa.chunked_array([labels], pa.string()), MISSING_PATTERN)
    if is_missing.any():
        print_message(f"{is_missing.sum():,} rows have no label.")
    return np.where(is_missing, np.array(None), labels)


def transform_rows(
    model: EmbeddingEstimator, X: FeatureMatrix, n_jobs: int | None, client: Client | None
) -> Array:
    """Return the coordinates of the new rows `X` in the embedding of `model`."""
    with show_progress(True), use_threads(check_n_jobs(n_jobs)), warnings.catch_warnings():
        # The reader has already matched the columns by name.
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        if isinstance(X, RemoteRows):
            return convert_to_dense(lowdim.distributed.transform(model, X, client=client))
        return convert_to_dense(model.transform(X))
