"""The RoPE settings of public models, and files that state them."""

import json
import math

import gguf
import numpy as np

LLAMA3_SCALING = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
SHORT = [1 + pair / 100 for pair in range(64)]
LONG = [1.0 + pair for pair in range(64)]


def config(model_type, theta, length, **more):
    return {
        "model_type": model_type,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "max_position_embeddings": length,
        "rope_theta": theta,
        **more,
    }


MODELS = {
    "llama3": config("llama", 500000.0, 8192),
    "llama3.2": config("llama", 500000.0, 131072, rope_scaling=LLAMA3_SCALING),
    "mistral": config("mistral", 1e6, 32768),
    "linear": config("llama", 1e4, 16384, rope_scaling={"type": "linear", "factor": 4.0}),
    "dynamic": config("llama", 1e4, 4096, rope_scaling={"type": "dynamic", "factor": 2.0}),
    "yarn": config("qwen3", 1e6, 131072, rope_scaling=YARN),
    "yarn-betas": config("qwen3", 1e6, 131072, rope_scaling=YARN | {"beta_fast": 16.0}),
    "phi": config(
        "phi3",
        1e4,
        131072,
        original_max_position_embeddings=4096,
        rope_scaling={"type": "longrope", "short_factor": SHORT, "long_factor": LONG},
    ),
    "gemma3": config(
        "gemma3_text",
        1e6,
        131072,
        head_dim=128,
        rope_local_base_freq=1e4,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    ),
    "gemma4": {"model_type": "gemma4_text"},
    "qwen2-vl": config(
        "qwen2_5_vl", 1e6, 32768, rope_scaling={"type": "mrope", "mrope_section": [16, 24, 24]}
    ),
    "qwen3-vl": {
        "model_type": "qwen3_vl",
        "text_config": config(
            "qwen3_vl_text",
            5e6,
            32768,
            rope_scaling={"rope_type": "default", "mrope_section": [24, 20, 20]},
        ),
    },
    "gpt2": {"model_type": "gpt2"},
}


def write_json(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(content, indent=1))
    return path


def write_gguf(path, architecture, keys, tensors=None, metadata=None):
    """`keys` are the architecture's own. A tensor is an array, or (stored array, type)."""
    writer = gguf.GGUFWriter(path, architecture)
    own = {f"{architecture}.{key}": value for key, value in keys.items()}
    for key, value in (own | (metadata or {})).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in (tensors or {}).items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=tensor[1])
        else:
            writer.add_tensor(name, np.asarray(tensor, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def llama3_divisors(theta, head_size, factor, original=8192):
    """From the Llama 3 definition: slow pairs are stretched, fast ones kept, the rest blended."""
    turns = original / (2 * math.pi * theta ** (np.arange(0, head_size, 2) / head_size))
    kept = np.clip((turns - 1) / 3, 0, 1)
    return 1 / ((1 - kept) / factor + kept)


def interleave_rows(rows, heads):
    """Rows j and j + half of each head become rows 2j and 2j + 1."""
    size = len(rows) // heads
    order = [h * size + j // 2 + j % 2 * size // 2 for h in range(heads) for j in range(size)]
    return rows[order]
