"""Builds a case's layer as a model would, and calls every kind of layer in one way."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import CompilationConfig, set_current_vllm_config
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.model_executor.layers.rotary_embedding.ernie45_vl_rope import Ernie4_5_VLRotaryEmbedding

from vllm_hwplugin.parity.cases import Case
from vllm_hwplugin.rope import modeling
from vllm_hwplugin.rope.registry import without_plugins

# Takes positions, and query and key as `[tokens, heads, head_size]`.
Rotation = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
# With these types the table's values do not depend on its length.
ANY_LENGTH = ("default", "llama3", "proportional", "linear", "ntk", "bailing_mrope")


@contextmanager
def engine_for(case: Case, dtype: torch.dtype = torch.float32, **model: Any) -> Iterator[Any]:
    """Stands in for the settings of an engine that serves the case's model, with no download."""
    text = SimpleNamespace(
        model_type="parity",
        max_position_embeddings=case.max_position,
        rope_parameters=case.parameters,
    )
    defaults = {
        "max_model_len": case.max_model_len,
        "dtype": dtype,
        "hf_config": text,
        "hf_text_config": text,
        "runner_type": "generate",
        "is_multimodal_model": False,
        "uses_mrope": False,
    }
    config = SimpleNamespace(
        model_config=SimpleNamespace(**defaults | model),
        compilation_config=CompilationConfig(custom_ops=["none"]),
        speculative_config=None,
    )
    try:
        with set_current_vllm_config(config):
            yield config
    finally:
        rotary_embedding._ROPE_DICT.clear()


def shortened(case: Case) -> Case:
    """The same values in a table that is quick to build whole."""
    if case.parameters["rope_type"] not in ANY_LENGTH:
        return case
    return replace(case, max_position=min(case.max_position, case.max_model_len))


def construct(case: Case, dtype: torch.dtype, get_rope: Callable | None = None) -> nn.Module:
    """The layer that a model gets from vLLM. Call it inside `engine_for`."""
    settings = case.parameters
    if case.variant == "apply-rotary":
        return ApplyRotaryEmb(is_neox_style=case.neox)
    if case.variant == "mrope-ernie":
        sizes = case.head_size, case.rotary_dim, case.max_position, settings["rope_theta"]
        return Ernie4_5_VLRotaryEmbedding(*sizes, case.neox, dtype, settings["mrope_section"])
    dtype = getattr(torch, case.table_dtype) if case.table_dtype else dtype
    # Older vLLM has no such argument, and always leaves room for four times the length.
    has_factor = case.positions_factor != 4 and hasattr(rotary_embedding, "BailingMRotaryEmbedding")
    more = {"mrope_positions_factor": case.positions_factor} if has_factor else {}
    get_rope = get_rope or rotary_embedding.get_rope
    return get_rope(case.head_size, case.max_position, case.neox, settings, dtype, **more)


def our_layer(case: Case, dtype: torch.dtype = torch.float32, device: str = "cpu") -> nn.Module:
    with engine_for(case, dtype), torch.device(device):
        return construct(case, dtype)


def stock_layer(case: Case, dtype: torch.dtype = torch.float32) -> nn.Module:
    with engine_for(case, dtype), without_plugins() as get_rope:
        return construct(case, dtype, get_rope)


def as_rotation(case: Case, forward: Callable) -> Rotation:
    """Gives a layer's `forward` the arguments that its models give it."""

    def by_positions(positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        if case.variant.startswith("deepseek"):
            return forward(positions, query, key)
        new_query, new_key = forward(positions, query.flatten(1), key.flatten(1))
        return new_query.reshape(query.shape), new_key.reshape(key.shape)

    def by_patch(positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        new_query, new_key = forward(query[None], key[None])
        return new_query[0], new_key[0]

    def by_rows(positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (rows[0].chunk(2, dim=-1)[0] for rows in modeling_rows(case, positions, query))
        return forward(query, cos, sin), forward(key, cos, sin)

    def heads_first(positions: Tensor, query: Tensor, key: Tensor) -> tuple[Tensor, Tensor]:
        rows = modeling_rows(case, positions, query)
        query, key = forward(query.transpose(0, 1)[None], key.transpose(0, 1)[None], *rows)
        return query[0].transpose(0, 1), key[0].transpose(0, 1)

    calls = {"llama4-vision": by_patch, "apply-rotary": by_rows, "transformers": heads_first}
    return calls.get(case.variant, by_positions)


def modeling_file(case: Case) -> tuple[Any, str]:
    """Llama's for NeoX pairing at full width, else GLM's; and the prefix of its classes."""
    family = "Llama" if case.neox else "Glm"
    name = family.lower()
    return importlib.import_module(f"transformers.models.{name}.modeling_{name}"), family


def modeling_config(case: Case) -> Any:
    """A one-layer config with the case's rope, in the spelling that every Transformers reads."""
    file, family = modeling_file(case)
    settings = dict(case.parameters)
    settings["rope_type"] = settings["rope_type"].replace("deepseek_", "")
    for name in ("mrope_section", "mrope_interleaved", "type"):
        settings.pop(name, None)
    config = getattr(file, f"{family}Config")(
        hidden_size=case.head_size,
        num_attention_heads=1,
        num_key_value_heads=1,
        head_dim=case.head_size,
        num_hidden_layers=1,
        max_position_embeddings=case.max_position,
        rope_theta=settings["rope_theta"],
        partial_rotary_factor=settings.get("partial_rotary_factor", 1.0),
        rope_scaling=settings,
    )
    if "original_max_position_embeddings" in settings:
        config.original_max_position_embeddings = settings["original_max_position_embeddings"]
    return config


def modeling_rows(case: Case, positions: Tensor, like: Tensor) -> tuple[Tensor, ...]:
    """Transformers' cos and sin, `[1, tokens, rotary_dim]`, in the dtype and place of `like`."""
    file, family = modeling_file(case)
    rotary = getattr(file, f"{family}RotaryEmbedding")(modeling_config(case))
    rows = rotary(torch.zeros(1), positions.cpu()[None])
    return tuple(each.to(like.dtype).to(like.device) for each in rows)


def our_forward(case: Case, dtype: torch.dtype, device: str) -> Callable:
    """The layer, or the function that a Transformers model calls once it is routed."""
    if case.variant != "transformers":
        return our_layer(shortened(case), dtype, device)
    file, family = modeling_file(case)
    with torch.device("meta"):
        model = getattr(file, f"{family}Model")(modeling_config(case))
    before = file.apply_rotary_pos_emb
    modeling.route(model)
    function, file.apply_rotary_pos_emb = file.apply_rotary_pos_emb, before
    return function


def stock_forward(case: Case, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Callable:
    """vLLM's native path, or Transformers' own function."""
    if case.variant == "transformers":
        return modeling.original_of(modeling_file(case)[0].apply_rotary_pos_emb)
    layer = stock_layer(shortened(case), dtype).to(device)
    return getattr(layer, "forward_native", layer)
