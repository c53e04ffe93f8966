"""Watches the Python code that really runs in a step, for effects that a kernel would leave out.

Python calls back before each line, as it does for a debugger. The objects that the line names are
remembered then, and compared after the step. So the cost follows the lines that run, and not the
size of what they could reach. A step that changes nothing will do the same at its next call.
"""

import inspect
import sys
from collections.abc import Callable, Iterable
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    ModuleType,
    TracebackType,
)
from typing import Any, Self

import torch
from torch import Tensor

from torchnerv._compat.tensors import DisableTorchFunction
from torchnerv.compiler.frontend.effects import bytecode
from torchnerv.compiler.frontend.effects.objects import ATOMS, Objects
from torchnerv.compiler.frontend.effects.paths import follow, in_holder
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, Change
from torchnerv.compiler.frontend.trust import SEEDING, Origin, origin_of, seeding, unseen
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.utils.garbage import CollectionPaused
from torchnerv.utils.operators import RECORDING

Tracer = Callable[[FrameType, str, Any], Any]

_TRUSTED, _USER = Origin.TRUSTED, Origin.USER
_APPLY = getattr(torch.autograd.Function.apply, "__code__", None)
"""From torch 2.14 on it is compiled, so that any code may have called it unseen."""

_ALWAYS_OLD = type, ModuleType
_MOST_STOPS = 100  # since code may catch each one and try again


class _Stop(BaseException):
    """Ends a step that is only tried, past any `except Exception` of its own."""


class _Resumer:
    """The tracer of a frame in which a watch raises, which lets that watch go on.

    Python ends all tracing at an exception from a tracer, and then drops the frame's. Without
    this, the effects of `finally`, `except` and `__exit__` would be neither stopped nor undone.
    """

    def __init__(self, frame: FrameType, resume: Callable[[FrameType], None]) -> None:
        self._frame, self._resume = frame, resume

    def __del__(self) -> None:
        self._resume(self._frame)


def _modes() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), torch.get_default_dtype(), torch.is_autocast_enabled("cpu")


def _set_modes(grad_enabled: bool, dtype: torch.dtype, autocasts: bool) -> None:
    with DisableTorchFunction():
        torch.set_grad_enabled(grad_enabled)
        torch.set_default_dtype(dtype)
        torch.set_autocast_enabled("cpu", autocasts)


class Watch(Objects):
    """A context in which Python code is watched.

    Args:
        roots: The objects from which that code starts, beside its globals.
        dry_run: Whether to stop the code, with `Unsupported`, before an effect that cannot be
            undone.
        on_tensor: Is given each tensor that the code comes to, before it could write to it.

    Attributes:
        effect: The first such effect, such as printing.
        has_stopped: Whether it has raised in the code, which may have caught that.
        may_have_applied: Whether the code may have applied a custom `autograd.Function`.
        codes: Of the functions that have run.
        uncached: The ids of the code that is refused, since a cache would keep its result.
        raised: The classes of the exceptions that have come to those, and may have been caught.
        on_lines: Is told from time to time how many lines have run.
    """

    def __init__(
        self,
        roots: Iterable[Any] = (),
        dry_run: bool = False,
        on_tensor: Callable[[Tensor], Any] | None = None,
    ) -> None:
        super().__init__(on_tensor)
        self.effect: Unsupported | None = None
        self.has_stopped, self.may_have_applied = False, _APPLY is None
        self.codes: list[CodeType] = []
        self.raised: set[type] = set()
        self.uncached: set[int] = set()
        self._roots, self.dry_run, self._is_on = [*roots], dry_run, False
        self.on_lines: Callable[[int], Any] | None = None
        self._stops = self._lines = 0
        self._inner: set[int] = set()  # the code of functions that those define
        self._changes: list[Change] | None = None
        self._pause = CollectionPaused()  # or a finaliser could pass for a part of the step

    def __enter__(self) -> Self:
        self._previous = sys.gettrace()
        owner = getattr(self._previous, "__self__", None)
        self._outer = owner if isinstance(owner, Watch) else None
        self.dry_run |= bool(self._outer and self._outer.dry_run)
        self.touch(*self._roots)
        if self.dry_run and self.effect:
            raise self.effect
        self._before, self._is_on = _modes(), True
        self._pause.__enter__()
        sys.settrace(self._on_call)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: object, traceback: TracebackType | None
    ) -> None:
        tracer, self._is_on = sys.gettrace(), False
        if tracer is None or tracer == self._on_call:  # else a debugger has taken over
            sys.settrace(self._previous)
        if (profiler := sys.getprofile()) and profiler == self._on_native_call:
            sys.setprofile(None)
        self._pause.__exit__()
        if (has_new_modes := _modes() != self._before) and self.dry_run:
            _set_modes(*self._before)
        if not self.effect and (tracer != self._on_call or has_new_modes):
            self.effect = Unsupported("changes a mode of torch or of Python, and leaves it so")
        if outer := self._outer:  # which has not seen these lines
            outer.effect = outer.effect or self.effect
            outer.trains_script |= self.trains_script
            if self.changes():
                outer.snapshot.update(self.snapshot)
                outer.reads += self.reads
                outer.opened |= self.opened
        if self.dry_run and self.effect and kind in (None, _Stop):
            raise self.effect from None

    def changes(self) -> list[Change]:
        """Return what the code has changed. Once it has ended, that is worked out only once."""
        if self._is_on:
            return self.snapshot.changes()
        if self._changes is None:
            self._changes = self.snapshot.changes()
        return self._changes

    def places(self) -> list[tuple[Any, Any, Any]]:
        """Return the holder, the key and the first value of each entry that the code came near."""
        return [*self.snapshot.places(), *self.reads]

    def restore(self) -> None:
        """Undo the changes."""
        self.snapshot.restore()

    def see_rewritten(self, function: FunctionType, code: CodeType) -> None:
        """Take some code for a function's own, since it is to run in that one's place."""
        if id(function.__code__) not in self._inner:  # else the step may have made it
            self.see(function)
        self._inner.add(id(code))

    def refuse(self, reason: str, cure: str) -> None:
        frame = inspect.currentframe() if self._is_on else None
        while frame and (origin := origin_of(frame.f_globals.get("__name__"))) is not _USER:
            # Name the package that the user has called, unless it only runs a context manager.
            if origin is Origin.STANDARD and frame.f_globals["__name__"] != "contextlib":
                reason, cure = unseen(frame.f_globals["__name__"].partition(".")[0])
            frame = frame.f_back
        subject = getattr(RECORDING.recorder, "subject", "the step")
        place = (subject, frame.f_code.co_filename, frame.f_lineno) if frame else None
        self.effect = self.effect or Unsupported(reason, cure, place)
        if self.dry_run and self._is_on:
            self.has_stopped, self._stops = True, self._stops + 1
            self._touched.clear()  # so that the same object is refused again
            if self._stops < _MOST_STOPS and (traced := self._traced_frame()):
                traced.f_trace = _Resumer(traced, self._resume)  # type: ignore[assignment]
            raise _Stop

    @staticmethod
    def _traced_frame() -> FrameType | None:
        """Return the frame for which Python has called this watch, if it has."""
        frame = inspect.currentframe()
        while frame and frame.f_code not in (Watch._on_call.__code__, Watch._on_line.__code__):
            frame = frame.f_back
        return frame and frame.f_back

    def _resume(self, frame: FrameType) -> None:
        if self._is_on:
            frame.f_trace = self._on_line
            sys.settrace(self._on_call)

    def _on_call(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        origin = origin_of(frame.f_globals.get("__name__"))
        if origin is _TRUSTED or not self._is_on:
            if frame.f_code is _APPLY:
                self.may_have_applied = True
            return None
        if origin is not _USER:
            if origin is Origin.IMPORT:
                self._is_on = frame.f_trace_lines = False
                return self._on_import
            if origin is Origin.RANDOM:
                if (name := frame.f_code.co_name) in SEEDING:
                    self.refuse(*seeding(name))
                return None
            is_called_here = frame.f_back and frame.f_back.f_trace == self._on_line
            if (self.effect and not self.dry_run) or origin is Origin.HINTS or not is_called_here:
                return None
        self.codes.append(code := frame.f_code)
        if id(code) in self.uncached:
            self.refuse("fills a cache", "Call that function once before the loop")
        if id(code) not in self.functions and id(code) not in self._inner:
            self._enter(frame)
        self._inner |= bytecode.read(code).inner
        return self._on_line

    def _on_import(self, frame: FrameType, event: str, argument: Any) -> Tracer:
        self._is_on |= event == "return"
        return self._on_import

    def _enter(self, frame: FrameType) -> None:
        """See the closure and the defaults of a function that no line has named, as `__add__`."""
        code, variables = frame.f_code, frame.f_locals
        if code.co_argcount:
            self.see_method(variables.get(code.co_varnames[0]), code.co_name)
        if id(code) not in self.functions and code.co_flags & inspect.CO_OPTIMIZED:
            arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
            for name in (*arguments, *code.co_freevars):  # any of them may be old
                if not isinstance(value := variables.get(name), Tensor):
                    self.see(value)
            if code.co_freevars and bytecode.read(code).sets_closure:
                self.refuse("may set a variable of a closure", "Keep state in the carry")

    def _on_line(self, frame: FrameType, event: str, argument: Any) -> Tracer | None:
        is_line = event == "line" and self._is_on
        if is_line and (line := bytecode.read(frame.f_code).lines.get(frame.f_lineno)):
            self._before_line(line, frame)
            self._lines += 1
            if self.on_lines and not self._lines % 1024:
                self.on_lines(self._lines)
        elif event == "exception" and self._is_on:
            self.raised.add(argument[0])
        return self._on_line

    def _on_native_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and function is print and self._is_on:
            self.touch(function)

    def _await_print(self, frame: FrameType) -> None:
        """Learn whether a line such as `if verbose: print(h)` prints, or else assume that."""
        function = frame.f_globals.get("print", frame.f_builtins.get("print"))
        is_free = sys.getprofile() in (None, self._on_native_call)  # else a profiler is at work
        if is_free and type(function) is BuiltinFunctionType and function is print:
            sys.setprofile(self._on_native_call)
        else:
            self.touch(function)

    def _before_line(self, line: bytecode.Line, frame: FrameType) -> None:
        variables, seen, ends = frame.f_locals, self.seen, []
        if line.sets_globals:
            self.snapshot.add(frame.f_globals)
        for name, is_global, links in line.paths:
            if not is_global:
                item = variables.get(name)
                is_old = id(item) in seen
                if not is_old and type(item) is Tensor:
                    continue
                is_old = is_old or isinstance(item, _ALWAYS_OLD)
            elif name in frame.f_globals:
                item, is_old = in_holder(self, frame.f_globals, True, name)
                is_old = is_old or id(item) in seen
            else:
                item, is_old = frame.f_builtins.get(name, ABSENT), True
            if type(item) not in ATOMS:
                item = follow(self, item, is_old, links, variables)
            ends.append(item)
        for name in line.imports:
            self.touch(sys.modules.get(name))
        if line.names:
            self.look_up(line.names)
        if line.reflects:
            self.reflect(ends)
        if line.matches:
            classes = (end for end in ends if isinstance(end, type))
            self.look_up(name for kind in classes for name in getattr(kind, "__match_args__", ()))
        if line.may_print:
            self._await_print(frame)


class GraphWatch(Watch):
    """Takes a watch's place for a graph that Dynamo has traced, whose Python has no effects."""

    def __enter__(self) -> Self:
        self.may_have_applied = True
        self.seen.update(zip(map(id, self._roots), self._roots, strict=True))
        return self

    def __exit__(self, *_: object) -> None:
        pass
