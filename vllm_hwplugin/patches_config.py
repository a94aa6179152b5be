"""Changes to how vLLM reads a model's settings. Each is safe to apply twice."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from vllm_hwplugin import device_flag, devices
from vllm_hwplugin.errors import BadInput


def apply() -> None:
    _complete_rope_overrides()
    if devices.choose_platform().owner == "hwplugin":
        _accept_gguf_files()


def _wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Route a method through `wrapper(original, self, ...)`."""
    original = getattr(owner, name)
    if getattr(original, "hwplugin_wrapped", False):
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        try:
            return wrapper(original, *args, **kwargs)
        except BadInput as error:
            if device_flag.is_vllm_command():  # The command would bury it in a traceback.
                sys.exit(f"error: {error}")
            raise

    method.hwplugin_wrapped = True  # type: ignore[attr-defined]
    setattr(owner, name, method)


def _complete_rope_overrides() -> None:
    """Cause: a RoPE block in `--hf-overrides` replaces the model's, so theta silently becomes
    10000, and no hook runs between parsing the option and applying it.
    Can go when vLLM merges such a block into the model's own."""
    from vllm.config import ModelConfig

    def post_init(original: Callable[..., None], self: Any, *args: Any, **kwargs: Any) -> None:
        typed = self.hf_overrides
        if not typed:
            return original(self, *args, **kwargs)
        from vllm_hwplugin import hf_overrides

        if hf_overrides.touches_rope(typed):
            self.hf_overrides = hf_overrides.as_function(typed, self._apply_dict_overrides)
        original(self, *args, **kwargs)
        self.hf_overrides = typed

    _wrap(ModelConfig, "__post_init__", post_init)


def _accept_gguf_files() -> None:
    """Cause: vLLM has registries for loaders and quantisation, but none that picks them by a
    model's file name. `create_engine_config` is wrapped too, so that we come before
    vllm-gguf-plugin, which wraps `create_model_config`, whichever plugin loads first.
    Can go when a platform may amend the engine's arguments."""
    from vllm.engine.arg_utils import EngineArgs

    from vllm_hwplugin import gguf_serving

    def create(original: Callable[..., Any], self: Any, *args: Any, **kwargs: Any) -> Any:
        gguf_serving.redirect(self)
        return original(self, *args, **kwargs)

    _wrap(EngineArgs, "create_engine_config", create)
    _wrap(EngineArgs, "create_model_config", create)
