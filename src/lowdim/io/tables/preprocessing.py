"""Missing-value handling and standardization, fitted on one table and applied to others."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from scipy import sparse

from lowdim._core.arrays import Array
from lowdim._core.input_rows import get_working_dtype
from lowdim.io.tables.blocks import (
    FeatureMatrix,
    filter_rows,
    map_row_blocks,
    select_columns,
    select_rows,
)
from lowdim.io.tables.column_statistics import compute_means, compute_moments, find_missing_values
from lowdim.io.tables.names import deduplicate_names, format_name_list, is_default_name
from lowdim.io.tables.table import CsvOptions, FitReadOptions, Table

# Above this fraction of the variance, the other columns barely affect a Euclidean distance. A lower
# value would also warn about columns that only have a large scale.
_DOMINANT_VARIANCE_FRACTION = 0.95
# The warning needs only approximate variances, so a sample of this size replaces a full pass.
_SAMPLE_VALUE_COUNT, _MIN_SAMPLE_ROW_COUNT = 1 << 20, 1000
# A standard deviation below this fraction of the mean is float64 rounding, which scaling would
# amplify.
_MIN_RELATIVE_DEVIATION = 1e-13
# The lengths of titles and footers are specific to one file, so a model does not store them.
_DIALECT_FIELDS = ("separator", "decimal", "encoding", "header")


@dataclass(frozen=True)
class PreprocessingState:
    """How the training table was read and preprocessed. The field names are in model files."""

    feature_names: list[str]
    unnamed_column_count: int = 0  # Among the features and the passthrough columns.
    missing_policy: str | None = None
    means: Array | None = None
    scales: Array | None = None
    is_centered: bool = False
    use_rep: str | None = None
    layer: str | None = None
    array_name: str | None = None
    sheet_name: str | None = None
    is_transposed: bool = False
    column_count: int | None = None  # `Table.matrix_column_count`: includes omitted sparse columns.
    basis: dict[str, Any] | None = None  # The fingerprint of `obsm[use_rep]`.
    page_columns: list[str] | None = None  # The columns that an HTML page may contain by default.
    separator: str | None = None
    decimal: str | None = None
    encoding: str | None = None
    header: bool | None = None

    def get_read_options(self) -> FitReadOptions:
        """Return the defaults for reading a new file."""
        return FitReadOptions(
            self.array_name,
            self.sheet_name,
            (self.column_count or self.unnamed_column_count) if self.is_transposed else None,
            self.is_transposed,
            self.feature_names,
            CsvOptions(**{name: getattr(self, name) for name in _DIALECT_FIELDS}),
        )


def fit_preprocessing(
    table: Table, missing_policy: str | None, scale: bool, *, store_means: bool = False
) -> tuple[Table, PreprocessingState]:
    """Drop or impute missing values, and compute the statistics for `build_model_input`.

    `store_means` computes the means even if `table` does not need them, to impute new rows later.
    """
    table = _drop_incomplete_rows(table) if missing_policy == "drop" else table
    means = scales = None
    row_count = table.features.shape[0]
    if missing_policy == "mean" or scale:
        counts, means, variances = compute_moments(table.features)
        if not counts.all():
            name = table.feature_names[counts.argmin()]
            raise ValueError(f"Column {name!r} is empty, so it has no mean.")
        if missing_policy == "mean":
            table = _impute_means(table, means, row_count - counts)
        if scale:  # An imputed value adds nothing to the sum of squares.
            deviations = np.sqrt(variances * (counts / row_count))
            scales = np.where(deviations > _MIN_RELATIVE_DEVIATION * np.abs(means), deviations, 1.0)
    elif store_means:  # No value is missing.
        means = compute_means(table.features)
    is_centered = scale and not sparse.issparse(table.features)
    if is_centered:
        table = _add_note(table, "Standardized each column to mean 0 and variance 1.")
    elif scale:
        table = _add_note(table, "Scaled each column to variance 1, without centering.")
    return table, PreprocessingState(
        feature_names=table.feature_names,
        unnamed_column_count=_count_unnamed_columns(table),
        missing_policy=missing_policy,
        means=means,
        scales=scales,
        is_centered=is_centered,
        use_rep=table.matrix_selection.use_rep,
        layer=table.matrix_selection.layer,
        array_name=table.matrix_selection.array,
        sheet_name=table.matrix_selection.sheet,
        is_transposed=bool(table.matrix_selection.transpose),
        column_count=table.matrix_column_count,
        **{name: getattr(table.dialect, name) for name in _DIALECT_FIELDS},
    )


def apply_preprocessing(
    table: Table, state: PreprocessingState, missing_policy: str | None
) -> Table:
    """Reorder the features as in the fit, and drop missing values or impute the fit's means."""
    expected_count = state.column_count or state.unnamed_column_count
    actual_count = (state.column_count and table.matrix_column_count) or _count_unnamed_columns(
        table
    )
    if any(map(is_default_name, state.feature_names)) and actual_count > expected_count:
        raise ValueError(
            f"The training file had {expected_count:,} columns without names, and this one has "
            f"{actual_count:,}, so they cannot be matched."
        )
    table = reorder_features(table, state.feature_names)
    if missing_policy == "drop":
        table = _drop_incomplete_rows(table)
    elif missing_policy == "mean":
        if state.means is None:
            raise ValueError("The model does not store its column means. Use --missing drop.")
        table = _impute_means(table, state.means, find_missing_values(table.features).column_counts)
    return table if state.scales is None else _add_note(table, "Scaled each column as in the fit.")


def reorder_features(table: Table, feature_names: list[str]) -> Table:
    """Permute the features into the order of `feature_names`, which must list all of them."""
    if table.feature_names == feature_names:
        return table
    indices = {name: j for j, name in enumerate(deduplicate_names(table.feature_names))}
    expected_names = deduplicate_names(feature_names)
    if mismatched_names := sorted(indices.keys() ^ set(expected_names)):
        raise ValueError(
            f"The model was fitted on {len(expected_names):,} columns, and the file has "
            f"{len(indices):,} of those names. They differ in {format_name_list(mismatched_names)}."
        )
    features = select_columns(table.features, [indices[name] for name in expected_names])
    return replace(table, features=features, feature_names=feature_names)


def build_model_input(table: Table, state: PreprocessingState) -> FeatureMatrix:
    """Return the features of `table`, centered and scaled according to `state`."""
    X, center = table.features, state.means if state.is_centered else None
    if state.scales is None:
        return X
    if not isinstance(X, sparse.csr_matrix):
        return map_row_blocks(X, partial(_standardize_block, center, state.scales))
    if center is not None:
        return _standardize_block(center, state.scales, X.toarray())
    scaled = X.astype(get_working_dtype(X.dtype))
    scaled.data /= state.scales[scaled.indices]
    return scaled


def describe_dominant_column(table: Table) -> str | None:
    """Return a warning if the scale of one column dominates the distances.

    This also detects an ID column that was not recognized as one.
    """
    X = table.features
    row_count, column_count = X.shape
    if column_count < 2:
        return None
    value_count = X.nnz if isinstance(X, sparse.csr_matrix) else row_count * column_count
    step = max(1, min(value_count // _SAMPLE_VALUE_COUNT, row_count // _MIN_SAMPLE_ROW_COUNT))
    variances = compute_moments(X[np.arange(0, row_count, step)]).variances
    if not variances.max() > _DOMINANT_VARIANCE_FRACTION * variances.sum():
        return None
    return (
        f"Column {table.feature_names[variances.argmax()]!r} has "
        f"{variances.max() / variances.sum():.0%} of the variance, so it dominates the distances. "
        "Pass --scale, or pass the column to --exclude."
    )


def _standardize_block(center: Array | None, scales: Array, block: Array) -> Array:
    block = np.array(block, get_working_dtype(block.dtype), order="C")
    if center is not None:
        block -= center
    block /= scales
    return block


def _drop_incomplete_rows(table: Table) -> Table:
    keep_mask, missing_counts = find_missing_values(table.features)
    if keep_mask.all():
        return _add_note(table, "No value is missing.")
    name = table.feature_names[missing_counts.argmax()]
    detail = f"Column {name!r} has the most missing values, {missing_counts.max():,}."
    if not keep_mask.any():
        raise ValueError(
            f"Every row has a missing value. {detail} Use --missing mean or --exclude."
        )
    row_count, dropped_row_numbers = len(keep_mask), np.flatnonzero(~keep_mask) + 1
    passthrough_columns = table.passthrough_columns
    if not passthrough_columns.num_columns:  # Row numbers then identify the rows in the output.
        passthrough_columns = pa.table({"row": np.arange(row_count) + 1})
    table = replace(
        table,
        features=select_rows(table.features, keep_mask),
        passthrough_columns=filter_rows(passthrough_columns, keep_mask),
        color=None if table.color is None else table.color[keep_mask],
        keep_mask=keep_mask,
    )
    return _add_note(
        table,
        f"Dropped {len(dropped_row_numbers):,} of {row_count:,} rows for missing values: "
        f"{format_name_list(dropped_row_numbers)}. {detail}",
    )


def _impute_means(table: Table, means: Array, missing_counts: Array) -> Table:
    if not missing_counts.any():
        return _add_note(table, "No value is missing.")
    features = table.features
    if isinstance(features, sparse.csr_matrix):
        features = features.copy()
        features.data = _replace_nan(means[features.indices], features.data)
    else:
        features = map_row_blocks(features, partial(_replace_nan, means))
    names = format_name_list([table.feature_names[j] for j in np.flatnonzero(missing_counts)])
    note = f"Imputed {missing_counts.sum():,} missing values with the column mean, in {names}."
    return _add_note(replace(table, features=features), note)


def _replace_nan(replacements: Array, values: Array) -> Array:
    return np.where(np.isnan(values), replacements.astype(values.dtype), values)


def _add_note(table: Table, note: str) -> Table:
    return replace(table, notes=[*table.notes, note])


def _count_unnamed_columns(table: Table) -> int:
    return sum(
        map(is_default_name, {*table.feature_names, *table.passthrough_columns.column_names})
    )
