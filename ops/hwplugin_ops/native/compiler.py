"""Turns a kernel into machine code, which a cache on disk keeps for the next process."""

import hashlib
import inspect
import logging
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite.binding as llvm
import numba
from llvmlite import ir
from numba import types

from . import codec, target
from .codec import I32, I64
from .vector import helper

logger = logging.getLogger(__name__)


def cache_folder() -> Path:
    root = numba.config.CACHE_DIR or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(root) / "hwplugin_ops"


def fingerprint(body: Callable[..., None]) -> tuple[Any, ...]:
    """Names a kernel's source. Taken on import, since the files may change while we run."""
    sources = [_digest(Path(file).parent) for file in (__file__, inspect.getfile(body))]
    functions = [body, *inspect.getclosurevars(body).nonlocals.values()]
    return sources, [(function.__module__, function.__qualname__) for function in functions]


def entry_address(body: Callable[..., None], source: Any, parameters: tuple[Any, ...]) -> int:
    """The address of `void entry(int64 *arguments)`, which every thread of a team calls."""
    key = (source, parameters, numba.__version__, target.TRIPLE, target.CPU_NAME, target.FEATURES)
    name = f"{body.__name__}_{hashlib.sha256(repr(key).encode()).hexdigest()[:24]}"
    path = cache_folder() / f"{name}.o"
    if path.exists():
        code = path.read_bytes()
    else:
        code = _compile(body, parameters, name)
        _save(path, code)
    _linker().add_object_file(llvm.ObjectFileRef.from_data(code))
    _linker().finalize_object()
    return _linker().get_function_address(name)


@cache
def _digest(folder: Path) -> str:
    """A kernel may use helpers and constants from its own folder and from this one."""
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(folder.glob("*.py"))))).hexdigest()


def _save(path: Path, code: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        # Workers compile side by side, and none may see half a file.
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(code)
            file.flush()
            os.fsync(file.fileno())
        os.chmod(file.name, 0o644)  # an image may be built by one user and run by another
        os.replace(file.name, path)
    except OSError as error:
        logger.warning("Cannot cache a CPU kernel (%s); set NUMBA_CACHE_DIR to do so.", error)


def _machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU_NAME, target.FEATURES, opt=3, codemodel="jitdefault", jit=True
    )


@cache
def _linker() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())


def _compile(body: Callable[..., None], parameters: tuple[Any, ...], name: str) -> bytes:
    signature = (types.int64, types.int64, *parameters)
    function = helper(body)
    function.compile(signature)
    module = llvm.parse_assembly(function.inspect_llvm(signature))
    module.link_in(llvm.parse_assembly(str(_entry(function.overloads[signature], name))))
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name != name:
            symbol.linkage = "internal"
    machine = _machine()
    passes = llvm.create_new_module_pass_manager()
    passes.add_always_inliner_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    for symbol in module.functions:
        if symbol.is_declaration and symbol.name.startswith(("numba_", "NRT_")):
            raise TypeError(f"{body.__name__} needs numba's runtime ({symbol.name})")
    return machine.emit_object(module)


def _entry(compiled: Any, name: str) -> Any:
    """The function that unpacks the arguments, eight bytes each, and calls the kernel."""
    context, parameters = compiled.target_context, compiled.signature.args
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
    # Or a spilled register may straddle two pages, which halves a loop's speed.
    entry.attributes.alignstack = 64
    entry.attributes.add("nounwind")  # llvmlite prints no alignment without a plain attribute
    builder = ir.IRBuilder(entry.append_basic_block())
    values = [
        builder.sext(codec.call(builder, query, I32), I64)
        for query in ("omp_get_thread_num", "omp_get_num_threads")
    ]
    slot = entry.args[0]
    for parameter in parameters[2:]:
        if isinstance(parameter, types.Literal):
            values.append(context.get_constant(parameter.literal_type, parameter.literal_value))
        else:
            address = builder.bitcast(slot, context.get_value_type(parameter).as_pointer())
            values.append(builder.load(address, align=1))
            slot = builder.gep(slot, [I64(1)])
    kernel = context.declare_function(module, compiled.fndesc)
    context.call_conv.call_function(builder, kernel, types.none, parameters, values)
    builder.ret_void()
    return module
