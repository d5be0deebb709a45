"""The stored state that the network estimators share."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from lowdim._core.arrays import Array
from lowdim._core.schema import (
    FEATURE_FIELDS,
    FLOAT_DTYPES,
    ArrayField,
    Field,
    InstanceField,
    Schema,
    SizeField,
    Sizes,
    State,
    require_valid,
)


def _check_layers(layers: list[Array], name: str, input_width: int, output_width: int) -> None:
    require_valid(len(layers) % 2 == 0, name, "alternate between weights and biases")
    for index in range(0, len(layers), 2):
        sizes = {"n_inputs": input_width}
        ArrayField("n_inputs n_outputs").validate(layers[index], f"{name}[{index}]", sizes)
        ArrayField("n_outputs").validate(layers[index + 1], f"{name}[{index + 1}]", sizes)
        input_width = sizes["n_outputs"]
    require_valid(input_width == output_width, name, f"have {output_width} outputs")


def _check_network(outputs_per_component: int, state: State, sizes: Sizes) -> None:
    n_features, n_components = sizes["n_features"], sizes["n_components"]
    broadcast_shapes = (), (1,), (n_features,)
    for name in ("input_center", "input_scale"):
        is_valid = state[name].dtype in FLOAT_DTYPES and state[name].shape in broadcast_shapes
        require_valid(is_valid, name, f"hold 1 or n_features={n_features} floats")
    for name, widths in {
        "encoder_weights": (n_features, outputs_per_component * n_components),
        "decoder_weights": (n_components, n_features),
    }.items():
        if isinstance(state[name], list):  # PyTorch validates the state dict of a user's module.
            _check_layers(state[name], name, *widths)


def build_network_schema(fields: Mapping[str, Field], outputs_per_component: int = 1) -> Schema:
    """Return the schema of a `Network` whose class adds or overrides `fields`."""
    shared_fields = {
        **FEATURE_FIELDS,
        "n_components": SizeField("n_components", attribute="_n_features_out"),
        "loss_curve_": ArrayField("*"),
        "input_center": InstanceField(np.ndarray, attribute="_input_center"),
        "input_scale": InstanceField(np.ndarray, attribute="_input_scale"),
        "encoder_weights": InstanceField(list, attribute="_encoder_weights"),
        "decoder_weights": InstanceField(list, attribute="_decoder_weights"),
    }
    return Schema({**shared_fields, **fields}, partial(_check_network, outputs_per_component))
