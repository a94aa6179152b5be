"""A case's inputs, and what two oracles that share no code with ours make of them."""

from dataclasses import replace

import torch
from torch import Tensor

from vllm_hwplugin.parity import formula, layers
from vllm_hwplugin.parity.cases import Case
from vllm_hwplugin.rope.modeling import original_of

TOKENS = 11


def inputs(case: Case, tokens: int = TOKENS) -> tuple[Tensor, Tensor, Tensor]:
    """Positions, with the first and the last that the engine admits, and float32 query and key.

    Their values are exact in bf16 and in fp16, so one answer serves for every dtype.
    """
    generator = torch.Generator().manual_seed(0)
    if case.variant == "llama4-vision":
        positions = torch.arange(case.max_position + 1)
    else:
        axes = len(case.parameters.get("mrope_section", [1]))
        positions = torch.randint(case.max_model_len, (axes, tokens), generator=generator)
        positions[:, 0], positions[0, -1] = 0, case.max_model_len - 1
        if case.variant == "mrope-bailing":
            positions[1:, ::2] *= -1
        positions = positions.squeeze(0)
    query, key = (
        torch.randn(positions.shape[-1], heads, case.head_size, generator=generator)
        for heads in case.heads
    )
    return positions, query.half().bfloat16().float(), key.half().bfloat16().float()


def by_formula(case: Case, positions: Tensor, x: Tensor) -> Tensor:
    return torch.from_numpy(formula.rotate(case, positions.numpy(), x.double().numpy()))


def by_library(case: Case, positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
    """Stock vLLM's native path, or Transformers where the case says so. Both in float32."""
    if case.oracle == "transformers" and case.variant != "transformers":
        return by_transformers(case, positions, query), by_transformers(case, positions, key)
    rotation = layers.as_rotation(case, layers.stock_forward(case))
    return rotation(positions, query.clone(), key.clone())


def by_transformers(case: Case, positions: Tensor, x: Tensor) -> Tensor:
    """Llama's rotation with the case's settings, on channels put into Llama's order."""
    llama, width = replace(case, neox=True), case.rotary_dim
    # Llama's own code knows no partial width, so it gets the rotary channels as its head.
    llama = replace(
        llama, head_size=width, parameters=case.parameters | {"partial_rotary_factor": 1}
    )
    rows = [
        torch.stack(layers.modeling_rows(llama, axis, x)) for axis in torch.atleast_2d(positions)
    ]
    axis = [0] if positions.dim() == 1 else formula.axis_of_each_frequency(case).tolist() * 2
    cos, sin = torch.stack(rows)[axis, ..., range(width)].movedim(0, -1)

    channels = torch.arange(width) if case.neox else torch.arange(width).view(-1, 2).T.flatten()
    rotate = original_of(layers.modeling_file(llama)[0].apply_rotary_pos_emb)
    result, rotary = x.clone(), x[None, :, :, channels]
    result[..., channels] = rotate(rotary, rotary, cos, sin, unsqueeze_dim=2)[0][0]
    return result
