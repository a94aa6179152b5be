"""Simulated Gaudi and Ascend devices. They hold real values and say nothing about speed.

`gaudi/` and `ascend/` hold stand-ins for the vendors' packages. As with the real ones,
importing a stand-in is what makes its device exist.
"""

import importlib
import os
import sys
from pathlib import Path

from tests.simulator.device import record

__all__ = ["environment", "load", "record"]

HERE = Path(__file__).parent
STAND_INS = {
    "hpu": (HERE / "gaudi", "habana_frameworks.torch"),
    "npu": (HERE / "ascend", "torch_npu"),
}


def load(device):
    """Make `device` exist in this process."""
    folder, package = STAND_INS[device]
    sys.path.append(str(folder))
    importlib.import_module(package)


def environment(device):
    """The environment of a child process that finds `device`'s vendor software installed."""
    folders = [HERE.parents[1]] + ([STAND_INS[device][0]] if device in STAND_INS else [])
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))}
