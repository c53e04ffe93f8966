"""Whether a device can run Triton's kernels, and what it offers one program."""

from functools import cache
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch

from torchnerv._compat.modes import constant_when_compiled


class Chip(NamedTuple):
    """All that the choice of a kernel depends on, besides its loop.

    Attributes:
        shared_bytes, registers: The most that one program may have.
        tf32: Whether products of float32 may use TF32.
    """

    shared_bytes: int
    registers: int
    tf32: bool = False


H100 = Chip(227 * 1024, 65_536)


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


@cache
def _is_installed() -> bool:
    return find_spec("triton") is not None


@constant_when_compiled
def unsupported_reason(device: torch.device) -> str | None:
    """Return why Triton cannot run on tensors of a device, or None if it can."""
    if not _is_installed():
        return "Triton is not installed (it comes with torch's CUDA builds for Linux)"
    if device.type != "meta" and is_interpreted():
        on_host = device.type != "cuda"
        return None if on_host else "under TRITON_INTERPRET=1 it takes tensors on the CPU"
    if device.type != "cuda" or torch.version.hip:
        return f"it needs an NVIDIA GPU or TRITON_INTERPRET=1, and the tensors are on {device}"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "it needs a GPU of compute capability 8.0 or later"
    return None


def is_default_on(device: torch.device) -> bool:
    """Whether `"auto"` considers the backend there, which it never does in the interpreter."""
    return device.type == "cuda" and unsupported_reason(device) is None


@cache
def limits(device: torch.device) -> Chip:
    """Return a device's limits. The interpreter runs the kernels that an H100 would."""
    if device.type != "cuda":
        return H100
    properties: Any = torch.cuda.get_device_properties(device)
    return Chip(properties.shared_memory_per_block_optin, properties.regs_per_multiprocessor)
