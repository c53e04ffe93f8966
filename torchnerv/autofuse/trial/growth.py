"""A tensor that each step makes longer, as in `history = torch.cat([history, h[None]])`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from torchnerv.autofuse.pending import CONCATENATING
from torchnerv.autofuse.trial.context import Unsteady, refuse, stop
from torchnerv.autofuse.trial.flow import Flow, Results, Source
from torchnerv.autofuse.trial.numbers import affine, stride_of, value_of
from torchnerv.autofuse.trial.subscripts import with_axes
from torchnerv.compiler.frontend.trust import words

_SAME_AT_EVERY_STEP = words("dtype device ndim dim is_cuda new_zeros new_ones new_full new_empty")


class _Piece(NamedTuple):
    start: int
    stop: int
    tensor: Tensor


class Growth:
    """Such a tensor, which gains `growth` frames along an axis.

    The kernel carries its last frames, as far back as the step reads them. A position counts from
    the end that the tensor has when the step begins.

    Attributes:
        added: The frames that the step has left at its end.
    """

    def __init__(self, trial: Any, tensor: Tensor, axis: int, growth: int) -> None:
        self.trial, self.tensor, self.axis, self.growth = trial, tensor, axis, growth
        self.shape, self.added = tensor.shape, tensor
        self._carried: list[_Piece] = []
        self._afters: list[Tensor] = []

    def piece(self, tensor: Any, dim: int, start: int) -> _Piece:
        """Return a tensor that is joined to this one at a position."""
        if not isinstance(tensor, Tensor) or dim % len(self.shape) != self.axis:
            refuse("joins a tensor that grows to another")
        with self.trial.unrecorded():
            shape, is_alike = list(tensor.shape), tensor.dtype == self.tensor.dtype
        if len(shape) == len(self.shape):
            width, shape[self.axis] = shape[self.axis], self.shape[self.axis]
        is_as_recorded = torch.is_grad_enabled() == self.trial.grad_enabled
        if shape != [*self.shape] or not (is_alike and is_as_recorded):
            stop(Unsteady("adds a piece of another kind to a tensor that grows"))
        return _Piece(start, start + width, tensor.clone())

    def _copier(self, start: int, stop: int) -> Source:
        """Return what copies the real frames between two positions."""
        source, span = self.trial.flow.source(self.tensor), (self.axis, start, stop - start)
        dense = torch.contiguous_format
        return lambda objects: source(objects).narrow(*span).clone(memory_format=dense)

    def frames(self, start: int, stop: int, pieces: Sequence[_Piece]) -> Tensor:
        """Return a copy of the frames between two positions, given the pieces that follow."""
        if start < (first := self._carried[0].start if self._carried else 0):
            with self.trial.unrecorded():
                given = self._copier(start, first)(self.trial.flow.objects)
            self.trial.add_given(given)
            self._carried.insert(0, _Piece(start, first, given))
        parts = [
            own.tensor.narrow(self.axis, low - own.start, high - low)
            for own in (*self._carried, *pieces)
            if (low := max(start, own.start)) < (high := min(stop, own.stop))
        ]
        return torch.cat(parts, self.axis)

    def close(self, after: Any) -> None:
        """Record what the next step will get, given what this one has left in its place."""
        if type(after) is not GrowingTensor or after.growth is not self:
            refuse("replaces a tensor that it also makes longer")
        if after.gained != (growth := self.growth):
            stop(Unsteady("adds to a tensor in a way that changes from step to step"))
        moved = [(own.start + growth, own.stop + growth) for own in self._carried]
        self._afters = [self.frames(*span, after.pieces) for span in moved]
        self.added = self.frames(0, growth, after.pieces)

    def connect(self, flow: Flow) -> None:
        """Add the carries and the output, once the step has ended."""
        for own, after in zip(self._carried, self._afters, strict=True):
            flow.carry(own.tensor, own.tensor, after, False, self._copier(own.start, own.stop))
        flow.outputs[id(self.added)] = self.added

    def grown(self) -> Callable[[Results], Tensor]:
        """Return what gives the tensor with all that the kernel has added."""
        source, axis, key = self.trial.flow.source(self.tensor), self.axis, id(self.added)

        def joined(results: Results) -> Tensor:
            added = results.stacked(key).movedim(0, axis).flatten(axis, axis + 1)
            return torch.cat([source(results.objects), added], axis)

        return joined


class GrowingTensor:
    """What the step of a trial has in the place of such a tensor, with some pieces after it."""

    __slots__ = ("gained", "growth", "pieces")

    def __init__(self, growth: Growth, pieces: tuple[_Piece, ...] = ()) -> None:
        self.growth, self.pieces, self.gained = growth, pieces, pieces[-1].stop if pieces else 0

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        refuse(f"uses all of a tensor that grows from step to step ({function.__name__})")

    def __getitem__(self, index: Any) -> Tensor:
        """Return a part of the tensor that is at a fixed distance from its end."""
        growth, trial = self.growth, self.growth.trial
        is_tuple = type(index) is tuple or (type(index) is list and slice in map(type, index))
        entries, length = [*index] if is_tuple else [index], self.shape[growth.axis]
        with trial.unrecorded():
            found = [x for x in with_axes(entries, len(growth.shape)) if x[2] == growth.axis]
        position, entry, _ = found[-1] if found else (0, None, 0)
        if type(entry) is slice:
            start, width = trial.numbers.window(entry, length)
            entries[position] = slice(None)
        elif type(value_of(entry)) is int:
            start, width, entries[position] = trial.numbers.position(entry, length), 1, 0
        else:
            refuse("reads all of a tensor that grows")
        if not width or stride_of(start) != growth.growth:
            refuse("reads a tensor that grows at another distance from its end at each step")
        start = value_of(start) - growth.shape[growth.axis]
        trial.add_snapshot(frames := growth.frames(start, start + width, self.pieces))
        return frames[tuple(entries)]

    @property
    def shape(self) -> tuple[Any, ...]:
        growth = self.growth
        length = affine(growth.shape[growth.axis] + self.gained, growth.growth)
        return tuple(length if k == growth.axis else x for k, x in enumerate(growth.shape))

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


def lengthening(function: Any, args: Any, kwargs: dict[str, Any]) -> Callable[[], Any] | None:
    """Return a call like `torch.cat` in a form that can start with a tensor that grows."""
    if not (args and type(args[0]) in (list, tuple) and args[0]):
        return None
    if type(first := args[0][0]) is not GrowingTensor or not kwargs.keys() <= {"dim", "axis"}:
        return None
    if any(function is own for own in CONCATENATING):
        return partial(_lengthened, *args, **kwargs)
    if function is torch.hstack:
        return partial(_lengthened, args[0], min(first.ndim - 1, 1))
    return partial(_stacked_below, *args) if function is torch.vstack and first.ndim > 1 else None


def _stacked_below(tensors: Any) -> GrowingTensor:
    return _lengthened([tensors[0], *map(torch.atleast_2d, tensors[1:])])


def _lengthened(tensors: Any, dim: int = 0, axis: int = 0) -> GrowingTensor:
    result, *others = tensors
    for other in others:
        piece = result.growth.piece(other, dim or axis, result.gained)
        result = GrowingTensor(result.growth, (*result.pieces, piece))
    return result
