"""What the simulated accelerators are asked to do while serving."""

import numpy as np
import pytest

from tests import simulator
from tests.engine.checkpoints import LAYERS
from tests.engine.expect import greedy, prompts_of
from tests.engine.process import Engine

pytestmark = pytest.mark.engine


def runner_of(llm):
    return llm.llm_engine.model_executor.driver_worker.worker.model_runner


def record_a_decode_step(llm, prompts):
    engine = llm.llm_engine
    for number, prompt in enumerate(prompts):
        engine.add_request(str(number), {"prompt_token_ids": prompt}, greedy(4, logprobs=2))
    engine.step()
    with simulator.record() as log:
        engine.step()
    while engine.has_unfinished_requests():
        engine.step()
    return log


def shapes_that_warm_up_missed(llm, prompts, params):
    from vllm_hwplugin.serving.warmup import warm_up

    with simulator.record() as warmed:
        warm_up(runner_of(llm), show_progress=False)
    with simulator.record() as served:
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    assert len(served.shapes) > 50
    return served.shapes - warmed.shapes


@pytest.mark.parametrize(
    ("device", "family", "requests"),
    [
        ("hpu", "llama3", 200),
        ("hpu", "gpt_oss", 25),
        ("hpu", "phi3", 25),
        ("hpu", "qwen3_vl", 25),
        ("npu", "deepseek_v3", 25),
    ],
)
def test_one_transfer_and_no_new_shapes(checkpoint, device, family, requests):
    engine = Engine(device, checkpoint(family), max_num_seqs=16, max_num_batched_tokens=200)
    few, many = (engine.call(record_a_decode_step, prompts_of(*[7] * n)) for n in (5, 16))
    assert few.syncs == many.syncs == 1
    assert few.ops == many.ops  # no loop over sequences
    if family == "llama3":
        assert many.ops["hpu::sdpa_fwd"] == LAYERS

    generator = np.random.default_rng(0)
    prompts = prompts_of(*generator.integers(1, 240, requests))
    params = [
        greedy(int(steps), prompt_logprobs=1 if steps == 3 else None)
        for steps in generator.integers(1, 12, requests)
    ]
    assert engine.call(shapes_that_warm_up_missed, prompts, params) == set()
