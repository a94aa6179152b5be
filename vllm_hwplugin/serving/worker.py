"""One process's share of the model: its device, its place among the ranks, and its runner."""

from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import (
    ensure_model_parallel_initialized,
    get_pp_group,
    init_distributed_environment,
)
from vllm.logger import init_logger
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.sequence import IntermediateTensors
from vllm.utils.torch_utils import set_random_seed
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from vllm_hwplugin import gguf_serving
from vllm_hwplugin.devices import choose_platform
from vllm_hwplugin.serving import memory
from vllm_hwplugin.serving.runner import Runner
from vllm_hwplugin.serving.warmup import warm_up

logger = init_logger("vllm.hwplugin")


def _without_compiling() -> Any:
    """vLLM wraps small helpers in torch.compile, which would stall the first request to use one."""
    return torch.compiler.set_stance("force_eager")


class Worker(WorkerBase):
    model_runner: Any

    def init_device(self) -> None:
        parallel = self.parallel_config
        self.device = torch.device(current_platform.device_type)
        self.card_name = current_platform.open_card(self.local_rank)
        if self.device.type != "cpu":
            _without_compiling()  # for good
        init_distributed_environment(
            parallel.world_size,
            self.rank,
            self.distributed_init_method,
            self.local_rank,
            current_platform.dist_backend,
        )
        ensure_model_parallel_initialized(
            parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        )
        set_random_seed(self.model_config.seed)
        if self.speculative_config:
            from vllm_hwplugin.serving.speculation import SpeculatingRunner

            self.model_runner = SpeculatingRunner(self.vllm_config, self.device)
        else:
            self.model_runner = Runner(self.vllm_config, self.device)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        gguf_serving.register()
        memory.check_weights_fit(self.vllm_config)
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.load_model(load_dummy_weights=load_dummy_weights)
        backends = {report.backend for report in self.model_runner.rope_reports if report.backend}
        logger.info(
            "vllm-hwplugin: device %s (%s; %s), platform %s, RoPE back end %s",
            self.device.type,
            self.card_name,
            choose_platform().reason,
            type(current_platform).__name__,
            ", ".join(sorted(backends)) or "none",
        )

    def determine_available_memory(self) -> int:
        if self.device.type != "cpu":  # let the device's allocator take what a full step needs
            runner = self.model_runner
            runner._dummy_run(runner.max_num_tokens, skip_attn=True, is_profile=True)
        layers = list(self.get_kv_cache_layer_configs().values())
        return memory.kv_cache_bytes(self.vllm_config, layers)

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        self.model_runner.initialize_kv_cache(kv_cache_config)

    def compile_or_warm_up_model(self) -> CompilationTimes:
        with set_current_vllm_config(self.vllm_config):
            warm_up(self.model_runner, show_progress=self.rank == 0)
        set_random_seed(self.model_config.seed)
        return CompilationTimes(self.compilation_config.compilation_time, encoder=0.0)

    @torch.inference_mode()
    def execute_model(self, scheduler_output: SchedulerOutput) -> Any:
        stages, received = get_pp_group(), None
        if scheduler_output.total_num_scheduled_tokens and not stages.is_first_rank:
            received = IntermediateTensors(stages.recv_tensor_dict())
        output = self.model_runner.execute_model(scheduler_output, received)
        if isinstance(output, IntermediateTensors):
            stages.send_tensor_dict(output.tensors)
            output = None
        if output is None and self.model_runner.is_pooling_model:
            return self.model_runner.pool()
        return output

    def sample_tokens(self, grammar_output: GrammarOutput | None) -> Any:
        with _without_compiling():
            return self.model_runner.sample_tokens(grammar_output)

    def synchronize_device(self) -> None:
        getattr(torch, self.device.type).synchronize()

    def shutdown(self) -> None:
        if self.model_runner is not None:
            self.model_runner.shutdown()

    # The rest is the runner's business.

    def get_model(self) -> torch.nn.Module:
        return self.model_runner.get_model()

    def get_supported_tasks(self) -> tuple[str, ...]:
        return self.model_runner.supported_tasks

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        return self.model_runner.get_kv_cache_layer_configs()

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_runner.update_max_model_len(max_model_len)

    def reset_encoder_cache(self) -> None:
        self.model_runner.reset_encoder_cache()

    def take_draft_token_ids(self) -> Any:
        return self.model_runner.take_draft_token_ids()

    def add_lora(self, lora_request: LoRARequest) -> bool:
        return self.model_runner.add_lora(lora_request)

    def remove_lora(self, lora_id: int) -> bool:
        return self.model_runner.remove_lora(lora_id)

    def pin_lora(self, lora_id: int) -> bool:
        return self.model_runner.pin_lora(lora_id)

    def list_loras(self) -> set[int]:
        return self.model_runner.list_loras()
