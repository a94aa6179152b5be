"""NVIDIA, AMD and Ascend: one Triton launch for query and key."""

import os
from functools import partial
from importlib import import_module
from typing import Any

from hwplugin_ops.rope.backends.strided import bind_strided
from hwplugin_ops.rope.call import Rotation
from hwplugin_ops.rope.kernel import Kernel, Limits

# Triton's interpreter runs the kernel on CPU tensors, which checks its numbers with no GPU.
DEVICES = ("cuda", "cpu") if os.environ.get("TRITON_INTERPRET") == "1" else ("cuda",)


def load() -> str:
    import_module("hwplugin_ops.rope.backends.triton_launch")
    return "a GPU"


def load_for_ascend() -> str:
    import_module("triton.backends.ascend")
    load()
    return "Ascend"


def bind_layout(*arguments: Any) -> Rotation:
    from hwplugin_ops.rope.backends import triton_launch

    return triton_launch.bind(*arguments)


KERNELS = (
    Kernel(
        backend="triton",
        name="triton",
        limits=Limits(devices=DEVICES),
        bind=partial(bind_strided, bind_layout),
        load=load,
        traceable=False,
    ),
    Kernel(
        backend="triton",
        name="triton-ascend",
        # One head must fit in a tile.
        limits=Limits(devices=("npu",), rotary_dims=range(2, 2049)),
        bind=partial(bind_strided, bind_layout),
        load=load_for_ascend,
        traceable=False,
    ),
)
