"""Takes the frames of a tensor in a loop that stays plain, without a quadratic backward pass.

The gradient of `x[:, t]` is as large as `x`. So a frame is taken from a short block of `x`, that
from a longer one, and so on. It is still an ordinary view, as the results of `unbind` are not.
"""

from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import transforms_active
from torchnerv._compat.tensors import version
from torchnerv.utils.operators import recording

_FAN_OUT = 4
_FEWEST_ELEMENTS, _FEWEST_FRAMES = 2**13, 16
_DIRECT = 3
"""So many frames are taken from the tensor itself, which may be all if the loop is fused."""


class _Blocks:
    """The blocks around the last frame that was taken along an axis, from the shortest up."""

    def __init__(self, tensor: Tensor, axis: int) -> None:
        self.tensor, self.state, self.taken = tensor, _state(tensor), 0
        self._axis, self._frames = axis, tensor.shape[axis]
        self._last: dict[int, tuple[int, int, Tensor]] = {}

    def around(self, start: int, stop: int, size: int = _FAN_OUT) -> tuple[int, Tensor]:
        """Return a block that has these frames, and the position of its first."""
        if 2 * max(size, stop - start) > self._frames:
            return 0, self.tensor
        first, end, block = self._last.get(size) or (0, 0, self.tensor)
        if not (first <= start and stop <= end):
            first, end = start - start % size, min(stop + -stop % size, self._frames)
            offset, parent = self.around(first, end, size * _FAN_OUT)
            block = parent.narrow(self._axis, first - offset, end - first)
            self._last[size] = first, end, block
        return first, block


def _state(tensor: Tensor) -> tuple[Any, ...]:
    return version(tensor), tensor.data_ptr(), tensor.grad_fn


def frame(known: dict[Any, _Blocks], tensor: Tensor, index: Any, position: int) -> Any:
    """Return `tensor[index]`, where the entry at a position of the index moves with a loop.

    Args:
        known: The blocks that this run of the loop has made.
        index: Before that position it has only slices and an ellipsis, or after it only those.
    """
    entries = index if type(index) is tuple and index else (index,)
    entry = entries[position]
    if type(entry) is int:
        start, stop = entry, entry + 1
    elif type(entry) is slice and type(entry.start) is type(entry.stop) is int and not entry.step:
        start, stop = entry.start, entry.stop
    else:
        return tensor[index]
    is_plain = tensor.layout == torch.strided and not (tensor.is_nested or recording())
    if not (is_plain and tensor.numel() >= _FEWEST_ELEMENTS and torch.is_grad_enabled()):
        return tensor[index]
    axis = position + tensor.dim() - len(entries) if entries[0] is ... else position
    frames = tensor.shape[axis] if 0 <= axis < tensor.dim() else 0
    if frames < _FEWEST_FRAMES or not 0 <= start < stop <= frames or transforms_active():
        return tensor[index]
    blocks = known.get(key := (id(tensor), axis))
    if blocks is None or blocks.state != _state(tensor):
        blocks = known[key] = _Blocks(tensor, axis)
        if len(known) > 64:  # each step makes a new tensor, which must not be kept alive
            known.clear()
    blocks.taken += 1
    if blocks.taken <= _DIRECT:
        return tensor[index]
    first, block = blocks.around(start, stop)
    entry = start - first if type(entry) is int else slice(start - first, stop - first)
    return block[(*entries[:position], entry, *entries[position + 1 :])]
