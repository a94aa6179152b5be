"""Chooses the tiles and the grid of the Triton kernel."""

from functools import cache

import torch
import triton
from torch import Tensor

from hwplugin_ops.rope.backends import triton_kernel
from hwplugin_ops.rope.backends.strided import Layout
from hwplugin_ops.rope.call import Call, Rotated, Rotation

# 16 for each thread of four warps. In float32 it is a twelfth of Ascend's usable unified buffer.
TILE_ELEMENTS = 2048
# The largest grid that Ascend takes, and plenty to fill a GPU.
MAX_PROGRAMS = 65535


def bind(call: Call, layout: Layout, first: Tensor, second: Tensor, query: Tensor) -> Rotation:
    spec, form = call.spec, call.form
    half = spec.rotary_dim // 2
    tile_pairs = triton.next_power_of_2(half)
    heads = layout.query.heads, layout.key.heads
    tile_heads = max(1, min(TILE_ELEMENTS // (2 * tile_pairs), triton.next_power_of_2(max(heads))))
    tiles = call.tokens * sum(triton.cdiv(count, tile_heads) for count in heads)
    launch = triton_kernel.rotate[(min(tiles, _max_programs(query.device)),)]

    sizes = (
        *(tiles, layout.rows, layout.axis_stride, layout.position_stride),
        *(layout.cos_stride, layout.sin_stride),
        *layout.query,
        *layout.key,
    )
    constants = {
        "HALF": half,
        "NEOX": spec.is_neox_style,
        "INVERSE": spec.inverse,
        "SIGNED": spec.signed_positions and not form.rows_given,
        "ROWS_GIVEN": form.rows_given,
        "WIDENED": layout.widened,
        "MULTI_AXIS": call.multi_axis,
        "FIRST": spec.first_channel,
        "COPIED_FROM": spec.first_other_channel,
        "COPIED": 0 if form.in_place else spec.head_size - spec.rotary_dim,
        "TILE_HEADS": tile_heads,
        "TILE_PAIRS": tile_pairs,
    }
    axes = None if spec.axes is None else _axes_on(query.device, spec.axes)

    def rotation(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        new_query, new_key = query, key
        if not form.in_place:
            new_query = torch.empty_like(query)
            new_key = None if key is None else torch.empty_like(key)
        source = (None, axes, first, second) if form.rows_given else (first, axes, second, second)
        keys = (query, new_query) if key is None else (key, new_key)
        with torch.cuda.device_of(query):
            launch(*source, query, new_query, *keys, *sizes, **constants)
        return new_query, new_key

    return rotation


@cache
def _max_programs(device: torch.device) -> int:
    if device.type != "npu":
        return MAX_PROGRAMS
    # Ascend runs programs beyond its vector cores in further, costly rounds.
    return triton.runtime.driver.active.utils.get_device_properties(device.index)["num_vectorcore"]


# Never freed, because a CUDA graph may hold its address.
@cache
def _axes_on(device: torch.device, axes: tuple[int, ...]) -> Tensor:
    return torch.tensor(axes, dtype=torch.int32, device=device)
