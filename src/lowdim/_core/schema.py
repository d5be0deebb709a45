"""Schemas that declare an estimator's fitted state, in the style of marshmallow's fields.

A schema maps each stored name to the attribute that holds the value, and to a field that
validates it. The stored names are the model format: an attribute can be renamed freely, but a new
stored name needs a migration in `io/models/migrations.py`. Kernels do not check bounds, so they
rely on the shapes and indices that are validated here.
"""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from lowdim._core.validation import check_integer, check_number

type State = dict[str, Any]
"""Plain values and arrays by stored name."""
type Sizes = dict[str, int]
"""The length of each named dimension, such as "n_samples". Its first occurrence sets it."""

FLOAT_DTYPES = (np.float32, np.float64)
INTEGER_DTYPES = (np.int32, np.int64)


def require_valid(is_valid: bool | np.bool_, name: str, requirement: str) -> None:
    """Raise `ValueError` with the `requirement` that the stored value `name` violates."""
    if not is_valid:
        raise ValueError(f"{name} must {requirement}.")


def _bind_dimension(sizes: Sizes, dimension: str, length: int, name: str) -> None:
    require_valid(length > 0, name, f"have {dimension} above 0")
    expected = sizes.setdefault(dimension, length)
    require_valid(length == expected, name, f"have {dimension}={expected}, not {length}")


@dataclass(frozen=True, kw_only=True)
class Field(ABC):
    """One stored value. `attribute` defaults to the stored name."""

    attribute: str | None = None
    required: bool = True
    allow_none: bool = False

    def dump(self, value: Any) -> Any:
        """Convert the attribute's value to the stored one."""
        return value

    def load(self, value: Any) -> Any:
        """Convert the stored value to the attribute's."""
        return value

    @abstractmethod
    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        """Raise `ValueError` if the stored value is invalid, and record its dimensions."""


@dataclass(frozen=True)
class Schema:
    """Fields by stored name, in the order of validation.

    `check_invariants` validates relations between fields. `caches` names dict attributes that
    are derived from the state: they are not stored, and are empty after `load`.
    """

    fields: Mapping[str, Field]
    check_invariants: Callable[[State, Sizes], None] | None = None
    caches: tuple[str, ...] = ()

    @property
    def attributes(self) -> set[str]:
        """The names of all attributes that the schema declares."""
        return {field.attribute or name for name, field in self.fields.items()} | {*self.caches}

    def dump(self, attributes: Mapping[str, Any]) -> State:
        """Return the stored form of the declared attributes that are present."""
        return {
            name: None if attributes[key] is None else field.dump(attributes[key])
            for name, field in self.fields.items()
            if (key := field.attribute or name) in attributes
        }

    def load(self, state: State) -> dict[str, Any]:
        """Return the attributes that `state` stores."""
        return {
            field.attribute or name: None if state[name] is None else field.load(state[name])
            for name, field in self.fields.items()
            if name in state
        } | {name: {} for name in self.caches if state}

    def validate(self, state: State, sizes: Sizes, prefix: str = "") -> None:
        """Raise `ValueError` unless `state` has exactly the declared fields, and all are valid."""
        for name in state:
            require_valid(name in self.fields, f"{prefix}{name}", "be a declared field")
        for name, field in self.fields.items():
            if name not in state:
                require_valid(not field.required, prefix + name, "be present")
            elif state[name] is not None or not field.allow_none:
                field.validate(state[name], prefix + name, sizes)
        if self.check_invariants is not None:
            self.check_invariants(state, sizes)


@dataclass(frozen=True)
class InstanceField(Field):
    """An instance of `expected_type`, which is anything that `isinstance` accepts."""

    expected_type: Any

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        requirement = f"have the type {self.expected_type}, not {type(value).__name__}"
        require_valid(isinstance(value, self.expected_type), name, requirement)


@dataclass(frozen=True)
class ChoiceField(Field):
    """One of the strings `choices`."""

    choices: tuple[str, ...]

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        is_valid = isinstance(value, str) and value in self.choices
        require_valid(is_valid, name, f"be one of {self.choices}")


@dataclass(frozen=True)
class IntegerField(Field):
    """An integer of at least `minimum`."""

    minimum: int = 0

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        check_integer(name, value, self.minimum)


@dataclass(frozen=True)
class SizeField(Field):
    """The length of `dimension`."""

    dimension: str

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        _bind_dimension(sizes, self.dimension, check_integer(name, value, 1), name)


@dataclass(frozen=True)
class NumberField(Field):
    """A real number from `minimum` to `maximum`, which is finite unless `allow_inf`."""

    minimum: float = 0
    maximum: float = math.inf
    exclude_minimum: bool = False
    allow_inf: bool = False

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        if not (self.allow_inf and isinstance(value, numbers.Real) and value == math.inf):
            check_number(
                name, value, self.minimum, self.maximum, exclude_minimum=self.exclude_minimum
            )


@dataclass(frozen=True)
class ArrayField(Field):
    """An array whose `shape` names its dimensions, as in "n_samples n_features".

    The dimension "*" has any length, including 0.
    """

    shape: str
    dtypes: tuple[type, ...] = FLOAT_DTYPES
    allow_sparse: bool = False
    require_finite: bool = False

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        is_array = isinstance(value, np.ndarray) or (self.allow_sparse and sparse.issparse(value))
        require_valid(is_array, name, f"be an array, not {type(value).__name__}")
        require_valid(value.dtype in self.dtypes, name, f"not have dtype={value.dtype}")
        dimensions = self.shape.split()
        requirement = f"have the shape ({', '.join(dimensions)}), not {value.shape}"
        require_valid(value.ndim == len(dimensions), name, requirement)
        for dimension, length in zip(dimensions, value.shape, strict=True):
            if dimension != "*":
                _bind_dimension(sizes, dimension, length, name)
        require_valid(not self.require_finite or np.isfinite(value).all(), name, "be finite")


@dataclass(frozen=True)
class SparseField(Field):
    """A sparse matrix of floats, whose `shape` is as for `ArrayField`."""

    shape: str

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        require_valid(sparse.issparse(value), name, "be a sparse matrix")
        ArrayField(self.shape, allow_sparse=True).validate(value, name, sizes)


@dataclass(frozen=True)
class IndexField(Field):
    """An array of indices into `target_dimension`, which an earlier field must have set."""

    shape: str
    target_dimension: str

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        ArrayField(self.shape, INTEGER_DTYPES).validate(value, name, sizes)
        require_in_range(value, name, 0, sizes[self.target_dimension])


def require_in_range(indices: Any, name: str, start: int, stop: int) -> None:
    """Raise `ValueError` unless all `indices` are in `range(start, stop)`."""
    is_valid = start <= indices.min() and indices.max() < stop
    require_valid(is_valid, name, f"have values in range({start}, {stop})")


@dataclass(frozen=True)
class ListField(Field):
    """A list of values that `item` validates and that need no conversion."""

    item: Field

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        InstanceField(list).validate(value, name, sizes)
        for index, item in enumerate(value):
            self.item.validate(item, f"{name}[{index}]", sizes)


@dataclass(frozen=True)
class RecordField(Field):
    """An object, such as a dataclass, that is stored as a dict.

    `factory` takes as keywords the attributes that `get_attributes` returns.
    """

    factory: Callable[..., Any]
    schema: Schema
    get_attributes: Callable[[Any], Mapping[str, Any]] = vars

    def dump(self, value: Any) -> State:
        attributes = self.get_attributes(value)
        if undeclared := attributes.keys() - self.schema.attributes:
            raise TypeError(f"The schema of {type(value).__name__} lacks {sorted(undeclared)}.")
        return self.schema.dump(attributes)

    def load(self, value: State) -> Any:
        return self.factory(**self.schema.load(value))

    def validate(self, value: Any, name: str, sizes: Sizes) -> None:
        InstanceField(dict).validate(value, name, sizes)
        self.schema.validate(value, sizes, f"{name}.")


@dataclass(frozen=True)
class TupleField(RecordField):
    """A named tuple that is stored as a dict. The schema lists its items in order."""

    def dump(self, value: Any) -> State:
        return self.schema.dump(dict(zip(self.schema.fields, value, strict=True)))

    def load(self, value: State) -> Any:
        return self.factory(*self.schema.load(value).values())


FEATURE_FIELDS: Mapping[str, Field] = {
    "n_features_in_": SizeField("n_features"),
    "feature_names_in_": ArrayField("n_features", (np.object_,), required=False),
}
"""What scikit-learn records about the input of a fit."""
