"""The loops of a product that do not depend on what the weights are made of."""

from collections.abc import Callable

from ..native import Constant, Kernel, Pointer, load, load_first, share, store_first
from ..native.tile import PANEL, in_order


def product_kernel(read_row: Callable[..., None], multiply: Callable[..., None]) -> Kernel:
    """`read_row` puts an input row in the form that `multiply` takes through one panel."""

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
    ) -> None:
        """Each thread reads `group` tokens at a time, and takes them through its panels."""
        inputs = scratch + thread * group * (stride + PANEL)
        sums = inputs + group * stride
        panels = (out_features + PANEL - 1) // PANEL
        first, last = share((tokens + group - 1) // group * panels, thread, threads)
        for unit in range(first, last):
            token, panel = unit // panels * group, unit % panels
            rows, column = min(group, tokens - token), panel * PANEL
            if unit == first or panel == 0:
                for row in range(rows):
                    read_row(x + (token + row) * x_stride, depth, inputs + row * stride, bits)
            multiply(inputs, stride, rows, weights, panel, depth, sums, bits)
            for row in range(rows):
                values = in_order(weights, load(sums + row * PANEL, PANEL))
                if has_bias:
                    values += load_first(bias + column, out_features - column, PANEL)
                to = out + (token + row) * out_features + column
                store_first(to, values, out_features - column)

    return Kernel(product)
