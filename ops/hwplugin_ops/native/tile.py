"""The inner step of a matrix product: a few rows of sums, held in registers as a tuple."""

from typing import Any

import torch
from llvmlite import ir
from numba import types

from . import codec, target
from .codec import I16, I32, I64, shuffle
from .memory import Pointer, emit_load, emit_store, loaded
from .vector import Vector, broadcast, emit_deinterleave, emit_fold, emit_interleave, primitive

PANEL = 32 if target.has("avx512f") else 16
"""The lanes of a row: two registers on x86."""
ROWS = 8 if target.has("avx512f") else 6
"""Rows that fit the registers with their operands, and keep the multipliers busy."""
MULTIPLIES_BFLOAT16 = target.has("avx512bf16")


@primitive
def keep_rolled(typing: Any) -> Any:
    """Stops LLVM from unrolling the loop around it, which would spill a full tile's registers."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], True).attributes.add(
            "convergent"
        )

    return types.none(), generate


def _row(builder: Any, address: Any, stride: Any, row: int) -> Any:
    return builder.gep(address, [builder.mul(stride, I64(row))])


def _everywhere(context: Any, builder: Any, address: Any, vector: Vector) -> Any:
    return broadcast(context, builder, builder.load(address, align=1), vector.element, vector)


def _each_row(tile: Any, operands: tuple[Any, ...], emit: Any) -> Any:
    """A primitive that returns `tile`, with `emit(context, builder, row, *operands)` as rows."""
    return tile(*operands), lambda context, builder, signature, values: context.make_tuple(
        builder, tile, [emit(context, builder, row, *values) for row in range(tile.count)]
    )


@primitive
def zero_tile(typing: Any, rows: Any, lanes: Any) -> Any:
    vector = Vector(lanes.literal_value)
    tile = types.UniTuple(vector, rows.literal_value)
    return _each_row(tile, (rows, lanes), lambda *_: ir.Constant(vector.llvm, None))


def _write_rows(pointer: Pointer, tile: Any, accumulate: bool) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, stride, rows = values
        for row in range(tile.count):
            place, value = _row(builder, address, stride, row), builder.extract_value(rows, row)
            if accumulate:
                value = builder.fadd(value, emit_load(builder, place, pointer, value.type.count))
            emit_store(builder, place, pointer, value)

    return types.none(pointer, types.int64, tile), generate


@primitive
def store_tile(typing: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    return _write_rows(pointer, tile, accumulate=False)


@primitive
def add_tile(typing: Any, pointer: Any, stride: Any, tile: Any) -> Any:
    """Add the tile to what memory holds."""
    return _write_rows(pointer, tile, accumulate=True)


class _BFloat16(ir.Type):
    """llvmlite has no name for this type of LLVM's."""

    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT16_REGISTER = ir.VectorType(_BFloat16(), 32)


def _add_bfloat16_pairs(builder: Any, sums: Any, a: Any, b: Any) -> Any:
    halves = []
    for lanes in (range(16), range(16, 32)):
        total, *pairs = (shuffle(builder, value, value, lanes) for value in (sums, a, b))
        pairs = [builder.bitcast(value, _BFLOAT16_REGISTER) for value in pairs]
        name = "llvm.x86.avx512bf16.dpbf16ps.512"
        halves.append(codec.call(builder, name, total.type, total, *pairs))
    return shuffle(builder, halves[0], halves[1], range(32))


@primitive
def add_outer(typing: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """`tile[row] + column[row * stride] * vector`, for a float32 `column`.

    With `MULTIPLIES_BFLOAT16`, both may be int32: pairs of bfloat16, which make two steps at once.
    """

    def emit(context: Any, builder: Any, row: int, *values: Any) -> Any:
        sums, address, stride, factor = values
        number = _everywhere(context, builder, _row(builder, address, stride, row), vector)
        previous = builder.extract_value(sums, row)
        if vector.element == types.int32:
            return _add_bfloat16_pairs(builder, previous, number, factor)
        return codec.elementwise(builder, "fmuladd", number, factor, previous)

    return _each_row(tile, (tile, column, types.int64, vector), emit)


@primitive
def as_operands(typing: Any, pointer: Any, together: Any) -> Any:
    """For `add_outer`: float32 memory as it is, or as pairs of bfloat16 if `together` is 2."""
    viewed = Pointer(torch.int32) if together.literal_value == 2 else pointer
    return viewed(pointer, together), lambda context, builder, signature, values: builder.bitcast(
        values[0], context.get_value_type(viewed)
    )


@primitive
def add_products(typing: Any, tile: Any, matrix: Any, stride: Any, vector: Any) -> Any:
    """`tile[row] + load(matrix + row * stride) * vector`."""

    def emit(context: Any, builder: Any, row: int, *values: Any) -> Any:
        sums, address, stride, factor = values
        numbers = emit_load(builder, _row(builder, address, stride, row), matrix, vector.lanes)
        previous = builder.extract_value(sums, row)
        return codec.elementwise(builder, "fmuladd", numbers, factor, previous)

    return _each_row(tile, (tile, matrix, types.int64, vector), emit)


@primitive
def sum_rows(typing: Any, tile: Any) -> Any:
    """The sums of four rows, as one vector."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = [builder.extract_value(values[0], row) for row in range(4)]
        rows = [emit_fold(builder, row, 8, builder.fadd) for row in rows]
        # Adding neighbours within groups of four lanes is one instruction on x86 and Arm.
        evens = [0, 2, 8, 10, 4, 6, 12, 14]

        def add_neighbours(a: Any, b: Any) -> Any:
            odds = [lane + 1 for lane in evens]
            return builder.fadd(shuffle(builder, a, b, evens), shuffle(builder, a, b, odds))

        sums = add_neighbours(add_neighbours(*rows[:2]), add_neighbours(*rows[2:]))
        return emit_fold(builder, sums, 4, builder.fadd)

    return Vector(4)(tile), generate


@primitive
def load_unordered(typing: Any, pointer: Any, lanes: Any) -> Any:
    """As `load`, in the order that is cheapest to widen: bfloat16's even elements come first."""
    vector = loaded(pointer, lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if pointer.stored != torch.bfloat16:
            return emit_load(builder, values[0], pointer, vector.lanes)
        both = emit_load(builder, values[0], Pointer(torch.int32), vector.lanes // 2)
        even, odd = codec.split_bfloat16_pairs(builder, both)
        return shuffle(builder, even, odd, range(vector.lanes))

    return vector(pointer, lanes), generate


@primitive
def unordered(typing: Any, pointer: Any, vector: Any) -> Any:
    """Put the lanes in the order that `load_unordered(pointer)` gives."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if pointer.stored != torch.bfloat16:
            return values[1]
        even, odd = emit_deinterleave(builder, values[1])
        return shuffle(builder, even, odd, range(vector.lanes))

    return vector(pointer, vector), generate


@primitive
def in_order(typing: Any, pointer: Any, vector: Any) -> Any:
    """Undo the order that `load_unordered(pointer)` gives."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        value, half = values[1], vector.lanes // 2
        if pointer.stored != torch.bfloat16:
            return value
        halves = (shuffle(builder, value, value, range(i, i + half)) for i in (0, half))
        return emit_interleave(builder, *halves)

    return vector(pointer, vector), generate


@primitive
def integer_tile(typing: Any, column: Any, stride: Any, rows: Any, lanes: Any) -> Any:
    """Rows of int32, each filled with `column[row * stride]`."""
    vector = Vector(lanes.literal_value, types.int32)

    def emit(context: Any, builder: Any, row: int, address: Any, stride: Any, *_: Any) -> Any:
        return _everywhere(context, builder, _row(builder, address, stride, row), vector)

    tile = types.UniTuple(vector, rows.literal_value)
    return _each_row(tile, (column, types.int64, rows, lanes), emit)


def _dot_pairs(builder: Any, a: Any, b: Any) -> Any:
    """Each 32-bit lane holds two int16; multiply them pairwise and add the two products."""
    lanes = a.type.count
    if lanes > 8 and target.has("avx2") and not (lanes == 16 and target.has("avx512bw")):
        halves = (range(lanes // 2), range(lanes // 2, lanes))
        parts = [_dot_pairs(builder, *(shuffle(builder, v, v, h) for v in (a, b))) for h in halves]
        return shuffle(builder, parts[0], parts[1], range(lanes))
    result = a.type
    a, b = (builder.bitcast(value, ir.VectorType(I16, 2 * lanes)) for value in (a, b))
    if target.has("avx2"):
        name = "llvm.x86.avx2.pmadd.wd" if lanes == 8 else "llvm.x86.avx512.pmaddw.d.512"
        return codec.call(builder, name, result, a, b)
    products = builder.mul(*(builder.sext(value, codec.like(value, I32)) for value in (a, b)))
    return builder.add(*emit_deinterleave(builder, products))


@primitive
def add_integer_outer(typing: Any, tile: Any, column: Any, stride: Any, vector: Any) -> Any:
    """`add_outer` for two steps at once: each int32 of `column` and `vector` is two int16."""

    def emit(context: Any, builder: Any, row: int, *values: Any) -> Any:
        sums, address, stride, factor = values
        pair = _everywhere(context, builder, _row(builder, address, stride, row), vector)
        return builder.add(builder.extract_value(sums, row), _dot_pairs(builder, pair, factor))

    return _each_row(tile, (tile, column, types.int64, vector), emit)


@primitive
def add_scaled(typing: Any, tile: Any, integers: Any, column: Any, stride: Any, vector: Any) -> Any:
    """`tile[row] + integers[row] * column[row * stride] * vector`."""

    def emit(context: Any, builder: Any, row: int, *values: Any) -> Any:
        sums, counts, address, stride, factor = values
        number = _everywhere(context, builder, _row(builder, address, stride, row), vector)
        count = builder.sitofp(builder.extract_value(counts, row), vector.llvm)
        previous = builder.extract_value(sums, row)
        return codec.elementwise(builder, "fmuladd", count, builder.fmul(number, factor), previous)

    return _each_row(tile, (tile, integers, column, types.int64, vector), emit)
