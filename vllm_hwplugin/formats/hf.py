"""Hugging Face configs, from the hub, a folder or a file."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub
from transformers import CONFIG_MAPPING, AutoConfig, PretrainedConfig

from vllm_hwplugin.errors import BadInput, one_line
from vllm_hwplugin.formats.json_file import read_json


def load_config(model: str, trust_remote_code: bool = False) -> PretrainedConfig:
    """The config of a hub name, a folder or a config.json. No weights are fetched."""
    content = read_json(find_config(model))
    if trust_remote_code and "auto_map" in content:
        try:
            return AutoConfig.from_pretrained(model, trust_remote_code=True)
        except Exception as error:  # The model's own code may raise anything.
            raise BadInput(f"cannot load the config of {model}: {one_line(error)}") from error
    return build_config(content, model)


def find_config(model: str) -> Path:
    path = Path(model).expanduser()
    if path.exists():
        return path / "config.json" if path.is_dir() else path
    if path.is_absolute() or model.startswith("."):
        raise BadInput(f"there is no folder {model}")
    try:
        return Path(huggingface_hub.hf_hub_download(model, "config.json"))
    except Exception as error:  # Each release of the hub client has its own HTTP errors.
        cause = one_line(error.__cause__ or error)
        raise BadInput(
            f"{model} is not a folder, and the hub did not supply it: {cause}"
        ) from error


def build_config(
    content: dict[str, Any], source: str, like: PretrainedConfig | None = None
) -> PretrainedConfig:
    """Let the config's class fill in its defaults, as it does when the model loads.

    `like` lends its class, which may be a model's own code, to content of the same model type.
    """
    model_type = content.get("model_type")
    if like is not None and like.model_type == model_type:
        config_class = type(like)
    elif isinstance(model_type, str) and model_type in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[model_type]
    else:
        hint = "; its own code needs --trust-remote-code" if "auto_map" in content else ""
        raise BadInput(f"{source}: Transformers does not know model_type {model_type!r}{hint}")
    try:
        return config_class.from_dict(json.loads(json.dumps(content), object_hook=_special_float))
    except Exception as error:  # Config classes validate with many kinds of error.
        raise BadInput(f"{source}: Transformers rejects this config: {one_line(error)}") from error


def _special_float(value: dict[str, Any]) -> Any:
    """Transformers saves infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value
