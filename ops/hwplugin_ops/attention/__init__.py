"""Attention over a paged KV cache. `reference.attend` defines it; `cpu.attend` is its twin."""

from collections.abc import Callable

from hwplugin_ops.attention import reference
from hwplugin_ops.attention.batch import SCALE_BYTES, AttentionSpec, Buckets, PagedBatch, round_up

__all__ = ["SCALE_BYTES", "AttentionSpec", "Buckets", "PagedBatch", "kernel_for", "round_up"]


def kernel_for(device_type: str) -> Callable[..., None]:
    if device_type != "cpu":
        return reference.attend
    from hwplugin_ops.attention import cpu  # imports numba

    return cpu.attend
