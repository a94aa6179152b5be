"""The processor that kernels are compiled for: numba's, so `NUMBA_CPU_NAME=generic` applies."""

import llvmlite.binding as llvm
from numba import config

TRIPLE: str = llvm.get_process_triple()
CPU_NAME: str = config.CPU_NAME or llvm.get_host_cpu_name()
FEATURES: str = (
    llvm.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
)
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))


def has(feature: str) -> bool:
    """Whether the target has an instruction set, by LLVM's name for it."""
    return f"+{feature}" in FEATURES.split(",")
