"""A mock of how vllm-gaudi registers: on import, and asserting that its names are free."""

from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import rotary_embedding

for name in (
    "RotaryEmbedding",
    "YaRNScalingRotaryEmbedding",
    "DeepseekScalingRotaryEmbedding",
    "MRotaryEmbedding",
    "LinearScalingRotaryEmbedding",
    "DynamicNTKScalingRotaryEmbedding",
    "Llama3RotaryEmbedding",
    "Phi3LongRoPEScaledRotaryEmbedding",
    "Llama4VisionRotaryEmbedding",
):
    CustomOp.register_oot(type(f"HPU{name}", (getattr(rotary_embedding, name),), {}), name=name)
