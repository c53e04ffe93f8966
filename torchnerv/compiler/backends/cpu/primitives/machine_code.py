"""Compiles LLVM IR, keeps the machine code on disk, and loads it into the process.

Other users of llvmlite, such as Numba, share its LLVM. So each compile has a context of its own,
and the code is loaded by an engine of ours.
"""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
from llvmlite import ir

from torchnerv.compiler.backends.cpu.primitives import cache_files, target

Native = Callable[[int], None]
"""A function of machine code, which takes the address of some int64 words."""

_LOADED: dict[str, Native] = {}
_LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):  # a child must not inherit a compile that is half done
    os.register_at_fork(
        before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_LOCK.release
    )


@cache
def fingerprint(folder: Path) -> str:
    """Hash the sources of a folder and of the primitives, which decide what a kernel there does."""
    digest = hashlib.sha256()
    for sources in (Path(__file__).parent, folder):
        for path in sorted(sources.glob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()[:16]


def _new_machine() -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    relocation = "static" if target.IS_X86 else "default"
    return llvm.Target.from_triple(target.TRIPLE).create_target_machine(
        target.CPU_NAME, target.FEATURES, opt=2, reloc=relocation, jit=True
    )


@cache
def _machine() -> Any:
    return _new_machine()


@cache
def _engine() -> Any:
    """Return the engine that holds all loaded code. It owns the machine that it is given."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _new_machine())


def compile_object(name: str, emit: Callable[[ir.Function], None]) -> bytes:
    """Return the object file of the function whose body `emit` writes, for any `target`."""
    module, machine = ir.Module(name), _machine()
    module.triple, module.data_layout = target.TRIPLE, str(machine.target_data)
    signature = ir.FunctionType(ir.VoidType(), [ir.IntType(64).as_pointer()])
    emit(ir.Function(module, signature, name))
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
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
        key: Text that changes whenever what `emit` writes does, as a `fingerprint` does.
    """
    processor = target.TRIPLE, target.CPU_NAME, target.FEATURES
    tile = target.VECTOR_BYTES, target.TILE_ROWS
    digest = hashlib.sha256(repr((key, processor, tile, llvmlite.__version__)).encode())
    name = f"kernel_{digest.hexdigest()[:32]}"
    with _LOCK:
        if name not in _LOADED:
            if (code := cache_files.read(f"{name}.o")) is None:
                cache_files.write(f"{name}.o", code := compile_object(name, emit))
            engine = _engine()
            engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            engine.finalize_object()
            address = engine.get_function_address(name)
            _LOADED[name] = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(address)
        return _LOADED[name]
