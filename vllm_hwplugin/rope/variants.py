"""Our class for each of vLLM's rope classes that takes positions.

A variant says how positions become angles and which channels turn. `PositionRope` does the rest.
"""

import math
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import torch
from vllm.model_executor.layers import rotary_embedding as stock
from vllm.model_executor.layers.rotary_embedding.deepseek_scaling_rope import yarn_get_mscale
from vllm.model_executor.layers.rotary_embedding.ernie45_vl_rope import Ernie4_5_VLRotaryEmbedding

from hwplugin_ops.rope import Rope, spatial_first_axes
from vllm_hwplugin.rope.layer import PositionRope, Rotated, axes_from
from vllm_hwplugin.rope.request import current_request


class HwRotaryEmbedding(PositionRope, stock.RotaryEmbedding):
    variant = "plain"


class HwLlama3RotaryEmbedding(PositionRope, stock.Llama3RotaryEmbedding):
    variant = "llama3"


class HwNTKScalingRotaryEmbedding(PositionRope, stock.NTKScalingRotaryEmbedding):
    variant = "ntk"


class HwGemma4RotaryEmbedding(PositionRope, stock.Gemma4RotaryEmbedding):
    variant = "gemma4"

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        if hasattr(self, "scaling_factor"):
            return super().angles(positions)
        # Older vLLM does not pass the factor on.
        factor = current_request().parameters.get("factor", 1.0)
        return positions * (self._compute_inv_freq(self.base) / factor)


class HwLinearScalingRotaryEmbedding(PositionRope, stock.LinearScalingRotaryEmbedding):
    variant = "linear"

    def _compute_cos_sin_cache(self) -> torch.Tensor:
        if isinstance(self.scaling_factors, int):
            self.scaling_factors: list[float] = [float(self.scaling_factors)]
        if len(self.scaling_factors) > 1:
            # One table after another, which callers choose between through `offsets`.
            return stock.LinearScalingRotaryEmbedding._compute_cos_sin_cache(self)
        self._scaling_factor_to_offset = {float(self.scaling_factors[0]): 0}
        return super()._compute_cos_sin_cache()

    def whole_rows(self) -> int:
        return math.ceil(self.max_position_embeddings * self.scaling_factors[0])

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        return super().angles(positions / self.scaling_factors[0])


class HwDynamicNTKAlphaRotaryEmbedding(PositionRope, stock.DynamicNTKAlphaRotaryEmbedding):
    variant = "ntk-alpha"

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        return positions * _stretched_frequencies(self, self.scaling_alpha)


class HwDynamicNTKScalingRotaryEmbedding(PositionRope, stock.DynamicNTKScalingRotaryEmbedding):
    variant = "dynamic-ntk"

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        """One base as far as vLLM's table goes. Past it, each position gets the base that
        Transformers uses when it generates that token."""
        fixed = max(self.max_position_embeddings, self.max_trained_positions)
        lengths = positions + 1
        return positions * torch.where(
            lengths <= fixed, self._frequencies_at(fixed), self._frequencies_at(lengths)
        )

    def _frequencies_at(self, length: int | torch.Tensor) -> torch.Tensor:
        factor = self.scaling_factor
        stretch = factor * length / self.max_trained_positions - (factor - 1)
        return _stretched_frequencies(self, stretch)


def _stretched_frequencies(layer: PositionRope, stretch: float | torch.Tensor) -> torch.Tensor:
    """NTK scaling: a base that makes the longest wavelength `stretch` times as long."""
    exponent = layer.rotary_dim / (layer.rotary_dim - 2)
    return layer._compute_inv_freq(layer.base * stretch**exponent)


class Yarn(PositionRope):
    """vLLM's YaRN, with the settings that some of its classes and releases drop."""

    def trained_length(self) -> int:
        return self.max_position_embeddings

    def whole_rows(self) -> int:
        return math.ceil(self.max_position_embeddings * self.scaling_factor)

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        truncate = current_request().parameters.get("truncate", getattr(self, "truncate", True))
        settings = {"max_position_embeddings": self.trained_length(), "truncate": truncate}
        return positions * stock.YaRNScalingRotaryEmbedding._compute_inv_freq(
            SimpleNamespace(**vars(self) | settings), self.scaling_factor
        )

    def magnitude(self) -> float:
        parameters = current_request().parameters
        if parameters.get("attention_factor") is not None:
            return float(parameters["attention_factor"])
        mscale, all_dim = parameters.get("mscale"), parameters.get("mscale_all_dim")
        if not (mscale and all_dim):
            return self.mscale
        factor = self.scaling_factor
        ratio = yarn_get_mscale(factor, mscale) / yarn_get_mscale(factor, all_dim)
        return ratio * getattr(self, "attn_factor", 1.0)


class HwYaRNScalingRotaryEmbedding(Yarn, stock.YaRNScalingRotaryEmbedding):
    variant = "yarn"


class HwDeepseekScalingRotaryEmbedding(Yarn, stock.DeepseekScalingRotaryEmbedding):
    variant = "deepseek"


class HwDeepseekV4ScalingRotaryEmbedding(Yarn, stock.DeepseekV4ScalingRotaryEmbedding):
    variant = "deepseek-v4"
    trailing = True

    def table_dtype(self) -> torch.dtype:
        return torch.float32

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.inverse_rope = Rope(replace(self.rope.spec, inverse=True))
        tail = replace(self.rope.spec, head_size=self.rotary_dim)
        self.tail_ropes = Rope(tail), Rope(replace(tail, inverse=True))

    def forward_oot(
        self,
        positions: torch.Tensor,
        query: torch.Tensor,
        key: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        inverse: bool = False,
    ) -> Rotated:
        if query.shape[-1] % self.head_size == 0:
            rope = self.inverse_rope if inverse else self.rope
            return self.rotate(rope, positions, query, key, offsets)
        # The indexer shares this layer, with smaller heads.
        start = query.shape[-1] - self.rotary_dim
        key_tail = None if key is None else key[..., start:]
        query_tail, key_tail = self.rotate(
            self.tail_ropes[inverse], positions, query[..., start:], key_tail, offsets
        )
        if key is not None and key_tail is not None:
            key = torch.cat((key[..., :start], key_tail), dim=-1)
        return torch.cat((query[..., :start], query_tail), dim=-1), key


class MRope(Yarn):
    """Three rows of positions, with or without YaRN."""

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        # vLLM enlarges the length to leave room for videos, then takes it for the trained one.
        self._trained_length = max_position_embeddings
        super().__init__(head_size, rotary_dim, max_position_embeddings, *args, **kwargs)

    def trained_length(self) -> int:
        return self._trained_length

    def whole_rows(self) -> int:
        return super().whole_rows() if self.scaling_factor else self.max_position_embeddings

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        if self.scaling_factor:
            return super().angles(positions)
        return PositionRope.angles(self, positions)

    def magnitude(self) -> float:
        return super().magnitude() if self.scaling_factor else 1.0


class HwMRotaryEmbedding(MRope, stock.MRotaryEmbedding):
    variant = "mrope"

    def frequency_axes(self) -> tuple[int, ...] | None:
        return axes_from(vars(self))


class HwErnieRotaryEmbedding(MRope, Ernie4_5_VLRotaryEmbedding):
    variant = "mrope-ernie"

    def frequency_axes(self) -> tuple[int, ...]:
        height, width, time = self.mrope_section
        return spatial_first_axes(height + width, time)


if hasattr(stock, "BailingMRotaryEmbedding"):

    class HwBailingMRotaryEmbedding(MRope, stock.BailingMRotaryEmbedding):
        variant = "mrope-bailing"
        signed_positions = True

        def frequency_axes(self) -> tuple[int, ...]:
            time, height, width = self.mrope_section
            return spatial_first_axes(height + width, time)


class HwLongRotaryEmbedding(PositionRope, stock.Phi3LongRoPEScaledRotaryEmbedding):
    """vLLM picks the short or the long factors at start-up; we build only the table it picked."""

    variant = "longrope"
    is_neox_style = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.dtype = self.long_short_cos_sin_cache.dtype
        del self.long_short_cos_sin_cache
        self.register_buffer("cos_sin_cache", super()._compute_cos_sin_cache(), persistent=False)

    def _compute_cos_sin_cache(self, *_: Any) -> torch.Tensor:
        """Leaves the two tables that vLLM's constructor asks for empty."""
        return torch.empty(0, self.rotary_dim)

    def angles(self, positions: torch.Tensor) -> torch.Tensor:
        factors = self.long_factor if self.use_long_rope else self.short_factor
        return positions * self._compute_inv_freq(factors)

    def magnitude(self) -> float:
        return self.long_mscale if self.use_long_rope else self.short_mscale

    forward = PositionRope.forward_oot
