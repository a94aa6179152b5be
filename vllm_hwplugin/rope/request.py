"""What a model asked `get_rope` for, and how many positions the engine will send it.

vLLM's constructors see only some of the settings and nothing of the job, so the wrapper of
`get_rope` leaves both here while it builds a layer.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from vllm.config import VllmConfig, get_current_vllm_config_or_none

from vllm_hwplugin.formats.hf_rope import ALWAYS_INTERLEAVED, by_layer_type

YARN_TYPES = ("yarn", "bailing_mrope_yarn", "deepseek_yarn", "deepseek_llama_scaling")


@dataclass(frozen=True)
class Coverage:
    """The positions a table must hold; `exact` if it is certain that no others come."""

    positions: int = 0
    exact: bool = False

    def rows(self, whole: int) -> int:
        """The rows to build, where stock vLLM builds `whole`."""
        return self.positions if self.exact else max(self.positions, whole)


@dataclass(frozen=True)
class Request:
    parameters: dict[str, Any] = field(default_factory=dict)
    coverage: Coverage = Coverage()


_current: ContextVar[Request | None] = ContextVar("rope_request", default=None)


def current_request() -> Request:
    """Empty for a layer that a model constructs itself, which so keeps its whole table."""
    return _current.get() or Request()


@contextmanager
def building(request: Request) -> Iterator[None]:
    token = _current.set(request)
    try:
        yield
    finally:
        _current.reset(token)


def make_request(parameters: dict[str, Any], max_position: int, positions_factor: int) -> Request:
    """`positions_factor` is 1 if the model says that its MRoPE positions count tokens."""
    config = get_current_vllm_config_or_none()
    parameters = _completed(parameters, max_position)
    if config is None or config.model_config is None:
        return Request(parameters, Coverage(max_position))

    model = config.model_config
    has_axes = "mrope_section" in parameters
    if has_axes and model.hf_text_config.model_type.startswith(ALWAYS_INTERLEAVED):
        parameters["mrope_interleaved"] = True

    rope_type = parameters.get("rope_type", "default")
    # A video's positions can exceed its token count.
    counts_tokens = (
        not (has_axes or model.uses_mrope)
        or positions_factor == 1
        or rope_type.startswith("bailing")
    )
    has_text_length = max_position == getattr(model.hf_text_config, "max_position_embeddings", None)
    if has_text_length and counts_tokens and _is_bounded(config, parameters, max_position):
        return Request(parameters, Coverage(model.max_model_len, exact=True))
    # A scaled rope exists to reach past `max_position`; a tower's plain one never does.
    admitted = model.max_model_len if has_text_length or rope_type in ("ntk", "dynamic") else 0
    return Request(parameters, Coverage(max(max_position, admitted)))


def _is_bounded(config: VllmConfig, parameters: dict[str, Any], max_position: int) -> bool:
    """Whether a layer with the text model's length sees only positions below `max_model_len`."""
    model = config.model_config
    text = model.hf_text_config
    # Drafts and diffusion canvases run ahead of the sequence; encoders may shift positions.
    if (
        config.speculative_config is not None
        or model.runner_type != "generate"
        or getattr(model, "is_diffusion", False)
        or getattr(text, "single_forward", None)
    ):
        return False
    if not model.is_multimodal_model:
        return True
    # A tower's length may equal the text model's by chance.
    towers = (part for part in _sub_configs(model.hf_config) if part is not text)
    if any(getattr(tower, "max_position_embeddings", None) == max_position for tower in towers):
        return False
    settings = getattr(text, "rope_parameters", None) or {}
    thetas = {block.get("rope_theta") for block in by_layer_type(settings).values()}
    return parameters.get("rope_theta") in thetas - {None}


def _sub_configs(config: Any) -> Iterator[Any]:
    for part in vars(config).values():
        if hasattr(part, "model_type"):
            yield part
            yield from _sub_configs(part)


def _completed(parameters: dict[str, Any], max_position: int) -> dict[str, Any]:
    """A copy with Transformers' defaults where vLLM would crash or ignore a setting."""
    parameters = dict(parameters)
    rope_type = parameters.get("rope_type")
    if rope_type in YARN_TYPES:
        for optional in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim"):
            if parameters.get(optional, 0) is None:
                del parameters[optional]
        trained = parameters.setdefault("original_max_position_embeddings", max_position)
        if parameters.get("factor") is None:
            parameters["factor"] = max_position / trained
    elif rope_type == "longrope":
        magnitude, factor = parameters.get("attention_factor"), parameters.get("factor")
        if magnitude is None and factor is not None:
            trained = parameters["original_max_position_embeddings"]
            magnitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        if magnitude is not None:
            parameters = {"short_mscale": magnitude, "long_mscale": magnitude} | parameters
    return parameters
