"""The kernels for Linux on ARM, for macOS on ARM and for Windows, from a Linux machine."""

import ctypes
import multiprocessing
import os
import platform
import struct
import sys
from unittest.mock import patch

import llvmlite.binding as llvm
import pytest
import torch

from tests.compiler.backends.cpu.ports import workloads
from tests.compiler.backends.cpu.ports.replay import Replay, needs
from tests.loops.cases import vectors_across_rows
from torchnerv import scan
from torchnerv.compiler.backends.cpu import kernel, plan
from torchnerv.compiler.backends.cpu.primitives import machine_code, target
from torchnerv.compiler.backends.cpu.primitives.target import Processor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tools")

LINUX_ON_ARM = Processor("aarch64-unknown-linux-gnu", "cortex-a72")
MACOS = Processor("arm64-apple-darwin23.0.0", "apple-m1")
WINDOWS = Processor("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma")

IN_LIBSYSTEM = {
    *("sched_yield", "clock_gettime", "memset", "memcpy", "bzero"),
    *("sin", "cos", "__sincos_stret", "atan", "erf", "pow", "exp2", "__exp10", "fmod"),
    *("sinf", "cosf", "__sincosf_stret", "atanf", "fmodf"),
}
"""Functions that each process on macOS has."""

each_workload = pytest.mark.parametrize("workload", workloads.ALL, ids=lambda work: work.__name__)
needs_qemu = needs("qemu-aarch64", "aarch64-linux-gnu-gcc")
needs_x86 = pytest.mark.skipif(not target.CPU.has("avx2"), reason="needs AVX2")


@pytest.fixture(scope="module")
def qemu(tmp_path_factory):
    compiler = ["aarch64-linux-gnu-gcc", "-static"]
    emulator = ["qemu-aarch64", "-cpu", LINUX_ON_ARM.name]
    return Replay(LINUX_ON_ARM, tmp_path_factory.mktemp("arm"), compiler, emulator)


@pytest.fixture(scope="module")
def windows(tmp_path_factory):
    """Code for Windows runs here too, if its callers and callees keep to its conventions."""
    folder, compiler = tmp_path_factory.mktemp("windows"), ["gcc", "-no-pie", "-DWINDOWS"]
    return Replay(WINDOWS, folder, compiler, sources=["windows.c"], prefix="windows_")


@needs_qemu
@each_workload
def test_linux_on_arm(qemu, workload):
    with qemu.replaying() as thread_counts:
        workload()
    assert max(thread_counts) > 1


@needs_qemu
def test_arm_keeps_subnormal_numbers(qemu):
    """They do not slow it, so its kernels leave the flush-to-zero mode alone."""
    h, xs = torch.full((3, 5), 2.0**-125), torch.full((8, 3, 5), 0.5)
    with qemu.replaying() as thread_counts, vectors_across_rows(False):
        last, _ = scan(lambda h, x: (h * x, None), h, xs, backend="fused")
    assert thread_counts
    assert torch.equal(last, torch.full((3, 5), 2.0**-133))


@needs_x86
@needs("gcc", "objcopy")
@each_workload
def test_windows(windows, workload):
    with windows.replaying() as thread_counts:
        workload()
    assert max(thread_counts) > 1


def load_in_a_child(processor, objects, functions):
    """Have LLVM's loader place and relocate the code. On a fault it would end the process.

    If a symbol is missing it says nothing, and relocates no call. So the loaded code must hold the
    address that the functions were given.
    """
    given = 0x7654_3210_ABC0

    def load():
        target.CPU, platform.machine = processor, lambda: processor.triple.split("-")[0]
        machine_code._engine.cache_clear()
        for name in functions:
            llvm.add_symbol(name, given)
        memory = os.open("/proc/self/mem", os.O_RDONLY)
        for name, code in objects.items():
            start = ctypes.cast(machine_code.load(name, code), ctypes.c_void_p).value
            if any(f"{function}\0".encode() in code for function in functions):
                assert struct.pack("<Q", given) in os.pread(memory, len(code), start)

    child = multiprocessing.get_context("fork").Process(target=load)
    child.start()
    child.join()
    assert child.exitcode == 0


@needs_x86
@needs("gcc", "objcopy")
def test_windows_loads_its_code(windows):
    with windows.replaying():
        workloads.exchange()
    assert all(code.startswith(b"\x7fELF") for code in windows.objects.values())
    assert any(b"__chkstk" in code for code in windows.objects.values())
    load_in_a_child(WINDOWS, windows.objects, ["SwitchToThread", "GetTickCount64", "__chkstk"])


def undefined_symbols(code):
    """Read those of a 64-bit Mach-O file, from its command `LC_SYMTAB`."""
    assert struct.unpack_from("<II", code) == (0xFEEDFACF, 0x0100000C)  # for arm64
    at = 32
    while (command := struct.unpack_from("<6I", code, at))[0] != 2:
        at += command[1]
    start, count, names = command[2:5]
    for name, kind, *_ in struct.iter_unpack("<IBBHQ", code[start : start + 16 * count]):
        if kind == 1:
            yield code[names + name : code.index(0, names + name)].decode()


def test_macos():
    """The kernels are taken from a run on this machine, with vectors as wide as ARM's."""
    emitters, native_function = {}, machine_code.native_function

    def noted(key, emit):
        emitters[key] = emit
        return native_function(key, emit)

    with (
        patch.object(target, "CPU", Processor(target.CPU.triple)),
        patch.object(plan, "plan_blocks", plan.plan_blocks.__wrapped__),
        patch.object(machine_code, "native_function", noted),
        patch.object(kernel, "native_function", noted),
    ):
        for workload in workloads.ALL:
            workload()
    with patch.object(target, "CPU", MACOS):
        names = {machine_code.symbol(key): emit for key, emit in emitters.items()}
        objects = {name: machine_code.compile_object(name, emit) for name, emit in names.items()}
    named = {symbol[1:] for code in objects.values() for symbol in undefined_symbols(code)}
    assert {"sched_yield", "clock_gettime", "pow"} < named - {*objects} <= IN_LIBSYSTEM
    load_in_a_child(MACOS, objects, [f"_{name}" for name in IN_LIBSYSTEM])
