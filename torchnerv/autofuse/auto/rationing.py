"""Limits the kernels of a loop whose sizes within a step keep changing, as an attention's do.

Each size has kernels of its own, which take as long to compile as many plain runs. So once a step
has had a few sizes, another gets its kernels only when it has come often enough to repay them.
"""

from collections.abc import Hashable
from fractions import Fraction

from torchnerv.compiler.frontend.recording.trace import Trace
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.loops.fusing.record import Fusable
from torchnerv.utils.recent import Recent

FREE_SIZES = 4
_REPAYING_STEPS = 1024  # plain ones, which take about as long as compiling their step
_SKIPPED = 3  # runs without a trial after each that was in vain, or trials would cost over a tenth

Sizes = tuple[int, ...]


class Rationed(Unsupported):
    """This run gets no kernel, though the next may."""

    def __init__(self) -> None:
        super().__init__("has sizes within its step that keep changing, and these are rare so far")


def _described(trace: Trace) -> tuple[Hashable, Sizes]:
    """Return what a step does, and the sizes of all axes of the tensors that it does that with."""
    shapes = [trace.values[slot.number].shape for slot in (*trace.given, *trace.outside)]
    work = *(own[0] for own in trace.operations), *map(len, shapes)
    return work, tuple(size for shape in shapes for size in shape)


def _has_same_kernels(known: Sizes, rows: int, sizes: Sizes) -> bool:
    """Whether sizes differ at most in their batch from those of kernels with so many rows."""
    changed = {(old, new) for old, new in zip(known, sizes, strict=True) if old != new}
    is_batch = rows in dict(changed) and not any(old % rows for old, _ in changed)
    return not changed or (is_batch and len({Fraction(new, old) for old, new in changed}) == 1)


class Rations:
    """The sizes that a loop has had kernels for, and those that it has asked for in vain."""

    def __init__(self) -> None:
        self._known = Recent[Hashable, list[tuple[Sizes, int]]](16)
        self._waiting, self._skips = Recent[Hashable, int](4096), 0

    def _is_known(self, work: Hashable, sizes: Sizes) -> bool:
        return any(_has_same_kernels(*own, sizes) for own in self._known.get(work, ()))

    def before_trial(self) -> None:
        """Raise `Rationed` for a few runs after one has been."""
        if self._skips:
            self._skips -= 1
            raise Rationed

    def before_planning(self, steps: int, trace: Trace) -> None:
        """Raise `Rationed` unless a run of so many steps may have a new plan."""
        work, sizes = key = _described(trace)
        # Whether a step that draws is fused must not depend on earlier runs.
        draws = any(own[0].is_random for own in trace.operations)
        if draws or len(self._known.get(work, ())) < FREE_SIZES or self._is_known(work, sizes):
            return
        waited = self._waiting.put(key, self._waiting.get(key, 0) + steps * (1 + _SKIPPED))
        if waited < _REPAYING_STEPS:
            self._skips = _SKIPPED
            raise Rationed

    def note(self, fusable: Fusable) -> None:
        """Remember the sizes of a step that has got its kernels."""
        work, sizes = _described(fusable.trace)
        if not self._is_known(work, sizes):
            rows = next((own.lowered.rows for own in fusable.body.kernels), 1)
            self._known.put(work, [(sizes, rows), *self._known.get(work, [])][:64])
