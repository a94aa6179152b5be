"""Which kernel gets a call, what it costs on a device, and the self-check."""

import importlib
import sys

import pytest
import torch

from hwplugin_ops.rope import (
    BackendError,
    Rope,
    RopeSpec,
    backend_problems,
    call_counts,
    choice,
    interleaved_axes,
    sectioned_axes,
    self_check,
)
from tests import simulator
from tests.ops.rope.helpers import (
    Target,
    assert_rounded_once,
    make_positions,
    make_table,
    oracle,
    random,
)

BF16 = torch.bfloat16
PLAIN = RopeSpec(128, 128)
HABANA = "habana_frameworks.torch.hpex.kernels"


@pytest.fixture(autouse=True)
def devices():
    simulator.load("hpu")
    simulator.load("npu")
    choice._warn_once.cache_clear()


def inputs_on(device, spec=PLAIN, dtype=BF16):
    query, key = (random(5, heads, spec.head_size, dtype=dtype) for heads in (3, 2))
    tensors = make_positions(spec, 5), make_table(spec.rotary_dim, dtype), query, key
    return Target("auto", device).put(*tensors)


def assert_right(rope, positions, table, query, key):
    result, _ = rope.apply(positions, table, query, key)
    assert_rounded_once(result, oracle(rope.spec, positions, table, query), query)


@pytest.mark.parametrize(
    ("soc", "spec", "dtype", "kernel"),
    [
        (220, PLAIN, BF16, "npu_mrope"),
        (250, RopeSpec(128, 128, axes=sectioned_axes([16, 24, 24])), BF16, "npu_mrope"),
        (220, RopeSpec(80, 80), torch.float32, "npu_mrope"),
        (220, RopeSpec(80, 80), BF16, "npu_rotary_mul"),
        (220, RopeSpec(128, 128, axes=interleaved_axes([24, 20, 20])), BF16, "npu_rotary_mul"),
        (220, RopeSpec(128, 128, axes=sectioned_axes([32, 16, 16])), BF16, "npu_rotary_mul"),
        (220, RopeSpec(128, 64, trailing=True), BF16, "npu_rotary_mul"),
        (220, RopeSpec(900, 900), BF16, "torch"),
        (200, PLAIN, torch.float16, "npu_rotary_mul on 310P"),
        (200, PLAIN, BF16, "torch"),
        (200, RopeSpec(128, 128, False), torch.float16, "torch"),
        (260, PLAIN, BF16, "torch"),
    ],
)
def test_ascend_stays_within_each_operators_limits(monkeypatch, soc, spec, dtype, kernel):
    monkeypatch.setenv("SIMULATED_SOC_VERSION", str(soc))
    rope = Rope(spec)
    assert rope.choice("npu", dtype).kernel.name == kernel
    with simulator.record() as log:
        assert_right(rope, *inputs_on("npu", spec, dtype))
    used = [name.removeprefix("npu::") for name in log.ops if name.startswith("npu::")]
    assert used == ([] if kernel == "torch" else [kernel.split()[0]])


@pytest.mark.parametrize(
    ("device", "spec", "prepared", "operations"),
    [
        ("hpu", PLAIN, True, 2),
        ("hpu", PLAIN, False, 6),
        ("hpu", RopeSpec(128, 64), True, 4),
        ("hpu", RopeSpec(128, 128, axes=interleaved_axes([24, 20, 20])), False, 8),
        ("npu", PLAIN, True, 2),
        ("npu", PLAIN, False, 2),
        ("npu", RopeSpec(128, 64), True, 4),
        ("npu", RopeSpec(128, 64), False, 2),
    ],
)
def test_device_operations_for_each_call(device, spec, prepared, operations):
    rope = Rope(spec)
    *source, query, key = inputs_on(device, spec)
    apply, source = (rope.apply_rows, rope.gather(*source)) if prepared else (rope.apply, source)
    with simulator.record() as first:
        apply(*source, query, key)
    with simulator.record() as later:
        apply(*source, query, key)
    assert first.syncs == later.syncs == 0
    assert later.ops.total() == operations, later.ops


def test_falling_through_is_logged_once_with_the_reason(caplog):
    for tokens in (1, 2):
        query = random(tokens, 128).double()
        Rope(PLAIN).apply(torch.arange(tokens), make_table(128), query, None)
    assert caplog.messages == [
        "RoPE uses the reference back end instead of cpu: numba does not take torch.float64"
    ]


def test_a_forced_back_end_does_not_fall_through(monkeypatch):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "npu")
    spec = RopeSpec(900, 900)
    with pytest.raises(BackendError, match=r"from 2 to 895, got 900.*These can: reference"):
        Rope(spec).apply(*inputs_on("npu", spec))
    with pytest.raises(BackendError, match=r"runs on npu, not cpu.*These can: cpu, reference"):
        Rope(spec).apply(*inputs_on("cpu", spec))


def test_an_unknown_back_end_lists_the_valid_ones(monkeypatch):
    monkeypatch.setenv("HWPLUGIN_BACKEND", "gaudi")
    with pytest.raises(BackendError, match=r"'gaudi'.*auto, hpu, npu, cpu, triton, reference"):
        Rope(PLAIN)


def test_missing_vendor_software_is_the_reason(monkeypatch):
    monkeypatch.setitem(sys.modules, HABANA, None)
    result = Rope(PLAIN).choice("hpu", BF16)
    assert result.backend == "reference" and HABANA in result.refusals["hpu"]
    problems = backend_problems()
    assert HABANA in problems["hpu"] and problems["cpu"] is None


@pytest.mark.parametrize("learner", ["table", "query", "key"])
def test_gradients_are_not_dropped(learner):
    names = ("positions", "table", "query", "key")
    inputs = dict(zip(names, inputs_on("cpu", dtype=torch.float32), strict=True))
    rope = Rope(PLAIN)
    rope.apply(**inputs)
    inputs[learner].requires_grad_()
    sum(x.sum() for x in rope.apply(**inputs)).backward()
    assert inputs[learner].grad.any()


@pytest.mark.parametrize("dtype", [BF16, torch.float32], ids=str)
def test_a_right_kernel_passes_its_self_check(target, dtype, caplog):
    spec = RopeSpec(128, 64, axes=sectioned_axes([8, 12, 12]))
    assert self_check(target.rope(spec), target.device, dtype).backend == target.backend
    assert not caplog.messages


def flip_sin(kernel):
    return lambda x, cos, sin, *rest: kernel(x, cos, -sin, *rest)


def crash(kernel):
    def fail(*arguments):
        raise RuntimeError("graph compile failed")

    return fail


@pytest.mark.parametrize(
    ("fault", "message"), [(flip_sin, ", allowed "), (crash, "graph compile failed")]
)
def test_a_faulty_kernel_is_withdrawn(monkeypatch, caplog, fault, message):
    rope, inputs, habana = Rope(PLAIN), inputs_on("hpu"), importlib.import_module(HABANA)
    rope.apply(*inputs)
    monkeypatch.setattr(habana, "apply_rotary_pos_emb", fault(habana.apply_rotary_pos_emb))
    result, before = self_check(rope, "hpu", BF16), call_counts["reference"]
    assert result.backend == "reference"
    assert message in result.refusals["hpu"] and message in caplog.text
    assert_right(rope, *inputs)
    assert call_counts["reference"] == before + 1
    with pytest.raises(BackendError, match=message):
        self_check(Rope(PLAIN, "hpu"), "hpu", BF16)


def test_ascends_second_operator_stands_in_for_a_faulty_first(monkeypatch):
    monkeypatch.setattr("torch_npu.npu_mrope", lambda positions, q, k, *rest, **options: (q, k))
    rope = Rope(PLAIN)
    assert self_check(rope, "npu", BF16).kernel.name == "npu_rotary_mul"
    assert_right(rope, *inputs_on("npu"))
