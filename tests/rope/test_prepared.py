"""cos and sin are gathered once for a step, and never used for other positions."""

import contextlib

import pytest
import torch

from tests import simulator
from tests.rope.helpers import (
    MROPE,
    PLAIN,
    assert_rotated,
    check_call,
    each_device,
    each_variant,
    heads_for,
)
from vllm_hwplugin import rope
from vllm_hwplugin.parity import oracles
from vllm_hwplugin.parity.layers import our_layer

each_mode = pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode])


@each_variant
def test_prepared_rows_are_buffers_that_are_not_saved(case):
    layer = our_layer(case)

    layer.prepare_cos_sin(torch.tensor([[1, 2], [3, 4]]), offsets=torch.tensor([1, 1, 2, 2]))

    cos, sin = layer.cos_sin_cache[[2, 3, 5, 6], None].chunk(2, dim=-1)
    once = slice(layer.rotary_dim // 2) if case.neox else slice(None, None, 2)
    assert layer.cos.shape == (4, 1, layer.rotary_dim)
    assert torch.equal(layer.cos[..., once], cos) and torch.equal(layer.sin[..., once], sin)
    assert {"cos", "sin"} <= dict(layer.named_buffers()).keys()
    assert not layer.state_dict()


@pytest.mark.parametrize("device", ["hpu", "npu"])
@pytest.mark.parametrize("case", [PLAIN, MROPE])
def test_thirty_layers_gather_once_and_never_wait(case, device):
    layer = our_layer(case, device=device)
    with torch.inference_mode():
        positions, query, key = (x.to(device) for x in oracles.inputs(case))
        with simulator.record() as log, rope.step():
            results = [layer(positions, query, key) for _ in range(30)]

    assert log.ops["aten::index_select"] == 1
    assert log.ops["hpu::rotary_pos_embedding"] + log.ops["npu::npu_rotary_mul"] == 60
    assert log.syncs == 0
    assert not hasattr(layer, "cos")
    assert_rotated(case, results[-1][0], positions, query)


@pytest.mark.parametrize(("recompute", "gathers"), [(False, 0), (True, 3)])
def test_calls_share_prepared_rows_unless_told_to_recompute(recompute, gathers):
    layer, positions = our_layer(PLAIN, device="hpu"), torch.arange(5).to("hpu")
    layer.prepare_cos_sin(positions, recompute_cos_sin=recompute)

    with simulator.record() as log:
        for _ in range(3):
            check_call(PLAIN, layer, positions, "hpu")

    assert log.ops["aten::index_select"] == gathers


@each_mode
@each_device
@pytest.mark.parametrize("case", [PLAIN, MROPE])
def test_prepared_rows_are_never_stale(case, device, mode):
    layer = our_layer(case, device=device)
    with mode():
        positions, offsets = torch.arange(1, 7).to(device), torch.arange(6).to(device)

        layer.prepare_cos_sin(positions)
        check_call(case, layer, positions + 50, device)
        check_call(case, layer, positions[:3], device)
        check_call(case, layer, positions, device, offsets=offsets)
        positions.add_(100)
        check_call(case, layer, positions, device)

        layer.prepare_cos_sin(positions, offsets)
        check_call(case, layer, positions, device)
        offsets.add_(9)
        check_call(case, layer, positions, device, offsets=offsets)

        layer.prepare_cos_sin(positions[:1])
        check_call(case, layer, positions, device)


@each_mode
def test_a_step_trusts_no_rows_from_before_it(mode):
    layer = our_layer(PLAIN, device="hpu")
    with mode():
        buffer = torch.arange(6).to("hpu")
        layer.prepare_cos_sin(buffer)
        for _ in range(3):
            buffer.add_(20)
            with rope.step():
                check_call(PLAIN, layer, buffer, "hpu")
                check_call(PLAIN, layer, buffer + 1, "hpu")
                check_call(PLAIN, layer, buffer, "hpu")


def test_a_step_that_fails_leaves_no_rows():
    layer = our_layer(PLAIN, device="hpu")

    with pytest.raises(ZeroDivisionError), rope.step():
        check_call(PLAIN, layer, torch.arange(6).to("hpu"), "hpu")
        raise ZeroDivisionError

    assert not hasattr(layer, "cos")


def test_three_text_sequences_are_not_taken_for_three_axes():
    layer, query = our_layer(MROPE, device="hpu"), heads_for(MROPE, 6)
    positions = torch.tensor([[1, 2], [30, 31], [70, 71]]).to("hpu")

    with rope.step():
        rotated, _ = layer(positions, query.view(3, 2, 4, -1).to("hpu"))

    assert_rotated(MROPE, rotated, positions.flatten(), query)
