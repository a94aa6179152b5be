"""Products with float32, float16 and bfloat16 weights, summed in float32."""

import math

from ..native import (
    Constant,
    Kernel,
    Pointer,
    as_bfloat16,
    as_int32,
    helper,
    load_first,
    per_cache_line,
    prefetch,
    share,
    store,
)
from ..native.tile import PANEL, ROWS, add_outer, add_tile, keep_rolled, load_unordered, zero_tile
from .panels import product_kernel

_LINES_AHEAD = 128  # of a single pass over the weights


def row_size(in_features: int) -> int:
    """The 4-byte words of a widened input row. A spare line keeps rows in different cache sets."""
    return -(-in_features // 32) * 32 + 16


def paired_row_size(in_features: int) -> int:
    return row_size(-(-in_features // 2))


@helper
def _one_row(x: Pointer, weights: Pointer, count: int, sums: Pointer) -> None:
    # Two sums, since one would wait for its own last addition.
    even = odd = zero_tile(1, PANEL)
    for pair in range(count // 2):
        w = weights + 2 * pair * PANEL
        even = add_outer(even, x + 2 * pair, 0, load_unordered(w, PANEL))
        odd = add_outer(odd, x + 2 * pair + 1, 0, load_unordered(w + PANEL, PANEL))
    for k in range(count // 2 * 2, count):
        even = add_outer(even, x + k, 0, load_unordered(weights + k * PANEL, PANEL))
    add_tile(sums, 0, (even[0] + odd[0],))


@helper
def _some_rows(
    x: Pointer,
    stride: int,
    weights: Pointer,
    count: int,
    sums: Pointer,
    done: int,
    total: int,
    rows: int,
) -> None:
    # Each pass fetches its share of the next run, so that memory works all the while.
    lead = (
        count * PANEL
        if rows < total
        else min(count * PANEL, _LINES_AHEAD * per_cache_line(weights))
    )
    ahead = weights + lead + int(count * PANEL * done / total)
    pace = int(PANEL * rows / total + 0.99)
    tile = zero_tile(rows, PANEL)
    for k in range(count):
        keep_rolled()
        for line in range(0, PANEL, per_cache_line(weights)):
            prefetch(ahead + k * pace + line)
        tile = add_outer(tile, x + k, stride, load_unordered(weights + k * PANEL, PANEL))
    add_tile(sums, PANEL, tile)


@helper
def _copy_row(source: Pointer, depth: int, to: Pointer, bits: int) -> None:
    for k in range(0, depth, 16):
        store(to + k, load_first(source + k, depth - k, 16))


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
    w, row = weights + (panel * depth + start) * PANEL, 0
    while row < rows:
        at, to, left = x + row * stride + start, sums + row * PANEL, rows - row
        if left >= ROWS and left != ROWS + 2:
            _some_rows(at, stride, w, count, to, row, rows, ROWS)
            row += ROWS
        elif left >= 4:
            _some_rows(at, stride, w, count, to, row, rows, 4)
            row += 4
        elif left >= 2:
            _some_rows(at, stride, w, count, to, row, rows, 2)
            row += 2
        else:
            _one_row(at, w, count, to)
            row += 1


@helper
def _copy_pairs(source: Pointer, depth: int, to: Pointer, bits: int) -> None:
    _copy_row(source, depth, as_bfloat16(to), bits)


@helper
def _multiply_pairs(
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
    pairs, first, number = (depth + 1) // 2, start // 2, (count + 1) // 2
    _multiply(as_int32(x), stride, rows, weights, panel, pairs, first, number, sums, bits)


product = product_kernel(_copy_row, _multiply)
paired_product = product_kernel(_copy_pairs, _multiply_pairs)


@Kernel
def gather(
    thread: int,
    threads: int,
    ids: Pointer,
    weights: Pointer,
    out: Pointer,
    together: Constant,
    count: int,
    depth: int,
    out_features: int,
) -> None:
    first, last = share(count, thread, threads)
    steps = (depth + together - 1) // together
    for i in range(first, last):
        row, is_known = ids[i], 0 <= ids[i] < out_features
        source = weights + (row // PANEL * steps * PANEL + row % PANEL) * together
        for k in range(depth):
            place = k // together * together * PANEL + k % together
            out[i * depth + k] = source[place] if is_known else math.nan
