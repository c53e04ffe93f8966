"""Chooses which values the forward pass keeps for the backward pass to read."""

from collections import Counter
from collections.abc import Sequence, Set

from torchnerv.compiler.ir.loop import OF_FRAMES, Loop
from torchnerv.compiler.ir.primitives import PRIMITIVES, cost_of
from torchnerv.compiler.ir.schedule import Schedule
from torchnerv.compiler.ir.values import MOVES, Value, ancestors, leaf
from torchnerv.compiler.ir.verifier import verified
from torchnerv.compiler.passes.products import inner_products

_CHEAP = 2  # the cost of an operation that is repeated if that needs no more memory
_MODEST = 26  # likewise, for all that gives a value from others that are kept
_GROWTH = 4  # a value that is so many times the size of its sources is repeated at any cost
_LARGE = 16  # bytes of tape for each element of a frame's inputs and outputs
_WORK_FOR_MEMORY, _WORK_FOR_TRAFFIC = 24, 6  # additions that are repeated to save a byte of tape


def _padded_images(values: list[Value]) -> set[Value]:
    """Return the copies that `windows` slide over, which cost little beside the work on those."""
    found = set[Value]()
    for value in reversed(values):
        if value.op == "windows" or value in found:
            found.update(arg for arg in value.args if arg.op in MOVES or arg.op == "concat")
    return found


def _recomputable(values: list[Value]) -> set[Value]:
    """Return the values that are better computed again than read from memory."""
    chosen, sources = set(), dict[Value, set[Value]]()
    images = _padded_images(values)
    for value in values:
        own = set[Value]().union(*(sources[arg] for arg in value.args))
        size = sum(source.size for source in own)
        if not value.args:
            again, own = value.op != "carry", {value} if value.batched else set()
        elif value.op in PRIMITIVES:
            cheap = PRIMITIVES[value.op].cost <= _CHEAP and size <= 1.25 * value.size
            again = cheap or _GROWTH * size <= value.size
        elif value in images:
            again = True
        elif value.op == "slice":
            again = all(source.op in ("input", "row") for source in own)
        else:
            again = value.op in MOVES
        if again:
            chosen.add(value)
        sources[value] = own if again else {value}
    return chosen


def _without_derived(taped: list[Value]) -> list[Value]:
    """Drop the values that the others give for little work, latest first."""
    kept = dict.fromkeys(taped)
    for value in reversed(ancestors(taped)):
        if value not in kept or not value.args:
            continue
        del kept[value]
        own = [v for v in ancestors([value], kept.__contains__) if v not in kept]
        simple = all(
            v.op in PRIMITIVES or v.op in MOVES or (not v.args and v.op != "carry") for v in own
        )
        if (
            not simple
            or sum(v.size * cost_of(v) for v in own if v.op in PRIMITIVES) > _MODEST * value.size
        ):
            kept[value] = None
    return [value for value in taped if value in kept]


def next_of(forward: Loop, carry: Value) -> Value:
    """Return the backward loop's carry that holds what a carry is after the step."""
    return leaf("carry_grad", 2 * len(forward.carries) + carry.attr, carry)


@verified
def with_tape(
    forward: Loop, backward: Loop, taped: list[Value], handed_back: Sequence[Value] = ()
) -> tuple[Loop, Loop]:
    """Return both loops, with the `taped` values written by one and read by the other.

    Args:
        handed_back: The carries that each backward step hands to the step before it, which so
            gets their next values without a tape. That starts from the forward pass's last ones.
    """
    leaves = {value: leaf("tape", k, value) for k, value in enumerate(taped)}
    results = forward.results | {place: value for value, place in leaves.items()}
    handed = {next_of(forward, carry): carry for carry in handed_back}
    leaves |= {forward.carries[carry]: own for own, carry in handed.items()}
    backward = backward._replace(carries=backward.carries | handed)
    return forward._replace(results=results), backward.rewritten(leaves)


def choose_tape(forward: Loop, backward: Loop) -> list[Value]:
    """Return the values to keep. They serve every backward pass that does a part of this one."""
    values = forward.values()
    candidates = (set(values) | set(forward.carries)) - _recomputable(values)
    wanted = [v for v in ancestors(backward.roots, candidates.__contains__) if v in candidates]

    def base(value: Value) -> Value:
        return value.args[0] if value.op == "slice" and value.args[0] in candidates else value

    # What is wanted in full is kept where it is made, and is not copied piece by piece.
    sizes = Counter[Value]()
    for value in wanted:
        sizes[base(value)] += value.size
    whole = dict.fromkeys(base(v) if sizes[base(v)] >= base(v).size else v for v in wanted)
    return _without_derived(list(whole))


def without_repeats(
    forward: Loop, backward: Loop, taped: list[Value]
) -> tuple[list[Value], list[Value]]:
    """Return a tape on which no carry is twice, and the carries that are handed back for that.

    The backward pass of `h = tanh(h @ w)` reads `h` both as it enters a step and as it leaves.
    """
    pairs = ((value, carry) for carry, value in forward.carries.items() if value is not carry)
    twice = {value: carry for value, carry in pairs if value in taped and carry in taped}
    once = [value for value in taped if value not in twice]
    choices = (taped, list[Value]()), (once, [*twice.values()])
    if not twice:
        return choices[0]
    # A product that reads a carry could not be taken for many steps at once.
    before, after = (len(inner_products(with_tape(forward, backward, *own)[1])) for own in choices)
    return choices[after <= before]


def only_tape(forward: Loop) -> Loop:
    """Return the forward loop with no other results than its tape."""
    return forward._replace(results={k: v for k, v in forward.results.items() if k.op == "tape"})


def is_worth_replaying(
    replay: Schedule, forward: Loop, backward: Loop, private: Set[Value]
) -> bool:
    """Whether the backward pass should make the tape again, a few steps at a time.

    A replay reads the inputs, which then may not be changed before it. Only a tape that is many
    times a frame's inputs and outputs is worth asking that of any further one.

    Args:
        private: The inputs that nothing can change. They take memory of their own, which the plain
            loop would have freed, so to spare the tape is worth more work then.
    """
    size = sum(place.size * place.dtype.itemsize for place in replay.tape)
    passed = sum(v.size for v in {*forward.values(), *forward.results} if v.op in OF_FRAMES)
    inputs, is_large = {v for v in replay.loop.values() if v.op == "input"}, size > _LARGE * passed
    work = _WORK_FOR_MEMORY if is_large or not inputs.isdisjoint(private) else _WORK_FOR_TRAFFIC
    return (
        replay.has_independent_rows
        and replay.element_work() <= work * size
        and (is_large or inputs <= {*backward.values(), *private})
    )
