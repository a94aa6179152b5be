"""The platform that vLLM sees: one class for each device, which differ in data alone."""

import os
from argparse import ArgumentParser
from typing import TYPE_CHECKING, Any

import psutil
import torch
from vllm.platforms import Platform, PlatformEnum

from vllm_hwplugin import device_flag
from vllm_hwplugin.serving import refusals

if TYPE_CHECKING:
    from vllm.config import VllmConfig


class HwPlatform(Platform):
    _enum = PlatformEnum.OOT
    # vLLM compiles small helpers with this at their first use, which would stall a request.
    simple_compile_backend = "eager"
    additional_env_vars = ["HWPLUGIN_DEVICE", "HWPLUGIN_BACKEND"]  # noqa: RUF012

    @classmethod
    def pre_register_and_update(cls, parser: ArgumentParser | None = None) -> None:
        device_flag.add_to(parser)

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: "VllmConfig") -> None:
        from vllm_hwplugin.serving import compilation

        compilation.configure(vllm_config)

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        refusals.check_config(vllm_config)
        parallel = vllm_config.parallel_config
        if parallel.worker_cls == "auto":
            parallel.worker_cls = "vllm_hwplugin.serving.worker.Worker"
        parallel.disable_custom_all_reduce = True
        # The runner samples on the host, so there is nothing for the scheduler to overlap with.
        vllm_config.scheduler_config.async_scheduling = False
        # Neither OpenMP's threads nor the vendors' runtimes survive a fork.
        os.environ.setdefault("VLLM_WORKER_MULTIPROC_METHOD", "spawn")

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        refusals.check_request(params)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        refusals.check_attention(selected_backend, attn_selector_config)
        if attn_selector_config.use_mla:
            return "vllm_hwplugin.serving.mla.LatentBackend"
        return "vllm_hwplugin.serving.attention.PagedBackend"

    @classmethod
    def get_mla_prefill_backend_cls(cls, mla_selector_config: Any) -> type:
        from vllm_hwplugin.serving.mla import NoSeparatePrefill

        return NoSeparatePrefill

    @classmethod
    def get_punica_wrapper(cls) -> str:
        return "vllm_hwplugin.serving.lora.MaskedAdapters"

    @classmethod
    def import_kernels(cls) -> None:
        """vLLM's compiled kernels are for other devices."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def support_hybrid_kv_cache(cls) -> bool:
        return True

    @classmethod
    def check_if_supports_dtype(cls, dtype: torch.dtype) -> None:
        """Every device takes float32, float16 and bfloat16."""

    @classmethod
    def manual_seed_all(cls, seed: int) -> None:
        """Random numbers are drawn on the host."""

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        # The card's own name would open it, and vLLM asks in its front end too.
        return cls.device_name

    @classmethod
    def open_card(cls, index: int) -> str:
        """Make card `index` this process's device. Returns its name."""
        cls.set_device(torch.device(cls.device_type, index))
        return getattr(torch, cls.device_type).get_device_name()

    @classmethod
    def free_and_total_memory(cls) -> tuple[int, int]:
        return getattr(torch, cls.device_type).mem_get_info()

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        free, total = cls.free_and_total_memory()
        return total - free


class HpuPlatform(HwPlatform):
    device_name = device_type = "hpu"
    dispatch_key = ray_device_key = "HPU"
    dist_backend = "hccl"
    device_control_env_var = "HABANA_VISIBLE_MODULES"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_HABANA_VISIBLE_MODULES"]  # noqa: RUF012

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        # With no list of visible cards, Gaudi's runtime gives each process a free one.
        if cls.device_control_env_var in os.environ:
            torch.hpu.set_device(device.index)  # type: ignore[attr-defined]

    @classmethod
    def open_card(cls, index: int) -> str:
        from habana_frameworks.torch.utils.internal import is_lazy

        if is_lazy():
            refusals.refuse("Gaudi's lazy mode (set PT_HPU_LAZY_MODE=0)")
        return super().open_card(index)


class NpuPlatform(HwPlatform):
    device_name = device_type = "npu"
    dispatch_key = "PrivateUse1"
    ray_device_key = "NPU"
    dist_backend = "hccl"
    device_control_env_var = "ASCEND_RT_VISIBLE_DEVICES"
    ray_noset_device_env_vars = ["RAY_EXPERIMENTAL_NOSET_ASCEND_RT_VISIBLE_DEVICES"]  # noqa: RUF012

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        torch.npu.set_device(device)  # type: ignore[attr-defined]


class CpuPlatform(HwPlatform):
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    ray_device_key = "GPU"  # vLLM places Ray workers by accelerator, so a slot stands in for one

    @classmethod
    def check_and_update_config(cls, vllm_config: "VllmConfig") -> None:
        super().check_and_update_config(vllm_config)
        # For the workers. OpenMP's threads would spin for milliseconds, and whenever the front
        # end took a core, each kernel would wait that long for the thread that it displaced.
        os.environ.setdefault("GOMP_SPINCOUNT", "5000")
        parallel = vllm_config.parallel_config
        if parallel.distributed_executor_backend == "ray":  # for a cluster that vLLM starts
            os.environ.setdefault("RAY_OVERRIDE_RESOURCES", f'{{"GPU": {parallel.world_size}}}')

    @classmethod
    def opaque_attention_op(cls) -> bool:
        return True  # so that a compiled model need not trace into attention

    @classmethod
    def set_device(cls, device: torch.device) -> None:
        """There is one."""

    @classmethod
    def open_card(cls, index: int) -> str:
        return f"{torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"

    @classmethod
    def free_and_total_memory(cls) -> tuple[int, int]:
        from vllm.utils.cpu_resource_utils import get_available_memory

        return get_available_memory(), psutil.virtual_memory().total  # within a container's limit

    @classmethod
    def get_current_memory_usage(cls, device: torch.device | None = None) -> float:
        return psutil.Process().memory_info().rss
