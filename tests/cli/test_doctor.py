import json
import os
import subprocess
import sys

import pytest

from tests import simulator
from tests.formats.samples import MODELS, write_json
from vllm_hwplugin.doctor import isolation, versions

COMMAND = [sys.executable, "-c", "from vllm_hwplugin.cli import app; app()"]


def install(folder, name, version, requires=()):
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    lines = [f"Name: {name}", f"Version: {version}", *(f"Requires-Dist: {r}" for r in requires)]
    (info / "METADATA").write_text("\n".join(lines))


@pytest.mark.parametrize(
    ("name", "version", "requires", "rule", "fits"),
    [
        ("habana-torch-plugin", "1.24.1.482", (), "habana-torch-plugin needs torch 2.11", True),
        ("habana-torch-plugin", "1.24.0.1007", (), "habana-torch-plugin needs torch 2.10", False),
        ("habana-torch-plugin", "9.0.0", (), "habana-torch-plugin needs torch of a", None),
        ("torch-npu", "2.10.0.post4", (), "torch-npu needs torch 2.10", False),
        ("torch-npu", "2.11.0", ["torch==2.11.0"], "torch-npu needs torch ==2.11.0", True),
        ("vllm-ascend", "0.23.0", (), "vllm-ascend needs vllm 0.23", False),
        ("vllm-ascend", "0.26.0", ["torch_npu>=2"], "vllm-ascend needs torch-npu", False),
        ("vllm-gaudi", "0.26.0", (), "vllm-gaudi needs vllm 0.26", True),
        ("vllm-gaudi", "0.1.dev9", (), "vllm-gaudi needs vllm of a", None),
    ],
)
def test_whether_versions_fit(tmp_path, monkeypatch, name, version, requires, rule, fits):
    install(tmp_path, "torch", "2.11.0a0+git1f2e")
    install(tmp_path, "vllm", "0.26.0+empty", ["torch==9; extra == 'other'"])
    install(tmp_path, name, version, requires)
    monkeypatch.syspath_prepend(tmp_path)
    rows = versions.fits(versions.installed())
    assert [row["fits"] for row in rows if row["rule"].startswith(rule)] == [fits]
    assert all(row["fits"] for row in rows if not row["rule"].startswith(name))


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("raise ImportError('libcuda.so is missing')", "ImportError: libcuda.so is missing"),
        ("import os; os.kill(os.getpid(), 9)", "it ended the process (Killed)"),
        ("import time; time.sleep(60)", "no answer within"),
    ],
)
def test_it_reports_when_nothing_imports(run_command, tmp_path, monkeypatch, code, cause):
    for package in ("torch", "vllm"):
        (tmp_path / f"{package}.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    if "sleep" in code:
        monkeypatch.setattr(isolation, "TIME_LIMIT_SECONDS", 0.2)
    result = run_command("doctor", "some/model", "--json")
    assert result.exit_code == 1
    assert "vllm" in result.report["versions"]
    assert [cause in finding for finding in result.report["findings"]] == [True] * 3


@pytest.mark.parametrize("args", [["--version"], ["--help"], ["check", "--help"]])
def test_help_does_not_import_torch(args):
    command = [sys.executable, "-X", "importtime", *COMMAND[1:], *args]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "typer" in imported and not imported & {"torch", "vllm"}
    assert "vllm-hwplugin" in result.stdout


@pytest.mark.engine
def test_a_models_layers_on_a_simulated_card(tmp_path):
    model = MODELS["yarn"] | {"architectures": ["Qwen3ForCausalLM"], "num_hidden_layers": 3}
    write_json(tmp_path / "config.json", model | {"dtype": "bfloat16"})
    args = ["doctor", tmp_path, "--device", "hpu", "--max-model-len", "8192", "--json"]
    environment = os.environ | simulator.environment("hpu") | {"VLLM_LOGGING_LEVEL": "INFO"}
    result = subprocess.run([*COMMAND, *args], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "RoPE" in result.stderr  # vLLM's log went there, and stdout is JSON alone.
    report = json.loads(result.stdout)
    assert (report["platform"]["device"], report["platform"]["owner"]) == ("hpu", "hwplugin")
    assert "simulated" in report["devices"][0]["found"]
    [layer] = report["rope_layers"]
    assert (layer["route"], layer["backend"], layer["uses"]) == ("vllm", "hpu", 3)
    assert "yarn" in layer["variant"].lower()
    assert layer["table_bytes"] == 8192 * 128 * 2
