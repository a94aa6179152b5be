"""Runs cases on back ends, and compares the results with both oracles."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch import Tensor

from hwplugin_ops.rope import BackendError, call_counts
from vllm_hwplugin import rope
from vllm_hwplugin.parity import layers, oracles
from vllm_hwplugin.parity.cases import Case
from vllm_hwplugin.rope.registry import OVERRIDES

# Errors are fractions of the largest value. In 16 bits the table, a vendor's products and the
# result are each rounded once.
ROUNDING = {torch.float32: 1e-6, torch.bfloat16: 3 * 2**-8, torch.float16: 3 * 2**-11}
# vLLM and Transformers compute angles in float32, and so do we: this much for each position.
ANGLE_ROUNDING = 2**-22


@dataclass(frozen=True)
class Result:
    case: str
    variant: str
    backend: str
    dtype: str
    tolerance: float
    # Against whichever oracle is further away.
    error: float | None = None
    # Why there is no error: the case is outside the back end's limits, or the call went wrong.
    skipped: str | None = None
    fault: str | None = None

    @property
    def ok(self) -> bool:
        return not self.fault and (self.error or 0) <= self.tolerance


def available(cases: Iterable[Case]) -> list[Case]:
    """Those whose class this release of vLLM has."""
    variants = {"transformers", *(override.variant for override in OVERRIDES.values())}
    return [case for case in cases if case.variant in variants]


def tolerance(case: Case, dtype: torch.dtype) -> float:
    return ROUNDING[dtype] + ANGLE_ROUNDING * case.max_model_len


def error_of(actual: Tensor, expected: Tensor) -> float:
    difference = (actual.cpu().double() - expected).abs()
    return (difference.max() / expected.abs().max()).item()


def run(
    case: Case, targets: Iterable[tuple[str, str]], dtypes: Iterable[torch.dtype] = tuple(ROUNDING)
) -> Iterator[Result]:
    """A result for each dtype and each target, which is a back end and a device."""
    positions, query, key = oracles.inputs(case)
    try:
        library = torch.cat(oracles.by_library(case, positions, query, key), dim=1)
        no_oracle = None
    except (TypeError, KeyError, ValueError) as error:
        no_oracle = f"this release of {case.oracle} rejects the settings ({error})"
    formula = oracles.by_formula(case, positions, torch.cat((query, key), dim=1))
    for backend, device in targets:
        for dtype in dtypes:
            dtype_name = str(dtype).removeprefix("torch.")
            row = case.name, case.variant, backend, dtype_name, tolerance(case, dtype)
            if no_oracle:
                yield Result(*row, skipped=no_oracle)
                continue
            try:
                outputs = _outputs(case, backend, device, dtype, positions, query, key)
            except BackendError as refusal:
                yield Result(*row, skipped=str(refusal))
            except Exception as error:  # A vendor's library can raise anything.
                yield Result(*row, fault=f"{type(error).__name__}: {error}")
            else:
                yield Result(*row, max(error_of(outputs, library), error_of(outputs, formula)))


def _outputs(
    case: Case, backend: str, device: str, dtype: torch.dtype, positions: Tensor, *heads: Tensor
) -> Tensor:
    """Query and key, from a lone call and from one that shares a step's rows."""
    with patch.dict(os.environ, HWPLUGIN_BACKEND=backend):
        rotation = layers.as_rotation(case, layers.our_forward(case, dtype, device))
    outputs = []
    for scope in (nullcontext(), rope.step()):
        calls = call_counts[backend]
        with torch.inference_mode(), scope:
            rotated = rotation(
                positions.to(device), *(x.to(dtype).clone().to(device) for x in heads)
            )
        if call_counts[backend] == calls:
            raise RuntimeError(f"the {backend} back end was not called")
        if not all(x.isfinite().all() for x in rotated):
            raise RuntimeError("the result is not finite")
        if any(x.dtype != dtype for x in rotated):
            raise RuntimeError(f"the result is not {dtype}")
        outputs.append(torch.cat([x.cpu() for x in rotated], dim=1))
    return torch.stack(outputs)
