"""The RoPE benchmark behind `vllm-hwplugin bench` and `make bench`."""
