"""Products with Q4_0 and Q8_0 weights, which stay quantised.

Each 32 inputs are scaled to int16, so the sums are integer ones at twice the rate of float32.
llama.cpp scales them to int8, which is faster for long prompts and 256 times as coarse.
"""

import math

from ..native import (
    Constant,
    Kernel,
    Pointer,
    as_float16,
    as_int16,
    as_int32,
    helper,
    load,
    max_lanes,
    maximum,
    prefetch,
    rounded_as,
    share,
    store,
    sum_lanes,
)
from ..native.tile import (
    PANEL,
    add_integer_outer,
    add_scaled,
    add_tile,
    integer_tile,
    zero_tile,
)
from .packing import BLOCK
from .panels import product_kernel

# The words of a block of inputs: 16 pairs of int16, the sums' starting value, and the scale.
_START, _SCALE, _INPUT_WORDS = 16, 17, 18
_SCALE_WORDS = PANEL // 2


def row_size(in_features: int) -> int:
    """The 4-byte words of a quantised input row."""
    return (in_features // BLOCK * _INPUT_WORDS + 31) // 32 * 32 + 16


@helper
def _quantize(source: Pointer, depth: int, to: Pointer, bits: int) -> None:
    for block in range(depth // BLOCK):
        values, at = load(source + block * BLOCK, BLOCK), to + block * _INPUT_WORDS
        peak = max(max_lanes(maximum(values, -values)), 1e-30)
        codes = rounded_as(as_int16(at), values * (32767 / peak))
        store(as_int16(at), codes)
        total = sum_lanes(codes)
        # Weights are stored with an offset that makes them unsigned; this takes it out.
        as_int32(at)[_START] = total * -(1 << (bits - 1))
        # The second term hands a NaN or an infinity on.
        at[_SCALE] = peak / 32767 + sum_lanes(values * 0.0)


@helper
def _some_rows(
    x: Pointer, stride: int, weights: Pointer, blocks: int, sums: Pointer, bits: int, rows: int
) -> None:
    tile = zero_tile(rows, PANEL)
    pairs, mask = 16 // bits, ((1 << bits) - 1) * 0x10001
    for block in range(blocks):
        at, w = x + block * _INPUT_WORDS, weights + block * (_SCALE_WORDS + bits * PANEL)
        counts = integer_tile(as_int32(at) + _START, stride, rows, PANEL)
        for word in range(bits):
            place = w + _SCALE_WORDS + word * PANEL
            prefetch(place + blocks * (_SCALE_WORDS + bits * PANEL))
            codes = load(place, PANEL)
            for pair in range(pairs):
                column = as_int32(at) + word * pairs + pair
                counts = add_integer_outer(counts, column, stride, codes >> pair * bits & mask)
        tile = add_scaled(tile, counts, at + _SCALE, stride, load(as_float16(w), PANEL))
    add_tile(sums, PANEL, tile)


@helper
def _multiply(
    x: Pointer,
    stride: int,
    rows: int,
    weights: Pointer,
    panel: int,
    depth: int,
    start: int,
    count: int,
    sums: Pointer,
    bits: int,
) -> None:
    x, blocks = x + start // BLOCK * _INPUT_WORDS, count // BLOCK
    w = weights + (panel * depth + start) // BLOCK * (_SCALE_WORDS + bits * PANEL)
    for row in range(0, rows - 3, 4):
        _some_rows(x + row * stride, stride, w, blocks, sums + row * PANEL, bits, 4)
    for row in range(rows // 4 * 4, rows):
        _some_rows(x + row * stride, stride, w, blocks, sums + row * PANEL, bits, 1)


product = product_kernel(_quantize, _multiply)


@Kernel
def gather(
    thread: int,
    threads: int,
    ids: Pointer,
    weights: Pointer,
    out: Pointer,
    bits: Constant,
    count: int,
    depth: int,
    out_features: int,
) -> None:
    first, last = share(count, thread, threads)
    blocks, per_word = depth // BLOCK, 32 // bits
    for i in range(first, last):
        row, to = ids[i], out + i * depth
        if not 0 <= row < out_features:
            for k in range(depth):
                to[k] = math.nan
            continue
        for block in range(blocks):
            w = weights + (row // PANEL * blocks + block) * (_SCALE_WORDS + bits * PANEL)
            scale = as_float16(w)[row % PANEL]
            for k in range(BLOCK):
                word = w[_SCALE_WORDS + k // per_word * PANEL + row % PANEL]
                code = word >> (k % 2 * 16 + k % per_word // 2 * bits) & ((1 << bits) - 1)
                to[block * BLOCK + k] = scale * (code - (1 << (bits - 1)))
