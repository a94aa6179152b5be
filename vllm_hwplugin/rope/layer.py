"""The one implementation behind every rope class that takes positions."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from hwplugin_ops.rope import Rope, RopeSpec, interleaved_axes, sectioned_axes
from vllm_hwplugin.rope.override import Override, may_overwrite
from vllm_hwplugin.rope.prepared import Runner, runner_vouches_for, versions
from vllm_hwplugin.rope.request import current_request
from vllm_hwplugin.rope.tables import build_table

Rotated = tuple[Tensor, Tensor | None]


def axes_from(settings: Mapping[str, Any]) -> tuple[int, ...] | None:
    """The layout that `mrope_section` and `mrope_interleaved` describe, if any."""
    sections = settings.get("mrope_section")
    if not sections:
        return None
    return (interleaved_axes if settings.get("mrope_interleaved") else sectioned_axes)(sections)


def shifted(positions: Tensor, offsets: Tensor | None) -> Tensor:
    if offsets is None:
        return positions
    if offsets.numel() == positions.numel():
        offsets = offsets.reshape(positions.shape)
    return positions + offsets


class PositionRope(Override):
    """Goes before one of vLLM's classes. A variant overrides the first group of members."""

    trailing = False
    signed_positions = False

    def angles(self, positions: Tensor) -> Tensor:
        """From float32 positions `[n, 1]` to angles `[n, rotary_dim / 2]`."""
        return positions * self._compute_inv_freq(self.base)

    def magnitude(self) -> float:
        return 1.0

    def whole_rows(self) -> int:
        """The length of stock vLLM's table."""
        return self.max_position_embeddings

    def table_dtype(self) -> torch.dtype:
        # FlashInfer's fused kernels read the table themselves, in float32.
        return torch.float32 if getattr(self, "use_flashinfer", False) else self.dtype

    def frequency_axes(self) -> tuple[int, ...] | None:
        # vLLM drops the sections of MRoPE when it comes with linear, NTK or Llama 3 scaling.
        return axes_from(current_request().parameters)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rope = Rope(
            RopeSpec(
                self.head_size,
                self.rotary_dim,
                self.is_neox_style,
                trailing=self.trailing,
                axes=self.frequency_axes(),
                signed_positions=self.signed_positions,
                # Gemma 4's table is as wide as the head, and padded with the angle 0.
                turning_pairs=getattr(self, "rope_angles", None),
            )
        )
        # `attach` clears this if the kernel looks up its own rows, which then costs nothing.
        self.shares_rows = True
        self._prepared_for: tuple[Any, ...] = (None, None, None)

    def _compute_cos_sin_cache(self) -> Tensor:
        RopeSpec(self.head_size, self.rotary_dim)  # Refuses an odd width by name.
        rows = current_request().coverage.rows(self.whole_rows())
        return build_table(self.angles, rows, self.rotary_dim, self.magnitude(), self.table_dtype())

    def forward_oot(
        self,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None = None,
        offsets: Tensor | None = None,
    ) -> Rotated:
        if offsets is None and may_overwrite(query, key):
            # The usual call on a CPU. `_buffers` saves a microsecond of `Module.__getattr__`.
            return self.rope.apply_(positions, self._buffers["cos_sin_cache"], query, key)
        return self.rotate(self.rope, positions, query, key, offsets)

    def rotate(
        self,
        rope: Rope,
        positions: Tensor,
        query: Tensor,
        key: Tensor | None,
        offsets: Tensor | None,
    ) -> Rotated:
        in_place = may_overwrite(query, key)
        if not (query.is_cpu or query.is_cuda):
            in_place = Runner.expects_in_place and query is not key and query.is_contiguous()
            if self._has_rows_for(positions, offsets, query):
                apply_rows = rope.apply_rows_ if in_place else rope.apply_rows
                return apply_rows(self.cos, self.sin, query, key)
        apply = rope.apply_ if in_place else rope.apply
        return apply(shifted(positions, offsets), self.cos_sin_cache, query, key)

    def prepare_cos_sin(
        self, positions: Tensor, offsets: Tensor | None = None, recompute_cos_sin: bool = False
    ) -> None:
        """Gather a step's rows into `cos` and `sin`, each `[tokens, 1, rotary_dim]`.

        Calls with these very positions share them, unless `recompute_cos_sin` is set. Any other
        call gathers its own.
        """
        cos, sin = self.rope.gather(shifted(positions, offsets), self.cos_sin_cache)
        self.register_buffer("cos", cos, persistent=False)
        self.register_buffer("sin", sin, persistent=False)
        owner = None if recompute_cos_sin else positions
        self._prepared_for = (owner, offsets, versions(positions, offsets))
        if Runner.holders is not None:
            Runner.holders.append(self)

    def drop_cos_sin(self) -> None:
        self._buffers.pop("cos", None)
        self._buffers.pop("sin", None)
        self._prepared_for = (None, None, None)

    def _has_rows_for(self, positions: Tensor, offsets: Tensor | None, query: Tensor) -> bool:
        """Whether `cos` and `sin` are this call's. The first call of a step makes them so."""
        if not self._is_prepared_for(positions, offsets):
            if Runner.holders is None or not self.shares_rows or is_compiling():
                return False
            self.prepare_cos_sin(positions, offsets)
        # Without a query, three sequences of text were taken for the three axes of MRoPE.
        has_heads = query.dim() > 2 and query.shape[-1] == self.head_size
        return self.cos.shape[0] == prod(query.shape[: -2 if has_heads else -1])

    def _is_prepared_for(self, positions: Tensor, offsets: Tensor | None) -> bool:
        if not (hasattr(self, "cos") and hasattr(self, "sin")):
            return False
        own_positions, own_offsets, own_versions = self._prepared_for
        if positions is not own_positions or offsets is not own_offsets:
            return False
        now = versions(positions, offsets)
        return now == own_versions and (now is not None or runner_vouches_for(self))
