"""The kernels for one loop of the lowered form, each made when it is first needed."""

from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any, NamedTuple

from torchnerv.compiler.backends import Backend, Kernel
from torchnerv.compiler.ir import verifier
from torchnerv.compiler.ir.loop import Loop, cotangent_of, first_of, gradient_of, last_of
from torchnerv.compiler.ir.printer import text_of
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.ir.values import MOVES, Value, leaf
from torchnerv.compiler.passes.contractions import contraction_work
from torchnerv.compiler.passes.differentiate import (
    differentiate,
    ever_active,
    flag_of,
    without_gradient_rules,
)
from torchnerv.compiler.passes.hoist import split_products
from torchnerv.compiler.passes.narrow import is_narrow, row_cost, without_products
from torchnerv.compiler.passes.schedule import schedule
from torchnerv.compiler.passes.subnormals import may_flush, numbers_allow_flushing, thresholds
from torchnerv.compiler.passes.tape import (
    choose_tape,
    is_worth_replaying,
    next_of,
    only_tape,
    with_tape,
    without_repeats,
)
from torchnerv.utils.recent import Recent

_MOST_COPIED = 2**16  # elements of a weight or a row


class GradientLeaves(NamedTuple):
    """The leaves by which a backward kernel gives the gradient of one of a call's tensors.

    Attributes:
        first: For a carry, the leaf that takes the cotangent of its last value.
    """

    result: Value
    first: Value | None = None


class Backward(NamedTuple):
    """A backward kernel, with the leaves of its arguments.

    Attributes:
        cotangents: The leaf that takes the cotangent of each output.
        gradients: By the forward loop's leaves, those that it computes.
        flags: For each carry whose cotangent may be absent, the two ends of the flag that says so.
        nexts: For each of `Executable.handed_back`, the two ends of the carry that hands it back.
    """

    kernel: Kernel
    cotangents: dict[Value, Value]
    gradients: dict[Value, GradientLeaves]
    flags: dict[Value, tuple[Value, Value]]
    nexts: list[tuple[Value, Value]]


def _unneeded(forward: Loop, derived: Loop) -> set[Value]:
    """Return the small weights and rows that no derivative has in it, and autograd never saves."""
    own = {*forward.values()}
    needed = {x for value in derived.values() if value not in own for x in value.args}
    while moved := {x.args[0] for x in needed if x.op in MOVES} - needed:
        needed |= moved
    return {x for x in own - needed if x.op in ("weight", "row") and x.size <= _MOST_COPIED}


class Executable:
    """The kernels of a loop on one backend, if the `wanted` leaves require gradients.

    Args:
        narrow: Whether vectors go across the rows.
        flushes: Whether subnormal numbers may count as zero.
        keeps_last: Whether the backward pass may be given the last carries, besides the tape.
        private: The inputs that nothing can change before the backward pass.

    Attributes:
        active: The values that require a gradient at some step.
        differentiable: The carries whose last value does, and the outputs that do.
        read_back: What the backward pass reads, among which are some of the caller's tensors.
        copied: The weights and rows that only its replay reads, and that the caller may change.
        reread: Those that it reads only to compute a value again, as `b` in `tanh(h + b)`.
        tape_bytes: What is kept of each frame for it.
        handed_back: The carries whose last values it needs too, to spare the tape their next ones.
        verdicts: For each kernel that has been through the self-check, whether it has passed.
    """

    def __init__(
        self,
        loop: Loop,
        wanted: frozenset[Value],
        backend: Backend,
        narrow: bool,
        flushes: bool,
        keeps_last: bool,
        private: frozenset[Value],
    ) -> None:
        self._loop, self.wanted, self.backend = loop, wanted, backend
        self._narrow, self.flushes = narrow, flushes
        self.active, self._forward = ever_active(loop, wanted), without_gradient_rules(loop)
        results = (loop.carries | loop.results).items()
        self.differentiable = {place for place, value in results if value in self.active}
        self.handed_back: list[Value] = []
        whole = self._derived(frozenset([*loop.carries, *loop.results]))
        self._taped = choose_tape(self._forward, whole)
        values = *self._forward.values(), *whole.values()
        self._has_products = bool(whole.outers) or any(value.op == "matmul" for value in values)
        self._replay: Schedule | None = None
        if backend.replays and self._taped and loop.carries and not self._has_products:
            self._replay = self._replay_for(whole, private)
        if keeps_last and not self._replay:
            self._taped, self.handed_back = without_repeats(self._forward, whole, self._taped)
        forward, backward = with_tape(self._forward, whole, self._taped, self.handed_back)
        self.read_back, self.copied = frozenset(backward.values()), frozenset[Value]()
        if self._replay:
            forward, more = self._forward, {*self._replay.loop.values()} - self.read_back
            self.copied = frozenset(x for x in more if x.op in ("weight", "row"))
            self.read_back |= self.copied | {x for x in more if x.op == "input"}
        self.reread = self.read_back & _unneeded(self._forward, whole)
        self.forward = backend.kernel(self._schedule(forward, backward=False))
        self.tape_bytes = sum(value.size * value.dtype.itemsize for value in self._taped)
        self.verdicts: dict[Kernel, bool] = {}
        self._backwards: dict[tuple[frozenset[Value], frozenset[Value] | None], Backward] = {}

    def _schedule(self, loop: Loop, backward: bool) -> Schedule:
        tape = [leaf("tape", k, value) for k, value in enumerate(self._taped)]
        own = schedule(loop, tape, backward, self._narrow, self.flushes)
        return own._replace(replay=self._replay, has_dense_tape=not self._has_products)

    def _replay_for(self, whole: Loop, private: frozenset[Value]) -> Schedule | None:
        """Return the schedule that makes the tape again, if that is better than to keep it."""
        forward, backward = with_tape(self._forward, whole, self._taped)
        replay = self._schedule(only_tape(forward), backward=False)
        return replay if is_worth_replaying(replay, forward, backward, private) else None

    def _derived(self, given: frozenset[Value], wanted: frozenset[Value] | None = None) -> Loop:
        loop = without_gradient_rules(differentiate(self._loop, wanted or self.wanted, given))
        return without_products(loop) if self._narrow else loop  # a custom gradient may have some

    def backward(self, given: frozenset[Value], wanted: frozenset[Value] | None = None) -> Backward:
        """Return the backward pass for a loss that reaches the `given` carries and outputs.

        Args:
            wanted: Those of the wanted leaves that it is for, if not all.
        """
        if known := self._backwards.get((given, wanted)):
            return known
        derived = self._derived(given, wanted)
        _, loop = with_tape(self._forward, derived, self._taped, self.handed_back)
        made = {*loop.results, *(outer.target for outer in loop.outers)}
        sources = (x for x in self.active if not x.args and x.op != "carry")
        gradients = {x: GradientLeaves(gradient_of(x)) for x in sources if gradient_of(x) in made}
        flags = {}
        for carry in self._loop.carries:
            if gradient_of(carry) in loop.carries:
                gradients[carry] = GradientLeaves(last_of(carry), first_of(carry))
            if (flag := flag_of(self._loop, carry)) in loop.carries:
                flags[carry] = first_of(flag), last_of(flag)
        cotangents = {y: cotangent_of(y) for y in self._loop.results if y in given}
        kernel = self.backend.kernel(self._schedule(loop, backward=True))
        nexts = (next_of(self._forward, carry) for carry in self.handed_back)
        ends = [(first_of(own), last_of(own)) for own in nexts]
        backward = Backward(kernel, cotangents, gradients, flags, ends)
        return self._backwards.setdefault((given, wanted), backward)


class Program:
    """A loop with its kernels. Steps that differ in their batch size or their numbers share one.

    Attributes:
        text: All that the loop means.
        forward: What it computes, with no regard to gradients.
        firsts, lasts: The leaves by which a kernel takes each carry's first and last value.
    """

    def __init__(self, loop: Loop, text: str) -> None:
        self.loop, self.text, self.forward = loop, text, without_gradient_rules(loop)
        self._split = split_products(loop)
        self.firsts = {carry: first_of(carry) for carry in loop.carries}
        self.lasts = {carry: last_of(carry) for carry in loop.carries}
        self.executable = cache(self._executable)

    @cached_property
    def schedule(self) -> Schedule:
        """The schedule of the forward pass, where no gradient is wanted."""
        return schedule(without_gradient_rules(self._split))

    @cached_property
    def thresholds(self) -> list[list[int]]:
        """The numbers by which a call decides whether its kernels may flush subnormals."""
        return thresholds(self.forward) if may_flush(self.forward) else []

    @cached_property
    def is_narrow(self) -> bool:
        return not self.schedule.argsorts() and is_narrow(self.schedule)

    @cached_property
    def contraction_work(self) -> tuple[int, float]:
        """The multiply-adds of a frame's contractions, and their time in additions of vectors."""
        return contraction_work(self.schedule)

    @cached_property
    def frame_cost(self) -> float:
        """The time of a frame's other work than products, counted in additions of vectors."""
        return row_cost(self.schedule) - self.contraction_work[1]

    def _executable(
        self,
        wanted: frozenset[Value],
        backend: Backend,
        within_rows: bool = False,
        keeps_subnormals: bool = False,
        private: frozenset[Value] = frozenset(),
    ) -> Executable:
        """Return the kernels for calls in which the `wanted` leaves require gradients.

        Args:
            within_rows: Whether vectors never go across rows, so that each frame has its own tape.
            keeps_subnormals: Whether the call's numbers could tell those from zero.
            private: The inputs that nothing can change before the backward pass.
        """
        narrow = backend.vectorizes_across_rows and not within_rows and self.is_narrow
        flushes = backend.flushes_subnormals and not keeps_subnormals and may_flush(self.forward)
        loop = without_products(self.loop) if narrow else self._split
        keeps_last = not (within_rows or narrow or backend.is_launch_bound)
        return Executable(loop, wanted, backend, narrow, flushes, keeps_last, private)

    def executable_for(
        self,
        wanted: frozenset[Value],
        backend: Backend,
        numbers: Mapping[int, float],
        private: frozenset[Value] = frozenset(),
    ) -> Executable:
        """Return the kernels for a call that has these values for the `number` leaves."""
        options: dict[str, Any] = {}
        if backend.flushes_subnormals and not numbers_allow_flushing(self.thresholds, numbers):
            options["keeps_subnormals"] = True
        if private and wanted and backend.replays:
            options["private"] = private
        return self.executable(wanted, backend, **options)


_PROGRAMS = Recent[tuple[str, frozenset[Value]], Program](128)


def program_of(loop: Loop) -> Program:
    """Return the program of a loop that has just been lowered. Equal loops share one."""
    if verifier.enabled:
        verifier.verify(loop, "lowering")
    text = text_of(loop)
    # A call names its tensors by leaves, and the text shows the shapes () and (1,) alike.
    leaves = (value for value in loop.values() if not value.args)
    key = text, frozenset([*leaves, *loop.carries, *loop.results])
    return _PROGRAMS.get(key) or _PROGRAMS.put(key, Program(loop, text))
