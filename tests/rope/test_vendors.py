"""Beside mocks of vllm-gaudi and vllm-ascend, which register and call as the real ones do."""

import sys
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from torch import nn
from transformers.models.llama import modeling_llama
from vllm import forward_context
from vllm.model_executor.custom_op import op_registry_oot
from vllm.model_executor.model_loader import base_loader, utils

from tests import simulator
from tests.rope.helpers import MROPE, ONE_OF_EACH, PLAIN, assert_rotated, heads_for, small
from vllm_hwplugin import patches, rope
from vllm_hwplugin.parity import layers
from vllm_hwplugin.parity.layers import our_layer
from vllm_hwplugin.rope import modeling, registry, survey
from vllm_hwplugin.rope.override import Override
from vllm_hwplugin.rope.prepared import Runner

TABLE_ONLY = {"linear", "ntk", "dynamic-ntk", "ntk-alpha", "llama3", "gemma4"}
EVERY_KIND = [*ONE_OF_EACH, small("Llama-4-Scout vision"), small("vision tower")]


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    """Nothing is registered, and the mocks are installed but not imported."""
    monkeypatch.syspath_prepend(Path(__file__).with_name("mock_plugins"))
    monkeypatch.setattr(registry, "_installed", set())
    monkeypatch.setattr(Runner, "prepares_each_step", False)
    monkeypatch.setattr(Runner, "expects_in_place", False)
    initialize_model = utils.initialize_model
    with patch.dict(op_registry_oot, clear=True):
        yield
    patches.rebind(utils.initialize_model, initialize_model)
    for name in [name for name in sys.modules if name.startswith(("vllm_gaudi", "vllm_ascend"))]:
        del sys.modules[name]


def our_variants():
    built = (our_layer(case, device="meta") for case in EVERY_KIND)
    return {layer.variant for layer in built if isinstance(layer, Override)}


def gaudi_registers():
    import_module("vllm_gaudi.ops.hpu_rotary_embedding")


def gaudi_step(layer, positions, run, prepare=None):
    """What vllm-gaudi's runner does around a forward pass."""
    (prepare or layer.prepare_cos_sin)(positions, recompute_cos_sin=False)
    with forward_context.override_forward_context(SimpleNamespace()):
        result = run()
        del layer.cos, layer.sin
    return result


@pytest.mark.parametrize("vendor_first", [True, False])
def test_under_gaudi_we_take_the_safe_classes_in_either_order(vendor_first):
    if vendor_first:
        gaudi_registers()
    rope.register("vllm-gaudi")
    gaudi_registers()
    rope.register("vllm-gaudi")

    assert our_variants() == TABLE_ONLY | {"plain", "yarn", "deepseek", "mrope"}
    assert op_registry_oot["Llama4VisionRotaryEmbedding"].__name__.startswith("HPU")


@pytest.mark.parametrize(
    ("case", "positions_shape", "query_shape", "key_shape"),
    [
        (PLAIN, (2, 3), (2, 3, -1), (2, 3, -1)),
        (PLAIN, (6, 1), (6, 1, -1), (6, 1, -1)),
        (PLAIN, (2, 3), (6, -1), (6, -1)),
        (PLAIN, (6,), (6, -1), (6, -1)),
        (small("DeepSeek-V3"), (2, 3), (6, 4, 64), (2, 1, 3, 64)),
        (small("DeepSeek-V3"), (6, 1), (6, 4, 64), (6, 1, 1, 64)),
        (MROPE, (3, 6), (2, 3, -1), (2, 3, -1)),
        (MROPE, (3, 6, 1), (6, -1), (6, -1)),
    ],
)
@torch.inference_mode()
def test_gaudis_runner_shares_one_gather(case, positions_shape, query_shape, key_shape):
    rope.register("vllm-gaudi")
    layer, query, key = our_layer(case, device="hpu"), heads_for(case, 6), heads_for(case, 6, 1)
    given = query.view(query_shape).to("hpu"), key.view(key_shape).to("hpu")
    buffer = torch.zeros(positions_shape, dtype=torch.int32).to("hpu")

    for start in (1, 100):
        positions = torch.arange(start, start + buffer.numel()).view(-1, 6).squeeze(0)
        positions[..., -1] = -1
        buffer.copy_(positions.view(positions_shape))
        with simulator.record() as log:
            results = gaudi_step(layer, buffer, lambda: [layer(buffer, *given) for _ in range(30)])

        assert (log.ops["aten::index_select"], log.syncs) == (1, 0)
        for actual, sent, x in zip(results[-1], given, (query, key), strict=True):
            assert actual.shape == sent.shape
            assert_rotated(case, actual.cpu().view(x.shape)[:5], positions[..., :5], x[:5])
            # Its Llama 4 reads the unrotated query again.
            assert torch.equal(sent.cpu().view(x.shape), x)


@torch.inference_mode()
def test_gaudis_compiled_layers_share_the_gather_and_do_not_recompile():
    torch.compiler.reset()
    rope.register("vllm-gaudi")
    layer, query = our_layer(PLAIN, device="hpu"), heads_for(PLAIN, 6)
    options = {"backend": "eager", "fullgraph": True, "dynamic": False}
    prepare, forward = (torch.compile(f, **options) for f in (layer.prepare_cos_sin, layer))

    for start, stance in ((1, "default"), (40, "default"), (100, "fail_on_recompile")):
        positions = torch.arange(start, start + 6).view(2, 3).to("hpu")

        def run(positions=positions):
            return [forward(positions, query.view(2, 3, -1).to("hpu"))[0] for _ in range(3)]

        with simulator.record() as log, torch.compiler.set_stance(stance):
            results = gaudi_step(layer, positions, run, prepare)

        assert log.ops["aten::index_select"] == 1
        assert_rotated(PLAIN, results[-1], positions.flatten(), query)


@torch.inference_mode()
def test_outside_gaudis_forward_pass_prepared_rows_are_not_trusted():
    rope.register("vllm-gaudi")
    layer, query = our_layer(PLAIN, device="hpu"), heads_for(PLAIN, 6)
    buffer = torch.arange(6).to("hpu")
    layer.prepare_cos_sin(buffer)

    rotated, _ = layer(buffer.add_(50), query.to("hpu"))

    assert_rotated(PLAIN, rotated, buffer, query)


@pytest.mark.parametrize("worker_imported_first", [True, False])
def test_under_ascend_we_take_the_unclaimed_classes_in_either_order(worker_imported_first):
    if worker_imported_first:
        import_module("vllm_ascend.worker")
    rope.register("vllm-ascend")
    rope.register("vllm-ascend")
    for _ in range(2):
        import_module("vllm_ascend.worker").NPUWorker()

    assert our_variants() == TABLE_ONLY


def test_under_ascend_a_contiguous_query_turns_in_place():
    rope.register("vllm-ascend")
    import_module("vllm_ascend.worker").NPUWorker()
    case, positions = small("Llama-3.1-8B"), torch.arange(6)
    query = heads_for(case, 6)
    given = query.flatten(1).to("npu")

    our_layer(case, device="npu")(positions.to("npu"), given, given.clone())

    assert_rotated(case, given, positions, query)


@pytest.mark.parametrize(
    ("chip", "speculative_config", "expected"),
    [
        ("A2", None, TABLE_ONLY | {"plain", "yarn"}),
        ("A2", "mtp", TABLE_ONLY),
        ("310P", None, set()),
    ],
)
def test_under_ascend_a_forced_back_end_asks_for_more(
    monkeypatch, chip, speculative_config, expected
):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "npu")
    vendor = import_module("vllm_ascend.utils")
    vendor.chip = chip
    rope.register("vllm-ascend")
    config = SimpleNamespace(speculative_config=speculative_config)
    import_module("vllm_ascend.worker").NPUWorker(config)

    layer = our_layer(PLAIN, device="npu")

    assert vendor.tables[0] is layer.cos_sin_cache
    assert our_variants() == expected


@pytest.mark.parametrize("owner", ["vllm-gaudi", "vllm-ascend", "vllm"])
def test_another_platforms_worker_gets_the_route_and_the_self_check(
    owner, monkeypatch, wrong_habana_kernel, caplog
):
    def initialize_model(vllm_config):
        return nn.ModuleList([modeling_llama.LlamaModel(layers.modeling_config(PLAIN))])

    monkeypatch.setattr(utils, "initialize_model", initialize_model)
    monkeypatch.setattr(base_loader, "initialize_model", initialize_model)
    monkeypatch.setattr(survey, "current_platform", SimpleNamespace(device_type="hpu"))
    rope.register(owner)

    with layers.engine_for(PLAIN) as config, torch.device("meta"):
        model = base_loader.initialize_model(vllm_config=config)
    function = modeling_llama.apply_rotary_pos_emb
    modeling.route(model, switched_off=True)

    assert function is not modeling.original_of(function)
    assert "failed its self-check" in caplog.text
