"""Takes a call to its kernel, in eager mode and under torch.compile.

For one token the cost of RoPE is Python. So a call is checked and given a kernel only the first
time that its shapes, strides and dtypes are seen; later calls look the result up.
"""

import json
from collections import Counter
from dataclasses import asdict, replace
from functools import cache
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hwplugin_ops.rope import choice
from hwplugin_ops.rope.backends import KERNELS
from hwplugin_ops.rope.call import Call, Form, Rotated, Rotation, check_call
from hwplugin_ops.rope.kernel import Request
from hwplugin_ops.rope.spec import RopeSpec

MAX_PLANS = 1024

# Calls by back end, in this process. A compiled graph counts only for `cpu` and `triton`: the
# other back ends become part of the graph.
call_counts: Counter[str] = Counter()

# The plans of every dispatcher, so that a failed self-check can withdraw them all.
_plans: dict[tuple, tuple[Rotation, str]] = {}


def forget_plans() -> None:
    _plans.clear()


class Dispatcher:
    """One form of call for one spec.

    With `row_width` set, the spec's sizes are placeholders: the head size is the query's last
    dimension, and each entry of a cos row stands for that many channels.
    """

    def __init__(self, spec: RopeSpec, form: Form, forced: str | None, row_width: int = 0) -> None:
        self.spec, self.form, self.forced, self.row_width = spec, form, forced, row_width
        # Compiled graphs outlive the process, so they name a dispatcher by its settings.
        self.settings = json.dumps([asdict(spec), asdict(form), forced, row_width])

    def run(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        if is_compiling():
            return self._trace(first, second, query, key)
        return self.run_eagerly(first, second, query, key)

    def run_eagerly(
        self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None
    ) -> Rotated:
        other = query if key is None else key
        # fmt: off
        signature = (
            self.settings, key is None, query.requires_grad or other.requires_grad,
            first.shape, first.stride(), first.dtype, first.device,
            second.shape, second.stride(), second.dtype, second.device,
            query.shape, query.stride(), query.dtype, query.device,
            other.shape, other.stride(), other.dtype, other.device,
        )
        # fmt: on
        plan = _plans.get(signature)
        if plan is None:
            if len(_plans) >= MAX_PLANS:
                forget_plans()
            plan = _plans[signature] = self._plan(first, second, query, key)
        rotation, backend = plan
        call_counts[backend] += 1
        return rotation(first, second, query, key)

    def _check(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Call:
        spec = self.spec
        if self.row_width:
            head_size, width = index(query.shape[-1]), index(first.shape[-1])
            spec = RopeSpec(head_size, width * self.row_width, spec.is_neox_style, spec.trailing)
        return check_call(spec, self.form, first, second, query, key)

    def _plan(
        self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None
    ) -> tuple[Rotation, str]:
        call = self._check(first, second, query, key)
        request = Request(call.spec, *_facts(call, second, query, key))
        kernel = choice.choose_and_log(request, self.forced)
        if call.tokens == 0:
            return _keep if self.form.in_place else _copy, kernel.backend
        return kernel.bind(call, first, second, query, key), kernel.backend

    def _trace(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        call = self._check(first, second, query, key)
        sizes = index(call.spec.head_size), index(call.spec.rotary_dim)
        kernel = KERNELS[_kernel_index(self.settings, *sizes, *_facts(call, second, query, key))]
        if call.tokens == 0:
            return query, key
        if kernel.traceable:
            return kernel.bind(call, first, second, query, key)(first, second, query, key)
        if self.form.in_place:
            torch.ops.hwplugin.rope_(self.settings, first, second, query, key)
            return query, key
        rotated = torch.ops.hwplugin.rope(self.settings, first, second, query, key)
        return rotated[0], None if key is None else rotated[1]


def _facts(call: Call, table: Tensor, query: Tensor, key: Tensor | None) -> tuple:
    """The fields of a `Request` that follow its spec."""
    other = query if key is None else key
    heads = max(index(call.heads(query).shape[-2]), index(call.heads(other).shape[-2]))
    needs_grad = query.requires_grad or other.requires_grad
    rows_given, has_key = call.form.rows_given, key is not None
    return query.device.type, query.dtype, table.dtype, rows_given, has_key, heads, needs_grad


def _keep(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
    return query, key


def _copy(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
    return torch.empty_like(query), None if key is None else torch.empty_like(key)


@cache
def _dispatcher(settings: str) -> Dispatcher:
    spec, form, forced, row_width = json.loads(settings)
    spec["axes"] = spec["axes"] and tuple(spec["axes"])
    return Dispatcher(RopeSpec(**spec), Form(**form), forced, row_width)


# Runs while tracing, not in the graph: choosing imports libraries and writes to the log.
@torch.compiler.assume_constant_result
def _kernel_index(settings: str, head_size: int, rotary_dim: int, *facts: Any) -> int:
    dispatcher = _dispatcher(settings)
    spec = replace(dispatcher.spec, head_size=head_size, rotary_dim=rotary_dim)
    return KERNELS.index(choice.choose_and_log(Request(spec, *facts), dispatcher.forced))


def _rope(
    settings: str, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None
) -> list[Tensor]:
    query, key = _dispatcher(settings).run_eagerly(first, second, query, key)
    return [query] if key is None else [query, key]


def _rope_(settings: str, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> None:
    _dispatcher(settings).run_eagerly(first, second, query, key)


def _fake_rope(
    settings: str, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None
) -> list[Tensor]:
    return [torch.empty_like(x) for x in (query, key) if x is not None]


# The low-level interface costs several microseconds less for each call than `custom_op`.
_library = torch.library.Library("hwplugin", "FRAGMENT")
_library.define(
    "rope(str settings, Tensor first, Tensor second, Tensor query, Tensor? key) -> Tensor[]"
)
_library.define(
    "rope_(str settings, Tensor first, Tensor second, Tensor(a!) query, Tensor(b!)? key) -> ()"
)
_library.impl("rope", _rope, "CompositeExplicitAutograd")
_library.impl("rope_", _rope_, "CompositeExplicitAutograd")
torch.library.register_fake("hwplugin::rope", _fake_rope, lib=_library)
torch.library.register_fake("hwplugin::rope_", lambda *arguments: None, lib=_library)
