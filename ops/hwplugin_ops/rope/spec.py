"""What a RoPE variant says about itself: which table rows and which channels it uses."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class RopeSpec:
    """The rows and channels of one rotation.

    The table has vLLM's layout: one row for each position, `rotary_dim // 2` cosines followed by
    as many sines. To start at another row, as in LongRoPE's joined table, pass a slice.
    """

    head_size: int
    rotary_dim: int
    # True pairs channel i with i + rotary_dim / 2. False (GPT-J) pairs neighbours.
    is_neox_style: bool = True
    # Rotate the last `rotary_dim` channels of a head instead of the first.
    trailing: bool = False
    # Rotate by the negative angle.
    inverse: bool = False
    # MRoPE: for each frequency, the row of `positions` that it follows.
    axes: tuple[int, ...] | None = None
    # True: position -p rotates backwards by p. False: a negative position is padding.
    signed_positions: bool = False
    # Gemma 4: all later pairs have the angle 0 in every row, so a kernel may skip them.
    turning_pairs: int | None = None

    def __post_init__(self) -> None:
        if self.rotary_dim % 2 or not 0 < self.rotary_dim <= self.head_size:
            raise ValueError(
                "the rotary width must be even, positive and at most the head size: "
                f"got rotary_dim {self.rotary_dim} and head_size {self.head_size}"
            )
        if self.axes is not None and (len(self.axes) != self.rotary_dim // 2 or min(self.axes) < 0):
            raise ValueError(
                f"MRoPE needs an axis of 0 or more for each of {self.rotary_dim // 2} frequencies, "
                f"got {len(self.axes)}: {self.axes}"
            )

    @property
    def first_channel(self) -> int:
        return self.head_size - self.rotary_dim if self.trailing else 0

    @property
    def first_other_channel(self) -> int:
        """Where the channels start that do not turn."""
        return 0 if self.trailing else self.rotary_dim

    @property
    def num_axes(self) -> int:
        """Rows of multi-axis positions: time, height, width, and any further axis in use."""
        return 1 if self.axes is None else max(3, max(self.axes) + 1)


def sectioned_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Qwen2-VL: a run of frequencies for each axis, `TTT HH WW`."""
    return tuple(axis for axis, length in enumerate(sections) for _ in range(length))


def interleaved_axes(sections: Sequence[int]) -> tuple[int, ...]:
    """Qwen3-VL: the axes take turns until height and width have their share, `THW THW T`."""
    count = len(sections)
    return tuple(
        frequency % count if frequency < count * sections[frequency % count] else 0
        for frequency in range(sum(sections))
    )


def spatial_first_axes(spatial: int, temporal: int) -> tuple[int, ...]:
    """Bailing and Ernie: `spatial` frequencies alternate, then time follows, `HW HW TTT`."""
    return tuple(1 + frequency % 2 for frequency in range(spatial)) + (0,) * temporal
