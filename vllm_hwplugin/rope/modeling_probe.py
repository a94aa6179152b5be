"""Finds out by experiment what a Transformers rotation function computes.

Functions of one name differ between models, so nothing is taken from the name.
"""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor, nn

from hwplugin_ops.rope import RowsRope

BATCH, QUERY_HEADS, KEY_HEADS, SEQ, HEAD_SIZE = 2, 4, 3, 5, 16
KEY_NAMES = ("k", "key", "xk")
# What a call looks like: its `unsqueeze_dim`, and the ranks of the query and of cos.
Shape = tuple[int | None, int, int]


@dataclass(frozen=True)
class Meaning:
    is_neox_style: bool
    # How cos and sin hold the angles a, b: "a b", "a b ? ?", or twice, as the channels are paired.
    rows: Literal["once", "first half", "twice"]
    trailing: bool

    def rope(self, heads_first: bool, backend: str | None = None) -> RowsRope:
        return RowsRope(
            is_neox_style=self.is_neox_style,
            widened=self.rows == "twice",
            heads_first=heads_first,
            trailing=self.trailing,
            backend=backend,
        )

    def doubled(self, values: Tensor) -> Tensor:
        if self.is_neox_style:
            return torch.cat((values, values), dim=-1)
        return values.repeat_interleave(2, dim=-1)

    def is_doubled(self, values: Tensor) -> bool:
        once = values[..., : values.shape[-1] // 2] if self.is_neox_style else values[..., ::2]
        return torch.equal(values, self.doubled(once))


MEANINGS = [
    Meaning(is_neox_style, rows, trailing)
    for trailing in (False, True)
    for rows in ("first half", "twice", "once")
    for is_neox_style in (True, False)
]


@dataclass(frozen=True)
class Proof:
    meaning: Meaning
    parameters: tuple[str, ...]
    key_name: str | None
    default_unsqueeze_dim: int | None
    # The calls that were shown equal, and whether their heads come before their tokens.
    heads_first: dict[Shape, bool]
    # Whether a 16-bit query stays so when cos is float32, as it does in our kernels.
    keeps_dtype: bool


@cache
def prove(function: Callable) -> Proof | None:
    """The meaning under which our reference gives what `function` gives, if there is one."""
    # With the `kernels` package installed, Transformers makes a module of the function.
    parameters = inspect.signature(getattr(function, "forward", function)).parameters
    names = tuple(parameters)
    if not {"cos", "sin"} < set(names):
        return None
    key_name = names[1] if names[1] in KEY_NAMES else None
    default = parameters["unsqueeze_dim"].default if "unsqueeze_dim" in names else None

    def call(unsqueeze_dim: int | None, cos: Tensor, sin: Tensor, *heads: Tensor) -> Any:
        arguments: dict[str, Any] = {names[0]: heads[0], "cos": cos, "sin": sin}
        if key_name:
            arguments[key_name] = heads[1]
        if unsqueeze_dim is not None:
            arguments["unsqueeze_dim"] = unsqueeze_dim
        try:
            return function(**arguments) if key_name else (function(**arguments),)
        except Exception:  # Not a call that it takes, and each function says so in its own way.
            return None

    dims = (1, 2) if "unsqueeze_dim" in names else (None,)
    shapes = [(dim, *ranks) for dim in dims for ranks in ((4, 3), (4, 2), (3, 2))]
    for meaning in MEANINGS:
        proven = {
            shape: heads_first
            for shape, heads_first in product(shapes, (True, False))
            if _agrees(call, meaning, shape, heads_first)
        }
        if proven:
            shape, heads_first = next(iter(proven.items()))
            cos, sin, query, key = _inputs(meaning, shape, heads_first, HEAD_SIZE)
            mixed = call(shape[0], cos, sin, query.bfloat16(), key.bfloat16())
            keeps_dtype = mixed is not None and mixed[0].dtype == torch.bfloat16
            return Proof(meaning, names, key_name, default, proven, keeps_dtype)
    return None


def _agrees(call: Callable, meaning: Meaning, shape: Shape, heads_first: bool) -> bool:
    """Equal at full width, and at partial width too if the function takes that."""
    for rotary_dim in (HEAD_SIZE, HEAD_SIZE // 2):
        cos, sin, query, key = _inputs(meaning, shape, heads_first, rotary_dim)
        theirs = call(shape[0], cos, sin, query.clone(), key.clone())
        if theirs is None:
            return rotary_dim < HEAD_SIZE
        if meaning.rows == "first half":
            cos, sin = cos.chunk(2, dim=-1)[0], sin.chunk(2, dim=-1)[0]
        ours = meaning.rope(heads_first, "reference").apply(cos, sin, query, key)
        if len(theirs) > 2 or not all(map(_is_close, theirs, ours)):
            return False
    return True


def _is_close(theirs: Any, ours: Any) -> bool:
    if not isinstance(theirs, Tensor) or theirs.shape != ours.shape:
        return False
    return torch.allclose(theirs, ours, rtol=0, atol=1e-5)


def _inputs(meaning: Meaning, shape: Shape, heads_first: bool, width: int) -> tuple[Tensor, ...]:
    """cos, sin, query and key. No two sizes are equal, so no two dimensions can be confused."""
    generator = torch.Generator().manual_seed(0)

    def noise(rank: int, *sizes: int) -> Tensor:
        return torch.randn((BATCH, *sizes)[-rank:], generator=generator, dtype=torch.float32)

    def rows() -> Tensor:
        values = noise(shape[2], SEQ, width if meaning.rows == "first half" else width // 2)
        return meaning.doubled(values) if meaning.rows == "twice" else values

    def heads(count: int) -> Tensor:
        x = noise(shape[1], SEQ, count, HEAD_SIZE)
        return x.transpose(-3, -2) if heads_first else x

    return rows(), rows(), heads(QUERY_HEADS), heads(KEY_HEADS)


def rebuilt(rotary: nn.Module) -> nn.Module | None:
    """A rotary module to try out: the model's may be on the meta device, and may keep state."""
    try:
        return type(rotary)(rotary.config)
    except Exception:  # It may be a model's own code.
        return None


def sample_rows(rotary: nn.Module) -> Iterator[Tensor]:
    """cos and sin from a rotary module, for each form of positions that it accepts."""
    rope_type = getattr(rotary, "rope_type", None)
    layer_types = [(name,) for name in rope_type] if isinstance(rope_type, dict) else [()]
    x = torch.zeros(1, SEQ, 1, dtype=torch.float32)
    for size, layer_type in product(((1, SEQ), (3, 1, SEQ), (4, 1, SEQ), (SEQ, 2)), layer_types):
        positions = torch.arange(1, 1 + torch.Size(size).numel()).view(size)
        try:
            rows = rotary(x, positions, *layer_type)
        except Exception:  # Not its form, and each module says so in its own way.
            continue
        if isinstance(rows, tuple) and rows[0].shape[-2:-1] == (SEQ,):
            yield from rows
