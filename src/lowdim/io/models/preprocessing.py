"""The stored form of `PreprocessingState`, which the command line saves with a model."""

import numpy as np

from lowdim._core.schema import (
    ArrayField,
    ChoiceField,
    InstanceField,
    IntegerField,
    ListField,
    NumberField,
    RecordField,
    Schema,
    Sizes,
    State,
    require_valid,
)
from lowdim.io.tables.preprocessing import PreprocessingState


def _check_gene_count(state: State, sizes: Sizes) -> None:
    require_valid(len(state["genes"]) == sizes["n_genes"], "genes", "name each row of weights")


def _check_feature_count(state: State, sizes: Sizes) -> None:
    count = len(state["feature_names"])
    is_valid = sizes.get("n_features", count) == count
    require_valid(is_valid, "feature_names", "have the length of means and scales")


_OPTIONAL_TEXT = InstanceField(str, required=False, allow_none=True)
_OPTIONAL_FLAG = InstanceField(bool, required=False)
_OPTIONAL_STATISTICS = ArrayField("n_features", required=False, allow_none=True)
_AFFINE_MAP_SCHEMA = Schema(
    {
        "genes": ListField(InstanceField(str)),
        "weights": ArrayField("n_genes n_scores"),
        "offset": ArrayField("n_scores"),
        "max_error": NumberField(),
    },
    _check_gene_count,
)
_BASIS_SCHEMA = Schema(
    {
        "row_hashes": ArrayField("*", (np.uint64,)),
        "loadings_digest": InstanceField(str, allow_none=True),
        "affine_map": RecordField(dict, _AFFINE_MAP_SCHEMA, dict, allow_none=True),
    }
)

PREPROCESSING_FIELD = RecordField(
    PreprocessingState,
    Schema(
        {
            "feature_names": ListField(InstanceField(str)),
            "unnamed_column_count": IntegerField(required=False),
            "missing_policy": ChoiceField(("drop", "mean"), required=False, allow_none=True),
            "means": _OPTIONAL_STATISTICS,
            "scales": _OPTIONAL_STATISTICS,
            "is_centered": _OPTIONAL_FLAG,
            "use_rep": _OPTIONAL_TEXT,
            "layer": _OPTIONAL_TEXT,
            "array_name": _OPTIONAL_TEXT,
            "sheet_name": _OPTIONAL_TEXT,
            "is_transposed": _OPTIONAL_FLAG,
            "column_count": IntegerField(required=False, allow_none=True),
            "basis": RecordField(dict, _BASIS_SCHEMA, dict, required=False, allow_none=True),
            "page_columns": ListField(InstanceField(str), required=False, allow_none=True),
            "separator": _OPTIONAL_TEXT,
            "decimal": _OPTIONAL_TEXT,
            "encoding": _OPTIONAL_TEXT,
            "header": InstanceField(bool, required=False, allow_none=True),
        },
        _check_feature_count,
    ),
)
"""A field that an earlier release did not write takes the dataclass's default."""
