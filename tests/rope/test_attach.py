"""What `attach` checks, decides and reports about a built model."""

from dataclasses import replace

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama

from hwplugin_ops.rope import BackendError
from tests import simulator
from tests.rope.helpers import PLAIN, check_call, small
from vllm_hwplugin import rope
from vllm_hwplugin.parity import layers
from vllm_hwplugin.rope import RopeReport, modeling


def attached(case, device, built_on=None, custom_ops=("none",)):
    """Three attention layers that share one rope, and the reports on them."""
    with layers.engine_for(case) as config, torch.device(built_on or device):
        config.compilation_config.custom_ops = list(custom_ops)
        model = nn.ModuleList(
            nn.ModuleDict({"rotary_emb": layers.construct(case, torch.float32)}) for _ in range(3)
        )
    return model[0].rotary_emb, rope.attach(model, config, device), config


@pytest.mark.parametrize("device", ["cpu", "hpu", "npu"])
def test_a_model_on_the_meta_device_gets_the_same_report(device):
    expected = [RopeReport("0.rotary_emb", "plain", "vllm", device, 256 * 128 * 4, None, 3)]

    assert attached(PLAIN, device)[1] == expected
    assert attached(PLAIN, device, built_on="meta")[1] == expected


@pytest.mark.parametrize("name", ["vision tower", "Llama-4-Scout vision", "Phi-3.5-mini short"])
def test_every_kind_of_layer_is_reported(name):
    case = small(name)

    (report,) = attached(case, "hpu")[1]

    assert (report.variant, report.backend, report.uses) == (case.variant, "hpu", 3)


def test_a_wrong_kernel_is_found_and_not_used(wrong_habana_kernel, caplog):
    layer, (report,), _ = attached(PLAIN, "hpu")

    assert report.backend == "reference"
    assert "failed its self-check" in report.fallback and "error" in report.fallback
    assert "failed its self-check" in caplog.text
    with rope.step():
        check_call(PLAIN, layer, torch.arange(5).to("hpu"), "hpu")


def test_a_wrong_kernel_that_was_forced_stops_the_start(wrong_habana_kernel, monkeypatch):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "hpu")

    with pytest.raises(BackendError, match="self-check"):
        attached(PLAIN, "hpu")


def test_a_fallback_comes_with_its_reason():
    (report,) = attached(replace(PLAIN, head_size=904), "npu", built_on="meta")[1]
    assert report.backend == "reference" and "got 904" in report.fallback


def test_a_kernel_that_looks_up_its_own_rows_gets_none_gathered():
    layer, _, _ = attached(PLAIN, "npu")

    with simulator.record() as log, rope.step():
        check_call(PLAIN, layer, torch.arange(5).to("npu"), "npu")

    assert (log.ops["npu::npu_mrope"], log.ops["aten::index_select"]) == (1, 0)


def test_a_layer_that_the_user_switched_off_says_so():
    (report,) = attached(PLAIN, "cpu", custom_ops=["none", "-rotary_embedding"])[1]

    assert (report.backend, report.fallback) == (None, "switched off by -rotary_embedding")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_the_back_end_becomes_part_of_the_compile_caches_key(monkeypatch, backend):
    monkeypatch.setenv("HWPLUGIN_BACKEND", backend)

    config = attached(PLAIN, "cpu")[2]

    assert config.compilation_config.custom_ops == ["none", f"+hwplugin_rope_{backend}"]


def test_the_transformers_route_is_checked_too(wrong_habana_kernel):
    with layers.engine_for(PLAIN) as config, torch.device("meta"):
        model = modeling_llama.LlamaModel(layers.modeling_config(small("Llama-3.1-8B")))

    (report,) = rope.attach(model, config, "hpu")
    modeling.route(model, switched_off=True)

    assert report.name == "modeling_llama.apply_rotary_pos_emb"
    assert (report.variant, report.route, report.backend) == ("llama3", "transformers", "reference")
    assert "failed its self-check" in report.fallback
