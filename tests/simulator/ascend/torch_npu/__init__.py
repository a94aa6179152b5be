"""A stand-in for `torch_npu`. Importing it registers the simulated `npu` device."""

import os

import torch

from tests.simulator import device, runtime

__version__ = "0+simulator"

A2 = 220


def _set_device(card):
    index = card if isinstance(card, int) else torch.device(card).index
    if index is None or not 0 <= index < runtime.CARDS:
        raise RuntimeError(f"Invalid device: {card}")


def npu_fusion_attention(*args, **kwargs):
    raise NotImplementedError("Transformers imports this name, but nothing here may call it")


npu = runtime.make_runtime("npu", "Ascend 910B")
npu.set_device = _set_device
npu.get_soc_version = lambda: int(os.environ.get("SIMULATED_SOC_VERSION", A2))
device.install("npu", npu)
runtime.register_hccl("npu")

from .rotary import npu_mrope, npu_rotary_mul  # noqa: E402, F401 (they need the device)
