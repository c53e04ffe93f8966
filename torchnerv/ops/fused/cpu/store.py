"""Turns generated source into a kernel."""

import hashlib
import linecache
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

from torchnerv.ops.cpu import kernel


@cache
def load(source: str) -> kernel.Kernel:
    """Run `source` as a module, and return its function `kernel`.

    The module is named by a hash of the source, which keeps cells apart in the cache of machine
    code. Its file does not exist, but lies in this folder so that the cache watches these sources.
    """
    name = f"torchnerv_cell_{hashlib.sha256(source.encode()).hexdigest()[:24]}"
    module = sys.modules[name] = ModuleType(name)
    file = str(Path(__file__).with_name(f"{name}.py"))
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)  # for tracebacks
    exec(compile(source, file, "exec"), vars(module))
    return module.kernel
