import numpy as np
import pytest
import torch

from hwplugin_ops.attention import SCALE_BYTES, AttentionSpec, PagedBatch, cpu, reference

BLOCK = 16
# (new tokens, length) of each sequence.
BATCHES = {
    "one long decode": [(1, 333)],
    "first token": [(1, 1)],
    "prefill": [(150, 150)],
    "mixed": [(1, 40), (3, 3), (70, 201), (2, 97), (5, 64), (1, 17)],
}
# heads, key heads, key size, value size, settings
LAYERS = {
    "grouped": (9, 3, 64, 64, {}),
    "odd sizes": (7, 1, 23, 10, {}),
    "window": (2, 2, 32, 32, {"window": 20}),
    "encoder": (4, 2, 16, 16, {"causal": False}),
    "encoder window": (4, 2, 16, 16, {"causal": False, "window": 9}),
    "soft cap": (4, 2, 16, 16, {"soft_cap": 1.5}),
    "sinks": (6, 1, 16, 16, {"sinks": torch.linspace(-2, 6, 6), "window": 50}),
    "alibi": (6, 3, 16, 16, {"alibi_slopes": torch.linspace(0.01, 0.5, 6)}),
    "latent": (16, 1, 72, 64, {"latent": True}),
}


def make_batch(sequences):
    counts, lengths = np.array(sequences, dtype=np.int32).T
    width = lengths.max() // BLOCK + 1
    table = 1 + np.random.default_rng(0).permutation(len(lengths) * width).astype(np.int32)
    table = table.reshape(-1, width)
    slots = [
        row[position // BLOCK] * BLOCK + position % BLOCK
        for row, (count, length) in zip(table, sequences, strict=True)
        for position in range(length - count, length)
    ]
    starts = np.concatenate([[0], counts.cumsum()]).astype(np.int32)
    return PagedBatch(starts, lengths, table, np.array(slots))


def run(attend, layer, sequences, dtype, cache_dtype):
    """Fill the cache with the past, then take the step. Returns its output and the cache."""
    heads, kv_heads, key_size, value_size, settings = layer
    spec = AttentionSpec(key_size, value_size, key_size**-0.5, **settings)
    entry = key_size + value_size * (not spec.latent) + SCALE_BYTES * (cache_dtype == torch.int8)
    blocks = make_batch(sequences).block_table.size + 1
    cache = torch.zeros(blocks, BLOCK, kv_heads, entry, dtype=cache_dtype).transpose(1, 2)
    if attend is cpu.attend and cache_dtype != torch.int8:
        cache.fill_(torch.nan)  # what no sequence wrote must not be read
    torch.manual_seed(0)
    for step in ([(length, length) for _, length in sequences], sequences):
        tokens = sum(count for count, _ in step) + 2  # two of padding
        sizes = [heads * key_size, kv_heads * key_size, kv_heads * value_size]
        query, key, value = torch.randn(tokens, sum(sizes)).to(dtype).split(sizes, dim=1)
        query, key = query.view(tokens, heads, -1), key.view(tokens, kv_heads, -1)
        value = None if spec.latent else value.view(tokens, kv_heads, -1)
        output = torch.full((tokens, heads, value_size), torch.nan, dtype=dtype)
        attend(spec, query, key, value, cache, make_batch(step), output)
    return output, cache[1:].nan_to_num()


@pytest.fixture
def five_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(5)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize(
    "dtype, cache_dtype",
    [(torch.float32, torch.float32), (torch.bfloat16, torch.bfloat16), (torch.float32, torch.int8)],
)
def test_attention_matches_the_reference(layer, dtype, cache_dtype):
    for sequences in BATCHES.values():
        actual, cache = run(cpu.attend, LAYERS[layer], sequences, dtype, cache_dtype)
        expected, expected_cache = run(
            reference.attend, LAYERS[layer], sequences, dtype, cache_dtype
        )
        assert torch.equal(cache, expected_cache)
        torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("sequences", [[(1, 2)], [(1, 333)], [(1, 5), (1, 300), (1, 7)]])
def test_contexts_that_threads_share(sequences, request):
    arguments = (3, 1, 16, 16, {"sinks": torch.ones(3)}), sequences, torch.float32, torch.float32
    expected, _ = run(reference.attend, *arguments)
    request.getfixturevalue("five_threads")
    torch.testing.assert_close(run(cpu.attend, *arguments)[0], expected)


def test_a_batch_that_points_outside_the_cache_is_refused():
    x, batch = torch.ones(1, 1, 16), make_batch([(1, 40)])
    spec = AttentionSpec(16, 16, 1.0)
    with pytest.raises(IndexError, match="outside the cache's 2 blocks"):
        cpu.attend(spec, x, x, x, torch.ones(2, 1, BLOCK, 32), batch, x.clone())
    with pytest.raises(ValueError, match="does not fit"):
        cpu.attend(spec, x, x, x, torch.ones(9, 1, BLOCK, 16), batch, x.clone())
