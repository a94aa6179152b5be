"""The CPU kernel. It takes a token's pairs of channels in blocks of `lanes`: the cos and sin of a
block stay in registers while it passes over every head of query and key.

Where the width is no multiple of `lanes`, the last block overlaps the one before it. It goes first
and turns the shared pairs by zero, so no loop needs a scalar tail.
"""

from typing import Any, NamedTuple

from hwplugin_ops.native import (
    Constant,
    Kernel,
    Pointer,
    fma,
    helper,
    per_cache_line,
    prefetch,
    share,
    splat,
    where_less,
)
from hwplugin_ops.rope.backends.cpu_lanes import (
    copy_elements,
    load_members,
    load_per_pair,
    pair_numbers,
    store_members,
)
from hwplugin_ops.rope.backends.strided import ONE_SEQUENCE, Walk


class Settings(NamedTuple):
    half: int
    # The pairs to visit: all of them, or at least a block.
    pairs: int
    first_channel: int
    # The channels that an out-of-place call copies.
    copied_from: int
    copied: int
    # 32-bit words in a position; 0 if the rows are given.
    position_words: int
    position_stride: int
    num_axes: int
    signed: int
    cos_stride: int
    sin_stride: int
    widened: int
    direction: int


@Kernel
def rotate(
    thread: int,
    threads: int,
    tokens: int,
    rows: int,
    axis_stride: int,
    fields: Pointer,
    fault: Pointer,
    axes: Pointer,
    positions: Pointer,
    cos: Pointer,
    sin: Pointer,
    query: Pointer,
    query_out: Pointer,
    key: Pointer,
    key_out: Pointer,
    order: Constant,
    lanes: Constant,
) -> None:
    """`fields` holds a Settings, then the query's Walk and the key's."""
    f: Any = fields
    s = Settings(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8], f[9], f[10], f[11], f[12])
    query_walk, key_walk = _read_walk(f + 13), _read_walk(f + 21)
    first, last = share(tokens, thread, threads)
    for token in range(first, last):
        q, q_out = _start_token(query, query_out, token, query_walk, s)
        k, k_out = _start_token(key, key_out, token, key_walk, s)
        for start in range((s.pairs - 1) // lanes * lanes, -1, -lanes):
            pair = min(start, s.pairs - lanes)
            cos_a = sin_a = cos_b = sin_b = splat(0.0, lanes)
            for axis in range(s.num_axes):
                if s.position_words:
                    position = _position(
                        positions, token * s.position_stride + axis * axis_stride, s
                    )
                    row = abs(position) if s.signed else max(position, 0)
                    if not 0 <= row < rows:
                        _report(fault, position, rows)
                        return
                    direction = -s.direction if s.signed and position < 0 else s.direction
                else:
                    row, direction = token if token < rows else token % rows, s.direction
                cos_row, sin_row = cos + row * s.cos_stride, sin + row * s.sin_stride
                if s.widened:
                    cos_a, cos_b = load_members(cos_row, pair, s.half, order, lanes)
                    sin_a, sin_b = load_members(sin_row, pair, s.half, order, lanes)
                    sin_a, sin_b = sin_a * direction, sin_b * direction
                    continue
                cos_a = load_per_pair(cos_row + pair, order, lanes)
                sin_a = load_per_pair(sin_row + pair, order, lanes) * direction
                if axis:  # The frequencies of earlier axes keep what they have.
                    followed = load_per_pair(axes + pair, order, lanes)
                    cos_a = where_less(followed, axis, cos_b, cos_a)
                    sin_a = where_less(followed, axis, sin_b, sin_a)
                cos_b, sin_b = cos_a, sin_a
            factors = cos_a, sin_a, cos_b, sin_b
            if pair < start:
                factors = _idle_below(start - pair, pair_numbers(order, lanes), factors)
            _turn_heads(q, q_out, query_walk, pair, s, factors, order, lanes)
            _turn_heads(k, k_out, key_walk, pair, s, factors, order, lanes)


@helper
def _read_walk(f: Any) -> Walk:
    return Walk(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7])


@helper
def _position(words: Any, index: int, settings: Settings) -> int:
    """int32 and int64 share one compiled kernel."""
    if settings.position_words == 1:
        return words[index]
    return (words[2 * index] & 0xFFFFFFFF) | (words[2 * index + 1] << 32)


@helper
def _report(fault: Any, position: int, limit: int) -> None:
    fault[0] = position
    fault[1] = limit


@helper
def _start_token(x: Any, out: Any, token: int, walk: Walk, settings: Settings) -> Any:
    """Copy the channels that do not turn, and point at the first that does."""
    batch = 0 if walk.sequence == ONE_SEQUENCE else token // walk.sequence
    token -= batch * walk.sequence
    x += batch * walk.batch_stride + token * walk.token_stride
    out += batch * walk.out_batch_stride + token * walk.out_token_stride
    for head in range(walk.heads if settings.copied else 0):
        target = out + (head * walk.out_head_stride + settings.copied_from)
        copy_elements(target, x + (head * walk.head_stride + settings.copied_from), settings.copied)
    return x + settings.first_channel, out + settings.first_channel


@helper
def _idle_below(count: int, numbers: Any, factors: Any) -> Any:
    return (
        where_less(numbers, count, 1.0, factors[0]),
        where_less(numbers, count, 0.0, factors[1]),
        where_less(numbers, count, 1.0, factors[2]),
        where_less(numbers, count, 0.0, factors[3]),
    )


@helper
def _turn_heads(
    x: Any, out: Any, walk: Walk, pair: int, s: Settings, factors: Any, order: int, lanes: int
) -> None:
    cos_a, sin_a, cos_b, sin_b = factors
    # The processor does not foresee this order of reads. So each step fetches as much of the next
    # token, front to back if its heads are packed.
    if walk.head_stride == 2 * s.pairs:
        ahead, step = x + (walk.token_stride + 2 * pair * walk.heads), 2 * lanes
    else:
        skipped = s.half - s.pairs if 2 * pair >= s.pairs else 0
        ahead, step = x + (walk.token_stride + 2 * pair + skipped), walk.head_stride
    for _ in range(walk.heads):
        for line in range(0, 2 * lanes, per_cache_line(x)):
            prefetch(ahead + line)
        ahead += step
        a, b = load_members(x, pair, s.half, order, lanes)
        a, b = fma(a, cos_a, -(b * sin_a)), fma(b, cos_b, a * sin_b)
        store_members(out, pair, s.half, order, a, b)
        x += walk.head_stride
        out += walk.out_head_stride
