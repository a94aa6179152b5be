"""Products with float32, float16 and bfloat16 weights, summed in float32."""

import math

from ..native import (
    Kernel,
    Pointer,
    fma,
    helper,
    load,
    load_first,
    prefetch,
    share,
    splat,
    store,
)
from ..native.tile import PANEL, add_outer, add_tile, load_unordered, zero_tile
from .panels import product_kernel


def row_size(in_features: int) -> int:
    """The 4-byte words of a widened input row. A spare line keeps rows in different cache sets."""
    return -(-in_features // 32) * 32 + 16


@helper
def _one_row(x: Pointer, weights: Pointer, count: int, sums: Pointer) -> None:
    # Two sums, since one would wait for its own last addition.
    even = odd = splat(0.0, PANEL)
    for pair in range(count // 2):
        w = weights + 2 * pair * PANEL
        even = fma(load_unordered(w, PANEL), x[2 * pair], even)
        odd = fma(load_unordered(w + PANEL, PANEL), x[2 * pair + 1], odd)
    if count % 2:
        even = fma(load_unordered(weights + (count - 1) * PANEL, PANEL), x[count - 1], even)
    store(sums, load(sums, PANEL) + (even + odd))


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
    ahead = weights + count * PANEL + int(count * PANEL * done / total)
    pace = int(PANEL * rows / total + 0.99)
    tile = zero_tile(rows, PANEL)
    for k in range(count):
        prefetch(ahead + k * pace)
        tile = add_outer(tile, x + k, stride, load_unordered(weights + k * PANEL, PANEL))
    add_tile(sums, PANEL, tile)


@helper
def _widen(source: Pointer, depth: int, to: Pointer, bits: int) -> None:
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
        if left >= 6 and left != 8:
            _some_rows(at, stride, w, count, to, row, rows, 6)
            row += 6
        elif left >= 4:
            _some_rows(at, stride, w, count, to, row, rows, 4)
            row += 4
        elif left >= 2:
            _some_rows(at, stride, w, count, to, row, rows, 2)
            row += 2
        else:
            _one_row(at, w, count, to)
            row += 1


product = product_kernel(_widen, _multiply)


@Kernel
def gather(
    thread: int,
    threads: int,
    ids: Pointer,
    weights: Pointer,
    out: Pointer,
    count: int,
    depth: int,
    out_features: int,
) -> None:
    first, last = share(count, thread, threads)
    for i in range(first, last):
        row, is_known = ids[i], 0 <= ids[i] < out_features
        source = weights + row // PANEL * depth * PANEL + row % PANEL
        for k in range(depth):
            out[i * depth + k] = source[k * PANEL] if is_known else math.nan
