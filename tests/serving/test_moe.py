from types import SimpleNamespace

import pytest
import torch

from vllm_hwplugin.serving import moe


def test_the_bias_sways_the_choice_but_not_the_weights():
    weights, experts = torch.empty(1, 2), torch.empty(1, 2, dtype=torch.int32)
    logits, bias = torch.tensor([[0.1, 0.6, 0.3]]).logit(), torch.tensor([1.0, 0.0, 0.0])
    moe.choose_experts("sigmoid", weights, experts, None, logits, True, bias, 7.0)
    assert experts.tolist() == [[0, 1]]
    assert weights[0].tolist() == pytest.approx([1, 6])


def test_the_cpu_runs_only_the_chosen_experts_on_their_own_tokens():
    seen = []

    def expert(number):
        return lambda x: seen.append((number, len(x))) or x * number

    method = SimpleNamespace(
        up=[expert(number) for number in range(8)],
        activate=lambda x: x,
        down=[lambda x: x] * 8,
    )
    layer = SimpleNamespace(apply_router_weight_on_input=False)
    chosen, weights = torch.tensor([[2, 5], [5, 7]]), torch.tensor([[0.5, 0.25], [1.0, 2.0]])
    result = moe.Experts.apply(method, layer, torch.ones(2, 1), weights, chosen)
    assert result.tolist() == [[2.25], [19.0]]
    assert seen == [(2, 1), (5, 2), (7, 1)]
