"""vLLM's standalone runner, kept on the host while the model runs on any device."""

from collections import deque
from typing import Any

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed.parallel_state import get_pp_group
from vllm.sequence import IntermediateTensors
from vllm.v1.core.sched.output import GrammarOutput, SchedulerOutput
from vllm.v1.worker.cpu.input_batch import InputBatch
from vllm.v1.worker.cpu.sampler import SamplerOutput
from vllm.v1.worker.cpu.standalone_model_runner import StandaloneCPUModelRunner

from vllm_hwplugin import patches, rope
from vllm_hwplugin.serving import memory, moe
from vllm_hwplugin.serving.boundary import HOST, DeviceEncoder, DeviceModel
from vllm_hwplugin.serving.buckets import buckets_for


class Runner(StandaloneCPUModelRunner):
    model: Any  # a DeviceModel, once loaded
    execute_model_state: Any

    def __init__(self, vllm_config: VllmConfig, device: torch.device) -> None:
        patches.supply_host_ops()
        patches.allocate_kv_cache_with(lambda size: memory.zeroed_bytes(size, device))
        moe.register()
        super().__init__(vllm_config, HOST)
        self.model_device = device
        self.buckets = buckets_for(vllm_config)
        self.logits_per_request = 1 + vllm_config.num_speculative_tokens
        if self.pp_handler:
            # Sampled tokens are on the host, and they arrive before the next step, not later.
            self.pp_handler.broadcast_group = get_pp_group().cpu_group
            self.pp_handler.queue = deque([None])

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        model = self.model
        self.supported_tasks = self.get_supported_tasks()  # vLLM asks the model's class
        self.rope_reports = rope.attach(model, self.vllm_config)
        most_logits = min(self.max_num_reqs * self.logits_per_request, self.max_num_tokens)
        self.model = DeviceModel(model, self.model_device, self.buckets, most_logits)
        if self.model_device == HOST:
            from vllm_hwplugin.serving import cpu_layers, cpu_replay  # these import numba

            cpu_layers.prepare(model)
            if cpu_replay.can_replay(model, self.vllm_config):
                self.model.run = cpu_replay.ReplayingModel(model)
        if encoder := getattr(self.model_state, "encoder_runner", None):
            self.model_state.encoder_runner = DeviceEncoder(encoder, self.model)
        if self.pooling_runner:
            model.pooler.to(HOST)  # its shapes follow the requests' lengths
        if not self.is_first_pp_rank:
            # The runner would copy the previous stage's tensors into these host buffers.
            self.intermediate_tensors = IntermediateTensors({})

    def update_max_model_len(self, max_model_len: int) -> None:
        super().update_max_model_len(max_model_len)
        self.model_config.max_model_len = max_model_len
        self.buckets = buckets_for(self.vllm_config)

    def get_model(self) -> torch.nn.Module:
        return self.model.model

    def load_lora_model(self, model: Any, vllm_config: VllmConfig, device: torch.device) -> Any:
        return super().load_lora_model(model, vllm_config, self.model_device)

    def _set_active_loras(self, of_logits: tuple, of_tokens: tuple, *rest: Any) -> None:
        padded = (
            ids + (0,) * (self.model.padded(len(ids)) - len(ids)) for ids in (of_logits, of_tokens)
        )
        super()._set_active_loras(*padded, *rest)

    def initialize_kv_cache(self, kv_cache_config: Any) -> None:
        super().initialize_kv_cache(kv_cache_config)
        # The parent looks for the caches on its own device.
        layers = self.compilation_config.static_forward_context
        names = [name for group in kv_cache_config.kv_cache_groups for name in group.layer_names]
        self.kv_caches = [layers[name].kv_cache for name in names]
        if kv_cache_config.needs_kv_cache_zeroing:
            self.device = self.model_device
            self._init_kv_zero_meta()
            self.device = HOST

    def execute_model(
        self,
        scheduler_output: SchedulerOutput,
        intermediate_tensors: IntermediateTensors | None = None,
        dummy_run: bool = False,
        **options: Any,
    ) -> Any:
        if dummy_run and not self.is_first_pp_rank:
            tokens = self.model.padded(scheduler_output.total_num_scheduled_tokens)
            intermediate_tensors = self.model.make_empty_intermediate_tensors(
                batch_size=tokens, dtype=self.dtype, device=self.model_device
            )
        self.model.from_previous_stage = intermediate_tensors
        output = super().execute_model(scheduler_output, intermediate_tensors, dummy_run, **options)
        state = self.execute_model_state
        if state and self.is_last_pp_rank and self._needs_every_token(state.input_batch):
            self.execute_model_state = state._replace(hidden_states=state.hidden_states.cpu())
        return output

    def _needs_every_token(self, batch: InputBatch) -> bool:
        if self.is_pooling_model:
            return True
        scorer = self.prompt_logprobs_worker
        wanted = scorer.uses_prompt_logprobs[batch.idx_mapping_np] & batch.is_prefilling_np
        return bool(scorer.token_id_scores or np.any(wanted))

    def sample(
        self, hidden_states: Tensor, input_batch: InputBatch, grammar_output: GrammarOutput | None
    ) -> tuple[SamplerOutput, Tensor, Tensor]:
        logits = self.model.logits_at(hidden_states, input_batch.logits_indices)
        if self.masked_token_ids is not None:
            logits.index_fill_(-1, self.masked_token_ids, -torch.inf)
        if grammar_output is not None:
            self.structured_outputs_worker.apply_grammar_bitmask(
                logits,
                input_batch,
                grammar_output.structured_output_request_ids,
                grammar_output.grammar_bitmask,
            )
        output = self.sampler(logits, input_batch)
        return output, output.num_sampled, output.num_rejected
