"""Compile a user-defined distance function with Numba, and adapt it to the pair kernels."""

import functools
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import numba
import numpy as np
from numba.core.errors import NumbaError
from numba.extending import is_jitted

from lowdim._core.arrays import Array, Matrix, is_sparse
from lowdim.metrics.metric import Distance, Metric
from lowdim.metrics.snapshot import compile_snapshot


def _compile_function(function: Any, parameter_name: str) -> Any:
    if not is_jitted(function) and not inspect.isfunction(function):
        raise ValueError(
            f"{parameter_name}={function!r} cannot be compiled: it is not a plain function."
        )
    return function if is_jitted(function) else compile_snapshot(function)


def _make_compilation_error(
    parameter_name: str, compiled: Any, cause: Exception | None
) -> ValueError:
    lines = re.sub(r"\x1b\[[\d;]*m|Failed in nopython.*", "", str(cause)).strip().splitlines()
    return ValueError(
        f"{parameter_name}={compiled.__name__} cannot be compiled by Numba: "
        f"{lines[0].rstrip('.: ')}. Use only what numba.njit supports, or a metric name."
    )


def compile_gradient_metric(
    function: Any, kwds: Mapping[str, Any], n_components: int
) -> tuple[Any, Any]:
    """Compile an `output_metric`, which also returns a gradient. Return it and its arguments."""
    compiled = _compile_function(function, "output_metric")
    options = order_metric_arguments(compiled, kwds, 2)
    try:
        result = compiled(
            *np.linspace(0.1, 0.5, 2 * n_components, dtype="f4").reshape(2, -1), *options
        )
    except (NumbaError, TypeError) as error:
        raise _make_compilation_error("output_metric", compiled, error) from error
    if not isinstance(result, tuple) or np.shape(result[-1]) != (n_components,):
        raise ValueError(
            f"output_metric={compiled.__name__} must return a distance and its gradient, of "
            f"n_components={n_components} values."
        )
    return compiled, options


def compile_custom_metric(function: Any, kwds: Mapping[str, Any], X: Matrix) -> Metric:
    """Adapt `function(x, y, **kwds)`, which returns a distance or a distance and its gradient.

    For sparse rows it may be `function(x_indices, x_values, y_indices, y_values, **kwds)`.
    """
    compiled = _compile_function(function, "metric")
    parameters = inspect.signature(compiled.py_func).parameters
    required_names = [
        name
        for name, parameter in parameters.items()
        if parameter.default is parameter.empty and name not in kwds
    ]
    takes_pairs = is_sparse(X) and len(required_names) == 4
    params = order_metric_arguments(compiled, kwds, 4 if takes_pairs else 2)
    row = X[0].toarray()[0] if is_sparse(X) else X[0].view(np.ndarray)
    row.flags.writeable = False
    cause: Exception | None = None
    # None passes read-only views. A function that writes to its arguments, or that requires one
    # dtype, fails to compile for those and receives copies.
    copy_dtypes = X.dtype.type, np.float32, np.float64
    for dtype in copy_dtypes if is_sparse(X) else (None, *copy_dtypes):
        x = row if dtype is None else row.astype(dtype)
        arguments = (np.flatnonzero(x).astype(np.int32), x[x != 0]) * 2 if takes_pairs else (x, x)
        try:
            result = compiled(*arguments, *params)
        except (NumbaError, TypeError) as error:
            cause = error
            continue
        if np.ndim(result[0] if isinstance(result, tuple) else result) or result is None:
            raise ValueError(f"metric={compiled.__name__} must return a number, not {result!r}.")
        distance = _build_adapter(compiled, isinstance(result, tuple), takes_pairs)
        return Metric(
            distance,
            params,
            sparse_layout="pairs" if takes_pairs else "dense",
            copy_dtype=dtype,
            cost=5,
        )
    raise _make_compilation_error("metric", compiled, cause) from cause


def order_metric_arguments(
    compiled: Any, kwds: Mapping[str, Any], row_argument_count: int
) -> tuple[Any, ...]:
    """Convert `kwds` to the positional arguments that follow the row arguments."""
    try:
        bound_arguments = inspect.signature(compiled.py_func).bind(
            *[None] * row_argument_count, **kwds
        )
    except TypeError as error:
        raise ValueError(f"Invalid keyword arguments for {compiled.__name__}: {error}.") from None
    bound_arguments.apply_defaults()
    return tuple(
        np.array(v) if isinstance(v, list) else v for v in bound_arguments.args[row_argument_count:]
    )


@functools.lru_cache(maxsize=16)  # Avoids recompiling on a refit, and bounds the code kept alive.
def _build_adapter(
    compiled: Callable[..., Any], returns_gradient: bool, takes_pairs: bool
) -> Distance:
    def call_with_rows(x: Array, y: Array, params: Any) -> Any:
        return compiled(x, y, *params)

    def call_with_pairs(x: Any, y: Any, params: Any) -> Any:
        return compiled(x[0], x[1], y[0], y[1], *params)

    jit = numba.njit(_nrt=True)  # Unlike a kernel, a user's function may allocate.
    adapter: Callable[..., Any] = jit(call_with_pairs if takes_pairs else call_with_rows)
    return jit(lambda x, y, params: adapter(x, y, params)[0]) if returns_gradient else adapter
