"""The stored state of `UMAP`."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from lowdim._core.schema import (
    FEATURE_FIELDS,
    ArrayField,
    IndexField,
    InstanceField,
    IntegerField,
    ListField,
    NumberField,
    RecordField,
    Schema,
    SizeField,
    Sizes,
    SparseField,
    State,
    require_valid,
)
from lowdim.layout.umap.objective import LayoutOptions
from lowdim.manifold.umap.options import GraphOptions
from lowdim.search.base import SEARCHER_FIELD

_LAYOUT_OPTIONS_SCHEMA = Schema(
    {
        "a": NumberField(exclude_minimum=True),
        "b": NumberField(exclude_minimum=True),
        "n_epochs": IntegerField(allow_none=True),
        "learning_rate": NumberField(),
        "repulsion_strength": NumberField(),
        "negative_sample_rate": IntegerField(),
        "n_components": SizeField("n_components"),
        "output_metric": InstanceField((str, Callable)),
        "output_metric_kwds": InstanceField(dict, allow_none=True),
    }
)
_GRAPH_OPTIONS_SCHEMA = Schema(
    {
        "local_connectivity": NumberField(),
        "set_op_mix_ratio": NumberField(0, 1),
        "disconnection_distance": NumberField(exclude_minimum=True, allow_inf=True),
    }
)
_EMBEDDING_FIELD = ArrayField("n_samples n_components", (np.float32,), require_finite=True)


def _check_transform_state(state: State, sizes: Sizes) -> None:
    """A combined or distributed model has no searcher, and so no state for `transform`."""
    if "searcher" in state:
        for name in ("n_features_in_", "negative_samples", "graph_options", "is_supervised"):
            require_valid(name in state, name, "be present if searcher is")


UMAP_SCHEMA = Schema(
    {
        **{name: replace(declared, required=False) for name, declared in FEATURE_FIELDS.items()},
        "graph_": SparseField("n_samples n_samples"),
        "graph_dists_": SparseField("n_samples n_samples", allow_none=True),
        "layout_options": RecordField(
            LayoutOptions, _LAYOUT_OPTIONS_SCHEMA, attribute="_layout_options"
        ),
        # Absent under transform_mode="graph".
        "embedding_": replace(_EMBEDDING_FIELD, required=False),
        "embedding_list_": ListField(_EMBEDDING_FIELD, required=False),
        "rad_orig_": ArrayField("n_samples", required=False),
        "rad_emb_": ArrayField("n_samples", required=False),
        "searcher": replace(SEARCHER_FIELD, required=False),
        "negative_samples": IndexField(
            "n_negative_samples", "n_samples", attribute="_negative_samples", required=False
        ),
        "graph_options": RecordField(
            GraphOptions, _GRAPH_OPTIONS_SCHEMA, attribute="_graph_options", required=False
        ),
        "is_supervised": InstanceField(bool, attribute="_is_supervised", required=False),
    },
    _check_transform_state,
)
