"""What is installed, what would run where, and why. Nothing here imports torch or vLLM:
`probes` does, in a process of its own, because a broken driver can crash or hang an import."""

from collections.abc import Callable
from typing import Any

from vllm_hwplugin.doctor import versions
from vllm_hwplugin.doctor.isolation import Examiner, ProbeFailed


def examine(engine_args: dict[str, Any] | None, step: Callable[[str], None]) -> dict[str, Any]:
    """The report. `engine_args` name a model, with the options it would be served with."""
    installed = versions.installed()
    fits = versions.fits(installed)
    findings = [f"{fit['rule']}; found {fit['found']}" for fit in fits if fit["fits"] is False]
    with Examiner() as examiner:

        def probe(name: str, subject: str, *args: Any) -> Any:
            step(f"Examining {subject}")
            try:
                return examiner.run(name, *args)
            except ProbeFailed as failure:
                findings.append(f"{subject}: {failure}")
                return None

        devices = probe("list_devices", "devices")
        backends = probe("list_backends", "back ends")
        platform = probe("platform", "platform")
        layers = None
        if engine_args and platform:
            layers = probe("rope_layers", engine_args["model"], engine_args)

    findings += [device["problem"] for device in devices or () if device["broken"]]
    return {
        "ok": not findings,
        "versions": installed,
        "fits": fits,
        "devices": devices,
        "backends": backends,
        "platform": platform,
        "rope_layers": layers,
        "findings": findings,
    }
