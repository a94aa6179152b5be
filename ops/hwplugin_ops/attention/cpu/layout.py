"""What the attention kernels share: how a step and a layer are described to them, and scores."""

import math
from typing import Any

from ...native import Pointer, as_float32, exp, helper, maximum, where_less

# A step is one int32 array. Its header holds two counts, and then where the other parts start.
SEQUENCES, TABLE_WIDTH, QUERY_START, SEQ_LENS, SLOTS, BLOCK_TABLE = range(6)
HEADER = 6

# A layer is one int64 array. Strides and offsets count elements.
(
    KV_HEADS, GROUP, KEY_SIZE, VALUE_SIZE, VALUE_START, SCALES_START,
    BLOCK_SIZE, BLOCK_STRIDE, HEAD_STRIDE, ENTRY_STRIDE,
    REACH_BACK, REACH_AHEAD, HAS_ALIBI,
) = range(13)  # fmt: skip

LOWEST = -1e30
"""The highest score before any key is seen. Minus infinity would make a NaN of a masked one."""


@helper
def sequence(step: Pointer, index: int) -> tuple[int, int, int, Pointer]:
    """A sequence's first token, number of tokens, length, and row of the block table."""
    query_start = step + step[QUERY_START] + index
    blocks = step + step[BLOCK_TABLE] + index * step[TABLE_WIDTH]
    return query_start[0], query_start[1] - query_start[0], step[step[SEQ_LENS] + index], blocks


@helper
def is_short(layer: Pointer, tokens: int) -> bool:
    """Whether a sequence has too few queries to fill a vector with those of one key head."""
    return tokens == 1 or tokens * ((layer[GROUP] + 3) // 4) < 4


@helper
def visible(layer: Pointer, first: int, last: int, length: int) -> tuple[int, int]:
    """The start and end of the keys that the queries at positions `first` to `last` see."""
    return max(first - layer[REACH_BACK], 0), min(last + layer[REACH_AHEAD] + 1, length)


@helper
def entry_offset(layer: Pointer, block: int, head: int, offset: int) -> int:
    return block * layer[BLOCK_STRIDE] + head * layer[HEAD_STRIDE] + offset * layer[ENTRY_STRIDE]


@helper
def locate(
    layer: Pointer, blocks: Pointer, head: int, start: int, count: int, offsets: Pointer
) -> None:
    """Write where the entries of `count` positions lie in the cache."""
    column, offset = divmod(start, layer[BLOCK_SIZE])
    done = 0
    while done < count:
        run, stride = min(layer[BLOCK_SIZE] - offset, count - done), layer[ENTRY_STRIDE]
        first = entry_offset(layer, blocks[column], head, offset)
        for i in range(run):
            offsets[done + i] = first + i * stride
        column, offset, done = column + 1, 0, done + run


@helper
def scales(layer: Pointer, entry: Pointer) -> Pointer:
    """The key's and the value's scale in an int8 cache."""
    return as_float32(entry + layer[SCALES_START])


@helper
def needs_no_adjusting(layer: Pointer, soft_cap: float, least: int, most: int) -> bool:
    """Whether `adjusted` changes no score at distances from `least` to `most`."""
    is_visible = -layer[REACH_BACK] <= least and most <= layer[REACH_AHEAD]
    return is_visible and not soft_cap and not layer[HAS_ALIBI]


@helper
def adjusted(layer: Pointer, scores: Any, soft_cap: float, distance: Any, slopes: Any) -> Any:
    """Scores after soft cap, ALiBi and mask. `distance` is the key's position less the query's."""
    if soft_cap > 0:
        scores = soft_cap - 2 * soft_cap / (exp(scores * (2 / soft_cap)) + 1.0)
    if layer[HAS_ALIBI]:
        scores -= slopes * maximum(distance, -distance)
    scores = where_less(layer[REACH_AHEAD], distance, -math.inf, scores)
    return where_less(distance, -layer[REACH_BACK], -math.inf, scores)
