"""A GGUF file's tensors under their checkpoint names, and which of them stay quantised."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import gguf
import numpy as np
import torch
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType

from vllm_hwplugin.errors import BadInput, Unsupported
from vllm_hwplugin.formats import gguf_rope
from vllm_hwplugin.formats.gguf_file import GgufFile, expand, split_pairs
from vllm_hwplugin.formats.row_order import MOVED_ROWS
from vllm_hwplugin.gguf_serving.packed import fused_name

_PACKED_TYPES = ("Q4_0", "Q8_0")
_FLOAT_TYPES = ("F32", "F16", "BF16")
# llama.cpp gives the output matrix of a Q4_0 file this type. It is a quarter of a small model and
# is read for every token, so it is widened to Q8_0, not to floats.
_WIDENED_TYPE = "Q6_K"
_VOCABULARY_MATRICES = ("token_embd.weight", "output.weight")
# Bounds the float32 copy that exists while a tensor is decoded.
_ROWS_AT_ONCE = 4096


@dataclass(frozen=True)
class Weight:
    name: str  # in a Hugging Face checkpoint
    tensor: gguf.ReaderTensor

    @property
    def module(self) -> str:
        return fused_name(self.name.removesuffix(".weight"))


def _expected(config: dict[str, Any]) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Each tensor's name in the file, its name in a checkpoint, and its shape."""
    hidden, inner, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    qkv_bias = config["attention_bias"] or config["model_type"] == "qwen2"
    block: list[tuple[str, str, tuple[int, ...], bool]] = [
        ("attn_norm", "input_layernorm", (hidden,), False),
        ("attn_q", "self_attn.q_proj", (queries, hidden), qkv_bias),
        ("attn_k", "self_attn.k_proj", (keys, hidden), qkv_bias),
        ("attn_v", "self_attn.v_proj", (keys, hidden), qkv_bias),
        ("attn_output", "self_attn.o_proj", (hidden, queries), config["attention_bias"]),
        ("ffn_norm", "post_attention_layernorm", (hidden,), False),
        ("ffn_gate", "mlp.gate_proj", (inner, hidden), config["mlp_bias"]),
        ("ffn_up", "mlp.up_proj", (inner, hidden), config["mlp_bias"]),
        ("ffn_down", "mlp.down_proj", (hidden, inner), config["mlp_bias"]),
    ]
    if config["model_type"] == "qwen3":
        block += [(f"attn_{x}_norm", f"self_attn.{x}_norm", (head,), False) for x in "qk"]

    yield "token_embd.weight", "model.embed_tokens.weight", (config["vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        for source, target, shape, has_bias in block:
            source, target = f"blk.{layer}.{source}", f"model.layers.{layer}.{target}"
            yield f"{source}.weight", f"{target}.weight", shape
            if has_bias:
                yield f"{source}.bias", f"{target}.bias", shape[:1]
    yield "output_norm.weight", "model.norm.weight", (hidden,)
    if not config["tie_word_embeddings"]:
        yield "output.weight", "lm_head.weight", (config["vocab_size"], hidden)


def list_weights(file: GgufFile, config: dict[str, Any]) -> list[Weight]:
    """Every weight of the model. A tensor that is missing, misshapen, undecodable or left over
    is refused, as the model would otherwise run without it."""
    unused = dict(file.tensors)
    weights = []
    for source, target, shape in _expected(config):
        if source not in unused:
            raise BadInput(f"{file.path} has no tensor {source}")
        tensor = unused.pop(source)
        if (found := tuple(tensor.shape[::-1].tolist())) != shape:
            raise BadInput(f"{source} has the shape {found}, but the file's keys imply {shape}")
        expand(np.atleast_2d(tensor.data)[:1], tensor)
        weights.append(Weight(target, tensor))
    if extra := sorted(unused.keys() - {gguf_rope.DIVISORS, *gguf_rope.LONGROPE_TENSORS.values()}):
        raise Unsupported(f"{file.path} has the tensor {extra[0]}, which is not supported")
    return weights


def choose_packed(weights: list[Weight], tied: bool) -> dict[str, str]:
    """The type in which each module stays quantised. Fused matrices need the same type."""
    types = defaultdict(set)
    for weight in weights:
        kind = weight.tensor.tensor_type.name
        if kind == _WIDENED_TYPE and weight.tensor.name in _VOCABULARY_MATRICES:
            kind = "Q8_0"
        if len(weight.tensor.shape) == 2:
            types[weight.module].add(kind)
    if tied:
        types["lm_head"] = set(types["model.embed_tokens"])
    single = {module: kinds.pop() for module, kinds in types.items() if len(kinds) == 1}
    return {module: kind for module, kind in single.items() if kind in _PACKED_TYPES}


def read(
    file: GgufFile, weight: Weight, packed: dict[str, str], dtype: torch.dtype
) -> torch.Tensor:
    """A weight in a checkpoint's row order: blocks as bytes if its module is packed, or floats."""
    tensor, rows = weight.tensor, weight.tensor.data
    if file.architecture in MOVED_ROWS and tensor.name.split(".")[-2] in ("attn_q", "attn_k"):
        rows = split_pairs(rows, file.head_size)
    kind = packed.get(weight.module)
    if kind == tensor.tensor_type.name:
        return torch.tensor(rows)

    def convert(part: np.ndarray) -> torch.Tensor:
        floats = expand(part, tensor)
        if kind:
            return torch.tensor(gguf.quantize(floats, GGMLQuantizationType[kind]))
        return torch.tensor(floats, dtype=dtype)

    if len(tensor.shape) == 1:
        return convert(rows)
    starts = range(0, len(rows), _ROWS_AT_ONCE)
    return torch.cat([convert(rows[start : start + _ROWS_AT_ONCE]) for start in starts])


def describe_expansion(weights: list[Weight], packed: dict[str, str], dtype: torch.dtype) -> str:
    """One line on the quantised tensors that grow at load, and on what that costs."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    before = after = 0
    for weight in weights:
        tensor = weight.tensor
        stored, kind = tensor.tensor_type.name, packed.get(weight.module)
        if stored not in (kind, *_FLOAT_TYPES):
            target = kind or str(dtype).removeprefix("torch.")
            groups[stored, target].append(tensor.name.split(".")[-2])
            before += tensor.n_bytes
            values, size = (
                GGML_QUANT_SIZES[GGMLQuantizationType[kind]] if kind else (1, dtype.itemsize)
            )
            after += tensor.n_elements // values * size
    if not groups:
        return "no quantised tensor is expanded"
    parts = (
        f"{len(names)} {stored} to {target} ({', '.join(sorted(set(names)))})"
        for (stored, target), names in groups.items()
    )
    return f"expanded {'; '.join(parts)}: {before / 2**20:.1f} MiB become {after / 2**20:.1f} MiB"
