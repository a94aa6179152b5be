"""Tables hold stock vLLM's values, for every position that the engine admits and no more."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.profiler import ProfilerActivity, profile
from vllm.model_executor.layers import rotary_embedding

from tests.rope.helpers import MROPE, ONE_OF_EACH, PLAIN, check_call, heads_for, small
from vllm_hwplugin.parity import cases, layers, oracles, table
from vllm_hwplugin.parity.layers import construct, engine_for, our_layer, stock_layer

MIB = 2**20
LONG = replace(PLAIN, max_position=8192)
HAS_POSITIONS_FACTOR = hasattr(rotary_embedding, "BailingMRotaryEmbedding")


def rows_of(case, speculative_config=None, **model):
    with engine_for(case, **model) as config, torch.device("meta"):
        config.speculative_config = speculative_config
        return len(construct(case, torch.bfloat16).cos_sin_cache)


@pytest.mark.parametrize("case", ONE_OF_EACH, ids=lambda case: case.name)
def test_values_are_stock_vllms(case):
    ours, stock = our_layer(case).cos_sin_cache, next(stock_layer(case).buffers())

    assert len(ours) >= case.max_model_len
    # torch's vector and scalar cosines, which share a chunk differently, differ in the last bit.
    torch.testing.assert_close(ours, stock[: len(ours)], rtol=0, atol=2e-7)


def test_llama_4_scout_at_128k_takes_32_mib_and_at_most_twice_that_to_build():
    case = cases.named("Llama-4-Scout", max_model_len=131072)

    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        layer = our_layer(case, torch.bfloat16)

    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    assert layer.cos_sin_cache.nbytes == 32 * MIB
    assert 32 * MIB <= torch.tensor(changes).cumsum(0).max() <= 64 * MIB
    far = torch.arange(131072 - 4, 131072)
    expected = torch.cat(layers.modeling_rows(case, far, layer.cos_sin_cache), dim=-1)[0]
    torch.testing.assert_close(layer.cos_sin_cache[far], expected[:, 64:192], rtol=0, atol=2**-8)


def test_the_text_model_gets_the_admitted_length():
    assert rows_of(LONG) == 256
    assert rows_of(LONG, is_multimodal_model=True) == 256
    assert rows_of(LONG, max_model_len=10000) == 10000


@pytest.mark.parametrize(
    "doubt",
    [
        {"speculative_config": object()},
        {"runner_type": "pooling"},
        {"is_diffusion": True},
        {"uses_mrope": True},
        {"hf_text_config": SimpleNamespace(model_type="other", max_position_embeddings=4096)},
    ],
    ids=lambda doubt: next(iter(doubt)),
)
def test_where_the_bound_is_not_certain_the_table_stays_whole(doubt):
    assert rows_of(LONG, **doubt) == 8192


def test_towers_keep_their_tables_even_with_the_text_models_length():
    text = SimpleNamespace(
        model_type="text", max_position_embeddings=8192, rope_parameters=LONG.parameters
    )
    audio = SimpleNamespace(model_type="audio", max_position_embeddings=8192)
    vision_tower = replace(LONG, parameters={"partial_rotary_factor": 0.5})
    with_audio = SimpleNamespace(text_config=text, audio_config=audio)

    assert rows_of(vision_tower, is_multimodal_model=True, hf_text_config=text) == 8192
    assert (
        rows_of(LONG, is_multimodal_model=True, hf_text_config=text, hf_config=with_audio) == 8192
    )


def test_mrope_keeps_room_for_videos_unless_the_model_needs_none():
    case = replace(MROPE, max_position=8192)

    assert rows_of(case) == 4 * 8192
    assert rows_of(replace(case, positions_factor=1)) == (256 if HAS_POSITIONS_FACTOR else 4 * 8192)


@pytest.mark.parametrize("speculative_config", [None, object()])
@pytest.mark.parametrize(
    "settings",
    [
        cases.rope("ntk", 1e4, factor=2.0),
        cases.rope("dynamic", 1e4, factor=2.0),
        cases.rope("dynamic", 1e4, alpha=2.0),
        cases.scaled("yarn", 1e4, 2.0, 64),
    ],
    ids=["ntk", "dynamic", "alpha", "yarn"],
)
def test_a_scaled_table_reaches_the_admitted_length(settings, speculative_config):
    case = replace(PLAIN, max_position=256, max_model_len=512, parameters=settings)

    assert rows_of(case, speculative_config) == 512


def test_dynamic_ntk_follows_transformers_token_by_token_past_the_stock_table():
    settings = cases.rope("dynamic", 1e4, factor=2.0)
    case = replace(PLAIN, variant="dynamic-ntk", max_model_len=512, parameters=settings)
    layer, query = our_layer(case), heads_for(case, 1)

    for position in torch.tensor([[100], [255], [256], [400], [511]]):
        expected = oracles.by_transformers(case, position, query)
        rotated, _ = layer(position, query.clone())
        assert table.error_of(rotated, expected) <= table.tolerance(case, torch.float32)


def test_a_layer_is_shared_within_a_job_but_not_between_jobs():
    short = small("Phi-3.5-mini short")
    long = replace(short, max_model_len=4097)
    with engine_for(short) as config:
        first = construct(short, torch.float32)
        assert construct(short, torch.float32) is first
        config.model_config.max_model_len = long.max_model_len
        second = construct(long, torch.float32)

    check_call(short, first, torch.tensor([3, 200]))
    check_call(long, second, torch.tensor([3, 200]))


def test_long_ropes_short_table_does_not_run_into_the_long_one():
    case = small("Phi-3.5-mini short", max_model_len=4096)

    with pytest.raises(IndexError, match="position 4096"):
        our_layer(case)(torch.tensor([4096]), heads_for(case, 1))


def test_several_linear_factors_keep_their_offsets():
    with engine_for(PLAIN):
        layer = rotary_embedding.LinearScalingRotaryEmbedding(
            128, 128, 256, 1e6, True, [1.0, 4.0], torch.float32
        )
    positions, query = torch.tensor([8, 40]), heads_for(PLAIN, 2)
    offsets = torch.full((2,), layer.scaling_factor_to_offset[4.0])

    slowed, _ = layer(positions, query.clone(), offsets=offsets)

    torch.testing.assert_close(slowed, layer(positions // 4, query.clone())[0])


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("YaRN with null settings", {"factor": 4.0, "original_max_position_embeddings": None}),
        ("Phi-3.5-mini short", {"factor": 4.0}),
        ("gemma-4-26B-A4B", {"factor": 2.0}),
    ],
)
def test_settings_that_vllm_drops_or_demands(name, changes):
    settings = {k: v for k, v in (small(name).parameters | changes).items() if v is not None}
    case = small(name, parameters=settings)

    check_call(case, our_layer(case), torch.tensor([0, 9, 255]))


def test_qwen3_vl_interleaves_whatever_its_config_says():
    case = small("Qwen3-VL-32B")
    bare = replace(case, parameters=case.parameters | {"mrope_interleaved": False})
    with engine_for(bare) as config:
        config.model_config.hf_text_config.model_type = "qwen3_vl_text"
        layer = construct(bare, torch.float32)

    check_call(case, layer, oracles.inputs(case)[0])
