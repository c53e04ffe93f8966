"""Compiles a function that is generated as LLVM IR, and keeps its machine code on disk.

This takes a fraction of a second, where Numba's type inference and passes take several.
"""

import ctypes
import hashlib
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir
from numba.core.compiler_lock import global_compiler_lock

from torchnerv.compiler.backends.cpu.primitives import cache_files, target
from torchnerv.compiler.backends.cpu.primitives.view import I64

Native = Callable[[int], None]
"""A function of machine code, which takes the address of some int64 words."""

_LOADED: dict[str, Native] = {}


def _machine() -> Any:
    triple = llvm.Target.from_triple(target.TRIPLE)
    relocation = "static" if triple.name.startswith("x86") else "default"
    return triple.create_target_machine(
        target.CPU_NAME, target.FEATURES, opt=2, reloc=relocation, jit=True
    )


@cache
def _engine() -> tuple[Any, Any]:
    """Return the engine that holds all loaded code, and the machine that it owns."""
    machine = _machine()
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine), machine


def _compile(name: str, emit: Callable[[ir.Function], None]) -> bytes:
    module, machine = ir.Module(name), _engine()[1]
    module.triple, module.data_layout = target.TRIPLE, str(machine.target_data)
    emit(ir.Function(module, ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name))
    parsed = llvm.parse_assembly(str(module))
    parsed.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    # In LLVM 22 that pass aborts the process on a shuffle of selects whose condition is a scalar.
    llvm.set_option("torchnerv", "-disable-vector-combine=true")
    try:
        passes.getModulePassManager().run(parsed, passes)
    finally:
        llvm.set_option("torchnerv", "-disable-vector-combine=false")
    return machine.emit_object(parsed)


def native_function(key: str, emit: Callable[[ir.Function], None]) -> Native:
    """Return the function whose body `emit` writes, from memory or the cache if it is there.

    Args:
        key: Text that changes whenever what `emit` writes does.
    """
    digest = hashlib.sha256(repr((key, target.TRIPLE, llvmlite.__version__)).encode()).hexdigest()
    name = f"loop_{digest[:32]}"
    with global_compiler_lock:
        if name not in _LOADED:
            if (code := cache_files.read(f"{name}.o")) is None:
                cache_files.write(f"{name}.o", code := _compile(name, emit))
            engine = _engine()[0]
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(name)
            _LOADED[name] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        return _LOADED[name]
