"""Tagged JSON encoding of stored state, with arrays as `.npy` members of a zip archive.

JSON's scalars and lists represent themselves. Any other value is an object whose only key is a
type tag. Unlike pickle, decoding can construct only these types and lowdim's estimators.
"""

import zipfile
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from scipy import sparse

import lowdim
from lowdim._core.arrays import Array
from lowdim._core.estimator import Estimator
from lowdim._core.memory import fits_in_memory
from lowdim.io.models.migrations import migrate_state
from lowdim.io.models.validation import validate_state


class MissingFunctionError(TypeError):
    """The model refers to a user-defined function that was not passed to `load`."""


def _find_estimator_class(name: str) -> type[Estimator] | None:
    """Return the estimator class that the package `lowdim` exports as `name`, or None."""
    value = getattr(lowdim, name) if name in lowdim.__all__ else None
    return value if isinstance(value, type) and issubclass(value, Estimator) else None


def is_lowdim_estimator(value: object) -> bool:
    """Return whether the class of `value` is one that `lowdim` exports, and not a subclass."""
    return _find_estimator_class(type(value).__name__) is type(value)


class Encoder:
    """Encodes values as JSON nodes, and writes their arrays to `archive`."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._parameter_names_by_id: dict[int, str] = {}

    def encode(self, value: Any) -> Any:
        """Return the JSON node of `value`."""
        if isinstance(value, np.generic):
            value = value.item()
        if isinstance(value, float) and not np.isfinite(value):
            return {"float": str(value)}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list | range):
            return [self.encode(item) for item in value]
        if isinstance(value, tuple):
            return {"tuple": self.encode(list(value))}
        if isinstance(value, dict):
            return {"dict": self.encode([list(value), list(value.values())])}
        if sparse.issparse(value):
            matrix = sparse.csr_matrix(value)
            return {"csr": self.encode([matrix.data, matrix.indices, matrix.indptr, matrix.shape])}
        if hasattr(value, "__array__"):
            return self._encode_array(np.asarray(value))
        if isinstance(value, np.random.RandomState):
            return {"random_state": self.encode(value.get_state(legacy=False))}
        if isinstance(value, np.random.Generator):
            return {"generator": self.encode(value.bit_generator.state)}
        if id(value) in self._parameter_names_by_id:
            return {"function": self._parameter_names_by_id[id(value)]}
        if is_lowdim_estimator(value):
            return self._encode_estimator(value)
        raise TypeError(f"lowdim.save cannot store a {type(value).__qualname__}; use pickle.")

    def _encode_array(self, array: Array) -> dict[str, Any]:
        if array.dtype.hasobject:
            return {"objects": self.encode(array.tolist())}
        member_name = f"{len(self._archive.filelist)}.npy"
        with self._archive.open(member_name, "w", force_zip64=True) as member:
            np.save(member, array, allow_pickle=False)
        return {"array": member_name}

    def _encode_estimator(self, model: Estimator) -> dict[str, Any]:
        state = model.__getstate__()
        self._parameter_names_by_id |= {
            id(value): name for name, value in state["parameters"].items() if callable(value)
        }
        nodes = {section: self.encode(value) for section, value in state.items()}
        return {"estimator": [type(model).__name__, nodes]}


class Decoder:
    """Decodes JSON nodes. `functions` holds the user-defined functions by parameter name."""

    def __init__(self, archive: zipfile.ZipFile, functions: Mapping[str, Any]) -> None:
        self._archive = archive
        self._functions = functions

    def decode(self, node: Any) -> Any:
        """Return the value of a JSON node."""
        if not isinstance(node, dict):
            return [self.decode(item) for item in node] if isinstance(node, list) else node
        ((tag, content),) = node.items()
        match tag:
            case "array":
                return self._read_array(content)
            case "function":
                return self._get_function(content)
            case "estimator":
                return self.decode_estimator(*content)
            case _:
                return _CONSTRUCTORS[tag](self.decode(content))

    def decode_estimator(self, class_name: str, nodes: Mapping[str, Any]) -> Estimator:
        """Migrate and validate the stored state, and return the estimator."""
        if (estimator_class := _find_estimator_class(class_name)) is None:
            raise ValueError(f"{class_name!r} is not an estimator of this lowdim release.")
        stored_state = {name: self.decode(node) for name, node in nodes.items()}
        state = migrate_state(estimator_class, stored_state)
        validate_state(estimator_class, state)
        model = estimator_class()  # Parameters that are newer than the file keep their defaults.
        model.__setstate__(state)
        return model

    def _get_function(self, name: str) -> Any:
        if name not in self._functions:
            raise MissingFunctionError(
                f"The model was fitted with a user-defined function as {name}, and a model file "
                f"contains no code. Pass it again: lowdim.load(path, {name}=...)."
            )
        return self._functions[name]

    def _read_array(self, member_name: str) -> Array:
        with self._archive.open(member_name) as member:
            try:
                array = np.lib.format.read_array(member, allow_pickle=False)
            except MemoryError:
                if fits_in_memory(self._archive.getinfo(member_name).file_size):
                    raise ValueError(f"The shape in {member_name} exceeds its size.") from None
                raise
            member.read()  # zipfile verifies the checksum only at the end of the member.
        return array


def _build_csr_matrix(parts: list[Any]) -> sparse.csr_matrix:
    data, indices, indptr, shape = parts
    matrix = sparse.csr_matrix((data, indices, indptr), shape)
    matrix.check_format()
    if (np.diff(matrix.indptr) < 0).any():  # SciPy checks this only if nnz > 0.
        raise ValueError("The indptr of a sparse matrix must be nondecreasing.")
    return matrix


def _build_bit_generator(state: dict[str, Any]) -> np.random.BitGenerator:
    classes = {cls.__name__: cls for cls in np.random.BitGenerator.__subclasses__()}
    bit_generator = classes[state["bit_generator"]]()
    bit_generator.state = state
    return bit_generator


_CONSTRUCTORS: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": lambda keys_and_values: dict(zip(*keys_and_values, strict=True)),
    "objects": lambda items: np.array(items, dtype=object),
    "csr": _build_csr_matrix,
    "random_state": lambda state: np.random.RandomState(_build_bit_generator(state)),
    "generator": lambda state: np.random.Generator(_build_bit_generator(state)),
}
