"""RoPE settings in `--hf-overrides`, completed from the model's own.

vLLM puts a typed `rope_parameters` in place of the model's, so theta is lost; it ignores a bare
`rope_theta`; and it does not translate older spellings as it does for a config.json.
"""

from collections.abc import Callable, Mapping
from typing import Any

from transformers import PretrainedConfig

from vllm_hwplugin.errors import BadInput
from vllm_hwplugin.formats.hf_rope import GEOMETRY_KEYS, OLD_TYPE_NAMES, by_layer_type
from vllm_hwplugin.formats.rope import (
    ALL_LAYERS,
    ORIGINAL_LENGTH,
    SCALING_KEYS,
    count,
    positive,
    read_scaling_value,
)

_BLOCK_KEYS = ("rope_parameters", "rope_scaling")
_BARE_KEYS = ("rope_theta", "partial_rotary_factor")
_ROPE_KEYS = (*_BLOCK_KEYS, *_BARE_KEYS)
_LENGTH = "max_position_embeddings"
_NEEDED_KEYS = {name: needed for name, (needed, _) in SCALING_KEYS.items()} | {
    "ntk": ("factor",),
    "deepseek_yarn": SCALING_KEYS["yarn"][0],
}


def touches_rope(overrides: Any) -> bool:
    return isinstance(overrides, Mapping) and any(
        key in _ROPE_KEYS or touches_rope(value) for key, value in overrides.items()
    )


def as_function(
    overrides: Mapping[str, Any], apply_nested: Callable[[PretrainedConfig, dict[str, Any]], None]
) -> Callable[[PretrainedConfig], PretrainedConfig]:
    """`overrides` in vLLM's other form, a function, which gets to see the model's config."""

    def override(config: PretrainedConfig) -> PretrainedConfig:
        if type(config) is PretrainedConfig:  # vLLM asks with a blank one for the model type.
            config.model_type = overrides.get("model_type", config.model_type)
            return config
        try:
            rest = apply_rope(config, overrides)
        except BadInput as error:
            raise BadInput(f"--hf-overrides: {error}") from None
        nested = {key: rest.pop(key) for key in list(rest) if isinstance(rest[key], dict)}
        config.update(rest)
        apply_nested(config, nested)
        return config

    return override


def apply_rope(config: PretrainedConfig, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply the RoPE settings among `overrides` to `config`. Returns the overrides that remain."""
    rest = dict(overrides)
    # Typed at the top of a multimodal config, they are meant for its language model.
    target = config.get_text_config()
    if rest.keys() & _ROPE_KEYS and (own := _own_parameters(target)):
        typed = {key: rest.pop(key) for key in (*_ROPE_KEYS, _LENGTH) if key in rest}
        _apply(target, own, typed)
    for key, value in rest.items():
        nested = getattr(config, key, None)
        if isinstance(nested, PretrainedConfig) and isinstance(value, Mapping):
            rest[key] = apply_rope(nested, value)
    return rest


def _own_parameters(config: PretrainedConfig) -> dict[str, Any]:
    """A model's own config class may still keep theta beside the block."""
    own: dict[str, Any] = next(filter(None, map(vars(config).get, _BLOCK_KEYS)), {})
    if ALL_LAYERS not in by_layer_type(own):
        return dict(own)
    return _without_nulls({key: getattr(config, key, None) for key in _BARE_KEYS}) | own


def _apply(config: PretrainedConfig, own: dict[str, Any], typed: dict[str, Any]) -> None:
    block = _typed_block(typed)
    trained = getattr(config, _LENGTH, None)
    length = count(typed[_LENGTH], _LENGTH) if _LENGTH in typed else None
    layer_types = by_layer_type(own)
    if ALL_LAYERS in layer_types:
        parameters = _complete(own, block, trained, length)
        changed = [parameters] if block.keys() - GEOMETRY_KEYS else []
        for key in (*_BARE_KEYS, ORIGINAL_LENGTH):  # A copy beside the block would win over it.
            if hasattr(config, key) and key in parameters:
                setattr(config, key, parameters[key])
    elif all(name in layer_types and isinstance(part, dict) for name, part in block.items()):
        parameters = own | {
            name: _complete(own[name], part, trained, length) for name, part in block.items()
        }
        changed = [parameters[name] for name, part in block.items() if part.keys() - GEOMETRY_KEYS]
    else:
        raise BadInput(
            f"this model has a rope for each of {', '.join(layer_types)}; name the one to change, "
            f'as in {{"rope_parameters": {{"{next(iter(layer_types))}": {{...}}}}}}'
        )
    config.rope_parameters = parameters
    if "rope_scaling" in vars(config):
        config.rope_scaling = parameters

    # vLLM takes its length limit from the config, and a new YaRN factor does not raise it.
    reach = [int(p[ORIGINAL_LENGTH] * p["factor"]) for p in changed if p["rope_type"] == "yarn"]
    if length or reach:
        setattr(config, _LENGTH, length or min(reach))


def _typed_block(typed: dict[str, Any]) -> dict[str, Any]:
    """What the user typed, in any spelling, as one block. A null block turns scaling off."""
    blocks = [typed[key] for key in _BLOCK_KEYS if typed.get(key) is not None]
    if not blocks and typed.keys() & _BLOCK_KEYS:
        blocks = [{"rope_type": "default"}]
    if not all(isinstance(block, dict) for block in blocks):
        raise BadInput(f"{' and '.join(_BLOCK_KEYS)} take a JSON object")
    merged: dict[str, Any] = {}
    for part in (*blocks, {key: typed.get(key) for key in _BARE_KEYS}):
        for key, value in _without_nulls(part).items():
            if merged.setdefault(key, value) != value:
                raise BadInput(f"{key} is given twice, as {merged[key]!r} and {value!r}")
    return merged


def _without_nulls(block: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in block.items() if value is not None}


def _take_type(block: dict[str, Any]) -> str | None:
    """Remove the type from `block`, in either spelling, and return today's name for it."""
    spelled = {str(block.pop(key)).lower() for key in ("rope_type", "type") if key in block}
    names = {OLD_TYPE_NAMES.get(name, name) for name in spelled}
    if len(names) > 1:
        raise BadInput(f"type and rope_type disagree: {' and '.join(sorted(names))}")
    return names.pop() if names else None


def _complete(
    own: dict[str, Any], typed: dict[str, Any], trained: int | None, length: int | None
) -> dict[str, Any]:
    """A new type replaces the model's scaling; any other key changes just itself."""
    own, typed = _without_nulls(own), _without_nulls(typed)
    own_type = _take_type(own) or "default"
    rope_type = _take_type(typed) or own_type
    if rope_type != own_type:
        if rope_type not in _NEEDED_KEYS:
            raise BadInput(f"rope_type {rope_type!r} is none of {', '.join(_NEEDED_KEYS)}")
        own = {key: value for key, value in own.items() if key in (*GEOMETRY_KEYS, "rope_dim")}
    if rope_type == "default" and typed.get("factor", 1) != 1:
        raise BadInput("a factor needs a rope_type, such as yarn or linear")

    needed = _NEEDED_KEYS.get(rope_type, ())
    for key in typed.keys() & _BARE_KEYS:
        typed[key] = positive(typed[key], key)
    for key in typed.keys() & {*needed, *SCALING_KEYS.get(rope_type, ((), ()))[1]}:
        typed[key] = read_scaling_value(key, typed[key], key)
    result = {**own, **typed, "rope_type": rope_type}
    if ORIGINAL_LENGTH in needed and trained:
        result.setdefault(ORIGINAL_LENGTH, trained)
        if rope_type == "yarn" and length:
            result.setdefault("factor", length / result[ORIGINAL_LENGTH])
    if rope_type == "dynamic" and "alpha" in result:
        needed = ()
    if missing := [key for key in needed if key not in result]:
        raise BadInput(f"{rope_type} scaling needs {', '.join(missing)}")
    return result
