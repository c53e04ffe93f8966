"""Does Python's work on changing numbers ahead, for all steps that a kernel is to run."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count, cycle, groupby, islice, repeat
from operator import call
from random import Random
from typing import Any

import numpy as np

from torchnerv.autofuse.trial.numbers import NUMBERS, Numbers, Varying, fixed
from torchnerv.compiler.frontend.effects.snapshot import Probe, generator_probe
from torchnerv.compiler.frontend.trust import words
from torchnerv.compiler.unsupported import Unsupported

_GENERATORS = {Random, np.random.RandomState, np.random.Generator}
_DRAWS = words(
    """random uniform gauss normalvariate randint randrange rand randn random_sample normal integers
    binomial standard_normal"""
)


@contextmanager
def _rewinding(generators: Iterable[Any]) -> Iterator[None]:
    distinct = {getattr(own, "bit_generator", own) for own in generators}
    probes = (
        Probe(own, own.getstate, own.setstate) if type(own) is Random else generator_probe(own)
        for own in distinct
    )
    states = [(probe, probe.read()) for probe in probes]
    try:
        yield
    finally:
        for probe, state in states:
            probe.restore(state)


def is_draw(function: Any) -> bool:
    """Whether it is a method by which one of Python's or NumPy's generators gives a number."""
    return type(getattr(function, "__self__", None)) in _GENERATORS and function.__name__ in _DRAWS


def draw(numbers: Numbers, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Return the number that such a method is to give, and leave its generator as it is."""
    bound = partial(function, *map(fixed, args), **{name: fixed(x) for name, x in kwargs.items()})
    with _rewinding([function.__self__, *(generator for _, generator in numbers.draws)]):
        for earlier, _ in numbers.draws:
            earlier.function()
        value = bound()
    if not isinstance(value, NUMBERS):
        return bound()  # which the watch sees, and refuses
    numbers.draws.append((number := Varying(value, None, bound), function.__self__))
    return number


def _first_run(values: Iterable[Any]) -> int:
    """Return how many of the first values are equal."""
    return next((len([*run]) for _, run in groupby(values)), 0)


class Ahead:
    """The values of a trial's numbers at its step and at those that follow.

    Args:
        steps: The most to look at.
        starts: The first values of counters, by their ids, where those are not the trial's.

    Attributes:
        steps: For how many all guards hold, no arithmetic raises, and no number changes its type.
    """

    def __init__(
        self, numbers: Numbers, steps: int, starts: Mapping[int, Any] | None = None
    ) -> None:
        self.steps, self._numbers = steps, numbers
        self._columns: dict[int, list[Any]] = {}
        if not (numbers.computed or numbers.guards or numbers.counters or numbers.draws):
            return
        if draws := [number for number, _ in numbers.draws]:
            with _rewinding(generator for _, generator in numbers.draws):
                drawn = [*self._draws(self.steps)]
            self._columns |= {id(x): drawn[k :: len(draws)] for k, x in enumerate(draws)}
        self._columns |= {id(number): [] for number in numbers.computed}
        self._columns |= {id(number): [number.value] for number, _ in numbers.counters}
        self._columns |= {key: [start] for key, start in (starts or {}).items()}
        with np.errstate(all="raise", under="ignore"):
            self._in_turn() if numbers.counters else self._at_once()
        for number in (*draws, *numbers.computed, *(own for own, _ in numbers.counters)):
            self._hold_to_tried(type, number)
        for number, truth in numbers.guards:
            self._hold_to_tried(repr if truth is None else bool, number)

    def _hold_to_tried(self, function: Callable[[Any], Any], number: Varying) -> None:
        """End the steps where a function of a number first differs from that in the trial."""
        answers = map(function, (number.value, *self.column(number)))
        self.steps = _first_run(answers) - 1

    def _draws(self, steps: int) -> Iterator[Any]:
        functions = [number.function for number, _ in self._numbers.draws]
        return map(call, islice(cycle(functions), steps * len(functions)))

    def _stream(self, item: Any) -> Iterator[Any]:
        if type(item) is not Varying:
            return repeat(item)
        if item.tensor is not None:
            raise Unsupported("needs a tensor's value in Python, as for an index of a list")
        if id(item) in self._columns:
            return iter(self._columns[id(item)])
        return count(item.value, item.stride) if item.stride else self._results(item)

    def _results(self, number: Varying) -> Iterator[Any]:
        return map(number.function, *map(self._stream, number.arguments))

    def _at_once(self) -> None:
        for number in self._numbers.computed:
            with suppress(ArithmeticError, ValueError, LookupError, TypeError):
                self._columns[id(number)].extend(islice(self._results(number), self.steps))

    def _in_turn(self) -> None:
        """Work a step at a time, since a counter's next value comes from this one."""
        numbers, columns = self._numbers, self._columns
        work: list[tuple[Callable[[Any], None], Iterator[Any]]]
        work = [(columns[id(x)].append, self._results(x)) for x in numbers.computed]
        work += [(columns[id(x)].append, self._stream(after)) for x, after in numbers.counters]
        tests = [(self._stream(x), truth) for x, truth in numbers.guards if truth is not None]
        done = 0
        with suppress(ArithmeticError, ValueError, LookupError, TypeError):
            while done < self.steps:
                for append, values in work:
                    append(next(values))
                if tests and any(bool(next(values)) != truth for values, truth in tests):
                    break
                done += 1
        self.steps = done

    def first(self, steps: int) -> "Ahead":
        """Return the values at only so many of the steps."""
        ahead = object.__new__(Ahead)
        ahead.steps, ahead._numbers, ahead._columns = steps, self._numbers, self._columns
        return ahead

    def column(self, item: Any) -> Sequence[Any]:
        """Return a number's value at each of the steps."""
        if type(item) is Varying and item.stride:
            return range(item.value, item.value + self.steps * item.stride, item.stride)
        return [*islice(self._stream(item), self.steps)]

    def advance_generators(self, steps: int) -> None:
        """Leave Python's and NumPy's generators as so many steps would."""
        if self._numbers.draws:
            deque(self._draws(steps), maxlen=0)
