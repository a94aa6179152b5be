"""Runs the functions of `probes` in a child process, and outlives it."""

import multiprocessing
import signal
from multiprocessing.connection import Connection
from typing import Any, Self

from vllm_hwplugin.devices import DeviceError
from vllm_hwplugin.errors import BadInput, one_line

TIME_LIMIT_SECONDS = 300


class ProbeFailed(RuntimeError):
    """A probe found a fault, raised, crashed or hung."""


def _serve(connection: Connection) -> None:
    from vllm_hwplugin.doctor import probes

    while request := connection.recv():
        name, args = request
        try:
            connection.send(getattr(probes, name)(*args))
        except BadInput as error:
            connection.send(error)
        except (ProbeFailed, DeviceError, SystemExit) as error:
            connection.send(ProbeFailed(one_line(error)))
        except Exception as error:
            connection.send(ProbeFailed(f"{type(error).__name__}: {one_line(error)}"))


class Examiner:
    """One child serves probe after probe, as imports are slow. A dead one is replaced."""

    def __init__(self) -> None:
        self._child: Any = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._child:
            self._stop()

    def run(self, name: str, *args: Any) -> Any:
        if self._child is None:
            context = multiprocessing.get_context("spawn")
            self._connection, far_end = context.Pipe()
            self._child = context.Process(target=_serve, args=(far_end,))
            self._child.start()
            far_end.close()
        try:
            self._connection.send((name, args))
            if not self._connection.poll(TIME_LIMIT_SECONDS):
                self._stop()
                raise ProbeFailed(f"no answer within {TIME_LIMIT_SECONDS} s")
            result = self._connection.recv()
        except (EOFError, ConnectionError):
            code = self._stop()
            cause = signal.strsignal(-code) if code < 0 else f"exit status {code}"
            raise ProbeFailed(f"it ended the process ({cause})") from None
        if isinstance(result, Exception):
            raise result
        return result

    def _stop(self) -> int:
        child, self._child = self._child, None
        child.kill()
        child.join()
        return child.exitcode
