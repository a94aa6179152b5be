"""The toolkit of the CPU kernels: numba with explicit vectors, on torch's threads.

@Kernel
def _scale(thread: int, threads: int, x: Pointer, count: int, factor: float) -> None:
    first, last = share((count + 15) // 16, thread, threads)
    for i in range(16 * first, 16 * last, 16):
        store_first(x + i, load_first(x + i, count - i, 16) * factor, count - i)

@torch_op(mutates=["x"])
def scale_(x: Tensor, factor: float) -> None:
    threads = threads_for(x.numel(), 32768)
    _scale.specialize(x.dtype)(threads, x.data_ptr(), x.numel(), factor)
"""

from .launch import Constant, Kernel, Launch, barrier, share, threads_for, workspace
from .memory import (
    Pointer,
    as_bfloat16,
    as_float16,
    as_float32,
    as_int16,
    as_int32,
    as_int64,
    load,
    load_first,
    padded,
    per_cache_line,
    prefetch,
    rounded_as,
    stack_floats,
    store,
    store_first,
)
from .operators import torch_op
from .vector import (
    exp,
    fma,
    helper,
    lane_numbers,
    max_lanes,
    maximum,
    reinterpret,
    repeat,
    splat,
    sum_lanes,
    where_less,
)

__all__ = [
    "Constant",
    "Kernel",
    "Launch",
    "Pointer",
    "as_bfloat16",
    "as_float16",
    "as_float32",
    "as_int16",
    "as_int32",
    "as_int64",
    "barrier",
    "exp",
    "fma",
    "helper",
    "lane_numbers",
    "load",
    "load_first",
    "max_lanes",
    "maximum",
    "padded",
    "per_cache_line",
    "prefetch",
    "reinterpret",
    "repeat",
    "rounded_as",
    "share",
    "splat",
    "stack_floats",
    "store",
    "store_first",
    "sum_lanes",
    "threads_for",
    "torch_op",
    "where_less",
    "workspace",
]
