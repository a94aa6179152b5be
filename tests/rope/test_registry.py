"""Which class vLLM builds, and whose forward it calls."""

import ast
import re
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import vllm
from vllm.model_executor import custom_op
from vllm.model_executor.layers import rotary_embedding

from hwplugin_ops.rope import call_counts
from tests.rope.helpers import PLAIN, assert_rotated, each_variant, heads_for, small
from vllm_hwplugin import rope
from vllm_hwplugin.parity import layers, oracles
from vllm_hwplugin.parity.layers import construct, engine_for, our_layer
from vllm_hwplugin.rope import registry
from vllm_hwplugin.rope.override import Override


def rope_classes():
    """Those of vLLM's rope package and their subclasses anywhere in vLLM, read from the source."""
    package = Path(rotary_embedding.__file__).parent
    names = {
        node.name
        for file in package.glob("*.py")
        for node in ast.parse(file.read_text()).body
        if isinstance(node, ast.ClassDef)
    }
    subclass = re.compile(rf"^class (\w+)\([^)]*\b(?:{'|'.join(names)})\b", re.MULTILINE)
    for folder in ("model_executor/models", "models"):
        for file in (Path(vllm.__file__).parent / folder).rglob("*.py"):
            source = file.read_text()
            if "rotary_embedding" in source:
                names.update(subclass.findall(source))
    return names


def ran_on_our_kernel(case, layer):
    positions, query, key = oracles.inputs(case)
    calls = call_counts.total()
    rotated, _ = layers.as_rotation(case, layer)(positions, query.clone(), key.clone())
    assert_rotated(case, rotated, positions, query)
    return call_counts.total() > calls


def test_every_rope_class_is_overridden_or_left_alone_for_a_reason():
    assert rope_classes() - registry.LEFT_ALONE.keys() == registry.OVERRIDES.keys()


@each_variant
def test_vllm_builds_our_subclass_of_its_own_class(case):
    layer = our_layer(case)

    assert layer.variant == case.variant
    assert type(layer).__bases__[-1].__module__.startswith(rotary_embedding.__name__)
    # vllm-gaudi's runner finds the layer by this ending.
    assert type(layer).__name__.endswith("RotaryEmbedding")


@pytest.mark.parametrize(
    "case",
    [PLAIN, small("Phi-3.5-mini short"), small("ERNIE-4.5-VL"), small("Llama-4-Scout vision")],
    ids=lambda case: case.variant,
)
@pytest.mark.parametrize(
    ("custom_ops", "ours"),
    [
        (["none"], True),
        (["all"], True),
        (["none", "+rotary_embedding"], True),
        (["all", "-rotary_embedding"], False),
    ],
)
def test_only_naming_the_op_switches_it_off(case, custom_ops, ours):
    with engine_for(case) as config:
        config.compilation_config.custom_ops = custom_ops
        layer = construct(case, torch.float32)

    assert ran_on_our_kernel(case, layer) == ours


def test_a_vision_towers_op_has_its_own_switch():
    case = small("vision tower")
    with engine_for(case) as config:
        config.compilation_config.custom_ops = ["all", "-apply_rotary_emb"]
        layer = construct(case, torch.float32)

    assert not ran_on_our_kernel(case, layer)


def test_a_vision_towers_op_broadcasts_as_vllms_does():
    case = small("vision tower")
    ours, x = our_layer(case), torch.randn(2, 5, 3, 80)
    for rows in [(5,), (1, 5), (2, 5), (2, 1), (1,)]:
        cos, sin = torch.randn(2, *rows, 40)
        torch.testing.assert_close(ours(x, cos, sin), ours.forward_static(x, cos, sin))


def test_our_forward_runs_on_vllms_cuda_platform_too():
    with patch.object(custom_op, "current_platform") as platform:
        for question in ("is_rocm", "is_cpu", "is_tpu", "is_xpu", "is_out_of_tree"):
            getattr(platform, question).return_value = False
        layer = our_layer(PLAIN)

    assert ran_on_our_kernel(PLAIN, layer)


def test_an_unknown_subclass_keeps_its_own_behaviour():
    class Halved(rotary_embedding.RotaryEmbedding):
        def _compute_inv_freq(self, base):
            return super()._compute_inv_freq(base) / 2

    with engine_for(PLAIN):
        layer = Halved(128, 128, 4096, 1e6, True, torch.float32)
    query = heads_for(PLAIN, 2)

    rotated, _ = layer(torch.tensor([8, 40]), query.clone(), query.clone())

    assert not isinstance(layer, Override) and len(layer.cos_sin_cache) == 4096
    assert_rotated(PLAIN, rotated, torch.tensor([4, 20]), query)


def test_registering_again_changes_nothing():
    before = dict(custom_op.op_registry_oot), rotary_embedding.get_rope

    rope.register()

    assert (custom_op.op_registry_oot, rotary_embedding.get_rope) == before


def test_another_plugins_class_stands(monkeypatch):
    theirs = type("Theirs", (rotary_embedding.RotaryEmbedding,), {})
    monkeypatch.setitem(custom_op.op_registry_oot, "RotaryEmbedding", theirs)

    rope.register()

    assert type(our_layer(PLAIN)) is theirs
