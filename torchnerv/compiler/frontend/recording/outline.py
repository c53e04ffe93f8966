"""Takes down only a step's calls of torch's functions, which takes half the time of a full record.

The same calls on like tensors compute the same, whichever operators they reach. So an outline can
tell that a step repeats one that has been recorded in full, though it cannot tell what either does.
"""

import sys
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchnerv.compiler.frontend.recording.events import tensors_in
from torchnerv.compiler.frontend.recording.recorder import PAUSES, SPECIAL_FUNCTIONS
from torchnerv.compiler.frontend.recording.signature import Opaque, add_arguments
from torchnerv.compiler.frontend.trust import is_trusted
from torchnerv.utils.operators import RECORDING

Calls = list[list[Any]]
"""For each call its function, the gradient mode, and its arguments with a mark for each tensor."""


class Diverged(BaseException):
    """Ends a step before a call that was not expected, past any `except Exception` of its own."""


class Outline(TorchFunctionMode):
    """Lists the calls of a step while that is being recorded.

    Args:
        expected: If given, no call runs unless it is the next of these.

    Attributes:
        tensors: Those that the calls have taken and given, each time that one occurs.
        is_faithful: Whether `calls` shows all that there is to know of them, and is as expected.
    """

    subject = "the step"

    def __init__(self, expected: Calls | None = None) -> None:
        self.calls: Calls = []
        self.tensors: list[Tensor] = []
        self._expected, self.is_faithful = expected, True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if RECORDING.recorder is None:
            return func(*args, **kwargs or {})
        is_foreign = type(func) is FunctionType and not is_trusted(func.__module__)
        if pauses := PAUSES and not is_foreign:
            tracer = sys.gettrace()
            sys.settrace(None)
        try:
            call = [func, torch.is_grad_enabled()]
            floats: list[float] = []
            try:
                if kwargs:
                    call += kwargs
                    add_arguments(kwargs.values(), call, self.tensors, floats)
                add_arguments(args, call, self.tensors, floats)
            except Opaque:
                self.is_faithful = False
            call += map(float.hex, floats)
            if (expected := self._expected) is None:
                self.is_faithful &= not (is_foreign or func in SPECIAL_FUNCTIONS)
            elif not self.is_faithful or [call] != expected[(done := len(self.calls)) : done + 1]:
                self._stop(func)
            self.calls.append(call)
            result = func(*args, **kwargs) if kwargs else func(*args)
            if type(result) is Tensor:
                self.tensors.append(result)
            else:
                self.tensors += tensors_in(result)
            return result
        finally:
            if pauses:
                sys.settrace(tracer)

    def _stop(self, func: Any) -> None:
        """Raise, unless the step is leaving a context such as `no_grad`, which it must complete."""
        has_stopped, self.is_faithful = not self.is_faithful, False
        if not (has_stopped and getattr(func, "__name__", "").endswith("set_grad_enabled")):
            raise Diverged
