"""Our classes for vision towers, whose calls come with no positions."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.rotary_embedding import Llama4VisionRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from hwplugin_ops.rope import Rope, RopeSpec, RowsRope
from vllm_hwplugin.rope.layer import Rotated
from vllm_hwplugin.rope.override import Override, may_overwrite


def has_row_for_each_token(cos: Tensor, x: Tensor, seq_dim: int) -> bool:
    """Whether `cos` is `[seq, width]` or `[batch or 1, seq, width]` for `x`.

    Torch code would also broadcast other shapes, which our kernels do not.
    """
    if cos.dim() == 3:
        if x.dim() != 4 or (cos.shape[0] != 1 and cos.shape[0] != x.shape[0]):
            return False
    elif cos.dim() != 2 or x.dim() not in (3, 4):
        return False
    return cos.shape[-2] == x.shape[seq_dim]


class HwApplyRotaryEmb(Override, ApplyRotaryEmb):
    variant = "apply-rotary"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rope = RowsRope(is_neox_style=self.is_neox_style)

    def forward_oot(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not has_row_for_each_token(cos, x, seq_dim=-3):
            return self.forward_native(x, cos, sin)
        return self.rope.apply(cos, sin, x, None)[0]


class HwLlama4VisionRotaryEmbedding(Override, Llama4VisionRotaryEmbedding):
    """vLLM's table is complex, which Gaudi lacks. Ours holds the same numbers as cos and sin."""

    variant = "llama4-vision"

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool,
        dtype: torch.dtype,
    ) -> None:
        super().__init__(head_size, rotary_dim, max_position_embeddings, base, False, torch.float32)
        self.rope = Rope(RopeSpec(head_size, self.cos_sin_cache.shape[-1], is_neox_style=False))

    def _compute_cos_sin_cache(self) -> Tensor:
        with torch.device("cpu"):
            turns = super()._compute_cos_sin_cache().flatten(1)
        return torch.cat((turns.real, turns.imag), dim=-1).to(torch.empty(0).device)

    def forward_oot(self, query: Tensor, key: Tensor | None = None) -> Rotated:
        """Query and key are `[images, patches + 1, heads, head_size]`."""
        cos, sin = self.cos_sin_cache.chunk(2, dim=-1)
        apply_rows = self.rope.apply_rows_ if may_overwrite(query, key) else self.rope.apply_rows
        return apply_rows(cos, sin, query, key)
