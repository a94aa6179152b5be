"""The CPU kernel. For each token it puts cos and sin on the stack, then passes over the heads.

Pairs of channels go in blocks of `lanes`. Where the width is no multiple of that, the last block
overlaps the one before it, so no loop needs a scalar tail.
"""

from typing import Any, NamedTuple

from hwplugin_ops.native import (
    Constant,
    Kernel,
    Pointer,
    fma,
    helper,
    load,
    share,
    stack_floats,
    store,
    where_less,
)
from hwplugin_ops.rope.backends.cpu import MAX_ROTARY_DIM
from hwplugin_ops.rope.backends.cpu_lanes import (
    copy_elements,
    load_members,
    load_run,
    store_members,
)
from hwplugin_ops.rope.backends.strided import ONE_SEQUENCE, Walk

STACK_FLOATS = 2 * MAX_ROTARY_DIM


class Channels(NamedTuple):
    head_size: int
    first: int
    half: int
    in_place: int


class Angles(NamedTuple):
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
    settings: Pointer,
    fault: Pointer,
    axes: Pointer,
    positions: Pointer,
    cos: Pointer,
    sin: Pointer,
    query: Pointer,
    query_out: Pointer,
    key: Pointer,
    key_out: Pointer,
    neox: Constant,
    split: Constant,
    lanes: Constant,
) -> None:
    """`settings` holds the fields of a Channels, an Angles and two Walks."""
    s: Any = settings
    channels = Channels(s[0], s[1], s[2], s[3])
    angles = Angles(s[4], s[5], s[6], s[7], s[8], s[9], s[10], s[11])
    factors = stack_floats(STACK_FLOATS)
    first, last = share(tokens, thread, threads)
    for token in range(first, last):
        for axis in range(angles.num_axes):
            if angles.position_words:
                position = _position(
                    positions, token * angles.position_stride + axis * axis_stride, angles
                )
                row = abs(position) if angles.signed else max(position, 0)
                if not 0 <= row < rows:
                    _report(fault, position, rows)
                    return
                direction = (
                    -angles.direction if angles.signed and position < 0 else angles.direction
                )
            else:
                row, direction = token % rows, angles.direction
            cos_row, sin_row = cos + row * angles.cos_stride, sin + row * angles.sin_stride
            _stage(
                factors,
                cos_row,
                sin_row,
                direction,
                axes,
                axis,
                angles.widened,
                channels.half,
                neox,
                split,
                lanes,
            )
        for is_key in range(2):
            w = s + (12 + 8 * is_key)
            walk = Walk(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7])
            x, out = (key, key_out) if is_key else (query, query_out)
            _rotate_token(x, out, token, walk, channels, factors, neox, split, lanes)


@helper
def _position(words: Any, index: int, angles: Angles) -> int:
    """int32 and int64 share one compiled kernel."""
    if angles.position_words == 1:
        return words[index]
    return (words[2 * index] & 0xFFFFFFFF) | (words[2 * index + 1] << 32)


@helper
def _report(fault: Any, position: int, limit: int) -> None:
    fault[0] = position
    fault[1] = limit


@helper
def _stage(
    factors: Any,
    cos: Any,
    sin: Any,
    direction: int,
    axes: Any,
    axis: int,
    widened: int,
    half: int,
    neox: int,
    split: int,
    lanes: int,
) -> None:
    """For each block, write cos and sin of the first members, then those of the second."""
    for start in range(0, half, lanes):
        pair, block = min(start, half - lanes), factors + 4 * start
        if widened:
            cos_a, cos_b = load_members(cos, pair, half, neox, split, lanes)
            sin_a, sin_b = load_members(sin, pair, half, neox, split, lanes)
            sin_a, sin_b = sin_a * direction, sin_b * direction
        else:
            cos_a = load_run(cos + pair, lanes, split)
            sin_a = load_run(sin + pair, lanes, split) * direction
            if axis:  # The frequencies of earlier axes keep what they have.
                followed = load_run(axes + pair, lanes, split)
                cos_a = where_less(followed, axis, load(block, lanes), cos_a)
                sin_a = where_less(followed, axis, load(block + lanes, lanes), sin_a)
            cos_b, sin_b = cos_a, sin_a
        store(block, cos_a)
        store(block + lanes, sin_a)
        store(block + 2 * lanes, cos_b)
        store(block + 3 * lanes, sin_b)


@helper
def _rotate_token(
    x: Any,
    out: Any,
    token: int,
    walk: Walk,
    channels: Channels,
    factors: Any,
    neox: int,
    split: int,
    lanes: int,
) -> None:
    batch = 0 if walk.sequence == ONE_SEQUENCE else token // walk.sequence
    token -= batch * walk.sequence
    x += batch * walk.batch_stride + token * walk.token_stride
    out += batch * walk.out_batch_stride + token * walk.out_token_stride
    half, others = channels.half, channels.head_size - 2 * channels.half
    if others and not channels.in_place:
        start = 0 if channels.first else 2 * half
        for head in range(walk.heads):
            copy_elements(
                out + (head * walk.out_head_stride + start),
                x + (head * walk.head_stride + start),
                others,
            )
    x += channels.first
    out += channels.first
    last = half - lanes
    last_factors = factors + 4 * ((half - 1) // lanes * lanes)
    for _ in range(walk.heads):
        # In place, the last block must be read before the one it overlaps is written.
        last_a, last_b = _turned(x, last, half, last_factors, neox, split, lanes)
        pair = 0
        while pair < last:
            a, b = _turned(x, pair, half, factors + 4 * pair, neox, split, lanes)
            store_members(out, pair, half, a, b, neox, split)
            pair += lanes
        store_members(out, last, half, last_a, last_b, neox, split)
        x += walk.head_stride
        out += walk.out_head_stride


@helper
def _turned(x: Any, pair: int, half: int, block: Any, neox: int, split: int, lanes: int) -> Any:
    a, b = load_members(x, pair, half, neox, split, lanes)
    cos_a, sin_a = load(block, lanes), load(block + lanes, lanes)
    cos_b, sin_b = load(block + 2 * lanes, lanes), load(block + 3 * lanes, lanes)
    return fma(a, cos_a, -(b * sin_a)), fma(b, cos_b, a * sin_b)
