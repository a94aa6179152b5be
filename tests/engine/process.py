"""Long-lived child processes, so that a test pays for an engine but not for importing vLLM.

A process has one platform, hence one child for each device. Transformers, the oracle, has a
child of its own, where nothing of ours or of vLLM's is ever loaded.
"""

import gc
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

SIMULATOR = Path(__file__).parents[1] / "simulator"
_children = {}
_llm = None  # in a child: its engine


def _become(device):
    os.environ.update(HWPLUGIN_DEVICE=device, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    gc.collect = lambda *generation: 0  # vLLM's full collections take half of a tiny engine's start
    os.environ["SIMULATED_MEMORY"] = str(1 << 26)
    # The parent's path has whichever stand-ins earlier tests loaded.
    sys.path[:] = [folder for folder in sys.path if Path(folder).parent != SIMULATOR]
    if device in ("hpu", "npu"):
        from tests.simulator import STAND_INS

        sys.path.append(str(STAND_INS[device][0]))


def _in_child(device, function, *args, **kwargs):
    if device not in _children:
        spawn = multiprocessing.get_context("spawn")
        _children[device] = ProcessPoolExecutor(1, spawn, _become, (device,))
    try:
        return _children[device].submit(function, *args, **kwargs).result()
    except BrokenProcessPool:  # a crash fails one test, not all that follow
        del _children[device]
        raise


def in_oracle(function, *args, **kwargs):
    return _in_child("oracle", function, *args, **kwargs)


def _start(model, options):
    global _llm
    import torch
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry
    from vllm.plugins import load_general_plugins

    registry._run_in_subprocess = lambda inspect: inspect()  # ten seconds for each architecture
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()
        _llm = None
    load_general_plugins()
    cleanup_dist_env_and_memory()
    torch._dynamo.reset()
    try:
        _llm = LLM(str(model), **options)
    except ValueError as error:  # pydantic's kind does not pickle
        raise ValueError(str(error)) from error


def _call(function, args, kwargs):
    return function(_llm, *args, **kwargs)


def _generate(llm, prompts, params, **options):
    prompts = [{"prompt_token_ids": p} if isinstance(p, list) else p for p in prompts]
    return llm.generate(prompts, params, use_tqdm=False, **options)


def _rope_calls(llm):
    from hwplugin_ops.rope import call_counts

    counts = +call_counts
    call_counts.clear()
    return counts


def _metric(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == name)


class Engine:
    """A `vllm.LLM` on `device`. It ends when the next one starts on that device."""

    def __init__(self, device, model, **options):
        self.device = device
        small = {"max_model_len": 256, "max_num_seqs": 4, "max_num_batched_tokens": 64}
        options = {
            "dtype": "float32",
            "disable_log_stats": False,
            "block_size": 16,
            **small,
            **options,
        }
        _in_child(device, _start, model, options)
        self.rope_calls()

    def call(self, function, *args, **kwargs):
        """`function(llm, ...)`, run in the engine's process."""
        return _in_child(self.device, _call, function, args, kwargs)

    def generate(self, prompts, params, **options):
        return self.call(_generate, prompts, params, **options)

    def tokens(self, prompts, params, **options):
        outputs = self.generate(prompts, params, **options)
        return [list(output.outputs[0].token_ids) for output in outputs]

    def rope_calls(self):
        """Calls of each RoPE back end since this was last asked."""
        return self.call(_rope_calls)

    def metric(self, name):
        return self.call(_metric, name)
