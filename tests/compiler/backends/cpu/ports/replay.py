"""Runs each launch of a kernel in a program of its own, which may be for another processor.

The memory that the launch uses goes to a file, with its addresses moved. `driver.c` runs the kernel
on that file, and the results are copied back. So the code under test cannot tell the difference.
"""

import ctypes
import shutil
import subprocess
from array import array
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
import torch

from torchnerv.compiler.backends.cpu import plan
from torchnerv.compiler.backends.cpu.primitives import cache_files, machine_code, target, threads

HERE = Path(__file__).parent
_ADDRESS = 2**36  # of the file's memory in the driver
_ALIGNMENT = 64


def needs(*programs):
    missing = [name for name in programs if shutil.which(name) is None]
    return pytest.mark.skipif(bool(missing), reason=f"needs {' and '.join(missing)}")


def shell(*command):
    result = subprocess.run([*map(str, command)], capture_output=True, text=True, timeout=120)
    if result.returncode:
        raise ChildProcessError(f"{command[0]} ended with {result.returncode}: {result.stderr}")


class Replay:
    """Links kernels with the driver, and runs them.

    Args:
        compiler: The command that compiles C, and links.
        emulator: The command that runs the result, if this processor cannot.
        prefix: Goes before each symbol of the kernels.

    Attributes:
        objects: The machine code of each kernel and routine, by its symbol.
    """

    def __init__(self, processor, folder, compiler, emulator=(), sources=(), prefix=""):
        self._folder, self._compiler, self._emulator = folder, compiler, emulator
        self._processor, self._prefix = processor, prefix
        self.objects, self._loaded, self._files = {}, {}, []
        for source in ("driver.c", *sources):
            self._files.append(folder / f"{source}.o")
            shell(*compiler, "-c", HERE / source, "-o", self._files[-1])

    def _load(self, name, code):
        """Stand in for `machine_code.load`. What passes for the function is its name."""
        self.objects[name] = code
        self._files.append(file := self._folder / f"{name}.o")
        file.write_bytes(code)
        if self._prefix:
            shell("objcopy", f"--prefix-symbols={self._prefix}", file)
        return name

    def _program(self, name):
        if not (program := self._folder / name).exists():
            alias = f"-Wl,--defsym=kernel={self._prefix}{name}"
            shell(*self._compiler, alias, *self._files, "-pthread", "-lm", "-o", program)
        return program

    def _run(self, name, job, count):
        """Stand in for `threads.run`."""
        self._thread_counts.append(count)
        words, places, end = array("q", job), {}, 8 * len(job)
        for k, word in enumerate(job):
            for start, (size, _) in self._blocks.items():
                if start <= word < start + size:
                    if start not in places:
                        places[start] = end + (start - end) % _ALIGNMENT
                        end = places[start] + size
                    words[k] = _ADDRESS + places[start] + word - start
        memory = np.memmap(self._folder / "memory", np.uint8, "w+", shape=end)
        own, sent = memory[: 8 * len(job)].view(np.int64), memory.ctypes.data
        own[:] = words
        for start, place in places.items():
            ctypes.memmove(sent + place, start, self._blocks[start][0])
        shell(*self._emulator, self._program(name), memory.filename, _ADDRESS, count)
        for start, place in places.items():
            ctypes.memmove(start, sent + place, self._blocks[start][0])
        for k in np.flatnonzero(own != words):  # the counters and the flags
            job[k] = own[k]

    @contextmanager
    def replaying(self):
        """Within it, new kernels are replayed. It gives a list of each launch's thread count."""
        self._blocks, self._thread_counts = {}, []
        data_ptr, addresses = torch.Tensor.data_ptr, plan.Plan.addresses.func

        def tensor_address(tensor):
            storage = tensor.untyped_storage()
            self._blocks[storage.data_ptr()] = storage.nbytes(), storage
            return data_ptr(tensor)

        def plan_addresses(own):
            for table in (own.starts, own.members, own.bounds):
                if table is not None:
                    self._blocks[table.ctypes.data] = table.nbytes, table
            return addresses(own)

        replacements = [
            (target, "CPU", self._processor),
            (cache_files, "read", lambda name: None),
            (cache_files, "write", lambda name, code: None),
            (machine_code, "_LOADED", self._loaded),
            (machine_code, "load", self._load),
            (threads, "run", self._run),
            (plan, "plan_blocks", plan.plan_blocks.__wrapped__),
            (plan, "divide", plan.divide.__wrapped__),
            (torch.Tensor, "data_ptr", tensor_address),
            (plan.Plan, "addresses", property(plan_addresses)),
        ]
        with ExitStack() as stack:
            for replacement in replacements:
                stack.enter_context(patch.object(*replacement))
            yield self._thread_counts
