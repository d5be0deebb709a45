"""A portable SIMD type for Numba: 16 float32 lanes, lowered to AVX-512, AVX2, SSE or NEON.

Inside a kernel, ``+ - * / **``, `abs`, `min`, `max`, `round`, `math.sqrt` and `math.exp` accept
vectors and broadcast scalar operands, so a formula written for floats runs on vectors unchanged.
`min` and `max` return their second argument where the first is NaN.
Array offsets are flat and count elements.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable
from numba.np.arrayobj import populate_array

from lowdim._core import llvm
from lowdim._core.arrays import Array
from lowdim._core.kernels import inline_in_kernel
from lowdim._core.llvm import (
    FLOAT,
    FLOATS,
    INT,
    INTS,
    LONG,
    define_intrinsic,
    emit_address,
    emit_broadcast,
    emit_call,
)

SIMD_WIDTH = llvm.SIMD_WIDTH
type SimdVector = Any
"""A SIMD vector or a float."""

# Cache lines prefetched per row. More would fill the CPU's miss queue, and the hardware prefetcher
# continues a sequential read.
_MAX_PREFETCH_LINES = 8
_EXPONENT_UNIT, _BITS_OF_ONE = 1 << 23, 127 << 23  # Bit patterns of float32.
# Half the maximum of log2(m) - (m - 1) for a mantissa m in [1, 2], which centers that error.
_MEAN_LOG_ERROR = 0.043 * _EXPONENT_UNIT
_FASTMATH_FLAGS = ("contract", "nsz")


class _VectorType(types.Type):
    def __init__(self) -> None:
        super().__init__("SimdVector")


_vector_type = _VectorType()


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, value_type: Any) -> None:
        super().__init__(manager, value_type, FLOATS)


def _emit_as_vector(context: Any, builder: Any, value: Any, value_type: Any) -> Any:
    if value_type == _vector_type:
        return value
    return emit_broadcast(builder, context.cast(builder, value, value_type, types.float32))


def _make_constant(value: float, value_type: Any = FLOATS) -> Any:
    return ir.Constant(value_type, [value] * SIMD_WIDTH)


# Arithmetic


def _register_operation(
    function: Callable[..., Any], emit: Callable[..., Any], arity: int = 2
) -> None:
    """Overload `function` for SIMD vectors."""

    def type_binary(a: Any, b: Any) -> Any:
        return _vector_type if _vector_type in (a, b) else None

    def type_unary(a: Any) -> Any:
        return _vector_type if a == _vector_type else None

    def lower_operation(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(_emit_as_vector(context, builder, *pair) for pair in pairs))

    type_callable(function)(lambda _: type_binary if arity == 2 else type_unary)
    vector, scalar = _VectorType, types.Number
    for argument_types in (
        [(vector, vector), (vector, scalar), (scalar, vector)] if arity == 2 else [(vector,)]
    ):
        lower_builtin(function, *argument_types)(lower_operation)


def _make_instruction_emitter(name: str) -> Callable[..., Any]:
    return lambda builder, *args: getattr(builder, name)(*args, flags=_FASTMATH_FLAGS)


def _make_select_emitter(comparison: str) -> Callable[..., Any]:
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(comparison, a, b), a, b)


def _emit_fma(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return emit_call(builder, "llvm.fmuladd.v16f32", FLOATS, a, b, c)


def _emit_clip(builder: Any, x: Any, low: float, high: float) -> Any:
    x = _make_select_emitter(">")(builder, x, _make_constant(low))
    return _make_select_emitter("<")(builder, x, _make_constant(high))


def _emit_mantissa_polynomial(
    builder: Any, bits: Any, function: Callable[[Any], Any], degree: int
) -> Any:
    """Approximate a function of a float's mantissa, from 1 to 2, by a polynomial.

    It interpolates at the Chebyshev-Lobatto nodes, which include both endpoints, so the result is
    continuous across powers of two.
    """
    nodes = (3 - np.cos(np.pi * np.arange(degree + 1) / degree)) / 2
    first, *coefficients = np.linalg.solve(np.vander(nodes), function(nodes))
    fraction = builder.and_(bits, _make_constant(_EXPONENT_UNIT - 1, INTS))
    mantissa = builder.bitcast(builder.or_(fraction, _make_constant(_BITS_OF_ONE, INTS)), FLOATS)
    value = _make_constant(float(first))
    for coefficient in coefficients:
        value = _emit_fma(builder, value, mantissa, _make_constant(float(coefficient)))
    return value


def _emit_exp2(builder: Any, log_bits: Any, degree: int) -> Any:
    """Emit the inverse of a base-2 logarithm that is scaled and biased like float32 bits."""
    bits = builder.fptosi(log_bits, INTS)
    correction = _emit_mantissa_polynomial(builder, bits, lambda m: np.exp2(m - 1) / m, degree)
    return builder.fmul(builder.bitcast(bits, FLOATS), correction)


def _emit_power(builder: Any, x: Any, exponent: Any) -> Any:
    """Emit `x ** exponent`, using the bits of a positive float as an approximate logarithm.

    The exponent must be in [-1, 1]. The error is at most 0.7%, plus 3% of the exponent.
    """
    bias = _make_constant(float(_BITS_OF_ONE))
    offset = _emit_fma(builder, exponent, _make_constant(_MEAN_LOG_ERROR - _BITS_OF_ONE), bias)
    x_bits = builder.sitofp(builder.bitcast(x, INTS), FLOATS)
    return _emit_exp2(builder, _emit_fma(builder, x_bits, exponent, offset), 2)


def _emit_exp(builder: Any, x: Any) -> Any:
    """Emit `exp(x)` with a relative error under 0.003%, saturating at 2**-100 and 2**60."""
    factor = _make_constant(math.log2(math.e) * _EXPONENT_UNIT)
    log_bits = _emit_fma(builder, x, factor, _make_constant(float(_BITS_OF_ONE)))
    low, high = _BITS_OF_ONE - 100.0 * _EXPONENT_UNIT, _BITS_OF_ONE + 60.0 * _EXPONENT_UNIT
    return _emit_exp2(builder, _emit_clip(builder, log_bits, low, high), 6)


for _name, _opcode in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _register_operation(getattr(operator, _name), _make_instruction_emitter(_opcode))
    _register_operation(getattr(operator, "i" + _name), _make_instruction_emitter(_opcode))
_register_operation(operator.pow, _emit_power)
_register_operation(min, _make_select_emitter("<"))
_register_operation(max, _make_select_emitter(">"))
_register_operation(operator.neg, _make_instruction_emitter("fneg"), 1)
_register_operation(abs, lambda builder, x: emit_call(builder, "llvm.fabs.v16f32", FLOATS, x), 1)
_register_operation(
    math.sqrt, lambda builder, x: emit_call(builder, "llvm.sqrt.v16f32", FLOATS, x), 1
)
_register_operation(math.exp, _emit_exp, 1)
_register_operation(round, lambda builder, x: emit_call(builder, "llvm.rint.v16f32", FLOATS, x), 1)


@define_intrinsic
def splat(_: Any, x: Any) -> Any:
    """Broadcast `x` to every lane."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return _emit_as_vector(context, builder, args[0], x)

    return _vector_type(x), codegen


def _define_reduction(emit: Callable[..., Any]) -> Any:
    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        x = args[0]
        while (half := x.type.count // 2) > 0:
            halves = (
                llvm.emit_shuffle(builder, x, x, range(start, start + half)) for start in (0, half)
            )
            x = emit(builder, *halves)
        return builder.extract_element(x, INT(0))

    return types.float32(_vector_type), codegen


@define_intrinsic
def reduce_sum(_: Any, x: Any) -> Any:
    """Return the sum of the lanes."""
    return _define_reduction(_make_instruction_emitter("fadd"))


@define_intrinsic
def reduce_max(_: Any, x: Any) -> Any:
    """Return the maximum of the lanes."""
    return _define_reduction(_make_select_emitter(">"))


@define_intrinsic
def compare_less_mask(_: Any, x: Any, limit: Any) -> Any:
    """Return a bit mask of the lanes where `x < limit`."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        mask = builder.fcmp_ordered("<", args[0], _emit_as_vector(context, builder, args[1], limit))
        return builder.zext(builder.bitcast(mask, ir.IntType(SIMD_WIDTH)), LONG)

    return types.int64(x, limit), codegen


@define_intrinsic
def count_trailing_zeros(_: Any, mask: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero integer."""
    return mask(mask), lambda _, builder, __, args: builder.cttz(args[0], cgutils.true_bit)


@define_intrinsic
def count_bits(_: Any, mask: Any) -> Any:
    """Return the number of set bits."""
    return mask(mask), lambda _, builder, __, args: builder.ctpop(args[0])


# Memory


def _emit_prefetch(builder: Any, data: Any, offset: Any) -> None:
    target = builder.bitcast(builder.gep(data, [offset]), ir.IntType(8).as_pointer())
    emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), target, INT(0), INT(2), INT(1))


@define_intrinsic
def prefetch(_: Any, array: Any, offset: Any) -> Any:
    """Prefetch the cache line of one element. `offset` may be out of bounds."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        _emit_prefetch(builder, context.make_array(array)(context, builder, args[0]).data, args[1])

    return types.none(array, types.intp), codegen


@define_intrinsic
def prefetch_row(_: Any, row: Any) -> Any:
    """Prefetch the first cache lines of a row."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        fields = context.make_array(row)(context, builder, args[0])
        line_length = 512 // row.dtype.bitwidth
        max_length = LONG(line_length * _MAX_PREFETCH_LINES)
        is_short = builder.icmp_signed("<", fields.nitems, max_length)
        stop = builder.select(is_short, fields.nitems, max_length)
        with cgutils.for_range_slice(builder, LONG(0), stop, LONG(line_length)) as (start, _):
            _emit_prefetch(builder, fields.data, start)
        _emit_prefetch(builder, fields.data, builder.sub(stop, LONG(1)))  # Rows are not aligned.

    return types.none(row), codegen


@inline_in_kernel
def get_prefetch_distance(matrix: Array) -> int:
    """Return how many randomly accessed rows to prefetch ahead: about 4 KiB, to hide latency."""
    return int(min(max(4096 // (matrix.shape[1] * matrix.itemsize + 1), 2), 16))


@define_intrinsic
def allocate_scratch(_: Any, size: Any) -> Any:
    """Allocate an uninitialized float32 array on the stack. `size` is a compile-time constant."""
    if not isinstance(size, types.IntegerLiteral):
        return None
    value_type = types.Array(types.float32, 1, "C")

    def codegen(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        memory = cgutils.alloca_once(builder, ir.ArrayType(FLOAT, size.literal_value))
        memory.align = 64
        array = context.make_array(value_type)(context, builder)
        data = builder.bitcast(memory, FLOAT.as_pointer())
        shape = [LONG(size.literal_value)]
        populate_array(array, data, shape, strides=[LONG(4)], itemsize=LONG(4), meminfo=None)
        return array._getvalue()

    return value_type(size), codegen


@define_intrinsic
def load(_: Any, array: Any, offset: Any) -> Any:
    """Load 16 elements of a float32 array."""
    if array.dtype != types.float32:
        return None

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        source = emit_address(context, builder, array, args[0], args[1], SIMD_WIDTH, FLOATS)
        return builder.load(source, align=4)

    return _vector_type(array, types.intp), codegen


@define_intrinsic
def store(_: Any, array: Any, offset: Any, value: Any) -> Any:
    """Store a vector in a float32 array, or a vector of small integers in an int8 array."""
    if not array.mutable:
        return None
    int8_vector = ir.VectorType(ir.IntType(8), SIMD_WIDTH)
    stored_type = {types.float32: FLOATS, types.int8: int8_vector}[array.dtype]

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
        x = args[2]
        if stored_type != FLOATS:
            x = builder.trunc(builder.fptosi(x, INTS), stored_type)
        target = emit_address(context, builder, array, args[0], args[1], SIMD_WIDTH, stored_type)
        builder.store(x, target, align=1)

    return types.none(array, types.intp, _vector_type), codegen


@define_intrinsic
def gather_pairs(_: Any, matrix: Any, stride: Any, column: Any, rows: Any, offset: Any) -> Any:
    """Gather `column` and `column + 1` of the float32 matrix rows `rows[offset:offset + 16]`."""

    def codegen(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        row_pointer = emit_address(context, builder, rows, args[3], args[4], SIMD_WIDTH, INT)

        def load_pair(lane: int) -> Any:
            row = builder.zext(builder.load(builder.gep(row_pointer, [LONG(lane)])), LONG)
            start = builder.add(builder.mul(row, args[1]), args[2])
            return builder.load(
                emit_address(context, builder, matrix, args[0], start, 2, LONG), align=4
            )

        # With this order, deinterleaving the columns never crosses a 128-bit boundary.
        halves = []
        for first in (0, 2):
            pairs = ir.Constant(ir.VectorType(LONG, SIMD_WIDTH // 2), None)
            for slot in range(SIMD_WIDTH // 2):
                value = load_pair(first + slot // 2 * 4 + slot % 2)
                pairs = builder.insert_element(pairs, value, INT(slot))
            halves.append(builder.bitcast(pairs, FLOATS))
        indices = [
            lane // 4 * 4 + lane % 2 * 2 + lane % 4 // 2 * SIMD_WIDTH for lane in range(SIMD_WIDTH)
        ]
        columns = [
            llvm.emit_shuffle(builder, halves[0], halves[1], (p + c for p in indices))
            for c in (0, 1)
        ]
        return context.make_tuple(builder, signature.return_type, columns)

    return_type = types.UniTuple(_vector_type, 2)
    return return_type(matrix, types.intp, types.intp, rows, types.intp), codegen


def _emit_masked_load(
    context: Any, builder: Any, value_type: Any, array: Any, offset: Any, count: Any
) -> Any:
    counts = emit_broadcast(builder, builder.trunc(count, INT))
    mask = builder.icmp_signed("<", ir.Constant(INTS, list(range(SIMD_WIDTH))), counts)
    vector = ir.VectorType(context.get_value_type(value_type.dtype), SIMD_WIDTH)
    source = emit_address(context, builder, value_type, array, offset, count, vector)
    name = f"llvm.masked.load.v16f{value_type.dtype.bitwidth}.p0"
    return emit_call(builder, name, vector, source, INT(1), mask, ir.Constant(vector, None))


@define_intrinsic
def load_masked(_: Any, x: Any, offset: Any, count: Any) -> Any:
    """Load `count` (1 to 16) float32 or float64 elements, and zero the remaining lanes."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.fptrunc(_emit_masked_load(context, builder, x, *args), FLOATS)

    return _vector_type(x, types.intp, types.intp), codegen


@define_intrinsic
def load_difference(_: Any, x: Any, y: Any, offset: Any, count: Any) -> Any:
    """Load `x - y` like `load_masked`, subtracting before the cast to float32."""

    def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        a, b = (
            _emit_masked_load(context, builder, k, v, *args[2:])
            for k, v in ((x, args[0]), (y, args[1]))
        )
        common_type = b.type if a.type == FLOATS else a.type
        difference = builder.fsub(builder.fpext(a, common_type), builder.fpext(b, common_type))
        return builder.fptrunc(difference, FLOATS)

    return _vector_type(x, y, types.intp, types.intp), codegen
