"""Declares kernels, and runs them on the threads of torch's own OpenMP runtime."""

import ctypes
import inspect
import struct
import threading
from collections.abc import Callable
from typing import Annotated, Any

import torch
from llvmlite import ir
from numba import types
from numba.core.compiler_lock import global_compiler_lock

from . import codec
from .compiler import entry_address, fingerprint
from .memory import Pointer
from .vector import helper, primitive

Constant = Annotated[int, "fixed when compiling"]
Launch = Callable[..., None]

# Importing torch has put its OpenMP runtime among the process's global symbols.
_parallel = ctypes.CDLL(None).GOMP_parallel
_parallel.argtypes = (ctypes.c_void_p, ctypes.c_char_p, ctypes.c_uint, ctypes.c_uint)
_parallel.restype = None
_Entry = ctypes.CFUNCTYPE(None, ctypes.c_char_p)


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.workspace = torch.empty(0, dtype=torch.uint8, device="cpu")
        # While set, this is told of each launch: the code's address, threads, packed arguments.
        self.observer: Callable[[int, int, bytes], None] | None = None


state = _ThreadState()


class Kernel:
    """Decorates `body(thread, threads, ...)`, which every thread of a team runs.

    Each further parameter is annotated `Pointer`, `int`, `float` (float32) or `Constant`.
    """

    def __init__(self, body: Callable[..., None]) -> None:
        self._body, self._source = body, fingerprint(body)
        self._parameters = list(inspect.signature(body, eval_str=True).parameters.values())[2:]
        self._launches: dict[tuple[Any, ...], Launch] = {}

    def specialize(self, *choices: torch.dtype | int) -> Launch:
        """Compile, or load from the cache, with a dtype for each `Pointer` and a value for each
        `Constant`, in the order of the parameters.

        Returns `launch(threads, *arguments)`, which takes all parameters but the constants.
        """
        launch = self._launches.get(choices)
        if launch is None:
            with global_compiler_lock:
                launch = self._launches.get(choices) or self._build(choices)
                self._launches[choices] = launch
        return launch

    def _build(self, choices: tuple[Any, ...]) -> Launch:
        open_names = [p.name for p in self._parameters if p.annotation not in (int, float)]
        chosen = dict(zip(open_names, choices, strict=True))
        parameters, layout = [], "="
        for parameter in self._parameters:
            if parameter.annotation == Constant:
                parameters.append(types.literal(chosen[parameter.name]))
            elif parameter.annotation is float:
                parameters.append(types.float32)
                layout += "f4x"
            else:
                is_int = parameter.annotation is int
                parameters.append(types.int64 if is_int else Pointer(chosen[parameter.name]))
                layout += "q"
        address = entry_address(self._body, self._source, tuple(parameters))
        pack, run_alone = struct.Struct(layout).pack, _Entry(address)

        def launch(threads: int, *arguments: float) -> None:
            packed = pack(*arguments)
            if state.observer:
                state.observer(address, threads, packed)
            if threads == 1:
                run_alone(packed)
            else:
                _parallel(address, packed, threads, 0)

        return launch


def threads_for(work: int, grain: int) -> int:
    """As many of torch's threads as get `grain` units of `work` each."""
    return 1 if work < 2 * grain else min(torch.get_num_threads(), work // grain)


def workspace(size: int) -> int:
    """The address of `size` bytes, aligned to 64, that the calling thread's kernels all reuse."""
    if state.workspace.numel() < size:
        size = 1 << (size - 1).bit_length()
        state.workspace = torch.empty(size, dtype=torch.uint8, device="cpu")
    return state.workspace.data_ptr()


@helper
def share(count: int, thread: int, threads: int) -> tuple[int, int]:
    """The start and the end of this thread's part of `range(count)`."""
    return count * thread // threads, count * (thread + 1) // threads


@primitive
def barrier(typing: Any) -> Any:
    """Wait until every thread of the team is here."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        codec.call(builder, "GOMP_barrier", ir.VoidType())

    return types.none(), generate
