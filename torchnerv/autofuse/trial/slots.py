"""What tensors and lists share that a step reads and writes at a moving index.

An entry that earlier steps have written, as `f[i - 1]` beside `f[i] = ...`, is a carry. Any other
that the step reads is an input, and one that it writes is an output.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from torchnerv.autofuse.trial.context import refuse
from torchnerv.autofuse.trial.flow import Flow
from torchnerv.autofuse.trial.numbers import affine, stride_of, value_of
from torchnerv.compiler.frontend.effects.snapshot import ABSENT

LONGEST_LAG = 64
"""What a step has written is carried for up to so many steps. An entry from longer ago is an input,
and the kernel stops before it would need one of its own."""


@dataclass(eq=False)
class Slot:
    """The entry at an index, which counts from the start.

    Attributes:
        given: What stands for the entry as the step has found it, if the step has read that.
        value: The entry now.
        lag: How many steps earlier it has first been written, which is negative for later ones.
        is_final: Whether no later step writes to it.
        is_carried: Whether the kernel hands it on from the step that has written it.
    """

    index: Any
    given: Any = ABSENT
    value: Any = ABSENT
    is_written: bool = False
    lag: int | None = None
    is_final: bool = True
    is_carried: bool = False


def key_of(index: Any) -> Any:
    """Return what is equal for two indices if they are equal at all steps."""
    stride = stride_of(index)
    return id(index) if stride is None else (value_of(index), stride)


class Slots(ABC):
    """The entries of one tensor or list that a step has come to."""

    trial: Any
    may_rewrite = False
    """Whether a step may write to an entry that an earlier one has written."""

    def __init__(self) -> None:
        self.slots: dict[Any, Slot] = {}

    @abstractmethod
    def _read(self, index: Any) -> Slot:
        """Return a new slot, with a stand-in for what is there."""

    @abstractmethod
    def _as_input(self, slot: Slot, flow: Flow) -> None:
        """Give the kernel a slot that no earlier step of it writes to."""

    @abstractmethod
    def _as_carry(self, slot: Slot, after: Any, flow: Flow) -> None:
        """Give the kernel a slot that will have the value `after` at the next step."""

    def slot(self, index: Any) -> Slot:
        """Return the slot at an index, which the step is about to read."""
        if (slot := self.slots.get(key := key_of(index))) is None:
            slot = self.slots[key] = self._read(index)
        return slot

    @property
    def written(self) -> list[Slot]:
        return [slot for slot in self.slots.values() if slot.is_written]

    def connect(self, flow: Flow) -> None:
        """Add the inputs and carries, once the step has ended."""
        if written := self.written:
            self._find_lags(written)
        for slot in self.slots.values():
            if slot.given is ABSENT:
                continue
            if slot.is_carried:
                then = self.slots[key_of(self._next(slot))]
                self._as_carry(slot, then.value if then.is_written else then.given, flow)
            else:
                self._as_input(slot, flow)

    @staticmethod
    def _next(slot: Slot) -> Any:
        return affine(slot.index.value + slot.index.stride, slot.index.stride)

    def _find_lags(self, written: list[Slot]) -> None:
        stride = stride_of(written[0].index)
        if not stride or any(stride_of(slot.index) != stride for slot in self.slots.values()):
            refuse("writes to a tensor or list that it also indexes at another pace")
        phases = {slot.index.value % stride for slot in written}
        if len(phases) < len(written) and not self.may_rewrite:
            refuse("writes to the same entry of a list in several steps")
        pending = [*self.slots.values()]
        while pending:
            slot = pending.pop()
            gaps = [divmod(own.index.value - slot.index.value, stride) for own in written]
            if slot.lag is not None or not (lags := [lag for lag, rest in gaps if not rest]):
                continue
            slot.lag, slot.is_final = max(lags), min(lags) >= 0
            if slot.given is ABSENT or slot.lag <= 0:
                continue
            latest = min(lag for lag in lags if lag > 0)
            slot.is_carried = latest <= LONGEST_LAG
            if not slot.is_carried:
                self.trial.numbers.hold(latest)
            elif latest > 1:
                pending.append(self.slot(self._next(slot)))
