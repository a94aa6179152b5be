"""Prompts, and the comparison of an engine's answers with Transformers'."""

import numpy as np
from vllm import SamplingParams

from tests.engine import oracle
from tests.engine.process import in_oracle

STEPS = 12
LOGPROB_TOLERANCE = 2e-3


def prompts_of(*lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(3, 500, length).tolist() for length in lengths]


def greedy(steps=STEPS, **options):
    return SamplingParams(temperature=0, max_tokens=steps, **{"ignore_eos": True, **options})


def expected_tokens(model, prompts, steps=STEPS, **options):
    return [tokens for tokens, _ in in_oracle(oracle.greedy, model, prompts, steps, **options)]


def assert_same_answer(output, expected):
    tokens, logprobs = expected
    answer = output.outputs[0]
    assert list(answer.token_ids) == tokens
    for top, row in zip(answer.logprobs, logprobs, strict=True):
        ours = [entry.logprob for entry in top.values()]
        np.testing.assert_allclose(ours, row[list(top)], atol=LOGPROB_TOLERANCE)


def assert_matches_transformers(engine, model, prompts, steps=STEPS):
    outputs = engine.generate(prompts, greedy(steps, logprobs=5))
    expected = in_oracle(oracle.greedy, model, prompts, steps)
    for output, answer in zip(outputs, expected, strict=True):
        assert_same_answer(output, answer)
