"""From a GGUF file to a config, a tokenizer and weights, without an engine."""

import json
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.formats.samples import write_gguf
from tests.gguf_serving.checkpoints import TOKENS, convert, log_probabilities, make_model
from vllm_hwplugin import gguf_serving
from vllm_hwplugin.errors import BadInput
from vllm_hwplugin.formats.gguf_file import GgufFile
from vllm_hwplugin.formats.hf import build_config
from vllm_hwplugin.gguf_serving import tensors
from vllm_hwplugin.gguf_serving.config import model_config
from vllm_hwplugin.gguf_serving.folder import prepare
from vllm_hwplugin.gguf_serving.tokenizer import build_tokenizer


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr("vllm.envs.VLLM_CACHE_ROOT", str(tmp_path / "cache"))
    return tmp_path / "model.gguf"


@pytest.mark.parametrize(
    ("architecture", "scaling", "settings", "types"),
    [
        ("llama", "none", {"attention_bias": True, "mlp_bias": True}, {}),
        ("llama", "llama3", {"tie_word_embeddings": True}, {"": "Q4_0"}),
        ("llama", "llama3-short", {}, {"attn": "Q5_1", "output": "Q6_K"}),
        ("llama", "linear", {}, {"": "BF16"}),
        ("qwen2", "yarn", {}, {"": "F16"}),
        ("qwen3", "yarn", {"tie_word_embeddings": True}, {"": "Q8_0"}),
    ],
)
def test_the_file_gives_its_sources_logits(path, architecture, scaling, settings, types):
    source = make_model(architecture, scaling, **settings)
    file = GgufFile(convert(source, path, types))
    config = model_config(file)
    model = AutoModelForCausalLM.from_config(build_config(config, ""), dtype=torch.float32)
    with torch.no_grad():
        for weight in tensors.list_weights(file, config):
            model.get_parameter(weight.name).copy_(tensors.read(file, weight, {}, torch.float32))
        torch.testing.assert_close(
            log_probabilities(model), log_probabilities(source), atol=5e-4, rtol=0
        )


def test_what_stays_quantised_and_what_that_costs(path):
    types = {"blk.1.attn_v": "Q8_0", "ffn_down": "Q4_1", "token_embd": "Q6_K", "": "Q4_0"}
    file = GgufFile(convert(make_model("llama", tie_word_embeddings=True), path, types))
    weights = tensors.list_weights(file, model_config(file))
    packed = tensors.choose_packed(weights, tied=True)
    layers = ("0.self_attn.qkv_proj", "0.self_attn.o_proj", "1.self_attn.o_proj")
    layers += ("0.mlp.gate_up_proj", "1.mlp.gate_up_proj")
    expected = {f"model.layers.{name}": "Q4_0" for name in layers}
    assert packed == expected | {"model.embed_tokens": "Q8_0", "lm_head": "Q8_0"}
    assert tensors.describe_expansion(weights, packed, torch.float32) == (
        "expanded 1 Q6_K to Q8_0 (token_embd); 2 Q4_1 to float32 (ffn_down); 2 Q4_0 to float32 "
        "(attn_k, attn_q); 1 Q8_0 to float32 (attn_v): 0.2 MiB become 0.7 MiB"
    )
    exact = tensors.read(file, weights[0], {}, torch.float32).numpy()
    blocks = tensors.read(file, weights[0], packed, torch.float32).numpy()
    widened = gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0)
    assert np.abs(widened - exact).max() < np.abs(exact).max() / 200


UNDECODABLE = (np.zeros((64, 292), np.uint8), gguf.GGMLQuantizationType.Q8_K)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"keys": {"rope.scaling.type": "ntk"}}, "'ntk' is not supported"),
        ({"keys": {"rope.scaling.alpha": 1000.0}}, "rope.scaling.alpha"),
        ({"keys": {"rope.scaling.type": "longrope"}}, "lacks its tensors"),
        ({"keys": {"rope.dimension_count": 32}}, "partial"),
        ({"keys": {"expert_count": 8}}, "mixture of experts"),
        ({"keys": {"block_count": None}}, "has no llama.block_count"),
        ({"keys": {"feed_forward_length": 32}}, "ffn_gate.weight has the shape"),
        ({"tensors": {"rope_freqs.weight": [1.0] * 8}}, "8 frequency factors"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "no tensor blk.1.ffn_up.weight"),
        ({"tensors": {"blk.0.attn_sinks.weight": [1.0]}}, "attn_sinks"),
        ({"tensors": {"blk.0.ffn_up.weight": UNDECODABLE}}, "type Q8_K"),
        ({"metadata": {"split.count": 2}}, "one part of several"),
        ({"metadata": {"tokenizer.ggml.pre": "new"}}, "'new'.*--tokenizer"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(path, changes, cause):
    convert(make_model("llama"), path, **changes)
    with pytest.raises(BadInput, match=cause):
        prepare(path, with_tokenizer=True, keep_packed=True)


def test_other_architectures_are_refused(path):
    with pytest.raises(BadInput, match="architecture 'gemma3'"):
        prepare(write_gguf(path, "gemma3", {}), with_tokenizer=True, keep_packed=True)


def test_the_folder_holds_the_files_tokenizer_and_follows_the_file(path):
    convert(make_model("llama"), path, {"": "Q8_0"})
    folder = prepare(path, with_tokenizer=True, keep_packed=False)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"content": "the 12<think>"}], return_dict=False)
    assert [TOKENS[i] for i in chat] == ["t", "he", "Ġ", "1", "2", "<think>", "<|im_end|>"]
    assert tokenizer.decode(chat, skip_special_tokens=True) == "the 12<think>"
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == [258, 259]
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())

    assert prepare(path, with_tokenizer=True, keep_packed=False) == folder
    convert(make_model("llama"), path, {"": "Q8_0"}, metadata={"tokenizer.ggml.pre": "llama-bpe"})
    changed = AutoTokenizer.from_pretrained(prepare(path, with_tokenizer=True, keep_packed=False))
    assert [TOKENS[i] for i in changed.encode("12")] == ["<s>", "12"]


def test_sentencepiece_merges_follow_the_scores(path):
    tokens = ["<unk>", "<s>", "<0xC3>", "<0xA9>", "▁", "a", "b", "c", "ab", "bc", "▁a"]
    vocabulary = {
        "model": "llama",
        "tokens": tokens,
        "scores": [0.0] * 8 + [-3.0, -1.0, -2.0],
        "token_type": [2, 3, 6, 6] + [1] * 7,
        "bos_token_id": 1,
    }
    metadata = {f"tokenizer.ggml.{key}": value for key, value in vocabulary.items()}
    tokenizer = build_tokenizer(GgufFile(write_gguf(path, "llama", {}, metadata=metadata)))
    ids = tokenizer.encode("abc é")
    assert [tokens[i] for i in ids] == ["<s>", "▁a", "bc", "▁", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(ids, skip_special_tokens=True) == "abc é"


def test_only_gguf_files_are_redirected(path):
    given = {"load_format": "gguf", "quantization": "gguf", "served_model_name": None}
    given |= {"tokenizer": "some/tokenizer", "skip_tokenizer_init": False}
    other = SimpleNamespace(model="Qwen/Qwen3-8B", **given)
    gguf_serving.redirect(other)
    assert vars(other) == given | {"model": "Qwen/Qwen3-8B"}

    # A pre-tokenizer that we do not know is no obstacle when --tokenizer is given.
    convert(make_model("llama"), path, metadata={"tokenizer.ggml.pre": "new"})
    args = SimpleNamespace(model=str(path), **given)
    gguf_serving.redirect(args)
    assert (args.load_format, args.quantization) == ("hwplugin_gguf", None)
    assert (args.model_weights, args.served_model_name) == (str(path), [str(path)])
