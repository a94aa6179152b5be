"""The benchmark's checks and arithmetic. No test here depends on how long anything takes."""

import json

import pytest
import torch

from hwplugin_ops.rope import Rope
from tests import simulator
from vllm_hwplugin.bench import contenders, summary, timing, workload
from vllm_hwplugin.parity.cases import CASES

SMALL = ("--case", "SmolLM2-135M", "--tokens", "3")


@pytest.fixture(autouse=True)
def brief_samples(monkeypatch):
    monkeypatch.setattr(timing, "SAMPLE_SECONDS", 1e-6)
    monkeypatch.setattr(timing, "ROUNDS", 3)
    monkeypatch.setenv("VLLM_PLUGINS", "")  # The command sets it; this restores it.


def test_every_kind_of_call_is_checked_timed_written_and_drawn(run_command, tmp_path):
    cases = ["SmolLM2-135M", "Ling-3.0-flash-VL", "Llama in Transformers", "vision tower"]
    output, plot = tmp_path / "rope.json", tmp_path / "rope.svg"
    options = [f"--case={case}" for case in cases]
    result = run_command(
        "bench", *options, "--tokens=3", "--json", "--output", output, "--plot", plot
    )
    assert result.exit_code == 0 and result.report == json.loads(output.read_text())
    assert result.report["backends"] == ["cpu"]
    assert [row["case"] for row in result.report["rows"]] == cases
    for row in result.report["rows"]:
        assert not row["faults"] and {"ours", "stock", "pass"} <= set(row["timings"])
    assert "vision tower" in plot.read_text()


@pytest.mark.parametrize("device", ["hpu", "npu"])
def test_a_simulated_device_is_named_as_such(run_command, device):
    simulator.load(device)
    report = run_command("bench", *SMALL, "--device", device, "--json").report
    assert report["backends"] == [device] and not report["rows"][0]["faults"]
    assert "simulated" in report["device_name"].lower()


def test_a_wrong_peer_is_named_and_not_timed(run_command, monkeypatch):
    monkeypatch.setattr(contenders, "_gaudi_algorithm", lambda table, work: (work.query, work.key))
    result = run_command("bench", *SMALL)
    assert result.exit_code == 0
    mentions = [line for line in result.stdout.splitlines() if "Gaudi" in line]
    assert mentions == ["Not timed at 3 tokens: Gaudi algorithm gives wrong numbers"]


def test_a_fault_of_ours_is_a_finding(run_command, monkeypatch):
    monkeypatch.setattr(Rope, "apply_", lambda self, positions, table, query, key: (query, key))
    result = run_command("bench", *SMALL, "--json")
    assert result.exit_code == 1
    assert "hwplugin_ops" in result.report["rows"][0]["faults"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--case", "GPT-9"), "unknown case 'GPT-9'; choose from Qwen3-8B"),
        (("--device", "tpu"), "unknown device 'tpu'"),
        (("--plot", "nowhere/rope.png"), "there is no folder nowhere"),
        (("--cpp-python", "nowhere/python"), "cannot run nowhere/python"),
        (("--cpp-python", "false"), "C++ kernel did not run"),
        (("--case", "Qwen3-8B", "--tokens", "1000000"), "limit of 1024 MiB"),
    ],
)
def test_bad_input(run_command, options, message):
    result = run_command("bench", *options)
    assert result.exit_code == 2 and message in result.stderr


def test_the_full_run_has_every_variant():
    assert {case.variant for case in workload.built_in_cases(True)} == {c.variant for c in CASES}


def test_models_pass_strided_views():
    work = workload.Workload.make(workload.built_in_cases(False)[0], 2, torch.bfloat16, "cpu")
    _, query, key = work.arguments()
    assert query.stride() == key.stride() == ((32 + 8 + 8) * 128, 1)
    assert work.rotated_bytes == 2 * (32 + 8) * 128 * 2


def test_timing_gives_the_median_for_one_call():
    seconds = iter([0.003, 0.001, 0.002])
    result = timing.measure({"unsteady": lambda: next(seconds)})["unsteady"]
    assert (result.microseconds, result.spread) == pytest.approx((2000, 0.5))
    assert timing.sample(lambda calls: calls * 2**-24) == 2**-24


def test_comparisons_take_the_faster_peer_and_keep_the_loss():
    def row(tokens, ours, stock, compiled):
        times = {"ours": ours, "stock": stock, "stock compiled": compiled}
        timings = {name: {"microseconds": time} for name, time in times.items()}
        return {"case": "A", "pairing": "NeoX", "tokens": tokens, "timings": timings}

    (result,) = summary.comparisons([row(1, 10, 5, 20), row(8, 10, 200, 80)])
    assert result["mean"] == pytest.approx(2)
    assert (result["lowest"], result["lowest_at"]) == (0.5, "A, 1 tokens")
