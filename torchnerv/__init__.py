"""PyTorch modules for what stock PyTorch makes slow or awkward. They live in `torchnerv.nn`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from torchnerv._aliases import register_pickled_modules

if TYPE_CHECKING:
    from torchnerv.autofuse.api import fuse, fusion_report
    from torchnerv.loops.explain import explain
    from torchnerv.loops.scan import scan
    from torchnerv.serialization.c import export_c
    from torchnerv.serialization.checkpoint import load

__all__ = ["explain", "export_c", "fuse", "fusion_report", "load", "scan"]
__version__ = "0.1.0"

register_pickled_modules()

_HOMES = {
    "load": "serialization.checkpoint",
    "export_c": "serialization.c",
    "scan": "loops.scan",
    "explain": "loops.explain",
    "fuse": "autofuse.api",
    "fusion_report": "autofuse.api",
}


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `torchnerv --help` does not need it.
    if name in _HOMES:
        return globals().setdefault(
            name, getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
        )
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
