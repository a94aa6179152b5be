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


@pytest.fixture
def wrong_habana_kernel(monkeypatch):
    """The stand-in with the sign of sin flipped."""
    from habana_frameworks.torch.hpex import kernels

    right = kernels.apply_rotary_pos_emb
    monkeypatch.setattr(
        kernels, "apply_rotary_pos_emb", lambda x, cos, sin, *rest: right(x, cos, -sin, *rest)
    )
    forget_self_checks()
