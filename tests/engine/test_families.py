"""Each model family gives Transformers' float32 answers, through our RoPE kernels."""

import numpy as np
import pytest
from PIL import Image

from tests.engine import oracle
from tests.engine.checkpoints import LAYERS, SMOLLM, TEXT_MODELS
from tests.engine.expect import (
    STEPS,
    assert_matches_transformers,
    assert_same_answer,
    greedy,
    prompts_of,
)
from tests.engine.process import Engine, in_oracle

pytestmark = pytest.mark.engine

ON_NPU_TOO = {"llama3", "qwen3_yarn", "deepseek_v3", "gpt_oss", "qwen2_5_vl", "encoder"}
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
IMAGE_MARKS = {"qwen2_5_vl": QWEN_IMAGE, "qwen3_vl": QWEN_IMAGE, "llama4": "<|image|>"}


def on_devices(families):
    devices = {True: ["cpu", "hpu", "npu"], False: ["cpu", "hpu"]}
    cases = [(family, device) for family in families for device in devices[family in ON_NPU_TOO]]
    return pytest.mark.parametrize(("family", "device"), cases)


def assert_rotated_by_own_kernel(engine, at_least):
    calls = engine.rope_calls()
    assert set(calls) == {engine.device}
    assert calls[engine.device] >= at_least


@on_devices(sorted(TEXT_MODELS.keys() - {"phi3"}))
def test_text_model(checkpoint, family, device):
    engine = Engine(device, checkpoint(family))
    assert_matches_transformers(engine, checkpoint(family), prompts_of(1, 19, 150, 70, 33))
    if family != "bloom_alibi":
        assert_rotated_by_own_kernel(engine, LAYERS * STEPS)


@on_devices(["phi3"])
@pytest.mark.parametrize(("max_model_len", "lengths"), [(64, (5, 50)), (256, (70, 150))])
def test_longrope_on_both_sides_of_its_switch(checkpoint, family, device, max_model_len, lengths):
    engine = Engine(device, checkpoint(family), max_model_len=max_model_len)
    assert_matches_transformers(engine, checkpoint(family), prompts_of(*lengths))
    assert_rotated_by_own_kernel(engine, LAYERS * STEPS)


@on_devices(IMAGE_MARKS)
def test_model_with_an_image(checkpoint, family, device):
    pixels = np.random.default_rng(0).integers(0, 256, (84, 140, 3), dtype=np.uint8)
    image = Image.fromarray(pixels)
    text = f"t7 t8 {IMAGE_MARKS[family]} " + " ".join(f"t{token}" for token in range(10, 140))
    engine = Engine(device, checkpoint(family), limit_mm_per_prompt={"image": 1, "video": 0})
    prompt = {"prompt": text, "multi_modal_data": {"image": image}}
    output, _ = engine.generate([prompt, *prompts_of(9)], greedy(logprobs=5))
    expected = in_oracle(oracle.greedy_with_image, checkpoint(family), text, image, STEPS)
    assert_same_answer(output, expected)
    assert_rotated_by_own_kernel(engine, STEPS)


def embed(llm, prompts):
    outputs = llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    return [output.outputs.embedding for output in outputs]


@on_devices(["encoder", "qwen3_yarn"])
def test_embeddings(checkpoint, family, device):
    prompts = prompts_of(3, 100, 17, 40)
    engine = Engine(
        device,
        checkpoint(family),
        runner="pooling",
        pooler_config={"seq_pooling_type": "MEAN"},
        max_num_batched_tokens=256,
    )
    states = in_oracle(oracle.hidden_states, checkpoint(family), prompts)
    means = np.stack([state.mean(0) for state in states])
    expected = means / np.linalg.norm(means, axis=1, keepdims=True)
    np.testing.assert_allclose(engine.call(embed, prompts), expected, atol=1e-4)
    assert_rotated_by_own_kernel(engine, LAYERS)


def cache_entry_size(llm):
    layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context
    return layers["model.layers.0.self_attn.attn"].kv_cache[0, 0].numel()


def test_mla_caches_the_latent_alone(checkpoint):
    engine = Engine("cpu", checkpoint("deepseek_v2"), enforce_eager=True)
    settings = TEXT_MODELS["deepseek_v2"][1]
    assert engine.call(cache_entry_size) == settings["kv_lora_rank"] + settings["qk_rope_head_dim"]


def compile_mode(llm):
    return llm.llm_engine.vllm_config.compilation_config.mode.name


def test_a_real_model_with_default_settings():
    engine = Engine(
        "cpu",
        SMOLLM,
        block_size=None,
        max_model_len=None,
        max_num_seqs=None,
        max_num_batched_tokens=None,
    )
    assert engine.call(compile_mode) != "NONE"
    assert_matches_transformers(engine, SMOLLM, [[504, 3575, 282, 4649, 314]])
    assert engine.rope_calls() == {"cpu": 30 * STEPS}
