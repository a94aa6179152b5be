"""Every back end against the oracle."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hwplugin_ops.rope import (
    RopeSpec,
    call_counts,
    interleaved_axes,
    sectioned_axes,
    spatial_first_axes,
)
from tests.ops.rope.helpers import assert_rounded_once, make_positions, make_table, oracle, random

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SPECS = {
    "neox": RopeSpec(64, 64),
    "gptj": RopeSpec(64, 64, False),
    "partial, with an overlapping block": RopeSpec(96, 80),
    "partial gptj, with an overlapping block": RopeSpec(96, 88, False),
    "trailing inverse": RopeSpec(160, 64, False, trailing=True, inverse=True),
    "sectioned": RopeSpec(128, 64, axes=sectioned_axes([8, 12, 12])),
    "interleaved": RopeSpec(72, 72, axes=interleaved_axes([14, 12, 10])),
    "signed": RopeSpec(64, 64, False, axes=spatial_first_axes(24, 8), signed_positions=True),
}
PLAIN = SPECS["neox"]


def check(target, spec, dtype=FP32, table_dtype=None, tokens=3, heads=(3, 2)):
    """All four forms of call give the oracle's values, and only `apply_` writes to its inputs."""
    rope, table = target.rope(spec), make_table(spec.rotary_dim, table_dtype or dtype)
    inputs = [random(tokens, count, spec.head_size, dtype=dtype) for count in heads]
    positions, table = target.put(make_positions(spec, tokens), table)
    expected = [oracle(spec, positions, table, x) for x in inputs]
    rows = rope.gather(positions, table)
    # Triton's interpreter cuts bfloat16 off where a GPU rounds it.
    ulps = 1 if (target.backend, dtype) == ("triton", BF16) else 0.5
    for apply, source, in_place in (
        (rope.apply, (positions, table), False),
        (rope.apply_, (positions, table), True),
        (rope.apply_rows, rows, False),
        (rope.apply_rows_, rows, True),
    ):
        copies, before = target.put(*inputs), call_counts[target.backend]
        results = apply(*source, *copies)
        assert call_counts[target.backend] == before + 1
        for result, exact, argument, x in zip(results, expected, copies, inputs, strict=True):
            assert_rounded_once(result, exact, x, ulps)
            assert result is argument if in_place else torch.equal(argument.cpu(), x)
            others = slice(0, -spec.rotary_dim) if spec.trailing else slice(spec.rotary_dim, None)
            assert torch.equal(result.cpu()[..., others], x[..., others])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("name", SPECS)
def test_variants(target, name, dtype):
    check(target, SPECS[name], dtype)


@pytest.mark.parametrize("name", ["neox", "trailing inverse"])
def test_float32_table_is_not_rounded_to_the_query_dtype(target, name):
    check(target, SPECS[name], BF16, FP32)


@pytest.mark.parametrize("spec", [RopeSpec(3, 2), RopeSpec(16, 12)], ids=["2", "12"])
def test_narrow_heads(target, spec):
    check(target, spec, BF16)


def test_enough_heads_and_tokens_for_several_threads_and_tiles(target):
    check(target, PLAIN, BF16, tokens=3, heads=(500, 33))


@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(st.integers(16, 70), st.integers(0, 9), st.tuples(*[st.booleans()] * 4), st.data())
def test_any_width_and_axis_map(target, half, others, flags, data):
    neox, trailing, inverse, signed = flags
    axes = data.draw(st.none() | st.tuples(*[st.integers(0, 2)] * half))
    spec = RopeSpec(2 * half + others, 2 * half, neox, trailing, inverse)
    check(target, replace(spec, axes=axes, signed_positions=signed), tokens=2)


# From [6 tokens, 2 heads, 64] to a layout and back.
LAYOUTS = {
    "flat": lambda x: x.flatten(1),
    "batched": lambda x: x.unflatten(0, (2, 3)),
    "batched and flat": lambda x: x.view(2, 3, -1),
    "slice of a fused tensor": lambda x: torch.cat([x.flatten(1)] * 3, 1)[:, 128:256],
    "end of wider heads": lambda x: torch.cat([x, x, x], 2)[..., 128:],
    "slice of longer sequences": lambda x: torch.cat([x.unflatten(0, (2, 3))] * 2, 1)[:, :3],
    "heads outermost": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "every other channel": lambda x: torch.stack([x, x], -1)[..., 0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("method", ["apply", "apply_"])
def test_layouts(target, layout, method):
    x = random(6, 2, 64)
    positions, table, query, key = target.put(make_positions(PLAIN, 6), make_table(64), x, x)
    query = LAYOUTS[layout](query)
    new_query, new_key = getattr(target.rope(PLAIN), method)(positions, table, query, key)
    assert_rounded_once(new_query, oracle(PLAIN, positions, table, x), query)
    assert_rounded_once(new_key, oracle(PLAIN, positions, table, x), key)
    assert (new_query is query) == (method == "apply_")


def test_in_place_leaves_the_rest_of_a_fused_tensor_alone(target):
    spec, fused = SPECS["partial, with an overlapping block"], random(4, 5 * 96)
    positions, table, copy = target.put(make_positions(spec, 4), make_table(80), fused)
    target.rope(spec).apply_(positions[1:3], table, copy[1:3, 96:288], copy[1:3, 288:384])
    changed = (copy.cpu() != fused).unflatten(1, (5, 96))
    assert changed[1:3, 1:4, :80].all() and changed.sum() == 2 * 3 * 80


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_batched_positions_with_padding_and_a_single_key_head(target, dtype):
    positions = torch.tensor([[7, 8, -1], [39, -1, -1]], dtype=dtype)
    query, key, table = random(6, 2, 64), random(2, 1, 3, 64), make_table(64)
    results = target.rope(PLAIN).apply(*target.put(positions, table, query, key))
    for result, x in zip(results, (query, key), strict=True):
        exact = oracle(PLAIN, positions.flatten().clamp(min=0), table, x.view(6, -1, 64))
        assert_rounded_once(result, exact, x)


@pytest.mark.parametrize("turning", [3, 24, 32])
def test_pairs_that_never_turn(target, turning):
    spec, table, x = RopeSpec(128, 128, turning_pairs=turning), make_table(128), random(5, 2, 128)
    table[:, turning:64], table[:, 64 + turning :] = 1, 0
    positions, table, query = target.put(make_positions(spec, 5), table, x)
    for apply in (target.rope(spec).apply, target.rope(spec).apply_):
        result, _ = apply(positions, table, query, None)
        assert_rounded_once(result, oracle(spec, positions, table, x), x)


def test_a_slice_of_a_table(target):
    x = random(5, 2, 64)
    positions, table, query, key = target.put(torch.arange(5), make_table(64), x, x)
    result, _ = target.rope(PLAIN).apply(positions, table[11:16], query, key)
    assert_rounded_once(result, oracle(PLAIN, positions + 11, table, x), x)


def test_strided_positions_and_table(target):
    spec, x = SPECS["sectioned"], random(4, 2, 128)
    positions, table, query = target.put(make_positions(spec, 16), make_table(64), x)
    positions, table = positions[:, 1:9:2], table.T.contiguous().T
    result, _ = target.rope(spec).apply(positions, table, query, query)
    assert_rounded_once(result, oracle(spec, positions, table, x), x)


@pytest.mark.parametrize("shape", [(6,), (2, 3), (3, 2)], ids=str)
def test_mrope_with_text_positions(target, shape):
    spec, positions, table, x = (
        SPECS["sectioned"],
        torch.arange(6),
        make_table(64),
        random(6, 2, 128),
    )
    result, _ = target.rope(spec).apply(*target.put(positions.view(shape), table, x, x))
    assert_rounded_once(result, oracle(spec, positions, table, x), x)


def test_no_key_then_a_key_then_other_positions(target):
    rope, x = target.rope(PLAIN), random(3, 2, 64)
    positions, table, query, key = target.put(torch.arange(3), make_table(64), x, x)
    for maybe_key in (None, key, None):
        positions.add_(5)
        new_query, new_key = rope.apply(positions, table, query, maybe_key)
        assert (new_key is None) == (maybe_key is None)
        assert_rounded_once(new_query, oracle(PLAIN, positions, table, x), x)


@pytest.mark.parametrize("method", ["apply", "apply_"])
def test_zero_tokens(target, method):
    inputs = target.put(torch.arange(0), make_table(64), random(0, 128), random(0, 1, 64))
    query, key = getattr(target.rope(PLAIN), method)(*inputs)
    assert (query.shape, key.shape) == ((0, 128), (0, 1, 64))


@pytest.mark.parametrize("neox", [True, False])
@pytest.mark.parametrize("widened", [True, False])
@pytest.mark.parametrize("heads_first", [True, False])
@pytest.mark.parametrize("row_batches", [1, 2])
def test_given_rows(target, neox, widened, heads_first, row_batches):
    spec, table, x = RopeSpec(80, 64, neox), make_table(64), random(2, 3, 4, 80)
    positions = torch.arange(3 * row_batches).view(row_batches, 3)
    rows = table[positions].chunk(2, dim=-1)
    if widened:
        rows = [r.repeat(1, 1, 2) if neox else r.repeat_interleave(2, dim=-1) for r in rows]
    cos, sin, query = target.put(*rows, x)
    order = (lambda x: x.transpose(1, 2)) if heads_first else (lambda x: x)
    rope = target.rows_rope(is_neox_style=neox, widened=widened, heads_first=heads_first)
    new_query, new_key = map(order, rope.apply(cos, sin, order(query), order(query[:, :, :1])))
    exact = oracle(spec, positions.expand(2, 3).flatten(), table, x.flatten(0, 1))
    assert_rounded_once(new_query, exact, x)
    assert_rounded_once(new_key, exact[:, :1], x[:, :, :1])


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
def test_nan_and_infinity_stay_in_their_pair(target, dtype):
    x = torch.ones(1, 1, 64, dtype=dtype)
    x[..., 0], x[..., 1] = torch.nan, torch.inf
    inputs = target.put(torch.tensor([3]), make_table(64, dtype), x, None)
    result = target.rope(PLAIN).apply(*inputs)[0].cpu().flatten()
    assert result.isnan().nonzero().flatten().tolist() == [0, 32]
    assert result.isinf().nonzero().flatten().tolist() == [1, 33]
