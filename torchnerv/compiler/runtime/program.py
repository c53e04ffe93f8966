"""The kernels for one loop of the lowered form, each made when it is first needed."""

from functools import cache, cached_property

from torchnerv.compiler.backends import Kernel
from torchnerv.compiler.backends.target import CPU, Target
from torchnerv.compiler.ir.printer import text_of
from torchnerv.compiler.ir.values import Loop, Value, leaf
from torchnerv.compiler.passes.differentiate import (
    differentiate,
    ever_active,
    without_gradient_rules,
)
from torchnerv.compiler.passes.hoist import split_products
from torchnerv.compiler.passes.narrow import is_narrow, row_cost, without_products
from torchnerv.compiler.passes.schedule import Schedule, schedule
from torchnerv.compiler.passes.subnormals import may_flush, thresholds
from torchnerv.compiler.passes.tape import choose_tape, with_tape
from torchnerv.utils.recent import Recent


class Passes:
    """The forward and the backward pass of a loop, if the `wanted` leaves require gradients.

    Attributes:
        active: The values that then require one at some step.
        differentiable: The carries whose last value does, and the outputs that do.
        read_back: What the backward pass reads, among which are some of the caller's tensors.
        tape_bytes: What is kept of each frame for that.
        is_tape_large: Whether that is many times a frame's inputs and outputs, and cheap to redo.
    """

    def __init__(self, loop: Loop, wanted: frozenset[Value], narrow: bool, target: Target) -> None:
        self._loop, self.wanted, self._narrow, self.target = loop, wanted, narrow, target
        self.active, self._forward = ever_active(loop, wanted), without_gradient_rules(loop)
        results = (loop.carries | loop.results).items()
        self.differentiable = {place for place, value in results if value in self.active}
        whole = self._derived(frozenset([*loop.carries, *loop.results]))
        self._taped = choose_tape(self._forward, whole)
        self._tape = [leaf("tape", k, value) for k, value in enumerate(self._taped)]
        forward, backward = with_tape(self._forward, whole, self._taped)
        self._flushes = not target.keeps_subnormals and may_flush(self._forward)
        self.forward = target.kernel(schedule(forward, self._tape, False, narrow, self._flushes))
        self.read_back = frozenset(backward.values())
        frames = {*forward.values(), *forward.results}
        passed = sum(value.size for value in frames if value.op in ("input", "output"))
        self.tape_bytes = sum(value.size * value.dtype.itemsize for value in self._taped)
        # On a GPU each segment of time would take launches of its own.
        is_cheap = not (target.chip or self.forward.schedule.products())
        self.is_tape_large = is_cheap and self.tape_bytes > 16 * passed
        self.backward = cache(self._backward)

    def _derived(self, given: frozenset[Value], wanted: frozenset[Value] | None = None) -> Loop:
        loop = without_gradient_rules(differentiate(self._loop, wanted or self.wanted, given))
        return without_products(loop) if self._narrow else loop  # a custom gradient may have some

    def _backward(
        self, given: frozenset[Value], wanted: frozenset[Value] | None = None
    ) -> tuple[Loop, Kernel]:
        """Return the pass for a loss that reaches the `given` carries and outputs.

        Args:
            wanted: Those of the wanted leaves that it is for, if not all.
        """
        _, loop = with_tape(self._forward, self._derived(given, wanted), self._taped)
        return loop, self.target.kernel(
            schedule(loop, self._tape, True, self._narrow, self._flushes)
        )


class Program:
    """A loop with its kernels. Steps that differ in their batch size or their numbers share one.

    Attributes:
        text: All that the loop means.
        forward: What it computes, with no regard to gradients.
    """

    def __init__(self, loop: Loop, text: str) -> None:
        self.loop, self.text, self.forward = loop, text, without_gradient_rules(loop)
        self._split = split_products(loop)
        self.passes = cache(self._passes)

    @cached_property
    def schedule(self) -> Schedule:
        """That of the forward pass, where no gradient is wanted."""
        return schedule(without_gradient_rules(self._split))

    @cached_property
    def thresholds(self) -> list[list[int]]:
        """The numbers by which a call decides whether its kernels may flush subnormals."""
        return thresholds(self.forward) if may_flush(self.forward) else []

    @cached_property
    def is_narrow(self) -> bool:
        return is_narrow(self.schedule)

    @cached_property
    def frame_cost(self) -> float:
        """The time of a frame's work besides its products, counted in additions of vectors."""
        return row_cost(self.schedule)

    def _passes(
        self, wanted: frozenset[Value], target: Target = CPU, within_rows: bool = False
    ) -> Passes:
        """With `within_rows`, vectors never go across rows, so each frame has its own tape."""
        narrow = not (within_rows or target.chip) and self.is_narrow
        loop = without_products(self.loop) if narrow else self._split
        return Passes(loop, wanted, narrow, target)


_PROGRAMS = Recent[str, Program](128)


def program_of(loop: Loop) -> Program:
    text = text_of(loop)
    return _PROGRAMS.get(text) or _PROGRAMS.put(text, Program(loop, text))
