"""Score an embedding within the memory limit."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from scipy import sparse

import lowdim
from lowdim._core.arrays import Array
from lowdim._core.estimator import Estimator
from lowdim._core.memory import fits_in_memory, require_memory
from lowdim.cli.messages import print_message
from lowdim.io.tables.blocks import FeatureMatrix, RemoteRows

if TYPE_CHECKING:
    from lowdim.quality.results import Report

# A larger sample has neighborhoods closer to those of the full data, but must fit in this process.
_SAMPLE_ROW_COUNT = 20_000
# Allowances per row. `assess` scores a sample of queries, and `row_scores` stores neighbor lists
# for every row.
_ASSESS_BYTES_PER_ROW, _ROW_SCORES_BYTES_PER_ROW = 128, 1200
_MEMORY_REMEDY = "Increase --max-memory."


def get_input_metric(model: Estimator) -> dict[str, Any]:
    """Return the keyword arguments that make a score use the input metric of `model`."""
    if hasattr(model, "get_metric"):
        metric, metric_kwds = model.get_metric()
    else:
        metric = getattr(model, "metric", "euclidean")
        metric_kwds = getattr(model, "metric_kwds", None)
    return {"metric": metric, "metric_kwds": metric_kwds}


def get_output_metric(model: Estimator) -> dict[str, Any]:
    """Return the keyword arguments that make a score use the output metric of `model`."""
    parameters = model.get_params()
    names = parameters.keys() & {"output_metric", "output_metric_kwds"}
    return {name: parameters[name] for name in names}


def assess_embedding(X: FeatureMatrix, embedding: Array, options: dict[str, Any]) -> Report:
    """Call `quality.assess`, on a random subset if `X` is remote or exceeds the memory limit."""
    row_count = len(embedding)
    can_score_all = (
        fits_in_memory(row_count * _ASSESS_BYTES_PER_ROW + embedding.nbytes)
        or options.get("metric") == "precomputed"
    )
    if isinstance(X, RemoteRows) or not can_score_all:
        rng = np.random.default_rng(options["random_state"])
        rows = np.sort(rng.choice(row_count, min(row_count, _SAMPLE_ROW_COUNT), replace=False))
        required_bytes = 0 if sparse.issparse(X) else 4 * len(rows) * X.shape[1]
        require_memory(required_bytes, "Scoring", _MEMORY_REMEDY)
        X, embedding = X[rows], embedding[rows]
        if len(rows) < row_count:
            print_message(f"The scores are computed within a subset of {len(rows):,} random rows.")
    return lowdim.quality.assess(X, embedding, **options)


def try_compute_scores(
    X: FeatureMatrix, embedding: Array, options: dict[str, Any]
) -> Report | None:
    """Return the scores of `embedding`, or print a warning and return None."""
    return _call_or_warn(
        lambda: assess_embedding(X, embedding, options), "the embedding cannot be scored"
    )


def try_compute_row_scores(
    X: FeatureMatrix, embedding: Array, options: dict[str, Any]
) -> Array | None:
    """Return the score of each row of `embedding`, or print a warning and return None."""

    def compute_row_scores() -> Array:
        if isinstance(X, RemoteRows):
            raise ValueError("Row scores need all the rows on one machine.")
        required_bytes = len(embedding) * _ROW_SCORES_BYTES_PER_ROW
        require_memory(required_bytes, "Scoring each row", _MEMORY_REMEDY)
        return lowdim.quality.row_scores(X, embedding, **options)

    return _call_or_warn(compute_row_scores, "the page will not show the trust scores")


def _call_or_warn[T](compute: Callable[[], T], consequence: str) -> T | None:
    """Convert an error to a warning, since an embedding is useful without its scores."""
    try:
        return compute()
    except (ValueError, MemoryError) as error:
        print_message(f"Warning: {consequence}. {error}")
        return None
