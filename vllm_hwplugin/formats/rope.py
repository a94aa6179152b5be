"""RoPE settings in one vocabulary, Transformers', whichever file they came from."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from transformers import LlamaConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from vllm_hwplugin.errors import BadInput, Unsupported

ALL_LAYERS = "all"
FULL_LAYERS = "full_attention"
SLIDING_LAYERS = "sliding_attention"
ORIGINAL_LENGTH = "original_max_position_embeddings"
MAX_HEAD_SIZE = 2**16

# Relative. Float32 powers and factors differ by a few parts in ten million.
TOLERANCE = 1e-5

_YARN_DETAILS = ("attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")
# For each type, the keys it needs and the keys it may have.
SCALING_KEYS: dict[str, tuple[tuple[str, ...], tuple[str, ...]]] = {
    "default": ((), ()),
    "linear": (("factor",), ()),
    "dynamic": (("factor",), ()),
    "proportional": ((), ("factor", "partial_rotary_factor")),
    "yarn": (("factor", ORIGINAL_LENGTH), (*_YARN_DETAILS, "truncate")),
    "llama3": (("factor", "low_freq_factor", "high_freq_factor", ORIGINAL_LENGTH), ()),
    "longrope": (("short_factor", "long_factor", ORIGINAL_LENGTH), ("factor", "attention_factor")),
}


def positive(value: Any, key: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
        raise BadInput(f"{key} must be a positive number, not {value!r}")
    return float(value)


def count(value: Any, key: str) -> int:
    """A positive whole number, which JSON may spell 4096, 4096.0 or 4.096e3."""
    if not positive(value, key).is_integer():
        raise BadInput(f"{key} must be a whole number, not {value!r}")
    return int(value)


def read_sections(value: Any, key: str) -> tuple[int, ...]:
    """M-RoPE's pairs per axis, without the zeros that pad the list."""
    if not isinstance(value, list | tuple):
        raise BadInput(f"{key} must be a list of whole numbers, not {value!r}")
    sections = [0 if pairs == 0 else count(pairs, key) for pairs in value]
    return tuple(np.trim_zeros(sections, "b"))


def read_scaling_value(name: str, value: Any, key: str) -> Any:
    """The value of the scaling setting `name`, which the file calls `key`."""
    if name in ("short_factor", "long_factor"):
        if not isinstance(value, list):
            raise BadInput(f"{key} must be a list of numbers, not {value!r}")
        return [positive(divisor, key) for divisor in value]
    if name == "truncate":
        return bool(value)
    if name.startswith("mscale") and value == 0:
        return 0.0
    return count(value, key) if name == ORIGINAL_LENGTH else positive(value, key)


@dataclass(frozen=True)
class Rope:
    """How one type of layer rotates."""

    head_size: int
    rotary_dim: int
    theta: float
    max_position: int
    rope_type: str = "default"
    scaling: dict[str, Any] = field(default_factory=dict)
    sections: tuple[int, ...] = ()
    interleaved: bool = False

    def __post_init__(self) -> None:
        if max(self.head_size, self.rotary_dim) > MAX_HEAD_SIZE:
            raise BadInput(f"heads of more than {MAX_HEAD_SIZE} channels are not plausible")
        if self.rotary_dim < 2 or self.rotary_dim % 2:
            raise BadInput(f"{self.rotary_dim} rotated channels do not form pairs")
        if self.rope_type == "yarn" and self.theta == 1:
            raise BadInput("YaRN is not defined for a theta of 1")
        for name in ("short_factor", "long_factor"):
            if name in self.scaling and len(self.scaling[name]) != self.rotary_dim // 2:
                raise BadInput(
                    f"{len(self.scaling[name])} frequency factors are given "
                    f"for {self.rotary_dim // 2} rotated pairs"
                )

    @property
    def parameters(self) -> dict[str, Any]:
        """Theta and scaling as Transformers' `rope_parameters`."""
        return {"rope_type": self.rope_type, "rope_theta": self.theta, **self.scaling}

    @property
    def context_limit(self) -> int:
        """The longest context that these settings are meant for."""
        if self.rope_type in ("linear", "dynamic"):
            return int(self.max_position * self.scaling["factor"])
        if self.rope_type == "yarn":
            stretched = int(self.scaling[ORIGINAL_LENGTH] * self.scaling["factor"])
            return max(self.max_position, stretched)
        return self.max_position

    def rotation(self, context: int) -> tuple[np.ndarray, float]:
        """Radians per position for each pair, and the multiplier of cos and sin."""
        parameters = self.parameters
        if self.rope_type == "default":  # Transformers has no shared function for it.
            parameters |= {"rope_type": "linear", "factor": 1.0}
        config = LlamaConfig(head_dim=self.rotary_dim, max_position_embeddings=self.max_position)
        config.rope_parameters = parameters
        compute = ROPE_INIT_FUNCTIONS[parameters["rope_type"]]
        frequencies, magnitude = compute(config, seq_len=context)
        return frequencies.double().numpy(), float(magnitude)


def same_frequencies(first: np.ndarray, second: np.ndarray) -> bool:
    # GGUF marks a pair that does not turn with a divisor of 1e30, hence the absolute term.
    return first.shape == second.shape and np.allclose(first, second, TOLERANCE, 1e-25)


def same_value(first: Any, second: Any) -> bool:
    """Whether two settings are equal but for float32 rounding."""
    if isinstance(first, list) and isinstance(second, list):
        return len(first) == len(second) and all(map(same_value, first, second))
    if isinstance(first, int | float) and isinstance(second, int | float):
        return math.isclose(first, second, rel_tol=TOLERANCE / 10)
    return bool(first == second)


def cannot_state(rope: Rope, format_name: str) -> Unsupported:
    return Unsupported(f"no {format_name} key is known for the model's {rope.rope_type} scaling")


@dataclass
class Statement:
    """What a file says about RoPE."""

    ropes: dict[str, Rope]  # by layer type
    context: int
    spell: Callable[[Rope, str], dict[str, Any]]  # this file's keys for a rope and a layer type
    findings: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
