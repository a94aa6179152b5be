"""Every change to code that is not ours, each with its cause and when it can go.

All are safe to apply twice.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


def rebind(original: Callable, replacement: Callable) -> None:
    """Replace a function in its own module and in each one that has imported it by name."""
    name = original.__name__
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        if namespace.get(name) is original:
            namespace[name] = replacement


def wrap(original: Callable, around: Callable) -> None:
    """Send every call of `original` to `around(original, ...)`, unless that is done already."""
    if hasattr(original, "hwplugin_original"):
        return

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(original, *args, **kwargs)

    vars(wrapper)["hwplugin_original"] = original
    rebind(original, wrapper)


def wrap_get_rope(build: Callable) -> None:
    """Build rope layers through `build(get_rope, ...)`.

    Cause: `get_rope` hides some settings from the layer, crashes on others that Transformers
    accepts, and caches layers without regard to `max_model_len`.
    Can go when layers receive their `rope_parameters` and the cache's key holds the length.
    """
    from vllm.model_executor.layers import rotary_embedding

    wrap(rotary_embedding.get_rope, build)


@contextmanager
def long_rope_class(replacement: type) -> Iterator[None]:
    """Make `get_rope` construct `replacement` for LongRoPE.

    Cause: vLLM's class is a plain `nn.Module`, so `register_oot` has no effect on it.
    Can go when it becomes a `CustomOp`.
    """
    from vllm.model_executor.layers import rotary_embedding

    original = rotary_embedding.Phi3LongRoPEScaledRotaryEmbedding
    rotary_embedding.Phi3LongRoPEScaledRotaryEmbedding = replacement
    try:
        yield
    finally:
        rotary_embedding.Phi3LongRoPEScaledRotaryEmbedding = original


def replace_modeling_function(namespace: dict[str, Any], name: str, function: Callable) -> None:
    """Rebind a rotation function in the globals of a Transformers modeling file.

    Cause: models that vLLM runs through Transformers never call `get_rope`.
    Can go when vLLM's Transformers backend routes RoPE through a `CustomOp`.
    """
    namespace[name] = function


def replace_rotary_forward(rotary: Any, forward: Callable) -> None:
    """Give one Transformers rotary module another `forward`.

    Cause: with dynamic NTK a token's angles depend on the other requests in its batch.
    Can go when vLLM's Transformers backend fixes that base at start-up, as it does LongRoPE's.
    """
    rotary.forward = forward


def after_model_is_built(callback: Callable[[Any, Any], object]) -> None:
    """Call `callback(model, vllm_config)` for each model that another platform's worker builds.

    Cause: a general plugin has no hook that sees the model.
    Can go when vLLM offers one.
    """
    from vllm.model_executor.model_loader import utils

    def build(initialize_model: Callable, vllm_config: Any, **kwargs: Any) -> Any:
        model = initialize_model(vllm_config, **kwargs)
        callback(model, vllm_config)
        return model

    wrap(utils.initialize_model, build)


def after_ascend_registers(callback: Callable[[Any], object]) -> None:
    """Call `callback(vllm_config)` once vllm-ascend has registered its operators.

    Cause: it registers in its worker's constructor, after every general plugin, and asserts that
    its names are free.
    Can go when it registers from a general plugin, or lets an earlier entry stand.
    """
    from vllm_ascend import utils

    def register(register_ascend_customop: Callable, vllm_config: Any = None) -> None:
        register_ascend_customop(vllm_config)
        callback(vllm_config)

    wrap(utils.register_ascend_customop, register)
