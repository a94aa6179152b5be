"""Every kernel, in order of preference. None imports its library before it is considered."""

from hwplugin_ops.rope.backends import cpu, hpu, npu, reference, triton

KERNELS = (*hpu.KERNELS, *npu.KERNELS, *cpu.KERNELS, *triton.KERNELS, *reference.KERNELS)
BACKENDS = tuple(dict.fromkeys(kernel.backend for kernel in KERNELS))
