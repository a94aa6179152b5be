"""The choice of device and platform, and `--device`."""

import argparse
import os
import sys
from importlib.metadata import EntryPoint

import pytest

import vllm_hwplugin
from tests import simulator
from vllm_hwplugin import device_flag, devices

GAUDI = EntryPoint("hpu", "vllm_gaudi:register", "vllm.platform_plugins")
ASCEND = EntryPoint("ascend", "vllm_ascend:register", "vllm.platform_plugins")
ACTIVE = EntryPoint("other", "os:getcwd", "vllm.platform_plugins")
FAILING = EntryPoint("failing", "no_such_module:register", "vllm.platform_plugins")


@pytest.fixture
def choose(monkeypatch):
    """On a machine that has the given plugins, built-in platform and vendor software."""

    def choose(device, plugins=(), built_in=None, software=None):
        software = software or {}
        packages = {devices.ACCELERATORS[name].package.split(".")[0] for name in software}
        monkeypatch.setenv("HWPLUGIN_DEVICE", device)
        monkeypatch.setattr(devices, "entry_points", lambda group: plugins)
        monkeypatch.setattr(devices, "_built_in_platform", lambda: built_in)
        monkeypatch.setattr(devices, "can_serve", lambda: True)
        monkeypatch.setattr(devices, "find_spec", lambda name: name in packages)
        monkeypatch.setattr(devices, "why_unusable", lambda name: software.get(name, "absent"))
        choice = devices.choose_platform()
        return choice.device, choice.owner, choice.overrides_rope

    return choose


@pytest.mark.parametrize(
    ("device", "machine", "expected"),
    [
        ("auto", {}, ("cpu", "hwplugin", True)),
        ("auto", {"software": {"hpu": None}}, ("hpu", "hwplugin", True)),
        ("auto", {"software": {"hpu": "no driver", "npu": None}}, ("npu", "hwplugin", True)),
        ("auto", {"software": {"npu": "no driver"}}, ("cpu", "hwplugin", True)),
        ("auto", {"built_in": "cuda"}, ("cuda", "vllm", False)),
        ("auto", {"plugins": [ACTIVE]}, ("other", "other", False)),
        ("auto", {"plugins": [FAILING]}, ("cpu", "hwplugin", True)),
        ("auto", {"plugins": [ASCEND]}, ("npu", "vllm-ascend", True)),
        ("hpu", {"plugins": [GAUDI]}, ("hpu", "vllm-gaudi", True)),
        ("cpu", {"software": {"hpu": None}, "built_in": "cuda"}, ("cpu", "hwplugin", True)),
        ("cuda", {"built_in": "cuda"}, ("cuda", "vllm", True)),
    ],
)
def test_choice(choose, device, machine, expected):
    assert choose(device, **machine) == expected


@pytest.mark.parametrize(
    ("device", "machine", "message"),
    [
        ("gpu", {}, "unknown device 'gpu'; choose from auto, hpu, npu, cpu, cuda"),
        ("hpu", {"software": {"hpu": "no driver"}}, "no driver.*--device cpu"),
        ("cuda", {}, "finds no GPU"),
        ("cpu", {"plugins": [GAUDI]}, "vllm-gaudi claims.*VLLM_PLUGINS=hwplugin"),
    ],
)
def test_refusal(choose, device, machine, message):
    with pytest.raises(devices.DeviceError, match=message):
        choose(device, **machine)
    with pytest.raises(SystemExit, match=message):  # which vLLM cannot swallow
        vllm_hwplugin.register_platform()


def test_a_vendor_plugin_that_is_filtered_out_does_not_count(choose, monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "hwplugin")
    assert choose("cpu", plugins=[GAUDI]) == ("cpu", "hwplugin", True)


def test_vllm_target_device_cannot_turn_hpu_into_cpu(choose, monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    with pytest.raises(devices.DeviceError, match="VLLM_TARGET_DEVICE"):
        choose("hpu", software={"hpu": None})


def test_software_without_a_card(monkeypatch):
    simulator.load("hpu")
    assert devices.why_unusable("hpu") is None
    monkeypatch.setattr("tests.simulator.runtime.CARDS", 0)
    assert devices.why_unusable("hpu") == "habana_frameworks.torch finds no Gaudi card"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("bin/vllm serve m --device npu", "npu"),
        ("bin/vllm serve m --device=npu --device-ids 0", "npu"),
        ("bin/vllm serve m --config serve.yaml", "hpu"),
        ("bin/vllm serve m --config serve.yaml --device npu", "npu"),
        ("bin/vllm serve m", "cpu"),
        ("-m vllm.entrypoints.openai.api_server --device npu", "npu"),
        ("train.py --device npu", "cpu"),
    ],
)
def test_flag(monkeypatch, tmp_path, command, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "serve.yaml").write_bytes("device: hpu\r\nport: 8001\r\n".encode("utf-8-sig"))
    words = command.split()
    monkeypatch.setattr(sys, "orig_argv", ["python", *words])
    monkeypatch.setattr(sys, "argv", words[1:] if words[0] == "-m" else words)
    monkeypatch.setenv("HWPLUGIN_DEVICE", "cpu")
    device_flag.export()
    assert os.environ["HWPLUGIN_DEVICE"] == expected

    parser = argparse.ArgumentParser()
    device_flag.add_to(parser)
    assert ("--device" in parser.format_help()) == ("vllm" in command)
