"""The RoPE settings of a Hugging Face config."""

from functools import partial
from typing import Any

import transformers
from transformers import PretrainedConfig

from vllm_hwplugin.errors import BadInput, Unsupported
from vllm_hwplugin.formats.hf import build_config
from vllm_hwplugin.formats.rope import (
    ALL_LAYERS,
    FULL_LAYERS,
    ORIGINAL_LENGTH,
    SCALING_KEYS,
    Rope,
    Statement,
    count,
    positive,
    read_scaling_value,
    read_sections,
)

OLD_TYPE_NAMES = {"su": "longrope", "mrope": "default"}
# Keys that describe the model's heads, not a scaling.
GEOMETRY_KEYS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
# Their code interleaves M-RoPE's axes whatever the config says.
ALWAYS_INTERLEAVED = ("qwen3_vl", "qwen3_5", "qwen3_omni")
# Found among rope parameters, with no effect on the rotation.
_INERT_KEYS = ("finetuned", "llama_4_scaling_beta", "max_position_embeddings")


def by_layer_type(parameters: dict[str, Any]) -> dict[str, dict[str, Any]]:
    nested = {name: block for name, block in parameters.items() if isinstance(block, dict)}
    return nested or {ALL_LAYERS: parameters}


def read_ropes(config: PretrainedConfig) -> dict[str, Rope]:
    """The language model's rope for each type of layer."""
    if not hasattr(config, "standardize_rope_params"):
        raise BadInput(
            f"reading RoPE settings needs Transformers 5, not {transformers.__version__}"
        )
    try:
        text = config.get_text_config(decoder=True)
        if not (parameters := getattr(text, "rope_parameters", None)):
            raise Unsupported(f"the config of this {text.model_type} model has no RoPE settings")
        blocks = by_layer_type(parameters).items()
        return {name: _read_block(block, _layer_config(text, name)) for name, block in blocks}
    except AttributeError as error:
        raise Unsupported(f"this model's config has an unusual form: {error}") from error


def _layer_config(config: PretrainedConfig, layer_type: str) -> PretrainedConfig:
    """Gemma 4's head size depends on the layer."""
    if getattr(config, "is_heterogeneous", False) and layer_type in config.layer_types:
        return config.per_layer_config[layer_type]
    return config


def _read_block(block: dict[str, Any], config: PretrainedConfig) -> Rope:
    block = {key: value for key, value in block.items() if value is not None}
    rope_type = str(block.get("rope_type", "default"))
    rope_type = OLD_TYPE_NAMES.get(rope_type, rope_type)
    if rope_type not in SCALING_KEYS:
        raise Unsupported(f"Transformers does not define rope_type {rope_type!r}")
    needed, optional = SCALING_KEYS[rope_type]
    known = {*needed, *optional, *GEOMETRY_KEYS, *_INERT_KEYS, ORIGINAL_LENGTH, "rope_type", "type"}
    if unknown := sorted(block.keys() - known):
        raise Unsupported(f"the effect of {', '.join(unknown)} on {rope_type} RoPE is not known")

    max_position = count(config.max_position_embeddings, "max_position_embeddings")
    keys = [key for key in (*needed, *optional) if key in block]
    scaling = {key: read_scaling_value(key, block[key], key) for key in keys}
    if rope_type in ("yarn", "longrope") and ORIGINAL_LENGTH in scaling:
        scaling.setdefault("factor", max_position / scaling[ORIGINAL_LENGTH])
    if missing := [key for key in needed if key not in scaling]:
        raise BadInput(f"{rope_type} scaling needs {', '.join(missing)}")

    head_size = getattr(config, "head_dim", None)
    head_size = count(head_size or config.hidden_size // config.num_attention_heads, "head_dim")
    share = positive(block.get("partial_rotary_factor", 1), "partial_rotary_factor")
    sections = read_sections(block.get("mrope_section", ()), "mrope_section")
    interleaved = block.get("mrope_interleaved") or config.model_type.startswith(ALWAYS_INTERLEAVED)
    return Rope(
        head_size=head_size,
        # Proportional RoPE pairs the whole head, and gives some pairs a frequency of zero.
        rotary_dim=head_size if rope_type == "proportional" else int(head_size * share),
        theta=positive(block.get("rope_theta"), "rope_theta"),
        max_position=max_position,
        rope_type=rope_type,
        scaling=scaling,
        sections=sections,
        interleaved=bool(sections and interleaved),
    )


def read_statement(content: dict[str, Any], source: str, model: PretrainedConfig) -> Statement:
    ropes = read_ropes(build_config(content, source, like=model))
    context = min(rope.max_position for rope in ropes.values())
    return Statement(ropes, context, partial(_spell, content))


def _spell(content: dict[str, Any], rope: Rope, layer_type: str) -> dict[str, Any]:
    """The keys that state `rope`, in the spelling that this config already uses."""
    text = content.get("text_config") or content
    block = rope.parameters
    if rope.sections:
        block |= {"mrope_section": list(rope.sections), "mrope_interleaved": rope.interleaved}
    if rope.rotary_dim != rope.head_size:
        block["partial_rotary_factor"] = rope.rotary_dim / rope.head_size

    keys: dict[str, Any] = {"head_dim": rope.head_size}
    if rope.rope_type == "dynamic":
        keys["max_position_embeddings"] = rope.max_position
    if ORIGINAL_LENGTH in text and ORIGINAL_LENGTH in block:  # Phi-3's, outside the block, wins.
        keys[ORIGINAL_LENGTH] = block.pop(ORIGINAL_LENGTH)
    if text.get("rope_parameters") and not text.get("rope_scaling"):
        name = "rope_parameters" if layer_type == ALL_LAYERS else f"rope_parameters.{layer_type}"
    elif layer_type in (ALL_LAYERS, FULL_LAYERS):
        name = "rope_scaling"
        old_block = text.get(name) or {}
        for key in ("rope_theta", "partial_rotary_factor"):
            if key in block and key not in old_block:
                keys[key] = block.pop(key)
        if "type" in old_block and "rope_type" not in old_block:
            block["type"] = block.pop("rope_type")
    elif "rope_local_base_freq" in text:
        name, block = "", {}
        keys["rope_local_base_freq"] = rope.theta
    else:
        name = f"rope_parameters.{layer_type}"
    keys |= {f"{name}.{key}": value for key, value in block.items()}
    prefix = "" if text is content else "text_config."
    return {prefix + key: value for key, value in keys.items()}
