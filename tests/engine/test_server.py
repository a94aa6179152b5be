"""`vllm serve` as users start it."""

import subprocess

import httpx
import pytest

from benchmarks import load
from tests.engine.checkpoints import SMOLLM
from tests.engine.expect import expected_tokens, prompts_of
from tests.engine.server import VLLM, environment, serve, survivors

pytestmark = pytest.mark.engine

QUESTION = {
    "model": SMOLLM,
    "messages": [{"role": "user", "content": "What is the capital of France?"}],
    "temperature": 0,
    "max_tokens": 7,
}
ANSWER = "The capital of France is Paris."


def test_chat_with_default_settings_then_sigterm(tmp_path):
    with serve(tmp_path, SMOLLM, "cpu", "") as server:
        server.rope_calls()
        plain = server.client.chat.completions.create(**QUESTION)
        chunks = server.client.chat.completions.create(**QUESTION, stream=True)
        streamed = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        assert plain.choices[0].message.content == streamed == ANSWER
        assert server.rope_calls() == [{"cpu": 2 * 7 * 30}]
        assert "vllm-hwplugin: device cpu (" in server.log
        assert "platform CpuPlatform, RoPE back end cpu" in server.log

        family = server.processes()
        server.process.terminate()
        assert survivors(family) == []


def test_chat_on_the_simulated_hpu(tmp_path):
    flags = "--device hpu --dtype float32 --max-model-len 128 --max-num-seqs 1"
    flags += " --max-num-batched-tokens 64"
    with serve(tmp_path, SMOLLM, "hpu", flags, SIMULATED_MEMORY=str(1 << 30)) as server:
        server.rope_calls()
        reply = server.client.chat.completions.create(**QUESTION)
        assert reply.choices[0].message.content == ANSWER
        # Seven steps of 30 layers, and the Habana kernel takes query and key in turn.
        assert server.rope_calls() == [{"hpu": 7 * 30, "hpu::rotary_pos_embedding": 2 * 7 * 30}]
        assert "device hpu (simulated Gaudi (not hardware)" in server.log
        assert "Warming up: 100%" in server.log


def test_hpu_without_gaudi_software_is_a_short_error():
    result = subprocess.run(
        [VLLM, "serve", SMOLLM, "--device", "hpu", "--host", "127.0.0.1"],
        env=environment("cpu"),
        capture_output=True,
        text=True,
    )
    assert result.returncode == 1
    assert "Traceback" not in result.stdout + result.stderr
    last_line = result.stderr.splitlines()[-1]
    assert "habana_frameworks.torch does not import" in last_line and "--device cpu" in last_line


def test_load(tmp_path, checkpoint):
    flags = "--dtype float32 --max-model-len 256 --block-size 16 --num-gpu-blocks-override 32"
    with serve(tmp_path, checkpoint("llama3"), "cpu", flags) as server:
        report = load.run(server.url, server.process.pid)
        assert report.faults == []
        assert report.answered + report.refused + report.cancelled == 500
        assert min(report.answered, report.refused, report.cancelled, report.preemptions) > 20
        assert report.memory_growth < 0.02

        # Each is past a limit of the sampler, where it would otherwise end the engine.
        for excess in (
            {"allowed_token_ids": [5] * 2000},
            {"min_tokens": 2, "stop_token_ids": list(range(300))},
        ):
            body = {"prompt": [5], "max_tokens": 4, **excess}
            assert httpx.post(f"{server.url}/v1/completions", json=body).status_code == 400
        assert httpx.get(f"{server.url}/health").is_success


def test_the_cpu_serves_beside_vendor_software(tmp_path, checkpoint):
    flags = "--device cpu --dtype float32 --max-model-len 64 --enforce-eager"
    model, (prompt,) = checkpoint("llama3"), prompts_of(5)
    with serve(tmp_path, model, "npu", flags) as server:
        request = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "return_token_ids": True}
        (answer,) = httpx.post(f"{server.url}/v1/completions", json=request).json()["choices"]
        assert [answer["token_ids"]] == expected_tokens(model, [prompt], 4)
        assert "vllm-hwplugin: device cpu (" in server.log
