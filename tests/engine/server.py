"""The real `vllm serve` command, on a loopback port."""

import contextlib
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import httpx
import openai
import psutil

from tests import simulator

VLLM = Path(sys.executable).with_name("vllm")
START_LIMIT = 600


@dataclass
class Server:
    process: subprocess.Popen
    url: str
    log_file: Path

    @property
    def client(self):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key="unused", max_retries=0)

    @property
    def log(self):
        return self.log_file.read_text()

    def processes(self):
        root = psutil.Process(self.process.pid)
        return [root, *root.children(recursive=True)]

    def rope_calls(self):
        """By worker: calls of each RoPE back end and vendor operator since this was last asked."""
        reply = httpx.post(f"{self.url}/collective_rpc", json={"method": "rope_calls"}, timeout=60)
        return reply.json()["results"]


class WorkerProbe:
    """vLLM mixes this into the worker, through --worker-extension-cls."""

    def rope_calls(self):
        from hwplugin_ops.rope import call_counts

        if not hasattr(self, "device_log"):
            self.recording = simulator.record()
            self.device_log = self.recording.__enter__()
        counts = {**call_counts, **{op: n for op, n in self.device_log.ops.items() if "rot" in op}}
        call_counts.clear()
        self.device_log.ops.clear()
        return counts


def environment(device):
    """With `device`'s stand-in installed, and nothing but the command line to choose it."""
    variables = simulator.environment(device)
    variables.pop("HWPLUGIN_DEVICE", None)
    return variables | {"SIMULATED_MEMORY": str(1 << 27), "VLLM_SERVER_DEV_MODE": "1"}


def survivors(processes, timeout=60):
    _, alive = psutil.wait_procs(processes, timeout=timeout)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


@contextlib.contextmanager
def serve(folder, model, device, flags, **variables):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [VLLM, "serve", model, "--host", "127.0.0.1", "--port", str(port), *flags.split()]
    command += ["--worker-extension-cls", f"{__name__}.WorkerProbe"]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=environment(device) | variables
        )
    server = Server(process, f"http://127.0.0.1:{port}", Path(log.name))
    try:
        _wait_until_healthy(server)
        yield server
    finally:
        if process.poll() is None:
            family = server.processes()
            process.terminate()
            for left in survivors(family):
                left.kill()


def _wait_until_healthy(server):
    for _ in range(2 * START_LIMIT):
        assert server.process.poll() is None, server.log[-8000:]
        with contextlib.suppress(httpx.TransportError):
            if httpx.get(f"{server.url}/health").is_success:
                return
        time.sleep(0.5)
    raise TimeoutError(server.log[-8000:])
