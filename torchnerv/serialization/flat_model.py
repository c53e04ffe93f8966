"""A model as a function of plain tensors, which is the form that an ONNX graph has.

What the graph needs to know of the model is found by calling it: its first state, and which axes
may have any size.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat.modules import uncompiled
from torchnerv.nn import Network
from torchnerv.utils.trees import mapped, tensors_of

Axes = dict[int, str]
BATCH, TIME = "batch", "time"

# How a model's code refuses an input.
REFUSALS = (AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


def _filled(tree: Any, tensors: Sequence[Tensor]) -> Any:
    rest = iter(tensors)
    return mapped(lambda _: next(rest), Tensor, tree)


def _pair(result: Any) -> Any:
    if isinstance(result, Tensor):  # which would be unpacked into its rows
        raise TypeError("it takes a state, so it must return (outputs, state), not one tensor")
    return result


def resized(inputs: Sequence[Tensor], sizes: Mapping[int, int]) -> list[Tensor]:
    """Cut or repeat the tensors along some axes. Their values stay ones that the model takes."""
    for axis, size in sizes.items():
        inputs = [
            x.index_select(axis, torch.arange(size, device=x.device) % x.shape[axis])
            if axis < x.dim()
            else x
            for x in inputs
        ]
    return [x.contiguous() for x in inputs]


def state_argument(model: nn.Module) -> str | None:
    """Return the name under which the model's `forward` takes a recurrent state, if it does."""
    names = inspect.signature(uncompiled(model).forward).parameters
    return next((name for name in names if name in ("state", "hx")), None)


def takes_state(model: nn.Module) -> bool:
    """Whether the model is recurrent, which is to say that its `forward` has `state` or `hx`."""
    return state_argument(model) is not None


def state_keyword(model: nn.Module, given: int) -> str | None:
    """Return the state's name, or None if it is simply the next after `given` positional ones."""
    parameters = [*inspect.signature(uncompiled(model).forward).parameters.values()]
    name = state_argument(model)
    following = [p.name for p in parameters[given : given + 1] if p.kind is not p.KEYWORD_ONLY]
    return None if following == [name] else name


class FlatModel(nn.Module):
    """Calls a model with lists of tensors for its inputs and its state, and returns tensors.

    Of a dict of outputs it gives the first. Every step counts, and none starts a new sequence.

    Args:
        model: In evaluation mode.
        arguments: An example of its positional arguments, without the state.
        recurrent: Whether it takes a state after those, and returns the next.
    """

    def __init__(self, model: nn.Module, arguments: tuple[Any, ...], recurrent: bool) -> None:
        super().__init__()
        self.model, self.training = uncompiled(model), False
        self._arguments, self._recurrent = arguments, recurrent
        self._state_keyword = state_keyword(model, len(arguments))
        self._state: Any = None  # an example, for its containers
        rest = [*inspect.signature(self.model.forward).parameters.values()][len(arguments) :]
        self._masks = [
            p.name for p in rest if p.name in ("lengths", "resets") and p.default is p.empty
        ]
        self._masks_are_tensors = False
        if self._masks and self._probe(tensors_of(arguments)) is None:
            self._masks_are_tensors = True

    def _options(self, x: Tensor) -> dict[str, Tensor | None]:
        """Return the `lengths` and `resets` that the model cannot be called without."""
        if not self._masks_are_tensors:
            return dict.fromkeys(self._masks)
        resets = x.new_zeros(x.shape[:2], dtype=torch.bool)
        neutral = {"resets": resets, "lengths": (~resets).sum(0)}
        return {name: neutral[name] for name in self._masks}

    def _call(self, inputs: Sequence[Tensor], state: Any) -> tuple[list[Tensor], Any]:
        arguments, options = _filled(self._arguments, inputs), self._options(inputs[0])
        if self._recurrent and self._state_keyword:
            keyword = {self._state_keyword: state}
            outputs, state = _pair(self.model(*arguments, **keyword, **options))
        elif self._recurrent:
            outputs, state = _pair(self.model(*arguments, state, **options))
        else:
            outputs = self.model(*arguments, **options)
        first = next(iter(outputs.values())) if isinstance(outputs, Mapping) else outputs
        return tensors_of(first), state

    def forward(self, inputs: list[Tensor], state: list[Tensor]) -> tuple[Tensor, ...]:
        outputs, after = self._call(inputs, _filled(self._state, state))
        return *outputs, *tensors_of(after)

    @torch.no_grad()
    def start(self, inputs: Sequence[Tensor]) -> tuple[list[Tensor], Any]:
        """Return the outputs and the next state at a sequence's start, where the state is None."""
        return self._call([x.clone() for x in inputs], None)  # the model may write to them

    def _probe(self, inputs: Sequence[Tensor]) -> list[torch.Size] | None:
        """Return the shapes of the next state, or None if the model refuses the inputs."""
        try:
            return [tensor.shape for tensor in tensors_of(self.start(inputs)[1])]
        except REFUSALS:
            return None

    def state_axes(self, inputs: Sequence[Tensor], axes: Axes) -> list[Axes]:
        """Return the free axes of each tensor of the state: those that follow the batch."""
        larger = {axis: inputs[0].shape[axis] + 1 for axis, name in axes.items() if name == BATCH}
        before, after = self._probe(inputs) or [], self._probe(resized(inputs, larger))
        return [
            {axis: BATCH for axis, (a, b) in enumerate(zip(old, new, strict=True)) if a != b}
            for old, new in zip(before, after or before, strict=True)
        ]

    def free_axes(self, inputs: Sequence[Tensor]) -> Axes:
        """Find the batch axis, and the time axis if there is one, by trying other sizes.

        The batch is the axis that the state follows, or else the first. Time is the first other
        axis that may change, except in an image, where the model has no state.
        """
        shape, before = inputs[0].shape, self._probe(inputs)
        candidates = range(len(shape) if len(shape) <= 3 else 2 if before else 1)
        found = {axis: self._probe(resized(inputs, {axis: shape[axis] + 1})) for axis in candidates}
        free = [axis for axis, shapes in found.items() if shapes is not None]
        batch = next((axis for axis in reversed(free) if found[axis] != before), 0)
        time = [axis for axis in free if axis != batch][:1]
        return dict.fromkeys([batch] if shape else [], BATCH) | dict.fromkeys(time, TIME)

    def _first_states(self, inputs: Sequence[Tensor], axes: Axes) -> Iterator[Any]:
        """Yield what a state of None might stand for."""
        batch_size = next((inputs[0].shape[a] for a, name in axes.items() if name == BATCH), 1)
        for module in self.model.modules():
            own = module is self.model and callable(getattr(module, "initial_state", None))
            if own or isinstance(module, Network):
                yield module.initial_state(batch_size)  # type: ignore[operator]
        yield mapped(torch.zeros_like, Tensor, self._state)
        for axis in range(inputs[0].dim()):  # after no steps, the state is still the first
            no_steps = resized(inputs, {axis: 0})
            if axes.get(axis) != BATCH and self._probe(no_steps) is not None:
                yield self.start(no_steps)[1]

    @torch.no_grad()
    def first_state(self, inputs: Sequence[Tensor], axes: Axes) -> list[Tensor] | None:
        """Return the tensors that a state of None stands for, or None if they cannot be found.

        Call this before `forward`, which needs to know the state's containers.
        """
        expected = _, self._state = self.start(inputs)
        if not tensors_of(self._state):
            return []
        for state in self._first_states(inputs, axes):
            tensors = [x.clone(memory_format=torch.contiguous_format) for x in tensors_of(state)]
            try:
                found = self([x.clone() for x in inputs], [tensor.clone() for tensor in tensors])
                torch.testing.assert_close(list(found), tensors_of(expected), equal_nan=True)
            except (*REFUSALS, StopIteration):
                continue
            return tensors
        return None
