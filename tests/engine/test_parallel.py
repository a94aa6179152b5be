"""Two ranks, on vLLM's own executors: gloo on the CPU, and the simulator's hccl."""

import os
from pathlib import Path

import pytest

from tests.engine.checkpoints import LAYERS
from tests.engine.expect import STEPS, expected_tokens, prompts_of
from tests.engine.server import serve, survivors

pytestmark = pytest.mark.engine

SMALL = "--dtype float32 --max-model-len 256 --max-num-seqs 4 --max-num-batched-tokens 64"


def ray_on_loopback(home):
    """Variables for a private Ray cluster that talks to no other host."""
    # Without this file Ray asks the cloud providers' metadata servers where it runs.
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0")
    return {
        "HOME": str(home),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME", str(Path.home() / ".cache")),
        "RAY_ADDRESS": "local",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on Linux too, this binds it to loopback
        "RAY_USAGE_STATS_ENABLED": "0",
    }


def assert_serves(server, model, device):
    prompts = prompts_of(5, 100, 30, 17, 64)
    server.rope_calls()
    reply = server.client.completions.create(
        model=str(model),
        prompt=prompts,
        max_tokens=STEPS,
        temperature=0,
        extra_body={"ignore_eos": True, "return_token_ids": True},
    )
    assert [choice.token_ids for choice in reply.choices] == expected_tokens(model, prompts)
    first, second = server.rope_calls()
    assert first[device] == second[device] >= LAYERS // 2 * STEPS


@pytest.mark.parametrize(
    ("device", "family", "flag"),
    [
        ("cpu", "qwen3_yarn", "--pipeline-parallel-size"),
        ("cpu", "deepseek_v3", "--tensor-parallel-size"),
        ("hpu", "llama3", "--tensor-parallel-size"),
        ("npu", "llama3", "--pipeline-parallel-size"),
    ],
)
def test_two_processes_until_one_is_killed(tmp_path, checkpoint, device, family, flag):
    model = checkpoint(family)
    with serve(tmp_path, model, device, f"--device {device} {flag} 2 {SMALL}") as server:
        assert_serves(server, model, device)

        processes = server.processes()
        [process for process in processes if "Worker" in process.name()][-1].kill()
        assert server.process.wait(timeout=120) != 0
        assert survivors(processes) == []


def test_tensor_parallel_on_ray(tmp_path, checkpoint):
    model = checkpoint("qwen3_yarn")
    flags = f"--device cpu --tensor-parallel-size 2 --distributed-executor-backend ray {SMALL}"
    with serve(tmp_path, model, "cpu", flags, **ray_on_loopback(tmp_path)) as server:
        assert_serves(server, model, "cpu")
