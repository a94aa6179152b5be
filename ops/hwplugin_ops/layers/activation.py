"""The activation of a gated MLP."""

import math

from torch import Tensor

from ..native import (
    Kernel,
    Pointer,
    exp,
    fma,
    load_first,
    share,
    store_first,
    threads_for,
    torch_op,
)
from ..native.rows import FLOATS, as_rows

# Both are g * sigmoid(a g + b g**3), with these a and b.
_GELU = 2 * math.sqrt(2 / math.pi)
_SLOPES = {"silu": (1.0, 0.0), "gelu_tanh": (_GELU, 0.044715 * _GELU)}


@Kernel
def _activate(
    thread: int,
    threads: int,
    x: Pointer,
    out: Pointer,
    rows: int,
    width: int,
    stride: int,
    linear: float,
    cubic: float,
) -> None:
    first, last = share(rows, thread, threads)
    for row in range(first, last):
        for i in range(0, width, 16):
            gate = load_first(x + row * stride + i, width - i, 16)
            up = load_first(x + row * stride + width + i, width - i, 16)
            gate /= exp(gate * fma(gate * -cubic, gate, -linear)) + 1.0
            store_first(out + row * width + i, gate * up, width - i)


@torch_op(fake=lambda x, activation: x.new_empty((*x.shape[:-1], x.shape[-1] // 2)))
def gated_activation(x: Tensor, activation: str) -> Tensor:
    """`activation(gate) * up` for `x = cat([gate, up], -1)`, with "silu" or "gelu_tanh"."""
    width, is_odd = divmod(x.shape[-1], 2)
    if is_odd or x.dtype not in FLOATS or activation not in _SLOPES:
        raise ValueError(f"cannot apply a gated {activation} to {x.dtype} {list(x.shape)}")
    x, rows, stride = as_rows(x)
    out = x.new_empty((*x.shape[:-1], width))
    _activate.specialize(x.dtype, x.dtype)(
        threads_for(rows * width, 4096),
        *(x.data_ptr(), out.data_ptr(), rows, width, stride, *_SLOPES[activation]),
    )
    return out
