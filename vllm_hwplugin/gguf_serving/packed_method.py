"""Layers whose Q4_0 or Q8_0 matrix stays quantised on the CPU."""

from typing import Any

import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from vllm.model_executor.layers.linear import LinearMethodBase
from vllm.model_executor.parameter import ModelWeightParameter

from hwplugin_ops.linear import linear, pack_gguf, rows


class PackedMethod(LinearMethodBase):
    """Loads rows of GGUF blocks as bytes, which vLLM fuses and shards like any matrix."""

    def __init__(self, kind: str) -> None:
        self.kind = kind
        self.tied_to: torch.nn.Module | None = None

    def create_weights(
        self,
        layer: torch.nn.Module,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        block_values, block_bytes = GGML_QUANT_SIZES[GGMLQuantizationType[self.kind]]
        if input_size_per_partition % block_values:
            raise ValueError(
                f"{self.kind} rows of {input_size} values cannot be split into parts of "
                f"{input_size_per_partition}; use a smaller --tensor-parallel-size"
            )
        shape = sum(output_partition_sizes), input_size_per_partition // block_values * block_bytes
        layer.weight = ModelWeightParameter(
            data=torch.empty(shape, dtype=torch.uint8),
            input_dim=1,
            output_dim=0,
            weight_loader=extra_weight_attrs["weight_loader"],
        )
        self.dtype = params_dtype

    def tie_weights(self, layer: torch.nn.Module, embed_tokens: torch.nn.Module) -> torch.nn.Module:
        self.tied_to = embed_tokens
        return super().tie_weights(layer, embed_tokens)

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        owner: Any = self.tied_to or layer
        if not hasattr(owner, "packed"):
            owner.packed = pack_gguf(owner.weight.data, self.kind)
            owner.weight.data = owner.weight.data.new_empty(0)
        layer.packed = owner.packed

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return linear(x, layer.packed, bias)

    def embedding(self, layer: Any, token_ids: torch.Tensor) -> torch.Tensor:
        return rows(layer.packed, token_ids, self.dtype)
