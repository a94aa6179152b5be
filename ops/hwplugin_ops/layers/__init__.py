"""The small layers between a transformer's products, each as one pass on the CPU."""

from .activation import gated_activation
from .norm import add_rms_norm, rms_norm

__all__ = ["add_rms_norm", "gated_activation", "rms_norm"]
