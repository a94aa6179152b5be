"""What the layers mean, in plain torch: float32 arithmetic and one rounding."""

import torch.nn.functional as F
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight.float() + offset, epsilon).to(x.dtype)


def add_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    total = x.float() + residual.float()
    return rms_norm(total, weight, epsilon, offset).to(x.dtype), total.to(x.dtype)


def gated_activation(x: Tensor, activation: str) -> Tensor:
    gate, up = x.float().chunk(2, dim=-1)
    gate = F.silu(gate) if activation == "silu" else F.gelu(gate, approximate="tanh")
    return (gate * up).to(x.dtype)
