"""Cuts a ragged batch into dense passes of a few fixed shapes.

A row of a pass is one decoding sequence, or one tile of a longer query, with the blocks that
its queries can see. All the work here is on the host, once per step.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from hwplugin_ops.attention.batch import AttentionSpec, Buckets, PagedBatch, round_up

TILE = 64
# By queries per row: how many keys a pass may gather, unless one row alone needs more.
MOST_KEYS = {1: 1 << 17, TILE: 1 << 14}


@dataclass(frozen=True)
class Pass:
    tokens: torch.Tensor  # [rows * queries]: the token that each query is
    results: torch.Tensor  # the same, but padding points one past the last token
    blocks: torch.Tensor  # [rows, blocks]
    distance: torch.Tensor  # [rows, 1, queries, keys]: the key's position less the query's
    hidden: torch.Tensor  # the same shape: whether the key is out of the query's sight


def _row_counts(queries: int, context: int, buckets: Buckets) -> tuple[int, ...]:
    fitting = [rows for rows in buckets.sequences if rows * context <= MOST_KEYS[queries]]
    return tuple(fitting) or (1,)


def pass_shapes(buckets: Buckets) -> Iterator[tuple[int, int, int]]:
    """Every (rows, queries, context) that a pass can have."""
    for queries in MOST_KEYS:
        for context in buckets.context:
            for rows in _row_counts(queries, context, buckets):
                yield rows, queries, context


def plan(
    spec: AttentionSpec, batch: PagedBatch, tokens: int, block_size: int, device: torch.device
) -> list[Pass]:
    lengths = np.diff(batch.query_start)
    buckets = batch.buckets or Buckets(
        (tokens,), tuple(range(1, len(lengths) + 1)), (int(batch.seq_lens.max()) + block_size,)
    )
    passes = []
    for queries, chosen in ((1, lengths == 1), (TILE, lengths > 1)):
        tiles = np.where(chosen, -(-lengths // queries), 0)
        sequence = np.repeat(np.arange(len(lengths)), tiles)
        tile = np.arange(len(sequence)) - (np.cumsum(tiles) - tiles)[sequence]
        offset = tile[:, None] * queries + np.arange(queries)
        length, seq_len = lengths[sequence, None], batch.seq_lens[sequence, None]
        is_real = offset < length
        offset = np.minimum(offset, length - 1)  # a tile's padding repeats its last query
        token = batch.query_start[sequence, None] + offset
        position = seq_len - length + offset

        reach = spec.window - 1 if spec.window else seq_len
        first = np.maximum(position - reach, 0)
        last = position if spec.causal else np.minimum(position + reach, seq_len - 1)
        first_block, last_block = first[:, :1] // block_size, last[:, -1:] // block_size
        needed = (last_block - first_block + 1)[:, 0] * block_size

        waiting = np.argsort(-needed, kind="stable")
        while len(waiting):
            context = round_up(min(needed[waiting[0]], buckets.context[-1]), buckets.context)
            counts = _row_counts(queries, context, buckets)
            rows, waiting = waiting[: counts[-1]], waiting[counts[-1] :]
            real_rows = len(rows)
            rows = np.resize(rows, round_up(real_rows, counts))
            results = np.where(is_real[rows], token[rows], tokens)
            results[real_rows:] = tokens
            columns = first_block[rows] + np.arange(-(-context // block_size))
            blocks = batch.block_table[sequence[rows, None], np.minimum(columns, last_block[rows])]
            bounds = np.stack([position, first, last])[:, rows] - first_block[rows] * block_size
            passes.append(_on_device(token[rows], results, blocks, bounds, block_size, device))
    return passes


def empty_pass(
    shape: tuple[int, int, int], tokens: int, block_size: int, device: torch.device
) -> Pass:
    """A pass of padding alone, to make the device compile that shape."""
    rows, queries, context = shape
    zeros = np.zeros((3, rows, queries), dtype=np.int64)
    blocks = np.zeros((rows, -(-context // block_size)))
    return _on_device(zeros[0], zeros[0] + tokens, blocks, zeros, block_size, device)


def _on_device(
    tokens: np.ndarray,
    results: np.ndarray,
    blocks: np.ndarray,
    bounds: np.ndarray,
    block_size: int,
    device: torch.device,
) -> Pass:
    def send(array: np.ndarray, dtype: type = np.int32) -> torch.Tensor:
        return torch.from_numpy(array.astype(dtype)).to(device)

    position, first, last = send(bounds[:, :, None, :, None])
    keys = send(np.arange(blocks.shape[1] * block_size))
    hidden = (keys < first) | (keys > last)
    return Pass(
        send(tokens.ravel()), send(results.ravel(), np.int64), send(blocks), keys - position, hidden
    )
