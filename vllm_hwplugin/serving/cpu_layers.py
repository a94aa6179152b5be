"""Puts the CPU kernels under a loaded model's layers."""

import ctypes
from collections import defaultdict
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import (
    ParallelLMHead,
    UnquantizedEmbeddingMethod,
    VocabParallelEmbedding,
)

from hwplugin_ops.layers import add_rms_norm, gated_activation, rms_norm
from hwplugin_ops.linear import linear, pack, rows
from hwplugin_ops.native.rows import FLOATS


def prepare(model: nn.Module) -> None:
    """Call once the weights are loaded and tied, and LoRA has wrapped its layers."""
    users: dict[int, list[Any]] = defaultdict(list)
    for name, layer in model.named_modules():
        # MLA holds views of its up-projection and never calls it, so packing would be a copy.
        if _has_plain_matrix(layer) and "kv_b_proj" not in name:
            users[layer.weight.data_ptr()].append(layer)
        elif forward := _fused_forward(layer):
            layer._forward_method = forward  # what a CustomOp chose when it was built
    for layers in users.values():
        if not all(map(_only_looks_up, layers)):
            _pack_shared_weight(layers)
            _return_freed_memory()
    _return_freed_memory()  # a GGUF's layers were packed as they loaded


def _return_freed_memory() -> None:
    """glibc would keep the memory of the weights' first layout."""
    ctypes.CDLL(None).malloc_trim(0)


class PackedMethod(UnquantizedLinearMethod):
    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return linear(x, layer.packed, bias)

    def embedding(self, layer: Any, ids: Tensor) -> Tensor:
        return rows(layer.packed, ids, layer.packed_dtype)


def _has_plain_matrix(layer: Any) -> bool:
    method = vars(layer).get("quant_method")
    return (
        type(method) in (UnquantizedLinearMethod, UnquantizedEmbeddingMethod)
        and layer.weight.ndim == 2
        and layer.weight.numel() > 0
        and layer.weight.dtype in FLOATS
    )


def _only_looks_up(layer: nn.Module) -> bool:
    return isinstance(layer, VocabParallelEmbedding) and not isinstance(layer, ParallelLMHead)


def _pack_shared_weight(layers: list[Any]) -> None:
    packed, dtype = pack(layers[0].weight), layers[0].weight.dtype
    for layer in layers:
        del layer.weight
        layer.packed, layer.packed_dtype, layer.quant_method = packed, dtype, PackedMethod()
        layer.__class__ = _with_weight_on_demand(layer.__class__)


@cache
def _with_weight_on_demand(layer_class: type) -> type:
    return type(layer_class.__name__, (layer_class,), {"weight": property(_unpacked_weight)})


def _unpacked_weight(layer: Any) -> Tensor:
    """For the few models that read a layer's weight themselves. Only they pay for a copy."""
    if "unpacked" in vars(layer):
        return layer.unpacked
    weight = rows(layer.packed, torch.arange(layer.packed.out_features), layer.packed_dtype)
    if not torch.compiler.is_compiling():
        layer.unpacked = weight
    return weight


def _fused_forward(layer: Any) -> Any:
    """One of our kernels, if it computes what this layer does."""
    native = getattr(type(layer), "forward_native", None)
    if native is SiluAndMul.forward_native:
        return partial(_activate, "silu")
    if native is GeluAndMul.forward_native and layer.approximate == "tanh":
        return partial(_activate, "gelu_tanh")
    if native is GemmaRMSNorm.forward_native:
        return partial(_normalize, layer, 1.0)
    if native is RMSNorm.forward_native and layer.variance_size_override is None:
        return partial(_normalize, layer, 0.0) if layer.has_weight else None
    return None


def _activate(activation: str, x: Tensor) -> Tensor:
    return gated_activation(x, activation)


def _normalize(layer: Any, offset: float, x: Tensor, residual: Tensor | None = None) -> Any:
    if layer.weight.shape != x.shape[-1:] or (residual is not None and residual.dtype != x.dtype):
        return layer.forward_native(x, residual)
    if residual is None:
        return rms_norm(x, layer.weight, layer.variance_epsilon, offset)
    return add_rms_norm(x, residual, layer.weight, layer.variance_epsilon, offset)
