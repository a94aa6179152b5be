"""Compares a kernel with the reference on the real device, before anyone relies on it."""

import torch
from torch import Tensor

from hwplugin_ops.rope import choice, dispatch
from hwplugin_ops.rope.api import Rope
from hwplugin_ops.rope.call import Form, Rotated, check_call
from hwplugin_ops.rope.kernel import Kernel, Request

PROBE_ROWS, PROBE_TOKENS, QUERY_HEADS, KEY_HEADS = 32, 7, 3, 2
# Of the largest value. 16-bit arithmetic stays well inside; a wrong rotation is off by about 1.
TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 4e-3, torch.float32: 1e-3}

_passed: set[tuple[str, Request]] = set()


def self_check(
    rope: Rope,
    device: torch.device | str,
    dtype: torch.dtype,
    table_dtype: torch.dtype | None = None,
) -> choice.Choice:
    """Probe the kernels that `rope` would use, and return the choice that stands afterwards.

    A kernel that is wrong or raises is not used again in this process, and the log gives the
    numbers. If its back end was forced, that is a `BackendError`. Call this before compiling.
    """
    device, table_dtype = torch.device(device), table_dtype or dtype
    for rows_given in (False, True):
        request = Request(rope.spec, device.type, dtype, table_dtype, rows_given)
        while (kernel := choice.choose_and_log(request, rope.forced)).backend != "reference":
            if (kernel.name, request) in _passed:
                break
            if fault := _fault(kernel, request, device):
                choice.logger.warning("RoPE kernel %s %s; it is not used", kernel.name, fault)
                choice.failed_checks[choice.check_key(kernel, request)] = fault
                dispatch.forget_plans()
            else:
                _passed.add((kernel.name, request))
    return rope.choice(device, dtype, table_dtype)


def forget_self_checks() -> None:
    """Trust every kernel again, and probe anew when asked."""
    _passed.clear()
    choice.failed_checks.clear()
    dispatch.forget_plans()


def _fault(kernel: Kernel, request: Request, device: torch.device) -> str | None:
    # The reference runs on the CPU, so that it shares no fault with the device.
    reference = Rope(request.spec, "reference")
    positions, table, query, key = _probe(request)
    expected = _joined(reference.apply(positions, table, query.float(), key.float()))
    source = reference.gather(positions, table) if request.rows_given else (positions, table)
    first, second, query, key = (tensor.to(device) for tensor in (*source, query, key))
    call = check_call(request.spec, Form(request.rows_given), first, second, query, key)
    try:
        rotated = kernel.bind(call, first, second, query, key)(first, second, query, key)
        error = (_joined(rotated) - expected).abs().max().item()
    except Exception as failure:  # A vendor's library can raise anything.
        return f"failed its self-check with {type(failure).__name__}: {failure}"
    allowed = TOLERANCES[request.dtype] * expected.abs().max().item()
    if error <= allowed:
        return None
    return f"failed its self-check in {request.dtype}: error {error:.3g}, allowed {allowed:.3g}"


def _joined(rotated: Rotated) -> Tensor:
    return torch.cat([x.cpu().float() for x in rotated if x is not None], dim=1)


def _probe(request: Request) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Positions, table, query and key. Random angles make every frequency and axis count."""
    spec, rows = request.spec, PROBE_ROWS
    generator = torch.Generator().manual_seed(0)
    with torch.device("cpu"):
        angles = 6 * torch.rand(
            rows, spec.rotary_dim // 2, generator=generator, dtype=torch.float32
        )
        angles[:, spec.turning_pairs or spec.rotary_dim :] = 0
        table = torch.cat((angles.cos(), angles.sin()), dim=1).to(request.table_dtype)
        lowest = 1 - rows if spec.signed_positions else 0
        positions = torch.randint(lowest, rows, (spec.num_axes, PROBE_TOKENS), generator=generator)
        query, key = (
            torch.randn(PROBE_TOKENS, heads, spec.head_size, generator=generator).to(request.dtype)
            for heads in (QUERY_HEADS, KEY_HEADS)
        )
    return positions.squeeze(0), table, query, key
