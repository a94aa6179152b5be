"""What all our classes share: when they are switched on, and when they may write in place."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from vllm.config import get_current_vllm_config

if TYPE_CHECKING:
    # The class that we are mixed into is one of vLLM's.
    from vllm.model_executor.custom_op import CustomOp as Mixin
else:
    Mixin = nn.Module


def is_switched_off(op_name: str, vllm_config: Any) -> bool:
    return f"-{op_name}" in vllm_config.compilation_config.custom_ops


def may_overwrite(query: Tensor, key: Tensor | None) -> bool:
    """Whether to rotate in place, as vLLM's own CPU and CUDA kernels do.

    In a compiled graph, and on Gaudi and Ascend, a write to a view costs a further copy.
    """
    return (query.is_cpu or query.is_cuda) and query is not key and not is_compiling()


class Override(Mixin):
    """Runs `forward_oot` on every platform, unless the user names the op to switch it off."""

    variant: str
    # Tells models not to count on a write in place.
    rope_is_inplace = False

    @classmethod
    def enabled(cls) -> bool:
        # With a compiled model vLLM's default is "none", which would leave us out.
        return super().enabled() or not is_switched_off(cls.name, get_current_vllm_config())

    def dispatch_forward(self, *args: Any, **kwargs: Any) -> Callable:
        stock_forward = super().dispatch_forward(*args, **kwargs)
        return self.forward_oot if self.enabled() else stock_forward
