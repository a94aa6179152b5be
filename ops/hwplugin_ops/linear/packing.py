"""How weights lie in memory: in panels of `PANEL` output features, each read front to back.

A panel of floats is `[in_features / n, PANEL, n]`, where `n` is `features_together`.

A quantised panel has, for each 32 input features, `PANEL` float16 scales and then rows of `PANEL`
32-bit words. The lower half of a word holds weights of even input features and the upper half of
odd ones, unsigned, first in the lowest bits.
"""

import contextlib
import mmap
import threading
from collections.abc import Callable
from dataclasses import dataclass

import torch
from einops import rearrange
from torch import Tensor

from ..native.tile import MULTIPLIES_BFLOAT16, PANEL

FLOAT_KINDS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
QUANTIZED_BITS = {"Q4_0": 4, "Q8_0": 8}
BLOCK = 32
"""The number of input features that share a scale."""

_ARENA_BYTES = 64 << 20
_ROWS_AT_ONCE = 64 * PANEL


@dataclass(frozen=True, eq=False)
class PackedWeight:
    """A matrix `[out_features, in_features]`, laid out for this machine. `kind` is ggml's name."""

    data: Tensor
    kind: str
    out_features: int
    in_features: int

    @property
    def nbytes(self) -> int:
        return self.data.nbytes


class _Arena:
    """Hands out memory in huge pages: decoding reads every weight once, and outruns the TLB."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._memory: mmap.mmap | None = None
        self._used = 0

    def take(self, size: int) -> Tensor:
        with self._lock:
            if self._memory is None or self._used + size > len(self._memory):
                self._memory = mmap.mmap(-1, max(size, _ARENA_BYTES), flags=mmap.MAP_PRIVATE)
                self._used = 0
                with contextlib.suppress(OSError):  # A kernel without transparent huge pages.
                    self._memory.madvise(mmap.MADV_HUGEPAGE)
            offset, self._used = self._used, self._used + -(-size // 64) * 64
            return torch.frombuffer(self._memory, dtype=torch.uint8, count=size, offset=offset)


_arena = _Arena()


def features_together(kind: str) -> int:
    """The input features of a float kind that one instruction multiplies."""
    return 2 if kind == "BF16" and MULTIPLIES_BFLOAT16 else 1


def pack(weight: Tensor) -> PackedWeight:
    """Pack a float32, float16 or bfloat16 matrix `[out_features, in_features]`."""
    kinds = [kind for kind, dtype in FLOAT_KINDS.items() if dtype == weight.dtype]
    if not kinds or weight.ndim != 2 or not weight.numel():
        raise ValueError(f"needs a float matrix, got {weight.dtype} of shape {list(weight.shape)}")
    rows, together = weight.detach(), features_together(kinds[0])
    if rows.shape[1] % together:
        rows = torch.nn.functional.pad(rows, (0, 1))
    data = _in_panels(rows, lambda panels: panels.unflatten(2, (-1, together)).transpose(1, 2))
    return PackedWeight(data, kinds[0], weight.shape[0], weight.shape[1])


def pack_gguf(blocks: Tensor, kind: str) -> PackedWeight:
    """Pack ggml's Q4_0 or Q8_0 blocks, uint8 `[out_features, bytes per row]`, at the same size."""
    if kind not in QUANTIZED_BITS:
        raise ValueError(f"cannot pack {kind}; the quantised kinds are {', '.join(QUANTIZED_BITS)}")
    bits = QUANTIZED_BITS[kind]
    size = 2 + BLOCK * bits // 8
    is_matrix = blocks.dtype == torch.uint8 and blocks.ndim == 2 and blocks.numel()
    if not is_matrix or blocks.shape[1] % size:
        raise ValueError(
            f"{kind} needs uint8 rows of whole {size}-byte blocks, "
            f"got {blocks.dtype} of shape {list(blocks.shape)}"
        )
    data = _in_panels(blocks, lambda panels: _arrange_blocks(panels.unflatten(2, (-1, size)), bits))
    return PackedWeight(data, kind, blocks.shape[0], blocks.shape[1] // size * BLOCK)


def _in_panels(rows: Tensor, arrange: Callable[[Tensor], Tensor]) -> Tensor:
    """Arrange `[panels, PANEL, row]` piece by piece, so that temporaries stay small."""
    padded = -(-len(rows) // PANEL) * PANEL
    data = _arena.take(padded * rows[0].nbytes)
    places = data.view(rows.dtype).view(padded, -1).split(_ROWS_AT_ONCE)
    for piece, place in zip(rows.split(_ROWS_AT_ONCE), places, strict=True):
        if len(piece) < len(place):
            piece = torch.nn.functional.pad(piece, (0, 0, 0, len(place) - len(piece)))
        arranged = arrange(piece.unflatten(0, (-1, PANEL)))
        place.view(arranged.shape).copy_(arranged)
    return data


def _arrange_blocks(blocks: Tensor, bits: int) -> Tensor:
    scales, codes = blocks[..., :2], blocks[..., 2:]
    if bits == 4:
        # ggml has features 0 to 15 in the lower nibbles. Ours pair feature i with i + 2.
        codes = torch.cat([codes & 15, codes >> 4], dim=-1).unflatten(-1, (-1, 2, 2))
        codes = (codes[..., 0, :] | codes[..., 1, :] << 4).flatten(-2)
    else:
        codes = codes ^ 128
    words = rearrange(codes, "p row b (word byte half) -> p b (word row half byte)", byte=2, half=2)
    return torch.cat([rearrange(scales, "p row b byte -> p b (row byte)"), words], dim=-1)
