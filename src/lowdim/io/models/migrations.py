"""Migrations of stored state from earlier format versions.

Version 1 stored each estimator's `__dict__`, private attributes included. The names on the left of
the tables below are those attributes, so they never change.
"""

import inspect
import math
from collections.abc import Mapping
from typing import Any, cast

from lowdim._core.estimator import FORMAT_VERSION, Estimator, EstimatorState
from lowdim._core.schema import State

_RENAMED_ATTRIBUTES = {
    "_lengths": "column_norms",
    "_near": "is_mean_negligible",
    "_deviations": "component_stds",
    "_rows": "training_rows",
    "_crowd": "negative_samples",
    "_supervised": "is_supervised",
    "_seed": "seed",
    "_perplexity": "perplexity",
    "_radius": "radius",
    "_reach": "bandwidth",
    "_n_features_out": "n_components",
    "_centre": "input_center",
    "_scale": "input_scale",
    "_encoder": "encoder_weights",
    "_decoder": "decoder_weights",
    "_log_noise": "log_noise_std",
    "_size": "embedding_scale",
    "_invariance": "metric_invariance",
}
# For each attribute that held a dict: its stored name, and the keys that changed.
_RENAMED_DICTS = {
    "_search": (
        "searcher",
        {
            "values": "training_rows",
            "k": "n_neighbors",
            "firm": "is_strict",
            "finite": "require_finite",
        },
    ),
    "_layout": ("layout_options", {"components": "n_components"}),
    "_weighing": (
        "graph_options",
        {
            "connectivity": "local_connectivity",
            "mix": "set_op_mix_ratio",
            "cut": "disconnection_distance",
        },
    ),
    "_scaling": (
        "projection",
        {"unit": "scale", "vectors": "eigenvectors", "mean_squares": "mean_squared_distances"},
    ),
}
# For each attribute that held a tuple or None: its stored name, and a name for each item.
_RENAMED_TUPLES = {
    "_stream": ("incremental_spectrum", ("singular_values", "singular_vectors")),
    "_map": ("random_map", ("matrix", "hadamard_weights", "hadamard_indices")),
}
_GRAPH_COMPONENT_NAMES = ("component_labels", "component_centers", "component_eigenvalues")
_TREE_ATTRIBUTES = {
    "_order": "row_indices",
    "_starts": "node_starts",
    "_stops": "node_stops",
    "children_left_": "left_children",
    "depths_": "depths",
    "means_": "means",
    "radii_": "radii",
    "_kinds": "split_kinds",
    "_directions": "split_directions",
    "_thresholds": "split_thresholds",
}
_RENAMED_PREPROCESSING_KEYS = {
    "columns": "feature_names",
    "unnamed": "unnamed_column_count",
    "missing": "missing_policy",
    "centred": "is_centered",
    "array": "array_name",
    "sheet": "sheet_name",
    "transposed": "is_transposed",
    "width": "column_count",
}


def migrate_state(estimator_class: type[Estimator], state: Mapping[str, Any]) -> EstimatorState:
    """Return an estimator's stored state, of any format version, in the current one."""
    version = state.get("format_version", 1)
    if version == FORMAT_VERSION:
        return cast(EstimatorState, state)
    if version != 1:
        raise ValueError(
            f"The model has format_version={version!r}, and this lowdim reads up to "
            f"{FORMAT_VERSION}. Upgrade lowdim."
        )
    attributes = dict(state)
    fitted = _pop_private_state(attributes)
    for name in estimator_class.state_schema.fields:
        if name.endswith("_") and name in attributes:
            fitted[name] = attributes.pop(name)
    parameter_names = inspect.signature(estimator_class).parameters
    return {
        "format_version": FORMAT_VERSION,
        "parameters": {name: attributes.pop(name) for name in parameter_names if name in state},
        "fitted": fitted,
        "extra_attributes": attributes,
    }


def migrate_preprocessing(state: Mapping[str, Any]) -> State:
    """Return the preprocessing state of a version 1 file in the current version."""
    return _rename_keys(state, _RENAMED_PREPROCESSING_KEYS)


def _rename_keys(values: Mapping[str, Any], new_names: Mapping[str, str]) -> State:
    return {new_names.get(name, name): value for name, value in values.items()}


def _pop_private_state(attributes: dict[str, Any]) -> State:
    """Remove the private attributes of version 1, and return them under their stored names."""
    redundant = ["_a", "_b", "_cache", "_sklearn_version"]  # `_layout` has `a` and `b` too.
    if "_search" not in attributes:  # A distributed refit kept these from the previous fit.
        redundant += ["_crowd", "_weighing", "_supervised"]
    for name in redundant:
        attributes.pop(name, None)
    fitted = {
        new_name: attributes.pop(name)
        for name, new_name in _RENAMED_ATTRIBUTES.items()
        if name in attributes
    }
    for name, (new_name, new_keys) in _RENAMED_DICTS.items():
        if name in attributes:
            fitted[new_name] = _rename_keys(attributes.pop(name), new_keys)
    for name, (new_name, keys) in _RENAMED_TUPLES.items():
        if name in attributes:
            items = attributes.pop(name)
            fitted[new_name] = None if items is None else dict(zip(keys, items, strict=True))
    if "_order" in attributes:
        fitted["tree"] = {new: attributes.pop(old) for old, new in _TREE_ATTRIBUTES.items()}
    if "_pieces" in attributes:
        fitted |= zip(_GRAPH_COMPONENT_NAMES, attributes.pop("_pieces"), strict=True)
        fitted.setdefault("bandwidth", math.inf)  # Absent under affinity="precomputed".
    if "embedding_scale" in fitted:
        fitted.setdefault("metric_invariance", None)  # Absent in release 0.2.0.
    return fitted
