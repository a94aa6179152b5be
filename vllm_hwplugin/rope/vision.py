"""Our classes for vision towers, whose calls come with no positions."""

from typing import Any

import torch
from torch import Size, Tensor
from vllm.model_executor.layers.rotary_embedding import Llama4VisionRotaryEmbedding
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

from hwplugin_ops.rope import Rope, RopeSpec, RowsRope
from vllm_hwplugin.rope.layer import Rotated
from vllm_hwplugin.rope.override import Override, may_overwrite


def has_row_for_each_token(rows: Size, heads: Size, seq_dim: int) -> bool:
    """Whether `rows` is `[seq, width]` or `[batch or 1, seq, width]` for a query shaped `heads`.

    Torch code would also broadcast other shapes, which our kernels do not.
    """
    if len(rows) == 3:
        has_batch = len(heads) == 4 and (rows[0] == 1 or rows[0] == heads[0])
        return has_batch and rows[1] == heads[seq_dim]
    return len(rows) == 2 and len(heads) in (3, 4) and rows[0] == heads[seq_dim]


class HwApplyRotaryEmb(Override, ApplyRotaryEmb):
    variant = "apply-rotary"

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rope = RowsRope(is_neox_style=self.is_neox_style)

    def forward_oot(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        if not has_row_for_each_token(cos.shape, x.shape, seq_dim=-3):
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
        for name, rows in zip(("cos", "sin"), self.cos_sin_cache.chunk(2, dim=-1), strict=True):
            self.register_buffer(name, rows, persistent=False)

    def _compute_cos_sin_cache(self) -> Tensor:
        with torch.device("cpu"):
            turns = super()._compute_cos_sin_cache().flatten(1)
        return torch.cat((turns.real, turns.imag), dim=-1).to(torch.empty(0).device)

    def forward_oot(self, query: Tensor, key: Tensor | None = None) -> Rotated:
        """Query and key are `[images, patches + 1, heads, head_size]`."""
        cos, sin = self._buffers["cos"], self._buffers["sin"]
        apply_rows = self.rope.apply_rows_ if may_overwrite(query, key) else self.rope.apply_rows
        return apply_rows(cos, sin, query, key)
