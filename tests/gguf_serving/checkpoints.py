"""Small random checkpoints, and their conversion to GGUF by the rules of llama.cpp's converter."""

import gguf
import numpy as np
import torch
from tokenizers.pre_tokenizers import ByteLevel
from transformers import AutoConfig, AutoModelForCausalLM

from tests.formats.samples import interleave_rows, llama3_divisors, write_gguf

HEADS, KV_HEADS, HEAD_SIZE, THETA, LENGTH = 4, 2, 64, 50000.0, 512
ORIGINAL = "original_max_position_embeddings"
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
SCALINGS = {
    "none": {"rope_type": "default"},
    "linear": {"rope_type": "linear", "factor": 4.0},
    "llama3": _LLAMA3 | {ORIGINAL: 8192},
    "llama3-short": _LLAMA3 | {ORIGINAL: 64},  # Only its divisors can describe this one.
    "yarn": {"rope_type": "yarn", "factor": 4.0, ORIGINAL: 128, "beta_fast": 16.0},
}
TOKENS = [*sorted(ByteLevel.alphabet()), "he", "12", "<s>", "<|im_end|>", "<think>"]
TOKENIZER = {
    "tokenizer.ggml.model": "gpt2",
    "tokenizer.ggml.pre": "smollm",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": [1] * 258 + [3, 3, 4],
    "tokenizer.ggml.merges": ["h e", "1 2"],
    "tokenizer.ggml.bos_token_id": 258,
    "tokenizer.ggml.eos_token_id": 258,
    "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}",
}
PROMPT = np.random.default_rng(0).integers(256, size=200).tolist()


def make_model(architecture, scaling="none", **settings):
    config = AutoConfig.for_model(
        architecture,
        vocab_size=len(TOKENS),
        hidden_size=256,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=KV_HEADS,
        head_dim=HEAD_SIZE,
        max_position_embeddings=LENGTH,
        rope_parameters=SCALINGS[scaling] | {"rope_theta": THETA},
        **settings,
    )
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():  # Large enough for attention to be sharp.
        weight.normal_(1 if "norm" in name else 0, 0.08, generator=generator)
    return model


def log_probabilities(model):
    return model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)


def convert(model, path, types=None, keys=None, tensors=None, metadata=None):
    """Write `model` as a GGUF. `types` maps parts of tensor names to quantisation types; those
    weights are rounded in `model` too, so that it stays the file's exact source."""
    config, rope = model.config, model.config.rope_parameters
    architecture = config.model_type
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 2)
    stored = {}
    for name, weight in model.named_parameters():
        target = names.get_name(name, try_suffixes=(".weight", ".bias"))
        kind = next((kind for part, kind in (types or {}).items() if part in target), "F32")
        kind = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        rows = _quantize(weight.numpy().copy(), kind)
        weight.copy_(torch.tensor(gguf.dequantize(rows, kind)))
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            rows = interleave_rows(rows, HEADS if "q_proj" in name else KV_HEADS)
        stored[target] = (rows, kind)

    header = {
        "context_length": LENGTH,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": THETA,
    }
    if rope["rope_type"] == "llama3":
        divisors = llama3_divisors(THETA, HEAD_SIZE, rope["factor"], rope[ORIGINAL])
        stored["rope_freqs.weight"] = divisors
    elif rope["rope_type"] != "default":
        header |= {
            "rope.scaling.type": rope["rope_type"],
            "rope.scaling.factor": rope["factor"],
            "rope.scaling.original_context_length": rope.get(ORIGINAL),
            "rope.scaling.yarn_beta_fast": rope.get("beta_fast"),
        }
    stored = {
        name: value for name, value in (stored | (tensors or {})).items() if value is not None
    }
    return write_gguf(
        path, architecture, header | (keys or {}), stored, TOKENIZER | (metadata or {})
    )


def write(path, architecture, scaling, types, keys, settings):
    """Write a GGUF; returns its source's log-probability of each token of the prompt."""
    source = make_model(architecture, scaling, **settings)
    convert(source, path, types, keys)
    return log_probabilities(source)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()


def _quantize(rows, kind):
    if kind != gguf.GGMLQuantizationType.Q6_K:
        return gguf.quantize(rows, kind)
    # The `gguf` package only decodes Q6_K. Any bytes are valid, given a sensible last scale.
    blocks = np.random.default_rng(0).integers(256, size=(rows.size // 256, 210), dtype=np.uint8)
    blocks[:, -2:] = np.array([6e-5], np.float16).view(np.uint8)
    return blocks.reshape(len(rows), -1)
