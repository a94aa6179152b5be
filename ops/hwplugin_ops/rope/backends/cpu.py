"""The CPU: one vectorised pass over query and key, on torch's threads."""

from functools import partial
from importlib import import_module
from typing import Any

from hwplugin_ops.rope.backends.strided import bind_strided
from hwplugin_ops.rope.call import Rotation
from hwplugin_ops.rope.kernel import Kernel, Limits


def load() -> str:
    import_module("hwplugin_ops.rope.backends.cpu_launch")
    return "a CPU"


def bind_layout(*arguments: Any) -> Rotation:
    from hwplugin_ops.rope.backends import cpu_launch

    return cpu_launch.bind(*arguments)


KERNELS = (
    Kernel(
        backend="cpu",
        name="numba",
        limits=Limits(devices=("cpu",)),
        bind=partial(bind_strided, bind_layout),
        load=load,
        traceable=False,
    ),
)
