"""LLVM code that widens stored elements to the type kernels compute in, and rounds them back."""

from typing import Any

import torch
from llvmlite import ir
from numba.core.cgutils import get_or_insert_function

from . import target

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
F32 = ir.FloatType()
STORED = {
    torch.float32: F32,
    torch.bfloat16: I16,
    torch.float16: I16,
    torch.int8: I8,
    torch.uint8: I8,
    torch.int16: I16,
    torch.int32: I32,
    torch.int64: I64,
}
# Without these instructions LLVM calls a runtime library that the process may not have.
_CONVERTS_HALF = target.IS_ARM or target.has("f16c")
_SIGN = -(1 << 31)


def like(value: Any, element: Any) -> Any:
    """The vector type with as many lanes as `value`."""
    return ir.VectorType(element, value.type.count)


def ints(value: Any, number: int) -> Any:
    return ir.Constant(like(value, I32), [number] * value.type.count)


def floats(value: Any, number: float) -> Any:
    return ir.Constant(like(value, F32), [number] * value.type.count)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Call an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(get_or_insert_function(builder.module, signature, name), arguments)


def elementwise(builder: Any, name: str, *vectors: Any) -> Any:
    vector = vectors[0].type
    return call(builder, f"llvm.{name}.v{vector.count}f32", vector, *vectors)


def shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(first, second, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def widen(builder: Any, raw: Any, dtype: torch.dtype) -> Any:
    """Stored elements as float32. int32 stays as it is, for kernels that unpack bit fields."""
    result = like(raw, F32)
    if dtype == torch.bfloat16:
        return builder.bitcast(
            builder.shl(builder.zext(raw, like(raw, I32)), ints(raw, 16)), result
        )
    if dtype == torch.float16:
        if _CONVERTS_HALF:
            return builder.fpext(builder.bitcast(raw, like(raw, ir.HalfType())), result)
        return _widen_half(builder, raw)
    if dtype in (torch.int8, torch.int16):
        return builder.sitofp(raw, result)
    if dtype == torch.uint8:
        return builder.uitofp(raw, result)
    return raw


def narrow(builder: Any, value: Any, dtype: torch.dtype) -> Any:
    """Round to nearest even. NaN stays NaN in floats; integers saturate."""
    if dtype == torch.bfloat16:
        return builder.trunc(
            builder.lshr(round_bfloat16(builder, value), ints(value, 16)), like(value, I16)
        )
    if dtype == torch.float16:
        if _CONVERTS_HALF:
            half = builder.fptrunc(value, like(value, ir.HalfType()))
            return builder.bitcast(half, like(value, I16))
        return _narrow_half(builder, value)
    if dtype in (torch.int8, torch.int16):
        for beyond, limit in (("<", torch.iinfo(dtype).min), (">", torch.iinfo(dtype).max)):
            bound = floats(value, limit)
            value = builder.select(builder.fcmp_ordered(beyond, value, bound), bound, value)
        # Adding 1.5 * 2**23 leaves the rounded integer in the low bits.
        shifted = builder.fadd(value, floats(value, 1.5 * 2**23))
        return builder.trunc(builder.bitcast(shifted, like(value, I32)), like(value, STORED[dtype]))
    return value


def split_bfloat16_pairs(builder: Any, both: Any) -> list[Any]:
    """The lower and the upper bfloat16 of 32-bit lanes, as float32."""
    halves = builder.shl(both, ints(both, 16)), builder.and_(both, ints(both, -0x10000))
    return [builder.bitcast(half, like(both, F32)) for half in halves]


def round_bfloat16(builder: Any, value: Any) -> Any:
    """32-bit lanes whose upper halves are `value` in bfloat16."""
    bits = builder.bitcast(value, like(value, I32))
    odd = builder.and_(builder.lshr(bits, ints(bits, 16)), ints(bits, 1))
    rounded = builder.add(builder.add(bits, ints(bits, 0x7FFF)), odd)
    # The carry could turn a NaN into zero or infinity; all ones is a NaN.
    return builder.or_(
        rounded, builder.sext(builder.fcmp_unordered("uno", value, value), bits.type)
    )


def _widen_half(builder: Any, raw: Any) -> Any:
    bits = builder.sext(raw, like(raw, I32))
    size = builder.and_(bits, ints(bits, 0x7FFF))
    shifted = builder.shl(size, ints(bits, 13))
    normal = builder.add(shifted, ints(bits, 112 << 23))
    subnormal = builder.fmul(builder.sitofp(size, like(raw, F32)), floats(raw, 2.0**-24))
    is_small = builder.icmp_signed("<", size, ints(bits, 0x400))
    is_finite = builder.icmp_signed("<", size, ints(bits, 0x7C00))
    finite = builder.select(is_small, builder.bitcast(subnormal, bits.type), normal)
    result = builder.select(is_finite, finite, builder.or_(shifted, ints(bits, 0xFF << 23)))
    signed = builder.or_(result, builder.and_(bits, ints(bits, _SIGN)))
    return builder.bitcast(signed, like(raw, F32))


def _narrow_half(builder: Any, value: Any) -> Any:
    bits = builder.bitcast(value, like(value, I32))
    size = builder.and_(bits, ints(bits, ~_SIGN))

    def below(limit: int) -> Any:
        return builder.icmp_signed("<", size, ints(bits, limit))

    odd = builder.and_(builder.lshr(size, ints(bits, 13)), ints(bits, 1))
    normal = builder.add(builder.add(size, ints(bits, 0xFFF - (112 << 23))), odd)
    normal = builder.lshr(normal, ints(bits, 13))
    # Floats next to 0.5 are 2**-24 apart, as float16's subnormals are.
    subnormal = builder.fadd(builder.bitcast(size, value.type), floats(value, 0.5))
    subnormal = builder.sub(builder.bitcast(subnormal, bits.type), ints(bits, 126 << 23))
    special = builder.select(below((0xFF << 23) + 1), ints(bits, 0x7C00), ints(bits, 0x7E00))
    finite = builder.select(below(113 << 23), subnormal, normal)
    result = builder.select(below(143 << 23), finite, special)
    sign = builder.and_(builder.lshr(bits, ints(bits, 16)), ints(bits, 0x8000))
    return builder.trunc(builder.or_(result, sign), like(value, I16))
