"""Loads and stores of the CPU kernel, which depend on the pairing and on the dtype."""

from typing import Any

import torch
from numba import types
from numba.core import cgutils

from hwplugin_ops.native import Pointer, codec
from hwplugin_ops.native.memory import emit_load, emit_store
from hwplugin_ops.native.vector import Vector, emit_deinterleave, emit_interleave, primitive

# Which channels make a pair, and in which order a block's pairs lie in the lanes.
NEIGHBOURS = 0
HALVES = 1
# Even pairs first, then odd ones: in bfloat16 that order needs no shuffle.
HALVES_SPLIT = 2

_WORDS = Pointer(torch.int32)


def _load_even_and_odd(builder: Any, address: Any, pointer: Pointer, lanes: int) -> list[Any]:
    if pointer.stored != torch.bfloat16:
        return emit_deinterleave(builder, emit_load(builder, address, pointer, 2 * lanes))
    return codec.split_bfloat16_pairs(builder, emit_load(builder, address, _WORDS, lanes))


def _store_even_and_odd(builder: Any, address: Any, pointer: Pointer, even: Any, odd: Any) -> None:
    if pointer.stored != torch.bfloat16:
        emit_store(builder, address, pointer, emit_interleave(builder, even, odd))
        return
    # Round to nearest with ties away from zero. That is as close as ties to even, in one
    # instruction instead of six, and rounding would otherwise be most of the kernel's time.
    # A NaN that came from bfloat16 or from arithmetic has no low bits that could carry.
    low, high = (
        builder.add(builder.bitcast(half, codec.like(half, codec.I32)), codec.ints(half, 0x8000))
        for half in (even, odd)
    )
    low = builder.lshr(low, codec.ints(low, 16))
    high = builder.and_(high, codec.ints(high, -0x10000))
    emit_store(builder, address, _WORDS, builder.or_(low, high))


def _load_run(builder: Any, address: Any, pointer: Pointer, order: int, lanes: int) -> Any:
    if order != HALVES_SPLIT:
        return emit_load(builder, address, pointer, lanes)
    even, odd = _load_even_and_odd(builder, address, pointer, lanes // 2)
    return codec.shuffle(builder, even, odd, range(lanes))


def _store_run(builder: Any, address: Any, pointer: Pointer, order: int, run: Any) -> None:
    if order != HALVES_SPLIT:
        emit_store(builder, address, pointer, run)
        return
    lanes = range(run.type.count)
    even, odd = lanes[: len(lanes) // 2], lanes[len(lanes) // 2 :]
    halves = (codec.shuffle(builder, run, run, half) for half in (even, odd))
    _store_even_and_odd(builder, address, pointer, *halves)


@primitive
def load_per_pair(typing: Any, pointer: Any, order: Any, lanes: Any) -> Any:
    """One value for each of `lanes` pairs."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _load_run(builder, values[0], pointer, order.literal_value, lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, order, lanes), generate


@primitive
def load_members(typing: Any, pointer: Any, pair: Any, half: Any, order: Any, lanes: Any) -> Any:
    """The first and the second members of `lanes` pairs, from number `pair` on."""
    count = lanes.literal_value
    result = types.UniTuple(Vector(count), 2)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first, second = _member_addresses(builder, values[:3], order.literal_value)
        if order.literal_value == NEIGHBOURS:
            members = _load_even_and_odd(builder, first, pointer, count)
        else:
            members = [
                _load_run(builder, address, pointer, order.literal_value, count)
                for address in (first, second)
            ]
        return context.make_tuple(builder, result, members)

    return result(pointer, types.int64, types.int64, order, lanes), generate


@primitive
def store_members(
    typing: Any, pointer: Any, pair: Any, half: Any, order: Any, a: Any, b: Any
) -> Any:
    """The reverse of `load_members`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        first, second = _member_addresses(builder, values[:3], order.literal_value)
        if order.literal_value == NEIGHBOURS:
            _store_even_and_odd(builder, first, pointer, *values[4:])
        else:
            _store_run(builder, first, pointer, order.literal_value, values[4])
            _store_run(builder, second, pointer, order.literal_value, values[5])

    return types.none(pointer, types.int64, types.int64, order, a, b), generate


def _member_addresses(builder: Any, place: Any, order: int) -> tuple[Any, Any]:
    head, pair, half = place
    if order == NEIGHBOURS:
        return builder.gep(head, [builder.add(pair, pair)]), None
    return builder.gep(head, [pair]), builder.gep(head, [builder.add(pair, half)])


@primitive
def pair_numbers(typing: Any, order: Any, lanes: Any) -> Any:
    """Which pair of a block each lane holds."""
    vector, numbers = Vector(lanes.literal_value), list(range(lanes.literal_value))
    if order.literal_value == HALVES_SPLIT:
        numbers = numbers[::2] + numbers[1::2]
    return vector(order, lanes), lambda *_: vector.llvm(numbers)


@primitive
def copy_elements(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.raw_memcpy(builder, *values, target.stored.itemsize)

    return types.none(target, source, types.int64), generate
