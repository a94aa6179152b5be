"""Shows an accelerator every shape of its buckets, so that no request waits for its compiler."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from tqdm import tqdm

from hwplugin_ops.attention.passes import empty_pass, pass_shapes
from hwplugin_ops.attention.reference import run_passes
from vllm_hwplugin.serving.runner import Runner


@torch.inference_mode()
def warm_up(runner: Runner, show_progress: bool) -> None:
    if not runner.buckets:
        _run_model(runner, min(runner.max_num_tokens, 16))
        return
    jobs = list(_jobs(runner))
    for job in tqdm(jobs, desc="Warming up", unit="shape", disable=not show_progress):
        job()


def _jobs(runner: Runner) -> Iterator[Callable[[], None]]:
    buckets = runner.buckets
    assert buckets
    for tokens in buckets.tokens:
        yield functools.partial(_run_model, runner, tokens)
        for shape in pass_shapes(buckets):
            # No one operation has both the token count and the context in its shape.
            if tokens == buckets.tokens[0] or shape[-1] == buckets.context[0]:
                yield functools.partial(_run_attention, runner, tokens, shape)


def _run_model(runner: Runner, tokens: int) -> None:
    if encoder := getattr(runner.model_state, "encoder_runner", None):
        zeros = torch.zeros(tokens, dtype=torch.int32)
        encoder.get_inputs_embeds(zeros, [], zeros.bool())
    hidden_states, _ = runner._dummy_run(tokens)
    if hidden_states is None or runner.is_pooling_model:
        return
    hidden_states.cpu()  # as for prompt logprobs
    for rows in runner.buckets.tokens if runner.buckets else [1]:
        if rows <= min(tokens, runner.model.most_logits):
            if runner.lora_config:
                runner._set_active_loras((0,) * rows, (0,) * tokens, set())
            runner.model.logits_at(hidden_states, torch.zeros(rows, dtype=torch.int64))


def _run_attention(runner: Runner, tokens: int, shape: tuple[int, int, int]) -> None:
    """One pass of `shape` through one attention layer of each kind."""
    kinds: dict[Any, Any] = {}
    for layer in runner.compilation_config.static_forward_context.values():
        if spec := getattr(getattr(layer, "impl", None), "spec", None):
            cache = layer.kv_cache[:, None] if spec.latent else layer.kv_cache
            extras = (spec.soft_cap, spec.sinks is None, spec.alibi_slopes is None)
            kinds[layer.num_heads, cache.shape, cache.dtype, extras] = (spec, cache)
    for (heads, *_), (spec, cache) in kinds.items():
        query, output = (
            torch.zeros(tokens, heads, size, dtype=runner.dtype, device=cache.device)
            for size in (spec.key_size, spec.value_size)
        )
        padding = empty_pass(shape, tokens, cache.shape[2], cache.device)
        run_passes(spec, query, cache, [padding], output)
