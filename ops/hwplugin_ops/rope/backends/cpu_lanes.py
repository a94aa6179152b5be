"""Loads and stores of the CPU kernel that depend on the pairing and on the order of lanes."""

from typing import Any

import torch
from numba import types
from numba.core import cgutils

from hwplugin_ops.native import Pointer, codec, helper, load_pairs, store_pairs
from hwplugin_ops.native.memory import emit_load, emit_store
from hwplugin_ops.native.vector import Vector, primitive


@primitive
def load_run(typing: Any, pointer: Any, lanes: Any, split: Any) -> Any:
    """`lanes` consecutive elements. With `split`, the even ones come first."""
    count = lanes.literal_value

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if split.literal_value and pointer.stored == torch.bfloat16:
            words = emit_load(builder, values[0], Pointer(torch.int32), count // 2)
            even = builder.shl(words, codec.ints(words, 16))
            odd = builder.and_(words, codec.ints(words, -0x10000))
            return builder.bitcast(codec.shuffle(builder, even, odd, range(count)), result.llvm)
        run = emit_load(builder, values[0], pointer, count)
        if split.literal_value:
            return codec.shuffle(builder, run, run, [*range(0, count, 2), *range(1, count, 2)])
        return run

    result = Vector(count)
    return result(pointer, lanes, split), generate


@primitive
def store_run(typing: Any, pointer: Any, run: Any, split: Any) -> Any:
    """The reverse of `load_run`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, value, _ = values
        if not split.literal_value:
            emit_store(builder, address, pointer, value)
            return
        half = run.lanes // 2
        even, odd = (
            codec.round_bfloat16(
                builder, codec.shuffle(builder, value, value, range(start, start + half))
            )
            for start in (0, half)
        )
        low = builder.lshr(even, codec.ints(even, 16))
        high = builder.and_(odd, codec.ints(odd, -0x10000))
        emit_store(builder, address, Pointer(torch.int32), builder.or_(low, high))

    return types.none(pointer, run, split), generate


@primitive
def copy_elements(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        cgutils.raw_memcpy(builder, *values, target.stored.itemsize)

    return types.none(target, source, types.int64), generate


@helper
def load_members(x: Any, pair: int, half: int, neox: int, split: int, lanes: int) -> Any:
    """The first and the second members of `lanes` pairs of channels."""
    if neox:
        return load_run(x + pair, lanes, split), load_run(x + half + pair, lanes, split)
    return load_pairs(x + 2 * pair, lanes)


@helper
def store_members(x: Any, pair: int, half: int, a: Any, b: Any, neox: int, split: int) -> None:
    if neox:
        store_run(x + pair, a, split)
        store_run(x + half + pair, b, split)
    else:
        store_pairs(x + 2 * pair, a, b)
