"""Dynamic NTK for models that run through Transformers.

Transformers takes the base from the largest position of a call. In an engine a call holds many
requests, so one long request would turn the others' keys, and the host would wait for the device.
We give each position the base that it has when Transformers generates that token alone.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from vllm_hwplugin import patches
from vllm_hwplugin.rope.modeling_probe import MEANINGS, Meaning, rebuilt


def fix_dynamic_bases(model: nn.Module, max_model_len: int) -> None:
    """One that we cannot reproduce may serve only its trained length, where it has one base."""
    for path, rotary in model.named_modules():
        if not _is_dynamic(rotary):
            continue
        with torch.device("cpu"):
            is_fixed = _fix(rotary)
        trained = getattr(rotary, "original_max_seq_len", max_model_len)
        if not is_fixed and max_model_len > trained:
            raise ValueError(
                f"{path} uses dynamic NTK in a form whose angles, past {trained} tokens, would "
                f"depend on the other requests of a batch. Set --max-model-len {trained}."
            )


def _is_dynamic(module: nn.Module) -> bool:
    rope_type = getattr(module, "rope_type", None)
    return "dynamic" in (rope_type.values() if isinstance(rope_type, dict) else [rope_type])


def _fix(rotary: Any) -> bool:
    if not hasattr(rotary, "inv_freq"):  # it has frequencies for each type of layer
        return False
    for meaning in (meaning for meaning in MEANINGS if meaning.rows == "twice"):
        if (copy := rebuilt(rotary)) and _agrees(copy, meaning):
            patches.replace_rotary_forward(rotary, partial(_rows, rotary, meaning))
            return True
    return False


def _agrees(rotary: Any, meaning: Meaning) -> bool:
    """Within the trained length and past it."""
    x = torch.zeros(1, dtype=torch.float32)
    try:
        for position in (3, 2 * rotary.config.max_position_embeddings):
            positions = torch.tensor([[position]])
            ours = _rows(rotary, meaning, x, positions)
            # A float32 angle is this uncertain.
            torch.testing.assert_close(ours, rotary(x, positions), rtol=0, atol=position * 2**-21)
    except Exception:  # It may be a model's own code.
        return False
    return True


def _rows(rotary: Any, meaning: Meaning, x: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    config, frequencies = rotary.config, rotary.inv_freq.float()
    factor, trained = config.rope_scaling["factor"], config.max_position_embeddings
    positions, pairs = position_ids[..., None].float(), len(frequencies)
    stretch = 1 + factor * ((positions + 1) / trained - 1).clamp(min=0)
    slowing = stretch ** (torch.arange(pairs, device=positions.device).float() / (pairs - 1))
    angles = meaning.doubled(positions * (frequencies / slowing))
    scale = rotary.attention_scaling
    return (angles.cos() * scale).to(x.dtype), (angles.sin() * scale).to(x.dtype)
