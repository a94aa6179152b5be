"""Faults that were reported against other implementations, each as a test of the right value.

The numbers are issues and pull requests on GitHub. Their smallest inputs are our own reductions.
"""

import math
from dataclasses import replace

import pytest
import torch

from tests.rope.helpers import (
    MROPE,
    PLAIN,
    assert_rotated,
    check_call,
    each_device,
    heads_for,
    small,
)
from vllm_hwplugin.parity import cases
from vllm_hwplugin.parity.layers import our_layer

ONE_TOKEN_THREE_AXES = torch.tensor([[1], [2], [3]])


@each_device
def test_interleaved_mrope_alternates_axes__vllm_gaudi_1437(device):
    settings = cases.rope("default", 1.0, mrope_section=[16, 8, 8], mrope_interleaved=True)
    layer = our_layer(replace(MROPE, head_size=64, parameters=settings), device=device)
    # With a theta of 1 each angle is its position, which (1, 0) turns into (cos, sin).
    units = torch.cat((torch.ones(1, 32), torch.zeros(1, 32)), dim=1)

    rotated, _ = layer(ONE_TOKEN_THREE_AXES.to(device), units.to(device))

    cos, sin = rotated.cpu()[0].chunk(2)
    assert torch.atan2(sin, cos).round().tolist() == [1, 2, 3] * 8 + [1] * 8


@each_device
def test_mrope_pairs_neighbours_when_asked__vllm_ascend_12765(device):
    case = replace(MROPE, neox=False)
    check_call(case, our_layer(case, device=device), ONE_TOKEN_THREE_AXES.to(device), device)


@each_device
@pytest.mark.parametrize(
    "width",
    [{"partial_rotary_factor": 0.5}, {"rope_dim": 64}],
    ids=["vllm-fork 245", "vllm-ascend 6581"],
)
def test_partial_width_leaves_the_other_channels(device, width):
    case = replace(PLAIN, neox=False, parameters=PLAIN.parameters | width)
    query, position = heads_for(case, 1), torch.tensor([1])

    rotated, _ = our_layer(case, device=device)(position.to(device), query.clone().to(device))

    assert_rotated(case, rotated, position, query)
    assert torch.equal(rotated.cpu()[..., 64:], query[..., 64:])


@each_device
def test_long_rope_takes_batched_positions_unprepared__vllm_fork_916(device):
    case, positions = small("Phi-3.5-mini short"), torch.tensor([[4, 5, 6]])
    query = heads_for(case, 3)

    layer = our_layer(case, device=device)
    rotated, _ = layer(positions.to(device), query.clone().view(1, 3, -1).to(device))

    assert_rotated(case, rotated, positions[0], query)


@each_device
def test_output_depends_on_the_call_alone__vllm_fork_1766(device):
    layer = our_layer(PLAIN, device=device)
    layer.prepare_cos_sin(torch.tensor([1, 2]).to(device))

    check_call(PLAIN, layer, torch.tensor([90, 91]).to(device), device)


def test_mla_without_scaling_has_what_attention_reads__vllm_ascend_5516():
    case = replace(PLAIN, head_size=64, neox=False)
    layer = our_layer(case)

    cos, sin = layer.get_cos_sin(2)

    assert (cos[1, 0], sin[1, 0]) == pytest.approx((math.cos(1), math.sin(1)))
    assert layer.cos_sin_cache.shape == (256, 64)
    check_call(case, layer, torch.tensor([7]))


@each_device
def test_the_last_admitted_position_is_covered__vllm_ascend_1266(device):
    case = replace(PLAIN, max_position=128, max_model_len=1000)
    check_call(case, our_layer(case, device=device), torch.tensor([999]).to(device), device)


def test_an_mrope_axis_past_the_table_is_a_clear_error__vllm_9965():
    layer = our_layer(MROPE)
    rows = len(layer.cos_sin_cache)

    check_call(MROPE, layer, torch.tensor([[MROPE.max_model_len + 1], [2], [3]]))
    with pytest.raises(IndexError, match=f"position {rows} .* below {rows}"):
        layer(torch.tensor([[1], [rows], [3]]), heads_for(MROPE, 1))


@each_device
def test_a_key_is_optional__vllm_17566(device):
    query, position = heads_for(PLAIN, 1), torch.tensor([9])

    rotated, key = our_layer(PLAIN, device=device)(position.to(device), query.clone().to(device))

    assert key is None
    assert_rotated(PLAIN, rotated, position, query)


@pytest.mark.parametrize(
    "steps", [[[4094, 4095], [4096], [4097]], [[0, 1]]], ids=["vllm 27414", "llama.cpp 24823"]
)
def test_a_long_job_has_the_long_factors_from_its_first_token_on(steps):
    """The two reports conflict. We keep vLLM's choice, under which cached keys stay valid."""
    case = small("Phi-3.5-mini long", max_model_len=8192)
    layer = our_layer(case)

    for positions in steps:
        check_call(case, layer, torch.tensor(positions))


def test_yarn_heeds_both_magnitudes__vllm_48621():
    settings = cases.scaled("yarn", 1e4, 16.0, 16, mscale=1.0, mscale_all_dim=1.0)
    query = heads_for(PLAIN, 1)

    rotated, _ = our_layer(replace(PLAIN, parameters=settings))(torch.tensor([0]), query.clone())

    assert torch.equal(rotated, query)


@each_device
def test_mla_passes_the_tail_of_wider_heads__vllm_17091(device):
    case, positions = small("DeepSeek-V3"), torch.tensor([3, 4])
    wide = heads_for(replace(case, head_size=192), 2, 2)
    on_device = wide.clone().to(device)

    rotated, _ = our_layer(case, device=device)(positions.to(device), on_device[..., 128:])

    assert_rotated(case, rotated, positions, wide[..., 128:])
    assert torch.equal(on_device.cpu()[..., :128], wide[..., :128])


def test_offsets_past_two_billion_elements__vllm_52427(tmp_path):
    # A sparse file, of which only the two tokens' pages ever exist.
    stride, positions = 2**31 + 512, torch.tensor([3, 4])
    memory = torch.from_file(str(tmp_path / "q"), True, stride + 512, dtype=torch.bfloat16)
    query = heads_for(PLAIN, 2).bfloat16()
    far_apart = memory.as_strided(query.shape, (stride, 128, 1)).copy_(query)

    rotated, _ = our_layer(PLAIN, torch.bfloat16)(positions, far_apart)

    assert_rotated(PLAIN, rotated, positions, query)


@each_device
def test_forward_writes_no_module_state__vllm_33800(device):
    torch.compiler.reset()
    case, positions = small("gpt-oss-20b"), torch.tensor([3, 4])
    layer, query = our_layer(case, torch.bfloat16, device), heads_for(case, 2).bfloat16()
    before = dict(layer.named_buffers())

    for forward in (layer, torch.compile(layer, backend="eager", fullgraph=True)):
        rotated, _ = forward(positions.to(device), query.clone().to(device))
        assert rotated.dtype == torch.bfloat16
        assert_rotated(case, rotated, positions, query)

    assert [*before] == [name for name, _ in layer.named_buffers()]
    assert layer.cos_sin_cache is before["cos_sin_cache"]
    assert layer.cos_sin_cache.dtype == torch.float32
