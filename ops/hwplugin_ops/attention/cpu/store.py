"""Writes a step's keys and values to the cache."""

from ...native import (
    Constant,
    Kernel,
    Pointer,
    helper,
    load_first,
    max_lanes,
    maximum,
    share,
    splat,
    store_first,
)
from .layout import (
    BLOCK_SIZE,
    KEY_SIZE,
    KV_HEADS,
    QUERY_START,
    SEQUENCES,
    SLOTS,
    VALUE_SIZE,
    VALUE_START,
    entry_offset,
    scales,
)


@helper
def _write(source: Pointer, size: int, to: Pointer, quantized: int) -> float:
    """Copy one key or value. Returns its scale."""
    peaks = splat(0.0, 16)
    if quantized:
        for i in range(0, size, 16):
            values = load_first(source + i, size - i, 16)
            peaks = maximum(peaks, maximum(values, -values))
    scale = max_lanes(peaks / 127)
    for i in range(0, size, 16):
        values = load_first(source + i, size - i, 16)
        store_first(to + i, values / max(scale, 1e-30) if quantized else values, size - i)
    return scale


@Kernel
def store_entries(
    thread: int,
    threads: int,
    step: Pointer,
    layer: Pointer,
    cache: Pointer,
    key: Pointer,
    value: Pointer,
    quantized: Constant,
    key_stride: int,
    key_head_stride: int,
    value_stride: int,
    value_head_stride: int,
) -> None:
    first, last = share(step[step[QUERY_START] + step[SEQUENCES]], thread, threads)
    for token in range(first, last):
        slot = step[step[SLOTS] + token]
        if slot < 0:
            continue
        block, offset = divmod(slot, layer[BLOCK_SIZE])
        for head in range(layer[KV_HEADS]):
            entry = cache + entry_offset(layer, block, head, offset)
            source = key + token * key_stride + head * key_head_stride
            key_scale = value_scale = _write(source, layer[KEY_SIZE], entry, quantized)
            if layer[VALUE_START]:
                source = value + token * value_stride + head * value_head_stride
                to = entry + layer[VALUE_START]
                value_scale = _write(source, layer[VALUE_SIZE], to, quantized)
            if quantized:
                scales(layer, entry)[0], scales(layer, entry)[1] = key_scale, value_scale
