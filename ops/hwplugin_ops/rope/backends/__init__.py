"""Every kernel, in order of preference. None imports its library before it is considered."""

from hwplugin_ops.rope.backends import hpu, npu, reference

KERNELS = (*hpu.KERNELS, *npu.KERNELS, *reference.KERNELS)
BACKENDS = tuple(dict.fromkeys(kernel.backend for kernel in KERNELS))
