"""The quickest way for a call: its first step is only compared with the outline of an earlier one.

That step is a dry run, which is stopped before it does anything that the outline lacks. The
outlined calls neither write to a tensor nor draw, so the call can then start again with a record.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchnerv._compat.modes import (
    in_dispatch_mode,
    in_function_mode,
    saving_with_hooks,
    transforms_active,
)
from torchnerv._compat.tensors import tensor_guard
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.compiler.frontend.recording.events import Event, storage_of, tensors_in
from torchnerv.compiler.frontend.recording.outline import Calls, Diverged, Outline
from torchnerv.compiler.frontend.recording.signature import Signature, distinct
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.call import pair
from torchnerv.loops.fusing.prepared import Prepared
from torchnerv.loops.fusing.record import alias
from torchnerv.loops.fusing.recorded_step import RecordedStep
from torchnerv.loops.reference import PlainLoop
from torchnerv.utils.operators import RECORDING
from torchnerv.utils.recent import Recent

_LONGEST_WAIT = 256


class _Position(NamedTuple):
    """Stands for one of an outline's distinct tensors, or for the result of its hidden work."""

    number: int


class _Repeat(NamedTuple):
    """How to run a prepared kernel for a step that has an outline. It keeps no tensor alive.

    Attributes:
        pattern, are_alike: Which of the step's tensors are the same, and a test of the distinct.
        captured: The positions of those that it has neither been given nor made.
        hidden: The operators, with their arguments, by which torch's functions have made a tensor
            for the kernel that Python never gets, such as the transpose of a layer's weight.
        tensors, floats: For the slots from outside, their positions or their values.
    """

    prepared: Prepared
    calls: Calls
    pattern: list[int]
    are_alike: Callable[..., bool]
    captured: list[int]
    hidden: list[tuple[Any, Any, dict[str, Any]]]
    tensors: list[tuple[int, int]]
    floats: dict[int, float]


@dataclass
class _Entry:
    """What is known of a kind of call. After each failure, more calls pass before the next try."""

    repeat: _Repeat | None = None
    pause: int = 0
    wait: int = 0

    def fail(self) -> None:
        self.repeat, self.wait = None, self.pause
        self.pause = min(4 * self.pause + 1, _LONGEST_WAIT)


_ENTRIES = Recent[Hashable, _Entry](256)


def _filled(item: Any, tensors: list[Tensor]) -> Any:
    if (kind := type(item)) is _Position:
        return tensors[item.number]
    return [_filled(x, tensors) for x in item] if kind is list else item


def _is_pure(events: Sequence[Event]) -> bool:
    """Whether a step's calls draw nothing, read no values, and write only to their own memory."""
    makers: dict[int, Any] = {}
    for operator, args, kwargs, result, _, place in events:
        results = tensors_in(result)
        if operator.is_random or (result is not None and not results):
            return False
        if any(makers.get(storage_of(x)) is not place for x in operator.written(args, kwargs)):
            return False
        if not (operator.is_view or operator.writes):
            makers.update(dict.fromkeys(map(storage_of, results), place))
    return True


class _HiddenWork:
    """Finds the operations that make tensors of those that Python has, or raises `KeyError`."""

    def __init__(self, events: Sequence[Event], known: Sequence[Tensor]) -> None:
        self.operations: list[tuple[Any, Any, dict[str, Any]]] = []
        self.positions = {id(x): k for k, x in enumerate(known)}
        written = {storage_of(x) for e in events for x in e.operator.written(e.args, e.kwargs)}
        self._makers = {
            id(e.result): e
            for e in events
            if type(e.result) is Tensor
            and storage_of(e.result) not in written
            and e.grad_enabled == torch.is_grad_enabled()
            and e.operator.name != "lift_fresh"
        }

    def encoded(self, item: Any) -> Any:
        if isinstance(item, list | tuple):
            return [*map(self.encoded, item)]
        if not isinstance(item, Tensor):
            return item
        if id(item) not in self.positions:
            operator, args, kwargs, *_ = self._makers.pop(id(item))
            named = {name: self.encoded(x) for name, x in kwargs.items()}
            self.operations.append((operator.op, self.encoded(args), named))
            self.positions[id(item)] = len(self.positions)
        return _Position(self.positions[id(item)])


def outline_to_take(kind: Hashable) -> Outline | None:
    """Return a mode to enter for a call's first record, if it is time to try for an outline."""
    entry = _ENTRIES.get(kind) or _ENTRIES.put(kind, _Entry())
    if entry.repeat or entry.wait:
        entry.wait = max(entry.wait - 1, 0)
        return None
    if in_function_mode():  # which may turn the outlined calls into others
        return None
    entry.fail()  # unless `keep` follows
    return Outline()


def keep(
    kind: Hashable, outline: Outline, record: RecordedStep, signature: Signature, prepared: Prepared
) -> None:
    """Remember the outline of a record that has a prepared kernel, if a step can be held to it."""
    if not (outline.is_faithful and _is_pure(record.events) and (entry := _ENTRIES.get(kind))):
        return
    pattern, tensors = distinct([*record.inputs, *signature.results, *outline.tensors])
    if not all(x.layout == torch.strided and not x.is_nested for x in tensors):
        return
    work = _HiddenWork(record.events, tensors)
    try:
        captured = [work.positions[id(signature.tensors[k])] for k in prepared.captured]
        slots = [(slot, work.encoded(signature.tensors[k]).number) for slot, k in prepared.tensors]
    except KeyError:
        return
    floats = {slot: signature.floats[k] for slot, k in prepared.floats}
    own = outline.calls, pattern, tensor_guard(tensors), captured, work.operations, slots, floats
    entry.repeat = _Repeat(prepared, *own)


def _values(repeat: _Repeat, found: list[Tensor], watch: Watch) -> dict[int, Any] | None:
    """Return those of the slots from outside, if a step's tensors are like the outline's."""
    pattern, tensors = distinct(found)
    if pattern != repeat.pattern or not repeat.are_alike(*tensors):
        return None
    for position in repeat.captured:
        if id(tensors[position]) not in watch.seen:
            return None
    for op, args, kwargs in repeat.hidden:
        named = kwargs and {name: _filled(x, tensors) for name, x in kwargs.items()}
        tensors.append(op(*_filled(args, tensors), **named))
    values: dict[int, Any] = repeat.floats.copy()
    for slot, position in repeat.tensors:
        values[slot] = tensors[position]
    return values


def _held_to(outline: Outline, watch: Watch, step: Any, arguments: tuple[Any, Any]) -> list[Any]:
    """Run a step, and return a list with its result, or an empty one if it has been stopped."""
    results, RECORDING.recorder = [], outline
    try:
        with outline, watch:
            results.append(step(*arguments))
    except (Diverged, Unsupported):
        pass
    finally:
        RECORDING.recorder = None
    return results if outline.is_faithful and not watch.has_stopped else []


def _attempt(repeat: _Repeat, loop: PlainLoop, roots: Sequence[Any]) -> bool:
    call, carry, x = loop.call, loop.carry, loop.frame()
    if any(map(vars, carry)):
        return False
    inputs, given = [*carry, *x, *(call.reset_to or ())], []
    shared = {*map(id, call.reset_to or ())}
    for tensor in carry:  # as a `RecordedStep` tells them apart
        given.append(alias(tensor, copy=False) if id(tensor) in shared else tensor)
        shared.add(id(tensor))
    arguments = call.arguments(given, x)
    inputs += call.carry_tree.leaves(arguments[0]) or ()
    outline, watch = Outline(repeat.calls), Watch(roots, dry_run=True)
    if not (results := _held_to(outline, watch, call.step, arguments)):
        watch.restore()
        return False
    after, y = pair(results[0])
    after = call.checked_carry(after)
    if watch.effect or watch.changes():
        if call.rows is None:  # keep the step, since the change may be another thread's
            loop.advance(after, y)
        else:
            watch.restore()
        return False
    is_plain = watch.seen.keys().isdisjoint(map(id, given)) and not any(map(vars, after))
    if not is_plain or len(outline.calls) < len(repeat.calls):
        return False
    values = _values(repeat, [*inputs, *after, *loop.outputs_of(y), *outline.tensors], watch)
    return values is not None and repeat.prepared.run(loop, values)


def has_run(loop: PlainLoop, roots: Sequence[Any], kind: Hashable) -> bool:
    """Run all steps of a new loop if its step keeps to an outline. Else it may have run one."""
    if (entry := _ENTRIES.get(kind)) is None or (repeat := entry.repeat) is None:
        return False
    if loop.call.steps < repeat.prepared.fewest_steps or loop.call.until or in_function_mode():
        return False
    if in_dispatch_mode() or saving_with_hooks() or transforms_active() or torch.jit.is_tracing():
        return False
    if _attempt(repeat, loop, roots):
        entry.pause = entry.wait = 0
        return True
    entry.repeat = None
    return False
