"""Describes a call by strides, for the kernels that read and write memory themselves."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from hwplugin_ops.rope.call import Call, Rotated, Rotation

ONE_SEQUENCE = 2**31 - 1


class Walk(NamedTuple):
    """Where the heads of a query or key lie, and those of its result. Strides count elements.

    Token t is token `t % sequence` of batch `t // sequence`.
    """

    heads: int = 0
    sequence: int = ONE_SEQUENCE
    batch_stride: int = 0
    token_stride: int = 0
    head_stride: int = 0
    out_batch_stride: int = 0
    out_token_stride: int = 0
    out_head_stride: int = 0


@dataclass(frozen=True)
class Layout:
    query: Walk
    key: Walk
    # The rows of the table, or the given rows, which then repeat.
    rows: int
    cos_stride: int
    sin_stride: int
    widened: bool = False
    num_axes: int = 1
    axis_stride: int = 0
    position_stride: int = 0


def bind_strided(
    bind_layout: Callable[[Call, Layout, Tensor, Tensor, Tensor], Rotation],
    call: Call,
    first: Tensor,
    second: Tensor,
    query: Tensor,
    key: Tensor | None,
) -> Rotation:
    """Bind a kernel to these strides. What strides cannot describe is copied on each call."""
    sources = _as_matrices(call, first, second)
    walks = _walk(call, query), Walk() if key is None else _walk(call, key)
    if sources is None:
        rotate = bind_strided(
            bind_layout, call, first.contiguous(), second.contiguous(), query, key
        )
        return lambda first, second, *rest: rotate(first.contiguous(), second.contiguous(), *rest)
    if walks[0] is None or walks[1] is None:
        rotate = bind_strided(bind_layout, call, first, second, *_packed(query, key))
        return _through_copies(rotate, call.form.in_place)

    if call.form.rows_given:
        cos, sin = sources
        widened = cos.shape[1] == call.spec.rotary_dim
        layout = Layout(walks[0], walks[1], len(cos), cos.stride(0), sin.stride(0), widened)
    else:
        positions, table = sources
        rows, stride = len(table), table.stride(0)
        axis_stride, position_stride = _strides(positions)
        layout = Layout(
            walks[0],
            walks[1],
            rows,
            stride,
            stride,
            False,
            len(positions),
            axis_stride,
            position_stride,
        )
    return bind_layout(call, layout, first, second, query)


def _view(x: Tensor, *shape: int) -> Tensor | None:
    try:
        return x.view(shape)
    except RuntimeError:
        return None


def _strides(x: Tensor) -> list[int]:
    return [stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True)]


def _as_matrices(call: Call, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor] | None:
    """Positions as `[axes, tokens]` and the table, or cos and sin as `[rows, width]`."""
    if call.form.rows_given:
        one, two = (_view(rows, -1, rows.shape[-1]) for rows in (first, second))
    else:
        one, two = _view(first, -1, call.tokens), second
    if one is None or two is None:
        return None
    packed = (one, two) if call.form.rows_given else (two,)
    return (one, two) if all(x.shape[1] == 1 or x.stride(1) == 1 for x in packed) else None


def _walk(call: Call, x: Tensor) -> Walk | None:
    if x.numel() == 0:
        return Walk()
    *token_dims, heads, head_size = call.heads(x).shape
    *batch_dims, sequence = [size for size in token_dims if size > 1] or [1]
    strides = []
    for tensor in (x, x if call.form.in_place else torch.empty_like(x)):
        view = _view(call.heads(tensor), prod(batch_dims), sequence, heads, head_size)
        if view is None or view.stride(3) != 1 or (call.form.in_place and _repeats(view)):
            return None
        strides += _strides(view)[:3]
    return Walk(heads, sequence if batch_dims else ONE_SEQUENCE, *strides)


def _repeats(x: Tensor) -> bool:
    return any(size > 1 and stride == 0 for size, stride in zip(x.shape, x.stride(), strict=True))


def _packed(query: Tensor, key: Tensor | None) -> Rotated:
    return query.contiguous(), None if key is None else key.contiguous()


def _through_copies(rotate: Rotation, in_place: bool) -> Rotation:
    def result(x: Tensor, rotated: Tensor) -> Tensor:
        return (x if in_place else torch.empty_like(x)).copy_(rotated)

    def rotation(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        new_query, new_key = rotate(first, second, *_packed(query, key))
        if key is None or new_key is None:
            return result(query, new_query), None
        return result(query, new_query), result(key, new_key)

    return rotation
