"""LoRA in plain torch, with shapes that do not depend on which token has which adapter."""

from typing import Any

import torch
from vllm.lora.punica_wrapper.punica_cpu import PunicaWrapperCPU


def _product(x: torch.Tensor, matrices: torch.Tensor, slots: torch.Tensor) -> torch.Tensor:
    """Each row of `x` times the matrix in its slot, or zero for slot -1.

    Slots are few (`--max-loras`), so every one sees all rows. That is far less memory than
    the copy of a matrix for each token which vLLM's torch version makes.
    """
    slot_of_row = slots[: x.shape[0], None]
    total = x.new_zeros(x.shape[0], matrices.shape[-2], dtype=torch.float32)
    for slot in range(matrices.shape[0]):
        total = torch.where(slot_of_row == slot, x.float() @ matrices[slot, 0].float().T, total)
    return total


class MaskedAdapters(PunicaWrapperCPU):
    def update_metadata(self, mapping: Any, slots: list, max_loras: int, *rest: Any) -> None:
        # The rest of the parent's metadata would make the host wait for the device.
        self._update_base_metadata(mapping, slots, max_loras)

    def _apply_shrink(
        self, y: torch.Tensor, x: torch.Tensor, w_t_all: torch.Tensor, scale: float
    ) -> None:
        y.copy_(scale * _product(x, w_t_all, self._token_lora_indices))

    def _apply_expand(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        w_t_all: torch.Tensor,
        y_offset: int,
        y_slice_size: int,
        add_inputs: bool = True,
    ) -> None:
        target = y[:, y_offset : y_offset + y_slice_size]
        change = _product(x, w_t_all, self._token_lora_indices)
        target.copy_(target + change if add_inputs else change)

    def add_lora_embedding(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        add_inputs: bool = True,
        **kwargs: Any,
    ) -> None:
        self._apply_expand(y, x, lora_b_stacked, 0, y.shape[-1], add_inputs)

    def add_lora_logits(
        self,
        y: torch.Tensor,
        x: torch.Tensor,
        lora_a_stacked: torch.Tensor,
        lora_b_stacked: torch.Tensor,
        scale: float,
        **kwargs: Any,
    ) -> None:
        shrunk = scale * _product(x, lora_a_stacked, self._sampler_indices)
        change = _product(shrunk, lora_b_stacked, self._sampler_indices)
        width = min(y.shape[1], change.shape[1])  # either vocabulary may be padded
        y[:, :width] += change[:, :width].to(y.dtype)
