"""Compile a user's function against a snapshot of the globals and closure values that it reads.

Numba embeds those values at compile time, separately for each signature. With a snapshot, a new
fit sees their current values, and a fitted model keeps the values of its fit.
"""

import functools
import inspect
import sys
from collections.abc import Hashable
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import joblib
import numba
import numpy as np

# Numba recognizes these modules by identity, and their attributes are constants.
_LIBRARY_MODULES = sys.stdlib_module_names | {"numba", "numpy", "scipy"}


def _collect_names(code: CodeType) -> set[str]:
    """Return the global and attribute names in `code` and in the functions nested in it."""
    nested = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*map(_collect_names, nested))


def _take_snapshot(
    value: Any, names: list[str], parents: tuple[ModuleType, ...] = ()
) -> tuple[Any, Hashable]:
    """Return a copy of `value` and a cache key. A module's copy has only the attributes `names`."""
    if inspect.ismodule(value):
        if value in parents or value.__name__.partition(".")[0] in _LIBRARY_MODULES:
            return value, value
        module = ModuleType(value.__name__)
        attributes, key = _snapshot_namespace(vars(value), names, (*parents, value))
        vars(module).update(attributes)
        return module, key
    if callable(value) and isinstance(value, Hashable):
        return value, value
    if isinstance(value, np.ndarray):
        return value.copy("K"), joblib.hash(value)
    if isinstance(value, tuple):
        keys = tuple(_take_snapshot(item, names, parents)[1] for item in value)
        return value, (type(value), keys)
    return value, f"{type(value)}{value!r}"


def _snapshot_namespace(
    namespace: dict[str, Any], names: list[str], parents: tuple[ModuleType, ...] = ()
) -> tuple[dict[str, Any], Hashable]:
    snapshots = {
        name: _take_snapshot(namespace[name], names, parents) for name in names if name in namespace
    }
    key = tuple((name, snapshot[1]) for name, snapshot in snapshots.items())
    return {name: snapshot[0] for name, snapshot in snapshots.items()}, key


@functools.lru_cache(maxsize=16)
def _get_cache_slot(*_key: Hashable) -> list[Any]:
    return []


def compile_snapshot(function: FunctionType) -> Any:
    """Return a Numba dispatcher, which is reused until a value that `function` reads changes."""
    code = function.__code__
    names = sorted(_collect_names(code))
    namespace, namespace_key = _snapshot_namespace(function.__globals__, names)
    cells = [_take_snapshot(cell.cell_contents, names) for cell in function.__closure__ or ()]
    defaults_key = _take_snapshot(function.__defaults__, names)[1]
    slot = _get_cache_slot(function, code, namespace_key, defaults_key, *(key for _, key in cells))
    if not slot:
        namespace["__name__"] = function.__globals__.get("__name__")
        closure = tuple(CellType(value) for value, _ in cells)
        copy = FunctionType(
            code,
            namespace,
            function.__name__,
            function.__defaults__,
            closure,
            function.__kwdefaults__,
        )
        slot.append(numba.njit(copy))
    return slot[0]
