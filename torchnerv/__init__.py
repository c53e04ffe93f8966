"""PyTorch modules for what stock PyTorch makes slow or awkward. They live in `torchnerv.nn`."""

from typing import TYPE_CHECKING, Any

from torchnerv._aliases import moved_from

if TYPE_CHECKING:
    from torchnerv.serialization.checkpoint import load

__all__ = ["load"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Importing torch takes seconds, and `torchnerv --help` does not need it.
    if name == "load":
        from torchnerv.serialization.checkpoint import load

        return load
    return moved_from(__name__)(name)
