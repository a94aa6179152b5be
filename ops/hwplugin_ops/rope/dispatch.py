"""Takes a call to its kernel, in eager mode and under torch.compile.

For one token the cost of RoPE is Python. So a call is checked and given a kernel only the first
time that its shapes, strides and dtypes are seen; later calls reuse that plan.
"""

import json
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from operator import index
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards
from torch.compiler import is_compiling

from hwplugin_ops.rope import choice
from hwplugin_ops.rope.backends import KERNELS
from hwplugin_ops.rope.call import Call, Form, Rotated, Rotation, check_call
from hwplugin_ops.rope.kernel import Request
from hwplugin_ops.rope.spec import RopeSpec

# For each dispatcher. The layers of a step share few shapes, and a plan is quickly made again.
MAX_PLANS = 8

# Calls by back end, in this process. A compiled graph counts only for `cpu` and `triton`: the
# other back ends become part of the graph.
call_counts: Counter[str] = Counter()

_dispatchers: dict[str, "Dispatcher"] = {}

# Whether tensors fit it, the rotation, and its back end.
Plan = tuple[Callable[..., bool], Rotation, str]


def dispatcher_for(
    spec: RopeSpec, form: Form, forced: str | None, row_width: int = 0
) -> "Dispatcher":
    """With `row_width`, the spec's sizes are placeholders: the head size is the query's last
    dimension, and each entry of a cos row stands for that many channels.
    """
    return _dispatcher(json.dumps([asdict(spec), asdict(form), forced, row_width]))


def forget_plans() -> None:
    for dispatcher in _dispatchers.values():
        dispatcher.plans = []


def _dispatcher(settings: str) -> "Dispatcher":
    if settings not in _dispatchers:
        _dispatchers[settings] = Dispatcher(settings)
    return _dispatchers[settings]


class Dispatcher:
    """One form of call for one spec. Compiled graphs outlive the process, so its name is text."""

    def __init__(self, settings: str) -> None:
        spec, form, self.forced, self.row_width = json.loads(settings)
        spec["axes"] = spec["axes"] and tuple(spec["axes"])
        self.settings, self.spec, self.form = settings, RopeSpec(**spec), Form(**form)
        self.plans: list[Plan] = []

    def __reduce__(self) -> tuple:
        return _dispatcher, (self.settings,)

    def run(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        if is_compiling():
            return self._trace(first, second, query, key)
        return self.run_eagerly(first, second, query, key)

    def run_eagerly(
        self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None
    ) -> Rotated:
        for plan in self.plans:
            if plan[0](first, second, query, key):
                break
        else:
            plan = self._plan(first, second, query, key)
            self.plans = [plan, *self.plans[: MAX_PLANS - 1]]
        _, rotation, backend = plan
        call_counts[backend] += 1
        return rotation(first, second, query, key)

    def _check(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Call:
        spec = self.spec
        if self.row_width:
            head_size, width = index(query.shape[-1]), index(first.shape[-1])
            spec = RopeSpec(head_size, width * self.row_width, spec.is_neox_style, spec.trailing)
        return check_call(spec, self.form, first, second, query, key)

    def _plan(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Plan:
        call = self._check(first, second, query, key)
        request = Request(call.spec, *_facts(call, first, second, query, key))
        kernel = choice.choose_and_log(request, self.forced)
        rotation: Rotation = _keep if self.form.in_place else _copy
        if call.tokens:
            rotation = kernel.bind(call, first, second, query, key)
        return _fits(first, second, query, key), rotation, kernel.backend

    def _trace(self, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        call = self._check(first, second, query, key)
        sizes = index(call.spec.head_size), index(call.spec.rotary_dim)
        kernel = KERNELS[
            _kernel_index(self.settings, *sizes, *_facts(call, first, second, query, key))
        ]
        if call.tokens == 0:
            return query, key
        if kernel.traceable:
            return kernel.bind(call, first, second, query, key)(first, second, query, key)
        if self.form.in_place:
            torch.ops.hwplugin.rope_(self.settings, first, second, query, key)
            return query, key
        rotated = torch.ops.hwplugin.rope(self.settings, first, second, query, key)
        return rotated[0], None if key is None else rotated[1]


def _fits(*tensors: Tensor | None) -> Callable[..., bool]:
    """A test for tensors of the same shapes, strides, dtypes and devices.

    It is the one that torch.compile guards its graphs with, and six times as fast as Python.
    """
    examples = [x for x in tensors if x is not None]
    check = TensorGuards(*examples, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    if tensors[-1] is None:
        return lambda first, second, query, key: key is None and check(first, second, query)
    return check


def _facts(call: Call, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> tuple:
    """The fields of a `Request` that follow its spec."""
    other = query if key is None else key
    heads = max(index(call.heads(query).shape[-2]), index(call.heads(other).shape[-2]))
    needs_grad = any(x.requires_grad for x in (first, second, query, other))
    rows_given, has_key = call.form.rows_given, key is not None
    return query.device.type, query.dtype, second.dtype, rows_given, has_key, heads, needs_grad


def _keep(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
    return query, key


def _copy(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
    return torch.empty_like(query), None if key is None else torch.empty_like(key)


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
