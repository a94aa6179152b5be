"""vLLM's attention interface, on the paged attention of hwplugin_ops."""

from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.platforms import current_platform
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
)
from vllm.v1.kv_cache_interface import KVCacheLayout, KVQuantMode

from hwplugin_ops.attention import SCALE_BYTES, AttentionSpec, PagedBatch, kernel_for
from vllm_hwplugin.serving.buckets import buckets_for
from vllm_hwplugin.serving.refusals import KV_CACHE_DTYPES, refuse


class BatchBuilder(AttentionMetadataBuilder):
    """Describes a step to its attention layers. The runner's tensors are all on the host."""

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.buckets = buckets_for(vllm_config)
        layers = [vllm_config.compilation_config.static_forward_context[n] for n in layer_names]
        self.is_encoder = not layers[0].impl.is_causal
        if self.is_encoder:
            # vLLM gives an encoder no cache. With one that lasts for a call, it needs no
            # kernel of its own.
            scratch = self._scratch_cache()
            for layer in layers:
                layer.kv_cache = scratch

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> PagedBatch:
        step = common_attn_metadata
        query_start, seq_lens = step.query_start_loc_cpu.numpy(), step.seq_lens.numpy()
        if self.is_encoder:
            table, slots = self._scratch_places(seq_lens)
        else:
            table, slots = step.block_table_tensor.numpy(), step.slot_mapping.numpy()
        return PagedBatch(query_start, seq_lens, table, slots, self.buckets)

    def _scratch_cache(self) -> torch.Tensor:
        page, scheduler = self.kv_cache_spec, self.vllm_config.scheduler_config
        blocks = 1 + scheduler.max_num_batched_tokens // page.block_size + scheduler.max_num_seqs
        return torch.zeros(
            (blocks, page.num_kv_heads, page.block_size, 2 * page.head_size),
            dtype=self.vllm_config.model_config.dtype,
            device=current_platform.device_type,
        )

    def _scratch_places(self, seq_lens: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Each sequence takes the next free blocks."""
        block_size = self.kv_cache_spec.block_size
        blocks = -(-seq_lens // block_size)
        first_block = 1 + np.cumsum(blocks) - blocks
        columns = np.arange(blocks.max())
        table = np.where(columns < blocks[:, None], first_block[:, None] + columns, 0)
        shift = first_block * block_size - (np.cumsum(seq_lens) - seq_lens)
        return table.astype(np.int32), np.arange(seq_lens.sum()) + np.repeat(shift, seq_lens)


class PagedAttention(AttentionImpl):
    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: str = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
        **unknown: Any,
    ) -> None:
        if used := [name for name, value in unknown.items() if value is not None]:
            refuse(f"attention with {', '.join(used)}")
        self.num_heads, self.num_kv_heads = num_heads, num_kv_heads or num_heads
        self.head_size, self.scale, self.kv_cache_dtype = head_size, scale, kv_cache_dtype
        self.alibi_slopes, self.sinks = alibi_slopes, sinks
        self.window, self.soft_cap = sliding_window, logits_soft_cap or None
        self.is_causal = attn_type == AttentionType.DECODER
        self.reads_shared_cache = kv_sharing_target_layer_name is not None
        self.attend = kernel_for(current_platform.device_type)
        self.spec: AttentionSpec | None = None  # made at the first step, once sinks are loaded

    def _make_spec(self, value_size: int) -> AttentionSpec:
        def per_head(values: Any) -> torch.Tensor | None:
            if values is None:
                return None
            return torch.as_tensor(values).detach().float().to(current_platform.device_type)

        return AttentionSpec(
            self.head_size,
            value_size,
            self.scale,
            self.is_causal,
            self.window,
            self.soft_cap,
            per_head(self.alibi_slopes),
            per_head(self.sinks),
        )

    def forward(
        self,
        layer: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor | None,
        value: torch.Tensor | None,
        kv_cache: torch.Tensor,
        attn_metadata: PagedBatch | None,
        output: torch.Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> torch.Tensor:
        if attn_metadata is None:  # a trial run, before there is a cache
            return output.zero_()
        if self.reads_shared_cache:
            key = value = None
        self.spec = self.spec or self._make_spec(value_size=output.shape[-1])
        self.attend(self.spec, query, key, value, kv_cache, attn_metadata, output)
        return output


class PagedBackend(AttentionBackend):
    supported_dtypes: ClassVar = [torch.float16, torch.bfloat16, torch.float32]
    supported_kv_cache_dtypes: ClassVar = list(KV_CACHE_DTYPES)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedAttention

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        return (KVCacheLayout.LBHNC,)

    @classmethod
    def customize_spec(cls, spec: Any) -> Any:
        if spec.kv_quant_mode != KVQuantMode.INT8_PER_TOKEN_HEAD:
            return spec
        return replace(spec, state_content_bytes=spec.head_size + spec.head_size_v + SCALE_BYTES)
