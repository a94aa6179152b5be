"""Paged attention in plain torch: the definition, and what accelerators run.

Every shape comes from the batch's buckets, and nothing here makes the host wait.
"""

import numpy as np
import torch
from einops import rearrange

from hwplugin_ops.attention.batch import SCALE_BYTES, AttentionSpec, PagedBatch
from hwplugin_ops.attention.passes import Pass, plan


def attend(
    spec: AttentionSpec,
    query: torch.Tensor,
    key: torch.Tensor | None,
    value: torch.Tensor | None,
    cache: torch.Tensor,
    batch: PagedBatch,
    output: torch.Tensor,
) -> None:
    """Store this step's keys and values in `cache`, then write each query's result to `output`.

    query `[tokens, heads, key_size]`, key `[tokens, kv_heads, key_size]`, value `[tokens,
    kv_heads, value_size]` (None if latent), output `[tokens, heads, value_size]`. With no key,
    nothing is stored. Queries see this step's keys as the cache holds them.
    """
    if key is not None:
        _store(key, value, cache, batch)
    sight = ("passes", spec.causal, spec.window)
    if sight not in batch.derived:
        batch.derived[sight] = plan(spec, batch, len(query), cache.shape[2], query.device)
    run_passes(spec, query, cache, batch.derived[sight], output)


def run_passes(
    spec: AttentionSpec,
    query: torch.Tensor,
    cache: torch.Tensor,
    passes: list[Pass],
    output: torch.Tensor,
) -> None:
    results = output.new_zeros(len(output) + 1, *output.shape[1:])  # the last row takes padding
    for one in passes:
        rows = len(one.blocks)
        queries = rearrange(query.index_select(0, one.tokens), "(r q) h d -> r h q d", r=rows)
        entries = cache.index_select(0, one.blocks.flatten())
        entries = rearrange(entries, "(r b) h n e -> r h (b n) e", r=rows)
        attended = _dense(spec, queries, *_unpack(spec, entries, query.dtype), one)
        results.index_copy_(0, one.results, rearrange(attended, "r h q d -> (r q) h d"))
    output.copy_(results[:-1])


def _store(
    key: torch.Tensor, value: torch.Tensor | None, cache: torch.Tensor, batch: PagedBatch
) -> None:
    if "places" not in batch.derived:
        slots = np.pad(batch.slots.clip(min=0), (0, len(key) - len(batch.slots)))
        places = np.stack(np.divmod(slots, cache.shape[2]))
        batch.derived["places"] = tuple(torch.from_numpy(places).to(cache.device))
    parts = [key] if value is None else [key, value]
    if cache.dtype == torch.int8:
        scales = [part.float().abs().amax(-1, keepdim=True) / 127 for part in parts]
        parts = [
            (part / scale.clamp_min(1e-30)).round().to(torch.int8)
            for part, scale in zip(parts, scales, strict=True)
        ]
        parts.append(torch.cat([scales[0], scales[-1]], dim=-1).view(torch.int8))
    entries = torch.cat(parts, dim=-1).to(cache.dtype)
    cache.transpose(1, 2).index_put_(batch.derived["places"], entries)


def _unpack(
    spec: AttentionSpec, entries: torch.Tensor, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    value_start = 0 if spec.latent else spec.key_size
    keys = entries[..., : spec.key_size]
    values = entries[..., value_start : value_start + spec.value_size]
    if entries.dtype == torch.int8:
        scales = entries[..., -SCALE_BYTES:].contiguous().view(torch.float32)
        keys, values = keys * scales[..., :1], values * scales[..., 1:]
    return keys.to(dtype), values.to(dtype)


def _dense(
    spec: AttentionSpec, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, one: Pass
) -> torch.Tensor:
    """Attention on `[rows, heads, queries or keys, size]`."""
    bias = torch.where(one.hidden, -torch.inf, 0.0)
    fusable = spec.sinks is None and spec.alibi_slopes is None and not spec.soft_cap
    if fusable and query.device.type == "hpu" and spec.key_size == spec.value_size:
        from habana_frameworks.torch.hpex.kernels import FusedSDPA

        return FusedSDPA.apply(query, key, value, bias.to(query.dtype), 0.0, False, spec.scale)

    # Heads that share a key head go side by side, so that keys are not repeated.
    rows, heads, queries, _ = query.shape
    grouped = query.reshape(rows, key.shape[1], -1, spec.key_size)
    scores = (grouped.float() @ key.float().mT).view(rows, heads, queries, -1) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
    if spec.alibi_slopes is not None:
        scores = scores - spec.alibi_slopes[:, None, None] * one.distance.abs()
    scores = scores + bias
    if spec.sinks is None:
        weights = scores.softmax(-1)
    else:
        sinks = spec.sinks[:, None, None].expand(rows, heads, queries, 1)
        weights = torch.cat([scores, sinks], dim=-1).softmax(-1)[..., :-1]
    attended = weights.reshape(*grouped.shape[:3], -1) @ value.float()
    return attended.view(rows, heads, queries, -1).to(query.dtype)
