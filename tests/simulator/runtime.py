"""What `torch.hpu` and `torch.npu` have in common: cards, memory and the hccl back end."""

import os
import types

import torch
import torch.distributed as dist

from tests.simulator.device import HOST, relabel

CARDS = int(os.environ.get("SIMULATED_CARDS", 2))
MEMORY = int(os.environ.get("SIMULATED_MEMORY", 1 << 30))


def make_runtime(device_type, card_name):
    """Only calls that the vendors document, and the few that torch itself makes."""
    runtime = types.ModuleType(f"torch.{device_type}")
    runtime.initialised_in = None

    def initialise():
        if runtime.initialised_in not in (None, os.getpid()):
            raise RuntimeError(f"Cannot re-initialize {device_type} in a forked subprocess")
        runtime.initialised_in = os.getpid()

    def get_device_name(device=None):
        initialise()
        return f"simulated {card_name} (not hardware)"

    def mem_get_info(device=None):
        initialise()
        return MEMORY, MEMORY

    runtime.is_available = lambda: CARDS > 0
    runtime.device_count = lambda: CARDS
    runtime.current_device = lambda: 0
    runtime.synchronize = lambda: None
    runtime.get_device_name = get_device_name
    runtime.mem_get_info = mem_get_info
    runtime.Stream, runtime.Event = type("Stream", (), {}), type("Event", (), {})
    runtime._lazy_init = initialise
    runtime._is_in_bad_fork = lambda: False
    runtime.manual_seed_all = lambda seed: None
    runtime.get_rng_state = lambda device=None: torch.get_rng_state()
    runtime.set_rng_state = lambda state, device=None: None
    runtime.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    return runtime


def _on_host(value):
    if isinstance(value, list):
        return [_on_host(item) for item in value]
    if not isinstance(value, torch.Tensor):
        return value
    if value.is_cpu:
        raise RuntimeError("hccl takes device tensors, but got a CPU tensor")
    return relabel(value, HOST)


class Hccl(dist.ProcessGroup):
    """Collectives on device tensors alone, carried by gloo."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(store, rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):
        return "hccl"

    group_name = None

    def _set_group_name(self, name):
        self.group_name = name

    def _carried(name):
        return lambda self, *args: getattr(self.gloo, name)(*map(_on_host, args))

    allgather = _carried("allgather")
    allreduce = _carried("allreduce")
    broadcast = _carried("broadcast")
    recv = _carried("recv")
    send = _carried("send")

    def all_gather_single(self, output, tensor, *options):
        return self.allgather([list(output.chunk(self.size()))], [tensor])


def register_hccl(device_type):
    if "hccl" not in dist.Backend.backend_list:
        dist.Backend.register_backend("hccl", Hccl, devices=[device_type])
