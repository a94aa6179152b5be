"""FusedSDPA, within its documented contract."""

import torch

from tests.simulator.device import operator


@operator(
    "hpu::sdpa_fwd(Tensor q, Tensor k, Tensor v, Tensor? mask, float scale) -> Tensor",
    fake=lambda q, k, v, mask, scale: q.new_empty(*q.shape[:-1], v.shape[-1]),
)
def _attention(q, k, v, mask, scale):
    groups = q.shape[1] // k.shape[1]
    k, v = (x.float().repeat_interleave(groups, dim=1) for x in (k, v))
    scores = q.float() @ k.mT * scale
    if mask is not None:
        scores = scores + mask
    return (torch.softmax(scores, dim=-1) @ v).to(q.dtype)


class FusedSDPA:
    @staticmethod
    def apply(q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, /):
        if not q.dim() == k.dim() == v.dim() == 4:
            raise RuntimeError("FusedSDPA takes [batch, heads, sequence, size]")
        if k.shape != v.shape or q.shape[1] % k.shape[1] or q.shape[-1] != k.shape[-1]:
            raise RuntimeError(f"FusedSDPA: unconfirmed shapes {q.shape}, {k.shape}, {v.shape}")
        if not q.dtype == k.dtype == v.dtype:
            raise RuntimeError("FusedSDPA: q, k and v must share one dtype")
        if attn_mask is not None and (attn_mask.dim() != 4 or attn_mask.dtype != q.dtype):
            raise RuntimeError("FusedSDPA: the mask must be 4-D and additive, in q's dtype")
        if is_causal or dropout_p:
            raise RuntimeError("FusedSDPA: the causal mask's alignment is unconfirmed; pass a mask")
        return _attention(q, k, v, attn_mask, q.shape[-1] ** -0.5 if scale is None else scale)
