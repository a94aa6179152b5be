"""A mock of how vllm-ascend registers: once, from its worker, asserting that its names are free."""

from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers import rotary_embedding
from vllm.model_executor.layers.rotary_embedding.common import ApplyRotaryEmb

chip = "A2"
registered = False
# Its constructors leave their tables here for its attention to read.
tables = []


def is_310p():
    return chip == "310P"


def _subclass(stock):
    class Ascend(stock):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            tables.extend(self.buffers())

    return Ascend


def register_ascend_customop(vllm_config=None):
    global registered
    if registered:
        return
    registered = True
    for stock in (
        rotary_embedding.RotaryEmbedding,
        rotary_embedding.YaRNScalingRotaryEmbedding,
        rotary_embedding.DeepseekScalingRotaryEmbedding,
        rotary_embedding.MRotaryEmbedding,
        ApplyRotaryEmb,
    ):
        CustomOp.register_oot(_subclass(stock), name=stock.__name__)
