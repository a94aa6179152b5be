"""The Triton kernel. A program takes tiles in turn; a tile is some heads of one token.

Offsets are 64-bit, and a position is clamped to the table, so no address depends on the host.
"""

# Triton reads annotations itself, and takes none but `tl.constexpr`.
# mypy: allow-untyped-defs

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tiles", "rows", "axis_stride"])
def rotate(
    positions, axes, cos, sin, query, query_out, key, key_out,
    tiles, rows, axis_stride, position_stride, cos_stride, sin_stride,
    q_heads: tl.constexpr, q_sequence, q_batch_stride, q_token_stride, q_head_stride,
    q_out_batch_stride, q_out_token_stride, q_out_head_stride,
    k_heads: tl.constexpr, k_sequence, k_batch_stride, k_token_stride, k_head_stride,
    k_out_batch_stride, k_out_token_stride, k_out_head_stride,
    HALF: tl.constexpr, NEOX: tl.constexpr, INVERSE: tl.constexpr, SIGNED: tl.constexpr,
    ROWS_GIVEN: tl.constexpr, WIDENED: tl.constexpr, MULTI_AXIS: tl.constexpr,
    FIRST: tl.constexpr, COPIED_FROM: tl.constexpr, COPIED: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
):  # fmt: skip
    q_tiles: tl.constexpr = (q_heads + TILE_HEADS - 1) // TILE_HEADS
    k_tiles: tl.constexpr = (k_heads + TILE_HEADS - 1) // TILE_HEADS
    pairs = tl.arange(0, TILE_PAIRS)[None, :]
    for tile in range(tl.program_id(0), tiles, tl.num_programs(0)):
        token, part = tile // (q_tiles + k_tiles), tile % (q_tiles + k_tiles)
        if ROWS_GIVEN:
            row = tl.cast(token % rows, tl.int64)
        else:
            where = positions + tl.cast(token, tl.int64) * position_stride
            if MULTI_AXIS:
                where += tl.load(axes + pairs, pairs < HALF, 0).to(tl.int64) * axis_stride
            position = tl.load(where).to(tl.int64)
            row = position
            if SIGNED:
                row = tl.abs(position)
            row = tl.minimum(tl.maximum(row, 0), rows - 1)

        cos_row, sin_row = cos + row * cos_stride, sin + row * sin_stride
        if not ROWS_GIVEN:
            sin_row += HALF
        if WIDENED:
            cos_a, cos_b = _load_members(cos_row, True, HALF, NEOX, 1, TILE_PAIRS)
            sin_a, sin_b = _load_members(sin_row, True, HALF, NEOX, 1, TILE_PAIRS)
        else:
            cos_a = tl.load(cos_row + pairs, pairs < HALF).to(tl.float32)
            sin_a = tl.load(sin_row + pairs, pairs < HALF).to(tl.float32)
            if SIGNED:
                sin_a = tl.where(position < 0, -sin_a, sin_a)
            cos_b, sin_b = cos_a, sin_a
        if INVERSE:
            sin_a, sin_b = -sin_a, -sin_b

        if part < q_tiles:
            _turn_tile(
                query, query_out, token, part, cos_a, sin_a, cos_b, sin_b,
                q_heads, q_sequence, q_batch_stride, q_token_stride, q_head_stride,
                q_out_batch_stride, q_out_token_stride, q_out_head_stride,
                HALF, NEOX, FIRST, COPIED_FROM, COPIED, TILE_HEADS, TILE_PAIRS,
            )  # fmt: skip
        else:
            _turn_tile(
                key, key_out, token, part - q_tiles, cos_a, sin_a, cos_b, sin_b,
                k_heads, k_sequence, k_batch_stride, k_token_stride, k_head_stride,
                k_out_batch_stride, k_out_token_stride, k_out_head_stride,
                HALF, NEOX, FIRST, COPIED_FROM, COPIED, TILE_HEADS, TILE_PAIRS,
            )  # fmt: skip


@triton.jit
def _turn_tile(
    x, out, token, part, cos_a, sin_a, cos_b, sin_b,
    heads: tl.constexpr, sequence, batch_stride, token_stride, head_stride,
    out_batch_stride, out_token_stride, out_head_stride,
    HALF: tl.constexpr, NEOX: tl.constexpr,
    FIRST: tl.constexpr, COPIED_FROM: tl.constexpr, COPIED: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
):  # fmt: skip
    batch, place = tl.cast(token // sequence, tl.int64), tl.cast(token % sequence, tl.int64)
    head = part * TILE_HEADS + tl.arange(0, TILE_HEADS)[:, None]
    exists = head < heads
    head = head.to(tl.int64)
    x += batch * batch_stride + place * token_stride + head * head_stride
    out += batch * out_batch_stride + place * out_token_stride + head * out_head_stride

    a, b = _load_members(x + FIRST, exists, HALF, NEOX, TILE_HEADS, TILE_PAIRS)
    a, b = a * cos_a - b * sin_a, b * cos_b + a * sin_b
    pairs, channels = tl.arange(0, TILE_PAIRS)[None, :], tl.arange(0, 2 * TILE_PAIRS)[None, :]
    if NEOX:
        tl.store(out + FIRST + pairs, a, (pairs < HALF) & exists)
        tl.store(out + FIRST + HALF + pairs, b, (pairs < HALF) & exists)
    else:
        joined = tl.reshape(tl.join(a, b), (TILE_HEADS, 2 * TILE_PAIRS))
        tl.store(out + FIRST + channels, joined, (channels < 2 * HALF) & exists)

    for start in range(0, COPIED, 2 * TILE_PAIRS):
        inside = exists & (start + channels < COPIED)
        others = tl.load(x + COPIED_FROM + start + channels, inside)
        tl.store(out + COPIED_FROM + start + channels, others, inside)


@triton.jit
def _load_members(
    heads, exists, HALF: tl.constexpr, NEOX: tl.constexpr,
    TILE_HEADS: tl.constexpr, TILE_PAIRS: tl.constexpr,
):  # fmt: skip
    """The first and the second member of each pair, as float32 `[TILE_HEADS, TILE_PAIRS]`."""
    if NEOX:
        pairs = tl.arange(0, TILE_PAIRS)[None, :]
        a = tl.load(heads + pairs, (pairs < HALF) & exists).to(tl.float32)
        b = tl.load(heads + HALF + pairs, (pairs < HALF) & exists).to(tl.float32)
    else:
        # Neighbours are loaded together and split afterwards; strided loads are slow.
        channels = tl.arange(0, 2 * TILE_PAIRS)[None, :]
        both = tl.load(heads + channels, (channels < 2 * HALF) & exists).to(tl.float32)
        a, b = tl.split(tl.reshape(both, (TILE_HEADS, TILE_PAIRS, 2)))
    return a, b
