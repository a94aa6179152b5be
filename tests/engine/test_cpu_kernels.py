"""On the CPU our kernels do the work, on one copy of the weights, and decoding is replayed."""

import pytest
import torch

from tests.engine.expect import assert_matches_transformers, greedy, prompts_of
from tests.engine.process import Engine

pytestmark = pytest.mark.engine


def torch_products_and_model_calls(llm, prompts, params):
    calls = []
    (model,) = llm.apply_model(lambda model: model)
    hook = model.register_forward_hook(lambda *_: calls.append(1))
    with torch.profiler.profile() as profile:
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
    hook.remove()
    products = {"aten::linear", "aten::mm", "aten::addmm", "aten::silu", "aten::rsqrt"}
    return products & {event.name for event in profile.events()}, len(calls)


def matrices_and_a_weight_read_back(llm):
    (model,) = llm.apply_model(lambda model: model)
    matrices = [name for name, weight in model.named_parameters() if weight.ndim == 2]
    layer = next(layer for name, layer in model.named_modules() if name.endswith("down_proj"))
    x = torch.eye(layer.weight.shape[1])
    return matrices, torch.equal(layer.quant_method.apply(layer, x).T, layer.weight)


# Llama runs through Transformers; Gemma has two groups of caches and tied embeddings.
@pytest.mark.parametrize("family", ["llama3", "gemma3"])
def test_replayed_steps_follow_new_requests(checkpoint, family):
    engine = Engine("cpu", checkpoint(family))
    engine.generate(prompts_of(40), greedy())
    engine.generate(prompts_of(20, 20, 20, seed=1), greedy())
    # Three tokens were recorded as three sequences; now they also come as one prompt.
    for prompts in (prompts_of(3, seed=2), prompts_of(90, 5, 31, seed=3)):
        assert_matches_transformers(engine, checkpoint(family), prompts)

    products, calls = engine.call(torch_products_and_model_calls, prompts_of(50, seed=4), greedy())
    assert (products, calls) == (set(), 1)  # the prompt's
    matrices, is_same_weight = engine.call(matrices_and_a_weight_read_back)
    assert is_same_weight and all("embed_tokens" in name for name in matrices)
