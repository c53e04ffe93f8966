"""A step that writes to its carry in place, as `total += x` does.

A kernel computes new values instead. That is the same unless something else sees the writes.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from torchnerv.compiler.frontend.recording.events import Event, storage_of
from torchnerv.compiler.unsupported import Unsupported


def written_positions(carry: Sequence[Tensor], events: Iterable[Event]) -> list[int]:
    """Return the positions of the tensors that a step has written to, directly or by a view."""
    writes = (own for own in events if own.operator.writes and not own.operator.restrides)
    memory = {storage_of(x) for own in writes for x in own.operator.written(own.args, own.kwargs)}
    return [k for k, x in enumerate(carry) if storage_of(x) in memory] if memory else []


def check_unseen(written: Iterable[Tensor], everything: Iterable[Tensor]) -> None:
    """Refuse a step if any of the `written` tensors shares its memory with another of all."""
    counts = Counter(map(storage_of, everything))
    if any(counts[storage_of(x)] > 1 for x in written):
        reason = "writes to a tensor of its carry that is also in another place, such as y"
        raise Unsupported(reason, "Put a clone of it there, or write total = total + x")


class WrittenCarry(NamedTuple):
    """The tensors of a carry that each step writes to.

    Attributes:
        kept: By their positions, those that the step also returns. They are the caller's own, and
            end with the last values.
    """

    positions: Sequence[int] = ()
    kept: dict[int, Tensor] = {}  # noqa: RUF012

    def for_a_kernel(self, carry: Sequence[Tensor]) -> list[Tensor]:
        """Return the carry for a kernel, whose backward pass must not see the later writes."""
        return [x.clone() if k in self.kept else x for k, x in enumerate(carry)]

    def handed_back(self, carry: Sequence[Tensor]) -> list[Tensor]:
        """Return a kernel's last carry as the plain loop would have it, ready for more writes."""
        last = list(carry)
        for k in self.positions:
            last[k] = self.kept[k].copy_(last[k]) if k in self.kept else last[k].clone()
        return last
