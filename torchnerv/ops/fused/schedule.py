"""What a kernel does before, in and after its loop, and where it keeps each value.

Every value is computed as early as it can be, so what depends on no carry comes before the loop. A
product that no carry depends on comes after it. Between products and reductions, all element-wise
work is one `Block`. A value that a later block needs is stored, unless it is cheap to repeat.

| Buffer | Has a row for |
| --- | --- |
| `input0`, `output0`, ... | Each frame, outside the kernel. |
| `old0`, `new0`, ... | Each row of a step: the carry that it reads, and the one that it writes. |
| `step` | Each row of a step. |
| `chunk` | Each frame of the steps that one round of before, loop and after covers. |
| `tape` | Each frame. The forward kernel writes it for the backward one. |
| `shared`, `sums` | All frames together. |
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from torchnerv.ops.fused.lower import Flow, Lowered
from torchnerv.ops.fused.values import (
    COMPARISONS,
    IN_MEMORY,
    REDUCTIONS,
    Matrix,
    Value,
    ancestors,
)

BEFORE, LOOP, AFTER = PHASES = range(3)
ALIGNMENT = 16  # features. Whole vectors may be written from the start of a value's room.
_CHEAP = {"add", "sub", "mul", "maximum", "minimum", "where", "abs", "spread", *COMPARISONS}

Time = tuple[int, int]  # the phase, and how many products and reductions come before in it


class Place(NamedTuple):
    buffer: str
    start: int
    width: int

    def part(self, start: int, width: int) -> "Place":
        return Place(self.buffer, self.start + start, width)


class Store(NamedTuple):
    """`how` is `set`, `add`, or a reduction."""

    how: str
    place: Place
    value: Value


class Block(NamedTuple):
    """Work on each row. What is not `found` in memory is computed."""

    stores: list[Store]
    found: dict[Value, Place]


class Product(NamedTuple):
    result: Place
    operand: Place
    matrix: Matrix


class Outer(NamedTuple):
    """`left.T @ right`, summed over all frames."""

    left: Place
    right: Place


class Program(NamedTuple):
    """
    Attributes:
        phases: In each, a block and then products that are independent of each other, and so on.
        sums: How each of the flow's sums is made. The outer products follow the last phase.
        widths: Of the rows of each buffer within the kernel.
    """

    phases: list[list[tuple[Block, list[Product]]]]
    sums: list[Place | Outer]
    widths: Mapping[str, int]

    @property
    def products(self) -> list[Product]:
        return [product for phase in self.phases for _, some in phase for product in some]


def is_literal(value: Value) -> bool:
    """Other constants are read like weights, so that a new rate or epsilon needs no new kernel."""
    return value.op == "constant" and value.detail.is_integer() and abs(value.detail) < 2**16


def _live(flow: Flow, given: Iterable[Value] = ()) -> list[Value]:
    ends = [*filter(None, flow.outputs), *flow.carried, *(v for terms in flow.sums for v in terms)]
    return ancestors(ends, set(given).__contains__)


def _cheap(values: Sequence[Value]) -> set[Value]:
    """Those that are simple arithmetic on at most one wide value of a row's own."""
    # The gradient of `largest` finds it by equality, so its argument is never rounded anew.
    compared = {value.args[0] for value in values if value.op == "largest"}
    cheap, roots = set(), dict[Value, set[Value]]()
    for value in values:
        own = set().union(*(roots[arg] for arg in value.args))
        if value.op in _CHEAP and len(own) <= 1 and value not in compared:
            cheap.add(value)
        elif value.op != "columns" or own:
            own = set() if value.width == 1 or value.op == "shared" else {value}
        else:
            own = set()
        roots[value] = own
    return cheap


class _Room:
    def __init__(self) -> None:
        self.widths = Counter[str]()

    def take(self, buffer: str, width: int, alignment: int = ALIGNMENT) -> Place:
        place = Place(buffer, self.widths[buffer], width)
        self.widths[buffer] += -(-width // alignment) * alignment
        return place


def _base(value: Value) -> Value:
    return value.args[0] if value.op == "columns" else value


class _Scheduler:
    """Takes down what is stored and read at which time. Only then are places given out."""

    def __init__(
        self, flow: Flow, given: Mapping[Value, Place], cheap: set[Value], taped: Iterable[Value]
    ) -> None:
        self._given, self._cheap = given, cheap
        self.stores = defaultdict[Time, list[tuple[str, Place | Value, int, Value]]](list)
        self.products = defaultdict[Time, list[Value]](list)
        self.reads = defaultdict[Time, set[Value]](set)
        self.phases: dict[Value, set[int]] = {}  # of what is stored: those that touch it
        self.ready: dict[Value, Time] = {}
        self._feeding = set(ancestors(flow.carried, given.__contains__))
        live = _live(flow._replace(outputs=[*flow.outputs, *taped]), given)
        for value in live:
            self._time(value)
        opening = [v for v in live if v.op in IN_MEMORY and self.ready[v] == (LOOP, 1)]
        # With nothing to prepare for a step's first products, its first block joins the second.
        self._idle = bool(opening) and all(
            v.op == "product" and _base(v.args[0]).op == "carry" for v in opening
        )

    def _time(self, value: Value) -> None:
        if value in self._given or not value.args:
            taped = value in self._given and self._given[value].buffer == "tape"
            self.ready[value] = LOOP if taped or value.op == "carry" else BEFORE, 0
            return
        phase, level = max(self.ready[arg] for arg in value.args)
        if value.op == "product" and phase == LOOP and value not in self._feeding:
            phase, level = AFTER, 0
        self.ready[value] = phase, level + (value.op in IN_MEMORY)

    def _when(self, value: Value, earliest: int = BEFORE) -> Time:
        time = max(self.ready[value], (earliest, 0))
        return (LOOP, 1) if self._idle and time == (LOOP, 0) else time

    def store(self, how: str, target: Place | Value, value: Value, earliest: int = BEFORE) -> None:
        """Into a place, or into the room of a value."""
        for start, piece in value.pieces():
            self.stores[time := self._when(piece, earliest)].append((how, target, start, piece))
            waiting, seen = [piece], set[Value]()
            while waiting:
                if (part := waiting.pop()) in seen or is_literal(part):
                    continue
                seen.add(part)
                in_memory = part in self._given or _base(part).op in IN_MEMORY
                if in_memory or (self._when(part) < time and part not in self._cheap):
                    self.reads[time].add(part)
                    self.keep(part, time[0], gathered=False)
                else:
                    waiting += part.args

    def keep(self, value: Value, phase: int, gathered: bool = True) -> None:
        """See that a value is in memory for a phase. If `gathered`, in the kernel's own rows."""
        base = value if value in self._given else _base(value)
        if base in self._given:
            buffer = self._given[base].buffer
            if buffer == "tape" or (phase == LOOP if base.op == "carry" else not gathered):
                return
            base = value
        if base not in self.phases:
            self.phases[base] = {self.ready[piece][0] for _, piece in base.pieces()}
            if base.op == "product":
                time = self.ready[base]
                self.products[time[0], time[1] - 1].append(base)
                self.keep(base.args[0], time[0])
            elif base.op in REDUCTIONS:
                self.store(base.op, base, base.args[0])
            else:
                self.store("set", base, base)
        self.phases[base].add(phase)


def _program(
    flow: Flow, given: Mapping[Value, Place], cheap: set[Value], tape: Mapping[Value, Place]
) -> Program:
    """`given` is in memory when the kernel starts, and `tape` is to be when it ends."""
    scheduler, room = _Scheduler(flow, given, cheap, tape), _Room()
    sums: dict[tuple[Value, ...], Place] = {}
    for buffer, values, earliest in (("output", flow.outputs, BEFORE), ("new", flow.carried, LOOP)):
        for k, value in enumerate(values):
            if value:
                scheduler.store("set", Place(f"{buffer}{k}", 0, value.width), value, earliest)
    for terms in dict.fromkeys(flow.sums):
        if len(terms) == 1:
            sums[terms] = room.take("sums", terms[0].width)
            scheduler.store("add", sums[terms], terms[0])
        for factor in terms * (len(terms) == 2):
            scheduler.keep(factor, AFTER)
    for value, place in tape.items():
        if value in given or value.op == "columns":
            scheduler.store("set", place, value)
        else:
            scheduler.keep(value, scheduler.ready[value][0])
    homes = {
        value: tape.get(value) or room.take("step" if phases == {LOOP} else "chunk", value.width)
        for value, phases in scheduler.phases.items()
    }

    def place_of(value: Value, time: Time, gathered: bool = False) -> Place:
        """A copy of what is given serves where that cannot be read."""
        base = value if value in given else _base(value)
        outside = base in given and (time[0] != LOOP if base.op == "carry" else gathered)
        if outside and given[base].buffer != "tape":
            return homes[value]
        place = given.get(base) or homes[base]
        return place if base is value else place.part(value.detail, value.width)

    phases: list[list[tuple[Block, list[Product]]]] = [[] for _ in PHASES]
    for time in sorted(scheduler.stores.keys() | scheduler.products.keys()):
        stores = []
        for how, target, start, value in scheduler.stores[time]:
            place = homes[target] if isinstance(target, Value) else target
            stores.append(Store(how, place.part(start, min(place.width, value.width)), value))
        found = {value: place_of(value, time) for value in scheduler.reads[time]}
        products = [
            Product(homes[value], place_of(value.args[0], time, gathered=True), value.detail)
            for value in scheduler.products[time]
        ]
        phases[time[0]].append((Block(stores, found), products))
    made = [
        sums.get(terms) or Outer(*(place_of(value, (AFTER, 0), gathered=True) for value in terms))
        for terms in flow.sums
    ]
    return Program(phases, made, room.widths)


class Schedule:
    """
    Attributes:
        constants: They follow the flattened vectors in `shared`.
        tape: The width of its rows.
    """

    def __init__(self, lowered: Lowered) -> None:
        forward, backward, room = lowered.forward, lowered.backward, _Room()
        early, carries = set(_live(forward)), len(forward.carried)
        values = sorted(early.union(_live(backward)), key=lambda value: value.number)
        vectors = [room.take("shared", node.example.numel(), 1) for node in lowered.vectors]
        self._given, self.constants = dict[Value, Place](), list[float]()
        for value in values:
            if value.op == "shared":
                self._given[value] = vectors[value.detail]
            elif value.op == "constant" and not is_literal(value):
                self._given[value] = room.take("shared", 1, 1)
                self.constants.append(value.detail)
            elif value.op == "input":
                self._given[value] = Place(f"input{value.detail}", 0, value.width)
            elif value.op == "carry":
                self._given[value] = Place(f"old{value.detail % carries}", 0, value.width)

        self._values, cheap = values, _cheap(values)

        def taped(value: Value) -> bool:
            if (base := _base(value)).op in ("carry", "product", *REDUCTIONS):
                return base in early or (base.op == "carry" and base.detail < carries)
            kept = value in early and value not in cheap
            return kept and bool(base.args) and value.op != "join"

        wanted = [value for value in _live(backward, filter(taped, values)) if taped(value)]
        # What is wanted in full is taped where it is made, and not copied piece by piece.
        widths = Counter[Value]()
        for value in wanted:
            widths[_base(value)] += value.width
        whole = (_base(v) if widths[_base(v)] >= _base(v).width else v for v in wanted)
        self._taped = {value: room.take("tape", value.width) for value in dict.fromkeys(whole)}
        self.tape = room.widths["tape"]
        self.forward = _program(forward, self._given, cheap, self._taped)

    def backward(self, flow: Flow, wanted: Sequence[bool]) -> Program:
        """The program for the backward flow or a pruned one, with those inputs' gradients."""
        flow = flow._replace(
            outputs=[v if w else None for v, w in zip(flow.outputs, wanted, strict=True)]
        )
        values = sorted({*self._values, *_live(flow)}, key=lambda value: value.number)
        return _program(flow, self._given | self._taped, _cheap(values), {})
