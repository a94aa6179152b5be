"""The definition of the rotation: plain torch, float32 arithmetic, one rounding."""

from functools import partial

import torch
from einops import rearrange
from torch import Tensor

from hwplugin_ops.rope.backends.elementwise import bind_elementwise
from hwplugin_ops.rope.kernel import Kernel, Limits


def turn(x: Tensor, cos: Tensor, sin: Tensor, is_neox_style: bool) -> Tensor:
    """Each pair of channels (a, b) becomes (a cos - b sin, b cos + a sin)."""
    dtype = torch.promote_types(x.dtype, torch.float32)
    x, cos, sin = x.to(dtype), cos.to(dtype), sin.to(dtype)
    channels = "(member pair)" if is_neox_style else "(pair member)"
    a, b = rearrange(x, f"token head {channels} -> member token head pair", member=2).unbind()
    partners = torch.stack((-b, a), dim=-2 if is_neox_style else -1).flatten(-2)
    return x * cos + partners * sin


KERNELS = (
    Kernel(
        backend="reference",
        name="torch",
        limits=Limits(dtypes=None, differentiable=True),
        bind=partial(bind_elementwise, turn),
    ),
)
