"""Readers for the files that describe a model: config.json, GGUF and Genie configs."""
