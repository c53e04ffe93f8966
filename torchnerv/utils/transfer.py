"""Masks and indices from the host to a device, and the copies of them that stay on the host.

Reading a tensor back from a GPU waits for all the work queued there. So where the host needs a
mask's values to plan a call, it looks for the copy from which the mask was sent.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.utils.weak import WeakIdKeyDictionary

from torchnerv._compat.modes import in_dispatch_mode, transforms_active
from torchnerv._compat.tensors import base_of, has_storage, version

_HOST_COPIES = WeakIdKeyDictionary()  # for a tensor on a device: its state when sent, and the copy


def traced() -> bool:
    """Whether tensors stand for any values, as they do for a compiler or `torch.func`."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or transforms_active()


def is_eager(tensors: Iterable[Tensor | None]) -> bool:
    """Whether these are plain tensors on the host, and nothing watches the operations on them."""
    return not (traced() or in_dispatch_mode()) and all(
        x is None or (type(x) in (Tensor, Parameter) and x.is_cpu and has_storage(x))
        for x in tensors
    )


def capturing(device: torch.device) -> bool:
    """Whether a CUDA graph is being captured, which will be replayed with other values."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def copies_in_background(device: torch.device) -> bool:
    """Whether a copy to the device may run later. Apple's would then read freed memory."""
    return device.type not in ("cpu", "mps")


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor.to(device)`. From the host to a GPU, it does not wait for the work queued there."""
    if not tensor.is_cpu or not copies_in_background(device) or traced():
        return tensor.to(device)
    if capturing(device):
        raise RuntimeError(
            "a CUDA graph cannot capture values on the host: pass a padded input, with lengths and "
            "resets as tensors on the GPU"
        )
    # Through memory of our own, since the caller may write to theirs before the copy runs.
    own = torch.empty_like(tensor, pin_memory=device.type == "cuda").copy_(tensor)
    return own.to(device, non_blocking=True)


def _state(tensor: Tensor) -> tuple[int, int]:
    return version(tensor), tensor.data_ptr()


def mirrored(tensor: Tensor, device: torch.device) -> Tensor:
    """Return `to_device(tensor, device)`, whose values `host_copy` can then give without a wait."""
    if traced() or tensor.device == device or (known := host_copy(tensor)) is None:
        return to_device(tensor, device)
    with torch.inference_mode(False):  # whose tensors do not count the writes to them
        copy = known.clone(memory_format=torch.contiguous_format)
        sent = to_device(copy, device)
    if not sent.is_cpu:
        _HOST_COPIES[sent] = _state(sent), copy
    return sent


def unbound(tensor: Tensor) -> Iterator[Tensor]:
    """Yield the entries of the first axis, each with its part of any host copy."""
    known = None if tensor.is_cpu else host_copy(tensor)
    written = known is not None and version(tensor)
    for index in range(len(tensor)):
        entry = tensor[index].detach()
        if known is not None and version(tensor) == written:
            _HOST_COPIES[entry] = _state(entry), known[index]
        yield entry


def host_copy(tensor: Tensor) -> Tensor | None:
    """Return the tensor's values on the host, or None if only a wait for its device would tell.

    They are known for a tensor on the host, and for a result of `mirrored` or any view of one,
    until something writes to it. The copy must only be read.
    """
    if tensor.is_cpu:
        return tensor
    if traced() or capturing(tensor.device):
        return None
    base = base_of(tensor)
    whole = tensor if base is None else base
    state, copy = _HOST_COPIES.get(whole, (None, None))
    if copy is None or state != _state(whole) or tensor.dtype != copy.dtype:
        return None
    if whole is tensor:
        return copy
    start = tensor.storage_offset() - whole.storage_offset()
    reach = sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
    if start < 0 or start + reach >= copy.numel():  # as `as_strided` can make it
        return None
    return copy.as_strided(tensor.shape, tensor.stride(), copy.storage_offset() + start)


def on_host(*tensors: Tensor | None) -> list[Tensor | None]:
    """Return the values of integer or boolean tensors on the host, by one wait at the most."""
    found = [None if tensor is None else host_copy(tensor) for tensor in tensors]
    missing = {i: t for i, t in enumerate(tensors) if t is not None and found[i] is None}
    if len(missing) == 1:
        return [missing[i].cpu() if i in missing else copy for i, copy in enumerate(found)]
    if missing:
        values = torch.cat([tensor.flatten().long() for tensor in missing.values()]).cpu()
        parts = values.split([tensor.numel() for tensor in missing.values()])
        for (i, tensor), part in zip(missing.items(), parts, strict=True):
            found[i] = part.view(tensor.shape).to(tensor.dtype)
    return found
