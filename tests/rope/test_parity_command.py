"""`vllm-hwplugin parity`."""

import json

import pytest
from typer.testing import CliRunner

from hwplugin_ops.rope import forget_self_checks
from tests.rope.helpers import HAS_TRANSFORMERS_5
from vllm_hwplugin.cli import app
from vllm_hwplugin.parity import cases

needs_transformers_5 = pytest.mark.skipif(
    not HAS_TRANSFORMERS_5,
    reason="--model reads configs as Transformers 5 does",
)


@pytest.fixture
def parity(monkeypatch):
    """Runs the command on two cases. `test_parity_table.py` runs them all."""
    monkeypatch.setattr(cases, "CASES", [cases.named("Qwen3-8B"), cases.named("vision tower")])
    for name in ("VLLM_PLUGINS", "VLLM_LOGGING_LEVEL", "TRANSFORMERS_VERBOSITY"):
        monkeypatch.setenv(
            name, "" if name == "VLLM_PLUGINS" else "error"
        )  # The command sets them.
    return lambda *args: CliRunner().invoke(app, ["parity", *args], catch_exceptions=False)


def test_it_has_a_row_for_each_variant_back_end_and_dtype(parity):
    result = parity("--device", "cpu", "--json")

    report = json.loads(result.stdout)
    assert result.exit_code == 0 and report["versions"]["vllm"]
    assert len({(row["variant"], row["backend"], row["dtype"]) for row in report["rows"]}) == 12
    assert all(0 < row["error"] <= row["tolerance"] for row in report["rows"])


@pytest.mark.parametrize("device", ["hpu", "npu"])
def test_a_stand_in_is_not_reported_as_hardware(parity, device):
    result = parity("--device", device)

    assert result.exit_code == 0
    assert f"Device: {device}, simulated" in result.stdout


def test_a_wrong_kernel_is_a_finding(parity, wrong_habana_kernel):
    result = parity("--device", "hpu", "--json")

    statuses = {(row["backend"], row["status"]) for row in json.loads(result.stdout)["rows"]}
    assert result.exit_code == 1
    assert statuses == {("hpu", "FAIL"), ("reference", "ok")}


def test_a_back_end_that_runs_nothing_is_a_finding(parity, monkeypatch):
    monkeypatch.setattr("torch_npu.npu.get_soc_version", lambda: 999)
    forget_self_checks()

    result = parity("--device", "npu")

    assert result.exit_code == 1
    assert "the npu back end ran no case" in result.stdout and "999" in result.stdout


@needs_transformers_5
@pytest.mark.parametrize(
    ("settings", "variant"),
    [
        (cases.scaled("yarn", 1e6, 4.0, 128, mrope_section=[16, 16, 16]), "mrope"),
        (cases.PHI | {"original_max_position_embeddings": 128}, "longrope"),
    ],
)
def test_it_takes_a_models_settings(parity, tmp_path, settings, variant):
    config = {"model_type": "llama", "head_dim": 96, "max_position_embeddings": 512}
    (tmp_path / "config.json").write_text(json.dumps(config | {"rope_parameters": settings}))

    result = parity("--device", "cpu", "--model", str(tmp_path), "--json")

    assert result.exit_code == 0
    assert {(row["variant"], row["cases"]) for row in json.loads(result.stdout)["rows"]} == {
        (variant, 2)
    }


@pytest.mark.parametrize(
    ("backend", "arguments", "cause"),
    [
        ("", ["--device", "tpu"], "choose from auto, hpu"),
        ("fast", ["--device", "cpu"], "unknown back end 'fast'"),
        ("hpu", ["--device", "cpu"], "does not run on cpu"),
        ("", ["--device", "cpu", "--model", __file__], "line 1"),
    ],
)
def test_bad_input_is_one_line(parity, monkeypatch, backend, arguments, cause):
    monkeypatch.setenv("HWPLUGIN_BACKEND", backend)

    result = parity(*arguments)

    assert result.exit_code == 2
    assert cause in result.stderr and len(result.stderr.strip().splitlines()) == 1
