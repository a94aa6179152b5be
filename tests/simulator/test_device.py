"""The simulator's strictness is what the accelerator tests rest on."""

import pytest
import torch

from tests import simulator


@pytest.fixture(params=["hpu", "npu"])
def values(request):
    simulator.load(request.param)
    return torch.arange(4.0).to(request.param)


def test_holds_real_values(values):
    assert (values[1:] * 2).cpu().tolist() == [2, 4, 6]


def test_refuses_mixed_devices(values):
    with pytest.raises(RuntimeError, match="same device"):
        values + torch.ones(4)


@pytest.mark.parametrize(
    ("action", "syncs"),
    [
        (lambda x: x.sin() + 1, 0),
        (lambda x: x.cpu(), 1),
        (lambda x: x.sum().item(), 1),
        (lambda x: x.nonzero(), 1),
        (lambda x: x[x > 1], 1),
    ],
)
def test_counts_what_makes_the_host_wait(values, action, syncs):
    with simulator.record() as log:
        action(values)
    assert log.syncs == syncs


def test_holds_float64_as_float32(values):
    assert (values.double() + 1e-10).cpu()[1] == 1
