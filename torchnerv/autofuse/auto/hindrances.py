"""The debuggers and the modes of torch that must see every step of a loop."""

import bdb
import sys
from typing import Any

import torch

from torchnerv._compat.modes import in_dispatch_mode, transforms_active


def _is_debugged() -> bool:
    if (tracer := sys.gettrace()) and isinstance(getattr(tracer, "__self__", None), bdb.Bdb):
        return True
    monitoring: Any = vars(sys).get("monitoring")
    # Jupyter imports pydevd, the debugger of PyCharm and VS Code, whether or not it is used.
    attached = (own := sys.modules.get("pydevd")) and getattr(own, "get_global_debugger", None)
    return bool(attached and attached()) or bool(monitoring and monitoring.get_tool(0))


def hindrance() -> str:
    """Return why no loop is tried at the moment, if none is."""
    if in_dispatch_mode() or _is_debugged():
        return "it runs under a debugger, or a mode of torch that sees each operation"
    if transforms_active() or torch.jit.is_tracing():
        return "it runs under torch.func or a trace, which need plain torch operations"
    return ""
