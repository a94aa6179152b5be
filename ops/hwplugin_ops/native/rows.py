"""Hands tensors of any shape to kernels that work row by row."""

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def as_rows(x: Tensor) -> tuple[Tensor, int, int]:
    """`x`, or a copy if its rows are not dense and evenly spaced; their number; their stride."""
    if not x.is_cpu:
        raise ValueError(f"needs a tensor on the CPU, got one on {x.device}")
    shape = x.shape
    rows = shape[:-1].numel()
    if not x.is_contiguous():
        if x.stride(-1) == 1 and rows == shape[-2]:
            return x, rows, x.stride(-2)
        x = x.contiguous()
    return x, rows, shape[-1]
