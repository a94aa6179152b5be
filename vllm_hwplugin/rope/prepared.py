"""Decides whether cos and sin rows that were gathered earlier still belong to the positions.

Comparing the positions' values would make the host wait for the device. So rows are reused only
for the same tensor object, and only if it cannot have been overwritten: its version counter says
so, or, since `inference_mode` keeps no such counter, the runner vouches for one forward pass.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

from torch import Tensor
from torch.compiler import is_compiling
from vllm.forward_context import is_forward_context_available


class Runner:
    """What the model runner of this process promises and expects."""

    # Inside `step`: the layers that hold rows of this step.
    holders: ClassVar[list[Any] | None] = None
    # vllm-gaudi prepares right before each forward pass, and deletes the rows after it.
    prepares_each_step = False
    # vllm-ascend has a caller that ignores the result and reads its contiguous query again.
    expects_in_place = False


@contextmanager
def step() -> Iterator[None]:
    """Surround one forward pass, during which no positions tensor is overwritten.

    The first layer gathers cos and sin, the others share them, and they are dropped on exit.
    """
    holders: list[Any] = []
    outer, Runner.holders = Runner.holders, holders
    try:
        yield
    finally:
        Runner.holders = outer
        for layer in holders:
            layer.drop_cos_sin()


def versions(*tensors: Tensor | None) -> list[int] | None:
    """The tensors' version counters, or None if a write could go unnoticed."""
    present = [tensor for tensor in tensors if tensor is not None]
    if is_compiling() or any(tensor.is_inference() for tensor in present):
        return None
    return [tensor._version for tensor in present]


def runner_vouches_for(layer: Any) -> bool:
    if Runner.prepares_each_step:
        return is_forward_context_available()
    return Runner.holders is not None and layer in Runner.holders
