"""cuDNN reads all weights from one buffer. Given any others, torch copies them there and warns.

The buffer has four slots for each layer and direction, or five with a projection, in the order of
`Weights`. A module's parameters are views of their slots, and that of an absent bias holds zeros.
"""

from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor, nn

from torchnerv._compat.recurrent import flatten_rnn_weights
from torchnerv.ops.rnn.call import Flat
from torchnerv.ops.rnn.cells import Weights
from torchnerv.ops.rnn.cudnn import support


class _Layout(NamedTuple):
    size: int
    slots: list[tuple[int, torch.Size]]  # offsets and shapes


@cache
def _ask(
    shapes: tuple[torch.Size, ...],
    directions: int,
    dtype: torch.dtype,
    device: torch.device,
    mode: str,
    layers: int,
) -> _Layout:
    """Where cuDNN wants the weights, which it does not promise to keep between versions."""
    tensors = [torch.empty(shape, dtype=dtype, device=device) for shape in shapes]
    with torch.cuda.device_of(tensors[0]):
        buffer = flatten_rnn_weights(tensors, mode, layers, directions == 2)
    return _Layout(buffer.numel(), [(int(t.storage_offset()), t.shape) for t in tensors])


def _layout(weights: list[Weights], directions: int, mode: str) -> _Layout:
    like = weights[0].w_hh
    shapes = (like.shape[:1] if x is None else x.shape for x in _in_order(weights))
    return _ask(
        tuple(shapes), directions, like.dtype, like.device, mode, len(weights) // directions
    )


def _view(buffer: Tensor, slot: tuple[int, torch.Size]) -> Tensor:
    offset, shape = slot
    return buffer[offset : offset + shape.numel()].view(shape)


def _in_order(weights: list[Weights]) -> list[Tensor | None]:
    return [tensor for layer in weights for tensor in layer[: 4 + (layer.w_hr is not None)]]


def holds(flat: Flat | None, weights: list[Weights]) -> bool:
    """Whether the weights lie in their slots, apart from biases whose slots are spare."""
    tensors = _in_order(weights)
    if flat is None or len(tensors) != len(flat.slots):
        return False
    start, itemsize = flat.buffer.data_ptr(), flat.buffer.itemsize
    return all(
        spare or (t is not None and t.data_ptr() == start + offset * itemsize and t.is_contiguous())
        for t, (offset, _), spare in zip(tensors, flat.slots, flat.spare, strict=True)
    )


def flatten(
    parameters: list[Weights], directions: int, old: Flat | None, mode: str = "GRU"
) -> Flat | None:
    """Move the parameters into a buffer, unless they lie in `old`. None if cuDNN cannot run."""
    present, like = [p for p in _in_order(parameters) if p is not None], parameters[0].w_hh
    if (
        any(type(p) is not nn.Parameter for p in present)
        or any((p.dtype, p.device) != (like.dtype, like.device) for p in present)
        or len(set(present)) < len(present)
        or support.objection(like.device, like.dtype)
    ):
        return None
    if holds(old, parameters):
        return old
    layout, tensors = _layout(parameters, directions, mode), _in_order(parameters)
    buffer = like.new_zeros(layout.size)
    for parameter, slot in zip(tensors, layout.slots, strict=True):
        if parameter is not None:
            parameter.data = _view(buffer, slot).copy_(parameter.data)
    return Flat(buffer, layout.slots, [parameter is None for parameter in tensors])


def arranged(
    weights: list[Weights], directions: int, flat: Flat | None, mode: str = "GRU"
) -> list[Tensor]:
    """The weights as views of one buffer, attached to autograd. It is `flat` if that holds them.

    Otherwise all slots are spare ones of a new buffer.
    """
    if flat is None or not holds(flat, weights):
        size, slots = _layout(weights, directions, mode)
        flat = Flat(weights[0].w_hh.new_zeros(size), slots, [True] * len(slots))
    views = []
    for tensor, slot, spare in zip(_in_order(weights), flat.slots, flat.spare, strict=True):
        if tensor is None:
            tensor = _view(flat.buffer, slot)
        elif spare:  # `.data` has a version of its own, so earlier calls' backward is not upset
            tensor = _view(flat.buffer, slot).data.copy_(tensor)
        views.append(tensor)
    return views
