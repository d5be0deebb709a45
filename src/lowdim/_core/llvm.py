"""Types and utilities for Numba intrinsics that emit LLVM IR."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

SIMD_WIDTH = 16  # Float32 lanes in an AVX-512 register. LLVM splits them on narrower CPUs.
FLOAT, INT, LONG = ir.FloatType(), ir.IntType(32), ir.IntType(64)
FLOATS, INTS = ir.VectorType(FLOAT, SIMD_WIDTH), ir.VectorType(INT, SIMD_WIDTH)


def define_intrinsic(typer: Callable[..., Any]) -> Callable[..., Any]:
    """Define a Numba intrinsic from `typer`, which returns a signature and a code generator."""
    operation: Callable[..., Any] = intrinsic(prefer_literal=True)(typer)
    return operation


@functools.cache
def get_cpu_features() -> frozenset[str]:
    """Return the instruction sets that kernels are compiled for."""
    features = cpu_target.target_context.codegen().magic_tuple()[2]
    return frozenset(name[1:] for name in features.split(",") if name.startswith("+"))


def emit_call(builder: Any, name: str, return_type: Any, *args: Any, **options: Any) -> Any:
    """Emit a call to the LLVM intrinsic `name`."""
    signature = ir.FunctionType(return_type, [arg.type for arg in args])
    function = cgutils.get_or_insert_function(builder.module, signature, name)
    return builder.call(function, args, **options)


def emit_shuffle(builder: Any, first: Any, second: Any, indices: Iterable[int]) -> Any:
    """Emit a selection of `indices` from the concatenation of two vectors."""
    mask = list(indices)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(INT, len(mask)), mask))


def emit_broadcast(builder: Any, scalar: Any, count: int = SIMD_WIDTH) -> Any:
    """Emit a vector of `count` copies of `scalar`."""
    undefined = ir.Constant(ir.VectorType(scalar.type, count), None)
    return emit_shuffle(
        builder, builder.insert_element(undefined, scalar, INT(0)), undefined, [0] * count
    )


def emit_address(
    context: Any,
    builder: Any,
    array_type: Any,
    array: Any,
    offset: Any,
    span: Any,
    target_type: Any,
) -> Any:
    """Emit a pointer to `target_type` that covers `span` elements of `array` from a flat `offset`.

    Under ``NUMBA_BOUNDSCHECK=1`` both ends are checked.
    """
    if not isinstance(array_type, types.Array) or array_type.layout != "C":
        raise TypeError(f"Raw access requires a C-contiguous array, not {array_type}.")
    fields = context.make_array(array_type)(context, builder, array)
    if context.enable_boundscheck:
        span = LONG(span) if isinstance(span, int) else span
        for end in (offset, builder.add(offset, builder.sub(span, LONG(1)))):
            cgutils.do_boundscheck(context, builder, end, fields.nitems)
    return builder.bitcast(builder.gep(fields.data, [offset]), target_type.as_pointer())
