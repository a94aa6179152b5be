"""Runs vLLM's C++ CPU kernel for `cpp_peer`, as a script in an environment that has that build.

It reads requests from stdin, one JSON value a line, and answers each on the descriptor that its
argument names: a path loads a job, and a number times so many calls of the layer.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import vllm
from vllm.config import CompilationConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.platforms import current_platform


def load(path: str, config: VllmConfig) -> Callable[[], Any]:
    """Build the job's layer, and replace the file with one call's result at the checked tokens."""
    job = torch.load(path, weights_only=True)
    table, query, key = job["table"], job["query"], job["key"]
    torch.set_num_threads(job["threads"])
    with set_current_vllm_config(config):
        layer = RotaryEmbedding(query.shape[-1], table.shape[1], 1, 1e4, job["neox"], query.dtype)
    layer.cos_sin_cache = table.to(query.dtype)
    # Of 3-D input the kernel rotates only one head. Where this copies, the copy is not timed.
    call = partial(layer, job["positions"], query.flatten(1), key.flatten(1))
    torch.save([x[job["checked"]] for x in call()], path)
    return call


def main() -> None:
    if not current_platform.is_cpu():
        sys.exit("this vLLM is not the CPU build")
    config = VllmConfig(compilation_config=CompilationConfig(custom_ops=["all"]))
    with os.fdopen(int(sys.argv[1]), "w", buffering=1) as answers, torch.inference_mode():
        print(json.dumps(f"vLLM {vllm.__version__}, torch {torch.__version__}"), file=answers)
        for request in map(json.loads, sys.stdin):
            start = time.perf_counter()
            if isinstance(request, str):
                call = load(request, config)
            else:
                for _ in range(request):
                    call()
            print(time.perf_counter() - start, file=answers)


if __name__ == "__main__":
    main()
