"""`vllm-hwplugin parity`."""

import os
from collections.abc import Callable, Iterator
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
from vllm_hwplugin.doctor import versions


def parity(
    device: DeviceOption = "auto",
    model: Annotated[
        str | None, typer.Option(help="Use this model's RoPE settings: a hub name or a folder.")
    ] = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare each RoPE variant, back end and dtype on this machine with two oracles.

    Example: vllm-hwplugin parity --device hpu --json
    """
    # The oracle is stock vLLM, so no plugin may load and change it.
    os.environ["VLLM_PLUGINS"] = ""
    with working("Loading torch and vLLM") as step:
        report = _measure(device, model, trust_remote_code, step)
    finish(report, _show(report), as_json=as_json, ok=report["ok"])


def _measure(
    device: str, model: str | None, trust_remote_code: bool, step: Callable[[str], None]
) -> dict[str, Any]:
    from vllm_hwplugin.parity import machine
    from vllm_hwplugin.parity.cases import CASES
    from vllm_hwplugin.parity.model_cases import cases_of

    device = machine.resolve_device(device)
    backends = machine.backends_for(device)
    cases = cases_of(model, trust_remote_code) if model else CASES

    from vllm_hwplugin import rope
    from vllm_hwplugin.parity import report
    from vllm_hwplugin.parity.table import Result, available, run

    rope.register()
    cases = available(cases)
    results: list[Result] = []
    for number, case in enumerate(cases, 1):
        step(f"Case {number} of {len(cases)}: {case.name}")
        results += run(case, [(backend, device) for backend in backends])

    rows = report.rows(results)
    failed = sum(row["status"] == "FAIL" for row in rows)
    findings = [f"{failed} of {len(rows)} rows fail"] if failed else []
    if not any(row["cases"] for row in rows if row["backend"] == backends[0]):
        findings.append(f"the {backends[0]} back end ran no case")
    return {
        "ok": not findings,
        "device": device,
        "device_name": machine.device_name(device),
        "versions": versions.installed(),
        "rows": rows,
        "findings": findings,
    }


def _show(report: dict[str, Any]) -> Iterator[RenderableType]:
    columns = ("variant", "back end", "dtype", "cases", "worst error", "tolerance", "result")
    yield table(columns, map(_cells, report["rows"]))
    yield ""
    yield "Errors are fractions of the largest value, against the further of the two oracles."
    yield f"Device: {report['device']}, {report['device_name']}"
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items())
    yield from (f"Finding: {finding}" for finding in report["findings"])
    if report["ok"]:
        yield "Every row that ran is within its tolerance."


def _cells(row: dict[str, Any]) -> tuple[object, ...]:
    error = "" if row["error"] is None else f"{row['error']:.1e}"
    where = row["worst_case"] if row["status"] == "FAIL" else None
    result = ": ".join(filter(None, (row["status"], where, row["note"])))
    subject = row["variant"], row["backend"], row["dtype"], row["cases"]
    return *subject, error, f"{row['tolerance']:.1e}", result
