"""Matrix products on the CPU with weights that are packed once: floats, Q4_0 and Q8_0."""

from .packing import PackedWeight, pack, pack_gguf
from .product import linear, rows

__all__ = ["PackedWeight", "linear", "pack", "pack_gguf", "rows"]
