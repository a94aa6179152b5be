import os

import pytest

from hwplugin_ops.rope import forget_self_checks
from tests import simulator
from tests.ops.rope.helpers import Target

PLACES = [("reference", "cpu"), ("cpu", "cpu"), ("hpu", "hpu"), ("npu", "npu")]
# test_targets.py runs the tests again in processes with these settings.
if os.environ.get("TRITON_INTERPRET") == "1":
    PLACES = [("triton", "cpu")]
elif os.environ.get("NUMBA_CPU_NAME") == "generic":
    PLACES = [("cpu", "cpu")]


@pytest.fixture(params=PLACES, ids=lambda place: place[0], scope="session")
def target(request):
    backend, device = request.param
    if device != "cpu":
        simulator.load(device)
    return Target(backend, device)


@pytest.fixture(autouse=True)
def fresh_choices(monkeypatch):
    monkeypatch.delenv("HWPLUGIN_BACKEND", raising=False)
    yield
    forget_self_checks()
