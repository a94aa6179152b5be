"""Registers the simulated `hpu` device, as importing Intel's bridge registers the real one."""

import os

import torch

from tests.simulator import device, runtime

__version__ = "0+simulator"


def _set_device(index):
    if index and runtime.CARDS < 8 and "HABANA_VISIBLE_MODULES" not in os.environ:
        raise RuntimeError("With fewer than 8 cards and no HABANA_VISIBLE_MODULES, use card 0")
    os.environ.setdefault("HLS_MODULE_ID", str(index))


def _empty_cache():
    if hpu.initialised_in:
        raise RuntimeError("Allocator for hpu is not a DeviceAllocator")


torch.accelerator.empty_cache = _empty_cache
hpu = runtime.make_runtime("hpu", "Gaudi")
hpu.set_device = _set_device
device.install("hpu", hpu)
runtime.register_hccl("hpu")
