"""Paged attention on the CPU. It reads the cache in place, and computes in float32."""

from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from ...native import threads_for, workspace
from ...native.rows import FLOATS
from ...native.tile import MULTIPLIES_BFLOAT16
from ..batch import SCALE_BYTES, AttentionSpec, PagedBatch
from . import decode, layout, prefill, store

_UNLIMITED = 1 << 40
_is_short = layout.is_short.py_func


class Step:
    """A batch as the kernels read it: one array, checked once so that they need not check."""

    def __init__(self, batch: PagedBatch, blocks: int, block_size: int) -> None:
        lengths = batch.seq_lens.tolist()
        counts = (batch.query_start[1:] - batch.query_start[:-1]).tolist()
        self.tokens = sum(counts)
        width = -(-max(lengths, default=0) // block_size)
        table, slots = batch.block_table[: len(lengths), :width], batch.slots[: self.tokens]
        if (
            batch.query_start[0]
            or not all(0 <= count <= length for count, length in zip(counts, lengths, strict=True))
            or table.shape != (len(lengths), width)
            or len(slots) != self.tokens
        ):
            raise ValueError("the batch's tokens, lengths, block table and slots do not agree")
        if self.tokens and not (
            table.min() >= 0 and table.max() < blocks and slots.max() < blocks * block_size
        ):
            raise IndexError(f"the batch points outside the cache's {blocks} blocks")
        parts = [batch.query_start, batch.seq_lens, slots, table.ravel()]
        starts = accumulate(map(len, parts[:-1]), initial=layout.HEADER)
        self.array = np.concatenate([[len(lengths), width, *starts], *parts], dtype=np.int32)
        self.address = self.array.ctypes.data


def step_of(batch: PagedBatch, cache: Tensor) -> Step:
    blocks, _, block_size, _ = cache.shape
    step = batch.derived.get((Step, blocks, block_size))
    if step is None:
        step = batch.derived[Step, blocks, block_size] = Step(batch, blocks, block_size)
    return step


class _Layer:
    """A layer as the kernels read it."""

    def __init__(self, spec: AttentionSpec, heads: int, dtype: torch.dtype, cache: Tensor) -> None:
        _, kv_heads, block_size, entry = cache.shape
        is_int8 = cache.dtype == torch.int8
        value_start = 0 if spec.latent else spec.key_size
        used = max(spec.key_size, value_start + spec.value_size) + is_int8 * SCALE_BYTES
        if dtype not in FLOATS or not (is_int8 or cache.dtype in FLOATS) or not cache.is_cpu:
            raise ValueError(f"cannot attend in {dtype} to {cache.dtype} on {cache.device}")
        if entry < used or cache.stride(3) != 1 or heads % kv_heads:
            raise ValueError(f"a cache of {list(cache.shape)} does not fit {heads} heads of {spec}")
        reach = spec.window - 1 if spec.window else _UNLIMITED
        self.fields = [
            *(kv_heads, heads // kv_heads, spec.key_size, spec.value_size),
            *(value_start, entry - SCALE_BYTES, block_size, *cache.stride()[:3]),
            *(reach, reach if not spec.causal else 0, spec.alibi_slopes is not None),
        ]
        self.array = torch.tensor(self.fields, dtype=torch.int64, device="cpu")
        # Four heads are read at a time.
        self.slopes, self.sinks = torch.zeros(2, heads + 4, dtype=torch.float32, device="cpu")
        if spec.alibi_slopes is not None:
            self.slopes[:heads] = spec.alibi_slopes
        self.sinks[:heads] = (
            layout.LOWEST if spec.sinks is None else spec.sinks.clamp(layout.LOWEST)
        )
        types = (torch.int32, torch.int64, cache.dtype, dtype, dtype)
        self.store = store.store_entries.specialize(*types, is_int8)
        choices = (*types, torch.float32, torch.float32, torch.float32, is_int8)
        is_usual = spec.key_size == spec.value_size in (64, 128) and not spec.latent
        self.short = decode.attend_short.specialize(*choices, spec.key_size if is_usual else 0)
        is_paired = MULTIPLIES_BFLOAT16 and dtype == cache.dtype == torch.bfloat16
        self.long = prefill.attend_long.specialize(*choices, 2 if is_paired else 1)
        sizes = spec.key_size, spec.value_size
        self.scratch_size = max(decode.scratch_size(*sizes), prefill.scratch_size(*sizes))


_layers: WeakKeyDictionary[AttentionSpec, dict[tuple, _Layer]] = WeakKeyDictionary()


def _checked(x: Tensor | None, dtype: torch.dtype, *shape: int) -> Tensor:
    if x is None or x.shape != shape or x.dtype != dtype or not x.is_cpu:
        found = x if x is None else f"{x.dtype} {list(x.shape)} on {x.device}"
        raise ValueError(f"attention needs {dtype} {list(shape)} on the CPU, got {found}")
    return x if x.stride(2) == 1 else x.contiguous()


def attend(
    spec: AttentionSpec,
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    cache: Tensor,
    batch: PagedBatch,
    output: Tensor,
) -> None:
    """As `reference.attend`."""
    (tokens, heads, _), dtype, step = query.shape, query.dtype, step_of(batch, cache)
    if step.tokens > tokens:
        raise ValueError(f"the batch has {step.tokens} tokens, but there are {tokens} queries")
    known, form = (
        _layers.setdefault(spec, {}),
        (heads, dtype, cache.dtype, cache.shape, cache.stride()),
    )
    layer = known.get(form) or known.setdefault(form, _Layer(spec, heads, dtype, cache))
    query = _checked(query, dtype, tokens, heads, spec.key_size)
    result = _checked(output, dtype, tokens, heads, spec.value_size).contiguous()
    shared = step.address, layer.array.data_ptr(), cache.data_ptr()
    if key is not None:
        key = _checked(key, dtype, tokens, cache.shape[1], spec.key_size)
        value = key if spec.latent else _checked(value, dtype, *key.shape[:2], spec.value_size)
        strides = *key.stride()[:2], *value.stride()[:2]
        threads = threads_for(key.numel(), 8192)
        layer.store(threads, *shared, key.data_ptr(), value.data_ptr(), *strides)

    threads = torch.get_num_threads()
    pointers = (query, result, layer.slopes, layer.sinks)
    arguments = (
        *(*shared, *map(Tensor.data_ptr, pointers), workspace(4 * threads * layer.scratch_size)),
        *(*query.stride()[:2], layer.scratch_size, spec.scale, spec.soft_cap or 0.0),
    )
    layer.short(threads, *arguments)
    if not _is_short(layer.fields, tokens):
        layer.long(threads, *arguments)
    if step.tokens < tokens:
        result[step.tokens :] = 0
    if result is not output:
        output.copy_(result)
