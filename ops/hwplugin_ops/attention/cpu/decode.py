"""Attention for sequences with one token or very few. Vectors run along the head's channels.

Four heads that share a key head go together. Threads take equal parts of all the keys to be read,
so one long context is split among them too; its parts are merged at the end.
"""

import math

from ...native import (
    Constant,
    Kernel,
    Pointer,
    as_int64,
    barrier,
    exp,
    helper,
    lane_numbers,
    load,
    load_first,
    maximum,
    padded,
    per_cache_line,
    prefetch,
    repeat,
    share,
    splat,
    stack_floats,
    store,
    store_first,
    where_less,
)
from ...native.tile import (
    PANEL,
    add_outer,
    add_products,
    add_tile,
    in_order,
    load_unordered,
    sum_rows,
    unordered,
    zero_tile,
)
from .layout import (
    GROUP,
    KEY_SIZE,
    KV_HEADS,
    LOWEST,
    SEQUENCES,
    VALUE_SIZE,
    VALUE_START,
    adjusted,
    is_short,
    locate,
    scales,
    sequence,
    visible,
)

_CHUNK = 32  # while one chunk of keys and values is used, the next is prefetched
# A state is the softmax so far of four heads: highest scores, sums of weights, weighted values.
_HIGHEST, _TOTAL, _IS_PART, _VALUES = 0, 4, 8, 16
_MIDDLE_PART, _LAST_PART = 1, 2
_SCORE_FLOATS, _OFFSET_FLOATS = 4 * _CHUNK, 4 * _CHUNK


def scratch_size(key_size: int, value_size: int) -> int:
    """The floats that a thread needs: two states, and four queries."""
    return 2 * (_VALUES + 4 * (value_size + PANEL)) + 4 * (key_size + PANEL) + 15 & ~15


@helper
def _in_panels(size: int) -> int:
    return (size + PANEL - 1) // PANEL * PANEL


@helper
def _begin(state: Pointer, width: int, sinks: Pointer, is_first_part: bool) -> None:
    """A sink is a key with no value. Without one, its score is LOWEST and its weight fades to 0."""
    store(state + _HIGHEST, load(sinks, 4) if is_first_part else splat(LOWEST, 4))
    store(state + _TOTAL, splat(1.0, 4))
    for i in range(_VALUES, _VALUES + 4 * width, PANEL):
        store(state + i, splat(0.0, PANEL))


@helper
def _score(
    layer: Pointer,
    cache: Pointer,
    offsets: Pointer,
    count: int,
    queries: Pointer,
    scores: Pointer,
    quantized: int,
    usual_size: int,
) -> None:
    size, line = usual_size or layer[KEY_SIZE], per_cache_line(cache)
    whole = size // PANEL * PANEL
    for key in range(count):
        entry, later = cache + offsets[key], cache + offsets[key + _CHUNK]
        for i in range(0, size, line):
            prefetch(later + i)
        tile = zero_tile(4, PANEL)
        for i in range(0, whole, PANEL):
            tile = add_products(tile, queries + 4 * i, PANEL, load_unordered(entry + i, PANEL))
        if whole < size:
            rest = load_unordered(padded(entry + whole, size - whole, PANEL), PANEL)
            tile = add_products(tile, queries + 4 * whole, PANEL, rest)
        sums = sum_rows(tile)
        store(scores + 4 * key, sums * scales(layer, entry)[0] if quantized else sums)


@helper
def _raise_highest(state: Pointer, width: int, candidates: Pointer) -> None:
    """Rescale a state to new highest scores."""
    factors = stack_floats(4)
    highest = maximum(load(state + _HIGHEST, 4), load(candidates, 4))
    store(factors, exp(load(state + _HIGHEST, 4) - highest))
    store(state + _HIGHEST, highest)
    store(state + _TOTAL, load(state + _TOTAL, 4) * load(factors, 4))
    for head in range(4):
        if factors[head] != 1:
            for i in range(_VALUES + head * width, _VALUES + (head + 1) * width, PANEL):
                store(state + i, load(state + i, PANEL) * factors[head])


@helper
def _weigh(
    layer: Pointer,
    scores: Pointer,
    count: int,
    distance: int,
    soft_cap: float,
    slopes: Pointer,
    state: Pointer,
    width: int,
) -> None:
    """Turn scores `[keys, 4]` into weights, two keys at a time."""
    second = where_less(lane_numbers(8), 4, 0, 1)
    highest, lanes = splat(LOWEST, 8), stack_floats(8)
    for key in range(0, count, 2):
        values = load(scores + 4 * key, 8)
        slope = repeat(load(slopes, 4), 2)
        values = adjusted(layer, values, soft_cap, second + (distance + key), slope)
        values = where_less(second, count - key, values, -math.inf)
        store(scores + 4 * key, values)
        highest = maximum(highest, values)
    store(lanes, highest)
    store(lanes, maximum(load(lanes, 4), load(lanes + 4, 4)))
    _raise_highest(state, width, lanes)
    highest, total = repeat(load(state + _HIGHEST, 4), 2), splat(0.0, 8)
    for key in range(0, count, 2):
        weights = exp(load(scores + 4 * key, 8) - highest)
        store(scores + 4 * key, weights)
        total += weights
    store(lanes, total)
    store(state + _TOTAL, load(state + _TOTAL, 4) + load(lanes, 4) + load(lanes + 4, 4))


@helper
def _add_values(
    layer: Pointer,
    cache: Pointer,
    offsets: Pointer,
    count: int,
    weights: Pointer,
    state: Pointer,
    width: int,
    quantized: int,
) -> None:
    if quantized:
        for key in range(count):
            scale = scales(layer, cache + offsets[key])[1]
            store(weights + 4 * key, load(weights + 4 * key, 4) * scale)
    for i in range(0, width, PANEL):
        tile, left = zero_tile(4, PANEL), layer[VALUE_SIZE] - i
        channels = cache + layer[VALUE_START] + i
        if left >= PANEL:
            for key in range(count):
                prefetch(channels + offsets[key + _CHUNK])
                values = load_unordered(channels + offsets[key], PANEL)
                tile = add_outer(tile, weights + 4 * key, 1, values)
        else:
            for key in range(count):
                values = load_unordered(padded(channels + offsets[key], left, PANEL), PANEL)
                tile = add_outer(tile, weights + 4 * key, 1, values)
        add_tile(state + _VALUES + i, width, tile)


@helper
def _merge(state: Pointer, part: Pointer, width: int) -> None:
    _raise_highest(state, width, part + _HIGHEST)
    _raise_highest(part, width, state + _HIGHEST)
    store(state + _TOTAL, load(state + _TOTAL, 4) + load(part + _TOTAL, 4))
    for i in range(_VALUES, _VALUES + 4 * width, PANEL):
        store(state + i, load(state + i, PANEL) + load(part + i, PANEL))


@helper
def _finish(
    layer: Pointer, cache: Pointer, state: Pointer, width: int, heads: int, out: Pointer
) -> None:
    size = layer[VALUE_SIZE]
    for head in range(heads):
        factor = 1 / state[_TOTAL + head]
        for i in range(0, size, PANEL):
            values = in_order(cache, load(state + _VALUES + head * width + i, PANEL))
            store_first(out + head * size + i, values * factor, size - i)


@helper
def _keys_to_read(step: Pointer, layer: Pointer) -> int:
    total = 0
    for index in range(step[SEQUENCES]):
        _, tokens, length, _ = sequence(step, index)
        if is_short(layer, tokens):
            for position in range(length - tokens, length):
                start, end = visible(layer, position, position, length)
                total += end - start
    return total


@Kernel
def attend_short(
    thread: int,
    threads: int,
    step: Pointer,
    layer: Pointer,
    cache: Pointer,
    query: Pointer,
    out: Pointer,
    slopes: Pointer,
    sinks: Pointer,
    scratch: Pointer,
    quantized: Constant,
    usual_size: Constant,
    query_stride: int,
    head_stride: int,
    scratch_stride: int,
    scale: float,
    soft_cap: float,
) -> None:
    """`usual_size` is that of keys and values, so that their loops unroll, or 0 for any size."""
    group, size, width = layer[GROUP], layer[KEY_SIZE], _in_panels(layer[VALUE_SIZE])
    quads = (group + 3) // 4
    part = scratch + thread * scratch_stride  # for keys of a query that another thread began
    own = part + _VALUES + 4 * width
    queries = own + _VALUES + 4 * width
    scores, offsets = stack_floats(_SCORE_FLOATS), as_int64(stack_floats(_OFFSET_FLOATS))
    first, last = share(_keys_to_read(step, layer) * layer[KV_HEADS] * quads, thread, threads)
    part[_IS_PART] = 0
    unfinished, unfinished_heads, done = out, 0, 0
    for index in range(step[SEQUENCES]):
        token, tokens, length, blocks = sequence(step, index)
        for item in range(tokens * layer[KV_HEADS] * quads if is_short(layer, tokens) else 0):
            offset, kv_head = divmod(item // quads, layer[KV_HEADS])
            position = length - tokens + offset
            start, end = visible(layer, position, position, length)
            low, high = max(start, start + first - done), min(end, start + last - done)
            done += end - start
            if low >= high:
                continue
            head, heads = kv_head * group + item % quads * 4, min(4, group - item % quads * 4)
            for row in range(4):
                source = query + (token + offset) * query_stride
                source += (head + min(row, heads - 1)) * head_stride
                for i in range(0, size, PANEL):
                    values = unordered(cache, load_first(source + i, size - i, PANEL) * scale)
                    store(queries + 4 * i + row * PANEL, values)
            state = own if low == start else part
            _begin(state, width, sinks + head, low == start)
            for key in range(low, high, _CHUNK):
                count, known = min(_CHUNK, high - key), min(2 * _CHUNK, high - key)
                locate(layer, blocks, kv_head, key, known, offsets)
                for i in range(known, count + _CHUNK):
                    offsets[i] = offsets[0]
                _score(layer, cache, offsets, count, queries, scores, quantized, usual_size)
                _weigh(layer, scores, count, key - position, soft_cap, slopes + head, state, width)
                _add_values(layer, cache, offsets, count, scores, state, width, quantized)
            to = out + ((token + offset) * layer[KV_HEADS] * group + head) * layer[VALUE_SIZE]
            if low > start:
                part[_IS_PART] = _LAST_PART if high == end else _MIDDLE_PART
            elif high < end:
                unfinished, unfinished_heads = to, heads
            else:
                _finish(layer, cache, own, width, heads, to)
    barrier()
    if unfinished_heads:
        for other in range(thread + 1, threads):
            part = scratch + other * scratch_stride
            if part[_IS_PART]:
                _merge(own, part, width)
            if part[_IS_PART] == _LAST_PART:
                break
        _finish(layer, cache, own, width, unfinished_heads, unfinished)
