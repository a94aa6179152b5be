"""Products with float32, float16 and bfloat16 weights, summed in float32."""

import math

from ..native import (
    Kernel,
    Pointer,
    fma,
    helper,
    load_first,
    prefetch,
    share,
    splat,
    store,
)
from ..native.tile import PANEL, add_outer, add_tile, load_unordered, store_tile, zero_tile
from .panels import product_kernel

_AHEAD = 64 * PANEL
# Summing in runs keeps the rounding error of long rows as small as that of a BLAS.
_RUN = 1024


def row_size(in_features: int) -> int:
    """The 4-byte words of a widened input row. A spare line keeps rows in different cache sets."""
    return -(-in_features // 32) * 32 + 16


@helper
def _one_row(x: Pointer, weights: Pointer, depth: int, sums: Pointer) -> None:
    # Four sums, since one would wait for its own last addition.
    a = b = c = d = splat(0.0, PANEL)
    for quad in range(depth // 4):
        at, w = x + 4 * quad, weights + 4 * quad * PANEL
        prefetch(w + _AHEAD)
        prefetch(w + _AHEAD + 2 * PANEL)
        a = fma(load_unordered(w, PANEL), at[0], a)
        b = fma(load_unordered(w + PANEL, PANEL), at[1], b)
        c = fma(load_unordered(w + 2 * PANEL, PANEL), at[2], c)
        d = fma(load_unordered(w + 3 * PANEL, PANEL), at[3], d)
    for k in range(depth // 4 * 4, depth):
        a = fma(load_unordered(weights + k * PANEL, PANEL), x[k], a)
    store(sums, (a + b) + (c + d))


@helper
def _some_rows(
    x: Pointer,
    stride: int,
    weights: Pointer,
    depth: int,
    sums: Pointer,
    ahead: Pointer,
    pace: int,
    rows: int,
) -> None:
    store_tile(sums, PANEL, zero_tile(rows, PANEL))
    for start in range(0, depth, _RUN):
        tile = zero_tile(rows, PANEL)
        for k in range(start, min(start + _RUN, depth)):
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
    sums: Pointer,
    bits: int,
) -> None:
    w, row = weights + panel * depth * PANEL, 0
    while row < rows:
        at, to, left = x + row * stride, sums + row * PANEL, rows - row
        count = 6 if left >= 6 and left != 8 else 4 if left >= 4 else min(left, 2)
        # Each pass fetches its share of the next panel, so memory works while we multiply.
        ahead = w + (_AHEAD if count == rows else depth * PANEL * (rows + row) // rows)
        pace = (PANEL * count + rows - 1) // rows
        if count == 6:
            _some_rows(at, stride, w, depth, to, ahead, pace, 6)
        elif count == 4:
            _some_rows(at, stride, w, depth, to, ahead, pace, 4)
        elif count == 2:
            _some_rows(at, stride, w, depth, to, ahead, pace, 2)
        else:
            _one_row(at, w, depth, to)
        row += count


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
