"""Where each array of a frame lies: in the state, on the stack, or in the caller's memory."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import torch

from torchnerv.compiler.backends.c.rings import Ring
from torchnerv.compiler.backends.c.text import TYPES, index
from torchnerv.compiler.ir.schedule import Access
from torchnerv.compiler.ir.values import Value, leaf

MOST_STACK = 2**15
"""The bytes of arrays on the stack. Those that do not fit lie in the state."""


class Work(Protocol):
    """Some loops of a frame, as far as the memory depends on them."""

    @property
    def reads(self) -> Sequence[Access]: ...

    @property
    def writes(self) -> Sequence[Access]: ...

    @property
    def visits_once(self) -> bool:
        """Whether it comes to each element once, and reads all of a turn before it writes."""


class Array(NamedTuple):
    name: str
    dtype: torch.dtype
    size: int

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def declaration(self) -> str:
        return f"{TYPES[self.dtype]} {self.name}[{self.size}];"


class Place(NamedTuple):
    """An array's memory, in which it begins at `offset`. In a ring, that counts from the `head`."""

    pointer: str
    offset: int = 0
    head: str = ""
    ring_size: int = 0

    def position(self, access: Access, counters: Iterable[str], further: str = "") -> str:
        """Return the index of an access. In a ring it may lie up to one turn past the end."""
        own = index(self.offset + access.offset, access.strides, counters)
        return " + ".join(filter(None, (self.head, own, further)))

    def element(self, position: str) -> str:
        wrapped = f"@wrap({position}, {self.ring_size})" if self.head else position
        return f"{self.pointer}[{wrapped}]"

    def load(self, position: str, stride: int, width: int) -> str:
        """Return a vector whose lanes lie `stride` elements apart."""
        if self.head:
            return f"@load_ring_{width}({self.pointer}, {self.ring_size}, {position}, {stride})"
        if stride == 1:
            return f"@load_{width}(&{self.element(position)})"
        return f"@load_strided_{width}(&{self.element(position)}, {stride})"

    def store(self, position: str, stride: int, width: int, vector: str) -> str:
        if self.head:
            where = f"{self.pointer}, {self.ring_size}, {position}, {stride}"
            return f"@store_ring_{width}({where}, {vector});"
        if stride == 1:
            return f"@store_{width}(&{self.element(position)}, {vector});"
        return f"@store_strided_{width}(&{self.element(position)}, {stride}, {vector});"


def _may_overwrite(works: Sequence[Work], target: Value, old: Iterable[Value]) -> bool:
    """Whether all reads of the `old` arrays would come first, if the target had their memory."""
    arrays, has_begun = {*old}, False
    for work in works:
        reads = [access for access in work.reads if access.array in arrays]
        writes = {access[1:] for access in work.writes if access.array is target}
        is_in_step = work.visits_once and all({access[1:]} == writes for access in reads)
        if reads and (has_begun or (writes and not is_in_step)):
            return False
        has_begun |= bool(writes)
    return True


class Memory:
    """Gives each array a place. Two that are never needed at once share theirs.

    Args:
        pointers: The name of the argument for each input and output.

    Attributes:
        state: The array of each carry.
        stack, scratch: The other arrays: on the stack, and in the state.
        copies: What is copied at the end of a frame, as the target's pointer and its source.
    """

    def __init__(
        self,
        works: Sequence[Work],
        carries: Iterable[Value],
        rings: Mapping[Value, Ring],
        pointers: Mapping[Value, str],
        kept: Iterable[Value],
    ) -> None:
        self.places = {own: Place(pointer) for own, pointer in pointers.items()}
        self.state: dict[Value, Array] = {}
        self.copies: list[tuple[str, Value]] = []
        for k, carry in enumerate(carries):
            size = rings[carry].line.size if carry in rings else carry.size
            self.state[carry] = Array(f"carry{k}", carry.dtype, size)
            self.places[carry] = place = Place(f"state->carry{k}")
            if ring := rings.get(carry):
                self.places[ring.line] = place._replace(head=f"state->head{k}", ring_size=size)
                self.places[carry] = self.places[ring.line]._replace(offset=ring.offset)
            else:
                self._share(works, leaf("next", carry.attr, carry), place, [carry])
        inputs = [own for own in pointers if own.op == "input"]
        for output in [own for own in pointers if own.op == "output"]:
            # The caller may process a buffer in place.
            alike = (x for x in inputs if (x.size, x.dtype) == (output.size, output.dtype))
            self._share(works, output, self.places.pop(output), alike)
        self._allocate(works, {*kept, *(source for _, source in self.copies)})

    def _share(
        self, works: Sequence[Work], target: Value, place: Place, old: Iterable[Value]
    ) -> None:
        if _may_overwrite(works, target, old):
            self.places[target] = place
        else:
            self.copies.append((place.pointer, target))

    def _allocate(self, works: Sequence[Work], kept: set[Value]) -> None:
        """Place the remaining arrays, of which the `kept` are needed until the frame ends."""
        ends = {x.array: k for k, work in enumerate(works) for x in (*work.writes, *work.reads)}
        ends |= dict.fromkeys(kept, len(works))
        users: list[list[Value]] = []
        placed = {*self.places}
        for k, work in enumerate(works):
            for value in dict.fromkeys(x.array for x in work.writes if x.array not in placed):
                free = [x for x in users if x[0].dtype == value.dtype and ends[x[-1]] < k]
                if not free:
                    users.append([value])
                else:
                    min(free, key=lambda own: _waste(own, value.size)).append(value)
                placed.add(value)
        self.stack: list[Array] = []
        self.scratch: list[Array] = []
        for k, own in sorted(enumerate(users), key=lambda pair: _room(pair[1])):
            array = Array(f"array{k}", own[0].dtype, _room(own))
            fits = array.bytes + sum(other.bytes for other in self.stack) <= MOST_STACK
            (self.stack if fits else self.scratch).append(array)
            self.places |= dict.fromkeys(own, Place(array.name if fits else f"state->{array.name}"))


def _room(values: Sequence[Value]) -> int:
    return max(value.size for value in values)


def _waste(users: Sequence[Value], size: int) -> tuple[int, int]:
    """Return by how much an array would grow to take so many elements, and what it would spare."""
    return max(size - _room(users), 0), _room(users) - size
