"""Every change to code that is not ours, each with its cause and when it can go.

All are safe to apply twice.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm_hwplugin import device_flag
from vllm_hwplugin.errors import BadInput


def _wrapped(original: Callable, around: Callable) -> Callable:
    """A function that calls `around(original, ...)`, unless `original` is such a one already."""
    if hasattr(original, "hwplugin_original"):
        return original

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        try:
            return around(original, *args, **kwargs)
        except BadInput as error:
            if device_flag.is_vllm_command():  # which would bury it in a traceback
                sys.exit(f"vllm-hwplugin: {error}")
            raise

    vars(wrapper)["hwplugin_original"] = original
    return wrapper


def rebind(original: Callable, replacement: Callable) -> None:
    """Replace a function in its own module and in each one that has imported it by name."""
    name = original.__name__
    for module in list(sys.modules.values()):
        namespace = getattr(module, "__dict__", {})
        if namespace.get(name) is original:
            namespace[name] = replacement


def _wrap(original: Callable, around: Callable) -> None:
    rebind(original, _wrapped(original, around))


def _wrap_method(owner: type, name: str, around: Callable) -> None:
    setattr(owner, name, _wrapped(getattr(owner, name), around))


# Reaching RoPE


def wrap_get_rope(build: Callable) -> None:
    """Build rope layers through `build(get_rope, ...)`.

    Cause: `get_rope` hides some settings from the layer, crashes on others that Transformers
    accepts, and caches layers without regard to `max_model_len`.
    Can go when layers receive their `rope_parameters` and the cache's key holds the length.
    """
    from vllm.model_executor.layers import rotary_embedding

    _wrap(rotary_embedding.get_rope, build)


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

    _wrap(utils.initialize_model, build)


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

    _wrap(utils.register_ascend_customop, register)


# Reading the command line


def accept_device_flag() -> None:
    """Make `--device` parse on a platform that is not ours.

    Cause: only the active platform may add arguments.
    Can go when general plugins can.
    """
    from vllm.platforms import current_platform

    def add_flag(pre_register_and_update: Callable, parser: Any = None) -> None:
        pre_register_and_update(parser)
        device_flag.add_to(parser)

    platform = type(current_platform)
    wrapper = _wrapped(platform.pre_register_and_update, add_flag)
    platform.pre_register_and_update = staticmethod(wrapper)


def complete_rope_overrides() -> None:
    """Complete RoPE settings in `--hf-overrides` from the model's own.

    Cause: such a block replaces the model's, so theta silently becomes 10000, and no hook runs
    between parsing the option and applying it.
    Can go when vLLM merges the two.
    """
    from vllm.config import ModelConfig

    def post_init(original: Callable, config: Any, *args: Any, **kwargs: Any) -> None:
        typed = config.hf_overrides
        if typed:
            from vllm_hwplugin import hf_overrides

            if hf_overrides.touches_rope(typed):
                config.hf_overrides = hf_overrides.as_function(typed, config._apply_dict_overrides)
        original(config, *args, **kwargs)
        config.hf_overrides = typed

    _wrap_method(ModelConfig, "__post_init__", post_init)


def accept_gguf_files() -> None:
    """Serve a model whose name is a GGUF file with our loader.

    Cause: vLLM has registries for loaders and quantisation, but none that picks them by a file
    name. vllm-gguf-plugin wraps `create_model_config`; wrapping its caller too puts us first,
    whichever plugin loads first.
    Can go when a platform may amend the engine's arguments.
    """
    from vllm.engine.arg_utils import EngineArgs

    from vllm_hwplugin import gguf_serving

    def create(original: Callable, engine_args: Any, *args: Any, **kwargs: Any) -> Any:
        gguf_serving.redirect(engine_args)
        return original(engine_args, *args, **kwargs)

    _wrap_method(EngineArgs, "create_engine_config", create)
    _wrap_method(EngineArgs, "create_model_config", create)


# Serving on our platform


def fail_when_the_engine_dies() -> None:
    """Make the API server's exit status 1 when its engine has died.

    Cause: it then shuts down in good order, with status 0, and no supervisor restarts it.
    Can go when vLLM reports it.
    """

    async def serve(serve_http: Callable, app: Any, *args: Any, **kwargs: Any) -> Any:
        shutdown = await serve_http(app, *args, **kwargs)
        if not app.state.draining and getattr(app.state.engine_client, "errored", False):
            await shutdown
            sys.exit("vllm-hwplugin: the engine has died; the log above has the cause")
        return shutdown

    if launcher := sys.modules.get("vllm.entrypoints.launchers.launcher"):  # not in workers
        _wrap(launcher.serve_http, serve)


def leave_allocator_caches_alone() -> None:
    """Make torch's calls that empty an allocator's cache do nothing.

    Cause: vLLM makes them while it loads a model and as it exits. They raise on Gaudi, even
    when its CPU serves, and Ascend does not document them.
    Can go when both vendors implement them.
    """
    import torch

    torch.accelerator.empty_cache = torch.accelerator.empty_host_cache = lambda: None


def supply_host_ops() -> None:
    """Give the runner, its sampler and the MoE routers the operations that they call.

    Cause: they are C++ or Triton kernels that only some builds of vLLM have, and a platform
    cannot supply its own.
    Can go when vLLM has torch versions of them.
    """
    from vllm import _cpu_ops, _custom_ops
    from vllm.v1.worker.cpu import sampler

    from vllm_hwplugin.serving import batch_ops, moe, sampling_ops

    for op in (*batch_ops.HOST_OPS, *sampling_ops.HOST_OPS):
        setattr(_cpu_ops, f"{op.__name__}_cpu", op)
    sampler.apply_top_k_top_p = sampling_ops.keep_top_k_top_p
    _custom_ops.topk_softmax = functools.partial(moe.choose_experts, "softmax")
    _custom_ops.topk_sigmoid = functools.partial(moe.choose_experts, "sigmoid")


def allocate_kv_cache_with(allocate: Callable[[int], Any]) -> None:
    """Take the KV cache's bytes from `allocate(size)`.

    Cause: the runner has one device, for its own tables and the cache alike.
    Can go when it takes an allocator.
    """
    from vllm.v1.worker import utils

    utils._allocate_kv_cache_buffer = lambda size, host: allocate(size)
