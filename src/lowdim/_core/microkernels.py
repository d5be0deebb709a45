"""GEMM-style microkernels that score a tile of 8 rows against a packed panel of 32, in registers.

A panel stores its rows transposed: `panel[w, r]` is word `w` of row `r`. A word is one float32,
four int8, two int16 or one float64. Each sum runs in word order at every position in the tile, so
a row's scores do not depend on the other rows.
"""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import overload
from numpy.typing import DTypeLike

from lowdim._core.arrays import Array, allocate_aligned_zeros
from lowdim._core.llvm import (
    FLOATS,
    INT,
    INTS,
    LONG,
    SIMD_WIDTH,
    define_intrinsic,
    emit_address,
    emit_broadcast,
    emit_call,
    emit_shuffle,
    get_cpu_features,
)

# A tile needs 16 of the 32 AVX-512 registers as accumulators, which leaves enough for the operands.
TILE_ROWS = 8
PANEL_WIDTH = 2 * SIMD_WIDTH
INT8_LIMIT = 90
"""The bound on int8 codes; twice it bounds uint8 codes. Above it, AVX2's int16 sums saturate."""


def has_fast_int8() -> bool:
    """Return whether this CPU multiplies bytes faster than floats."""
    return "avx2" in get_cpu_features()


def estimate_scan_rate() -> float:
    """Return the approximate relative scan throughput of one core, for cost models."""
    return 45.0 if "avx512f" in get_cpu_features() else 18.0


def _has_int16_accumulators() -> bool:
    """Return whether int8 products accumulate modulo 2**16, twice as fast on AVX2 without VNNI."""
    return has_fast_int8() and not get_cpu_features() & {"avxvnni", "avx512vnni"}


def get_max_code_norm() -> float:
    """Return the largest norm of two int8 codes for which their dot product is exact."""
    return 181.0 if _has_int16_accumulators() else 1e9  # 181**2 < 2**15.


overload(get_max_code_norm)(
    lambda: (lambda max_norm: lambda: max_norm)(np.float32(get_max_code_norm()))
)


@define_intrinsic
def convert_int8_products(_: Any, sums: Any, bias: Any) -> Any:
    """Convert the output of `compute_int8_product_tile` to floats, minus an integer `bias`."""

    def codegen(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        accumulator = builder.bitcast(args[0], INTS)
        biases = emit_broadcast(builder, builder.fptosi(args[1], INT))
        if not _has_int16_accumulators():
            return builder.sitofp(builder.sub(accumulator, biases), FLOATS)
        # Each lane holds two int16 sums, which are added in its upper 16 bits.
        shift = ir.Constant(INTS, [16] * SIMD_WIDTH)
        accumulator = builder.add(
            builder.sub(accumulator, builder.shl(biases, shift)), builder.shl(accumulator, shift)
        )
        return builder.sitofp(builder.ashr(accumulator, shift), FLOATS)

    return sums(sums, types.float32), codegen


def pack_panels(columns: Array, dtype: DTypeLike = np.float32) -> Array:
    """Pack the columns of a matrix as the rows of panels, padded with zeros."""
    word_count, count = columns.shape
    panels = allocate_aligned_zeros(-(-count // PANEL_WIDTH), word_count, PANEL_WIDTH, dtype=dtype)
    full_count = count // PANEL_WIDTH
    panels[:full_count] = (
        columns[:, : full_count * PANEL_WIDTH]
        .reshape(word_count, full_count, PANEL_WIDTH)
        .transpose(1, 0, 2)
    )
    panels[full_count:, :, : count % PANEL_WIDTH] = columns[:, full_count * PANEL_WIDTH :]
    return panels


def emit_multiply_add(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    """Emit `sums + a * b` for float32 or float64 vectors."""
    bits = 32 if sums.type == FLOATS else 64
    return emit_call(builder, f"llvm.fmuladd.v16f{bits}", sums.type, a, b, sums)


def _emit_squared_difference(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    difference = builder.fsub(a, b)
    return emit_multiply_add(builder, sums, difference, difference)


def _emit_int8_products(builder: Any, sums: Any, signed: Any, unsigned: Any) -> Any:
    def emit_bitcast(value: Any, bits: int) -> Any:
        return builder.bitcast(
            value, ir.VectorType(ir.IntType(bits), value.type.count * 32 // bits)
        )

    def emit_half(start: int) -> Any:
        parts = (
            emit_shuffle(builder, x, x, range(start, start + 8)) for x in (sums, unsigned, signed)
        )
        accumulator, a, b = (emit_bitcast(part, 32) for part in parts)
        if "avxvnni" in get_cpu_features():
            return emit_call(
                builder, "llvm.x86.avx512.vpdpbusd.256", accumulator.type, accumulator, a, b
            )
        int16_type = ir.VectorType(ir.IntType(16), 16)
        pairs = emit_call(
            builder, "llvm.x86.avx2.pmadd.ub.sw", int16_type, emit_bitcast(a, 8), emit_bitcast(b, 8)
        )
        return builder.bitcast(builder.add(emit_bitcast(accumulator, 16), pairs), accumulator.type)

    if "avx512vnni" in get_cpu_features():
        operands = (emit_bitcast(x, 32) for x in (sums, unsigned, signed))
        result = emit_call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, *operands)
    elif has_fast_int8():
        result = emit_shuffle(builder, emit_half(0), emit_half(8), range(SIMD_WIDTH))
    else:
        int32_type = ir.VectorType(INT, 4 * SIMD_WIDTH)
        products = builder.mul(
            builder.zext(emit_bitcast(unsigned, 8), int32_type),
            builder.sext(emit_bitcast(signed, 8), int32_type),
        )
        result = emit_bitcast(sums, 32)
        for byte in range(4):
            result = builder.add(
                result, emit_shuffle(builder, products, products, range(byte, 4 * SIMD_WIDTH, 4))
            )
    return builder.bitcast(result, FLOATS)


def _emit_int16_products(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    def emit_pair_sums(name: str, start: int, count: int) -> Any:
        int16_type = ir.VectorType(ir.IntType(16), 2 * count)
        accumulator, x, y = (
            emit_shuffle(builder, v, v, range(start, start + count)) for v in (sums, a, b)
        )
        x = builder.bitcast(x, int16_type)
        y = builder.bitcast(y, int16_type)
        int32_type = ir.VectorType(INT, count)
        return builder.add(
            builder.bitcast(accumulator, int32_type), emit_call(builder, name, int32_type, x, y)
        )

    if "avx512bw" in get_cpu_features():
        return builder.bitcast(
            emit_pair_sums("llvm.x86.avx512.pmaddw.d.512", 0, SIMD_WIDTH), FLOATS
        )
    low, high = (emit_pair_sums("llvm.x86.avx2.pmadd.wd", start, 8) for start in (0, 8))
    return builder.bitcast(emit_shuffle(builder, low, high, range(SIMD_WIDTH)), FLOATS)


def _get_register_block(is_difference: bool) -> tuple[int, int]:
    """Return how many rows, and how many vectors of the panel, fit in registers together."""
    if "avx512f" in get_cpu_features():
        return TILE_ROWS, PANEL_WIDTH // SIMD_WIDTH
    if is_difference and "avx" in get_cpu_features():
        return 2, 2
    return (4 if get_cpu_features() & {"avx", "neon"} else 2), 1


def _define_tile(accumulate: Callable[..., Any]) -> Callable[..., None]:
    """Define an intrinsic with the arguments `(rows, first_row, panel, out, offset, stride)`.

    It writes the sum for `rows[first_row + i]` and panel row `j` to `out[offset + i * stride + j]`.
    If fewer than 8 rows remain, the other rows of the output are unspecified. Rows may be longer
    than the panel's word count.
    """

    @define_intrinsic
    def compute_tile(
        _: Any, rows: Any, first_row: Any, panel: Any, out: Any, offset: Any, stride: Any
    ) -> Any:
        def codegen(context: Any, builder: Any, _signature: Any, args: Any) -> None:
            count, word_count = cgutils.unpack_tuple(
                builder, context.make_array(rows)(context, builder, args[0]).shape
            )
            panel_word_count = builder.extract_value(
                context.make_array(panel)(context, builder, args[2]).shape, 0
            )
            last = builder.sub(count, LONG(1))
            scalar = context.get_value_type(rows.dtype)
            vector_type = ir.VectorType(scalar, SIMD_WIDTH)

            block_rows, block_vectors = _get_register_block(accumulate is _emit_squared_difference)
            block_rows = block_rows * 32 // rows.dtype.bitwidth

            def emit_row_pointer(i: Any) -> Any:
                index = builder.add(args[1], i)
                index = builder.select(builder.icmp_signed("<", index, last), index, last)
                start = builder.mul(index, word_count)
                return emit_address(context, builder, rows, args[0], start, word_count, scalar)

            def emit_register_block(block_row: Any, block_column: Any) -> None:
                tile_rows = [builder.add(block_row, LONG(i)) for i in range(block_rows)]
                sources = [emit_row_pointer(i) for i in tile_rows]
                sums = {
                    key: cgutils.alloca_once_value(builder, ir.Constant(vector_type, None))
                    for key in itertools.product(range(block_rows), range(block_vectors))
                }
                with cgutils.for_range(builder, panel_word_count) as loop:
                    start = builder.add(builder.mul(loop.index, LONG(PANEL_WIDTH)), block_column)
                    span = block_vectors * SIMD_WIDTH
                    panel_pointer = emit_address(
                        context, builder, panel, args[2], start, span, vector_type
                    )
                    panel_vectors = [
                        builder.load(builder.gep(panel_pointer, [LONG(v)]), align=4)
                        for v in range(block_vectors)
                    ]
                    for (i, v), slot in sums.items():
                        word = emit_broadcast(
                            builder, builder.load(builder.gep(sources[i], [loop.index]))
                        )
                        builder.store(
                            accumulate(builder, builder.load(slot), word, panel_vectors[v]), slot
                        )
                for (i, v), slot in sums.items():
                    start = builder.add(builder.mul(args[5], tile_rows[i]), LONG(v * SIMD_WIDTH))
                    start = builder.add(builder.add(args[4], block_column), start)
                    target = emit_address(
                        context, builder, out, args[3], start, SIMD_WIDTH, vector_type
                    )
                    builder.store(builder.load(slot), target, align=4)

            remaining = builder.sub(count, args[1])
            is_partial = builder.icmp_signed("<", remaining, LONG(TILE_ROWS))
            row_range = LONG(0), builder.select(is_partial, remaining, LONG(TILE_ROWS))
            column_range = LONG(0), LONG(PANEL_WIDTH), LONG(block_vectors * SIMD_WIDTH)
            with (
                cgutils.for_range_slice(builder, *row_range, LONG(block_rows)) as (block_row, _),
                cgutils.for_range_slice(builder, *column_range) as (block_column, _),
            ):
                emit_register_block(block_row, block_column)

        return types.none(rows, types.intp, panel, out, types.intp, types.intp), codegen

    return compute_tile


compute_product_tile = _define_tile(emit_multiply_add)
compute_squared_distance_tile = _define_tile(_emit_squared_difference)
compute_int16_product_tile = _define_tile(_emit_int16_products)
"""Products of int16 pairs with int32 sums. Requires `has_fast_int8()`."""
compute_int8_product_tile = _define_tile(_emit_int8_products)
"""Products of int8 rows and a uint8 panel; see `convert_int8_products`."""
