"""The two entry points through which vLLM loads the plugin. Importing this changes nothing."""

from vllm_hwplugin import device_flag, patches
from vllm_hwplugin.devices import Choice, DeviceError, choose_platform


def _choose() -> Choice:
    device_flag.export()
    try:
        return choose_platform()
    except DeviceError as error:
        # vLLM swallows a platform plugin's exceptions and goes on with another platform.
        raise SystemExit(f"vllm-hwplugin: {error}") from None


def register_platform() -> str | None:
    choice = _choose()
    if choice.owner != "hwplugin":
        return None
    return f"vllm_hwplugin.serving.platform.{choice.device.capitalize()}Platform"


def register_overrides() -> None:
    choice = _choose()
    if choice.owner == "hwplugin":
        patches.accept_gguf_files()
        patches.fail_when_the_engine_dies()
        patches.leave_allocator_caches_alone()
    else:
        patches.accept_device_flag()
    if choice.overrides_rope:
        from vllm_hwplugin import rope

        rope.register(choice.owner)
        patches.complete_rope_overrides()
