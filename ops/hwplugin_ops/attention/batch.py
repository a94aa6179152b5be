"""What an attention call is given: a layer's settings, and where a step's tokens are."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

SCALE_BYTES = 8  # an int8 entry ends with two float32 scales, the key's and the value's


@dataclass(frozen=True, eq=False)
class AttentionSpec:
    """One layer's attention.

    Its cache is `[blocks, kv_heads, block_size, entry]`, strided in any way but with contiguous
    entries. An entry is a key, then a value. In an int8 cache two float32 scales follow, and a
    number is its int8 times its scale, where the scale is max(|key or value|) / 127.

    The score of the query at position p for the key at position j is, in this order:
    `scale * q.k`, then `soft_cap * tanh(score / soft_cap)`, then `- alibi_slope * |p - j|`.
    """

    key_size: int
    value_size: int
    scale: float
    causal: bool = True
    window: int | None = None  # a query sees the keys with |p - j| < window
    soft_cap: float | None = None
    alibi_slopes: torch.Tensor | None = None  # float32 [heads]
    sinks: torch.Tensor | None = None  # float32 [heads]: one more score, whose value is zero
    latent: bool = False  # MLA: an entry holds a key alone, and the value is how the key starts


@dataclass(frozen=True)
class Buckets:
    """The sizes that an accelerator may see. Each tuple ascends."""

    tokens: tuple[int, ...]
    sequences: tuple[int, ...]
    context: tuple[int, ...]


def round_up(size: int, buckets: tuple[int, ...]) -> int:
    return next(bucket for bucket in buckets if bucket >= size)


@dataclass
class PagedBatch:
    """One step's sequences, as host arrays. All layers that share a block table share it.

    Sequence s has the tokens `query_start[s]:query_start[s + 1]`, which are the last of its
    `seq_lens[s]` positions. Position j lies at `cache[block_table[s, j // block_size], :,
    j % block_size]`. Block 0 belongs to no sequence. Entries of the table that no query's
    window reaches may be 0. Tokens past `query_start[-1]` are padding.
    """

    query_start: np.ndarray  # int32 [sequences + 1]
    seq_lens: np.ndarray  # int32 [sequences]
    block_table: np.ndarray  # int32 [sequences, blocks]; rows may be strided
    slots: np.ndarray  # int64 [real tokens]: block * block_size + offset, or -1 for none
    buckets: Buckets | None = None  # None: shapes need not be static
    # What a back end derives from the above, so that only a step's first layer pays for it.
    derived: dict[Any, Any] = field(default_factory=dict)
