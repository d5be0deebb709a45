"""Apply a fitted model's `transform` to each block, with the model broadcast to the workers."""

import pickle
import warnings
from collections.abc import Callable
from functools import partial
from typing import Protocol

import dask.array as da
import numpy as np
from distributed.protocol.pickle import dumps
from scipy import sparse
from sklearn.base import BaseEstimator
from sklearn.utils.validation import check_is_fitted

from lowdim._core.arrays import Array, Matrix, MatrixLike
from lowdim._core.estimator import Estimator
from lowdim._core.memory import require_memory
from lowdim._core.progress import track_stage
from lowdim.distributed.blocks import Blocks, call_on_block
from lowdim.manifold.umap.estimator import UMAP

type BlockTransform = Callable[[Array, int], MatrixLike]

# These parameters apply to the calling process. Dask manages a worker's threads and memory.
_WORKER_PARAMETERS = {"n_jobs": 1, "verbose": False, "max_memory": None}


class Transformer(Protocol):
    """A fitted model or pipeline."""

    def transform(self, X: Array, /) -> MatrixLike: ...


def check_has_transform(model: Transformer) -> None:
    """Raise unless `model` is fitted and can transform new rows."""
    if not hasattr(model, "transform"):
        raise TypeError(f"{type(model).__name__} has no transform method.")
    check_is_fitted(model)
    if isinstance(model, UMAP) and not model.has_training_data:
        raise ValueError(
            "transform requires training data, which a UMAP fitted with sample=None or combined "
            "from two models does not store. Read embedding_, or refit with sample=<row count>."
        )


def _transform_block(model: Transformer, block: Array, row_offset: int) -> MatrixLike:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "X does not have valid feature names")
        result = model.transform(block)
    return result if sparse.issparse(result) else np.asarray(result)


def _load_transform(pickled_model: bytes) -> BlockTransform:
    """Unpickle a model on a worker, and apply `_WORKER_PARAMETERS` to it and to its steps."""
    model = pickle.loads(pickled_model)
    parameters = model.get_params().values() if isinstance(model, BaseEstimator) else ()
    for estimator in (model, *parameters):
        if isinstance(estimator, Estimator):
            for name in _WORKER_PARAMETERS.keys() & vars(estimator):
                setattr(estimator, name, _WORKER_PARAMETERS[name])
    return partial(_transform_block, model)


def _transform_first_row(transform: BlockTransform, block: Array) -> MatrixLike:
    return transform(block[:1], 0)


def transform_blocks(model: Transformer, blocks: Blocks, lazy: bool) -> Matrix | da.Array:
    """Return the transform of all rows; if `lazy`, as a Dask array."""
    tasks, row_count, offsets = blocks.tasks.copy(), blocks.shape[0], blocks.row_offsets
    (transform,) = tasks.add_layer("model", _load_transform, [[dumps(model)]])
    results = tasks.add_layer("transform", call_on_block, blocks.build_calls(transform))
    with tasks.persist_results([transform]):  # The worker that infers the dtype keeps its model.
        first_row = tasks.add_layer("infer", _transform_first_row, [[transform, blocks.loaders[0]]])
        template = next(tasks.iter_results(first_row))
        if lazy:
            if sparse.issparse(template):
                raise ValueError("lazy=True requires dense output, but the model's is sparse.")
            return tasks.build_array(results, np.diff(offsets), template)
        with track_stage("Transforming"):
            if sparse.issparse(template):
                return sparse.vstack(list(tasks.iter_results(results)), format="csr")
            require_memory(
                row_count * template.nbytes,
                f"A result of {row_count:,} x {template.shape[1]:,} values",
                "Pass lazy=True, and store the Dask array with to_zarr.",
            )
            output = np.empty((row_count, template.shape[1]), template.dtype)
            for index, result in tasks.iter_completed(results):
                output[offsets[index] : offsets[index + 1]] = result
    return output
