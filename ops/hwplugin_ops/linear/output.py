"""The last step of both products: add the bias, round and store."""

from typing import Any

from ..native import Pointer, helper, load, load_first, store_first
from ..native.tile import PANEL, in_order


@helper
def write_rows(
    sums: Pointer,
    rows: int,
    weights: Any,
    bias: Pointer,
    has_bias: int,
    out: Pointer,
    out_features: int,
    column: int,
) -> None:
    """Write `sums` `[rows, PANEL]`, ordered as `weights` load, to `out` from `column` on."""
    left = out_features - column
    for row in range(rows):
        values = in_order(weights, load(sums + row * PANEL, PANEL))
        if has_bias:
            values += load_first(bias + column, left, PANEL)
        store_first(out + row * out_features + column, values, left)
