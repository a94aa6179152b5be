"""vLLM's engine features, on the CPU and the simulated hpu."""

import json

import numpy as np
import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from tests.engine import oracle
from tests.engine.checkpoints import SMOLLM
from tests.engine.expect import (
    LOGPROB_TOLERANCE,
    assert_matches_transformers,
    assert_same_answer,
    expected_tokens,
    greedy,
    prompts_of,
)
from tests.engine.process import Engine, in_oracle

pytestmark = pytest.mark.engine


@pytest.fixture(scope="module")
def model(checkpoint):
    return checkpoint("qwen3_yarn")


@pytest.fixture(scope="module", params=["cpu", "hpu"])
def device(request):
    return request.param


def join_late(llm, first, second, params):
    """Add `second` while `first` is decoding. Returns the tokens, and the most run at once."""
    engine, finished, together = llm.llm_engine, {}, 0
    engine.add_request("first", {"prompt_token_ids": first}, params)
    for _ in range(3):
        engine.step()
    engine.add_request("second", {"prompt_token_ids": second}, params)
    while engine.has_unfinished_requests():
        outputs = engine.step()
        together = max(together, len(outputs))
        finished |= {one.request_id: list(one.outputs[0].token_ids) for one in outputs}
    return [finished["first"], finished["second"]], together


def prompt_logprobs(engine, model, prompt):
    """Of each token but the first: ours, and Transformers'."""
    (output,) = engine.generate([prompt], greedy(1, prompt_logprobs=1))
    scored = zip(output.prompt_logprobs[1:], prompt[1:], strict=True)
    expected = in_oracle(oracle.logprobs, model, prompt)[np.arange(len(prompt) - 1), prompt[1:]]
    return np.array([top[token].logprob for top, token in scored]), expected


class TestOneEngine:
    @pytest.fixture(scope="class")
    @staticmethod
    def engine(device, model):
        return Engine(device, model, num_gpu_blocks_override=18)  # room for 272 tokens

    def test_continuous_batching(self, engine, model):
        prompts = prompts_of(9, 30, seed=1)
        tokens, together = engine.call(join_late, *prompts, greedy())
        assert (tokens, together) == (expected_tokens(model, prompts), 2)

    def test_chunked_prefill(self, engine, model):
        assert_matches_transformers(engine, model, prompts_of(3 * 64 + 1, seed=2))

    def test_prefix_caching(self, engine, model):
        (first,) = prompts_of(70, seed=3)
        second = [*first[:50], 11, 12, 13]
        engine.generate([first], greedy(1))
        (output,) = engine.generate([second], greedy())
        assert output.num_cached_tokens == 48
        assert [list(output.outputs[0].token_ids)] == expected_tokens(model, [second])

    def test_preemption(self, engine, model):
        before = engine.metric("vllm:num_preemptions")
        assert_matches_transformers(engine, model, prompts_of(50, 51, 52, 53, seed=4), steps=40)
        assert engine.metric("vllm:num_preemptions") > before

    def test_prompt_logprobs(self, engine, model):
        (prompt,) = prompts_of(100, seed=5)
        ours, expected = prompt_logprobs(engine, model, prompt)
        np.testing.assert_allclose(ours, expected, atol=LOGPROB_TOLERANCE)

    def test_a_seed_fixes_the_sample_whatever_the_batch(self, engine):
        def params(seed):
            return SamplingParams(temperature=0.9, top_p=0.95, min_p=0.01, seed=seed, max_tokens=12)

        prompt, other = prompts_of(12, 40, seed=6)
        (alone,) = engine.tokens([prompt], params(7))
        _, same, different = engine.tokens([other, prompt, prompt], [params(n) for n in (1, 7, 8)])
        assert alone == same != different

    def test_repetition_penalty(self, engine, model):
        prompts = prompts_of(120, seed=7)
        expected = expected_tokens(model, prompts, 30, repetition_penalty=2.0)
        assert engine.tokens(prompts, greedy(30, repetition_penalty=2.0)) == expected
        assert expected != expected_tokens(model, prompts, 30)

    def test_frequency_and_presence_penalties(self, engine, model):
        (prompt,) = prompts_of(10, seed=8)
        params = greedy(30, frequency_penalty=-1.0, presence_penalty=-0.5)
        (tokens,) = engine.tokens([prompt], params)
        rows = in_oracle(oracle.logprobs, model, prompt + tokens)[len(prompt) - 1 : -1]
        for step, row in enumerate(rows):
            counts = np.bincount(tokens[:step], minlength=len(row))
            assert tokens[step] == np.argmax(row + 1.0 * counts + 0.5 * (counts > 0))
        assert len(set(tokens)) < len(tokens)

    def test_stop_conditions(self, engine, model):
        prompts = prompts_of(10, seed=9)
        (free,) = expected_tokens(model, prompts)
        stop = free[4]
        assert engine.tokens(prompts, greedy(stop_token_ids=[stop])) == [free[:5]]
        (by_text,) = engine.generate(prompts, greedy(stop=[f"t{stop}"]))
        assert by_text.outputs[0].text.split() == [f"t{token}" for token in free[:4]]
        (held_back,) = engine.tokens(prompts, greedy(stop_token_ids=[stop], min_tokens=8))
        assert held_back[:4] == free[:4] and stop not in held_back[:8]

    def test_logit_bias_and_allowed_tokens(self, engine):
        prompts = prompts_of(10, seed=10)
        assert engine.tokens(prompts, greedy(3, logit_bias={77: 100.0})) == [[77] * 3]
        (tokens,) = engine.tokens(prompts, greedy(allowed_token_ids=[5, 6]))
        assert set(tokens) <= {5, 6}


@pytest.mark.parametrize("speculation", [None, {"method": "ngram", "num_speculative_tokens": 3}])
def test_structured_output(speculation):
    schema = {
        "type": "object",
        "properties": {"city": {"enum": ["Paris", "Rome"]}, "capital": {"type": "boolean"}},
        "required": ["city", "capital"],
        "additionalProperties": False,
    }
    lookup = speculation and {**speculation, "prompt_lookup_min": 1}
    engine = Engine("cpu", SMOLLM, enforce_eager=True, speculative_config=lookup)
    params = greedy(40, ignore_eos=False, structured_outputs=StructuredOutputsParams(json=schema))
    prompt = '{"city": "Oslo", "capital": 1}\n{"city": "Rome", "capital": true}\n'
    (output,) = engine.generate([prompt], params)
    answer = json.loads(output.outputs[0].text)
    assert answer["city"] in ("Paris", "Rome") and isinstance(answer["capital"], bool)


def test_lora_adapters_in_one_batch(device, model, tmp_path):
    prompts = prompts_of(20, 75, 7)
    requests, models = [None], [model]
    for number in (1, 2):
        adapter, merged = tmp_path / f"adapter{number}", tmp_path / f"merged{number}"
        adapter.mkdir()
        in_oracle(oracle.write_adapter, model, adapter, merged, number)
        requests.append(LoRARequest(adapter.name, number, str(adapter)))
        models.append(merged)
    engine = Engine(device, model, enable_lora=True, max_loras=2, max_lora_rank=8)
    outputs = engine.generate(prompts, greedy(logprobs=5), lora_request=requests)
    for output, prompt, folder in zip(outputs, prompts, models, strict=True):
        assert_same_answer(output, *in_oracle(oracle.greedy, folder, [prompt], 12))
    assert engine.tokens(prompts[1:], greedy()) != [
        list(o.outputs[0].token_ids) for o in outputs[1:]
    ]


@pytest.mark.parametrize("family", ["qwen3_yarn", "gpt_oss", "deepseek_v2"])
def test_int8_kv_cache(device, checkpoint, family):
    model = checkpoint(family)
    engine = Engine(device, model, kv_cache_dtype="int8_per_token_head", enforce_eager=True)
    (prompt,) = prompts_of(200)
    ours, exact = prompt_logprobs(engine, model, prompt)
    assert np.exp(np.mean(exact) - np.mean(ours)) == pytest.approx(1, abs=0.01)  # perplexities
    assert LOGPROB_TOLERANCE / 10 < np.median(np.abs(ours - exact)) < 0.05  # rounded, but close


@pytest.mark.parametrize("family", ["llama3", "gpt_oss"])
def test_bfloat16(device, checkpoint, family):
    engine = Engine(device, checkpoint(family), dtype="bfloat16")
    ours, exact = prompt_logprobs(engine, checkpoint(family), *prompts_of(200))
    assert np.median(np.abs(ours - exact)) < 0.1  # a wrong rotation gives ten times that
    assert set(engine.rope_calls()) == {device}
