"""Random-weight models with the layers of Llama 3.2 1B and the vocabulary of a small model."""

from pathlib import Path
from typing import Any

import gguf
import numpy as np

LAYERS, WIDTH, MLP_WIDTH, HEADS, KV_HEADS, HEAD_SIZE = 16, 2048, 8192, 32, 8, 64

LARGE_OPTIONS: dict[str, Any] = {
    "load_format": "dummy",
    "max_num_batched_tokens": 512,  # the peer warms up on a full step
    "hf_overrides": {
        "num_hidden_layers": LAYERS,
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_SIZE,
    },
}
_METADATA = {
    "llama.block_count": LAYERS,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": MLP_WIDTH,
    "llama.attention.head_count": HEADS,
    "llama.attention.head_count_kv": KV_HEADS,
}
_MATRICES = {
    "attn_q": (WIDTH, WIDTH),
    "attn_k": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_v": (KV_HEADS * HEAD_SIZE, WIDTH),
    "attn_output": (WIDTH, WIDTH),
    "ffn_gate": (MLP_WIDTH, WIDTH),
    "ffn_up": (MLP_WIDTH, WIDTH),
    "ffn_down": (WIDTH, MLP_WIDTH),
}


def kind_of(file: Path) -> str:
    """Q4_0 or Q8_0: the type of a GGUF's matrices."""
    tensors = gguf.GGUFReader(file).tensors
    return next(tensor.tensor_type.name for tensor in tensors if "attn_q." in tensor.name)


def write_large_gguf(small: Path, large: Path) -> None:
    """Each tensor has the type that it has in `small`, a file of SmolLM2."""
    reader, writer = gguf.GGUFReader(small), gguf.GGUFWriter(large, "llama")
    for name, field in reader.fields.items():
        if not name.startswith("GGUF.") and name != "general.architecture":
            writer.add_key_value(name, _METADATA.get(name, field.contents()), *field.types[:2])
    types = {tensor.name: tensor.tensor_type for tensor in reader.tensors}
    random = np.random.default_rng(0)

    def add_matrix(name: str, rows: int, columns: int, kind: gguf.GGMLQuantizationType) -> None:
        sample = gguf.quantize(random.normal(0, 0.02, (256, columns)).astype(np.float32), kind)
        writer.add_tensor(name, sample[random.integers(256, size=rows)], raw_dtype=kind)

    vocabulary = len(reader.fields["tokenizer.ggml.tokens"].data)
    add_matrix("token_embd.weight", vocabulary, WIDTH, types["token_embd.weight"])
    writer.add_tensor("output_norm.weight", np.ones(WIDTH, np.float32))
    for layer in range(LAYERS):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(WIDTH, np.float32))
        for name, shape in _MATRICES.items():
            add_matrix(f"blk.{layer}.{name}.weight", *shape, types[f"blk.0.{name}.weight"])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
