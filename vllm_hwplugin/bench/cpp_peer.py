"""vLLM's C++ CPU kernel. That build cannot share a process with ours, so a child runs it."""

import json
import os
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import psutil
import torch
from torch import Tensor

from vllm_hwplugin.bench import timing
from vllm_hwplugin.bench.workload import Workload
from vllm_hwplugin.errors import BadInput, one_line

WORKER = Path(__file__).with_name("cpp_worker.py")
LONGEST_SPIN_SECONDS = 0.3


class CppPeer:
    def __init__(self, process: subprocess.Popen, answers: IO[str], folder: Path) -> None:
        self._process, self._answers, self._folder = process, answers, folder
        self.version: str = self._answer()

    def load(self, workload: Workload, table: Tensor) -> bool:
        """Hand over the tensors, strides and all. Returns whether the kernel rotates them right."""
        workload.restore()
        path = self._folder / "job.pt"
        job = {name: getattr(workload, name) for name in ("positions", "query", "key", "checked")}
        job |= {"table": table, "neox": workload.case.neox, "threads": torch.get_num_threads()}
        torch.save(job, path)
        self._ask(str(path))
        return workload.is_right(torch.load(path, weights_only=True))

    def sample(self) -> float:
        _wait_for_idle_threads(os.getpid())
        seconds = timing.sample(self._ask)
        _wait_for_idle_threads(self._process.pid)
        return seconds

    def _ask(self, request: str | int) -> float:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if line := self._answers.readline():
            return json.loads(line)
        self._process.wait()
        log = (self._folder / "log").read_text(errors="replace").strip()
        raise BadInput(f"vLLM's C++ kernel did not run: {log.rpartition(os.linesep)[2]}")


def _wait_for_idle_threads(pid: int) -> None:
    """OpenMP's threads spin for a while after their work, and would slow the other process."""
    deadline = time.monotonic() + LONGEST_SPIN_SECONDS
    others = [thread.id for thread in psutil.Process(pid).threads() if thread.id != pid]
    while time.monotonic() < deadline and any(map(_is_running, others)):
        time.sleep(0.001)


def _is_running(thread_id: int) -> bool:
    try:
        return psutil.Process(thread_id).status() == psutil.STATUS_RUNNING
    except psutil.NoSuchProcess:
        return False


@contextmanager
def start(python: Path) -> Iterator[CppPeer]:
    reader, writer = os.pipe()
    with (
        tempfile.TemporaryDirectory() as folder,
        open(Path(folder) / "log", "w") as log,
        os.fdopen(reader) as answers,
    ):
        try:
            # -P keeps the script's folder off the module path.
            process = subprocess.Popen(
                [python, "-P", WORKER, str(writer)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[writer],
                # vLLM's CPU build binds its threads when it serves. Unbound, two can wake on one
                # core, and each call then waits for a tick of the scheduler.
                env={**os.environ, "OMP_PROC_BIND": "true"},
                text=True,
            )
        except OSError as error:
            raise BadInput(f"cannot run {python}: {one_line(error)}") from None
        finally:
            os.close(writer)
        with process:
            yield CppPeer(process, answers, Path(folder))
