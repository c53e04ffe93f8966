"""Where torch has cuDNN's recurrent layers."""

from functools import cache

import torch

from torchnerv._compat.modes import constant_when_compiled


@cache
def _dtypes(device: torch.device) -> tuple[torch.dtype, ...]:
    if device.type != "cuda" or torch.version.hip or not torch.backends.cudnn.is_available():
        return ()
    dtypes = torch.float16, torch.float32, torch.float64
    recent = (torch.backends.cudnn.version() or 0) >= 91300
    if recent and torch.cuda.get_device_capability(device) >= (8, 0):
        return *dtypes, torch.bfloat16
    return dtypes


@constant_when_compiled
def objection(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why cuDNN cannot compute there in that dtype, or None if it can."""
    if not _dtypes(device):
        return f"there is no cuDNN on {device}"
    # `torch.export` switches it off while it traces, but our operator is not traced into.
    if not torch.backends.cudnn.enabled and not torch.compiler.is_exporting():
        return "torch.backends.cudnn.enabled is off"
    if dtype not in _dtypes(device):
        return f"this cuDNN does not compute in {dtype} on {device}"
    return None
