"""The model loader that reads weights from a GGUF file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from vllm.config import ModelConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

logger = init_logger(f"vllm.{__name__}")


class GgufLoader(BaseModelLoader):
    def download_model(self, model_config: ModelConfig) -> None:
        """The file is local."""

    def get_all_weights(
        self, model_config: ModelConfig, model: torch.nn.Module
    ) -> Iterator[tuple[str, torch.Tensor]]:
        from vllm_hwplugin.formats.gguf_file import GgufFile
        from vllm_hwplugin.gguf_serving import config, tensors

        file = GgufFile(Path(model_config.model_weights))
        weights = tensors.list_weights(file, config.model_config(file))
        packed = getattr(model_config.hf_config, "quantization_config", {}).get("modules", {})
        expansion = tensors.describe_expansion(weights, packed, model_config.dtype)
        logger.info("GGUF: %d layers stay quantised; %s", len(packed), expansion)
        for weight in weights:
            yield weight.name, tensors.read(file, weight, packed, model_config.dtype)

    def load_weights(self, model: Any, model_config: ModelConfig) -> None:
        model.load_weights(self.get_all_weights(model_config, model))
