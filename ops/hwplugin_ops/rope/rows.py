"""Looks up cos and sin rows with torch operations, for kernels that cannot do so themselves."""

from functools import cache

import torch
from torch import Tensor

from hwplugin_ops.rope.call import position_error
from hwplugin_ops.rope.spec import RopeSpec


def table_rows(spec: RopeSpec, positions: Tensor, table: Tensor) -> Tensor:
    """The row of each position, always inside the table.

    A position past the table is an error on the CPU. On an accelerator it gets the last row,
    because looking at it would make the host wait for the device.
    """
    limit = table.shape[0]
    if positions.device.type == "cpu":
        positions = torch.ops.hwplugin.checked_positions(positions, limit, spec.signed_positions)
    if spec.signed_positions:
        positions = positions.abs()
    return positions.clamp(0, limit - 1)


def gather(
    spec: RopeSpec, positions: Tensor, table: Tensor, multi_axis: bool
) -> tuple[Tensor, Tensor]:
    """cos and sin, each `[tokens, 1, rotary_dim // 2]`."""
    positions = positions.flatten()
    half = spec.rotary_dim // 2
    rows = table.index_select(0, table_rows(spec, positions, table)).unflatten(1, (2, half))
    if spec.signed_positions:
        cos, sin = rows.chunk(2, dim=1)
        rows = torch.cat((cos, torch.where(positions[:, None, None] < 0, -sin, sin)), dim=1)
    if multi_axis:
        by_axis = rows.chunk(spec.num_axes)
        masks_of = _axis_masks if torch.compiler.is_compiling() else _cached_axis_masks
        masks = masks_of(spec.axes, spec.num_axes, table.device)
        rows = by_axis[0]
        for axis in range(1, spec.num_axes):
            rows = torch.where(masks[axis], by_axis[axis], rows)
    return rows[:, :1], rows[:, 1:]


def widen(spec: RopeSpec, values: Tensor) -> Tensor:
    """From one value for each pair of channels to one for each channel."""
    if values.shape[-1] == spec.rotary_dim:
        return values
    if spec.is_neox_style:
        return torch.cat((values, values), dim=-1)
    return torch.stack((values, values), dim=-1).flatten(-2)


def _axis_masks(axes: tuple[int, ...] | None, num_axes: int, device: torch.device) -> Tensor:
    assert axes is not None
    return torch.tensor([[own == axis for own in axes] for axis in range(num_axes)], device=device)


_cached_axis_masks = cache(_axis_masks)


# An operator, so that a compiled graph keeps the check and its message.
@torch.library.custom_op("hwplugin::checked_positions", mutates_args=())
def _checked_positions(positions: Tensor, limit: int, signed: bool) -> Tensor:
    outside = positions >= limit
    if signed:
        outside |= positions <= -limit
    if outside.any():
        raise position_error(int(positions[outside][0]), limit)
    return positions.clone()


@_checked_positions.register_fake
def _(positions: Tensor, limit: int, signed: bool) -> Tensor:
    return torch.empty_like(positions)
