"""Small layers of every variant, and their right answers."""

from dataclasses import replace

import pytest
import torch
import transformers

from vllm_hwplugin.parity import cases, layers, oracles, table

# The CPU, and the simulated accelerators, each with the back end that it chooses.
DEVICES = ["cpu", "hpu", "npu"]
HAS_TRANSFORMERS_5 = hasattr(transformers.PretrainedConfig, "standardize_rope_params")


def small(name, **changes):
    """A case of the table with few heads and a short table."""
    return layers.shortened(cases.named(name, **{"heads": (4, 2), "max_model_len": 256} | changes))


PLAIN = small("Qwen3-8B")
MROPE = small("Qwen2.5-VL-7B")
V4 = replace(
    small("DeepSeek-V4-Flash sliding"),
    max_position=256,
    parameters=cases.scaled("deepseek_yarn", 1e4, 1.0, 256, **cases.V4),
)
ONE_OF_EACH = table.available(
    [
        PLAIN,
        MROPE,
        V4,
        *map(small, ["partial width, GPT-J", "Llama-3.1-8B", "gemma-3-27b", "gemma-4-26B-A4B"]),
        *map(small, ["fixed NTK", "Hunyuan-A13B", "internlm2.5-7b", "gpt-oss-20b", "DeepSeek-V3"]),
        *map(small, ["Qwen3-VL-32B", "Ling-3.0-flash-VL", "ERNIE-4.5-VL", "Phi-3.5-mini short"]),
    ]
)
each_variant = pytest.mark.parametrize("case", ONE_OF_EACH, ids=lambda case: case.name)
each_device = pytest.mark.parametrize("device", DEVICES)


def heads_for(case, tokens, count=4):
    generator = torch.Generator().manual_seed(tokens + count)
    return torch.randn(tokens, count, case.head_size, generator=generator)


def assert_rotated(case, actual, positions, x):
    """`actual`, in any shape, is the formula's rotation of `x` `[tokens, heads, head_size]`."""
    expected = oracles.by_formula(case, positions.cpu(), x.cpu())
    error = table.error_of(actual.cpu().reshape(expected.shape), expected)
    assert error <= table.tolerance(case, actual.dtype)


def check_call(case, layer, positions, device="cpu", **kwargs):
    """Call `layer` at `positions`, which are on `device` already, and check query and key."""
    tokens = positions.shape[-1]
    query, key = heads_for(case, tokens), heads_for(case, tokens, 2)
    rotated = layer(positions, query.clone().to(device), key.clone().to(device), **kwargs)
    wanted = positions.cpu() + (kwargs["offsets"].cpu() if "offsets" in kwargs else 0)
    for actual, x in zip(rotated, (query, key), strict=True):
        assert_rotated(case, actual, wanted, x)
