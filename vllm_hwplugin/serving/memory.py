"""Whether the weights fit, and how large the KV cache is."""

import math
from typing import Any

import numpy as np
import torch
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.platforms import current_platform
from vllm.transformers_utils.config import get_safetensors_params_metadata

logger = init_logger("vllm.hwplugin")

CPU_SHARE = 0.5  # of free memory: a CPU is shared with other programs


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"


def _free_memory(config: VllmConfig) -> tuple[int, int]:
    """This worker's free and total memory. Workers on one host share the CPU's."""
    free, total = current_platform.free_and_total_memory()
    sharing = (
        config.parallel_config.local_world_size if current_platform.device_type == "cpu" else 1
    )
    return free // sharing, total // sharing


def check_weights_fit(config: VllmConfig) -> None:
    """From the checkpoint's headers, so before a download and before the kernel's OOM killer."""
    model = config.model_config
    if model.quantization or config.load_config.load_format not in ("auto", "safetensors"):
        return
    tensors = get_safetensors_params_metadata(model.model, revision=model.revision)
    count = sum(math.prod(entry["shape"]) for entry in tensors.values() if "shape" in entry)
    needed = count * model.dtype.itemsize / config.parallel_config.world_size
    free, _ = _free_memory(config)
    if needed > free:
        remedies = ["--dtype bfloat16"] if model.dtype == torch.float32 else []
        on_cpu = current_platform.device_type == "cpu"
        remedies += ["a Q4_0 or Q8_0 GGUF file" if on_cpu else "a larger --tensor-parallel-size"]
        raise ValueError(
            f"The weights need {_gib(needed)} on each worker, but {_gib(free)} is free on "
            f"{current_platform.device_type}. Use {' or '.join(remedies)}."
        )


def kv_cache_bytes(config: VllmConfig, layers: list[Any]) -> int:
    """Call it after a trial run, when all else that the model needs is in memory."""
    cache = config.cache_config
    free, total = _free_memory(config)
    if size := cache.kv_cache_memory_bytes:
        if size > free:
            raise ValueError(
                f"--kv-cache-memory-bytes asks for {_gib(size)}, but {_gib(free)} is free."
            )
    elif current_platform.device_type == "cpu":
        # Layers of different kinds share one pool, padded to groups of equal size, so each
        # is counted as the hungriest. The cache's first block belongs to no request.
        request = max(layer.max_memory_usage_bytes(config) for layer in layers)
        page = max(layer.spec.page_size_bytes for layer in layers)
        usable = len(layers) * (request * config.scheduler_config.max_num_seqs + page)
        size = min(usable, int(free * (cache.gpu_memory_utilization or CPU_SHARE)))
    else:
        size = int(free - total * (1 - cache.resolved_gpu_memory_utilization))
        if size <= 0:
            raise ValueError(
                f"The model leaves {_gib(free)} of {_gib(total)} free, and none of it for the KV "
                "cache. Raise --gpu-memory-utilization or --tensor-parallel-size."
            )
    logger.info("The KV cache takes %s of the %s that is free", _gib(size), _gib(free))
    return size


def zeroed_bytes(size: int, device: torch.device) -> torch.Tensor:
    if device.type != "cpu":
        return torch.zeros(size, dtype=torch.int8, device=device)
    # Unlike torch, numpy leaves the zeroing to the system, which does it at a page's first use.
    memory = np.zeros(size + 64, dtype=np.int8)
    return torch.from_numpy(memory[-memory.ctypes.data % 64 :][:size])
