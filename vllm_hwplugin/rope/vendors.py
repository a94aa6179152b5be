"""Which classes we take over when vllm-gaudi or vllm-ascend owns the platform."""

import importlib
from typing import Any

from vllm.logger import init_logger
from vllm.model_executor.custom_op import op_registry_oot

from hwplugin_ops.rope.choice import forced_backend
from vllm_hwplugin import patches
from vllm_hwplugin.rope import registry
from vllm_hwplugin.rope.prepared import Runner

logger = init_logger(f"vllm.{__name__}")

# These differ from plain RoPE in their table alone, and no vendor code looks inside them.
TABLE_ONLY = (
    "LinearScalingRotaryEmbedding",
    "NTKScalingRotaryEmbedding",
    "DynamicNTKScalingRotaryEmbedding",
    "DynamicNTKAlphaRotaryEmbedding",
    "Llama3RotaryEmbedding",
    "Gemma4RotaryEmbedding",
)
PLAIN_AND_YARN = ("RotaryEmbedding", "YaRNScalingRotaryEmbedding")
UNDER_GAUDI = (*TABLE_ONLY, *PLAIN_AND_YARN, "DeepseekScalingRotaryEmbedding", "MRotaryEmbedding")


def join_gaudi() -> None:
    # Its classes register on import and assert that their names are free, so they go first.
    importlib.import_module("vllm_gaudi.ops.hpu_rotary_embedding")
    registry.install(UNDER_GAUDI, displace=True)
    Runner.prepares_each_step = True


def join_ascend() -> None:
    patches.after_ascend_registers(_take_over_from_ascend)


def _take_over_from_ascend(vllm_config: Any) -> None:
    from vllm_ascend.utils import is_310p

    if is_310p():
        logger.info("RoPE stays with vllm-ascend on the 310P.")
        return
    registry.install(TABLE_ONLY)
    Runner.expects_in_place = True

    # Its fusion of QK-norm and RoPE needs its own kernel, so these two are ours only on request.
    # With a draft model it also gathers positions across ranks, which we do not.
    has_draft = getattr(vllm_config, "speculative_config", None) is not None
    if forced_backend() is None or has_draft:
        return
    for name in PLAIN_AND_YARN:
        ours, theirs = registry.OVERRIDES[name], op_registry_oot[name]
        if not issubclass(theirs, ours):
            # Its constructor must run: it fills tables that its attention reads.
            op_registry_oot[name] = type(ours.__name__, (ours, theirs), {})
