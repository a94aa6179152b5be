"""Multi-head latent attention (DeepSeek), on the compressed cache.

vLLM's layer folds the up-projections into the query and the result for tokens that it is told
are decodes. We tell it that of every token, so prompts need no path of their own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata, MLAAttentionImpl

from hwplugin_ops.attention import AttentionSpec, PagedBatch, kernel_for, round_up
from vllm_hwplugin.serving.attention import BatchBuilder, PagedBackend


@dataclass
class LatentStep:
    """The names are those that vLLM's layer reads."""

    decode: PagedBatch
    num_actual_tokens: int
    num_decode_tokens: int
    num_decodes: int
    num_prefills: int = 0


class LatentBuilder(BatchBuilder):
    def build(  # type: ignore[override]
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> LatentStep:
        batch = super().build(common_prefix_len, common_attn_metadata)
        tokens = common_attn_metadata.num_actual_tokens
        if self.buckets:
            tokens = round_up(tokens, self.buckets.tokens)
        return LatentStep(batch, tokens, tokens, common_attn_metadata.num_reqs)


class LatentAttention(MLAAttentionImpl):
    is_causal = True

    def __init__(
        self,
        *,
        num_heads: int,
        head_size: int,
        scale: float,
        sliding_window: int | None,
        kv_lora_rank: int,
        **dimensions_that_the_layer_handles: Any,
    ) -> None:
        self.num_heads, self.head_size, self.scale = num_heads, head_size, scale
        self.spec = AttentionSpec(
            head_size, kv_lora_rank, scale, window=sliding_window, latent=True
        )
        self.attend = kernel_for(current_platform.device_type)
        self.new_keys: torch.Tensor | None = None

    def do_kv_cache_update(self, latent: torch.Tensor, rotated: torch.Tensor, *unused: Any) -> None:
        """Keep the keys for `forward_mqa`, which comes next and stores them as it attends."""
        self.new_keys = torch.cat([latent[:, None], rotated], dim=-1)

    def forward_mqa(
        self,
        q: tuple[torch.Tensor, torch.Tensor],
        kv_c_and_k_pe_cache: torch.Tensor,
        attn_metadata: LatentStep,
        layer: Any,
    ) -> tuple[torch.Tensor, None]:
        query, keys, self.new_keys = torch.cat(q, dim=-1), self.new_keys, None
        output = query.new_empty(*query.shape[:2], self.spec.value_size)
        # The layer passes an int8 cache as float8, and drops the axis of the one key head.
        cache = layer.kv_cache[:, None]
        self.attend(self.spec, query, keys, None, cache, attn_metadata.decode, output)
        return output, None


class LatentBackend(PagedBackend):
    @staticmethod
    def get_impl_cls() -> type:
        return LatentAttention

    @staticmethod
    def get_builder_cls() -> type:
        return LatentBuilder

    @classmethod
    def is_mla(cls) -> bool:
        return True


class NoSeparatePrefill:
    """vLLM's layer builds a prefill back end whether or not it has a use for one."""

    def __init__(self, **dimensions: Any) -> None:
        pass

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"
