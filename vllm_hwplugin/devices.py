"""Which device serves, and whose vLLM platform drives it."""

import importlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path

DEVICE_VARIABLE = "HWPLUGIN_DEVICE"
DEVICES = ("auto", "hpu", "npu", "cpu", "cuda")


class DeviceError(RuntimeError):
    """The requested device cannot serve. The message names the cause and the way out."""


@dataclass(frozen=True)
class Accelerator:
    card: str
    package: str  # importing it gives torch the device
    software: str
    vendor_plugin: str


ACCELERATORS = {
    "hpu": Accelerator("Gaudi", "habana_frameworks.torch", "Intel's Gaudi software", "vllm-gaudi"),
    "npu": Accelerator("Ascend", "torch_npu", "CANN and torch_npu", "vllm-ascend"),
}


@dataclass(frozen=True)
class Choice:
    device: str
    owner: str  # of the platform: "hwplugin", "vllm-gaudi", "vllm-ascend", "vllm" or a plugin
    reason: str
    overrides_rope: bool = True


def requested_device() -> str:
    device = os.environ.get(DEVICE_VARIABLE) or "auto"
    if device not in DEVICES:
        raise DeviceError(f"unknown device {device!r}; choose from {', '.join(DEVICES)}")
    return device


def why_unusable(device: str) -> str | None:
    """Why the accelerator `hpu` or `npu` cannot be used, or None. Opens no card."""
    accelerator = ACCELERATORS[device]
    try:
        importlib.import_module(accelerator.package)
        found = getattr(importlib.import_module("torch"), device).is_available()
    except Exception as error:  # a vendor's import fails in many ways without its drivers
        cause = str(error).strip().partition("\n")[0]
        return f"{accelerator.package} does not import ({type(error).__name__}: {cause})"
    return None if found else f"{accelerator.package} finds no {accelerator.card} card"


def can_serve() -> bool:
    """Whether this vLLM has the model runner that our platform is built on."""
    spec = find_spec("vllm")
    runner = "v1/worker/cpu/standalone_model_runner.py"
    return bool(spec and spec.origin and (Path(spec.origin).parent / runner).exists())


def choose_platform() -> Choice:
    device = requested_device()
    if other := _other_plugin():
        return _yield_to(other, device)
    if device in ("auto", "cuda"):
        built_in = _built_in_platform()
        if device == "cuda":
            if built_in not in ("cuda", "rocm"):
                raise DeviceError("device cuda: vLLM finds no GPU. Use --device cpu instead.")
            return Choice(device, "vllm", "vLLM's own GPU platform, with our RoPE")
        if built_in:
            return Choice(built_in, "vllm", "vLLM has a platform of its own here", False)
    if not can_serve():
        cause = "this vLLM is older than 0.36, which our platform needs"
        if device == "auto":
            return Choice("cpu", "vllm", cause, False)
        raise DeviceError(f"device {device}: {cause}. Upgrade it, or install the vendor's plugin.")
    if os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        raise DeviceError(f"device {device}: VLLM_TARGET_DEVICE=cpu bypasses plugins. Unset it.")
    return _best_device() if device == "auto" else _requested(device)


def _requested(device: str) -> Choice:
    if device in ACCELERATORS and (cause := why_unusable(device)):
        accelerator = ACCELERATORS[device]
        raise DeviceError(
            f"device {device}: {cause}. It needs a machine with {accelerator.card} cards and "
            f"{accelerator.software}; to serve on the CPU, use --device cpu."
        )
    return Choice(device, "hwplugin", "requested")


def _best_device() -> Choice:
    causes = []
    for device, accelerator in ACCELERATORS.items():
        if not find_spec(accelerator.package.partition(".")[0]):
            continue
        if not (cause := why_unusable(device)):
            return Choice(device, "hwplugin", f"found a usable {accelerator.card} card")
        causes.append(cause)
    return Choice("cpu", "hwplugin", "; ".join(["no usable accelerator", *causes]))


def _vendor_device(plugin: EntryPoint) -> str | None:
    for device, accelerator in ACCELERATORS.items():
        if plugin.module.partition(".")[0] == accelerator.vendor_plugin.replace("-", "_"):
            return device
    return None


def _other_plugin() -> EntryPoint | None:
    """The platform plugin, other than ours, that vLLM will activate. It allows only one."""
    allowed = os.environ.get("VLLM_PLUGINS")
    for plugin in entry_points(group="vllm.platform_plugins"):
        if plugin.module == __package__:
            continue
        if allowed is not None and plugin.name not in allowed.split(","):
            continue
        # The vendors claim the platform whatever the hardware.
        if _vendor_device(plugin) or _claims_platform(lambda plugin=plugin: plugin.load()()):
            return plugin
    return None


def _yield_to(plugin: EntryPoint, requested: str) -> Choice:
    device = _vendor_device(plugin)
    owner = ACCELERATORS[device].vendor_plugin if device else plugin.name
    if requested not in ("auto", device):
        raise DeviceError(
            f"device {requested}: the plugin {owner} claims vLLM's platform. "
            "Set VLLM_PLUGINS=hwplugin to leave it out."
        )
    return Choice(device or plugin.name, owner, f"{owner} is installed", device is not None)


def _built_in_platform() -> str | None:
    from vllm.platforms import builtin_platform_plugins

    active = (name for name, probe in builtin_platform_plugins.items() if _claims_platform(probe))
    return next(active, None)


def _claims_platform(probe: Callable[..., object]) -> bool:
    try:
        return probe() is not None
    except Exception:  # vLLM, too, counts a failed probe as "not here"
        return False
