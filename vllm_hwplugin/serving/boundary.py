"""The line between the runner, which works on the host, and the model on its device.

What crosses it is padded on the host first, so that the device meets only its buckets' shapes.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.multimodal.inputs import MultiModalKwargsItem
from vllm.sequence import IntermediateTensors
from vllm.v1.worker.cpu.encoder_runner import EncoderRunner

from hwplugin_ops.attention import Buckets, round_up
from vllm_hwplugin import rope

HOST = torch.device("cpu")


class DeviceModel:
    """What the runner has in place of the model."""

    def __init__(
        self, model: Any, device: torch.device, buckets: Buckets | None, most_logits: int
    ) -> None:
        self.model, self.device, self.buckets = model, device, buckets
        self.run = model  # the CPU puts its recordings here
        self.most_logits = self.padded(most_logits)
        self.from_previous_stage: IntermediateTensors | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.model, name)

    def padded(self, tokens: int) -> int:
        return round_up(tokens, self.buckets.tokens) if self.buckets else tokens

    def pad(self, per_token: Tensor) -> Tensor:
        """Zeros after the last token, which is on the last axis."""
        tokens = per_token.shape[-1]
        return F.pad(per_token, (0, self.padded(tokens) - tokens)) if self.buckets else per_token

    def __call__(self, **inputs: Any) -> Any:
        inputs["intermediate_tensors"] = self.from_previous_stage
        if self.buckets:
            get_forward_context().is_padding = None  # a host tensor, and only a hint
            for name, value in inputs.items():
                if name == "inputs_embeds" and value is not None:
                    # A view of the start of the encoder's buffer, which was filled with padding.
                    padded_shape = (self.padded(len(value)), value.shape[1])
                    inputs[name] = value.as_strided(padded_shape, value.stride())
                elif isinstance(value, Tensor):
                    inputs[name] = self.pad(value).to(self.device)
        with rope.step():
            return self.run(**inputs)

    def logits_at(self, hidden_states: Tensor, tokens: Tensor) -> Tensor:
        """On the host. For a decode step, this is the one transfer from the device."""
        if hidden_states.is_cpu:
            return self.compute_logits(hidden_states.index_select(0, tokens))
        chosen = hidden_states.index_select(0, self.pad(tokens).to(self.device))
        return self.model.compute_logits(chosen).cpu()[: len(tokens)]

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """From the host, to the host."""
        if not self.buckets:
            return self.model.compute_logits(hidden_states)
        logits = []
        for chunk in hidden_states.split(self.most_logits):
            padded = self.pad(chunk.T).T.contiguous().to(self.device)
            logits.append(self.model.compute_logits(padded).cpu()[: len(chunk)])
        return torch.cat(logits)


class DeviceEncoder(EncoderRunner):
    """Embeds images and tokens on the device. Which tokens are images stays on the host."""

    def __init__(self, stock: EncoderRunner, model: DeviceModel) -> None:
        self.__dict__.update(vars(stock))
        self.boundary = model
        self.inputs_embeds = stock.inputs_embeds.to(model.device)

    def execute_mm_encoder(self, mm_kwargs: list[tuple[str, MultiModalKwargsItem]]) -> list[Tensor]:
        self.device = self.boundary.device
        try:
            with rope.step():
                return super().execute_mm_encoder(mm_kwargs)
        finally:
            self.device = HOST

    def get_inputs_embeds(
        self, input_ids: Tensor, mm_embeds: list[Tensor], is_mm_embed: Tensor
    ) -> Tensor:
        input_ids = self.boundary.pad(input_ids).to(self.boundary.device)
        return super().get_inputs_embeds(input_ids, mm_embeds, self.boundary.pad(is_mm_embed))
