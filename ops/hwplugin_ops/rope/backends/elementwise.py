"""Makes a whole kernel of a function that only multiplies and adds."""

from collections.abc import Callable
from math import prod

import torch
from torch import Tensor

from hwplugin_ops.rope import rows
from hwplugin_ops.rope.call import Call, Rotated, Rotation

# (x [tokens, heads, width], cos [tokens, 1, width], sin, is_neox_style) -> rotated x
Turn = Callable[[Tensor, Tensor, Tensor, bool], Tensor]


def bind_elementwise(turn: Turn, call: Call, *examples: Tensor | None) -> Rotation:
    """Gather and widen the rows once, and give `turn` the rotary channels of query and key."""

    def rotation(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        cos, sin = _wide_rows(call, first, second)
        return (
            _rotate(turn, call, query, cos, sin),
            None if key is None else _rotate(turn, call, key, cos, sin),
        )

    return rotation


def _wide_rows(call: Call, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    spec = call.spec
    if call.form.rows_given:
        cos, sin = _row_for_each_token(call, first), _row_for_each_token(call, second)
    else:
        cos, sin = rows.gather(spec, first, second, call.multi_axis)
    return rows.widen(spec, cos), rows.widen(spec, -sin if spec.inverse else sin)


def _row_for_each_token(call: Call, values: Tensor) -> Tensor:
    count = prod(values.shape[:-1])
    values = values.reshape(count, 1, values.shape[-1])
    return values if count == call.tokens else values.repeat(call.tokens // count, 1, 1)


def _rotate(turn: Turn, call: Call, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    spec = call.spec
    heads = call.heads(x)
    rotary = heads.narrow(-1, spec.first_channel, spec.rotary_dim)
    by_token = rotary.reshape(call.tokens, heads.shape[-2], spec.rotary_dim)
    turned = turn(by_token, cos, sin, spec.is_neox_style).to(x.dtype).reshape(rotary.shape)
    if call.form.in_place:
        rotary.copy_(turned)
        return x
    if spec.rotary_dim < spec.head_size and spec.trailing:
        turned = torch.cat((heads[..., : spec.first_channel], turned), dim=-1)
    elif spec.rotary_dim < spec.head_size:
        turned = torch.cat((turned, heads[..., spec.rotary_dim :]), dim=-1)
    return turned.transpose(-3, -2) if call.form.heads_first else turned.reshape(x.shape)
