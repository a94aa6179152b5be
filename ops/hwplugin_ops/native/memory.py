"""Typed pointers for kernels. `pointer + n` moves by elements, `pointer[i]` is one element.

Floats, int8 and int16 are read as float32, and rounded to nearest even when written.
Nothing checks bounds.
"""

import operator
from typing import TYPE_CHECKING, Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from . import codec
from .codec import I8, I32, I64, STORED
from .vector import Vector, broadcast, primitive


class Pointer(types.Type):
    """Annotates a kernel's parameter that is passed as `tensor.data_ptr()`."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.stored = dtype
        self.holds_indices = dtype in (torch.int32, torch.int64)
        super().__init__(f"{dtype}*")

    if TYPE_CHECKING:

        def __add__(self, elements: int) -> "Pointer": ...


@register_model(Pointer)
class _PointerModel(models.PrimitiveModel):
    def __init__(self, manager: Any, pointer: Pointer) -> None:
        super().__init__(manager, pointer, STORED[pointer.stored].as_pointer())


def _as_vector(builder: Any, address: Any, pointer: Pointer, lanes: int) -> Any:
    return builder.bitcast(address, ir.VectorType(STORED[pointer.stored], lanes).as_pointer())


def emit_load(builder: Any, address: Any, pointer: Pointer, lanes: int) -> Any:
    raw = builder.load(_as_vector(builder, address, pointer, lanes), align=1)
    return codec.widen(builder, raw, pointer.stored)


def emit_store(builder: Any, address: Any, pointer: Pointer, value: Any) -> None:
    raw = codec.narrow(builder, value, pointer.stored)
    builder.store(raw, _as_vector(builder, address, pointer, value.type.count), align=1)


def _offset(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.gep(
        values[0], [context.cast(builder, values[1], signature.args[1], types.int64)]
    )


def _indexes(pointer: Any, index: Any) -> bool:
    return isinstance(pointer, Pointer) and isinstance(index, types.Integer)


for _add in (operator.add, operator.iadd):
    type_callable(_add)(lambda context: lambda a, b: a if _indexes(a, b) else None)
    lower_builtin(_add, Pointer, types.Integer)(_offset)


@type_callable(operator.getitem)
def _type_getitem(context: Any) -> Any:
    def typer(pointer: Any, index: Any) -> Any:
        if _indexes(pointer, index):
            return types.int64 if pointer.holds_indices else types.float32

    return typer


@lower_builtin(operator.getitem, Pointer, types.Integer)
def _getitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, address = signature.args[0], _offset(context, builder, signature, values)
    element = builder.extract_element(emit_load(builder, address, pointer, 1), I32(0))
    return builder.sext(element, I64) if pointer.holds_indices else element


@type_callable(operator.setitem)
def _type_setitem(context: Any) -> Any:
    return lambda pointer, index, value: types.none if _indexes(pointer, index) else None


@lower_builtin(operator.setitem, Pointer, types.Integer, types.Number)
def _setitem(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    pointer, _, given = signature.args
    address = _offset(context, builder, signature, values)
    if pointer.holds_indices:
        index = context.cast(builder, values[2], given, types.int64)
        builder.store(builder.trunc(index, STORED[pointer.stored]), address)
    else:
        value = broadcast(context, builder, values[2], given, Vector(1))
        emit_store(builder, address, pointer, value)
    return context.get_dummy_value()


def loaded(pointer: Pointer, lanes: Any) -> Vector:
    return Vector(lanes.literal_value, types.int32 if pointer.holds_indices else types.float32)


@primitive
def load(typing: Any, pointer: Any, lanes: Any) -> Any:
    vector = loaded(pointer, lanes)
    return vector(pointer, lanes), lambda context, builder, signature, values: emit_load(
        builder, values[0], pointer, vector.lanes
    )


@primitive
def store(typing: Any, pointer: Any, vector: Any) -> Any:
    return types.none(pointer, vector), lambda context, builder, signature, values: emit_store(
        builder, values[0], pointer, values[1]
    )


def _spare(builder: Any, pointer: Pointer, lanes: int) -> Any:
    return cgutils.alloca_once(builder, STORED[pointer.stored], size=lanes)


def emit_readable(builder: Any, address: Any, pointer: Pointer, count: Any, lanes: int) -> Any:
    """`address` if it has `lanes` elements, else that of a copy of `count` padded with zeros."""
    size, spare = pointer.stored.itemsize, _spare(builder, pointer, lanes)
    is_tail, start = builder.icmp_signed("<", count, I64(lanes)), builder.block
    with builder.if_then(is_tail, likely=False):
        cgutils.memset(builder, spare, I64(lanes * size), 0)
        cgutils.raw_memcpy(builder, spare, address, count, size)
        copied = builder.block
    readable = builder.phi(address.type)
    readable.add_incoming(address, start)
    readable.add_incoming(spare, copied)
    return readable


@primitive
def load_first(typing: Any, pointer: Any, count: Any, lanes: Any) -> Any:
    """As `load`, but reads at most `count` (> 0) elements. The other lanes are zero."""
    vector = loaded(pointer, lanes)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        address = emit_readable(builder, values[0], pointer, values[1], vector.lanes)
        return emit_load(builder, address, pointer, vector.lanes)

    return vector(pointer, types.int64, lanes), generate


@primitive
def padded(typing: Any, pointer: Any, count: Any, lanes: Any) -> Any:
    """A pointer from which any load of `lanes` elements behaves as `load_first` does."""
    return pointer(
        pointer, types.int64, lanes
    ), lambda context, builder, signature, values: emit_readable(
        builder, values[0], pointer, values[1], lanes.literal_value
    )


@primitive
def store_first(typing: Any, pointer: Any, vector: Any, count: Any) -> Any:
    """As `store`, but writes at most `count` (> 0) elements."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, value, count = values
        spare = _spare(builder, pointer, vector.lanes)
        is_tail = builder.icmp_signed("<", count, I64(vector.lanes))
        emit_store(builder, builder.select(is_tail, spare, address), pointer, value)
        with builder.if_then(is_tail, likely=False):
            cgutils.raw_memcpy(builder, address, spare, count, pointer.stored.itemsize)

    return types.none(pointer, vector, types.int64), generate


@primitive
def rounded_as(typing: Any, pointer: Any, vector: Any) -> Any:
    """What storing `vector` through `pointer` and loading it again would give."""
    return vector(pointer, vector), lambda context, builder, signature, values: codec.widen(
        builder, codec.narrow(builder, values[1], pointer.stored), pointer.stored
    )


@primitive
def prefetch(typing: Any, pointer: Any) -> Any:
    """Ask for a cache line that will be read soon. Any address is safe."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(values[0], I8.as_pointer())
        codec.call(builder, "llvm.prefetch.p0", ir.VoidType(), address, I32(0), I32(3), I32(1))

    return types.none(pointer), generate


@primitive
def per_cache_line(typing: Any, pointer: Any) -> Any:
    return types.int64(pointer), lambda *_: I64(64 // pointer.stored.itemsize)


def _view(dtype: torch.dtype) -> Any:
    viewed = Pointer(dtype)

    def view(typing: Any, pointer: Any) -> Any:
        return viewed(pointer), lambda context, builder, signature, values: builder.bitcast(
            values[0], context.get_value_type(viewed)
        )

    return primitive(view)


# The same address with another element type.
as_float32, as_float16 = _view(torch.float32), _view(torch.float16)
as_bfloat16 = _view(torch.bfloat16)
as_int16, as_int32, as_int64 = _view(torch.int16), _view(torch.int32), _view(torch.int64)


@primitive
def stack_floats(typing: Any, count: Any) -> Any:
    """Uninitialised float32 memory on the thread's stack, for a constant and small `count`."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        with builder.goto_entry_block():
            memory = builder.alloca(codec.F32, size=count.literal_value)
        memory.align = 64
        return memory

    return Pointer(torch.float32)(count), generate
