"""The operators on packed weights."""

import math
from collections.abc import Callable
from functools import cache

import torch
from einops import rearrange
from torch import Tensor

from ..native import Launch, target, threads_for, torch_op, workspace
from ..native.rows import FLOATS, as_rows
from ..native.tile import PANEL
from . import floats, quantized
from .packing import FLOAT_KINDS, QUANTIZED_BITS, PackedWeight, features_together
from .panels import STREAMS

# The tokens that share one pass over the weights: as many as fit the inner caches.
_GROUP_WORDS, _LEAST_GROUP = 96 << 10, 48
# Summing in runs also keeps the rounding error of long rows as small as that of a BLAS.
_LONG_RUN = 1024
# From here on, AMX and Arm's bfloat16 repay a temporary copy of the weights in oneDNN's order.
_HAS_MATRIX_UNIT = target.has("amx-bf16") or target.has("bf16")
ONEDNN_TOKENS = (
    64 if _HAS_MATRIX_UNIT and torch.ops.mkldnn._is_mkldnn_bf16_supported() else math.inf
)
_ONEDNN_BYTES = 8 << 20


def linear(x: Tensor, weight: PackedWeight, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias` for `x` `[..., in_features]`, summed in float32, in `x`'s dtype."""
    return packed_linear(x, weight.data, bias, weight.kind, weight.out_features, weight.in_features)


def rows(weight: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """`weight[ids]`, as an embedding needs it. An id outside the matrix gives a row of NaN."""
    return packed_rows(
        ids, weight.data, dtype, weight.kind, weight.out_features, weight.in_features
    )


@cache
def _product(kind: str, dtype: torch.dtype) -> tuple[Launch, Callable[[int], int], int]:
    """The kernel, the size of its input rows, and the features in a kilobyte of one panel."""
    if dtype not in FLOATS:
        raise ValueError(f"needs float32, float16 or bfloat16 input, got {dtype}")
    if FLOAT_KINDS.get(kind, dtype) != dtype:
        raise ValueError(f"{kind} weights need {FLOAT_KINDS[kind]} input, got {dtype}")
    stored, bits = torch.int32, QUANTIZED_BITS.get(kind, 8 * dtype.itemsize)
    if kind in QUANTIZED_BITS:
        kernel, row_size = quantized.product, quantized.row_size
    elif features_together(kind) == 2:
        kernel, row_size = floats.paired_product, floats.paired_row_size
    else:
        kernel, row_size, stored = floats.product, floats.row_size, dtype
    launch = kernel.specialize(dtype, stored, dtype, dtype, torch.float32, bits)
    return launch, row_size, 8192 // (PANEL * bits)


@torch_op(fake=lambda x, data, bias, kind, width, depth: x.new_empty((*x.shape[:-1], width)))
def packed_linear(
    x: Tensor, data: Tensor, bias: Tensor | None, kind: str, out_features: int, in_features: int
) -> Tensor:
    if x.shape[-1] != in_features:
        raise ValueError(f"needs {in_features} input features, got shape {list(x.shape)}")
    if bias is not None:
        if bias.shape != (out_features,):
            raise ValueError(f"needs a bias of {out_features}, got shape {list(bias.shape)}")
        bias = bias.to(x.dtype).contiguous()
    launch, row_size, kilobyte_run = _product(kind, x.dtype)
    x, tokens, x_stride = as_rows(x)
    out = x.new_empty((*x.shape[:-1], out_features))
    if tokens >= ONEDNN_TOKENS and kind == "BF16":
        _through_onednn(x.reshape(tokens, -1), data, bias, out.view(tokens, -1))
    elif tokens:
        stride = row_size(in_features)
        groups = -(-tokens // max(_GROUP_WORDS // stride, _LEAST_GROUP))
        group = min(tokens, -(-tokens // (24 * groups)) * 24)
        # Few tokens are bound by memory, which is fastest when streams alternate by the kilobyte.
        run = _LONG_RUN if tokens > 6 or STREAMS == 1 else kilobyte_run * min(tokens, 2)
        threads = threads_for(tokens * in_features * out_features, 1 << 15)
        launch(
            threads,
            x.data_ptr(),
            data.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            out.data_ptr(),
            workspace(4 * threads * group * (stride + STREAMS * PANEL)),
            bias is not None,
            *(tokens, x_stride, in_features, out_features, group, stride, run),
        )
    return out


def _through_onednn(x: Tensor, data: Tensor, bias: Tensor | None, out: Tensor) -> None:
    depth, together = x.shape[1], features_together("BF16")
    panels = data.view(x.dtype).view(-1, -(-depth // together), PANEL, together)
    step = max(1, _ONEDNN_BYTES // panels[0].nbytes)
    for first in range(0, len(panels), step):
        columns = slice(first * PANEL, (first + step) * PANEL)
        to = out[:, columns]
        weights = rearrange(panels[first : first + step], "p k column n -> (k n) (p column)")
        weights = weights[:depth, : to.shape[1]]
        to.copy_(x @ weights if bias is None else torch.addmm(bias[columns], x, weights))


@torch_op(
    fake=lambda ids, data, dtype, kind, width, depth: ids.new_empty(
        (*ids.shape, depth), dtype=dtype
    )
)
def packed_rows(
    ids: Tensor, data: Tensor, dtype: torch.dtype, kind: str, out_features: int, in_features: int
) -> Tensor:
    if ids.dtype not in (torch.int32, torch.int64) or not ids.is_cpu or dtype not in FLOATS:
        raise ValueError(
            f"needs integer ids on the CPU and a float dtype, got {ids.dtype}, {dtype}"
        )
    if kind in FLOAT_KINDS:
        launch = floats.gather.specialize(
            ids.dtype, FLOAT_KINDS[kind], dtype, features_together(kind)
        )
    else:
        launch = quantized.gather.specialize(ids.dtype, torch.int32, dtype, QUANTIZED_BITS[kind])
    ids = ids.contiguous()
    out = ids.new_empty((*ids.shape, in_features), dtype=dtype)
    pointers = ids.data_ptr(), data.data_ptr(), out.data_ptr()
    launch(threads_for(out.numel(), 8192), *pointers, ids.numel(), in_features, out_features)
    return out
