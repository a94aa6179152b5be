"""Runs the CPU's small steps from recordings. In them Python would cost as much as the kernels."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from vllm.config import VllmConfig
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger

from hwplugin_ops.attention import PagedBatch
from hwplugin_ops.attention.cpu import step_of
from hwplugin_ops.native.recording import Recording
from hwplugin_ops.rope import call_counts
from hwplugin_ops.rope.backends.cpu_launch import raise_position_fault

logger = init_logger("vllm.hwplugin")

MOST_TOKENS = 32
# Recording costs several steps' time, so a size must first show that it comes back.
STEPS_BEFORE_RECORDING = 2


def can_replay(model: nn.Module, config: VllmConfig) -> bool:
    """vLLM compiles only models whose work depends on nothing but the number of tokens.

    LoRA's adapters and other ranks act where a recording cannot see them.
    """
    is_compiled = any(vars(part).get("do_not_compile") is False for part in model.modules())
    return is_compiled and not config.lora_config and config.parallel_config.world_size == 1


class _RecordedStep:
    def __init__(self, model: Callable[..., Tensor], inputs: dict[str, Any]) -> None:
        self.inputs, self.layout = inputs, _layout(inputs)
        before = call_counts.copy()
        with Recording([torch.ops.vllm.unified_attention_with_output.default]) as self.recording:
            self.output = model(**inputs)
        self.rope_calls = call_counts - before
        # Layers that share a batch are all redirected through one of them.
        sharing = {_step_address(name): name for name in get_forward_context().attn_metadata}
        self.places = {name: self.recording.places_of(step) for step, name in sharing.items()}

    def replay(self) -> Tensor:
        for name, places in self.places.items():
            self.recording.redirect(places, _step_address(name))
        self.recording.replay()
        call_counts.update(self.rope_calls)
        raise_position_fault()
        return self.output.clone()


class ReplayingModel:
    """Stands in for a model's `__call__`."""

    def __init__(self, model: Callable[..., Tensor]) -> None:
        self.model = model
        self.seen: Counter[int] = Counter()
        self.steps: dict[int, _RecordedStep] = {}
        self.has_given_up = False

    def __call__(self, **inputs: Any) -> Tensor:
        tokens, batches = inputs["positions"].shape[-1], get_forward_context().attn_metadata
        if tokens > MOST_TOKENS or not batches or self.has_given_up:
            return self.model(**inputs)
        batch = next(iter(batches.values()))
        if not isinstance(batch, PagedBatch):  # MLA
            return self.model(**inputs)
        if inputs.get("inputs_embeds") is not None and len(batch.seq_lens) < tokens:
            return self.model(**inputs)  # around a prompt with images, Python keeps state
        if step := self.steps.get(tokens):
            return step.replay() if step.layout == _layout(inputs) else self.model(**inputs)
        self.seen[tokens] += 1
        if self.seen[tokens] <= STEPS_BEFORE_RECORDING:
            return self.model(**inputs)
        step = _RecordedStep(self.model, inputs)
        if step.recording.obstacle:
            logger.info("Steps are not replayed: the model uses %s", step.recording.obstacle)
            self.has_given_up = True
        else:
            self.steps[tokens] = step
        return step.output.clone()


def _layout(inputs: dict[str, Any]) -> dict[str, Any]:
    """The runner writes each step's inputs to the same buffers, so they need no copying."""
    return {
        name: (x.data_ptr(), x.shape, x.stride()) if isinstance(x, Tensor) else id(x)
        for name, x in inputs.items()
    }


def _step_address(layer_name: str) -> int:
    context = get_forward_context()
    cache = context.no_compile_layers[layer_name].kv_cache
    return step_of(context.attn_metadata[layer_name], cache).address
