"""Intel Gaudi: Habana's fused kernel, in the one form that Intel's own vLLM plugin uses."""

from functools import partial
from importlib import import_module

from torch import Tensor

from hwplugin_ops.rope.backends.elementwise import bind_elementwise
from hwplugin_ops.rope.kernel import Kernel, Limits


def load() -> str:
    import_module("habana_frameworks.torch.hpex.kernels")
    return "Gaudi"


def turn(x: Tensor, cos: Tensor, sin: Tensor, is_neox_style: bool) -> Tensor:
    from habana_frameworks.torch.hpex.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb

    mode = RotaryPosEmbeddingMode.BLOCKWISE if is_neox_style else RotaryPosEmbeddingMode.PAIRWISE
    # Habana's wrapper takes no keywords. With float32 rows it computes and returns float32.
    return apply_rotary_pos_emb(x, cos, sin, None, 0, mode)


KERNELS = (
    Kernel(
        backend="hpu",
        name="apply_rotary_pos_emb",
        limits=Limits(devices=("hpu",)),
        bind=partial(bind_elementwise, turn),
        load=load,
    ),
)
