"""vLLM's rotary embeddings on the kernels of `hwplugin_ops`. Works with vLLM 0.23 and later."""

from vllm_hwplugin import patches
from vllm_hwplugin.rope import registry, vendors
from vllm_hwplugin.rope.prepared import step
from vllm_hwplugin.rope.registry import stock_rope
from vllm_hwplugin.rope.survey import RopeReport, attach

__all__ = ["RopeReport", "attach", "register", "step", "stock_rope"]


def register(owner: str = "hwplugin") -> None:
    """Take over vLLM's rope classes. `owner` supplies the platform; ours calls `attach` itself."""
    if owner == "vllm-gaudi":
        vendors.join_gaudi()
    elif owner == "vllm-ascend":
        vendors.join_ascend()
    else:
        registry.install(registry.OVERRIDES)
    if owner != "hwplugin":
        patches.after_model_is_built(attach)
