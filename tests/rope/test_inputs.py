"""Every variant takes each form of positions, query and key."""

from dataclasses import replace

import pytest
import torch

from hwplugin_ops.rope import call_counts
from tests.rope.helpers import (
    MROPE,
    PLAIN,
    V4,
    assert_rotated,
    check_call,
    each_device,
    each_variant,
    heads_for,
    small,
)
from vllm_hwplugin.parity import cases, layers, oracles, table
from vllm_hwplugin.parity.layers import our_layer, stock_layer

POSITIONS = torch.tensor([0, 5, 17, 3, 200, 64])


@each_device
@each_variant
def test_forms_of_positions(case, device):
    layer, query = our_layer(case, device=device), heads_for(case, 6)
    forms = [
        (POSITIONS.int(), (6, -1)),
        (POSITIONS.view(2, 3), (2, 3, -1)),
        (POSITIONS.view(3, 2), (3, 2, -1)),
        (POSITIONS.view(3, 2).int(), (6, -1)),
        (POSITIONS.view(6, 1), (6, 1, 4, -1)),
        (POSITIONS.repeat_interleave(2)[::2], (6, 4, -1)),
    ]
    for positions, shape in forms:
        given = query.clone().view(shape).to(device)
        rotated, key = layer(positions.to(device), given, None)

        assert key is None
        assert rotated.shape == given.shape
        assert_rotated(case, rotated, POSITIONS, query)


@each_device
@each_variant
def test_padding_offsets_and_no_tokens(case, device):
    layer, query = our_layer(case, device=device), heads_for(case, 6)

    padded = torch.tensor([[7, 8, 9], [4, -1, -1]], dtype=torch.int32)
    rotated, _ = layer(padded.to(device), query.clone().view(2, 3, -1).to(device))
    assert_rotated(case, rotated.cpu().view(query.shape)[:4], padded.flatten()[:4], query[:4])
    assert rotated.cpu().isfinite().all()

    offsets = torch.arange(6).to(device)
    check_call(case, layer, POSITIONS.to(device), device, offsets=offsets)
    if "mrope_section" in case.parameters:
        axes = torch.stack((POSITIONS, POSITIONS // 2, POSITIONS // 3))
        check_call(case, layer, axes.to(device), device, offsets=offsets)

    empty = layer(POSITIONS[:0].to(device), query[:0].to(device), query[:0, :2].to(device))
    assert [x.shape for x in empty] == [(0, 4, case.head_size), (0, 2, case.head_size)]


@each_device
@each_variant
def test_slices_of_a_larger_tensor(case, device):
    layer, size = our_layer(case, torch.bfloat16, device), case.head_size
    fused = heads_for(case, 6, 8).bfloat16()
    shared = fused.clone().flatten(1).to(device)
    query, key, value = shared.split([4 * size, 2 * size, 2 * size], dim=-1)

    rotated = layer(POSITIONS.to(device), query, key)

    copies = (x.flatten(1).contiguous().to(device) for x in (fused[:, :4], fused[:, 4:6]))
    for actual, expected in zip(rotated, layer(POSITIONS.to(device), *copies), strict=True):
        assert actual.dtype == torch.bfloat16
        assert torch.equal(actual.cpu(), expected.cpu())
    assert torch.equal(value.cpu(), fused[:, 6:].flatten(1))
    others = slice(0, size - case.rotary_dim) if case is V4 else slice(layer.rotary_dim, size)
    assert torch.equal(rotated[0].cpu().view(6, 4, size)[..., others], fused[:, :4, others])


@each_device
def test_transposed_heads(device):
    query = heads_for(PLAIN, 6)
    transposed = query.transpose(0, 1).contiguous().to(device).transpose(0, 1)

    rotated, _ = our_layer(PLAIN, device=device)(POSITIONS.to(device), transposed)

    assert_rotated(PLAIN, rotated, POSITIONS, query)


def test_one_tensor_as_query_and_key_turns_once():
    query = heads_for(PLAIN, 6)
    both = query.clone()

    for rotated in our_layer(PLAIN)(POSITIONS, both, both):
        assert_rotated(PLAIN, rotated, POSITIONS, query)


def test_long_rope_with_as_many_heads_as_tokens():
    case = small("Phi-3.5-mini short")
    check_call(case, our_layer(case), POSITIONS[:4])


@each_variant
@pytest.mark.parametrize("count", [4, 12])
def test_token_counts_that_disagree_are_named(case, count):
    with pytest.raises(ValueError, match=f"{count} tokens.* 8"):
        our_layer(case)(torch.arange(count), heads_for(case, 8).flatten(1))


def test_an_odd_width_is_named():
    with pytest.raises(ValueError, match=r"rotary_dim 33 and head_size 128"):
        our_layer(replace(PLAIN, parameters=cases.rope("default", 1e4, rope_dim=33)))


def test_a_position_past_the_table_is_named():
    with pytest.raises(IndexError, match=r"position 300 .* below 256"):
        our_layer(PLAIN)(torch.tensor([1, 300]), heads_for(PLAIN, 2))


@each_device
@pytest.mark.parametrize("head_size", [512, 128, 64])
def test_deepseek_v4_inverse_and_its_indexer_heads(device, head_size):
    case, layer = replace(V4, head_size=head_size), our_layer(V4, device=device)
    query = heads_for(case, 6)

    check_call(case, layer, POSITIONS.to(device), device)
    backwards, _ = layer(POSITIONS.to(device), query.clone().to(device), inverse=True)

    assert_rotated(case, backwards, -POSITIONS, query)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", [PLAIN, MROPE, small("partial width, GPT-J")])
def test_16_bits_are_no_further_from_float64_than_stock(case, backend, dtype, monkeypatch):
    monkeypatch.setenv("HWPLUGIN_BACKEND", backend)
    positions, query, key = oracles.inputs(case, tokens=256)
    exact = oracles.by_formula(case, positions, query)

    def errors(forward):
        rotated, _ = layers.as_rotation(case, forward)(positions, query.to(dtype), key.to(dtype))
        return table.error_of(rotated, exact), (rotated - exact).square().mean()

    ours, stock = errors(our_layer(case, dtype)), errors(stock_layer(case, dtype).forward_native)
    assert ours[0] <= stock[0] and ours[1] <= stock[1]


@each_device
@pytest.mark.parametrize("case", [PLAIN, MROPE, V4, small("Phi-3.5-mini short")])
def test_one_graph_serves_every_token_count(case, device):
    torch.compiler.reset()
    graphs = []

    def backend(graph, examples):
        graphs.append(graph)
        return graph

    layer = our_layer(case, device=device)
    compiled = torch.compile(layer, backend=backend, fullgraph=True, dynamic=True)
    calls = call_counts["cpu"]
    for tokens in (5, 7, 11):
        check_call(case, compiled, oracles.inputs(case, tokens)[0].to(device), device)

    assert len(graphs) == 1
    assert call_counts["cpu"] - calls == (3 if device == "cpu" else 0)
