"""Checks each contender, then times those that are right."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from vllm.ir import enable_torch_wrap

from hwplugin_ops.rope import call_counts
from vllm_hwplugin.bench import contenders, timing
from vllm_hwplugin.bench.cpp_peer import CppPeer
from vllm_hwplugin.bench.workload import Workload, rotated_width, token_counts
from vllm_hwplugin.errors import one_line
from vllm_hwplugin.parity.cases import Case

# One case at one token count: `timings` by contender, and `faults` for those that were not timed.
Row = dict[str, Any]
WRONG = "gives wrong numbers"


def rows_of(
    case: Case,
    tokens: Sequence[int],
    dtype: torch.dtype,
    device: str,
    compiled: bool,
    peer: CppPeer | None,
    progress: Callable[[str], None],
) -> Iterator[Row]:
    entrants = contenders.Contenders(case, dtype, device, compiled)
    for count in token_counts(case, tokens, dtype):
        progress(f"{case.name}, {count} tokens")
        # Wrapped, stock's native path is an operator that only vLLM's own compiler can open.
        with torch.inference_mode(), enable_torch_wrap(False):
            row = _row(entrants, Workload.make(case, count, dtype, device), device, peer)
        yield row


def _row(
    entrants: contenders.Contenders, workload: Workload, device: str, peer: CppPeer | None
) -> Row:
    calls_before = call_counts.copy()
    calls, faults = contenders.limits(workload), {}
    for name, call in entrants.rotations(workload).items():
        if fault := _fault(workload, call):
            faults[name] = fault
        else:
            calls[name] = call
    samplers = {name: timing.sampler_of(call, device) for name, call in calls.items()}
    if peer and entrants.plain_table is not None:
        if peer.load(workload, entrants.plain_table):
            samplers[contenders.CPP] = peer.sample
        else:
            faults[contenders.CPP] = WRONG

    case = workload.case
    return {
        "case": case.name,
        "variant": case.variant,
        "pairing": "NeoX" if case.neox else "GPT-J",
        "heads": case.heads,
        "head_size": case.head_size,
        "rotary_dim": rotated_width(case),
        "tokens": len(workload.query),
        "backends": list(call_counts - calls_before),
        "faults": faults,
        "timings": {
            name: {
                "microseconds": result.microseconds,
                "spread": result.spread,
                # Each rotated byte is read once and written once.
                "gb_per_second": 2 * workload.rotated_bytes / result.microseconds / 1e3,
            }
            for name, result in timing.measure(samplers).items()
        },
    }


def _fault(workload: Workload, call: contenders.Call) -> str | None:
    try:
        return None if workload.is_rotated_by(call) else WRONG
    except Exception as error:  # A peer that crashes on a case is a result too.
        return f"raises {type(error).__name__}: {one_line(error)}"
