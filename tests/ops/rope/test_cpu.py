"""What only the CPU kernel has to get right: addresses, threads and memory."""

import mmap
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from hwplugin_ops.rope import Rope, RopeSpec, sectioned_axes
from tests.ops.rope.helpers import assert_rounded_once, make_positions, make_table, oracle, random

SPEC = RopeSpec(64, 64)


def test_offsets_beyond_32_bits():
    """Of the 8 GiB that are mapped, two pages are touched."""
    stride, x = 2**32 + 64, random(2, 1, 64, dtype=torch.bfloat16)
    memory = torch.frombuffer(mmap.mmap(-1, 2 * (stride + 64)), dtype=torch.bfloat16)
    query = memory.as_strided((2, 1, 64), (stride, 64, 1)).copy_(x)
    positions, table = torch.tensor([3, 4]), make_table(64, torch.bfloat16)
    Rope(SPEC, "cpu").apply_(positions, table, query, None)
    assert_rounded_once(query, oracle(SPEC, positions, table, x), x)


def test_a_result_large_enough_for_huge_pages():
    positions, table, x = make_positions(SPEC, 300), make_table(64), random(300, 64, 64)
    result, _ = Rope(SPEC, "cpu").apply(positions, table, x, None)
    assert_rounded_once(result, oracle(SPEC, positions, table, x), x)


@pytest.mark.parametrize(("method", "tensors"), [("apply_", 0), ("apply", 2)])
def test_nothing_is_allocated_but_the_result(method, tensors):
    spec = RopeSpec(128, 64, axes=sectioned_axes([8, 12, 12]))
    inputs = make_positions(spec, 9), make_table(64), random(9, 256), random(9, 256)
    apply = getattr(Rope(spec, "cpu"), method)
    apply(*inputs)
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        apply(*inputs)
    operators = [event.name for event in profiler.events() if event.cpu_parent is None]
    assert operators == ["aten::empty_like"] * tensors


def test_python_threads_get_their_own_results_and_errors():
    rope, table, x = Rope(SPEC, "cpu"), make_table(64), random(64, 16, 64)

    def rotate(position):
        try:
            return rope.apply(torch.full((64,), position), table, x, None)[0]
        except IndexError as error:
            return str(error)

    positions = list(range(30, 50)) * 3
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(rotate, positions))
    for position, result in zip(positions, results, strict=True):
        if position < 40:
            assert_rounded_once(result, oracle(SPEC, torch.full((64,), position), table, x), x)
        else:
            assert result.startswith(f"position {position} ")


def test_a_used_rope_can_be_pickled():
    rope, inputs = Rope(SPEC, "cpu"), (torch.arange(2), make_table(64), random(2, 64), None)
    expected, _ = rope.apply(*inputs)
    assert torch.equal(pickle.loads(pickle.dumps(rope)).apply(*inputs)[0], expected)
