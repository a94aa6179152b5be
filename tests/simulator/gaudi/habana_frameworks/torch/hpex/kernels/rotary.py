"""`apply_rotary_pos_emb`, accepting only what Habana's sources and tests confirm."""

import enum

import torch

from tests.simulator.device import operator

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class RotaryPosEmbeddingMode(enum.Enum):
    BLOCKWISE = 0
    PAIRWISE = 1


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"rotary_pos_embedding: {message}")


def _members(width, mode):
    """The channels of the first and of the second member of each pair."""
    if mode == RotaryPosEmbeddingMode.BLOCKWISE.value:
        return slice(0, width // 2), slice(width // 2, width)
    return slice(0, width, 2), slice(1, width, 2)


@operator(
    "hpu::rotary_pos_embedding(Tensor input, Tensor sin, Tensor cos, Tensor? position_ids, "
    "int offset, int mode) -> Tensor",
    fake=lambda input, sin, cos, position_ids, offset, mode: input.new_empty(input.shape),
)
def _rotate(x, sin, cos, position_ids, offset, mode):
    _require(position_ids is None and offset == 0, "position_ids and offset are not simulated")
    _require(x.dtype in DTYPES and x.dtype == cos.dtype == sin.dtype, f"bad dtype {x.dtype}")
    _require(x.dim() == 3 and x.numel(), f"the input must be [T, N, D] and not empty: {x.shape}")
    tokens, _, width = x.shape
    _require(width % 2 == 0, f"odd width {width}")
    _require(
        cos.shape == sin.shape == (tokens, 1, width),
        f"cos and sin must be {[tokens, 1, width]}, got {cos.shape} and {sin.shape}",
    )
    a, b = _members(width, mode)
    for rows in (cos, sin):
        _require(torch.equal(rows[..., a], rows[..., b]), "cos or sin is not widened for this mode")
    result = x.new_empty(x.shape)
    x, cos, sin = x.float(), cos.float(), sin.float()
    result[..., a] = x[..., a] * cos[..., a] - x[..., b] * sin[..., a]
    result[..., b] = x[..., b] * cos[..., b] + x[..., a] * sin[..., b]
    return result


def apply_rotary_pos_emb(p, *args):
    return _apply(p, *args)


def _apply(p, cos, sin, position_ids=None, offset=0, mode=RotaryPosEmbeddingMode.BLOCKWISE):
    # One float32 argument makes everything float32, the result included.
    dtype = torch.float32 if torch.float32 in (p.dtype, cos.dtype, sin.dtype) else p.dtype
    return _rotate(p.to(dtype), sin.to(dtype), cos.to(dtype), position_ids, offset, mode.value)
