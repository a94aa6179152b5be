"""The RoPE settings of a Qualcomm Genie config."""

from functools import partial
from typing import Any

from vllm_hwplugin.errors import Unsupported
from vllm_hwplugin.formats.rope import (
    ALL_LAYERS,
    SCALING_KEYS,
    Rope,
    Statement,
    cannot_state,
    count,
    positive,
    read_scaling_value,
    read_sections,
)

TOP_KEYS = ("dialog", "text-generator")
_BACKEND = "engine.backend.QnnHtp"
_ENCODING = "engine.model.positional-encoding"
_SCALING = f"{_ENCODING}.rope-scaling"
# Where the rotated pairs and theta stand, in each of the two forms.
_FLAT = (f"{_BACKEND}.pos-id-dim", f"{_BACKEND}.rope-theta")
_NESTED = (f"{_ENCODING}.rope-dim", f"{_ENCODING}.rope-theta")
_SCALING_KEYS = {
    "llama3": SCALING_KEYS["llama3"][0],
    "longrope": (*SCALING_KEYS["longrope"][0], "factor"),
}
_MROPE_TYPES = ("qwen2vl-mrope", "qwen3vl-mrope")  # contiguous, interleaved


class _Config:
    """Values by dotted path, below the top key."""

    def __init__(self, content: dict[str, Any]) -> None:
        self.top = next(key for key in TOP_KEYS if key in content)
        self._root = content[self.top]

    def get(self, path: str) -> Any:
        value = self._root
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else None
        return value

    def need(self, path: str) -> tuple[Any, str]:
        """The value and its full key. Genie's defaults are not published, so none is assumed."""
        if self.get(path) is None:
            raise Unsupported(f"{self.top}.{path} is missing, and its default is not published")
        return self.get(path), f"{self.top}.{path}"


def read_statement(content: dict[str, Any]) -> Statement:
    config = _Config(content)
    if isinstance(config.get("engine"), list):
        raise Unsupported(f"{config.top}.engine is a list; only a single engine can be checked")
    nested = config.get(_ENCODING) is not None
    if nested and (kind := config.need(f"{_ENCODING}.type")[0]) != "rope":
        raise Unsupported(f"the positional encoding is {kind!r}, not 'rope'")

    pairs_key, theta_key = _NESTED if nested else _FLAT
    context = count(*config.need("context.size"))
    rope = Rope(
        head_size=count(*config.need(f"{_BACKEND}.kv-dim")),
        rotary_dim=2 * count(*config.need(pairs_key)),
        theta=positive(*config.need(theta_key)),
        max_position=context,
        **_read_scaling(config),
    )
    statement = Statement({ALL_LAYERS: rope}, context, partial(_spell, config.top, nested))
    statement.notes.append("A Genie config does not show which channels form a pair.")
    if rope.sections:
        statement.notes.append("spatial-merge-size and time-step were not compared.")
    if nested and (stale := [key for key in _FLAT if config.get(key) is not None]):
        keys = " and ".join(f"{config.top}.{key}" for key in stale)
        statement.findings.append(f"RoPE is set twice: remove {keys}, and keep positional-encoding")
    return statement


def _read_scaling(config: _Config) -> dict[str, Any]:
    if config.get(_SCALING) is None:
        return {}
    rope_type = str(config.need(f"{_SCALING}.rope-type")[0])
    if rope_type in _MROPE_TYPES:
        sections = read_sections(*config.need(f"{_SCALING}.mrope-section"))
        return {"sections": sections, "interleaved": rope_type == _MROPE_TYPES[True]}
    if rope_type not in _SCALING_KEYS:
        raise Unsupported(f"what Genie computes for rope-type {rope_type!r} is not published")
    scaling = {
        name: read_scaling_value(name, *config.need(f"{_SCALING}.{name.replace('_', '-')}"))
        for name in _SCALING_KEYS[rope_type]
    }
    return {"rope_type": rope_type, "scaling": scaling}


def _spell(top: str, nested: bool, rope: Rope, layer_type: str) -> dict[str, Any]:
    """The keys that state `rope`. Only the nested form can hold a scaling."""
    if layer_type != ALL_LAYERS:
        raise Unsupported("no Genie key is known that gives some layers a rope of their own")
    scaling: dict[str, Any] = {}
    if rope.rope_type in _SCALING_KEYS and not rope.sections:
        names = _SCALING_KEYS[rope.rope_type]
        scaling = {name.replace("_", "-"): rope.scaling[name] for name in names}
        scaling["rope-type"] = rope.rope_type
    elif rope.rope_type != "default":
        raise cannot_state(rope, "Genie")
    elif rope.sections:
        rope_type = _MROPE_TYPES[rope.interleaved]
        scaling = {"rope-type": rope_type, "mrope-section": list(rope.sections)}

    keys: dict[str, Any] = {f"{_BACKEND}.kv-dim": rope.head_size}
    if nested or scaling:
        keys[f"{_ENCODING}.type"] = "rope"
    pairs_key, theta_key = _NESTED if nested or scaling else _FLAT
    keys |= {pairs_key: rope.rotary_dim // 2, theta_key: rope.theta}
    keys |= {f"{_SCALING}.{key}": value for key, value in scaling.items()}
    return {f"{top}.{key}": value for key, value in keys.items()}
