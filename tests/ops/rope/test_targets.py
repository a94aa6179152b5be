"""The kernels on targets that this machine is not: Triton, and a processor without AVX."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hwplugin_ops.rope import RopeSpec, sectioned_axes
from hwplugin_ops.rope.backends import triton as triton_backend
from hwplugin_ops.rope.call import Form, check_call
from tests.ops.rope.helpers import make_positions, make_table, random

triton = pytest.importorskip("triton")

# The interpreter is slow, so it gets each feature once. `TRITON_INTERPRET=1 pytest` gives it all.
INTERPRETED = "bfloat16 or test_given_rows or fused or longer or padding or no_key or tiles"


@pytest.mark.parametrize(
    ("setting", "selection"),
    [
        ({"TRITON_INTERPRET": "1"}, INTERPRETED),
        ({"NUMBA_CPU_NAME": "generic"}, "test_variants and partial and float16"),
    ],
    ids=["triton interpreter", "generic processor"],
)
def test_rotation_in_another_process(setting, selection):
    tests = Path(__file__).with_name("test_rotation.py")
    command = [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", tests]
    run = subprocess.run(
        [*command, "-k", selection], env=os.environ | setting, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stdout + run.stderr


def compile_for_sm_90(monkeypatch, spec, form, *tensors):
    """The PTX of each launch that this call would make on an H100."""
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    from hwplugin_ops.rope.backends import triton_kernel

    kernel, programs = triton_kernel.rotate, []

    def compile_instead(*arguments, grid, warmup, **constants):
        signature, aligned = dict.fromkeys(kernel.arg_names, "constexpr"), {}
        for parameter, value in zip(kernel.params, arguments, strict=False):
            if parameter.is_constexpr or value is None:
                constants[parameter.name] = value
                continue
            signature[parameter.name] = mangle_type(value)
            if torch.is_tensor(value) or (value % 16 == 0 and not parameter.do_not_specialize):
                aligned[parameter.num,] = [["tt.divisibility", 16]]
        source = triton.compiler.ASTSource(kernel, signature, constants, aligned)
        programs.append(triton.compile(source, target=GPUTarget("cuda", 90, 32)).asm["ptx"])

    monkeypatch.setattr(kernel, "run", compile_instead)
    call = check_call(spec, form, *tensors)
    triton_backend.KERNELS[0].bind(call, *tensors)(*tensors)
    return programs


@pytest.mark.parametrize(
    ("spec", "form"),
    [
        (RopeSpec(128, 128), Form(in_place=True)),
        (
            RopeSpec(
                192, 64, False, True, True, axes=sectioned_axes([8, 12, 12]), signed_positions=True
            ),
            Form(),
        ),
        (RopeSpec(128, 128), Form(rows_given=True)),
    ],
    ids=["plain", "every option", "given rows"],
)
def test_one_launch_compiles_for_sm_90_with_128_bit_stores(monkeypatch, spec, form):
    table = make_table(spec.rotary_dim, torch.bfloat16)
    source = (table[:4], table[4:8]) if form.rows_given else (make_positions(spec, 4), table)
    query, key = (random(4, heads, spec.head_size, dtype=torch.bfloat16) for heads in (32, 8))
    (ptx,) = compile_for_sm_90(monkeypatch, spec, form, *source, query, key)
    assert ".target sm_90" in ptx
    stores = [line for line in ptx.splitlines() if "st.global" in line]
    assert stores and all("st.global.v4.b32" in line for line in stores)
