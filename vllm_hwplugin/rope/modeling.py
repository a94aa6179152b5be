"""The Transformers route: models that never call `get_rope` use the same kernels.

Their attention calls a function of its modeling file, such as `apply_rotary_pos_emb`. We replace
that function if a probe shows that our kernel computes the same.
"""

import inspect
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import chain
from typing import Any

import torch
from torch import nn

from hwplugin_ops.rope import RopeSpec
from vllm_hwplugin import patches
from vllm_hwplugin.rope.modeling_call import original_of, replacement
from vllm_hwplugin.rope.modeling_probe import Proof, prove, rebuilt, sample_rows

ROTATION_NAME = re.compile(r"_?apply_\w*(rotary|rope)")
ROTARY_MODULE_NAME = re.compile(r"Rotary|Ro[Pp][Ee]")
HEAD_SIZE_NAMES = ("head_dim", "head_size", "hidden_size_per_attention_head")
COMMON_HEAD_SIZE = 64

Users = dict[nn.Module, tuple[nn.Module, ...]]


@dataclass(frozen=True)
class Routed:
    name: str
    variant: str
    uses: int
    # The rotations that it performs; empty if it was left alone, for `reason`.
    specs: tuple[RopeSpec, ...]
    reason: str | None


class Unproven(Exception):
    """Our kernel is not known to equal a model's function."""


def route(model: nn.Module, switched_off: bool = False) -> list[Routed]:
    """Replace the rotation functions that the Transformers modules in `model` call."""
    # For each function, the modules that call it and the rotary modules that feed them.
    users: dict[tuple[str, str], Users] = defaultdict(dict)
    namespaces = {}
    copy_of = cache(rebuilt)
    with torch.device("cpu"):
        for path, module in model.named_modules():
            for name, namespace in _rotations_called_by(module.__class__):
                copies = map(copy_of, _rotary_modules(model, path))
                users[namespace["__name__"], name][module] = tuple(filter(None, copies))
                namespaces[namespace["__name__"]] = namespace
        for (file, name), callers in users.items():
            # A function that calls another may first cut the rows up.
            for inner in _names_in(namespaces[file][name]):
                if (file, inner) in users:
                    users[file, inner].update(dict.fromkeys(callers, ()))
        return [
            _route(namespaces[file], name, callers, switched_off)
            for (file, name), callers in users.items()
        ]


def _route(namespace: dict[str, Any], name: str, users: Users, switched_off: bool) -> Routed:
    function = original_of(namespace[name])
    try:
        if switched_off:
            raise Unproven("switched off by -rotary_embedding")
        proof = prove(function)
        if proof is None:
            raise Unproven("it computes something other than our kernels do")
        specs, reason = _specs(users, proof), None
        function = replacement(function, proof)
    except Unproven as cause:
        specs, reason = (), str(cause)
    patches.replace_modeling_function(namespace, name, function)
    file = namespace["__name__"].rpartition(".")[2]
    return Routed(f"{file}.{name}", _variant(users), len(users), specs, reason)


def _variant(users: Users) -> str:
    names: set[str] = set()
    for rotary in chain(*users.values()):
        rope_type = getattr(rotary, "rope_type", "default")
        names.update(rope_type.values() if isinstance(rope_type, dict) else [rope_type])
    return " and ".join(sorted("plain" if name == "default" else name for name in names)) or "plain"


def _names_in(function: Callable) -> list[str]:
    """The rotation functions that its code mentions."""
    function = original_of(function)
    code = getattr(inspect.unwrap(getattr(function, "forward", function)), "__code__", None)
    return list(filter(ROTATION_NAME.match, _all_names(code)))


def _all_names(code: object) -> Iterator[str]:
    """Comprehensions and inner functions have code of their own."""
    if inspect.iscode(code):
        yield from code.co_names
        for constant in code.co_consts:
            yield from _all_names(constant)


@cache
def _rotations_called_by(module_class: type) -> list[tuple[str, dict[str, Any]]]:
    """The name of each, and the globals in which the class looks it up."""
    found = {}
    for base in module_class.__mro__:
        # A model's own code is in `transformers_modules`.
        if not base.__module__.startswith("transformers"):
            continue
        for method in map(inspect.unwrap, filter(inspect.isfunction, vars(base).values())):
            for name in _names_in(method):
                if callable(method.__globals__.get(name)):
                    found[name] = method.__globals__
    return list(found.items())


def _specs(users: Users, proof: Proof) -> tuple[RopeSpec, ...]:
    """The sizes in use. Where our kernel reads an angle once, the model must give it twice."""
    meaning = proof.meaning
    specs: list[RopeSpec] = []
    samples_of = cache(lambda rotary: list(sample_rows(rotary)))
    for attention, rotaries in users.items():
        samples = [rows for rotary in rotaries for rows in samples_of(rotary)]
        widths = {rows.shape[-1] * (2 if meaning.rows == "once" else 1) for rows in samples}
        head_size = head_size_of(attention, max(widths, default=COMMON_HEAD_SIZE))
        # A module with heads narrower than the rows must cut the rows short.
        if meaning.rows == "twice" and not (
            samples and min(widths) <= head_size and all(map(meaning.is_doubled, samples))
        ):
            raise Unproven("the two channels of a pair are not known to share one angle")
        for width in sorted(widths) or [getattr(attention, "rotary_dim", None) or head_size]:
            spec = RopeSpec(max(head_size, width), width, meaning.is_neox_style, meaning.trailing)
            specs.append(spec)
    return tuple(dict.fromkeys(specs))


def head_size_of(attention: nn.Module, default: int = COMMON_HEAD_SIZE) -> int:
    """Attention modules agree on no name for it."""
    sizes = (getattr(attention, name, None) for name in HEAD_SIZE_NAMES)
    return next((size for size in sizes if isinstance(size, int)), default)


def _rotary_modules(model: nn.Module, path: str) -> list[nn.Module]:
    """Those of the nearest enclosing module that has any: they give this one its cos and sin."""
    parts = path.split(".")
    for depth in range(len(parts), -1, -1):
        children = model.get_submodule(".".join(parts[:depth])).children()
        found = [child for child in children if ROTARY_MODULE_NAME.search(type(child).__name__)]
        if found:
            return found
    return []
