"""vLLM's own plugin loader, in a new process, with a vendor's mock installed beside us."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.engine

ENTRY_POINTS = """
[vllm.platform_plugins]
vendor = {package}:register
[vllm.general_plugins]
vendor_ops = {package}:register_ops
"""
START_UP = """
import json, sys
device, metadata, place = sys.argv[1:]
sys.path.insert(int(place), metadata)
sys.argv = ["vllm", "--device", device]

from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.model_executor.custom_op import op_registry_oot
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

load_general_plugins()
if device == "npu":
    from vllm_ascend.worker import NPUWorker
    NPUWorker()
AsyncEngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args()
classes = {name: cls.__name__ for name, cls in op_registry_oot.items()}
print(json.dumps({"platform": type(current_platform).__name__} | classes))
"""
FIRST, LAST = 0, 99  # Plugins load in the order of `sys.path`.


@pytest.mark.parametrize(
    ("package", "device", "place", "plain"),
    [
        ("vllm_gaudi", "hpu", FIRST, "HwRotaryEmbedding"),
        ("vllm_gaudi", "hpu", LAST, "HwRotaryEmbedding"),
        ("vllm_ascend", "npu", LAST, "Ascend"),
    ],
)
def test_the_vendor_keeps_the_platform_and_we_supply_rope(tmp_path, package, device, place, plain):
    metadata = tmp_path / f"{package}-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Name: {package}\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text(ENTRY_POINTS.format(package=package))
    mocks = Path(__file__).with_name("mock_plugins")
    environment = os.environ | {"PYTHONPATH": str(mocks), "HWPLUGIN_DEVICE": ""}

    command = [sys.executable, "-c", START_UP, device, tmp_path, str(place)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)

    assert result.returncode == 0, result.stderr
    found = json.loads(result.stdout.splitlines()[-1])
    assert found["platform"] == "VendorPlatform"
    assert found["RotaryEmbedding"] == plain
    assert found["Llama3RotaryEmbedding"] == "HwLlama3RotaryEmbedding"
