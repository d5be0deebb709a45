"""The measurements of `lowdim inspect`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

import lowdim
from lowdim._core.arrays import Array, Matrix
from lowdim._core.input_rows import prepare_input_rows
from lowdim._core.progress import pause_progress, show_progress, track_stage
from lowdim._core.threads import use_threads
from lowdim._core.validation import check_n_jobs
from lowdim.io import Table
from lowdim.io.tables.arrays import convert_to_dense
from lowdim.neighbors.duplicates import find_duplicates

_DIMENSION_METHODS = ("mle", "twonn", "local_pca", "covering", "doubling")
_DIMENSION_KEYS = ("dimension", "spread", "scales", "curve")
_MAX_PCA_COMPONENTS = 50  # More would show a longer tail of the spectrum, and make PCA slower.


@dataclass(frozen=True)
class DatasetDiagnostics:
    """Statistics of a dataset. A measurement that failed is None or absent; see `skip_reasons`."""

    row_count: int
    column_count: int
    is_sparse: bool
    nonzero_fraction: float
    duplicate_count: int
    constant_columns: list[str]
    explained_variance_ratio: Array | None
    dimension_estimates: dict[str, dict[str, Any]]
    reach: dict[str, Any] | None
    skip_reasons: dict[str, str]

    def to_json_dict(self) -> dict[str, object]:
        """Return the fields under the keys of `--json`, which are a stable interface."""
        return {
            "rows": self.row_count,
            "width": self.column_count,
            "sparse": self.is_sparse,
            "nonzero_share": self.nonzero_fraction,
            "duplicates": self.duplicate_count,
            "constant_columns": self.constant_columns,
            "explained_variance_ratio": self.explained_variance_ratio,
            "dimensions": self.dimension_estimates,
            "reach": self.reach,
            "skipped": self.skip_reasons,
        }


def compute_diagnostics(
    X: Matrix, table: Table, seed: int | None, n_jobs: int | None
) -> DatasetDiagnostics:
    """Measure `X`, the preprocessed features of `table`."""
    skip_reasons = {}

    def try_measure[T](name: str, measure: Callable[..., T]) -> T | None:
        try:
            with track_stage(name), pause_progress():
                return measure(X, random_state=seed, n_jobs=n_jobs)
        except (ValueError, MemoryError) as error:
            skip_reasons[name] = str(error)
            return None

    with use_threads(check_n_jobs(n_jobs)):
        rows = prepare_input_rows(X)
        X, duplicate_count = (
            rows.values,
            len(find_duplicates(rows.values, rows.hashes).duplicate_rows),
        )
    row_count, column_count = X.shape
    is_constant = convert_to_dense(X.min(axis=0)) == convert_to_dense(X.max(axis=0))
    dimension_estimates = {}
    with show_progress(True):
        explained_variance_ratio = try_measure("PCA", _compute_spectrum)
        for method in _DIMENSION_METHODS:
            estimate_dimension = partial(lowdim.geometry.intrinsic_dimension, method=method)
            if estimate := try_measure(method, estimate_dimension):
                dimension_estimates[method] = {
                    key: getattr(estimate, key) for key in _DIMENSION_KEYS
                }
        reach = try_measure("reach", partial(_estimate_reach, keep_mask=table.keep_mask))
    nonzero_count = int(np.count_nonzero(X)) if isinstance(X, np.ndarray) else X.nnz
    return DatasetDiagnostics(
        row_count=row_count,
        column_count=column_count,
        is_sparse=not isinstance(X, np.ndarray),
        nonzero_fraction=nonzero_count / (row_count * column_count),
        duplicate_count=duplicate_count,
        constant_columns=[table.feature_names[j] for j in np.flatnonzero(is_constant)],
        explained_variance_ratio=explained_variance_ratio,
        dimension_estimates=dimension_estimates,
        reach=reach,
        skip_reasons=skip_reasons,
    )


def _compute_spectrum(X: Matrix, **options: Any) -> Array:
    model = lowdim.PCA(min(_MAX_PCA_COMPONENTS, *X.shape))
    model.set_params(**{name: options[name] for name in options.keys() & model.get_params()})
    ratios = model.fit(X).explained_variance_ratio_
    if not ratios.sum() > 0:
        raise ValueError("All rows are identical.")
    return np.asarray(ratios)


def _estimate_reach(X: Matrix, keep_mask: Array | None, **options: Any) -> dict[str, Any]:
    """Return the fields of the estimate, with its `rows` as 1-based row numbers of the file."""
    if not isinstance(X, np.ndarray):
        raise ValueError("It needs dense rows.")
    estimate = lowdim.geometry.reach(X, **options)
    file_rows = np.arange(len(X)) if keep_mask is None else np.flatnonzero(keep_mask)
    row_numbers = None if estimate.rows is None else [int(file_rows[i]) + 1 for i in estimate.rows]
    return vars(estimate) | {"rows": row_numbers, "condition_number": estimate.condition_number}
