import os
import platform
import subprocess
import sys
from pathlib import Path

import pytest

from hwplugin_ops.native import target

OPS = Path(__file__).parents[1]
TESTS = [
    "native/test_toolkit.py::test_every_value_widens_exactly",
    "native/test_toolkit.py::test_rounding_is_torchs_at_ties_limits_and_nan",
    "linear/test_linear.py::test_products_and_rows_match_the_reference[BF16-dtype0]",
    "linear/test_linear.py::test_products_and_rows_match_the_reference[Q4_0-dtype4]",
    "layers/test_layers.py::test_activations_match_the_reference[silu-dtype1]",
    "attention/test_cpu.py::test_attention_matches_the_reference[dtype1-cache_dtype1-odd sizes]",
]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 code")
@pytest.mark.parametrize("name, features", [("generic", ""), ("haswell", "+avx2,+fma,+f16c")])
def test_kernels_are_right_on_older_processors(name, features):
    if features and not target.has("avx512f"):
        pytest.skip("this processor is no newer")
    command = [sys.executable, "-m", "pytest", "-q", *(str(OPS / test) for test in TESTS)]
    environment = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
