"""Finds the loops whose features can be shared out among workers, as those of a gated cell can.

Each row of memory is cut into blocks of one width, and a worker owns the same columns of every
block. It does the element-wise work of those, their sums down a batch that is one row, and the
columns of each product that feed them. In a gated cell it waits for the others only before a
product. A large step may also have nests that read the features of others, and it waits there too.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from torchnerv.compiler.ir.schedule import Access, Nest, Phase, Schedule
from torchnerv.compiler.ir.values import Value
from torchnerv.compiler.passes.contractions import divided
from torchnerv.compiler.passes.narrow import nest_cost
from torchnerv.compiler.passes.nests import vector_axis

_WAIT = 2_000  # the cost of a barrier and of the cache lines that then move, counted in additions
_MOST_BLOCKS = 8  # in a product's result. Narrower ones would not serve many workers.

_OWNER, _FIRST, _ANY = "its owner", "the first worker", "any worker"
_ALONE = {_OWNER}, {_FIRST}
"""Who may use an array without waiting for anyone."""


class Sharing(NamedTuple):
    """How the workers of a team share each frame of a loop. They also share out contractions.

    Attributes:
        width: Of the blocks, or 0 if each worker takes whole frames.
        by_features: The ids of the nests whose vector loop is shared out. The first worker runs
            the others.
        crosses: Whether a nest reads or writes what another worker does.
        waits: The ids of the nests before which the workers must then meet.
    """

    width: int = 0
    by_features: frozenset[int] = frozenset()
    crosses: bool = False
    waits: frozenset[int] = frozenset()


class _Use(NamedTuple):
    array: Value
    writes: bool
    worker: str


def _is_owned(access: Access, axis: int, width: int) -> bool:
    others = (stride for k, stride in enumerate(access.strides) if k != axis)
    return access.strides[axis] == 1 and all(n % width == 0 for n in (access.offset, *others))


def _feature_axis(nest: Nest, width: int, vector_bytes: int) -> int | None:
    """Return the loop of a nest along which each worker can write its own features alone."""
    axis = vector_axis(nest, vector_bytes).axis
    if not 0 <= axis < len(nest.sizes) - nest.reduced or nest.sizes[axis] % width:
        return None
    fit = (
        store.how != "argsort" and store.element.op != "at" and _is_owned(store.target, axis, width)
        for store in nest.stores
    )
    return axis if all(fit) else None


def _uses(nest: Nest, axis: int | None, width: int) -> Iterator[_Use]:
    contractions, rest = divided(nest)
    for work in contractions:
        yield from (_Use(x.array, x is work.target, _ANY) for x in (work.target, *work.factors))
    for load in (value for value in rest.values() if value.op == "load"):
        is_owned = axis is not None and not load.args and _is_owned(load.attr, axis, width)
        yield _Use(load.attr.array, False, _FIRST if axis is None else _OWNER if is_owned else _ANY)
    for store in rest.stores:
        if store.target.array.op != "weight_grad":  # each worker has sums of its own
            yield _Use(store.target.array, True, _FIRST if axis is None else _OWNER)


def _clash(a: _Use, b: _Use) -> bool:
    return a.array is b.array and (a.writes or b.writes) and {a.worker, b.worker} not in _ALONE


def _sharing(schedule: Schedule, width: int, vector_bytes: int) -> tuple[Sharing, float]:
    """Return the sharing with blocks of that width, and the time that two workers gain by it."""
    workers, by_features, waits = defaultdict[object, set[str]](set), set[int](), set[int]()
    changing, gain = set[object](), 0.0

    def note(use: _Use) -> None:
        is_carry = use.array in schedule.carries or use.array.op == "next"
        workers[key := use.array.attr if is_carry else use.array].add(use.worker)
        if use.writes:
            changing.add(key)

    for nests, products in (segments := schedule.phases[Phase.LOOP]):
        since_waiting: list[_Use] = []
        for nest in (nest for nest in nests if nest.stores):
            rest = divided(nest)[1]
            axis = _feature_axis(rest, width, vector_bytes) if rest.stores else None
            if axis is not None:
                by_features.add(id(nest))
            gain += (nest_cost(nest) - (nest_cost(rest) if rest.stores and axis is None else 0)) / 2
            uses = [*dict.fromkeys(_uses(nest, axis, width))]
            if any(_clash(use, earlier) for use in uses for earlier in since_waiting):
                waits.add(id(nest))
                since_waiting.clear()
            since_waiting += uses
            for use in uses:
                note(use)
        for product in products:
            note(
                _Use(
                    product.result.array, True, _ANY if len(product.block.width) % width else _OWNER
                )
            )
    crosses = any(workers[key] not in _ALONE for key in changing)
    gain -= _WAIT * (len(waits) + len(segments)) * crosses
    return Sharing(width, frozenset(by_features), crosses, frozenset(waits)), gain


def share_features(schedule: Schedule, unit: int, vector_bytes: int) -> Sharing:
    """Return the best way for a team to share each frame of a loop with products, if one pays.

    Args:
        unit: A worker's features must be a multiple of this many.
    """
    nests = [nest for nest in schedule.nests(Phase.LOOP) if nest.stores and nest.sizes]
    if not (nests and schedule.products()):
        return Sharing()
    results = [len(product.block.width) for product in schedule.products(Phase.LOOP)]
    sizes = {*results, *(nest.sizes[vector_axis(nest, vector_bytes).axis] for nest in nests)}
    widths = [n for n in sizes if n % unit == 0 and n * _MOST_BLOCKS >= max(results, default=0)]
    widths = sorted([n for n in widths if n > unit] or widths, reverse=True)
    found = (_sharing(schedule, width, vector_bytes) for width in widths)
    best, gain = max(found, key=lambda pair: pair[1], default=(Sharing(), 0))
    whole = sum(map(nest_cost, nests))
    # With several rows, whole frames for each worker would have gained half of all.
    return best if gain > whole / 4 and (results or best.crosses) else Sharing()
