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
from torchnerv.compiler.backends.cpu.primitives.scalars import Int, write_function
from torchnerv.utils.garbage import CollectionPaused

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


def _machine(processor: target.Processor) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    llvm.initialize_native_asmparser()
    relocation = "static" if processor.is_x86 else "default"
    # LLVM's loader takes ELF on Windows. In the large code model, a call reaches any address.
    triple = f"{processor.triple}-elf" if processor.is_windows else processor.triple
    return llvm.Target.from_triple(triple).create_target_machine(
        processor.name, processor.features, opt=2, reloc=relocation, codemodel="large", jit=True
    )


@cache
def _engine() -> Any:
    """Return the engine that holds all loaded code."""
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target.CPU))


def _text(name: str, emit: Callable[[Int], None], machine: Any) -> str:
    module = ir.Module(name)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    write_function(module, name, emit)
    return str(module)


def compile_object(name: str, emit: Callable[[Int], None]) -> bytes:
    """Return the object file of the function whose body `emit` writes, for any processor."""
    machine = _machine(target.CPU)
    # Let llvmlite's many objects die young, or they set off a search of the whole heap.
    with CollectionPaused():
        text = _text(name, emit, machine)
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.verify()
        # The code comes with its vectors and tiles in place and its addresses hoisted. LLVM's
        # standard passes would take most of the time and gain nothing.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()  # puts each `Variable` in a register
        passes.add_simplify_cfg_pass()
        passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
        return machine.emit_object(module)


def load(name: str, code: bytes) -> Native:
    """Link an object file into the process, and return its function."""
    engine = _engine()
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address(name))


def symbol(key: str) -> str:
    """Return the name of a `native_function`, by which code that is loaded later may call it."""
    digest = hashlib.sha256(repr((key, target.CPU, llvmlite.__version__)).encode())
    return f"kernel_{digest.hexdigest()[:32]}"


def native_function(key: str, emit: Callable[[Int], None]) -> Native:
    """Return the function whose body `emit` writes, from memory or the cache if it is there.

    Args:
        key: Text that changes whenever what `emit` writes does, as a `fingerprint` does.
    """
    name = symbol(key)
    with _LOCK:
        if name not in _LOADED:
            if (code := cache_files.read(f"{name}.o")) is None:
                cache_files.write(f"{name}.o", code := compile_object(name, emit))
            _LOADED[name] = load(name, code)
        return _LOADED[name]
