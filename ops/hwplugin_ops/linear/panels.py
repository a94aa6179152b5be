"""The loops of a product that do not depend on what the weights are made of."""

from collections.abc import Callable

from ..native import (
    Constant,
    Kernel,
    Pointer,
    helper,
    load,
    load_first,
    share,
    splat,
    store,
    store_first,
    target,
)
from ..native.tile import PANEL, in_order

STREAMS = 1 if target.has("avx512f") else 4
"""A thread reads this many distant panels in turns.

One stream gets two thirds of the bandwidth on Zen 3. On Zen 5 it gets all, and turns cost half.
"""


@helper
def _write_panel(
    sums: Pointer,
    rows: int,
    weights: Pointer,
    bias: Pointer,
    has_bias: int,
    out: Pointer,
    out_features: int,
    column: int,
) -> None:
    left = out_features - column
    for row in range(rows):
        values = in_order(weights, load(sums + row * PANEL, PANEL))
        if has_bias:
            values += load_first(bias + column, left, PANEL)
        store_first(out + row * out_features + column, values, left)


def product_kernel(read_row: Callable[..., None], multiply: Callable[..., None]) -> Kernel:
    """`read_row` puts an input row in the form that `multiply` needs, which adds the products of
    some rows and a run of one panel's input features to `sums`.
    """

    def product(
        thread: int,
        threads: int,
        x: Pointer,
        weights: Pointer,
        bias: Pointer,
        out: Pointer,
        scratch: Pointer,
        bits: Constant,
        has_bias: int,
        tokens: int,
        x_stride: int,
        depth: int,
        out_features: int,
        group: int,
        stride: int,
        run: int,
    ) -> None:
        """Each thread reads `group` tokens at a time, and takes them through its panels."""
        inputs = scratch + thread * group * (stride + STREAMS * PANEL)
        sums = inputs + group * stride
        panels = (out_features + PANEL - 1) // PANEL
        first, last = share((tokens + group - 1) // group * panels, thread, threads)
        while first < last:
            token, low = first // panels * group, first % panels
            rows, high = min(group, tokens - token), min(panels, low + last - first)
            first += high - low
            for row in range(rows):
                read_row(x + (token + row) * x_stride, depth, inputs + row * stride, bits)
            apart, to = (high - low + STREAMS - 1) // STREAMS, out + token * out_features
            for lead in range(low, low + apart):
                streams = (high - lead + apart - 1) // apart
                for i in range(streams * rows):
                    store(sums + i * PANEL, splat(0.0, PANEL))
                for k in range(0, depth, run):
                    for stream in range(streams):
                        panel, own = lead + stream * apart, sums + stream * rows * PANEL
                        count = min(run, depth - k)
                        multiply(inputs, stride, rows, weights, panel, depth, k, count, own, bits)
                for stream in range(streams):
                    own, column = sums + stream * rows * PANEL, (lead + stream * apart) * PANEL
                    _write_panel(own, rows, weights, bias, has_bias, to, out_features, column)

    return Kernel(product)
