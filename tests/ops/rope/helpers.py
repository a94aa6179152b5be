"""Inputs, and a float64 oracle that multiplies complex numbers and shares no code with ours."""

from dataclasses import dataclass

import numpy as np
import torch

from hwplugin_ops.rope import Rope, RowsRope

ROWS = 40


@dataclass
class Target:
    backend: str
    device: str

    def rope(self, spec):
        return Rope(spec, self.backend)

    def rows_rope(self, **options):
        return RowsRope(**options, backend=self.backend)

    def put(self, *tensors):
        return [None if x is None else x.to(self.device, copy=True) for x in tensors]


def make_table(width, dtype=torch.float32, rows=ROWS):
    angles = 6 * torch.rand(rows, width // 2, generator=torch.Generator().manual_seed(width))
    return torch.cat((angles.cos(), angles.sin()), dim=1).to(dtype)


def random(*shape, dtype=torch.float32):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def make_positions(spec, tokens):
    lowest = 1 - ROWS if spec.signed_positions else 0
    shape = (3, tokens) if spec.axes else (tokens,)
    positions = torch.randint(lowest, ROWS, shape, generator=torch.Generator().manual_seed(1))
    positions[..., -1:] = ROWS - 1
    return positions


def oracle(spec, positions, table, x):
    """`x` is `[tokens, heads, head_size]`; positions are `[tokens]` or `[3, tokens]`."""
    positions, table, x = positions.cpu().numpy(), table.cpu().double().numpy(), x.cpu().double()
    result, half = x.numpy().copy(), spec.rotary_dim // 2
    start = spec.head_size - spec.rotary_dim if spec.trailing else 0
    for pair in range(half):
        position = positions[spec.axes[pair]] if positions.ndim == 2 else positions
        row = table[np.abs(position)]
        turn = row[:, pair] + 1j * row[:, half + pair]
        turn = np.where((position < 0) != spec.inverse, turn.conj(), turn)
        a, b = (pair, half + pair) if spec.is_neox_style else (2 * pair, 2 * pair + 1)
        turned = (result[..., start + a] + 1j * result[..., start + b]) * turn[:, None]
        result[..., start + a], result[..., start + b] = turned.real, turned.imag
    return torch.from_numpy(result)


def assert_rounded_once(actual, exact, like, ulps=0.5):
    """`actual` has the shape and dtype of `like`, and is `exact` rounded to that dtype."""
    assert (actual.shape, actual.dtype) == (like.shape, like.dtype)
    rtol = ulps * torch.finfo(like.dtype).eps
    torch.testing.assert_close(
        actual.cpu().double().reshape(exact.shape), exact, rtol=rtol, atol=1e-6
    )
