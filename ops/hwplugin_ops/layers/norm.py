"""RMS normalisation, with or without the residual's addition."""

import math
from typing import Any

from torch import Tensor

from ..native import (
    Kernel,
    Pointer,
    fma,
    helper,
    load_first,
    share,
    splat,
    store_first,
    sum_lanes,
    threads_for,
    torch_op,
)
from ..native.rows import FLOATS, as_rows


@helper
def _sum_at(x: Pointer, residual: Pointer, has_residual: int, i: int, width: int) -> Any:
    values = load_first(x + i, width - i, 16)
    return values + load_first(residual + i, width - i, 16) if has_residual else values


@Kernel
def _normalize(
    thread: int,
    threads: int,
    x: Pointer,
    residual: Pointer,
    out: Pointer,
    total: Pointer,
    weight: Pointer,
    has_residual: int,
    rows: int,
    width: int,
    x_stride: int,
    residual_stride: int,
    epsilon: float,
    offset: float,
) -> None:
    first, last = share(rows, thread, threads)
    for row in range(first, last):
        source, added = x + row * x_stride, residual + row * residual_stride
        squares = splat(0.0, 16)
        for i in range(0, width, 16):
            values = _sum_at(source, added, has_residual, i, width)
            squares = fma(values, values, squares)
        factor = 1 / math.sqrt(sum_lanes(squares) / width + epsilon)
        for i in range(0, width, 16):
            values = _sum_at(source, added, has_residual, i, width)
            if has_residual:
                store_first(total + row * width + i, values, width - i)
            gain = load_first(weight + i, width - i, 16) + offset
            store_first(out + row * width + i, values * factor * gain, width - i)


def _run(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    dtype, width = x.dtype, x.shape[-1]
    if dtype not in FLOATS or weight.dtype not in FLOATS or weight.shape != (width,):
        raise ValueError(
            f"needs floats and a weight for each channel, got {dtype} {list(x.shape)} "
            f"and {weight.dtype} {list(weight.shape)}"
        )
    if residual is not None and (residual.shape != x.shape or residual.dtype != dtype):
        raise ValueError(f"needs a residual like x, got {residual.dtype} {list(residual.shape)}")
    (x, rows, stride), weight = as_rows(x), as_rows(weight)[0]
    added, _, added_stride = (x, rows, stride) if residual is None else as_rows(residual)
    out = x.new_empty(x.shape)
    total = out if residual is None else x.new_empty(x.shape)
    _normalize.specialize(dtype, dtype, dtype, dtype, weight.dtype)(
        threads_for(rows * width, 8192),
        *map(Tensor.data_ptr, (x, added, out, total, weight)),
        *(residual is not None, rows, width, stride, added_stride, epsilon, offset),
    )
    return out, total


@torch_op(fake=lambda x, *rest: x.new_empty(x.shape))
def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Normalise the last axis and multiply by `weight + offset`. Gemma's offset is 1."""
    return _run(x, None, weight, epsilon, offset)[0]


@torch_op(fake=lambda x, *rest: (x.new_empty(x.shape), x.new_empty(x.shape)))
def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    """The norm of `x + residual`, and that sum."""
    return _run(x, residual, weight, epsilon, offset)
