"""Who takes part in the serving race. Each contender can `measure(case)`."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

CORES = sorted(os.sched_getaffinity(0))
CACHE_SETTINGS = ("VLLM_CACHE_ROOT", "TORCHINDUCTOR_CACHE_DIR", "NUMBA_CACHE_DIR")


class Engine:
    """A `vllm.LLM` in a process of its own, which sleeps between measurements."""

    def __init__(
        self, log: Path, options: dict[str, Any], peer: Path | None, cache: Path | None
    ) -> None:
        """`peer` is the virtual environment of vLLM's C++ CPU build; without it, ours runs.
        `cache` is a folder to use in place of the usual caches of compiled code.
        """
        options = {"max_model_len": 4224, "max_num_seqs": 16, "dtype": "bfloat16", **options}
        python = Path(sys.executable)
        # The second lets the script hand a function to its own worker, to weigh the model.
        environment = {"HWPLUGIN_DEVICE": "cpu", "VLLM_ALLOW_INSECURE_SERIALIZATION": "1"}
        if peer:
            python, environment = peer / "bin/python", _peer_environment(peer)
        if cache:
            environment |= dict.fromkeys(CACHE_SETTINGS, str(cache))
        reading, writing = os.pipe()
        script = Path(__file__).with_name("serving_engine.py")
        self._log, self._figures, self._start = log, os.fdopen(reading), time.perf_counter()
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [python, script, json.dumps(options), str(writing)],
                env=os.environ | environment | {"VLLM_NO_USAGE_STATS": "1"},
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                pass_fds=[writing],
                text=True,
            )
        os.close(writing)

    def seconds_to_ready(self) -> float:
        """Wait for the first token."""
        self.measure("first_token")
        return time.perf_counter() - self._start

    def measure(self, case: str) -> Any:
        print(case, file=self._process.stdin, flush=True)
        if not (line := self._figures.readline()):
            raise SystemExit(f"An engine stopped during {case}; see {self._log}")
        return json.loads(line)

    def close(self) -> None:
        self._process.communicate()
        self._figures.close()


def _peer_environment(peer: Path) -> dict[str, str]:
    """Intel's OpenMP runtime, which the build expects, and every core at work."""
    return {
        "PATH": f"{peer / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "LD_PRELOAD": os.pathsep.join(map(str, peer.glob("lib/libiomp5.so"))),
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, CORES)),
        "VLLM_CPU_KVCACHE_SPACE": "2",
    }


class LlamaCpp:
    """llama.cpp's own benchmark, which leaves out sampling and scheduling."""

    SIZES = {"prefill": ["-p", "512", "-n", "0"], "decode": ["-p", "0", "-n", "64"]}  # noqa: RUF012

    def __init__(self, llama_bench: Path, model: Path) -> None:
        self._command = [llama_bench, "-m", model, "-t", str(len(CORES)), "-r", "1", "-o", "json"]

    def measure(self, case: str) -> float:
        warm_up = ["--no-warmup"] if case == "prefill" else []  # it would be a second prefill
        run = subprocess.run(
            [*self._command, *self.SIZES[case], *warm_up], capture_output=True, check=True
        )
        return json.loads(run.stdout)[0]["avg_ts"]

    def close(self) -> None:
        """It runs only while it measures."""
