"""The reference against the formula in float64, with and without buckets, on each device."""

import numpy as np
import pytest
import torch

from hwplugin_ops.attention import AttentionSpec, Buckets, passes, reference, round_up
from tests import simulator
from tests.ops.attention.test_cpu import BATCHES, BLOCK, LAYERS, make_batch

BUCKETS = Buckets(tokens=(1, 128, 512), sequences=(1, 4), context=(64, 333))


def formula(spec, query, keys, values):
    """The last `len(query)` positions of one sequence; arrays are `[tokens, heads, size]`."""
    result = np.zeros((*query.shape[:2], spec.value_size))
    for token, head in np.ndindex(*query.shape[:2]):
        shared = head // (query.shape[1] // keys.shape[1])
        distance = len(keys) - len(query) + token - np.arange(len(keys))
        scores = keys[:, shared] @ query[token, head] * spec.scale
        if spec.soft_cap:
            scores = spec.soft_cap * np.tanh(scores / spec.soft_cap)
        if spec.alibi_slopes is not None:
            scores -= float(spec.alibi_slopes[head]) * np.abs(distance)
        seen = (np.abs(distance) < (spec.window or np.inf)) & ((distance >= 0) | (not spec.causal))
        weights = np.exp(scores) * seen
        sink = 0 if spec.sinks is None else np.exp(float(spec.sinks[head]))
        result[token, head] = weights @ values[:, shared] / (weights.sum() + sink)
    return result


@pytest.mark.parametrize("device", ["cpu", "hpu", "npu"])
@pytest.mark.parametrize("layer", LAYERS)
def test_matches_the_formula(layer, device, monkeypatch):
    monkeypatch.setitem(passes.MOST_KEYS, passes.TILE, 700)  # so that a batch needs many passes
    if device != "cpu":
        simulator.load(device)
    heads, kv_heads, key_size, value_size, settings = LAYERS[layer]
    spec = AttentionSpec(key_size, value_size, key_size**-0.5, **settings)
    moved = {name: x.to(device) if torch.is_tensor(x) else x for name, x in vars(spec).items()}
    sequences, generator = BATCHES["mixed"], np.random.default_rng(0)
    sizes = [(heads, key_size), (kv_heads, key_size), (kv_heads, value_size)]
    texts = [[generator.normal(size=(length, *size)) for size in sizes] for _, length in sequences]
    blocks, entry = make_batch(sequences).block_table.size + 1, key_size + value_size
    cache = torch.zeros(blocks, kv_heads, BLOCK, key_size if spec.latent else entry, device=device)

    for step in ([(length, length) for _, length in sequences], sequences):
        batch = make_batch(step)
        batch.buckets = None if device == "cpu" else BUCKETS
        real = int(batch.query_start[-1])
        padding = [(0, round_up(real, BUCKETS.tokens) - real), (0, 0), (0, 0)]
        new = [[x[-count:] for x in text] for text, (count, _) in zip(texts, step, strict=True)]
        query, key, value = (
            torch.from_numpy(np.pad(np.concatenate(parts), padding)).float().to(device)
            for parts in zip(*new, strict=True)
        )
        output = torch.empty(len(query), heads, value_size, device=device)
        with simulator.record() as log:
            stored_value = None if spec.latent else value
            reference.attend(AttentionSpec(**moved), query, key, stored_value, cache, batch, output)
        assert log.syncs == 0

    expected = [
        formula(spec, queries[-count:], keys, keys[..., :value_size] if spec.latent else values)
        for (queries, keys, values), (count, _) in zip(texts, sequences, strict=True)
    ]
    np.testing.assert_allclose(output.cpu()[:real], np.concatenate(expected), atol=1e-5)
    assert not output.cpu()[real:].any()
