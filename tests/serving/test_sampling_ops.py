import numpy as np
import pytest
import torch

from vllm_hwplugin.serving import sampling_ops


def sample(logits, temperature, seeds, positions):
    rows = len(logits)
    settings = torch.arange(rows), torch.full((rows,), temperature), seeds, positions
    return sampling_ops.gumbel_sample(logits, *settings, True, False, False)


@pytest.mark.parametrize("varying", ["seed", "position"])
def test_samples_follow_the_softmax(varying):
    draws, logits = 3000, torch.tensor([0.0, 1.0, -torch.inf, 2.0, -1.0])
    counter, constant = torch.arange(draws), torch.full((draws,), -5)
    keys = (counter, constant.abs()) if varying == "seed" else (constant, counter)
    counts = sample(logits.expand(draws, -1), 2.0, *keys).bincount(minlength=5)
    expected = draws * (logits / 2).softmax(0)
    assert counts[2] == 0
    assert ((counts - expected) ** 2 / expected).nansum() < 16.3  # chi-squared, p = 0.001


def test_temperature_zero_is_the_largest_logit():
    logits = torch.tensor([[0.0, 3.0, 2.9], [5.0, 1.0, 0.0]], dtype=torch.bfloat16)
    assert sample(logits, 0.0, torch.arange(2), torch.arange(2)).tolist() == [1, 0]


@pytest.mark.parametrize(("use_k", "use_p"), [(True, False), (False, True), (True, True)])
def test_top_k_top_p_keeps_what_vllm_keeps(use_k, use_p):
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits = torch.from_numpy(np.random.default_rng(0).normal(0, 3, (5, 300))).float()
    top_k = torch.tensor([1, 7, 50, 300, 300]) if use_k else None
    top_p = torch.tensor([0.5, 1.0, 0.9, 0.01, 1.0]) if use_p else None
    ours = sampling_ops.keep_top_k_top_p(logits.clone(), top_k, top_p)
    assert ours.equal(apply_top_k_top_p_pytorch(logits, top_k, top_p))


def biased(logits, allowed=(), bias=None, min_len=0, stops=(), grammar=0):
    """One row, which samples the token at position 5."""

    def row(values, dtype=torch.int32):
        return torch.tensor([len(values)]), torch.tensor([[*values, 0]], dtype=dtype)

    bias, logits = bias or {}, torch.tensor([logits])
    num_stop, stop_ids = row(stops)
    sampling_ops.apply_logit_bias(
        logits,
        torch.tensor([0]),
        torch.tensor([4]),
        *row(allowed),
        *row(bias),
        row(bias.values(), torch.float32)[1],
        torch.tensor([min_len]),
        num_stop,
        torch.tensor([grammar]),
        stop_ids,
        bool(grammar),
    )
    return logits[0].tolist()


def test_logit_bias():
    never = -torch.inf
    assert biased([1.0, 2.0, 3.0], allowed=[1, 2], bias={0: 9, 2: -1}) == [never, 2, 2]
    assert biased([1.0, 2.0, 3.0], min_len=6, stops=[2]) == [1, 2, never]
    assert biased([1.0, 2.0, 3.0], min_len=5, stops=[2]) == [1, 2, 3]
    assert biased([never, never, 3.0], min_len=6, stops=[2], grammar=1) == [never, never, 3]
