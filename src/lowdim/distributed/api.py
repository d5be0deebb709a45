"""The public functions. Each connects to a cluster, opens `X` as blocks, and runs the stages."""

import warnings
from collections.abc import Sequence, Sized
from contextlib import nullcontext
from typing import Any, Literal

import dask.array as da
import numpy as np
from distributed import Client
from numpy.typing import ArrayLike
from sklearn.utils import get_tags

from lowdim._core.arrays import Array, Matrix
from lowdim._core.estimator import (
    Estimator,
    MetricLike,
    RandomStateLike,
    open_execution_context,
    open_fit_transaction,
)
from lowdim._core.input_rows import get_working_dtype, prepare_input_rows
from lowdim._core.memory import require_memory
from lowdim._core.progress import track_stage
from lowdim._core.rng import draw_seed
from lowdim._core.validation import check_integer, clamp_neighbors
from lowdim.decomposition.pca import PCA
from lowdim.decomposition.projection import RandomProjection
from lowdim.distributed.block_transform import Transformer, check_has_transform, transform_blocks
from lowdim.distributed.blocks import Blocks
from lowdim.distributed.cluster import connect_client, get_current_client
from lowdim.distributed.neighbors import (
    estimate_lists_memory,
    measure_recall,
    resolve_partition_recall,
    search_partitions,
)
from lowdim.distributed.pca import fit_pca
from lowdim.distributed.readers import BlockSource, open_blocks
from lowdim.distributed.umap import fit_umap
from lowdim.manifold.umap.estimator import UMAP
from lowdim.neighbors.duplicate_expansion import DuplicateExpander
from lowdim.neighbors.searcher import SearchOptions
from lowdim.search.neighbors import DEFAULT_RECALL, NeighborIndex
from lowdim.search.result import Neighbors


def fit[Model: Estimator](
    model: Model,
    X: BlockSource,
    y: ArrayLike | None = None,
    *,
    client: Client | str | None = None,
    columns: Sequence[str] | None = None,
    sample: int | None = None,
    cell_size: int | None = None,
) -> Model:
    """Fit one of lowdim's estimators to rows that the workers read, and return it.

    Parameters
    ----------
    model : estimator
        `PCA`, `RandomProjection` or `UMAP`; with `sample`, any that has `transform`. Its `n_jobs`,
        `max_memory` and `verbose` apply to this process. A UMAP of all rows does not store them,
        so it has `embedding_` and `graph_`, but cannot transform new rows.
    X : Dask array, or path
        Dense rows: a Zarr array, a Parquet file or directory, or a .npy file.
    y : array, optional
        UMAP's targets.
    client : Client or str, optional
        A client, or a scheduler's address. By default the current client, or else `local_client`.
    columns : list of str, optional
        Names or patterns of Parquet columns, in order. The default is as on the command line.
    sample : int, optional
        Fit in this process, on this many random rows.
    cell_size : int, optional
        For UMAP of all the rows, as for `nearest_neighbors`.
    """
    check_fit(model, sample, cell_size)
    with open_fit_transaction(model), connect_client(client) as active_client:
        _fit_blocks(
            model,
            open_blocks(X, active_client, columns),
            y,
            sample,
            cell_size,
            transform_follows=False,
        )
    return model


def fit_transform(
    model: Any,
    X: BlockSource,
    y: ArrayLike | None = None,
    *,
    client: Client | str | None = None,
    columns: Sequence[str] | None = None,
    sample: int | None = None,
    cell_size: int | None = None,
) -> Any:
    """Fit as `fit` does, and return the embedding of all rows as a NumPy array.

    After a fit to a `sample`, the workers transform every row.
    """
    check_fit(model, sample, cell_size)
    if sample is not None and getattr(model, "output_dens", False):
        raise ValueError(
            f"output_dens=True covers only fitted rows, so it cannot be used with {sample=}."
        )
    with open_fit_transaction(model), connect_client(client) as active_client:
        _fit_blocks(
            model,
            blocks := open_blocks(X, active_client, columns),
            y,
            sample,
            cell_size,
            transform_follows=True,
        )
        if sample is not None or not isinstance(model, UMAP):
            return transform(model, blocks, client=active_client)
    return model.get_fit_output()


def transform(
    model: Transformer,
    X: BlockSource,
    *,
    client: Client | str | None = None,
    columns: Sequence[str] | None = None,
    lazy: bool = False,
) -> Matrix | da.Array:
    """Return `model.transform` of the rows, for any fitted model that treats rows independently.

    The result is a NumPy array, or with `lazy` a Dask array, which requires a client that stays
    open. Parquet columns are matched to the model's `feature_names_in_`. The other parameters are
    those of `fit`.
    """
    check_has_transform(model)
    if lazy and not isinstance(client or get_current_client(), Client):
        raise ValueError("lazy=True requires a Client that outlives this call. Pass client=.")
    fitted_names = getattr(model, "feature_names_in_", None)
    execution_context = (
        open_execution_context(model) if isinstance(model, Estimator) else nullcontext()
    )
    with execution_context, connect_client(client) as active_client:
        blocks = open_blocks(
            X, active_client, columns, None if fitted_names is None else list(fitted_names)
        )
        return transform_blocks(model, blocks, lazy)


def nearest_neighbors(
    X: BlockSource,
    n_neighbors: int = 15,
    *,
    metric: MetricLike = "euclidean",
    metric_kwds: dict[str, Any] | None = None,
    recall: float | None = None,
    random_state: RandomStateLike = None,
    n_jobs: int | None = -1,
    verbose: bool = False,
    max_memory: int | str | None = None,
    client: Client | str | None = None,
    columns: Sequence[str] | None = None,
    cell_size: int | None = None,
) -> Neighbors:
    """Find the `n_neighbors` rows nearest to each row, itself first, as on one machine.

    `cell_size` is the approximate maximum number of rows that one task searches; the default is 45%
    of the rows, or 256 MB if that is less. `recall` must be below 1, and a warning is issued if it
    is missed. `X`, `client` and `columns` are as for `fit`, and the other parameters as for
    `lowdim.nearest_neighbors`.
    """
    k = check_integer("n_neighbors", n_neighbors, 1)
    recall_target = resolve_partition_recall(recall, DEFAULT_RECALL)
    settings = NeighborIndex(n_jobs=n_jobs, verbose=verbose, max_memory=max_memory)
    with open_execution_context(settings), connect_client(client) as active_client:
        blocks = open_blocks(X, active_client, columns)
        row_count = blocks.shape[0]
        k = clamp_neighbors(k, row_count, row_count)
        require_memory(
            estimate_lists_memory(row_count, k),
            f"{k} neighbors of {row_count:,} rows",
            "Lower n_neighbors.",
        )
        seed = draw_seed(random_state)
        options = SearchOptions(metric, metric_kwds, k, *recall_target, seed)
        nodes, neighbors = search_partitions(blocks, options, cell_size)
        measured_recall = measure_recall(nodes, neighbors, k)
        neighbors = DuplicateExpander(nodes.compute_row_nodes()).expand_self_neighbors(neighbors, k)
    if recall is not None and measured_recall < recall:
        warnings.warn(
            f"The measured recall of {measured_recall:.3f} is below {recall=}. Raise cell_size.",
            stacklevel=2,
        )
    return Neighbors(*neighbors, measured_recall)


def check_fit(model: object, sample: int | None, cell_size: int | None = None) -> None:
    """Raise if the workers cannot fit `model`. This runs before any worker is started."""
    model_name = type(model).__name__
    if not (isinstance(model, Estimator) and hasattr(model, "transform")):
        raise TypeError(f"lowdim.distributed fits only lowdim's transformers, got {model_name}.")
    if sample is not None:
        check_integer("sample", sample, 2)
    elif not isinstance(model, PCA | RandomProjection | UMAP):
        raise ValueError(
            f"{model_name} has no distributed fit. Fit it to a sample, with sample= or --sample, "
            "and the workers transform all rows."
        )
    elif isinstance(model, PCA) and model.device != "cpu":
        raise ValueError(
            f"A distributed PCA fit requires device='cpu', got {model.device!r}. "
            "Set device after the fit."
        )
    if cell_size is not None and (sample is not None or not isinstance(model, UMAP)):
        raise ValueError(f"{cell_size=} applies only to a UMAP with sample=None.")


def _validate_and_fetch(model: Estimator, blocks: Blocks, ids: Array) -> Array:
    """Validate every row on the workers, and fetch the rows `ids`."""
    allow: Literal["", "nan"] = "nan" if get_tags(model).input_tags.allow_nan else ""
    column_names = blocks.column_names  # The closure is pickled, and `blocks` holds the client.

    def prepare_block(block: Array) -> Array:
        return prepare_input_rows(block, column_names=column_names, allow=allow).values

    with track_stage("Reading"):
        return blocks.fetch_rows(ids, prepare_block)


def _draw_sample(
    model: Estimator, blocks: Blocks, y: ArrayLike | None, max_size: int
) -> tuple[Array, Array | None]:
    row_count, column_count = blocks.shape
    sample_size = min(max_size, row_count)
    required_bytes = 2 * sample_size * column_count * get_working_dtype(blocks.dtype).itemsize
    require_memory(
        required_bytes, f"A sample of {sample_size:,} x {column_count:,} values", "Lower sample."
    )
    rng = np.random.default_rng([draw_seed(getattr(model, "random_state", 0)), 3])
    ids = np.sort(rng.choice(row_count, sample_size, replace=False))
    rows = _validate_and_fetch(model, blocks, ids)
    rows.flags.writeable = False  # So that the model need not copy them.
    return rows, None if y is None else np.asarray(y)[ids]


def _fit_blocks(
    model: Any,
    blocks: Blocks,
    y: ArrayLike | None,
    sample: int | None,
    cell_size: int | None,
    transform_follows: bool,
) -> None:
    row_count, column_count = blocks.shape
    if isinstance(y, Sized) and len(y) != row_count:
        raise ValueError(f"y has {len(y):,} targets, but X has {row_count:,} rows.")
    if sample is not None:
        model.fit(*_draw_sample(model, blocks, y, sample))
    elif isinstance(model, UMAP):
        fit_umap(model, blocks, y, cell_size)
    elif isinstance(model, PCA):
        with track_stage("Fitting PCA"):
            fit_pca(model, blocks)
    else:
        model.draw_map(row_count, column_count)
        if not transform_follows:  # Otherwise the transform validates the rows.
            _validate_and_fetch(model, blocks, np.empty(0, np.intp))
    model.n_features_in_ = column_count
    vars(model).pop("feature_names_in_", None)
    if blocks.column_names is not None:
        model.feature_names_in_ = blocks.column_names
