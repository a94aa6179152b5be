"""The host operations of vLLM's sampler. `requests` gives each row of logits its request."""

import numpy as np
import torch
from torch import Tensor


def gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """Draw a token for each row. The noise depends on seed and position alone, not the batch."""
    scores = logits.float().numpy()
    sampled = scores.argmax(-1)
    rows = requests.numpy()
    for row in np.flatnonzero(temperatures.numpy()[rows]):
        seed = int(seeds[rows[row]]) % 2**64
        candidates = np.flatnonzero(scores[row] > -np.inf)
        if not len(candidates):
            continue
        # In float32, one draw in eight million is 0, and that token would win whatever its score.
        generator = np.random.default_rng([seed, int(positions[row])])
        noise = generator.standard_exponential(size=int(scores.shape[1]))
        temperature = float(temperatures[rows[row]]) if apply_temperature else 1.0
        noisy = scores[row, candidates] / temperature - np.log(noise[candidates])
        sampled[row] = candidates[noisy.argmax()]
    return torch.from_numpy(sampled)


def keep_top_k_top_p(logits: Tensor, top_k: Tensor | None, top_p: Tensor | None) -> Tensor:
    """Mask all but the k likeliest tokens, then all but the fewest that hold p of the rest.

    Tokens that tie with the last one kept are kept too.
    """
    if top_k is None and top_p is None:
        return logits
    vocabulary = logits.shape[1]
    for row, scores in enumerate(logits.numpy()):
        k = vocabulary if top_k is None else int(top_k[row])
        p = 1.0 if top_p is None else float(top_p[row])
        if k == vocabulary and p == 1.0:
            continue
        descending = np.sort(scores)[::-1]  # values alone sort ten times faster than indices
        descending = descending[descending >= descending[k - 1]]
        if p < 1.0:
            mass = np.cumsum(np.exp(descending - descending[0]), dtype=np.float64)
            descending = descending[: np.searchsorted(mass, p * mass[-1]) + 1]
        scores[scores < descending[-1]] = -np.inf
    return logits


def apply_logit_bias(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed_ids: Tensor,
    num_biased: Tensor,
    biased_ids: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stop: Tensor,
    has_grammar: Tensor,
    stop_ids: Tensor,
    any_has_grammar: bool,
) -> None:
    """`allowed_token_ids`, `logit_bias` and `min_tokens`, in that order."""
    for row, request, position in zip(logits, requests.tolist(), positions.tolist(), strict=True):
        if len(allowed := allowed_ids[request, : num_allowed[request]]):
            kept = row[allowed]
            row.fill_(-torch.inf)
            row[allowed] = kept
        biased = slice(int(num_biased[request]))
        row[biased_ids[request, biased]] += biases[request, biased]
        if position + 1 < min_lens[request]:
            stops = stop_ids[request, : num_stop[request]]
            kept = row[stops]
            row[stops] = -torch.inf
            if has_grammar[request] and row.max() == -torch.inf:
                row[stops] = kept  # the grammar allows nothing but the end


HOST_OPS = (gumbel_sample, apply_logit_bias)
