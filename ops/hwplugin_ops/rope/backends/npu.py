"""Huawei Ascend: `npu_mrope` where its limits allow, else `npu_rotary_mul`."""

from functools import partial

import torch
from torch import Tensor

from hwplugin_ops.rope import rows
from hwplugin_ops.rope.backends.elementwise import bind_elementwise
from hwplugin_ops.rope.call import Call, Rotated, Rotation
from hwplugin_ops.rope.kernel import Kernel, Limits
from hwplugin_ops.rope.spec import sectioned_axes

SOC_VERSIONS = {"310P": range(200, 206), "A2": range(220, 226), "A3": range(250, 256)}
# The sections that Huawei documents. Its interleaved mode needs CANN 9, so we do not use it.
MROPE_SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])


def load() -> str:
    import torch_npu

    version = torch_npu.npu.get_soc_version()
    families = (name for name, versions in SOC_VERSIONS.items() if version in versions)
    return next(families, f"SoC version {version}")


def rotary_mode(is_neox_style: bool) -> str:
    return "half" if is_neox_style else "interleave"


def bind_mrope(call: Call, *examples: Tensor | None) -> Rotation:
    """One operator gathers the rows and rotates both query and key."""
    import torch_npu

    spec = call.spec
    sections = None
    if call.multi_axis and spec.axes is not None:
        sections = [spec.axes.count(axis) for axis in range(spec.num_axes)]

    def rotation(positions: Tensor, table: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        assert key is not None
        positions = positions.flatten(1 if call.multi_axis else 0)
        new_query, new_key = torch_npu.npu_mrope(
            rows.table_rows(spec, positions, table),
            query.reshape(call.tokens, -1),
            key.reshape(call.tokens, -1),
            table,
            spec.head_size,
            mrope_section=sections,
            rotary_mode=rotary_mode(spec.is_neox_style),
        )
        new_query, new_key = new_query.reshape(query.shape), new_key.reshape(key.shape)
        if call.form.in_place:
            return query.copy_(new_query), key.copy_(new_key)
        return new_query, new_key

    return rotation


def turn(x: Tensor, cos: Tensor, sin: Tensor, is_neox_style: bool) -> Tensor:
    import torch_npu

    # The operator would round float32 rows to the dtype of x.
    dtype = torch.promote_types(x.dtype, cos.dtype)
    # Tokens go on the second of four dimensions, the only one of unlimited length.
    x, cos, sin = x.to(dtype)[None], cos.to(dtype)[None], sin.to(dtype)[None]
    return torch_npu.npu_rotary_mul(x, cos, sin, rotary_mode(is_neox_style))[0]


KERNELS = (
    Kernel(
        backend="npu",
        name="npu_mrope",
        limits=Limits(
            devices=("npu",),
            chips=("A2", "A3"),
            alignment=64,
            axes=tuple(sectioned_axes(sections) for sections in MROPE_SECTIONS),
            general=False,
        ),
        bind=bind_mrope,
        load=load,
    ),
    Kernel(
        backend="npu",
        name="npu_rotary_mul",
        limits=Limits(
            devices=("npu",), chips=("A2", "A3"), rotary_dims=range(2, 896), max_heads=999
        ),
        bind=partial(bind_elementwise, turn),
        load=load,
    ),
    Kernel(
        backend="npu",
        name="npu_rotary_mul on 310P",
        limits=Limits(
            devices=("npu",),
            chips=("310P",),
            dtypes=(torch.float16, torch.float32),
            gptj_style=False,
            rotary_dims=range(128, 129),
            max_heads=999,
        ),
        bind=partial(bind_elementwise, turn),
        load=load,
    ),
)
