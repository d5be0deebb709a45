"""Validation of an estimator's stored state, before any object is built from it."""

import inspect

from lowdim._core.estimator import Estimator, EstimatorState
from lowdim._core.schema import InstanceField, require_valid


def validate_state(estimator_class: type[Estimator], state: EstimatorState) -> None:
    """Raise `ValueError` unless the state is unfitted, or matches the class's `state_schema`."""
    for section in ("parameters", "fitted", "extra_attributes"):
        InstanceField(dict).validate(state.get(section), section, {})
    schema, parameters = estimator_class.state_schema, inspect.signature(estimator_class).parameters
    for name in state["parameters"]:
        require_valid(name in parameters, name, f"be a parameter of {estimator_class.__name__}")
    for name in state["extra_attributes"]:  # Otherwise these could bypass the schema.
        is_reserved = name in schema.attributes or hasattr(estimator_class, name)
        require_valid(not is_reserved, name, "not be among the extra_attributes")
    if state["fitted"]:
        schema.validate(state["fitted"], {})
