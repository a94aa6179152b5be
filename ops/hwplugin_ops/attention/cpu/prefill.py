"""Attention for sequences with many tokens. Vectors run along the queries of one key head.

So the softmax needs no sums across lanes, and keys and values are used as the cache lays them out.
"""

from typing import Any

from ...native import (
    Constant,
    Kernel,
    Pointer,
    as_bfloat16,
    as_int64,
    exp,
    helper,
    load,
    load_first,
    maximum,
    splat,
    stack_floats,
    store,
    store_first,
)
from ...native.tile import (
    PANEL,
    ROWS,
    add_outer,
    add_products,
    as_operands,
    keep_rolled,
    store_tile,
    zero_tile,
)
from .layout import (
    GROUP,
    KEY_SIZE,
    KV_HEADS,
    SEQUENCES,
    VALUE_SIZE,
    VALUE_START,
    adjusted,
    is_short,
    locate,
    needs_no_adjusting,
    scales,
    sequence,
    visible,
)

_CHUNK, _PANELS = 8 * ROWS, 8
_SCORE_FLOATS, _OFFSET_FLOATS = _CHUNK * PANEL, 2 * _CHUNK
# A panel holds vectors of PANEL queries: these four, then their channels, then their results.
_POSITION, _SLOPE, _HIGHEST, _TOTAL, _QUERIES = (row * PANEL for row in range(5))
_SPARE = 48  # channels that whole vectors and tiles may touch past a key's or a value's end


def scratch_size(key_size: int, value_size: int) -> int:
    """The floats that a thread needs: its panels, and a chunk of widened keys and values."""
    channels = key_size + value_size + _SPARE
    return _PANELS * (_QUERIES + channels * PANEL) + _CHUNK * channels


@helper
def _copy(source: Pointer, size: int, scale: float, to: Pointer) -> None:
    for i in range(0, size, 16):
        store(to + i, load_first(source + i, size - i, 16) * scale)


@helper
def _to_operands(source: Pointer, size: int, scale: float, to: Pointer, together: int) -> None:
    if together == 2:
        _copy(source, size, scale, as_bfloat16(to))
    else:
        _copy(source, size, scale, to)


@helper
def _score(
    queries: Pointer, keys: Pointer, stride: int, size: int, count: int, to: Pointer
) -> None:
    for key in range(0, count, ROWS):
        tile, some_keys = zero_tile(ROWS, PANEL), keys + key * stride
        for i in range(size):
            keep_rolled()
            tile = add_outer(tile, some_keys + i, stride, load(queries + i * PANEL, PANEL))
        store_tile(to + key * PANEL, PANEL, tile)


@helper
def _weigh(
    layer: Pointer,
    panel: Pointer,
    scores: Pointer,
    start: int,
    count: int,
    scale: float,
    soft_cap: float,
) -> Any:
    """Turn scores `[keys, PANEL]` into weights. Returns the factor for the results so far."""
    earliest, latest = int(panel[_POSITION]), int(panel[_POSITION + PANEL - 1])
    if not needs_no_adjusting(layer, soft_cap, start - latest, start + count - 1 - earliest):
        for key in range(count):
            distance = (start + key) - load(panel + _POSITION, PANEL)
            values = load(scores + key * PANEL, PANEL) * scale
            values = adjusted(layer, values, soft_cap, distance, load(panel + _SLOPE, PANEL))
            store(scores + key * PANEL, values)
        scale = 1.0
    highest = before = load(panel + _HIGHEST, PANEL)
    for key in range(count):
        highest = maximum(highest, load(scores + key * PANEL, PANEL) * scale)
    total, factor = splat(0.0, PANEL), exp(before - highest)
    for key in range(count):
        weights = exp(load(scores + key * PANEL, PANEL) * scale - highest)
        store(scores + key * PANEL, weights)
        total += weights
    store(panel + _HIGHEST, highest)
    store(panel + _TOTAL, load(panel + _TOTAL, PANEL) * factor + total)
    return factor


@helper
def _add_values(
    results: Pointer,
    factor: Any,
    values: Pointer,
    stride: int,
    size: int,
    count: int,
    weights: Pointer,
) -> None:
    for i in range(0, size, ROWS):
        tile = zero_tile(ROWS, PANEL)
        for key in range(count):
            keep_rolled()
            tile = add_outer(tile, values + key * stride + i, 1, load(weights + key * PANEL, PANEL))
        tile = add_products(tile, results + i * PANEL, PANEL, factor)
        store_tile(results + i * PANEL, PANEL, tile)


@Kernel
def attend_long(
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
    together: Constant,
    query_stride: int,
    head_stride: int,
    scratch_stride: int,
    scale: float,
    soft_cap: float,
) -> None:
    """`together` is 2 to multiply queries and keys as pairs of bfloat16, which is exact, else 1."""
    group, key_size, value_size = layer[GROUP], layer[KEY_SIZE], layer[VALUE_SIZE]
    key_words = (key_size + together - 1) // together
    stride = key_size + value_size + _SPARE
    results_start, panel_size = _QUERIES + key_size * PANEL, _QUERIES + stride * PANEL
    panels = scratch + thread * scratch_stride
    keys = panels + _PANELS * panel_size
    values = keys + key_size + 16
    scores, offsets = stack_floats(_SCORE_FLOATS), as_int64(stack_floats(_OFFSET_FLOATS))
    turn = 0
    for index in range(step[SEQUENCES]):
        token, tokens, length, blocks = sequence(step, index)
        if is_short(layer, tokens):
            continue
        # A row is one head of one token. Threads take turns, as later rows see more keys.
        pieces = (tokens * group + _PANELS * PANEL - 1) // (_PANELS * PANEL)
        for item in range(pieces * layer[KV_HEADS]):
            turn += 1
            if turn % threads != thread:
                continue
            piece, kv_head = divmod(item, layer[KV_HEADS])
            first = piece * _PANELS * PANEL
            rows = min(_PANELS * PANEL, tokens * group - first)
            used = (rows + PANEL - 1) // PANEL
            for row in range(used * PANEL):
                offset, head = divmod(first + min(row, rows - 1), group)
                head += kv_head * group
                lane = panels + row // PANEL * panel_size + row % PANEL
                lane[_POSITION], lane[_SLOPE] = length - tokens + offset, slopes[head]
                lane[_HIGHEST], lane[_TOTAL] = sinks[head], 1
                source = query + (token + offset) * query_stride + head * head_stride
                _to_operands(source, key_size, 1.0, keys, together)
                for i in range(key_words):
                    lane[_QUERIES + i * PANEL] = keys[i]
            for number in range(used):
                for i in range(results_start, panel_size, PANEL):
                    store(panels + number * panel_size + i, splat(0.0, PANEL))

            latest = length - tokens + (first + rows - 1) // group
            start, end = visible(layer, int(panels[_POSITION]), latest, length)
            for chunk in range(start, end, _CHUNK):
                count = min(_CHUNK, end - chunk)
                locate(layer, blocks, kv_head, chunk, count, offsets)
                for key in range(count):
                    entry = cache + offsets[key]
                    key_scale = scales(layer, entry)[0] if quantized else 1.0
                    value_scale = scales(layer, entry)[1] if quantized else 1.0
                    _to_operands(entry, key_size, key_scale, keys + key * stride, together)
                    _copy(
                        entry + layer[VALUE_START], value_size, value_scale, values + key * stride
                    )
                for number in range(used):
                    panel = panels + number * panel_size
                    span = int(panel[_POSITION]), int(panel[_POSITION + PANEL - 1])
                    low, high = visible(layer, span[0], span[1], length)
                    seen, results = min(count, high - chunk), panel + results_start
                    if seen > 0 and low < chunk + count:
                        queries = as_operands(panel + _QUERIES, together)
                        _score(
                            queries, as_operands(keys, together), stride, key_words, seen, scores
                        )
                        factor = _weigh(layer, panel, scores, chunk, seen, scale, soft_cap)
                        _add_values(results, factor, values, stride, value_size, seen, scores)

            for row in range(rows):
                offset, head = divmod(first + row, group)
                lane = panels + row // PANEL * panel_size + row % PANEL
                head += ((token + offset) * layer[KV_HEADS] + kv_head) * group
                for i in range(value_size):
                    keys[i] = lane[results_start + i * PANEL]
                for i in range(0, value_size, 16):
                    result = load(keys + i, 16) / lane[_TOTAL]
                    store_first(out + head * value_size + i, result, value_size - i)
