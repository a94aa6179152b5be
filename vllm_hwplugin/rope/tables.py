"""Builds a cos/sin table in vLLM's layout, in little more memory than the result."""

from collections.abc import Callable

import torch

MAX_CHUNK_ROWS = 32768


def build_table(
    angles: Callable[[torch.Tensor], torch.Tensor],
    rows: int,
    rotary_dim: int,
    magnitude: float,
    dtype: torch.dtype,
) -> torch.Tensor:
    """`[rows, rotary_dim]`, cosines then sines, on the default device.

    `angles` maps float32 positions `[n, 1]` to `[n, rotary_dim / 2]`. It runs on the CPU, so that
    every device gets the same values.
    """
    device = torch.empty(0).device
    if device.type == "meta":
        return torch.empty(rows, rotary_dim, dtype=dtype)

    with torch.device("cpu"):
        table = torch.empty(rows, rotary_dim, dtype=dtype)
        cos, sin = table.chunk(2, dim=-1)
        chunk_rows = min(MAX_CHUNK_ROWS, rows // 4 + 1)
        for start in range(0, rows, chunk_rows):
            stop = min(start + chunk_rows, rows)
            chunk = angles(torch.arange(start, stop).float()[:, None])
            cos[start:stop] = chunk.cos().mul_(magnitude)
            sin[start:stop] = chunk.sin_().mul_(magnitude)
    return table.to(device)
