"""A device whose operations check their arguments, then run torch's CPU kernels."""

import collections
import contextlib
import functools
import hashlib
import os
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch.utils import cpp_extension

aten = torch.ops.aten
HOST = torch.device("cpu")
DISPATCH_KEYS = {"hpu": "HPU", "npu": "PrivateUse1"}

# Torch lets these take their indices from the host.
INDEXING = {"aten::index", "aten::index_put", "aten::index_put_", "aten::_index_put_impl_"}
# The host must wait for these: it needs a value, or the shape of the result depends on values.
READS_VALUES = {
    "aten::_local_scalar_dense",
    "aten::_unique2",
    "aten::bincount",
    "aten::equal",
    "aten::masked_select",
    "aten::nonzero",
    "aten::unique_consecutive",
    "aten::unique_dim",
}
# These have no CPU kernel of their own, and their generic one does not know our device.
ALSO_REPLACED = {"aten::copy_", "aten::convolution", "aten::arange", "aten::linspace", "aten::eye"}

TENSORS_ONLY = ("bitwise", "copy_", "fmod", "remainder")


@dataclass
class Log:
    """What the device did. `ops` counts by name, as in "aten::index_select"; views are free."""

    ops: collections.Counter = field(default_factory=collections.Counter)
    syncs: int = 0
    shapes: set = field(default_factory=set)  # (name, shape of each tensor argument)


_logs = []
_libraries = []  # a library's registrations last only as long as the object


@contextlib.contextmanager
def record():
    _logs.append(log := Log())
    try:
        yield log
    finally:
        _logs.pop()


@functools.cache
def _load_relabel():
    source = Path(__file__).with_name("relabel.cpp")
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    library = source.parents[2] / "build" / f"simulator-{digest}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-shared", "-fPIC", source]
        command += [f"-I{folder}" for folder in cpp_extension.include_paths()]
        command += [f"-L{folder}" for folder in cpp_extension.library_paths()]
        subprocess.run([*command, "-lc10", "-ltorch_cpu", "-o", partial], check=True)
        partial.replace(library)
    torch.ops.load_library(library)


def relabel(tensor, device):
    """The same memory as a tensor of `device`, with no transfer counted."""
    return torch.ops.simulator.relabel.default(tensor, device)


def _map_tensors(function, value):
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return [_map_tensors(function, item) for item in value]
    return value


def _tensors(values):
    found = []
    _map_tensors(found.append, values)
    return found


def _check(name, device, args, kwargs):
    """Refuse mixed devices. Returns whether the operation makes the host wait."""
    if name == "aten::copy_":
        return args[0].is_cpu
    operands = args[:1] + args[2:] if name in INDEXING else args
    for tensor in _tensors([operands, list(kwargs.values())]):
        if tensor.device != device and (tensor.dim() or not tensor.is_cpu):
            raise RuntimeError(
                f"Expected all tensors to be on the same device: {name} got "
                f"{tensor.device.type} and {device.type}"
            )
    if name in INDEXING:
        return any(index.dtype == torch.bool and not index.is_cpu for index in _tensors(args[1]))
    return name in READS_VALUES or (name == "aten::repeat_interleave" and not kwargs)


def _run(name, device, function, is_view, /, *args, **kwargs):
    waits = _check(name, device, args, kwargs)
    for log in _logs:
        log.syncs += waits
        if not is_view:
            log.ops[name] += 1
            log.shapes.add((name, *(tuple(tensor.shape) for tensor in _tensors(args))))

    originals = {}

    def to_host(tensor):
        host = tensor if tensor.is_cpu else relabel(tensor, HOST)
        originals[id(host)] = (tensor, host)
        return host

    def to_device(host):
        if id(host) in originals and not is_view:
            tensor = originals[id(host)][0]
            if (host.shape, host.data_ptr()) != (tensor.shape, tensor.data_ptr()):
                torch.ops.simulator.adopt(tensor, host)  # an `out=` argument was resized
            return tensor
        if host.is_complex() and device.type == "hpu":
            raise RuntimeError(f"{name}: complex dtypes are not supported on hpu")
        if host.dtype == torch.float64 and not is_view:
            host.copy_(host.float())  # both vendors hold float64 as float32
        return relabel(host, device)

    if kwargs.get("device") is not None:
        kwargs["device"] = HOST
    host_kwargs = {key: _map_tensors(to_host, value) for key, value in kwargs.items()}
    result = function(*_map_tensors(to_host, args), **host_kwargs)
    if isinstance(result, tuple):
        return tuple(_map_tensors(to_device, result))
    if is_view:  # a view is an inference tensor exactly when its base is
        with torch.inference_mode(args[0].is_inference()):
            return _map_tensors(to_device, result)
    return _map_tensors(to_device, result)


def _accepting_numbers(op):
    """The dispatcher hands Python kernels a number for a wrapped scalar, which some ops refuse."""

    def call(*args, **kwargs):
        args = [
            torch.tensor(value) if isinstance(value, int) and str(slot.type) == "Tensor" else value
            for value, slot in zip(args, op._schema.arguments, strict=False)
        ]
        return op(*args, **kwargs)

    return call


def install(device_type, runtime):
    """Register the device with torch, with the module `runtime` as `torch.<device_type>`."""
    _load_relabel()
    if device_type == "npu":
        torch.utils.rename_privateuse1_backend("npu")
        torch.ops.simulator.register_npu_hooks()
    torch._register_device_module(device_type, runtime)

    device = torch.device(device_type, 0)
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.partition(".")
        if not name.startswith("aten::") or has_kernel(qualified, "CompositeImplicitAutograd"):
            continue
        if has_kernel(qualified, "CPU") or name in ALSO_REPLACED:
            op = getattr(getattr(aten, name.removeprefix("aten::")), overload or "default")
            function = _accepting_numbers(op) if any(x in name for x in TENSORS_ONLY) else op
            kernel = functools.partial(_run, name, device, function, op.is_view)
            library.impl(op, kernel, DISPATCH_KEYS[device_type])


def operator(schema, fake):
    """Declare a vendor's operator, as in "hpu::name(Tensor x) -> Tensor".

    The decorated function gets host tensors and does the arithmetic; `fake` gives the shapes
    of the result to torch.compile. Returns the torch op.
    """
    name, _, _ = schema.partition("(")
    device_type, _, short_name = name.partition("::")

    def declare(function):
        def kernel(*args, **kwargs):
            return _run(name, torch.device(device_type, 0), function, False, *args, **kwargs)

        _libraries.append(library := torch.library.Library(device_type, "FRAGMENT"))
        library.define(schema)
        library.impl(short_name, kernel, DISPATCH_KEYS[device_type])
        torch.library.register_fake(name, fake, lib=library)
        return getattr(getattr(torch.ops, device_type), short_name)

    return declare
