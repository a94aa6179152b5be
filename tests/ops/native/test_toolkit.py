import pytest
import torch

from hwplugin_ops import native
from hwplugin_ops.native import Constant, Kernel, Pointer, compiler, torch_op

FLOATS = [torch.bfloat16, torch.float16]


@Kernel
def convert(thread: int, threads: int, source: Pointer, result: Pointer, count: int):
    first, last = native.share((count + 15) // 16, thread, threads)
    for i in range(16 * first, 16 * last, 16):
        native.store_first(result + i, native.load_first(source + i, count - i, 16), count - i)


@Kernel
def rescale(thread: int, threads: int, x: Pointer, lanes: Constant, twice: Constant, factor: float):
    values = native.load(x, lanes)
    if twice:
        values *= 2
    native.store(x, -native.fma(values, factor, 1))
    x[lanes] = x[0] + 1


@Kernel
def exponential(thread: int, threads: int, x: Pointer, count: int):
    for i in range(0, count, 8):
        native.store(x + i, native.exp(native.load(x + i, 8)))


@Kernel
def roll_call(thread: int, threads: int, seen: Pointer):
    seen[thread] = threads
    native.barrier()
    seen[threads + thread] = seen[(thread + 1) % threads]


@torch_op(fake=lambda x, dtype: torch.empty_like(x, dtype=dtype))
def converted(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    result = torch.full((x.numel() + 16,), 7, dtype=dtype)
    convert.specialize(x.dtype, dtype)(2, x.data_ptr(), result.data_ptr(), x.numel())
    assert (result[x.numel() :] == 7).all()
    return result[: x.numel()]


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(actual.signbit() | actual.isnan(), expected.signbit() | expected.isnan())


def every_value(dtype):
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


@pytest.mark.parametrize("dtype", FLOATS)
def test_every_value_widens_exactly(dtype):
    assert_same(converted(every_value(dtype), torch.float32), every_value(dtype).float())


@pytest.mark.parametrize("dtype", FLOATS)
def test_rounding_is_torchs_at_ties_limits_and_nan(dtype):
    exact = every_value(dtype).float()
    ties = (exact[1:] / 2 + exact[:-1] / 2).view(torch.int32)
    noise = torch.randint(-(2**31), 2**31, (9999,), generator=torch.manual_seed(0)).int()
    limits = torch.tensor([65519.9, 65520.0, 3.4e38]).view(torch.int32)
    nans = torch.tensor([0x7FFFFFFF, -1, 0x7F800001], dtype=torch.int32)
    values = torch.cat([ties - 1, ties, ties + 1, noise, limits, nans]).view(torch.float32)
    assert_same(converted(values, dtype), values.to(dtype))


def test_int8_rounds_to_even_and_saturates():
    values = torch.arange(-140, 140.3, 0.25)
    assert torch.equal(converted(values, torch.int8), values.round().clamp(-128, 127).char())


@pytest.mark.parametrize("dtype, twice", [(torch.bfloat16, True), (torch.float16, False)])
def test_constants_and_single_elements(dtype, twice):
    x = torch.arange(9).to(dtype)
    rescale.specialize(dtype, 8, twice)(1, x.data_ptr(), 0.5 if twice else 1)
    assert x.tolist() == [-1, -2, -3, -4, -5, -6, -7, -8, 0]


def test_exp():
    x = torch.cat([torch.linspace(-87, 88, 798), torch.tensor([-torch.inf, torch.nan])])
    expected = x.exp()
    exponential.specialize(x.dtype)(1, x.data_ptr(), len(x))
    torch.testing.assert_close(x, expected, rtol=4e-7, atol=0, equal_nan=True)


def test_a_team_meets_at_the_barrier():
    seen = torch.zeros(6, dtype=torch.int32)
    roll_call.specialize(torch.int32)(3, seen.data_ptr())
    assert seen.tolist() == [3] * 6


def test_the_cache_is_used_until_a_source_changes(monkeypatch, tmp_path):
    compiled, compile_ = [], compiler._compile
    monkeypatch.setattr(compiler, "_compile", lambda *a: compiled.append(a) or compile_(*a))
    monkeypatch.setattr(compiler, "cache_folder", lambda: tmp_path)
    seen = torch.zeros(2, dtype=torch.int64)
    for digest, compilations in (("old", 1), ("old", 1), ("new", 2)):
        monkeypatch.setattr(compiler, "_digest", lambda folder, digest=digest: digest)
        Kernel(roll_call._body).specialize(torch.int64)(1, seen.zero_().data_ptr())
        assert (len(compiled), seen.tolist()) == (compilations, [1, 1])


def test_an_operator_is_one_node_of_a_graph():
    targets = []

    def backend(graph, inputs):
        targets.extend(node.target for node in graph.graph.nodes if node.op == "call_function")
        return graph

    x = torch.randn(21)
    traced = torch.compile(lambda x: converted(x, torch.bfloat16), backend=backend, fullgraph=True)
    assert torch.equal(traced(x), x.bfloat16())
    assert targets == [torch.ops.hwplugin.converted.default]
