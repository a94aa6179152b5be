import pytest
import torch

from hwplugin_ops import layers
from hwplugin_ops.layers import reference

DTYPES = [torch.float32, torch.bfloat16]


def inputs(dtype):
    torch.manual_seed(0)
    for shape in [(0, 8), (1, 2), (3, 5, 64), (70, 1000)]:
        x = torch.randn(shape).mul(8).to(dtype)
        yield x
        yield torch.cat([x, x], dim=-1)[..., 1 : 1 + shape[-1]]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("offset", [0.0, 1.0])
def test_norms_match_the_reference(dtype, offset):
    for x in inputs(dtype):
        settings = torch.randn(x.shape[-1]).to(dtype), 0.1, offset
        torch.testing.assert_close(layers.rms_norm(x, *settings), reference.rms_norm(x, *settings))
        both = x, torch.randn_like(x), *settings
        torch.testing.assert_close(layers.add_rms_norm(*both), reference.add_rms_norm(*both))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", ["silu", "gelu_tanh"])
def test_activations_match_the_reference(dtype, name):
    extremes = torch.tensor([[-1e4, 1e4, 0, torch.nan, 1, 1, 1, 1]], dtype=dtype)
    for x in [*inputs(dtype), extremes]:
        actual, expected = layers.gated_activation(x, name), reference.gated_activation(x, name)
        torch.testing.assert_close(actual, expected, equal_nan=True)


def test_shapes_that_do_not_fit_are_refused():
    x = torch.ones(2, 9)
    with pytest.raises(ValueError, match="a weight for each channel"):
        layers.rms_norm(x, torch.ones(8), 0.1, 0.0)
    with pytest.raises(ValueError, match="a residual like x"):
        layers.add_rms_norm(x, x[:1], torch.ones(9), 0.1, 0.0)
    with pytest.raises(ValueError, match="cannot apply a gated silu"):
        layers.gated_activation(x, "silu")
