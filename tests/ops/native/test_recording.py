import pytest
import torch

from hwplugin_ops.layers import gated_activation, rms_norm
from hwplugin_ops.linear import linear, pack
from hwplugin_ops.native.recording import Recording


@torch.inference_mode()
def test_a_replay_computes_the_result_of_new_input():
    torch.manual_seed(0)
    up, down, gain = pack(torch.randn(512, 64)), pack(torch.randn(64, 256)), torch.randn(64)
    calls = []

    def model(x):
        calls.append(x)
        for _ in range(3):
            hidden = gated_activation(linear(rms_norm(x, gain, 1e-5, 0.0), up), "silu")
            x = x + linear(hidden, down)
            x = (x.T.contiguous().T / x.abs().amax()).mul_(2)  # torch's own, between kernels
        return x

    x = torch.randn(5, 64)
    with Recording() as recording:
        result = model(x)
    assert recording.obstacle is None and torch.equal(result, model(x))
    for _ in range(2):
        expected = model(x.normal_())
        calls.clear()
        recording.replay()
        assert torch.equal(result, expected) and not calls


@torch.inference_mode()
def test_launches_can_be_pointed_at_other_memory():
    first, second, gain = torch.randn(8), torch.randn(8), torch.ones(8)
    with Recording() as recording:
        result = rms_norm(first, gain, 0.0, 0.0)
    recording.redirect(recording.places_of(first.data_ptr()), second.data_ptr())
    recording.replay()
    assert torch.equal(result, rms_norm(second, gain, 0.0, 0.0))


@pytest.mark.parametrize(
    "function", [lambda x: x * x[0].item(), lambda x: x[x > 1], lambda x: x + torch.tensor(2)]
)
@torch.inference_mode()
def test_work_that_may_depend_on_values_is_an_obstacle(function):
    x = torch.arange(1.0, 4.0)
    with Recording() as recording:
        result = function(x)
    assert recording.obstacle and torch.equal(result, function(x))
