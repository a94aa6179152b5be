"""N-gram speculation changes how many steps an answer takes, and nothing else."""

from unittest.mock import patch

import numpy as np
import pytest
from vllm import SamplingParams

from tests.engine import oracle
from tests.engine.expect import assert_matches_transformers, expected_tokens, greedy, prompts_of
from tests.engine.process import Engine, in_oracle

pytestmark = pytest.mark.engine

NGRAM = {"method": "ngram", "num_speculative_tokens": 4, "prompt_lookup_min": 1}
ACCEPTED = "vllm:spec_decode_num_accepted_tokens"
DRAFTED = "vllm:spec_decode_num_draft_tokens"
FEW = [5, 6, 7]  # with only these to say, a random model repeats itself


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_yarn")


@pytest.fixture(scope="module", params=["cpu", "hpu"])
def engine(request, model):
    return Engine(request.param, model, speculative_config=NGRAM, num_gpu_blocks_override=18)


def expected_among_few(model, prompts, steps):
    others = [token for token in range(512) if token not in FEW]
    return expected_tokens(model, prompts, steps, suppress_tokens=others)


def test_mixed_batch_with_logprobs(engine, model):
    drafted = engine.metric(DRAFTED)
    assert_matches_transformers(engine, model, prompts_of(1, 150, 30, 70, 9), steps=30)
    assert engine.metric(DRAFTED) > drafted


def test_across_preemption(engine, model):
    counts = [engine.metric(name) for name in (ACCEPTED, DRAFTED, "vllm:num_preemptions")]
    prompts = prompts_of(50, 51, 52, 53, seed=1)
    tokens = engine.tokens(prompts, greedy(50, allowed_token_ids=FEW))
    assert tokens == expected_among_few(model, prompts, 50)
    assert engine.metric(DRAFTED) - counts[1] > engine.metric(ACCEPTED) - counts[0] > 20
    assert engine.metric("vllm:num_preemptions") > counts[2]


@pytest.mark.parametrize("length", [230, 253, 255])
def test_at_the_length_limit(engine, model, length):
    prompts = [(FEW * 90)[:length]]
    tokens = engine.tokens(prompts, greedy(100, allowed_token_ids=FEW))
    assert tokens == expected_among_few(model, prompts, 256 - length)


def generate_with_padded_drafts(llm, params):
    with patch("vllm_hwplugin.serving.speculation.propose", lambda *given: [-1] * given[-1]):
        return llm.generate({"prompt_token_ids": FEW}, params)[0].outputs[0].token_ids


def test_a_draft_padded_with_minus_one_is_rejected(engine):
    """It runs as token 0, and must not stand even where token 0 is what comes next."""
    accepted, drafted = engine.metric(ACCEPTED), engine.metric(DRAFTED)
    assert engine.call(generate_with_padded_drafts, greedy(8, allowed_token_ids=[0])) == [0] * 8
    assert engine.metric(DRAFTED) > drafted
    assert engine.metric(ACCEPTED) == accepted


def test_samples_keep_their_distribution(engine, model):
    """The second token is always drafted. Pairs must follow Transformers' probabilities."""
    prompt, draws, temperature = FEW * 3, 300, 2.0

    def next_probabilities(tokens):
        weights = np.exp(in_oracle(oracle.logprobs, model, tokens)[-1, FEW] / temperature)
        return weights / weights.sum()

    second = np.stack([next_probabilities([*prompt, token]) for token in FEW])
    expected = draws * next_probabilities(prompt)[:, None] * second
    params = [
        SamplingParams(temperature=temperature, seed=seed, max_tokens=3, allowed_token_ids=FEW)
        for seed in range(draws)
    ]
    drafted = engine.metric(DRAFTED)
    counts = np.zeros((3, 3))
    for first, following, _ in engine.tokens([prompt] * draws, params):
        counts[FEW.index(first), FEW.index(following)] += 1
    assert engine.metric(DRAFTED) - drafted >= draws
    assert ((counts - expected) ** 2 / expected).sum() < 26.1  # chi-squared, 8 degrees, p = 0.001
