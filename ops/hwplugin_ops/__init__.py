"""Kernels for RoPE, attention, products and small layers. They need torch, but not vLLM."""
