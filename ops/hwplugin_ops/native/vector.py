"""SIMD vectors of any width for numba. LLVM maps them onto the registers that the target has.

Vectors hold float32 (or int32, for bit fields) and support `+ - * /`, with a number on either side.
Lane counts are compile-time constants: a literal, a global or a kernel's `Constant`.
"""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from . import codec
from .codec import F32, I32, shuffle

helper = njit(
    forceinline=True,
    error_model="numpy",
    no_cpython_wrapper=True,
    no_cfunc_wrapper=True,
    _nrt=False,
)
"""Decorates a function that kernels call. It is inlined, and may neither allocate nor raise."""

primitive = intrinsic(prefer_literal=True)


class Vector(types.Type):
    def __init__(self, lanes: int, element: Any = types.float32) -> None:
        self.lanes, self.element = lanes, element
        self.llvm = ir.VectorType(F32 if element == types.float32 else I32, lanes)
        super().__init__(f"{element}x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def broadcast(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if isinstance(given, Vector):
        return value
    number = context.cast(builder, value, given, wanted.element)
    first = builder.insert_element(ir.Constant(wanted.llvm, None), number, I32(0))
    return shuffle(builder, first, first, [0] * wanted.lanes)


def _common(operands: Any) -> Vector | None:
    vectors = {operand for operand in operands if isinstance(operand, Vector)}
    fits = all(isinstance(operand, Vector | types.Number) for operand in operands)
    return vectors.pop() if fits and len(vectors) == 1 else None


def _lanewise(emit: Callable[..., Any]) -> Callable[..., Any]:
    """A code generator that hands `emit` its operands as vectors."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector = signature.return_type
        operands = zip(values, signature.args, strict=True)
        return emit(builder, *(broadcast(context, builder, *each, vector) for each in operands))

    return generate


def _define_operator(name: str, instruction: str) -> None:
    generate = _lanewise(lambda builder, a, b: getattr(builder, instruction)(a, b))
    for function in (getattr(operator, f"__{name}__"), getattr(operator, f"__i{name}__")):
        type_callable(function)(lambda context: lambda a, b: _common((a, b)))
        for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
            lower_builtin(function, *operands)(generate)


for _name, _instruction in {
    **{"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"},
    **{"and": "and_", "or": "or_", "lshift": "shl", "rshift": "ashr"},
}.items():
    _define_operator(_name, _instruction)
type_callable(operator.neg)(lambda context: lambda a: _common((a,)))
lower_builtin(operator.neg, Vector)(_lanewise(lambda builder, a: builder.fneg(a)))


def _apply(emit: Callable[..., Any], *operands: Any) -> Any:
    vector = _common(operands)
    return vector and (vector(*operands), _lanewise(emit))


def _emit(result: Any, operands: tuple[Any, ...], emit: Callable[..., Any]) -> Any:
    return result(*operands), lambda context, builder, signature, values: emit(builder, *values)


@primitive
def splat(typing: Any, number: Any, lanes: Any) -> Any:
    """A float32 vector with `number` in every lane."""
    vector = Vector(lanes.literal_value)
    return vector(number, lanes), lambda context, builder, signature, values: broadcast(
        context, builder, values[0], number, vector
    )


@primitive
def lane_numbers(typing: Any, lanes: Any) -> Any:
    """0.0, 1.0, 2.0, ..."""
    vector = Vector(lanes.literal_value)
    return _emit(vector, (lanes,), lambda *_: ir.Constant(vector.llvm, list(range(vector.lanes))))


@primitive
def fma(typing: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, fused where the target can."""
    return _apply(lambda builder, *values: codec.elementwise(builder, "fmuladd", *values), a, b, c)


@primitive
def where_less(typing: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
    """`then if a < b else otherwise`, lane by lane."""

    def emit(builder: Any, a: Any, b: Any, then: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", a, b), then, otherwise)

    return _apply(emit, a, b, then, otherwise)


@primitive
def reinterpret(typing: Any, value: Any) -> Any:
    """The bits of a float32 vector as int32, or the reverse."""
    vector = Vector(value.lanes, types.int32 if value.element == types.float32 else types.float32)
    return _emit(vector, (value,), lambda builder, bits: builder.bitcast(bits, vector.llvm))


def emit_fold(builder: Any, value: Any, lanes: int, combine: Callable[..., Any]) -> Any:
    """Combine the halves of a vector until `lanes` are left."""
    while (count := value.type.count) > lanes:
        halves = (range(count // 2), range(count // 2, count))
        value = combine(*(shuffle(builder, value, value, half) for half in halves))
    return value


def _reduce(vector: Vector, combine: Callable[..., Any]) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        folded = emit_fold(builder, value, 1, lambda a, b: combine(builder, a, b))
        return builder.extract_element(folded, I32(0))

    return _emit(types.float32, (vector,), emit)


@primitive
def sum_lanes(typing: Any, vector: Any) -> Any:
    return _reduce(vector, lambda builder, a, b: builder.fadd(a, b))


@primitive
def max_lanes(typing: Any, vector: Any) -> Any:
    return _reduce(
        vector, lambda builder, a, b: builder.select(builder.fcmp_ordered("<", a, b), b, a)
    )


@primitive
def repeat(typing: Any, vector: Any, times: Any) -> Any:
    """The whole vector, several times in a row."""
    lanes = list(range(vector.lanes)) * times.literal_value
    return _emit(
        Vector(len(lanes)), (vector, times), lambda builder, v, _: shuffle(builder, v, v, lanes)
    )


def emit_interleave(builder: Any, even: Any, odd: Any) -> Any:
    lanes = even.type.count
    return shuffle(builder, even, odd, (i // 2 + i % 2 * lanes for i in range(2 * lanes)))


def emit_deinterleave(builder: Any, value: Any) -> list[Any]:
    return [shuffle(builder, value, value, range(first, value.type.count, 2)) for first in (0, 1)]


@helper
def maximum(a: Any, b: Any) -> Any:
    return where_less(a, b, b, a)


@helper
def exp(x: Any) -> Any:
    """e**x to float32's precision; 0 below -87, and no more than e**88."""
    bounded = where_less(88.0, x, 88.0, x)
    # x = n ln 2 + r. The constant rounds n, and leaves 2**n's exponent field in the low bits.
    shifted = fma(bounded, 1.4426950408889634, 12583039.0)
    n = shifted - 12583039.0
    r = fma(n, 2.12194440e-4, fma(n, -0.693359375, bounded))
    series = fma(fma(fma(r, 1 / 720, 1 / 120), r, 1 / 24), r, 1 / 6)
    series = fma(fma(fma(series, r, 0.5), r, 1.0), r, 1.0)
    return where_less(x, -87.0, 0.0, series * reinterpret(reinterpret(shifted) << 23))
