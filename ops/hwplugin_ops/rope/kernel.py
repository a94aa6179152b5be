"""The contract of a back end: its kernels, and the calls that each of them accepts."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hwplugin_ops.rope.call import Call, Rotation
from hwplugin_ops.rope.spec import RopeSpec

COMMON_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True)
class Request:
    """All that the choice of a kernel depends on. The token count is no part of it."""

    spec: RopeSpec
    device: str
    dtype: torch.dtype
    table_dtype: torch.dtype
    rows_given: bool = False
    has_key: bool = True
    heads: int = 1
    needs_grad: bool = False


@dataclass(frozen=True)
class Limits:
    """What a kernel accepts. `None` means anything."""

    devices: tuple[str, ...] | None = None
    chips: tuple[str, ...] | None = None
    dtypes: tuple[torch.dtype, ...] | None = COMMON_DTYPES
    gptj_style: bool = True
    rotary_dims: range | None = None
    max_heads: int | None = None
    # The head size and the rotary width must both be a multiple of this many bytes.
    alignment: int = 1
    # The MRoPE axis maps that it knows.
    axes: tuple[tuple[int, ...], ...] | None = None
    # False for a kernel that only knows vLLM's plain call: positions, query, key and a table of
    # their dtype, leading channels, forwards.
    general: bool = True
    differentiable: bool = False

    def refusal(self, request: Request, chip: str) -> str | None:
        """Why the request is outside these limits, or None if it is inside."""
        spec = request.spec
        if self.chips is not None and chip not in self.chips:
            return f"needs chip {' or '.join(self.chips)}, got {chip}"
        for dtype in (request.dtype, request.table_dtype):
            if self.dtypes is not None and dtype not in self.dtypes:
                return f"does not take {dtype}"
        if not (spec.is_neox_style or self.gptj_style):
            return "has no GPT-J pairing"
        if self.rotary_dims is not None and spec.rotary_dim not in self.rotary_dims:
            low, high = self.rotary_dims[0], self.rotary_dims[-1]
            return f"needs a rotary width from {low} to {high}, got {spec.rotary_dim}"
        if self.max_heads is not None and request.heads > self.max_heads:
            return f"takes at most {self.max_heads} heads, got {request.heads}"
        multiple = max(1, self.alignment // request.dtype.itemsize)
        if spec.head_size % multiple or spec.rotary_dim % multiple:
            return (
                f"needs a head size and rotary width that are multiples of {multiple}, "
                f"got {spec.head_size} and {spec.rotary_dim}"
            )
        if self.axes is not None and spec.axes is not None and spec.axes not in self.axes:
            return "does not know these MRoPE sections"
        if request.needs_grad and not self.differentiable:
            return "computes no gradients"
        return None if self.general else _unusual_part(request)


def _unusual_part(request: Request) -> str | None:
    spec = request.spec
    parts = {
        "gathered cos and sin": request.rows_given,
        "a query without a key": not request.has_key,
        f"a {request.table_dtype} table for {request.dtype}": request.table_dtype != request.dtype,
        "trailing channels": spec.first_channel > 0,
        "the inverse rotation": spec.inverse,
        "negative positions": spec.signed_positions,
    }
    return next((f"does not take {part}" for part, present in parts.items() if present), None)


@dataclass(frozen=True)
class Kernel:
    backend: str
    name: str
    limits: Limits
    # Prepares the rotation for all tensors that have the shapes, strides and dtypes of these.
    bind: Callable[[Call, Tensor, Tensor, Tensor, Tensor | None], Rotation]
    # Imports what the kernel needs and names the chip. It raises if the kernel cannot run here.
    load: Callable[[], str] = lambda: "any chip"
    # Whether torch.compile may look inside. If not, the graph calls it as one operator.
    traceable: bool = True
