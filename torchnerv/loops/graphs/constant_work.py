"""Repeats the work of a recorded step that is the same at every step, on another call's operands.

A weight's transpose or its normalisation is such work. It runs in torch, so its gradients flow.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.modes import autocasting_anywhere
from torchnerv.compiler.frontend.recording.events import Event, tensors_in
from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.utils.operators import RECORDING, autocasting


class Application(NamedTuple):
    """A call of a custom `Function`, whose `events` do not show its gradient."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    events: list[Event]


class _Noted(threading.local):
    applications: list[Application] | None = None


_NOTED = _Noted()


def applied(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Apply a custom `Function`, and note that if `noting_applications` wants to know."""
    if _NOTED.applications is None or RECORDING.recorder is None:
        return function(*args, **kwargs)
    first = len(events := RECORDING.recorder.events)
    result = function(*args, **kwargs)
    _NOTED.applications.append(Application(function, args, kwargs, result, events[first:]))
    return result


@contextmanager
def noting_applications() -> Iterator[list[Application]]:
    before, _NOTED.applications = _NOTED.applications, []
    try:
        yield _NOTED.applications
    finally:
        _NOTED.applications = before


class _Known(NamedTuple):
    """Stands for an operand, or for the result of an earlier operation."""

    position: int


class NotRepeatable(Exception):
    """The work has a tensor of unknown origin, or a gradient that its operations do not show."""


class _Operation(NamedTuple):
    """One call of a function.

    Attributes:
        switches: Whether it runs in the other gradient mode than the call's.
        reading: The text of what it has returned, if that is a number for Python.
    """

    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    switches: bool
    reading: str | None


def _filled(item: Any, tensors: list[Any]) -> Any:
    if (kind := type(item)) is _Known:
        return tensors[item.position]
    return kind([_filled(x, tensors) for x in item]) if kind is list or kind is tuple else item


class ConstantWork:
    """The operations that make a trace's outside tensors of the `operands`. It keeps none alive.

    Raises:
        NotRepeatable: The trace does not show all of that work.
    """

    def __init__(
        self, trace: Trace, operands: Sequence[Any], applications: Sequence[Application]
    ) -> None:
        self._positions = {id(x): k for k, x in enumerate(operands) if isinstance(x, Tensor)}
        self._count, self._operations = len(operands), list[_Operation]()
        within = {id(event): own for own in applications for event in own.events}  # the outermost
        covered: set[int] = set()
        for event in trace.constants:
            if id(event) in covered:
                continue
            own = within.get(id(event))
            if own and all(id(x) in self._positions for x in tensors_in(own.args)):
                covered.update(map(id, own.events))
                self._add(own.function, own.args, own.kwargs, own.result, switches=False)
            else:
                self._add_event(event)
        self._slots = [(x.number, self._encoded(trace.values[x.number])) for x in trace.outside]

    def _add_event(self, event: Event) -> None:
        operator, args, kwargs, result, grad_enabled, _ = event
        if not grad_enabled and any(x.grad_fn for x in tensors_in(result)):
            raise NotRepeatable
        if operator.name == "lift_fresh":  # a literal, to which later operations may write
            literal = args[0].detach().clone()
            if any(x.requires_grad for x in args):
                raise NotRepeatable
            self._add(literal.clone, (), {}, result, switches=False)
        else:
            switches = grad_enabled != torch.is_grad_enabled()
            self._add(operator.op, args, kwargs, result, switches)

    def _add(self, function: Any, args: Any, kwargs: Any, result: Any, switches: bool) -> None:
        named = {name: self._encoded(x) for name, x in kwargs.items()}
        reading = repr(result) if isinstance(result, bool | int | float | complex) else None
        self._operations.append(_Operation(function, self._encoded(args), named, switches, reading))
        for tensor in tensors_in(result):
            self._positions[id(tensor)] = self._count
            self._count += 1

    def _encoded(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return (list if isinstance(item, list) else tuple)(map(self._encoded, item))
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self._positions:
            raise NotRepeatable
        return _Known(self._positions[id(item)])

    def position_of(self, tensor: Tensor) -> int:
        """Return where `fill` has the like of an operand, or of a tensor that the work has made."""
        return self._encoded(tensor).position

    def fill(
        self, values: list[Any], operands: Sequence[Any], device: torch.device
    ) -> list[Any] | None:
        """Put the outside tensors among a trace's `values`.

        Returns:
            The operands, and after them all results. It is None if Python would have read other
            numbers than it did, so that the record is stale.
        """
        if autocasting_anywhere() and autocasting(device):
            with torch.autocast(device.type, enabled=False):  # the record has the casts
                return self.fill(values, operands, device)
        tensors = list(operands)
        for function, args, kwargs, switches, reading in self._operations:
            named = kwargs and {name: _filled(x, tensors) for name, x in kwargs.items()}
            if switches:
                with torch.set_grad_enabled(not torch.is_grad_enabled()):
                    result = function(*_filled(args, tensors), **named)
            else:
                result = function(*_filled(args, tensors), **named)
            if reading is None:
                tensors += tensors_in(result)
            elif repr(result) != reading:
                return None
        for number, known in self._slots:
            values[number] = tensors[known.position]
        return tensors
