"""A GGUF file, served, gives the log-probabilities of the checkpoint it was made from."""

import numpy as np
import pytest
from vllm import SamplingParams

from tests.engine.expect import LOGPROB_TOLERANCE
from tests.engine.process import Engine, in_oracle
from tests.gguf_serving import checkpoints
from tests.gguf_serving.checkpoints import PROMPT

pytestmark = pytest.mark.engine


def serve(path, device, architecture, scaling, types, *, keys=None, options=None, **settings):
    """The engine, and its error at each token of the prompt."""
    expected = in_oracle(checkpoints.write, path, architecture, scaling, types, keys, settings)
    engine = Engine(device, path, **(options or {}))
    [output] = engine.generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    served = [
        top[id].logprob for top, id in zip(output.prompt_logprobs[1:], PROMPT[1:], strict=True)
    ]
    assert set(engine.rope_calls()) == {device}
    return engine, np.abs(np.array(served) - expected)


@pytest.mark.parametrize(
    ("device", "architecture", "scaling", "types"),
    [
        ("cpu", "llama", "llama3-short", {"": "Q5_1"}),
        ("hpu", "qwen2", "yarn", {"": "Q8_0"}),
    ],
)
def test_expanded_weights(tmp_path, device, architecture, scaling, types):
    _, errors = serve(tmp_path / "model.gguf", device, architecture, scaling, types)
    assert errors.max() < LOGPROB_TOLERANCE


def weight_bytes(llm):
    def count(model):
        packed = {id(m.packed): m.packed.nbytes for m in model.modules() if hasattr(m, "packed")}
        return sum(packed.values()) + sum(p.nbytes for p in model.parameters())

    return llm.apply_model(count)[0]


@pytest.mark.parametrize(
    ("architecture", "scaling", "kind", "tied"),
    [("llama", "llama3", "Q4_0", True), ("qwen3", "yarn", "Q8_0", False)],
)
def test_packed_weights(tmp_path, architecture, scaling, kind, tied):
    path = tmp_path / "model.gguf"
    engine, errors = serve(path, "cpu", architecture, scaling, {"": kind}, tie_word_embeddings=tied)
    assert errors.max() < LOGPROB_TOLERANCE
    assert engine.call(weight_bytes) < 1.1 * path.stat().st_size
    [output] = engine.generate(["the"], SamplingParams(max_tokens=1))
    assert [checkpoints.TOKENS[i] for i in output.prompt_token_ids] == ["t", "he"]


def test_a_q6_k_vocabulary_is_widened_to_q8_0(tmp_path):
    path, types = tmp_path / "model.gguf", {"token_embd": "Q6_K", "": "Q4_0"}
    engine, errors = serve(path, "cpu", "qwen2", "yarn", types, tie_word_embeddings=True)
    assert errors.mean() < 0.03  # Rounding to 8 bits, in the embeddings and in the output.
    assert engine.call(weight_bytes) < 1.3 * path.stat().st_size


def test_yarn_typed_without_theta_keeps_the_models_theta(tmp_path):
    unscaled = {"rope.scaling.type": "none", "context_length": 128}
    typed = {"rope_scaling": {"type": "yarn", "factor": 4, "beta_fast": 16}}
    path, options = tmp_path / "model.gguf", {"hf_overrides": typed}
    _, errors = serve(path, "cpu", "qwen3", "yarn", {}, keys=unscaled, options=options)
    assert errors.max() < LOGPROB_TOLERANCE
