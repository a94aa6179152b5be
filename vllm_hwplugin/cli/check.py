"""`vllm-hwplugin check`."""

import json
import math
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from vllm_hwplugin.cli.common import (
    JsonOption,
    PlotOption,
    TrustRemoteCodeOption,
    finish,
    save_plot,
    table,
    working,
)

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from vllm_hwplugin.formats.compare import Comparison, Report, Side

_VERDICTS = {
    "match": "Match: the file's RoPE settings are the model's.",
    "mismatch": "Mismatch: the file does not rotate as the model does.",
    "cannot check": "Not confirmed: some of the settings cannot be checked.",
}
_LONGEST_LIST_SHOWN = 4


def check(
    file: Annotated[Path, typer.Argument(help="A GGUF, a Genie config or a config.json.")],
    model: Annotated[str, typer.Option(help="The original model: a hub name or a folder.")],
    context: Annotated[
        int | None,
        typer.Option(min=1, max=2**40, help="The deployed context length; by default the file's."),
    ] = None,
    plot: PlotOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Check that a converted or edited file rotates as its model does.

    JSON files may be up to 16 MiB.

    Example: vllm-hwplugin check genie_config.json --model Qwen/Qwen3-8B
    """
    with working(f"Checking {file}"):
        from vllm_hwplugin.formats.compare import check_file

        report = check_file(file, model, context, trust_remote_code)
        if plot and report.comparisons:
            save_plot(_draw(report.comparisons), plot)
        elif plot:
            report.notes.append("No plot was drawn, as nothing could be compared.")
    summary = {"verdict": report.verdict, **asdict(report)}
    finish(summary, _show(report), as_json=as_json, ok=report.verdict == "match")


def _show(report: "Report") -> Iterator[RenderableType]:
    for comparison in report.comparisons:
        file, model = _describe(comparison.file), _describe(comparison.model)
        yield f"{report.format}, {comparison.layers} layers, context {comparison.context}"
        yield table(["", "file", "model"], [(name, file[name], model[name]) for name in file])
        yield (
            f"Worst angle error: {comparison.worst_angle:.3g} rad "
            f"(pair {comparison.worst_pair}, position {comparison.context - 1})"
        )
        if comparison.differences:
            yield f"Different: {', '.join(comparison.differences)}"
        yield ""
    for fix in report.fixes:
        if fix.value is None:
            yield f"Fix: remove {fix.key}"
        else:
            now = "" if fix.found is None else f" (now {_value(fix.found)})"
            yield f"Fix: set {fix.key} to {_value(fix.value)}{now}"
    yield from (f"Finding: {finding}." for finding in report.findings)
    yield from (f"Cannot check: {reason}." for reason in report.unchecked)
    yield from (f"Note: {note}" for note in report.notes)
    yield _VERDICTS[report.verdict]


def _describe(side: "Side") -> dict[str, object]:
    layout = " interleaved" if side.interleaved else ""
    return {
        "head size": side.head_size,
        "rotated channels": side.rotary_dim,
        "theta": _value(side.theta),
        "scaling": side.scaling,
        "magnitude": _value(side.magnitude),
        "sections": f"{side.sections}{layout}" if side.sections else "none",
    }


def _value(value: Any) -> str:
    if isinstance(value, list) and len(value) > _LONGEST_LIST_SHOWN:
        return f"[{_value(value[0])} ... {_value(value[-1])}; --json has all {len(value)}]"
    return f"{value:.9g}" if isinstance(value, float) else json.dumps(value)


def _draw(comparisons: list["Comparison"]) -> "Figure":
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6 * len(comparisons), 4))
    for index, comparison in enumerate(comparisons, start=1):
        axes = figure.add_subplot(1, len(comparisons), index)
        for name, side, style in (("model", comparison.model, "-"), ("file", comparison.file, ".")):
            # A pair that does not turn has no wavelength.
            lengths = [math.tau / f if f > 1e-25 else math.nan for f in side.frequencies]
            axes.semilogy(lengths, style, label=name)
        axes.axhline(comparison.context, color="grey", linestyle=":", label="context")
        axes.set(xlabel="pair", ylabel="wavelength in tokens")
        axes.set_title(f"{comparison.layers} layers, context {comparison.context}")
        axes.legend()
    return figure
