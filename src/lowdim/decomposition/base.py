"""The base class of the linear estimators: input validation and memory checks.

Dense input is never copied or scanned in advance. NaN and infinity propagate to the result, so the
input is searched for them only when a result is not finite.
"""

import numbers
from collections.abc import Callable
from typing import NoReturn

import numpy as np
from sklearn.base import TransformerMixin
from sklearn.utils import Tags

from lowdim._core.arrays import Array, Matrix, MatrixLike, is_sparse
from lowdim._core.estimator import Estimator
from lowdim._core.input_rows import get_working_dtype, prepare_input_rows, raise_if_nonfinite
from lowdim._core.memory import require_additional_memory
from lowdim._core.threads import compute_block_size, get_thread_count, run_parallel_blocks
from lowdim._core.validation import get_column_names
from lowdim.cuda.estimator import use_device, validate_device_input
from lowdim.linear.moments import Moments, compute_column_moments

# The entries of one thread's block of rows. Larger blocks spend less time in Python, and need more
# scratch memory.
_BLOCK_ENTRIES = 1 << 20
# Caps the memory estimate for the copies of a map at 1 GB. A higher cap is safer for a huge dense
# map, and rejects more jobs that would fit.
_MAX_PACKED_ENTRIES = 1 << 26


def validate_n_components(value: object, max_count: int, limit_description: str) -> float | None:
    """Return None, a count of at most `max_count`, or a fraction of the variance below 1."""
    if value is None:
        return None
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= 1:
        if int(value) > max_count:
            raise ValueError(
                f"n_components={value} is too large for {limit_description}. "
                f"Use at most {max_count}."
            )
        return int(value)
    if isinstance(value, numbers.Real) and 0 < float(value) < 1:
        return float(value)
    raise ValueError(
        "n_components must be None, an integer of at least 1, or a fraction of the variance "
        f"between 0 and 1, not {value!r}."
    )


def raise_nonfinite_result(matrix: Matrix, column_names: Array | None) -> NoReturn:
    """Raise `ValueError` with the entry of `matrix` that is not finite, or else for overflow."""
    raise_if_nonfinite(matrix if is_sparse(matrix) else np.asarray(matrix), column_names)
    raise ValueError(
        f"The values of X are so large that their sums overflow {get_working_dtype(matrix.dtype)}. "
        "Scale X down."
    )


def compute_finite_moments(matrix: Matrix, column_names: Array | None) -> Moments:
    """Return the column moments, or raise `ValueError` if they are not finite."""
    moments = compute_column_moments(matrix)
    if not np.isfinite(moments.norms).all():
        raise_nonfinite_result(matrix, column_names)
    return moments


def _is_finite(matrix: Matrix) -> bool:
    """Return whether all entries are finite. `_validate_rows` has checked a sparse matrix."""
    if is_sparse(matrix) or matrix.dtype.kind != "f":
        return True
    array, block_results = matrix, []

    def check_block(start: int, stop: int) -> None:
        block_results.append(np.isfinite(array[start:stop]).all())

    run_parallel_blocks(len(array), compute_block_size(array.shape[1], _BLOCK_ENTRIES), check_block)
    return all(block_results)


class LinearEstimator(TransformerMixin, Estimator):
    """A transformer that applies a linear or affine map to dense or sparse rows."""

    n_components_: int

    _select_device = use_device

    def _validate_rows(self, X: MatrixLike, reset: bool) -> Matrix:
        matrix = validate_device_input(self, X, reset)
        if is_sparse(matrix):
            return prepare_input_rows(matrix, column_names=get_column_names(self)).values
        return matrix

    def _require_finite(self, matrix: Matrix) -> None:
        if not _is_finite(matrix):
            raise_nonfinite_result(matrix, get_column_names(self))

    def _estimate_map_memory(self, column_count: int, output_count: int) -> int:
        """Return the bytes of the copies of the map that a product allocates."""
        return 16 * min(column_count * output_count, _MAX_PACKED_ENTRIES)

    def _require_output_memory(self, matrix: Matrix, output_count: int) -> None:
        """Check the memory for the output, the map, and each thread's block of rows."""
        row_count, column_count = matrix.shape
        row_length = 2 * matrix.nnz // row_count + 1 if is_sparse(matrix) else column_count
        block_entries = min(
            row_count * (row_length + output_count),
            get_thread_count() * max(_BLOCK_ENTRIES, 64 * row_length),
        )
        item_size = get_working_dtype(matrix.dtype).itemsize
        require_additional_memory(
            item_size * (row_count * output_count + 2 * block_entries)
            + self._estimate_map_memory(column_count, output_count),
            f"An output of {row_count:,} x {output_count:,} values",
            "Transform the rows in batches.",
        )

    def _apply_map(
        self,
        linear_map: Callable[[Matrix], Array],
        matrix: Matrix,
        output_count: int,
        column_names: Array | None,
    ) -> Array:
        """Apply `linear_map`, which must read every column so that NaN and infinity propagate."""
        self._require_output_memory(matrix, output_count)
        if not _is_finite(output := linear_map(matrix)):
            raise_nonfinite_result(matrix, column_names)
        return output

    @property
    def _n_features_out(self) -> int:
        return int(self.n_components_)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags
