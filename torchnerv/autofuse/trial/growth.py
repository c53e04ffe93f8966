"""A tensor that each step makes longer, as in `history = torch.cat([history, h[None]])`."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from torchnerv.autofuse.pending import CONCATENATING
from torchnerv.autofuse.trial.context import Unsteady, refuse, stop
from torchnerv.autofuse.trial.flow import Flow, Results
from torchnerv.autofuse.trial.frames import with_axes
from torchnerv.autofuse.trial.numbers import affine, value_of
from torchnerv.autofuse.trial.slots import Slot, Slots, key_of
from torchnerv.compiler.frontend.trust import words

_SAME_AT_EVERY_STEP = words("dtype device ndim dim is_cuda new_zeros new_ones new_full new_empty")


class Growth(Slots):
    """The frames at the end of such a tensor, which gains `growth` of them along an axis."""

    def __init__(self, trial: Any, tensor: Tensor, axis: int, growth: int) -> None:
        super().__init__()
        self.trial, self.tensor, self.axis, self.growth = trial, tensor, axis, growth
        self.shape, self.added = tensor.shape, 0

    @property
    def length(self) -> Any:
        return affine(self.shape[self.axis] + self.added, self.growth)

    def joined(self, pieces: Any, dim: int) -> "GrowingTensor":
        """Return the stand-in for the tensor with some pieces after it."""
        for piece in pieces:
            if not isinstance(piece, Tensor) or dim % len(self.shape) != self.axis:
                refuse("joins a tensor that grows to another")
            with self.trial.unrecorded():
                shape, is_alike = list(piece.shape), piece.dtype == self.tensor.dtype
            if len(shape) == len(self.shape):
                width, shape[self.axis] = shape[self.axis], self.shape[self.axis]
            is_as_recorded = torch.is_grad_enabled() == self.trial.grad_enabled
            if shape != [*self.shape] or not (is_alike and is_as_recorded):
                stop(Unsteady("adds a piece of another kind to a tensor that grows"))
            for k in range(width):
                frame, index = piece.select(self.axis, k).clone(), self.length
                self.slots[key_of(index)] = Slot(index, value=frame, is_written=True)
                self.added += 1
        return GrowingTensor(self)

    def get(self, index: Any) -> Tensor:
        """Return a part of the tensor that is at a fixed distance from its end."""
        entries, numbers = [*index] if type(index) is tuple else [index], self.trial.numbers
        with self.trial.unrecorded():
            found = [x for x in with_axes(entries, len(self.shape)) if x[2] == self.axis]
        position, entry, _ = found[-1] if found else (0, None, 0)
        if type(entry) is slice:
            start, width = numbers.window(entry, self.length)
            frame = torch.stack([self.slot(start + k).value for k in range(width)], self.axis)
            entries[position] = slice(None)
        elif type(value_of(entry)) is int:
            frame = self.slot(numbers.position(entries.pop(position), self.length)).value.clone()
        else:
            refuse("reads all of a tensor that grows")
        self.trial.add_snapshot(frame)
        return frame[tuple(entries) or ...]

    def _read(self, index: Any) -> Slot:
        with self.trial.unrecorded():
            given = self.tensor.select(self.axis, value_of(index)).clone()
        self.trial.add_given(given)
        return Slot(index, given, given)

    def _as_input(self, slot: Slot, flow: Flow) -> None:
        refuse("reads the start of a tensor that grows")

    def _as_carry(self, slot: Slot, after: Tensor, flow: Flow) -> None:
        flow.carry(slot.given, slot.given, after, is_variable=False)

    def connect(self, flow: Flow) -> None:
        if self.added != self.growth:
            raise Unsteady("adds to a tensor in a way that changes from step to step")
        super().connect(flow)

    def grown(self, results: Results) -> Tensor:
        """Return the tensor with all that the kernel has added."""
        added = [results.stacked[id(slot.value)] for slot in self.written]
        frames = added[0] if len(added) == 1 else torch.stack(added, 1).flatten(0, 1)
        return torch.cat([self.tensor, frames.movedim(0, self.axis)], self.axis)


class GrowingTensor:
    """What the step of a trial has in the place of such a tensor."""

    __slots__ = ("_added", "growth")

    def __init__(self, growth: Growth) -> None:
        self.growth, self._added = growth, growth.added

    def current(self) -> Growth:
        """Return its frames, unless it stands for a tensor that has since been made longer."""
        if self.growth.added != self._added:
            refuse("uses a tensor both before and after it makes a longer copy")
        return self.growth

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse(f"uses all of a tensor that grows from step to step ({function.__name__})")

    def __getitem__(self, index: Any) -> Tensor:
        return self.current().get(index)

    @property
    def shape(self) -> tuple[Any, ...]:
        growth = self.current()
        return tuple(growth.length if k == growth.axis else x for k, x in enumerate(growth.shape))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name not in _SAME_AT_EVERY_STEP:
            self._refuse()
        return getattr(self.growth.tensor, name)

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        refuse("uses all of a tensor that grows from step to step")

    __len__ = __iter__ = __bool__ = __setitem__ = __eq__ = __ne__ = __hash__ = __repr__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __neg__ = __reduce_ex__ = _refuse


def lengthens(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call is one of `torch.cat` that starts with a tensor that grows."""
    if not (args and type(args[0]) in (list, tuple) and any(function is x for x in CONCATENATING)):
        return False
    return [*map(type, args[0][:1])] == [GrowingTensor] and kwargs.keys() <= {"dim", "axis"}


def lengthened(tensors: Any, dim: int = 0, axis: int = 0) -> GrowingTensor:
    """Return the result of such a call."""
    return tensors[0].current().joined(tensors[1:], dim or axis)
