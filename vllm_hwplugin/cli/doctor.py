"""`vllm-hwplugin doctor`."""

import os
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.console import RenderableType

from vllm_hwplugin.cli.common import (
    DeviceOption,
    JsonOption,
    TrustRemoteCodeOption,
    finish,
    table,
    working,
)
from vllm_hwplugin.devices import DEVICE_VARIABLE, DEVICES
from vllm_hwplugin.doctor import examine
from vllm_hwplugin.errors import BadInput

_FITS = {True: "yes", False: "NO", None: "unknown"}


def doctor(
    model: Annotated[
        str | None, typer.Argument(help="A hub name, a folder or a GGUF. No weights are loaded.")
    ] = None,
    device: DeviceOption = "auto",
    dtype: Annotated[str, typer.Option(help="As for vllm serve.")] = "auto",
    max_model_len: Annotated[int | None, typer.Option(min=1, help="As for vllm serve.")] = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Show versions, devices and back ends, and how a model's RoPE would run.

    Example: vllm-hwplugin doctor Qwen/Qwen3-8B --max-model-len 8192
    """
    options = {
        "model": model,
        "dtype": dtype,
        "max_model_len": max_model_len,
        "trust_remote_code": trust_remote_code,
    }
    with working("Reading versions") as step:
        if device not in DEVICES:
            raise BadInput(f"unknown device {device!r}; choose from {', '.join(DEVICES)}")
        os.environ[DEVICE_VARIABLE] = device
        report = examine(options if model else None, step)
    finish(report, _show(report), as_json=as_json, ok=report["ok"])


def _show(report: dict[str, Any]) -> Iterator[RenderableType]:
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    sections: dict[tuple[str, ...], list[tuple]] = {
        ("requirement", "found", "fits"): [
            (fit["rule"], fit["found"] or "nothing", _FITS[fit["fits"]]) for fit in report["fits"]
        ],
        ("device", "state"): [
            (row["device"], row["found"] or row["problem"]) for row in report["devices"] or ()
        ],
        ("back end", "state"): [
            (row["backend"], row["problem"] or ("forced" if row["forced"] else "usable"))
            for row in report["backends"] or ()
        ],
        ("rope layer", "uses", "variant", "route", "back end", "table", "fallback"): [
            _layer_row(layer) for layer in report["rope_layers"] or ()
        ],
    }
    for columns, rows in sections.items():
        if rows:
            yield from ("", table(columns, rows))
    yield ""
    if platform := report["platform"]:
        yield f"Platform: {platform['device']}, from {platform['owner']} ({platform['reason']})."
        if not platform["overrides_rope"]:
            yield "This plugin stays out: RoPE is the platform's own."
        elif report["rope_layers"] == []:
            yield "The model has no RoPE."
    yield from (f"Finding: {finding}" for finding in report["findings"])
    if report["ok"]:
        yield "No problem found."


def _layer_row(layer: dict[str, Any]) -> tuple[object, ...]:
    size = f"{layer['table_bytes'] / 2**20:.1f} MiB" if layer["table_bytes"] else "none"
    names = (layer[key] for key in ("name", "uses", "variant", "route"))
    return *names, layer["backend"] or "not ours", size, layer["fallback"] or "none"
