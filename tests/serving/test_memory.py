from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file
from vllm.config import CacheConfig

from vllm_hwplugin.serving import memory

GIB = 1 << 30
REQUEST, PAGE = 1 << 20, 1 << 10


def machine(monkeypatch, device, free, total=64 * GIB):
    platform = SimpleNamespace(device_type=device, free_and_total_memory=lambda: (free, total))
    monkeypatch.setattr(memory, "current_platform", platform)


def config(requests=256, workers=1, model=None, **cache):
    return SimpleNamespace(
        cache_config=CacheConfig(**cache),
        scheduler_config=SimpleNamespace(max_num_seqs=requests),
        parallel_config=SimpleNamespace(local_world_size=workers, world_size=workers),
        load_config=SimpleNamespace(load_format="auto"),
        model_config=SimpleNamespace(
            model=model, revision=None, quantization=None, dtype=torch.float32
        ),
    )


def cache_bytes(**settings):
    layer = SimpleNamespace(
        max_memory_usage_bytes=lambda _: REQUEST, spec=SimpleNamespace(page_size_bytes=PAGE)
    )
    return memory.kv_cache_bytes(config(**settings), [layer] * 32)


def test_cpu_takes_no_more_than_requests_can_use_nor_half_of_what_is_free(monkeypatch):
    machine(monkeypatch, "cpu", free=8 * GIB)
    assert cache_bytes(requests=4) == 32 * (4 * REQUEST + PAGE)
    assert cache_bytes() == 4 * GIB
    assert cache_bytes(workers=2) == 2 * GIB
    assert cache_bytes(gpu_memory_utilization=0.75) == 6 * GIB


def test_cpu_respects_a_containers_limit(monkeypatch):
    monkeypatch.setattr("vllm.utils.cpu_resource_utils.get_cgroup_memory_limit", lambda: GIB)
    monkeypatch.setattr("vllm.utils.cpu_resource_utils.get_cgroup_memory_usage", lambda: GIB // 2)
    assert cache_bytes() == GIB // 4


def test_accelerator_takes_what_is_free_but_a_reserve(monkeypatch):
    machine(monkeypatch, "hpu", free=40 * GIB)
    assert cache_bytes(gpu_memory_utilization=0.75) == 24 * GIB
    with pytest.raises(ValueError, match=r"40\.00 GiB of 64\.00 GiB.*--gpu-memory-utilization"):
        cache_bytes(gpu_memory_utilization=0.25)
    with pytest.raises(ValueError, match=r"--kv-cache-memory-bytes asks for 50\.00 GiB"):
        cache_bytes(kv_cache_memory_bytes=50 * GIB)


def test_weights_that_do_not_fit(monkeypatch, tmp_path):
    weights = {"w": torch.zeros(8 << 20, dtype=torch.bfloat16)}
    save_file(weights, tmp_path / "model.safetensors", metadata={"format": "pt"})
    machine(monkeypatch, "npu", free=20 << 20)
    memory.check_weights_fit(config(model=str(tmp_path), workers=2))
    with pytest.raises(ValueError, match=r"need 0\.03 GiB.*0\.02 GiB is free.*--dtype bfloat16"):
        memory.check_weights_fit(config(model=str(tmp_path)))
