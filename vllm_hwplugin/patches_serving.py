"""Patches for serving."""

import argparse
import functools
from typing import TYPE_CHECKING

from vllm_hwplugin import device_flag

if TYPE_CHECKING:
    import torch


@functools.cache
def accept_device_flag() -> None:
    """Make `--device` parse on a platform that is not ours.

    Cause: only the active platform may add arguments. Goes when general plugins can.
    """
    from vllm.platforms import current_platform

    platform = type(current_platform)
    original = platform.pre_register_and_update

    def pre_register_and_update(parser: argparse.ArgumentParser | None = None) -> None:
        original(parser)
        device_flag.add_to(parser)

    platform.pre_register_and_update = staticmethod(pre_register_and_update)


def supply_host_ops() -> None:
    """Give vLLM's standalone runner and its MoE routers the operations they call.

    Cause: they are C++ or Triton kernels that only some builds of vLLM have, and a platform
    cannot supply its own. Goes when vLLM has torch versions of them.
    """
    from vllm import _cpu_ops, _custom_ops
    from vllm.v1.worker.cpu import sampler

    from vllm_hwplugin.serving import batch_ops, moe, sampling_ops

    for op in (*batch_ops.HOST_OPS, *sampling_ops.HOST_OPS):
        setattr(_cpu_ops, f"{op.__name__}_cpu", op)
    sampler.apply_top_k_top_p = sampling_ops.keep_top_k_top_p
    _custom_ops.topk_softmax = functools.partial(moe.choose_experts, "softmax")
    _custom_ops.topk_sigmoid = functools.partial(moe.choose_experts, "sigmoid")


def allocate_kv_cache_on(device: "torch.device") -> None:
    """Put the KV cache on the model's device.

    Cause: the standalone runner has one device, for its own tables and the cache alike. Goes
    when it takes an allocator.
    """
    from vllm.v1.worker import utils

    from vllm_hwplugin.serving.memory import zeroed_bytes

    utils._allocate_kv_cache_buffer = lambda size, host: zeroed_bytes(size, device)
