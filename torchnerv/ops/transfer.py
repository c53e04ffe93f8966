"""Masks and indices from the host to a device."""

import torch
from torch import Tensor

from torchnerv._compat import transforms_active


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. From the host to a GPU, it does not wait for the work queued there."""
    traced = torch.compiler.is_compiling() or transforms_active()
    if device.type != "cuda" or not tensor.is_cpu or traced:
        return tensor.to(device)
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a CUDA graph cannot capture values on the host: pass a padded input, with lengths and "
            "resets as tensors on the GPU"
        )
    # Through pinned memory of our own, since the caller may write to theirs before the copy runs.
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
