"""Copies of arguments that a caller may refill before the backward pass reads them.

Autograd notices a write to a tensor that it has saved, but not one through the NumPy array with
which that tensor shares its memory.
"""

from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import in_dispatch_mode, transforms_active
from torchnerv._compat.tensors import has_storage
from torchnerv.utils.operators import LIBRARY, define, exporting_onnx, recording


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


def _batched(info: Any, axes: Any, tensor: Tensor) -> tuple[Tensor, int | None]:
    return _lasting_copy(tensor), axes[0]


_lasting_copy = define("lasting_copy", _copy, _copy)  # a compiler would drop a plain `clone`
torch.library.register_vmap(_lasting_copy, _batched, lib=LIBRARY)


def own_mask(mask: Tensor | None) -> Tensor | None:
    """Return lengths or resets on the host as a copy, if a backward pass may follow."""
    if mask is None or not mask.is_cpu or exporting_onnx():
        return mask
    if torch.compiler.is_exporting() or torch.jit.is_tracing():  # a graph may be trained later
        return mask.clone()
    if not torch.is_grad_enabled():
        return mask
    return _lasting_copy(mask) if torch.compiler.is_compiling() else mask.clone()


def own_values(tensor: Tensor) -> Tensor:
    """Return an input or a state, as a copy if a backward pass may follow and NumPy can write it.

    torch marks the memory that it shares with another library as not resizable.
    """
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or transforms_active():
        return tensor
    if type(tensor) is not Tensor or in_dispatch_mode() or recording():
        return tensor  # a step that looks at a tensor's storage could not be fused
    if not tensor.is_cpu or not has_storage(tensor):
        return tensor
    if tensor.untyped_storage().resizable() or torch.jit.is_tracing():
        return tensor
    return tensor.clone()
