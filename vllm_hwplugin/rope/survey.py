"""Readies a built model's RoPE for serving, and says how each layer will run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from vllm.logger import init_logger
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb
from vllm.platforms import current_platform

from hwplugin_ops.rope import Choice, Rope, RopeSpec, self_check
from vllm_hwplugin.rope import modeling
from vllm_hwplugin.rope.layer import PositionRope
from vllm_hwplugin.rope.modeling_dynamic import fix_dynamic_bases
from vllm_hwplugin.rope.override import Override, is_switched_off
from vllm_hwplugin.rope.registry import LEFT_ALONE

logger = init_logger(f"vllm.{__name__}")

CACHE_MARK = "hwplugin_rope"


@dataclass(frozen=True)
class RopeReport:
    """One rope layer or function. Attention layers share them; `uses` counts those that do."""

    name: str
    variant: str
    route: str  # "vllm" or "transformers"
    backend: str | None  # None if the rotation is not ours
    table_bytes: int = 0
    fallback: str | None = None
    uses: int = 1

    def __str__(self) -> str:
        parts = [
            f"{self.variant} through {self.route}",
            f"{self.backend} back end" if self.backend else "left as it is",
            f"table of {self.table_bytes / 2**20:.1f} MiB" if self.table_bytes else None,
            self.fallback,
        ]
        return f"{self.name} (x{self.uses}): {', '.join(filter(None, parts))}"


def attach(
    model: nn.Module, vllm_config: Any, device: torch.device | str | None = None
) -> list[RopeReport]:
    """Open the Transformers route, check each back end on the device, and log the outcome.

    Call it once the model is built and before it is compiled. The model may be on the meta
    device; `device` is where it would run, by default the platform's.
    """
    device = torch.device(device or current_platform.device_type)
    dtype = vllm_config.model_config.dtype
    switched_off = is_switched_off("rotary_embedding", vllm_config)

    # Layers that differ in their name alone, such as a tower's, make one report.
    uses: Counter[RopeReport] = Counter()
    names: dict[RopeReport, str] = {}
    for path, layer in _rope_layers(model):
        parent = model.get_submodule(path.rpartition(".")[0])
        report = _layer_report(layer, parent, device, dtype, switched_off)
        uses[report] += 1
        names.setdefault(report, path)
    reports = [replace(report, name=names[report], uses=count) for report, count in uses.items()]

    for routed in modeling.route(model, switched_off):
        report = RopeReport(routed.name, routed.variant, "transformers", None, uses=routed.uses)
        if routed.reason:
            reports.append(replace(report, fallback=routed.reason))
        choices = [_checked(Rope(spec), device, dtype, dtype, True) for spec in routed.specs]
        reports += dict.fromkeys(_with_choice(report, choice) for choice in choices)

    if not switched_off:
        fix_dynamic_bases(model, vllm_config.model_config.max_model_len)

    for report in reports:
        logger.info("RoPE %s", report)
    _mark_compile_cache(vllm_config.compilation_config, reports)
    return reports


def _rope_layers(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """A shared layer comes once for each use. A layer's own helpers do not come at all."""
    inside = None
    for path, module in model.named_modules(remove_duplicate=False):
        if inside and path.startswith(inside):
            continue
        if any(".layers.rotary_embedding." in base.__module__ for base in type(module).__mro__):
            inside = f"{path}."
            yield path, module


def _layer_report(
    layer: Any, parent: nn.Module, device: torch.device, dtype: torch.dtype, switched_off: bool
) -> RopeReport:
    tables = [table for name, table in layer.named_buffers() if "cos_sin_cache" in name]
    variant = getattr(layer, "variant", type(layer).__name__)
    report = RopeReport("", variant, "vllm", None, sum(table.nbytes for table in tables))
    if not isinstance(layer, Override):
        return replace(report, fallback=_why_not_ours(layer, switched_off))
    if getattr(layer, "_forward_method", layer.forward_oot) != layer.forward_oot:
        return replace(report, fallback=f"switched off by -{layer.name}")

    if isinstance(layer, ApplyRotaryEmb):
        size = modeling.head_size_of(parent)
        rope = Rope(RopeSpec(size, size, layer.is_neox_style))
        return _with_choice(report, _checked(rope, device, dtype, dtype, rows_given=True))
    takes_positions = isinstance(layer, PositionRope)
    choice = _checked(layer.rope, device, dtype, tables[0].dtype, rows_given=not takes_positions)
    if takes_positions:
        layer.shares_rows = choice.kernel.limits.general
    return _with_choice(report, choice)


def _why_not_ours(layer: nn.Module, switched_off: bool) -> str:
    if switched_off:
        return "switched off by -rotary_embedding"
    cls = type(layer)
    if cls.__name__ in LEFT_ALONE:
        return LEFT_ALONE[cls.__name__]
    if cls.__module__.startswith("vllm.model_executor.layers."):
        return "not safe to take over beside this platform's plugin"
    return f"{cls.__module__} defines it"


def _checked(
    rope: Rope, device: torch.device, dtype: torch.dtype, table_dtype: torch.dtype, rows_given: bool
) -> Choice:
    self_check(rope, device, dtype, table_dtype)
    return rope.choice(device, dtype, table_dtype, rows_given)


def _with_choice(report: RopeReport, choice: Choice) -> RopeReport:
    reasons = [f"not {backend}: {reason}" for backend, reason in choice.refusals.items()]
    return replace(report, backend=choice.backend, fallback="; ".join(reasons) or None)


def _mark_compile_cache(compilation_config: Any, reports: list[RopeReport]) -> None:
    """`custom_ops` is part of the key of vLLM's compile cache, and installed plugins are not.

    Without a mark, a graph compiled without us, or with another back end, would be loaded.
    """
    for backend in sorted({report.backend for report in reports if report.backend}):
        mark = f"{CACHE_MARK}_{backend}"
        compilation_config.enabled_custom_ops[mark] = 1
        if f"+{mark}" not in compilation_config.custom_ops:
            compilation_config.custom_ops.append(f"+{mark}")
