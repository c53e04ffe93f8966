"""The table of backends, and the choice of one for a call."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchnerv.compiler.backends import Backend
from torchnerv.compiler.backends.cpu.backend import CPU, CpuBackend
from torchnerv.compiler.backends.triton.backend import TritonBackend
from torchnerv.compiler.unsupported import Unsupported

BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "triton": TritonBackend}
"""Each backend, by the name with which a user can ask for it."""


def device_of(tensors: Sequence[Tensor]) -> torch.device:
    """Return the device of a call, among whose tensors may be scalars on the CPU."""
    for x in tensors:
        if not x.is_cpu:
            return x.device
    return CPU.device


def has_kernels(device: torch.device) -> bool:
    """Whether `"auto"` has a backend for a device."""
    return device is CPU.device or any(own.is_default_on(device) for own in BACKENDS.values())


def backend_for(name: str, device: torch.device) -> Backend:
    """Return the backend of that name, or else the device's own, or raise `Unsupported`."""
    if name in BACKENDS:
        return BACKENDS[name].on(device)
    for backend in BACKENDS.values():
        if device.type == backend.device_type or backend.is_default_on(device):
            return backend.on(device)
    raise Unsupported(f"has no kernels for its device, since a tensor is on {device}")
