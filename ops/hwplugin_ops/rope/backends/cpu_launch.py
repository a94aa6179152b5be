"""Prepares launches of the CPU kernel, so that a call only has to collect addresses."""

import ctypes
import mmap
import threading
from array import array
from functools import cache

import torch
from torch import Tensor

from hwplugin_ops.native import target, threads_for
from hwplugin_ops.rope.backends.cpu_kernel import Settings, rotate
from hwplugin_ops.rope.backends.cpu_lanes import HALVES, HALVES_SPLIT, NEIGHBOURS
from hwplugin_ops.rope.backends.strided import Layout
from hwplugin_ops.rope.call import Call, Rotated, Rotation, position_error

# Two registers of float32, which is one of bfloat16.
WIDEST_BLOCK = 32 if target.has("avx512f") else 16
# The elements that make it worth waking another thread.
GRAIN = 49152
# From this many bytes on, a new tensor's page faults cost more than the rotation.
HUGE_PAGES_FROM = 4 << 20

_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class _Fault(threading.local):
    """Where the kernel reports a position outside the table, and the table's limit."""

    def __init__(self) -> None:
        self.report = (ctypes.c_int64 * 2)()
        self.address = ctypes.addressof(self.report)


_fault = _Fault()


def raise_position_fault() -> None:
    """Raise if a launch from this thread has met a position outside its table."""
    position, limit = _fault.report
    if limit:
        _fault.report[1] = 0
        raise position_error(position, limit)


def bind(call: Call, layout: Layout, first: Tensor, second: Tensor, query: Tensor) -> Rotation:
    spec, tokens, rows_given = call.spec, call.tokens, call.form.rows_given
    half, in_place = spec.rotary_dim // 2, call.form.in_place
    lanes = min(WIDEST_BLOCK, 1 << (half.bit_length() - 1))
    pairs = min(half, max(lanes, spec.turning_pairs or half)) if in_place else half
    halves = HALVES_SPLIT if query.dtype == torch.bfloat16 and lanes > 1 else HALVES
    launch = rotate.specialize(
        *(torch.int64, torch.int64, torch.float32, torch.int32),
        *(second.dtype,) * 2,
        *(query.dtype,) * 4,
        halves if spec.is_neox_style else NEIGHBOURS,
        lanes,
    )
    settings = _address_of("q", _settings(call, layout, first, pairs))
    axes = _address_of("f", spec.axes or ())
    rows, axis_stride = layout.rows, layout.axis_stride
    work = tokens * (layout.query.heads + layout.key.heads) * 2 * pairs
    is_small = work < 2 * GRAIN
    allocate = _on_huge_pages if query.nbytes >= HUGE_PAGES_FROM else torch.empty_like
    sin_offset = half * second.itemsize

    def rotation(first: Tensor, second: Tensor, query: Tensor, key: Tensor | None) -> Rotated:
        if rows_given:
            positions, cos, sin = 0, first.data_ptr(), second.data_ptr()
        else:
            positions, cos = first.data_ptr(), second.data_ptr()
            sin = cos + sin_offset
        q_out = q = query.data_ptr()
        k_out = k = 0 if key is None else key.data_ptr()
        if not in_place:
            new_query, new_key = allocate(query), None if key is None else allocate(key)
            q_out, k_out = new_query.data_ptr(), 0 if new_key is None else new_key.data_ptr()
        launch(
            1 if is_small else threads_for(work, GRAIN),
            tokens, rows, axis_stride, settings, _fault.address, axes,
            positions, cos, sin, q, q_out, k, k_out,
        )  # fmt: skip
        if _fault.report[1]:
            raise_position_fault()
        return (query, key) if in_place else (new_query, new_key)

    return rotation


def _on_huge_pages(x: Tensor) -> Tensor:
    """`empty_like`, with the advice to the kernel that NumPy gives for its large arrays."""
    result = torch.empty_like(x)
    skipped = -result.data_ptr() % mmap.PAGESIZE
    if result.nbytes >= HUGE_PAGES_FROM:
        _madvise(result.data_ptr() + skipped, result.nbytes - skipped, mmap.MADV_HUGEPAGE)
    return result


def _settings(call: Call, layout: Layout, positions: Tensor, pairs: int) -> tuple[int, ...]:
    spec = call.spec
    settings = Settings(
        half=spec.rotary_dim // 2,
        pairs=pairs,
        first_channel=spec.first_channel,
        copied_from=spec.first_other_channel,
        copied=0 if call.form.in_place else spec.head_size - spec.rotary_dim,
        position_words=0 if call.form.rows_given else positions.itemsize // 4,
        position_stride=layout.position_stride,
        num_axes=layout.num_axes,
        signed=spec.signed_positions,
        cos_stride=layout.cos_stride,
        sin_stride=layout.sin_stride,
        widened=layout.widened,
        direction=-1 if spec.inverse else 1,
    )
    return *settings, *layout.query, *layout.key


def _address_of(typecode: str, values: tuple[int, ...]) -> int:
    return _lasting_array(typecode, values).buffer_info()[0]


# Never freed, because a recorded launch may be replayed at any time.
@cache
def _lasting_array(typecode: str, values: tuple[int, ...]) -> array:
    return array(typecode, values)
