"""`npu_rotary_mul` and `npu_mrope`, accepting only what Huawei's documentation confirms."""

import torch

from tests.simulator.device import operator

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SECTIONS = ([16, 24, 24], [24, 20, 20], [8, 12, 12], [16, 16, 16, 16])
A2_AND_A3 = (*range(220, 226), *range(250, 256))
ASCEND_310P = range(200, 206)


def _require(condition, message):
    if not condition:
        raise RuntimeError(f"torch_npu: {message}")


def _members(width, rotary_mode):
    """The channels of the first and of the second member of each pair."""
    _require(rotary_mode in ("half", "interleave"), f"unknown rotary_mode {rotary_mode!r}")
    if rotary_mode == "half":
        return slice(0, width // 2), slice(width // 2, width)
    return slice(0, width, 2), slice(1, width, 2)


@operator(
    "npu::npu_rotary_mul(Tensor self, Tensor r1, Tensor r2, str rotary_mode='half') -> Tensor",
    fake=lambda x, cos, sin, rotary_mode="half": x.new_empty(x.shape),
)
def npu_rotary_mul(x, cos, sin, rotary_mode="half"):
    _require(x.dim() == 4 and x.numel(), f"the input must be [B, S, N, D], not empty: {x.shape}")
    _require(x.dtype in DTYPES, f"bad dtype {x.dtype}")
    batch, tokens, heads, width = x.shape
    _require(width % 2 == 0 and width < 896, f"the width must be even and below 896, got {width}")
    _require(batch * heads < 1000, f"B * N must be below 1000, got {batch * heads}")
    _require(
        cos.shape == sin.shape == (1, tokens, 1, width),
        f"cos and sin must be {[1, tokens, 1, width]}, got {cos.shape} and {sin.shape}",
    )
    chip = torch.npu.get_soc_version()
    if chip not in A2_AND_A3:
        _require(chip in ASCEND_310P, f"npu_rotary_mul is unconfirmed on SoC version {chip}")
        _require(rotary_mode == "half" and width == 128, "310P rotates halves of 128 only")
        _require(x.dtype != torch.bfloat16, "310P has no bfloat16")
    a, b = _members(width, rotary_mode)
    result = x.new_empty(x.shape)
    x, cos, sin = x.float(), cos.to(x.dtype).float(), sin.to(x.dtype).float()
    result[..., a] = x[..., a] * cos[..., a] - x[..., b] * sin[..., a]
    result[..., b] = x[..., b] * cos[..., b] + x[..., a] * sin[..., b]
    return result


@operator(
    "npu::npu_mrope(Tensor positions, Tensor query, Tensor key, Tensor cos_sin_cache, "
    "int head_size, *, int[]? mrope_section=None, str? rotary_mode='half') -> (Tensor, Tensor)",
    fake=lambda positions, query, key, *rest, **options: (
        query.new_empty(query.shape),
        key.new_empty(key.shape),
    ),
)
def npu_mrope(positions, query, key, table, head_size, *, mrope_section=None, rotary_mode="half"):
    _require(torch.npu.get_soc_version() in A2_AND_A3, "npu_mrope needs an A2 or A3")
    _require(query.dim() == key.dim() == 2, "query and key must be 2-D")
    _require(query.dtype in DTYPES and query.dtype == key.dtype == table.dtype, "mixed dtypes")
    _require(positions.dtype in (torch.int32, torch.int64), "positions must be int32 or int64")
    width, multiple = table.shape[1], 16 if query.dtype == torch.float32 else 32
    _require(
        width <= head_size and width % multiple == head_size % multiple == 0,
        f"head size {head_size} and rotary width {width} must be multiples of {multiple}",
    )
    _require(((positions >= 0) & (positions < len(table))).all(), "a position is not in the table")
    cos, sin = _rows(positions, table.float(), mrope_section, len(query))
    a, b = _members(width, rotary_mode)

    def rotate(flat):
        x = flat.unflatten(1, (-1, head_size)).float()
        result = x.clone()
        result[..., a] = x[..., a] * cos - x[..., b] * sin
        result[..., b] = x[..., b] * cos + x[..., a] * sin
        return result.flatten(1).to(flat.dtype).contiguous()

    return rotate(query), rotate(key)


def _rows(positions, table, sections, tokens):
    rows = table[positions].unflatten(-1, (2, -1))
    if sections in (None, [0, 0, 0]):
        _require(positions.shape == (tokens,), f"positions must be [T], got {positions.shape}")
    else:
        _require(sections in SECTIONS, f"the sections {sections} are not documented")
        _require(positions.shape == (len(sections), tokens), f"bad positions {positions.shape}")
        _require(sum(sections) == rows.shape[-1], "the sections must sum to half the width")
        rows = torch.cat([run[axis] for axis, run in enumerate(rows.split(sections, -1))], -1)
    return rows[:, :1], rows[:, 1:]
