"""Lists whose entries a kernel has made as one tensor, which stays whole until one is looked at.

To make a tensor of each step and to stack them again can take longer than the kernel. So a list
that only one local variable holds gets placeholders, and the function's rewritten code passes that
variable through this module wherever it does more than to append.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torchnerv._compat.modes import Unrecorded
from torchnerv.autofuse.partial_gradients import GradientGuard, guard_against_unused_nans

_WAITING: dict[int, int] = {}
"""For the id of each list that has placeholders, that of the one which it has got last."""

CONCATENATING = torch.cat, torch.concat, torch.concatenate


class Pending:
    """Stands in a list for each of some `frames`, which have time first.

    Args:
        guard: Is to watch the entries once they are made, if later steps have used them.
    """

    __slots__ = ("_owner", "frames", "guard")

    def __init__(
        self, frames: Tensor, owner: list[Any] | None = None, guard: GradientGuard | None = None
    ) -> None:
        self.frames, self._owner, self.guard = frames, id(owner), guard
        if owner is not None:
            _WAITING[id(owner)] = id(self)

    def __del__(self, waiting: dict[int, int] = _WAITING) -> None:
        if waiting.get(self._owner) == id(self):
            del waiting[self._owner]

    def __repr__(self) -> str:
        return f"<one of {len(self.frames)} tensors that a kernel has made>"


def entries_of(frames: Tensor, guard: GradientGuard | None = None) -> list[Tensor]:
    """Return a tensor for each step, which has its own memory, as a loop's results have."""
    with torch.inference_mode(frames.is_inference()), Unrecorded(grad_enabled=True):
        entries = torch.ops.aten.unbind_copy.int(frames)
        guard_against_unused_nans(frames, entries)
        return guard.watch(entries) if guard else entries


def _runs(items: list[Any]) -> Iterator[tuple[int, Any]]:
    """Yield the position of each real entry and of each run of placeholders, and what is there."""
    position = 0
    while position < len(items):
        item = items[position]
        yield position, item
        position += len(item.frames) if type(item) is Pending else 1


def filled(items: Any) -> Any:
    """Return a variable's value, after any placeholders in it have been replaced."""
    if id(items) in _WAITING and type(items) is list:
        for position, item in [*_runs(items)]:
            if type(item) is Pending:
                items[position : position + len(item.frames)] = entries_of(item.frames, item.guard)
    return items


def holding(items: Any, index: Any) -> Any:
    """Return `items[index]`, and leave the placeholders alone if that takes none of them."""
    found = items[index]
    if id(items) in _WAITING and Pending in map(type, found if type(index) is slice else [found]):
        return filled(items)[index]
    return found


def _pieces(items: list[Any], positions: range) -> Iterator[Any]:
    """Yield the entries at some positions that rise by one, with one placeholder for each run."""
    for position, item in _runs(items):
        if type(item) is not Pending:
            if position in positions:
                yield item
            continue
        start, stop = max(positions.start - position, 0), positions.stop - position
        if start < min(stop, count := len(item.frames)):
            yield item if (start, stop >= count) == (0, True) else Pending(item.frames[start:stop])


def _joined(is_stack: bool, items: list[Any], positions: range, dim: int = 0) -> Tensor:
    is_reversed, pieces = positions.step < 0, []
    for item in _pieces(items, positions[::-1] if is_reversed else positions):
        if type(item) is not Pending:
            pieces.append(item.unsqueeze(dim) if is_stack else item)
            continue
        frames = item.frames.flip(0) if is_reversed else item.frames
        axis = range(frames.dim() - (not is_stack))[dim]
        frames = frames.movedim(0, axis)
        pieces.append(frames if is_stack else frames.flatten(axis, axis + 1))
    return torch.cat(pieces[::-1] if is_reversed else pieces, dim).contiguous()


def joined(function: Any, items: Any, index: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Return `function(items[index], ...)`, or without an index `function(items, ...)`.

    If that is `torch.stack` or `torch.cat`, it takes a kernel's tensor whole.
    """
    is_stack = function is torch.stack
    dims = [*args, *(value for name, value in kwargs.items() if name == "dim")]
    is_known = (is_stack or function in CONCATENATING) and len(dims) == len(args) + len(kwargs)
    if id(items) in _WAITING and is_known and (index is None or type(index) is slice):
        positions = range(len(items))[index or slice(None)]
        if abs(positions.step) == 1:
            try:
                return _joined(is_stack, items, positions, *dims)
            except Exception:  # the function itself is to say what is wrong
                pass
    return function(filled(items) if index is None else holding(items, index), *args, **kwargs)
