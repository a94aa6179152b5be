"""The device that a measurement runs on, and its back ends."""

import platform

import torch

from hwplugin_ops.rope.backends import KERNELS
from hwplugin_ops.rope.choice import BackendError, forced_backend
from vllm_hwplugin import devices
from vllm_hwplugin.errors import BadInput


def resolve_device(requested: str) -> str:
    """`auto` is the first usable accelerator, else the CPU. No vLLM platform is needed."""
    if requested not in devices.DEVICES:
        raise BadInput(f"unknown device {requested!r}; choose from {', '.join(devices.DEVICES)}")
    if requested == "auto":
        return next(name for name in (*devices.ACCELERATORS, "cuda", "cpu") if not _problem(name))
    if problem := _problem(requested):
        raise BadInput(f"device {requested}: {problem}. Use --device cpu for the CPU.")
    return requested


def _problem(device: str) -> str | None:
    if device in devices.ACCELERATORS:
        return devices.why_unusable(device)
    return "torch finds no GPU" if device == "cuda" and not torch.cuda.is_available() else None


def device_name(device: str) -> str:
    """What the device calls itself. A stand-in says here that it is one."""
    if device == "cpu":
        return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}"
    return getattr(torch, device).get_device_name()


def backends_for(device: str) -> list[str]:
    """The one that HWPLUGIN_BACKEND forces, else all that run there, the preferred one first."""
    try:
        forced = forced_backend()
    except BackendError as error:
        raise BadInput(str(error)) from None
    kernels = (kernel for kernel in KERNELS if device in (kernel.limits.devices or (device,)))
    backends = list(dict.fromkeys(kernel.backend for kernel in kernels))
    if forced and forced not in backends:
        raise BadInput(f"the {forced} back end does not run on {device}: {', '.join(backends)} do")
    return [forced] if forced else backends
