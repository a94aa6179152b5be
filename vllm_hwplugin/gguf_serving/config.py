"""The Transformers config of the model in a GGUF file."""

from collections import Counter
from typing import Any

from vllm_hwplugin.errors import Unsupported
from vllm_hwplugin.formats import gguf_rope
from vllm_hwplugin.formats.gguf_file import GgufFile
from vllm_hwplugin.formats.rope import ALL_LAYERS, positive

# Mistral and SmolLM2 are converted to llama.
MODEL_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
}
_FLOAT_TYPES = {"F32": "float32", "F16": "float16"}


def model_config(file: GgufFile) -> dict[str, Any]:
    if file.architecture not in MODEL_CLASSES:
        raise Unsupported(
            f"{file.path} has the architecture {file.architecture!r}; "
            f"{', '.join(MODEL_CLASSES)} are supported"
        )
    if file.get("expert_count"):
        raise Unsupported(f"{file.path} is a mixture of experts, which is not supported in GGUF")
    if "token_embd.weight" not in file.tensors:
        raise Unsupported(f"{file.path} holds no model: it has no tensor token_embd.weight")
    ropes = gguf_rope.read_ropes(file)
    rope = ropes.get(ALL_LAYERS)
    if rope is None or rope.sections or rope.rotary_dim != rope.head_size:
        raise Unsupported(
            f"{file.path} asks for partial, sectioned or per-layer RoPE, "
            f"which {file.architecture} does not have"
        )
    heads = file.count("attention.head_count")
    epsilon_key = "attention.layer_norm_rms_epsilon"
    matrices = Counter(t.tensor_type.name for t in file.tensors.values() if len(t.shape) == 2)
    return {
        "architectures": [MODEL_CLASSES[file.architecture]],
        "model_type": file.architecture,
        "dtype": _FLOAT_TYPES.get(max(matrices, key=matrices.__getitem__), "bfloat16"),
        "vocab_size": int(file.tensors["token_embd.weight"].shape[-1]),
        "hidden_size": file.count("embedding_length"),
        "intermediate_size": file.count("feed_forward_length"),
        "num_hidden_layers": file.count("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": file.count("attention.head_count_kv", heads),
        "head_dim": rope.head_size,
        "rms_norm_eps": positive(file.get(epsilon_key), epsilon_key),
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "max_position_embeddings": rope.context_limit
        if rope.rope_type == "yarn"
        else rope.max_position,
        "rope_parameters": rope.parameters,
        "bos_token_id": file.metadata.get("tokenizer.ggml.bos_token_id"),
        "eos_token_id": file.metadata.get("tokenizer.ggml.eos_token_id"),
    }
