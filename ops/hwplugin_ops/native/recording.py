"""Records the kernels that a function launches, to run them again without Python.

This is to the CPU what a CUDA graph is to a GPU, on the same terms: the function must do the same
work on the same memory each time, and what it reads must stay alive.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Container
from functools import partial
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from . import codec
from .codec import I32, I64
from .launch import Kernel, share, state, threads_for
from .memory import Pointer, load_first, store_first
from .rows import FLOATS
from .vector import primitive

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty}
# Besides pointwise operators and reductions, these are run again by torch.
_REPEATABLE = {
    *(aten._to_copy, aten.cat, aten.clone, aten.constant_pad_nd, aten.copy_, aten.embedding),
    *(aten.index_select, aten.native_layer_norm, aten.gelu, aten.mm, aten.addmm),
}
_ON_CPU = torch.DispatchKeySet(torch.DispatchKey.CPU)
_HEAD = 3  # a launch in a program: the code's address, threads, number of arguments; then those


@primitive
def _launch(typing: Any, address: Any, threads: Any, arguments: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address, threads, arguments = values
        entry = ir.FunctionType(ir.VoidType(), [arguments.type])
        code = builder.inttoptr(address, entry.as_pointer())
        with builder.if_else(builder.icmp_signed("==", threads, I64(1))) as (alone, together):
            with alone:
                builder.call(code, [arguments])
            with together:
                team = builder.trunc(threads, I32)
                codec.call(builder, "GOMP_parallel", ir.VoidType(), code, arguments, team, I32(0))

    return types.none(types.int64, types.int64, arguments), generate


@Kernel
def _play(thread: int, threads: int, program: Pointer, start: int, end: int) -> None:
    while start < end:
        _launch(program[start], program[start + 1], program + start + _HEAD)
        start += _HEAD + program[start + 2]


@Kernel
def _add(thread: int, threads: int, a: Pointer, b: Pointer, out: Pointer, count: int) -> None:
    first, last = share((count + 15) // 16, thread, threads)
    for i in range(16 * first, 16 * last, 16):
        total = load_first(a + i, count - i, 16) + load_first(b + i, count - i, 16)
        store_first(out + i, total, count - i)


class Recording(TorchDispatchMode):
    """`with Recording() as recording: result = f()` runs `f`. Unless `recording.obstacle` names
    an operator that cannot be repeated, `recording.replay()` then computes `result` anew.

    `inlined` names operators besides our own that are Python functions and may be looked into.
    """

    def __init__(self, inlined: Container[Any] = ()) -> None:
        super().__init__()
        self.obstacle: str | None = None
        self._inlined = inlined
        self._words: list[int] = []
        self._program = np.empty(0, dtype=np.int64)
        self._torch_calls: list[tuple[int, Callable[[], Any]]] = []  # and where in the program
        self._kept: list[Any] = []
        self._free: dict[int, list[Tensor]] = defaultdict(list)

    def __enter__(self) -> "Recording":
        state.observer = self._note_launch
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        state.observer = None
        self._program = np.array(self._words, dtype=np.int64)

    def places_of(self, address: int) -> np.ndarray:
        """Where launches were given `address`, for `redirect`."""
        return np.flatnonzero(self._program == address)

    def redirect(self, places: np.ndarray, address: int) -> None:
        self._program[places] = address

    def replay(self) -> None:
        play, address, start = _play.specialize(torch.int64), self._program.ctypes.data, 0
        for end, call in self._torch_calls:
            play(1, address, start, end)
            call()
            start = end
        play(1, address, start, len(self._program))

    def _note_launch(self, address: int, threads: int, packed: bytes) -> None:
        self._words += [address, threads, len(packed) // 8, *memoryview(packed).cast("q")]
        self._kept.append(state.workspace)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.obstacle:
            return op(*args, **kwargs)
        if op.namespace == "hwplugin" or op in self._inlined:
            return self._look_into(partial(op.redispatch, _ON_CPU), args, kwargs)
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            return self._look_into(op.decompose, args, kwargs)
        if op is aten.add.Tensor and not kwargs and _are_alike(*args):
            out = self._pooled(torch.empty_like(args[0]))
            launch, count = _add.specialize(*[out.dtype] * 3), out.numel()
            launch(threads_for(count, 16384), *map(Tensor.data_ptr, (*args, out)), count)
            return out
        result = op(*args, **kwargs)
        if op.overloadpacket in _ALLOCATIONS:
            return self._pooled(result)
        if _is_repeatable(op):
            self._torch_calls.append((len(self._words), partial(_repeat, op, args, kwargs, result)))
        elif op is aten.lift_fresh.default or not (op.is_view or op is aten._unsafe_view.default):
            self.obstacle = str(op)
        return result

    def _look_into(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        super().__enter__()
        try:
            return function(*args, **kwargs)
        finally:
            super().__exit__(None, None, None)

    def _pooled(self, like: Tensor) -> Tensor:
        """Memory that outlives the tensor. Later layers reuse it, so it stays in the cache."""
        size = like.untyped_storage().nbytes()
        if not size:
            return like
        free = self._free[size]
        memory = free.pop() if free else like.new_empty(size, dtype=torch.uint8)
        self._kept.append(memory)
        loan = memory.numpy()
        weakref.finalize(loan, free.append, memory)
        return torch.frombuffer(loan, dtype=like.dtype).as_strided(like.shape, like.stride())


def _is_repeatable(op: Any) -> bool:
    is_simple = torch.Tag.pointwise in op.tags or torch.Tag.reduction in op.tags
    reaches_python = torch.Tag.data_dependent_output in op.tags
    return op.overloadpacket in _REPEATABLE or (is_simple and not reaches_python)


def _are_alike(a: Tensor, b: Any) -> bool:
    is_same = isinstance(b, Tensor) and (a.shape, a.dtype) == (b.shape, b.dtype)
    return is_same and a.dtype in FLOATS and a.is_contiguous() and b.is_contiguous()


def _repeat(op: Any, args: Any, kwargs: Any, result: Any) -> None:
    again = op(*args, **kwargs)
    if isinstance(result, Tensor):
        result.copy_(again)
    else:
        torch._foreach_copy_(tree_leaves(result), tree_leaves(again))
