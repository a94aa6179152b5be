"""Bad input gets an error that names the values, and never makes a kernel leave its memory."""

import pytest
import torch

from hwplugin_ops.rope import (
    Rope,
    RopeSpec,
    RowsRope,
    interleaved_axes,
    sectioned_axes,
    spatial_first_axes,
)
from tests.ops.rope.helpers import ROWS, assert_rounded_once, make_table, oracle, random

SPEC = RopeSpec(64, 64)
GOOD = {
    "positions": torch.arange(8),
    "table": make_table(64),
    "query": random(8, 128),
    "key": random(8, 1, 64),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"positions": torch.arange(4)}, "positions for 4 tokens, but the query has 8"),
        ({"positions": torch.arange(16)}, "positions for 16 tokens, but the query has 8"),
        ({"key": random(4, 128)}, "the query has 8 tokens, the key 4"),
        ({"query": random(8, 100)}, r"\[8, 100\] is not made of heads of 64"),
        ({"positions": torch.zeros(8)}, "int32 or int64, got torch.float32"),
        ({"table": make_table(32)}, r"\[rows, 64\], got torch.float32 \[40, 32\]"),
        ({"table": make_table(64)[:0]}, "the table has no rows"),
        ({"key": random(8, 1, 64).half()}, "torch.float32 and torch.float16"),
        ({"table": make_table(64).to("meta")}, "on cpu, another input on meta"),
    ],
)
def test_a_bad_call_after_a_good_one(change, message):
    rope = Rope(SPEC)
    rope.apply(**GOOD)
    with pytest.raises(ValueError, match=message):
        rope.apply(**GOOD | change)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rotary_dim": 33}, "rotary_dim 33 and head_size 64"),
        ({"rotary_dim": 66}, "rotary_dim 66 and head_size 64"),
        ({"rotary_dim": 8, "axes": (0, 1, 2)}, "each of 4 frequencies, got 3"),
    ],
)
def test_bad_specs(options, message):
    with pytest.raises(ValueError, match=message):
        RopeSpec(64, **options)


@pytest.mark.parametrize(
    ("cos", "sin", "message"),
    [
        ((5, 32), (5, 32), "cos and sin for 5 tokens, but the query has 8"),
        ((8, 32), (8, 16), "one shape"),
        ((8, 48), (8, 48), "rotary_dim 96 and head_size 64"),
    ],
)
def test_bad_rows(cos, sin, message):
    with pytest.raises(ValueError, match=message):
        RowsRope().apply(random(*cos), random(*sin), random(8, 2, 64), None)


@pytest.mark.parametrize(
    ("spec", "position"),
    [
        (SPEC, ROWS),
        (SPEC, 2**32 + 1),
        (RopeSpec(64, 64, signed_positions=True), -ROWS),
        (RopeSpec(64, 64, signed_positions=True), -(2**63)),
    ],
)
def test_a_position_past_the_table(target, spec, position):
    rope, table, x = target.rope(spec), make_table(64), random(600, 4, 64)
    positions = torch.tensor([1] * 599 + [position])
    inputs = target.put(positions, table, x, x)
    if target.device == "cpu":
        with pytest.raises(IndexError, match=f"position {position} .* below {ROWS}$"):
            rope.apply(*inputs)
        inputs[0][-1] = 1
    result, _ = rope.apply(*inputs)
    assert result.isfinite().all()
    assert_rounded_once(result[:-1], oracle(spec, positions[:-1], table, x[:-1]), x[:-1])


def test_in_place_on_an_expanded_tensor_is_refused(target):
    positions, table, x = target.put(torch.arange(8), make_table(64), random(1, 2, 64))
    with pytest.raises(RuntimeError, match="single memory location"):
        target.rope(SPEC).apply_(positions, table, x.expand(8, 2, 64), None)


def test_axis_maps():
    assert sectioned_axes([3, 2, 1]) == (0, 0, 0, 1, 1, 2)
    assert interleaved_axes([4, 2, 1]) == (0, 1, 2, 0, 1, 0, 0)
    assert spatial_first_axes(4, 2) == (1, 2, 1, 2, 0, 0)
