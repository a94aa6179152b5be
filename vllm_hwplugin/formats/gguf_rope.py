"""The RoPE settings of a GGUF file, for `check` and for serving.

Absent keys have the defaults that llama.cpp gives them.
"""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from vllm_hwplugin.errors import BadInput, Unsupported
from vllm_hwplugin.formats.gguf_file import GgufFile, expand
from vllm_hwplugin.formats.rope import (
    ALL_LAYERS,
    FULL_LAYERS,
    ORIGINAL_LENGTH,
    SLIDING_LAYERS,
    Rope,
    Statement,
    cannot_state,
    positive,
    read_scaling_value,
    read_sections,
    same_frequencies,
    same_value,
)

DIVISORS = "rope_freqs.weight"
LONGROPE_TENSORS = {
    "short_factor": "rope_factors_short.weight",
    "long_factor": "rope_factors_long.weight",
}
_YARN_KEYS = {
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
}
_TYPE = "rope.scaling.type"
_FACTOR = "rope.scaling.factor"
_ORIGINAL = "rope.scaling.original_context_length"
_MAGNITUDE = "rope.scaling.attn_factor"
_LOG_MULTIPLIER = "rope.scaling.yarn_log_multiplier"
_KNOWN_KEYS = {
    *(_TYPE, _FACTOR, _ORIGINAL, _MAGNITUDE, _LOG_MULTIPLIER, *_YARN_KEYS.values()),
    *("rope.freq_base", "rope.freq_base_swa", "rope.dimension_count", "rope.dimension_count_swa"),
    *("rope.dimension_sections", "rope.scale_linear", "rope.scaling.finetuned"),
}
# Keys that are harmless only at this value.
_NEUTRAL_VALUES = {"rope.scaling.yarn_ext_factor": 1, "rope.scaling.alpha": 0}

# The architecture's name decides these; no key does.
_INTERLEAVED_SECTIONS = ("qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe")
_OWN_SLIDING_ROPE = ("gemma3", "gemma3n", "gemma4")
_SCALED_SLIDING_ROPE = ("gemma2", "gpt-oss", "cohere2", "llama4", "exaone4")
_READS_YARN_BETAS = ("grok", "mistral3", "laguna", "k2-horizon")

_LLAMA3_BAND = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL_LENGTH: 8192}


def read_ropes(file: GgufFile) -> dict[str, Rope]:
    """The rope of each type of layer. A setting whose effect is not known is refused."""
    _refuse_unknown_keys(file)
    rotary_dim = file.count("rope.dimension_count", file.head_size)
    sections = read_sections(file.get("rope.dimension_sections", ()), "rope.dimension_sections")
    plain = Rope(
        # Latent attention rotates a small head of its own.
        head_size=rotary_dim if file.get("attention.kv_lora_rank") else file.head_size,
        rotary_dim=rotary_dim,
        theta=_number(file, "rope.freq_base", 10000),
        max_position=file.count("context_length"),
        sections=sections,
        interleaved=bool(sections) and file.architecture in _INTERLEAVED_SECTIONS,
    )
    scaled = _scale(file, plain)
    if file.architecture not in _OWN_SLIDING_ROPE and file.get("rope.freq_base_swa") is None:
        return {ALL_LAYERS: scaled}
    sliding = replace(
        scaled if file.architecture in _SCALED_SLIDING_ROPE else plain,
        head_size=file.count("attention.key_length_swa", plain.head_size),
        rotary_dim=file.count("rope.dimension_count_swa", rotary_dim),
        theta=_number(file, "rope.freq_base_swa", 10000),
    )
    return {FULL_LAYERS: scaled, SLIDING_LAYERS: sliding}


def _number(file: GgufFile, key: str, default: float) -> float:
    return positive(file.get(key, default), f"{file.architecture}.{key}")


def _refuse_unknown_keys(file: GgufFile) -> None:
    for name, value in file.metadata.items():
        key = name.removeprefix(f"{file.architecture}.")
        if key.startswith("rope.") and key not in _KNOWN_KEYS and _NEUTRAL_VALUES.get(key) != value:
            raise Unsupported(f"the RoPE setting {name} = {value!r} is not supported")


def _scale(file: GgufFile, plain: Rope) -> Rope:
    kind = file.get(_TYPE, "linear")
    if kind not in ("none", "linear", "yarn", "longrope"):
        raise Unsupported(f"{file.architecture}.{_TYPE} = {kind!r} is not supported")
    stated = file.get(_FACTOR, file.get("rope.scale_linear"))
    factor = 1.0 if kind == "none" or not stated else positive(stated, _FACTOR)
    original = file.count(_ORIGINAL, plain.max_position)
    magnitude = _number(file, _MAGNITUDE, 1)
    divisors = _read_divisors(file)

    if kind == "yarn":
        if divisors:
            raise Unsupported("YaRN together with a tensor of frequency factors is not supported")
        rope = replace(plain, rope_type="yarn", scaling=_read_yarn(file, factor, original))
        if magnitude != 1:
            rope.scaling["attention_factor"] = magnitude * rope.rotation(original)[1]
        return rope
    if kind == "longrope" and not divisors:
        raise BadInput(f"{file.path} asks for LongRoPE but lacks its tensors of factors")
    if not divisors and magnitude == 1:
        linear = replace(plain, rope_type="linear", scaling={"factor": factor})
        return plain if factor == 1 else linear

    # LongRoPE is the one Transformers type that takes any divisor per pair, and any magnitude.
    scaling: dict[str, Any] = {
        name: [factor * value for value in divisors.get(name, [1.0] * (plain.rotary_dim // 2))]
        for name in LONGROPE_TENSORS
    }
    scaling |= {ORIGINAL_LENGTH: original, "factor": max(1.0, plain.max_position / original)}
    rope = replace(plain, rope_type="longrope", scaling=scaling | {"attention_factor": magnitude})
    return _named_llama3(rope) if DIVISORS in file.tensors and magnitude == 1 else rope


def _read_divisors(file: GgufFile) -> dict[str, list[float]]:
    """LongRoPE's two lists. `rope_freqs`, a divisor per pair despite its name, replaces both."""
    names = LONGROPE_TENSORS
    if DIVISORS in file.tensors:
        names = dict.fromkeys(names, DIVISORS)
    missing = [name for name in names.values() if name not in file.tensors]
    if len(missing) == 1:
        raise BadInput(f"{file.path} has one of LongRoPE's two tensors, but not {missing[0]}")
    tensors = {} if missing else {key: file.tensors[name] for key, name in names.items()}
    return {
        key: read_scaling_value(key, expand(tensor.data, tensor).ravel().tolist(), tensor.name)
        for key, tensor in tensors.items()
    }


def _named_llama3(rope: Rope) -> Rope:
    """Llama 3 scaling leaves only its divisors in the file. Give it its name back if they fit."""
    scaling = {"factor": max(rope.scaling["long_factor"]), **_LLAMA3_BAND}
    llama3 = replace(rope, rope_type="llama3", scaling=scaling)
    return llama3 if same_frequencies(llama3.rotation(1)[0], rope.rotation(1)[0]) else rope


def _read_yarn(file: GgufFile, factor: float, original: int) -> dict[str, Any]:
    scaling = {"factor": factor, ORIGINAL_LENGTH: original}
    for name, key in _YARN_KEYS.items():
        if file.get(key) is not None:
            scaling[name] = read_scaling_value(name, file.get(key), key)
    if file.get(_LOG_MULTIPLIER):
        multiplier = _number(file, _LOG_MULTIPLIER, 1)
        if file.architecture == "deepseek2":  # Its converter stores a tenth of the value.
            scaling |= {"mscale": 10 * multiplier, "mscale_all_dim": 10 * multiplier}
        else:
            scaling |= {"mscale": 1.0, "mscale_all_dim": multiplier}
    return scaling


def read_statement(file: GgufFile) -> Statement:
    statement = Statement(read_ropes(file), file.count("context_length"), partial(_spell, file))
    if file.get(_TYPE) == "yarn":
        statement.unchecked += [
            f"{file.architecture}.{key} = {file.get(key)} takes effect only in some runtimes: "
            "llama.cpp ignores it for this architecture"
            for key in _ignored_by_llama_cpp(file)
        ]
    return statement


def _ignored_by_llama_cpp(file: GgufFile) -> list[str]:
    """The YaRN keys of this file that would change the rotation if they were read."""
    assumed: dict[str, float] = {"truncate": True}
    if file.architecture not in _READS_YARN_BETAS:
        assumed |= {"beta_fast": 32, "beta_slow": 1}
    if file.architecture != "grok":
        assumed["attention_factor"] = 1 + 0.1 * math.log(max(file.get(_FACTOR) or 1, 1))
    keys = {_YARN_KEYS[name]: value for name, value in assumed.items()}
    return [key for key, value in keys.items() if not same_value(file.get(key, value), value)]


def _spell(file: GgufFile, rope: Rope, layer_type: str) -> dict[str, Any]:
    """The keys and tensors that state `rope`."""
    suffix = "_swa" if layer_type == SLIDING_LAYERS else ""
    keys: dict[str, Any] = {
        f"attention.key_length{suffix}": rope.head_size,
        f"rope.dimension_count{suffix}": rope.rotary_dim,
        f"rope.freq_base{suffix}": rope.theta,
    }
    if rope.sections:
        keys["rope.dimension_sections"] = [*rope.sections, 0, 0, 0][:4]
    tensors: dict[str, list[float]] = {}
    scaling = rope.scaling
    frequencies, magnitude = rope.rotation(1)
    if rope.rope_type in ("linear", "yarn"):
        keys |= {_TYPE: rope.rope_type, _FACTOR: scaling["factor"]}
    if rope.rope_type == "yarn":
        details = {key: scaling[name] for name, key in _YARN_KEYS.items() if name in scaling}
        details.pop(_YARN_KEYS["attention_factor"], None)
        keys |= {_ORIGINAL: scaling[ORIGINAL_LENGTH], **details}
        magnitude /= 1 + 0.1 * math.log(max(scaling["factor"], 1))
    elif rope.rope_type == "longrope" and scaling["short_factor"] != scaling["long_factor"]:
        keys[_ORIGINAL] = scaling[ORIGINAL_LENGTH]
        tensors = {tensor: scaling[name] for name, tensor in LONGROPE_TENSORS.items()}
    elif rope.rope_type in ("llama3", "proportional", "longrope"):
        plain = replace(rope, rope_type="default", scaling={}).rotation(1)[0]
        tensors[DIVISORS] = (plain / np.maximum(frequencies, plain * 1e-30)).tolist()
    elif rope.rope_type == "dynamic":
        raise cannot_state(rope, "GGUF")
    keys[_MAGNITUDE] = magnitude
    return {f"{file.architecture}.{key}": value for key, value in keys.items()} | tensors
