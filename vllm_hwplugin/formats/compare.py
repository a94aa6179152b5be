"""Does a file rotate as a model does? Both sides become numbers, and those are compared."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from vllm_hwplugin.errors import BadInput, Unsupported
from vllm_hwplugin.formats import genie, gguf_rope, hf, hf_rope, row_order
from vllm_hwplugin.formats.gguf_file import GgufFile, is_gguf
from vllm_hwplugin.formats.json_file import read_json
from vllm_hwplugin.formats.rope import (
    ALL_LAYERS,
    ORIGINAL_LENGTH,
    TOLERANCE,
    Rope,
    Statement,
    same_frequencies,
    same_value,
)


@dataclass
class Side:
    """One side's numbers."""

    head_size: int
    rotary_dim: int
    theta: float
    scaling: str
    magnitude: float
    sections: list[int]
    interleaved: bool
    frequencies: list[float]


@dataclass
class Comparison:
    layers: str
    context: int
    file: Side
    model: Side
    worst_angle: float  # radians, at the last position
    worst_pair: int
    differences: list[str]


@dataclass
class Fix:
    key: str
    found: Any
    value: Any  # None: remove the key


@dataclass
class Report:
    format: str = "GGUF"
    comparisons: list[Comparison] = field(default_factory=list)
    fixes: list[Fix] = field(default_factory=list)
    findings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        if self.findings or any(comparison.differences for comparison in self.comparisons):
            return "mismatch"
        return "cannot check" if self.unchecked else "match"


def check_file(
    path: Path, model: str, context: int | None = None, trust_remote_code: bool = False
) -> Report:
    report = Report()
    try:
        file = GgufFile(path) if is_gguf(path) or path.suffix.lower() == ".gguf" else None
        content = {} if file else read_json(path)
        config = hf.load_config(model, trust_remote_code)
        if file:
            statement = gguf_rope.read_statement(file)
            _check_row_order(file, hf.find_config(model).parent, statement)
        elif content.keys() & genie.TOP_KEYS:
            report.format = "Genie"
            statement = genie.read_statement(content)
        elif "model_type" in content:
            report.format = "config.json"
            statement = hf_rope.read_statement(content, str(path), config)
        else:
            raise BadInput(
                f"{path} is neither a Genie config (no 'dialog' or 'text-generator') "
                "nor a config.json (no 'model_type')"
            )
        report.findings, report.unchecked = statement.findings, statement.unchecked
        report.notes = statement.notes
        _compare_all(statement, hf_rope.read_ropes(config), context or statement.context, report)
    except Unsupported as error:
        report.unchecked.append(str(error))
    return report


def _check_row_order(file: GgufFile, folder: Path, statement: Statement) -> None:
    try:
        if row_order.is_ordered(file, folder):
            statement.notes.append("The order of q rows agrees with the model's weights.")
        else:
            statement.findings.append(
                f"The q rows are not ordered as {file.architecture} pairs them: convert it again"
            )
    except Unsupported as reason:
        statement.notes.append(f"The order of q and k rows was not compared: {reason}.")


def _compare_all(
    statement: Statement, model: dict[str, Rope], context: int, report: Report
) -> None:
    limit = max(rope.context_limit for rope in model.values())
    if context > limit:
        report.findings.append(f"The context of {context} is beyond the model's {limit}")
    layer_types = statement.ropes if ALL_LAYERS in model else model
    for layers in layer_types:
        stated = statement.ropes.get(layers) or statement.ropes.get(ALL_LAYERS)
        if stated is None:
            report.unchecked.append(f"the file says nothing about {layers} layers")
            continue
        wanted = model.get(layers) or model[ALL_LAYERS]
        # LongRoPE has a second list of factors for contexts up to its original length.
        shorter = {
            r.scaling[ORIGINAL_LENGTH] for r in (stated, wanted) if r.rope_type == "longrope"
        }
        lengths = [context, *sorted(length for length in shorter if length < context)]
        comparisons = [_compare(layers, stated, wanted, length) for length in lengths]
        report.comparisons += comparisons
        if any(comparison.differences for comparison in comparisons):
            _add_fixes(statement, stated, wanted, layers, report)


def _side(rope: Rope, context: int) -> Side:
    frequencies, magnitude = rope.rotation(context)
    factor = f" x{rope.scaling['factor']:g}" if "factor" in rope.scaling else ""
    return Side(
        head_size=rope.head_size,
        rotary_dim=rope.rotary_dim,
        theta=rope.theta,
        scaling="none" if rope.rope_type == "default" else rope.rope_type + factor,
        magnitude=magnitude,
        sections=list(rope.sections),
        interleaved=rope.interleaved,
        frequencies=frequencies.tolist(),
    )


def _compare(layers: str, stated: Rope, wanted: Rope, context: int) -> Comparison:
    file, model = _side(stated, context), _side(wanted, context)
    # A pair that only one side rotates stands still on the other.
    pairs = max(len(file.frequencies), len(model.frequencies))
    ours, theirs = (np.pad(s.frequencies, (0, pairs - len(s.frequencies))) for s in (file, model))
    angles = np.abs(ours - theirs) * (context - 1)
    agrees = {
        "head size": file.head_size == model.head_size,
        "rotated channels": file.rotary_dim == model.rotary_dim,
        "frequencies": same_frequencies(ours, theirs),
        "magnitude": abs(file.magnitude - model.magnitude) <= TOLERANCE * model.magnitude,
        "sections": (file.sections, file.interleaved) == (model.sections, model.interleaved),
    }
    differences = [name for name, same in agrees.items() if not same]
    return Comparison(
        layers, context, file, model, float(angles.max()), int(angles.argmax()), differences
    )


def _add_fixes(
    statement: Statement, stated: Rope, wanted: Rope, layers: str, report: Report
) -> None:
    try:
        found, needed = statement.spell(stated, layers), statement.spell(wanted, layers)
    except Unsupported as reason:
        report.notes.append(f"No fix can be given: {reason}.")
        return
    for key in found | needed:
        fix = Fix(key, found.get(key), needed.get(key))
        if not same_value(fix.found, fix.value) and fix not in report.fixes:
            report.fixes.append(fix)
