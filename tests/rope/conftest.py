import pytest

from hwplugin_ops.rope import forget_self_checks
from tests import simulator
from vllm_hwplugin import rope


@pytest.fixture(scope="session")
def accelerators():
    simulator.load("hpu")
    simulator.load("npu")


@pytest.fixture(autouse=True)
def registered(accelerators, monkeypatch):
    monkeypatch.delenv("HWPLUGIN_BACKEND", raising=False)
    rope.register()
    yield
    forget_self_checks()
