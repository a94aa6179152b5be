"""Mixture of experts, for which vLLM has no kernel on a platform of a plugin."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import (
    UnquantizedFusedMoEMethod,
)

from hwplugin_ops.linear import linear, pack
from vllm_hwplugin.serving.refusals import refuse

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu2": lambda x: F.relu(x).square(),
}


def choose_experts(
    scoring: str,
    weights: torch.Tensor,
    experts: torch.Tensor,
    unused_indices: torch.Tensor,
    logits: torch.Tensor,
    renormalize: bool = False,
    choice_bias: torch.Tensor | None = None,
    scale: float = 1.0,
    is_padding: torch.Tensor | None = None,
) -> None:
    """Fill `weights` and `experts`, both `[tokens, chosen]`. The bias sways the choice alone."""
    scores = logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid()
    chosen = (scores if choice_bias is None else scores + choice_bias).topk(weights.shape[1])[1]
    scores = scores.gather(1, chosen)
    weights.copy_(scale * (scores / scores.sum(-1, keepdim=True) if renormalize else scores))
    experts.copy_(chosen)


def _activation(layer: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    name = layer.activation.value
    settings = {
        setting: value
        for setting in ("alpha", "beta", "limit")
        if (value := getattr(layer, f"swiglu_{setting}", None)) is not None
    }
    if name == "swigluoai" and settings.pop("beta", 1.0) == 1.0:
        return SwigluOAIAndMul(**settings).forward_native
    function = ACTIVATIONS.get(name.removesuffix("_no_mul"))
    if function is None or settings or name == "swigluoai":
        refuse(f"experts with the activation {name} {settings or ''}")
    if not layer.activation.is_gated:
        return function

    def gated(x: torch.Tensor) -> torch.Tensor:
        gate, up = x.chunk(2, dim=-1)
        return function(gate) * up

    return gated


def _products(layer: Any, name: str) -> Sequence[Callable[[torch.Tensor], torch.Tensor]]:
    """One function for each expert, which multiplies by its matrix `name`."""
    matrices = getattr(layer, f"{name}_weight")
    biases = getattr(layer, f"{name}_bias", None)
    if biases is None:
        biases = [None] * len(matrices)
    pairs = zip(matrices.data, biases, strict=True)
    if not matrices.is_cpu:
        return [functools.partial(F.linear, weight=matrix, bias=bias) for matrix, bias in pairs]
    products = [functools.partial(linear, weight=pack(matrix), bias=bias) for matrix, bias in pairs]
    matrices.data = matrices.new_empty(len(matrices), 0, 0)  # the packed copy is the only one
    return products


class Experts(UnquantizedFusedMoEMethod):
    is_monolithic = False

    def process_weights_after_loading(self, layer: Any) -> None:
        if self.moe.is_lora_enabled:
            refuse("LoRA on a mixture-of-experts model")
        self.activate = _activation(layer)
        self.up, self.down = _products(layer, "w13"), _products(layer, "w2")

    def apply(
        self,
        layer: Any,
        x: torch.Tensor,
        topk_weights: torch.Tensor,
        topk_ids: torch.Tensor,
        shared_experts: Any = None,
        shared_experts_input: torch.Tensor | None = None,
    ) -> torch.Tensor:
        def weighted(expert: int, tokens: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
            if layer.apply_router_weight_on_input:
                tokens, weight = tokens * weight.to(x.dtype), weight != 0
            return self.down[expert](self.activate(self.up[expert](tokens))).float() * weight

        total = torch.zeros_like(x, dtype=torch.float32)
        if x.is_cpu:
            for expert in topk_ids[topk_ids >= 0].unique().tolist():
                rows, ranks = (topk_ids == expert).nonzero(as_tuple=True)
                total.index_add_(
                    0, rows, weighted(expert, x[rows], topk_weights[rows, ranks, None])
                )
        else:
            # Picking tokens would give shapes that depend on data, so each expert sees all.
            for expert in range(len(self.up)):
                weight = (topk_weights * (topk_ids == expert)).sum(-1, keepdim=True)
                total += torch.where(weight != 0, weighted(expert, x, weight), 0.0)
        return total.to(x.dtype)


@functools.cache
def register() -> None:
    UnquantizedFusedMoEMethod.register_oot(Experts)
