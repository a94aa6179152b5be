"""What the products mean, in plain torch."""

import torch
from torch import Tensor

from .packing import BLOCK, QUANTIZED_BITS


def dequantize(blocks: Tensor, kind: str) -> Tensor:
    """ggml's Q4_0 or Q8_0 rows as float32."""
    blocks = blocks.unflatten(1, (-1, 2 + BLOCK * QUANTIZED_BITS[kind] // 8))
    scales, codes = blocks[..., :2].contiguous().view(torch.float16), blocks[..., 2:]
    if kind == "Q4_0":
        values = torch.cat([codes & 15, codes >> 4], dim=-1).float() - 8
    else:
        values = codes.view(torch.int8).float()
    return (values * scales.float()).flatten(1)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Float32 arithmetic and one rounding."""
    bias = None if bias is None else bias.float()
    return torch.nn.functional.linear(x.float(), weight.float(), bias).to(x.dtype)
