"""What `"auto"` remembers of earlier calls, so as not to record a step again that has not paid.

The way that a step takes decides which random numbers it gets, and those must not depend on earlier
calls. So a call is passed over only if it is too short to fuse a step that draws, or once its first
step has shown that it draws nothing.
"""

import gc
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from torchnerv._compat.modes import saving_with_hooks
from torchnerv.compiler.backends.cpu.backend import CPU
from torchnerv.compiler.frontend.effects.watch import Watch
from torchnerv.loops.auto.costs import SHORT
from torchnerv.loops.call import Call
from torchnerv.loops.fusing.dispatch import record_step
from torchnerv.loops.fusing.recorded_step import RecordedStep
from torchnerv.loops.reference import PlainLoop
from torchnerv.utils.recent import Recent

_MEDIUM_WORK, _STEP_WORK = 2**21, 2**12
"""A call is of medium size up to so many elements, if each step counts as so many more."""

_RETRY_STEPS, _LEAST_COUNTED = 2048, 32
"""A step may change, so it is tried again once calls of so many steps in all have been passed over.
A shorter call counts as one of `_LEAST_COUNTED` steps."""


@dataclass
class _Verdict:
    """What the last record of a kind of call has shown, and the steps passed over since."""

    fewest_steps: float
    draws: bool
    summary: Hashable
    passed: int = 0


_VERDICTS = Recent[Hashable, _Verdict](1024)


def _mark(item: Any) -> Hashable:
    """Return what tells one of a step's objects from others, and keeps nothing alive."""
    if (kind := type(item)) is bool or kind is str:
        return item
    if kind is FunctionType:
        return id(item.__code__)
    if kind is MethodType:
        return _mark(item.__func__), _mark(item.__self__)
    return (id(item), item.training) if isinstance(item, nn.Module) else id(kind)


def _named_by(step: Any) -> list[Any]:
    """Return the objects that a step names, since one lambda often calls many cells."""
    if type(step) is FunctionType:
        closure = gc.get_referents(*step.__closure__ or ())
        named = map(step.__globals__.get, step.__code__.co_names)
        return [step, *closure, *named, *(step.__defaults__ or ())]
    if type(step) is partial:
        return [*_named_by(step.func), *step.args, *step.keywords.values()]
    return [step.__self__ if type(step) is MethodType else step]


def marks_of(step: Any) -> list[Hashable]:
    """Return what tells a step from one with the same code that calls other things."""
    return [*map(_mark, _named_by(step))]


def kind_of(call: Call, identity: Hashable, roots: Iterable[Any]) -> Hashable:
    """Return what a call shares with those that are likely to take the same way, at its length."""
    kind = [identity, torch.is_grad_enabled(), call.rows, call.lengths is None]
    kind += torch.get_default_dtype(), len(call.init)
    for root in roots:
        kind += marks_of(root)
    for x in call.init:
        kind += x.shape, x.dtype, x.is_cpu, x.requires_grad
    for x in call.xs:
        kind += x.shape[1:], x.dtype, x.is_cpu, x.requires_grad
    return tuple(kind)


def _summary(record: RecordedStep) -> Hashable:
    """Return what shows most changes to a step, and takes no time."""
    return len(record.events), len(record.changes), record.watch.effect is None


def note(kind: Hashable, fewest_steps: float, record: RecordedStep) -> None:
    """Remember from which length a kernel pays for a step, given its first record."""
    _VERDICTS.put(kind, _Verdict(fewest_steps, record.has_drawn, _summary(record)))


def _is_passed_over(verdict: _Verdict, steps: int) -> bool:
    verdict.passed += max(steps, _LEAST_COUNTED)
    return steps < verdict.fewest_steps and verdict.passed < _RETRY_STEPS


def _is_medium(call: Call) -> bool:
    """Whether even one record would cost much beside a call's plain loop, though it is not short.

    The default generator then tells whether the first step has drawn. If it has, the kernel starts
    at the second, whether or not the first was recorded.
    """
    elements = sum(map(Tensor.numel, call.init)) + sum(map(Tensor.numel, call.xs)) // call.steps
    is_small = call.steps * (elements + _STEP_WORK) <= _MEDIUM_WORK
    return is_small and call.steps > SHORT and call.backend is CPU


def _draws_in_a_step(loop: PlainLoop, new_watch: Callable[[], Watch]) -> bool:
    """Run a step plainly, and return whether it has drawn from the default generator."""
    before = torch.default_generator.get_state()
    loop.take_apart()
    loop.step(None if loop.call.rows is None else new_watch())  # masks look for state
    return not torch.equal(before, torch.default_generator.get_state())


def first_record(
    loop: PlainLoop, new_watch: Callable[[], Watch], kind: Hashable
) -> RecordedStep | None:
    """Return the record from which a kernel may start, or None if the plain loop is to go on."""
    steps, verdict = loop.call.steps, _VERDICTS.get(kind)
    if verdict and saving_with_hooks():  # a checkpoint's second pass must save the same tensors
        verdict = None
    is_passed = verdict is not None and _is_passed_over(verdict, steps)
    if is_passed and steps <= SHORT:
        return None
    is_medium = _is_medium(loop.call)
    if is_medium and verdict and (is_passed or verdict.draws):
        if not (_draws_in_a_step(loop, new_watch) or verdict.draws):
            return None
    elif is_medium:
        if not (record := record_step(loop, new_watch())).has_drawn:
            return record
        loop.advance(record.carry, record.y, record.ends)  # as if it had run plainly
    else:
        record = record_step(loop, new_watch())
        if not (verdict and is_passed and verdict.summary == _summary(record)) or record.has_drawn:
            return record
        loop.advance(record.carry, record.y, record.ends)
        return None
    return record_step(loop, new_watch()) if loop.remaining else None
