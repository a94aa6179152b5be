from .rotary import RotaryPosEmbeddingMode, apply_rotary_pos_emb
from .sdpa import FusedSDPA

__all__ = ["FusedSDPA", "RotaryPosEmbeddingMode", "apply_rotary_pos_emb"]
