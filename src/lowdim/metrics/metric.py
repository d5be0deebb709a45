"""The description of a metric that the search indexes use."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from lowdim._core.arrays import Array, Doubles, Matrix, is_sparse
from lowdim._core.input_rows import InvalidEntryError, find_first_entry
from lowdim._core.memmap import allocate_like_source
from lowdim._core.threads import compute_block_size, run_parallel_blocks

Distance = Callable[[Array, Array, Any], float]
type Invariance = Literal["scale", "shift", "affine", "monotone", "support"]

# Values per preprocessing block: a quarter of the default, because a transform may create several
# float64 temporaries of the block on each thread.
_PREPROCESS_BLOCK_VALUES = 1 << 17


@dataclass(frozen=True)
class Metric:
    """The metric `postprocess(distance(preprocess(x), preprocess(y), params))`.

    `postprocess` is non-decreasing, so it preserves the neighbor order, and many metrics share one
    `distance` and the index that suits it.
    """

    distance: Distance | None
    """None means that the rows are precomputed distances."""
    params: Any = field(default_factory=lambda: np.zeros(1))
    """An array whose first item is set to the column count, or a custom metric's arguments."""
    preprocess: Callable[[Any], Any] | None = None
    """A row-wise transform. It receives CSR input only if `supports_sparse` is true."""
    postprocess: Callable[[Doubles], Doubles] | None = None
    sparse_layout: Literal["union", "dense", "pairs"] = "union"
    """How `distance` receives two sparse rows: restricted to the union of their nonzero columns,
    as dense copies, or as `(indices, values)` pairs."""
    copy_dtype: type | None = None
    """If set, `distance` receives writable copies of dense rows with this dtype."""
    supports_sparse: bool = True
    non_negative: bool = False
    """Whether negative input is an error."""
    find_unit_error: Callable[[Array], str | None] | None = None
    """Returns a message if dense rows are out of range for the metric's unit."""
    merges_duplicates: bool = True
    """Whether the search may index only one of several equal rows."""
    is_squared: bool = False
    """Whether the postprocessed distance between nearby rows grows quadratically."""
    invariance: Invariance | None = None
    """The transformations of a row that preserve all of its distances."""
    cost: float = 1.0
    """The approximate time of `distance` in nanoseconds per ten columns, for cost models."""


def check_range(metric: Metric, name: object, X: Matrix) -> None:
    """Raise `ValueError` if `X` has values outside the domain of the metric called `name`."""
    if metric.non_negative and (negative := find_first_entry(X, lambda values: values < 0)):
        row, column, value = negative
        remedy = f"Negative values in data are invalid for metric={name!r}."
        raise InvalidEntryError("X", f"{value:g}", row, column, None, remedy)
    if metric.find_unit_error and not is_sparse(X) and (message := metric.find_unit_error(X)):
        raise ValueError(message)


def preprocess_rows(metric: Metric, X: Matrix) -> Matrix:
    """Apply `metric.preprocess`. Dense rows are processed in blocks to bound temporary memory."""
    if (preprocess := metric.preprocess) is None or is_sparse(X):
        return X if preprocess is None else preprocess(X)
    first_row = preprocess(X[:1])
    out = allocate_like_source(X, (X.shape[0], first_row.shape[1]), first_row.dtype)

    def preprocess_block(start: int, stop: int) -> None:
        out[start:stop] = preprocess(X[start:stop])

    block_size = compute_block_size(X.shape[1], _PREPROCESS_BLOCK_VALUES)
    run_parallel_blocks(len(out), block_size, preprocess_block)
    return out
