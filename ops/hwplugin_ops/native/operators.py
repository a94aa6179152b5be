"""Makes kernels visible to `torch.compile`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

_library = torch.library.Library("hwplugin", "FRAGMENT")


def torch_op(
    *, mutates: Sequence[str] = (), fake: Callable[..., Any] = lambda *arguments: None
) -> Callable[[Function], Function]:
    """Register an annotated function of CPU tensors as `torch.ops.hwplugin.<its name>`.

    `fake` makes an empty result of the right shape. The decorated function takes positional
    arguments; it is one node in a traced graph, and skips torch's dispatcher in eager mode.
    """

    def register(function: Function) -> Function:
        name = function.__name__
        _library.define(name + torch.library.infer_schema(function, mutates_args=mutates))
        _library.impl(name, function, "CPU")
        torch.library.register_fake(f"hwplugin::{name}", fake, lib=_library)
        operator = getattr(torch.ops.hwplugin, name).default

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return operator(*arguments) if is_compiling() else function(*arguments)

        return cast(Function, call)

    return register
