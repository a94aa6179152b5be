"""What makes a rotation a position embedding, on seeded random inputs."""

import functools

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.rope.helpers import DEVICES, ONE_OF_EACH, V4
from vllm_hwplugin.parity import formula
from vllm_hwplugin.parity.layers import our_layer

seeded = settings(
    max_examples=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
variants = st.integers(0, len(ONE_OF_EACH) - 1)
devices = st.sampled_from(DEVICES)
seeds = st.integers(0, 2**31)
position_lists = st.lists(st.integers(0, 127), min_size=1, max_size=9)


@functools.cache
def layer_of(variant, device):
    return our_layer(ONE_OF_EACH[variant], device=device)


def noise(variant, tokens, seed):
    shape = (tokens, 2, ONE_OF_EACH[variant].head_size)
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def turn(variant, device, positions, x, **kwargs):
    positions = torch.as_tensor(positions).to(device)
    return layer_of(variant, device)(positions, x.clone().to(device), **kwargs)[0].cpu()


@seeded
@given(variants, devices, position_lists, seeds)
def test_the_norm_is_kept(variant, device, positions, seed):
    x = noise(variant, len(positions), seed)
    magnitude = formula.magnitude(ONE_OF_EACH[variant])

    norms = turn(variant, device, positions, x).norm(dim=-1)

    torch.testing.assert_close(norms, float(magnitude) * x.norm(dim=-1), rtol=1e-5, atol=0)


@seeded
@given(variants, devices, st.integers(0, 127), st.integers(0, 127), st.integers(1, 128), seeds)
def test_the_dot_product_depends_on_the_distance_alone(variant, device, first, second, shift, seed):
    pair = noise(variant, 2, seed)

    def score(shift):
        query, key = turn(variant, device, [first + shift, second + shift], pair)
        return (query * key).sum().item()

    assert score(shift) == pytest.approx(score(0), abs=1e-3)


@seeded
@given(devices, position_lists, seeds)
def test_the_inverse_undoes(device, positions, seed):
    variant = ONE_OF_EACH.index(V4)
    x = noise(variant, len(positions), seed)

    back = turn(variant, device, positions, turn(variant, device, positions, x), inverse=True)

    torch.testing.assert_close(back, x, rtol=0, atol=1e-5)


@seeded
@given(variants, devices, position_lists, seeds)
def test_a_token_does_not_depend_on_its_neighbours(variant, device, positions, seed):
    x = noise(variant, len(positions), seed)

    together = turn(variant, device, positions, x)

    assert torch.equal(together[-1:], turn(variant, device, positions[-1:], x[-1:]))
