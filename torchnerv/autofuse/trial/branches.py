"""A choice whose answer keeps changing, as in `target[t] if random.random() < p else guess`.

As a guard it would end the kernel every few steps. So both sides are run, and `where` takes one.
"""

import gc
from collections.abc import Callable, Container, Iterator
from operator import is_
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from torchnerv.autofuse.trial.ahead import Ahead
from torchnerv.autofuse.trial.context import Learnt, stop
from torchnerv.autofuse.trial.flow import are_alike
from torchnerv.autofuse.trial.items import chosen_truth
from torchnerv.autofuse.trial.numbers import NUMBERS, Varying, compares_affine, has_tensor, value_of
from torchnerv.compiler.frontend.effects.objects import ATOMS
from torchnerv.compiler.frontend.recording.events import Event, tensors_in
from torchnerv.compiler.frontend.trust import words

_LINEAR = words("clone _to_copy cat stack index index_select gather embedding add sub neg sum mean")
"""A zero gradient stays zero in these, even if the side that is not taken has an infinity."""

_MOST_OBJECTS = 1000


def _is_harmless(event: Event) -> bool:
    """Whether an operation may run at steps at which the original code leaves it out."""
    operator = event.operator
    if operator.writes or operator.is_random or operator.is_test:
        return False
    return _is_linear(event)


def _is_linear(event: Event) -> bool:
    has_gradient = any(x.requires_grad for x in tensors_in(event.result))
    operator = event.operator
    return operator.is_view or operator.name in _LINEAR | {"max", "topk"} or not has_gradient


def _sources(events: list[Event], tensors: list[Tensor]) -> set[int]:
    """Return the ids of some tensors, and of all that their gradients go to through some events."""
    found = {*map(id, tensors)}
    for _, args, kwargs, result, *_ in reversed(events):
        if any(id(x) in found and x.requires_grad for x in tensors_in(result)):
            found.update(map(id, tensors_in((*args, *kwargs.values()))))
    return found


def _held(item: Any) -> list[Any]:
    return list(item.__closure__ or ()) if type(item) is FunctionType else gc.get_referents(item)


def _made_objects(roots: Any, old: Container[int]) -> list[tuple[Any, list[Any]]] | None:
    """Return the step's own objects that some lead to, each with what it holds.

    The watch does not look at those. The result is None if one could change in any other way.
    """
    found: dict[int, tuple[Any, list[Any]]] = {}
    pending = [*roots]
    while pending:
        kind = type(item := pending.pop())
        is_fixed = kind in ATOMS or issubclass(kind, Tensor | type | ModuleType)
        if (
            is_fixed
            or id(item) in old
            or id(item) in found
            or kind.__module__.startswith(__package__)
        ):
            continue
        if issubclass(kind, Iterator | np.ndarray | bytearray) or len(found) > _MOST_OBJECTS:
            return None
        found[id(item)] = item, (held := _held(item))
        pending += held
    return [*found.values()]


def _still_holds(item: Any, before: list[Any]) -> bool:
    return len(now := _held(item)) == len(before) and all(map(is_, now, before))


def _chosen(condition: bool, a: Any, b: Any) -> Any:
    return a if condition else b


class Merge(NamedTuple):
    """A tensor that stands for one of two.

    Attributes:
        where: What tells this choice from the others in the step.
    """

    result: Tensor
    sides: tuple[Tensor, Tensor]
    condition: Varying
    where: Any


class Branches:
    """The choices of a trial's step that have become `where`."""

    def __init__(self, trial: Any) -> None:
        self._trial = trial
        self.merges: list[Merge] = []

    def may_merge(self, condition: Any, where: Any) -> bool:
        """Whether a condition may change at any step, and its sides are not known to differ."""
        if where in self._trial.hints.guarded:
            return False
        if type(condition) is Tensor or has_tensor(condition):
            return self._is_coin(condition if type(condition) is Tensor else condition.tensor)
        return not (condition.stride or compares_affine(condition))

    def _is_coin(self, condition: Tensor) -> bool:
        """Whether it comes from one number of torch's generator, as `torch.rand(1) < p` does."""
        coins: set[int] = set()
        with self._trial.unrecorded():
            for operator, args, _, result, *_ in self._trial.recorder.events:
                if operator.is_random or not coins.isdisjoint(map(id, tensors_in(args))):
                    coins.update(id(x) for x in tensors_in(result) if x.numel() == 1)
        return id(condition) in coins

    def give_up(self, where: Any) -> NoReturn:
        """Try the step again, with a guard for that choice."""
        self._trial.hints.guarded.add(where)
        self._trial.hints.forget_writes()
        stop(Learnt())

    def merged(self, condition: Any, where: Any, *sides: Callable[[], Any]) -> Any:
        """Return the value of the first side at the steps where a condition is true."""
        trial, values = self._trial, []
        if type(condition) is Tensor:
            condition = trial.items.truth_of(condition)
        start, effects = len(trial.recorder.events), trial.effects()
        stopped_by = trial.stopped_by
        if (made := _made_objects(sides, trial.watch.seen)) is None:
            self.give_up(where)
        for side in sides:
            try:
                values.append(side())
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt) or isinstance(trial.stopped_by, Learnt):
                    raise
                trial.stopped_by = stopped_by
                self.give_up(where)
            if trial.effects() != effects or not all(_still_holds(*own) for own in made):
                self.give_up(where)
        with trial.unrecorded():
            is_harmless = all(map(_is_harmless, trial.recorder.events[start:]))
        if not is_harmless:
            self.give_up(where)
        return self._merged(trial.numbers.apply(bool, condition), where, *values)

    def _merged(self, condition: Varying, where: Any, a: Any, b: Any) -> Any:
        if a is b:
            return a
        if type(a) is type(b) is tuple and len(a) == len(b):
            return tuple(self._merged(condition, where, *pair) for pair in zip(a, b, strict=True))
        if isinstance(a, NUMBERS) and type(value_of(a)) is type(value_of(b)):
            if any(map(has_tensor, (condition, a, b))) and type(value_of(a)) is bool:
                return self._trial.items.apply(chosen_truth, condition, a, b)
            if any(map(has_tensor, (condition, a, b))):
                self.give_up(where)
            return self._trial.numbers.apply(_chosen, condition, a, b)
        with self._trial.unrecorded():
            are_tensors = isinstance(a, Tensor) and isinstance(b, Tensor) and are_alike(a, b)
        if not are_tensors:
            self.give_up(where)
        result = torch.where(self._trial.scalars.tensor(condition, torch.bool, a.device), a, b)
        if has_tensor(condition) and result.requires_grad:  # see `with_gradients`
            self.give_up(where)
        self._trial.add_snapshot(result, (a, b))
        self.merges.append(Merge(result, (a, b), condition, where))
        return result

    def with_gradients(self) -> list[Merge]:
        """Return the merges of which each side must be taken, or its gradient would not be None."""
        return [merge for merge in self.merges if merge.result.requires_grad]

    def check_unused_work(self) -> None:
        """Give up a merge whose side is all that some work is done for, unless that is linear.

        At a step that takes the other side, the original's backward pass leaves that work out. A
        kernel's gives it a gradient of zero, which a NaN or an infinite slope in it would spoil.
        """
        if not (merges := self.with_gradients()):
            return
        events, flow = self._trial.recorder.events, self._trial.flow
        merged = {id(merge.result) for merge in merges}
        others = [own for own in events if id(own.result) not in merged]
        used = _sources(others, [*flow.outputs.values(), *(own.after for own in flow.carries)])
        handed_on = (own.after for own in flow.carries if id(own.given) in used)
        used = _sources(others, [*flow.outputs.values(), *handed_on])
        for merge in merges:
            sides = [side for side in merge.sides if side.requires_grad]
            found = _sources(events, sides)
            earlier = (own.after for own in flow.carries if id(own.given) in found - used)
            unused = (found | _sources(events, [*earlier])) - used - merged
            work = (x for x in events if not unused.isdisjoint(map(id, tensors_in(x.result))))
            if not all(map(_is_linear, work)):
                self.give_up(merge.where)


def takes_both(condition: Varying, ahead: Ahead) -> bool:
    """Whether a condition is true at some of the steps ahead, and false at others."""
    return len({*ahead.column(condition)}) == 2
