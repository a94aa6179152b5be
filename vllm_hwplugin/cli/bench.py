"""`vllm-hwplugin bench`."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import RenderableType

from vllm_hwplugin.cli.common import (
    DeviceOption,
    JsonOption,
    PlotOption,
    TrustRemoteCodeOption,
    finish,
    save_plot,
    table,
    working,
)
from vllm_hwplugin.doctor import versions
from vllm_hwplugin.errors import BadInput, one_line

if TYPE_CHECKING:
    from vllm_hwplugin.parity.cases import Case

MOST_TOKENS = 1 << 20


class Dtype(StrEnum):
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    FLOAT32 = "float32"


def bench(
    device: DeviceOption = "auto",
    model: Annotated[
        str | None, typer.Option(help="Use this model's RoPE and heads: a hub name or a folder.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Every variant, 1 to 32768 tokens.")] = False,
    case: Annotated[
        list[str] | None, typer.Option(help="Only this built-in case; may be repeated.")
    ] = None,
    tokens: Annotated[
        list[int] | None, typer.Option(min=1, max=MOST_TOKENS, help="May be repeated.")
    ] = None,
    dtype: Dtype = Dtype.BFLOAT16,
    compiled: Annotated[
        bool, typer.Option("--compiled", help="Also time both sides under torch.compile.")
    ] = False,
    cpp_python: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The Python of an environment with vLLM's CPU build."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the JSON to this file.")
    ] = None,
    plot: PlotOption = None,
    trust_remote_code: TrustRemoteCodeOption = False,
    as_json: JsonOption = False,
) -> None:
    """Time RoPE on this machine, beside stock vLLM and the limit that memory sets.

    Example: vllm-hwplugin bench --model Qwen/Qwen3-8B --plot rope.png
    """
    # The peer is stock vLLM, so no plugin may load and change it.
    os.environ["VLLM_PLUGINS"] = ""
    with working("Loading torch and vLLM") as step:
        for path in filter(None, (output, plot)):
            if not path.parent.is_dir():
                raise BadInput(f"cannot write {path}: there is no folder {path.parent}")
        if model and case:
            raise BadInput("give --model or --case, not both")

        from vllm_hwplugin.bench import summary, workload

        cases = _cases_of(model, trust_remote_code) if model else _built_in(case, full)
        counts = tokens or (workload.FULL_TOKENS if full else workload.QUICK_TOKENS)
        report = _measure(cases, list(counts), dtype, device, compiled, cpp_python, step)
        if output:
            _write(report, output)
        if plot:
            save_plot(summary.plot(report["rows"], _setting(report)), plot)
    finish(report, _show(report), as_json=as_json, ok=report["ok"])


def _built_in(names: list[str] | None, full: bool) -> list["Case"]:
    from vllm_hwplugin.bench.workload import built_in_cases

    cases = {case.name: case for case in built_in_cases(full or bool(names))}
    for name in names or ():
        if name not in cases:
            raise BadInput(f"unknown case {name!r}; choose from {'; '.join(cases)}")
    return [cases[name] for name in names or cases]


def _cases_of(model: str, trust_remote_code: bool) -> list["Case"]:
    from vllm_hwplugin.formats import hf
    from vllm_hwplugin.parity.model_cases import cases_of

    cases = cases_of(model, trust_remote_code)
    config = hf.load_config(model, trust_remote_code).get_text_config()
    heads = config.num_attention_heads
    key_heads = getattr(config, "num_key_value_heads", None) or heads
    distinct = {(case.name, case.neox): case for case in cases}
    return [replace(case, heads=(heads, key_heads)) for case in distinct.values()]


def _measure(
    cases: list["Case"],
    tokens: list[int],
    dtype: str,
    device: str,
    compiled: bool,
    cpp_python: Path | None,
    step: Callable[[str], None],
) -> dict[str, Any]:
    import torch

    from vllm_hwplugin import rope
    from vllm_hwplugin.bench import contenders, cpp_peer, run, summary, workload
    from vllm_hwplugin.parity import machine
    from vllm_hwplugin.parity.table import available

    device = machine.resolve_device(device)
    machine.backends_for(device)  # Refuses a bad HWPLUGIN_BACKEND.
    if cpp_python and device != "cpu":
        raise BadInput(f"--cpp-python is a peer for the CPU, not for {device}")
    if compiled and device not in ("cpu", "cuda"):
        raise BadInput(f"--compiled needs Inductor, which does not run on {device}")

    rope.register()
    rows: list[run.Row] = []
    with cpp_peer.start(cpp_python) if cpp_python else nullcontext() as peer:
        for case in available(cases):
            rows += run.rows_of(case, tokens, getattr(torch, dtype), device, compiled, peer, step)
    if not rows:
        raise BadInput(f"query and key would exceed the limit of {workload.MOST_BYTES >> 20} MiB")
    return {
        "ok": not any(name in row["faults"] for row in rows for name in contenders.OUR_NAMES),
        "device": device,
        "device_name": machine.device_name(device),
        "threads": torch.get_num_threads(),
        "dtype": dtype,
        "backends": sorted({backend for row in rows for backend in row["backends"]}),
        "versions": versions.installed() | ({contenders.CPP: peer.version} if peer else {}),
        "comparisons": list(summary.comparisons(rows)),
        "rows": rows,
    }


def _write(report: dict[str, Any], path: Path) -> None:
    try:
        path.write_text(json.dumps(report, indent=2))
    except OSError as error:
        raise BadInput(f"cannot write {path}: {one_line(error)}") from error


def _setting(report: dict[str, Any]) -> str:
    return (
        f"RoPE in {report['dtype']} on {report['device_name']}, {report['threads']} host threads, "
        f"back end {' and '.join(report['backends'])}"
    )


def _show(report: dict[str, Any]) -> Iterator[RenderableType]:
    from vllm_hwplugin.bench.contenders import NAMES

    rows = report["rows"]
    for subject in dict.fromkeys((row["case"], row["pairing"]) for row in rows):
        own = [row for row in rows if (row["case"], row["pairing"]) == subject]
        title = (
            "{case}: {heads[0]}+{heads[1]} heads of {head_size}, {rotary_dim} rotated, {pairing}"
        )
        lines = (_line(row, name) for row in own for name in NAMES if name in row["timings"])
        columns = ("tokens", "contender", "median µs", "spread", "GB/s", "time / ours")
        yield title.format(**own[0])
        yield table(columns, lines)
        for row in own:
            for name, fault in row["faults"].items():
                yield f"Not timed at {row['tokens']} tokens: {name} {fault}"
        yield ""
    yield table(
        ("our speed against", "geometric mean", "lowest", "at"),
        (
            (each["against"], f"{each['mean']:.2f}x", f"{each['lowest']:.2f}x", each["lowest_at"])
            for each in report["comparisons"]
        ),
    )
    yield ""
    yield _setting(report)
    yield ", ".join(f"{name} {version}" for name, version in report["versions"].items())


def _line(row: dict[str, Any], name: str) -> tuple[object, ...]:
    from vllm_hwplugin.bench.contenders import OURS
    from vllm_hwplugin.bench.summary import speed_up

    timing, ratio = row["timings"][name], speed_up(row, OURS, [name])
    figures = "{microseconds:,.1f} {spread:.0%} {gb_per_second:.1f}".format(**timing).split()
    return row["tokens"], name, *figures, "" if ratio is None else f"{ratio:.2f}"
