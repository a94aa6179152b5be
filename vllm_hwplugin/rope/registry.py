"""Puts our classes in the place of vLLM's, and builds layers for `get_rope`."""

import inspect
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from vllm.config import get_current_vllm_config
from vllm.model_executor.custom_op import CustomOp, op_registry_oot
from vllm.model_executor.layers import rotary_embedding

from hwplugin_ops.rope.choice import forced_backend
from vllm_hwplugin import patches
from vllm_hwplugin.rope import variants, vision
from vllm_hwplugin.rope.override import Override, is_switched_off
from vllm_hwplugin.rope.request import building, make_request

# By the name of the class that each replaces, which is its last base.
OVERRIDES: dict[str, type[Override]] = {
    cls.__bases__[-1].__name__: cls
    for module in (variants, vision)
    for name, cls in vars(module).items()
    if name.startswith("Hw")
}
LONG_ROPE = "Phi3LongRoPEScaledRotaryEmbedding"

LEFT_ALONE = {
    "RotaryEmbeddingBase": "abstract",
    "VitMropeSetup": "it computes rows for a vision tower, and rotates nothing",
    "FourierRotaryEmbedding": "its table is learned, and differs between heads",
    "CohereDSparkRotaryEmbedding": "its model calls the CUDA kernel directly",
    "MistralRotaryEmbedding": "it rebuilds its table from a checkpoint's weights",
    # These are in vLLM 0.26, and gone from 0.36.
    "DualChunkRotaryEmbedding": "it returns five rotations of the query",
    "MRotaryEmbeddingInterleaved": "vLLM has since removed it",
    "TeleChat3RoPEScaledRotaryEmbedding": "vLLM has since removed it",
    "XDRotaryEmbedding": "the two channels of a pair can turn by different angles",
}

_installed: set[str] = set()


def install(names: Iterable[str], displace: bool = False) -> None:
    """Take over these classes. Another plugin's entry stands, unless `displace` is set."""
    for name in names:
        if name in op_registry_oot and not displace:
            continue
        _installed.add(name)
        if name != LONG_ROPE:
            op_registry_oot.pop(name, None)
            CustomOp.register_oot(OVERRIDES[name], name=name)
            # Registering renames the op, after which `-rotary_embedding` would not match it.
            del OVERRIDES[name].name
    patches.wrap_get_rope(_build)


@contextmanager
def without_plugins() -> Iterator[Callable]:
    """Inside, vLLM constructs its own rope classes. Yields its own `get_rope`."""
    entries = {name: op_registry_oot.pop(name) for name in OVERRIDES if name in op_registry_oot}
    try:
        yield inspect.unwrap(rotary_embedding.get_rope)
    finally:
        op_registry_oot.update(entries)


def stock_rope(*args: Any, **kwargs: Any) -> torch.nn.Module:
    """`get_rope` as it is with no plugin."""
    with without_plugins() as get_rope:
        return get_rope(*args, **kwargs)


def _build(get_rope: Callable, *args: Any, **kwargs: Any) -> torch.nn.Module:
    if is_switched_off("rotary_embedding", get_current_vllm_config()):
        return stock_rope(*args, **kwargs)

    arguments = inspect.signature(get_rope).bind(*args, **kwargs).arguments
    request = make_request(
        arguments.get("rope_parameters") or {},
        arguments["max_position"],
        arguments.get("mrope_positions_factor", 4),
    )
    # `get_rope` ignores a parameter that it does not know, but makes it part of its cache's key.
    job = (request.coverage, _max_model_len(), torch.empty(0).device, forced_backend())
    arguments["rope_parameters"] = request.parameters | {"hwplugin_job": job}
    long_rope = patches.long_rope_class(OVERRIDES[LONG_ROPE])
    with building(request), long_rope if LONG_ROPE in _installed else nullcontext():
        return get_rope(**arguments)


def _max_model_len() -> int | None:
    """It decides between LongRoPE's two lists of factors."""
    return getattr(get_current_vllm_config().model_config, "max_model_len", None)
