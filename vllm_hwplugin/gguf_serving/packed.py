"""The quantisation config that tells vLLM which layers stay quantised."""

from typing import Any

import torch
from vllm.model_executor.layers.linear import LinearBase, LinearMethodBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    VocabParallelEmbedding,
)

from vllm_hwplugin.gguf_serving import NAME

_FUSED = {f"{x}_proj": "qkv_proj" for x in "qkv"} | {
    "gate_proj": "gate_up_proj",
    "up_proj": "gate_up_proj",
}


def fused_name(module: str) -> str:
    """The name of the layer in which vLLM holds a checkpoint's module."""
    parent, dot, name = module.rpartition(".")
    return parent + dot + _FUSED.get(name, name)


class PackedConfig(QuantizationConfig):
    def __init__(self, modules: dict[str, str]) -> None:
        super().__init__()
        self.modules = modules  # the GGUF type of each packed layer

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackedConfig":
        return cls(config["modules"])

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16, torch.float32]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> LinearMethodBase | None:
        from vllm_hwplugin.gguf_serving.packed_method import PackedMethod

        if isinstance(layer, LinearBase):
            kind = self.modules.get(fused_name(prefix))
            return PackedMethod(kind) if kind else UnquantizedLinearMethod()
        if isinstance(layer, VocabParallelEmbedding):  # Not every model gives these a prefix.
            name = "lm_head" if isinstance(layer, ParallelLMHead) else "model.embed_tokens"
            kind = self.modules.get(name)
            return PackedMethod(kind) if kind else None
        return None
