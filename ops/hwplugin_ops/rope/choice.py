"""Picks the first kernel that accepts a request, and remembers why the others did not."""

import logging
import os
from dataclasses import dataclass
from functools import cache

from hwplugin_ops.rope.backends import BACKENDS, KERNELS
from hwplugin_ops.rope.kernel import Kernel, Request

logger = logging.getLogger("hwplugin_ops")

# Kernels that failed the self-check, by name, device and dtype, with the numbers.
failed_checks: dict[tuple, str] = {}


class BackendError(ValueError):
    """The back end that was asked for does not exist, or cannot do the job."""


@dataclass(frozen=True)
class Choice:
    kernel: Kernel
    # Why each preferred back end for this device was passed over.
    refusals: dict[str, str]

    @property
    def backend(self) -> str:
        return self.kernel.backend


def forced_backend(name: str | None = None) -> str | None:
    """The back end that `name` or else HWPLUGIN_BACKEND demands. None leaves the choice to us."""
    name = name or os.environ.get("HWPLUGIN_BACKEND") or "auto"
    if name not in ("auto", *BACKENDS):
        raise BackendError(f"unknown back end {name!r}; choose from auto, {', '.join(BACKENDS)}")
    return None if name == "auto" else name


def choose(request: Request, forced: str | None) -> Choice:
    refusals: dict[str, str] = {}
    for kernel in KERNELS:
        if forced not in (None, kernel.backend):
            continue
        reason = refusal(kernel, request)
        if reason is None:
            refusals.pop(kernel.backend, None)
            return Choice(kernel, refusals)
        if forced or _runs_on(kernel, request.device):
            earlier = refusals.get(kernel.backend)
            line = f"{kernel.name} {reason}"
            refusals[kernel.backend] = f"{earlier}; {line}" if earlier else line
    usable = dict.fromkeys(k.backend for k in KERNELS if refusal(k, request) is None)
    raise BackendError(
        f"the {forced} back end cannot run this RoPE: {refusals[str(forced)]}. "
        f"These can: {', '.join(usable)}"
    )


def choose_and_log(request: Request, forced: str | None) -> Kernel:
    choice = choose(request, forced)
    for backend, reason in choice.refusals.items():
        _warn_once(f"RoPE uses the {choice.backend} back end instead of {backend}: {reason}")
    return choice.kernel


def refusal(kernel: Kernel, request: Request) -> str | None:
    if not _runs_on(kernel, request.device):
        return f"runs on {' or '.join(kernel.limits.devices or ())}, not {request.device}"
    try:
        chip = kernel.load()
    except Exception as error:  # A broken driver can raise anything.
        return _load_failure(error)
    return kernel.limits.refusal(request, chip) or failed_checks.get(check_key(kernel, request))


def check_key(kernel: Kernel, request: Request) -> tuple:
    """A kernel that failed once is not trusted with this pairing and width in any form of call."""
    spec = request.spec
    return kernel.name, request.device, request.dtype, spec.is_neox_style, spec.rotary_dim


def backend_problems() -> dict[str, str | None]:
    """For each back end, why its software does not load on this machine, or None if it does."""
    problems: dict[str, str | None] = {}
    for kernel in KERNELS:
        try:
            kernel.load()
            problems[kernel.backend] = None
        except Exception as error:
            problems.setdefault(kernel.backend, _load_failure(error))
    return problems


def _load_failure(error: Exception) -> str:
    return f"cannot be loaded ({type(error).__name__}: {error})"


def _runs_on(kernel: Kernel, device: str) -> bool:
    return kernel.limits.devices is None or device in kernel.limits.devices


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)
