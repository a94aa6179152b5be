"""Checks the tensors of a call against its spec, and says how their dimensions are read."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from hwplugin_ops.rope.spec import RopeSpec

Rotated = tuple[Tensor, Tensor | None]
# Takes (positions, table, query, key), or (cos, sin, query, key) if the rows are given.
Rotation = Callable[[Tensor, Tensor, Tensor, Tensor | None], Rotated]


@dataclass(frozen=True)
class Form:
    """Which of the ways to call is in use."""

    rows_given: bool = False
    heads_first: bool = False
    in_place: bool = False


@dataclass(frozen=True)
class Call:
    """A checked call. It holds for all tensors of the same shapes."""

    spec: RopeSpec
    form: Form
    tokens: int
    multi_axis: bool = False

    def heads(self, x: Tensor) -> Tensor:
        """View a query or key as `[..., heads, head_size]`, with the tokens in front."""
        if self.form.heads_first:
            return x.transpose(-3, -2)
        head_size = self.spec.head_size
        if x.dim() > 2 and x.shape[-1] == head_size and prod(x.shape[:-2]) == self.tokens:
            return x
        return x.unflatten(-1, (x.shape[-1] // head_size, head_size))


def check_call(
    spec: RopeSpec, form: Form, first: Tensor, second: Tensor, query: Tensor, key: Tensor | None
) -> Call:
    """`first` and `second` are positions and table, or cos and sin."""
    for other in (first, second, key):
        if other is not None and other.device != query.device:
            raise ValueError(f"the query is on {query.device}, another input on {other.device}")
    if not query.is_floating_point() or (key is not None and key.dtype != query.dtype):
        raise ValueError(
            "query and key need one floating-point dtype, "
            f"got {query.dtype} and {None if key is None else key.dtype}"
        )
    counts = _token_counts("query", query, spec, form)
    if form.rows_given:
        call = _call_with_rows(spec, form, first, second, query, counts)
    else:
        call = _call_with_positions(spec, form, first, second, counts)
    if key is not None:
        key_counts = _token_counts("key", key, spec, form)
        if not _is_among(call.tokens, key_counts):
            raise ValueError(f"the query has {call.tokens} tokens, the key {key_counts[0]}")
    return call


def check_table(spec: RopeSpec, positions: Tensor, table: Tensor) -> None:
    if positions.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"positions must be int32 or int64, got {positions.dtype}")
    if table.dim() != 2 or table.shape[1] != spec.rotary_dim or not table.is_floating_point():
        raise ValueError(
            f"the table must be real numbers shaped [rows, {spec.rotary_dim}], "
            f"got {table.dtype} {list(table.shape)}"
        )
    if table.shape[0] == 0:
        raise ValueError("the table has no rows")


def has_axes(spec: RopeSpec, positions: Tensor) -> bool:
    return spec.axes is not None and positions.dim() > 1 and positions.shape[0] == spec.num_axes


def position_error(position: int, limit: int) -> IndexError:
    return IndexError(
        f"position {position} is outside the RoPE table, which covers positions below {limit}"
    )


def _token_counts(name: str, x: Tensor, spec: RopeSpec, form: Form) -> list[int]:
    """The token counts that `x` can be read as having, the likelier one first."""
    if x.dim() < 2 or x.shape[-1] % spec.head_size:
        raise ValueError(f"the {name} {list(x.shape)} is not made of heads of {spec.head_size}")
    if form.heads_first:
        if x.dim() < 3 or x.shape[-1] != spec.head_size:
            raise ValueError(
                f"the {name} must be [batch, heads, seq, {spec.head_size}], got {list(x.shape)}"
            )
        return [prod(x.shape[:-3]) * x.shape[-2]]
    if x.dim() > 2 and x.shape[-1] == spec.head_size:
        # Either [tokens, heads, head_size], or [batch, seq, head_size] with a single head.
        return [prod(x.shape[:-2]), prod(x.shape[:-1])]
    return [prod(x.shape[:-1])]


def _is_among(tokens: int, counts: list[int]) -> bool:
    # Not `in`: while compiling, the counts are symbols.
    return tokens == counts[0] or tokens == counts[-1]


def _call_with_positions(
    spec: RopeSpec, form: Form, positions: Tensor, table: Tensor, counts: list[int]
) -> Call:
    check_table(spec, positions, table)
    multi_axis = has_axes(spec, positions)
    tokens = prod(positions.shape[1:]) if multi_axis else positions.numel()
    if _is_among(tokens, counts):
        return Call(spec, form, tokens, multi_axis)
    if multi_axis and _is_among(positions.numel(), counts):
        return Call(spec, form, positions.numel())  # A batch of three text sequences.
    raise ValueError(f"there are positions for {tokens} tokens, but the query has {counts[0]}")


def _call_with_rows(
    spec: RopeSpec, form: Form, cos: Tensor, sin: Tensor, query: Tensor, counts: list[int]
) -> Call:
    if cos.shape != sin.shape or cos.dtype != sin.dtype or not cos.is_floating_point():
        raise ValueError(
            "cos and sin need one shape and one floating-point dtype, "
            f"got {cos.dtype} {list(cos.shape)} and {sin.dtype} {list(sin.shape)}"
        )
    if cos.shape[-1] != spec.rotary_dim and 2 * cos.shape[-1] != spec.rotary_dim:
        raise ValueError(
            f"cos and sin must be {spec.rotary_dim // 2} or {spec.rotary_dim} wide, "
            f"got {cos.shape[-1]}"
        )
    rows = prod(cos.shape[:-1])
    if query.dim() == 4 and rows == query.shape[2 if form.heads_first else 1]:
        return Call(spec, form, counts[0])  # Every sequence of the batch has the same rows.
    if not _is_among(rows, counts):
        raise ValueError(f"there are cos and sin for {rows} tokens, but the query has {counts[0]}")
    return Call(spec, form, rows)
