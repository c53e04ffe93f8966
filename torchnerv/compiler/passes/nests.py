"""Fuses stores into loop nests, within which values stay in registers."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torchnerv.compiler.ir.primitives import cost_of
from torchnerv.compiler.ir.schedule import Access, Nest, Store, accesses
from torchnerv.compiler.ir.values import Shape, Value, ancestors, make, rewrite


class VectorAxis(NamedTuple):
    """A loop of a nest that runs on vectors, or -1, with the `cost` of one element in additions."""

    axis: int
    lanes: int
    cost: float


def is_uniform(offset: Value, axis: int) -> bool:
    """Whether the offset of an indirect access is the same all along a loop."""
    read = (value.attr for value in ancestors([offset]) if value.op in ("load", "position"))
    return axis < 0 or not any(access.strides[axis] for access in read)


def vector_axis(nest: Nest, vector_bytes: int) -> VectorAxis:
    """Return the loop that is best run on vectors."""
    values = nest.values()
    typed = [*values, *(store.target.array for store in nest.stores)]
    sizes = (value.dtype.itemsize for value in typed if value.dtype.is_floating_point)
    most, work = vector_bytes // max(sizes, default=4), sum(map(cost_of, values))
    used = [*accesses(nest.stores), *(store.target for store in nest.stores)]
    offsets = [value.args[-1] for value in values if value.op in ("load", "at") and value.args]
    kept, choices = len(nest.sizes) - nest.reduced, []
    for axis, size in enumerate(nest.sizes):
        lanes = min(most, 1 << (size - 1).bit_length())
        scattered = sum(access.strides[axis] not in (0, 1) for access in used)
        scattered += sum(not is_uniform(offset, axis) for offset in offsets)
        cost = -(-size // lanes) * (work + 2 * lanes * scattered) / size
        if axis >= kept:  # the lanes of each result must be folded
            cost += 3 * math.log2(lanes) / math.prod(nest.sizes[kept:])
        choices.append(VectorAxis(axis, lanes, cost))
    if nest.stores and nest.stores[0].how == "argsort":  # which takes one stretch at a time
        return choices[-1]
    return min(reversed(choices), key=lambda own: own.cost, default=VectorAxis(-1, 1, work))


def _restrided(stores: Sequence[Store], change: Callable[[Shape], Shape]) -> list[Store]:
    def moved(access: Access) -> Access:
        return access._replace(strides=change(access.strides))

    def rule(value: Value, args: tuple[Value, ...]) -> Value | None:
        addressed = value.op in ("load", "position")
        return make(value.op, args, (), value.dtype, moved(value.attr)) if addressed else None

    new = rewrite((store.element for store in stores), {}, rule)
    return [s._replace(target=moved(s.target), element=new[s.element]) for s in stores]


def _finished(stores: list[Store]) -> Nest:
    """Put the reducing loops innermost, and merge loops that every access crosses in one sweep."""
    sizes, reduced = stores[0].sizes, max(store.reduced for store in stores)
    used = [*accesses(stores, ("load", "position")), *(store.target for store in stores)]
    loops: list[tuple[int, int]] = []  # the size of each, and the last axis that it covers
    for axis in sorted(range(len(sizes)), key=reduced.__contains__):
        size, last = loops[-1] if loops else (1, axis)
        alike = bool(loops) and (last in reduced) == (axis in reduced)
        if alike and all(a.strides[last] == a.strides[axis] * sizes[axis] for a in used):
            loops[-1] = size * sizes[axis], axis
        else:
            loops.append((sizes[axis], axis))
    return Nest(
        tuple(size for size, _ in loops),
        sum(axis in reduced for _, axis in loops),
        _restrided(stores, lambda strides: tuple(strides[axis] for _, axis in loops)),
    )


def _loads(store: Store) -> list[Value]:
    return [value for value in ancestors([store.element]) if value.op == "load"]


def _fits(store: Store, nest: Sequence[Store]) -> bool:
    reductions = {other.reduced for other in (*nest, store)} - {()}
    sorts = "argsort" in (nest[0].how, store.how)
    return nest[0].sizes == store.sizes and len(reductions) <= 1 and not sorts


def _dependencies(stores: Sequence[Store]) -> list[dict[int, bool]]:
    """Return for each store those that it waits for, and whether each may share its nest.

    That is so if the store reads just the element that the other has written.
    """
    writers, found = defaultdict[Value, list[int]](list), []
    for k, store in enumerate(stores):
        own = dict.fromkeys(writers[store.target.array] if store.how == "add" else (), False)
        for load in _loads(store):
            for j in (written := writers[load.attr.array]):
                how, sizes, target = stores[j].how, stores[j].sizes, stores[j].target
                is_same = (how, sizes, target) == ("set", store.sizes, load.attr) and not load.args
                shares = is_same and len(written) == 1 and store.how != "argsort"
                own[j] = own.get(j, True) and shares
        found.append(own)
        writers[store.target.array].append(k)
    return found


def _earliest_nests(stores: Sequence[Store], waits: list[dict[int, bool]]) -> list[int]:
    """Return each store's first nest that has its loops and does not precede what it reads."""
    nests, numbers = list[list[Store]](), list[int]()
    for store, own in zip(stores, waits, strict=True):
        first = max((numbers[j] + (not shares) for j, shares in own.items()), default=0)
        fitting = (k for k in range(first, len(nests)) if _fits(store, nests[k]))
        numbers.append(next(fitting, len(nests)))
        if numbers[-1] == len(nests):
            nests.append([])
        nests[numbers[-1]].append(store)
    return numbers


def _delay(waits: list[dict[int, bool]], numbers: list[int]) -> None:
    """Move each store on to the nest of its first reader, unless that puts more into memory."""
    readers = defaultdict[int, list[int]](list)
    for k in reversed(range(len(numbers))):
        first = min((numbers[j] for j in readers[k]), default=numbers[k])
        is_shared = all(waits[j][k] for j in readers[k] if numbers[j] == first)
        if is_shared and sum(numbers[j] == numbers[k] for j in waits[k]) <= 1:
            numbers[k] = first
        for j in waits[k]:
            readers[j].append(k)


def fuse(stores: Sequence[Store]) -> list[Nest]:
    """Return nests of the stores, in which each takes from registers what its own nest writes."""
    waits = _dependencies(stores)
    _delay(waits, numbers := _earliest_nests(stores, waits))
    nests = defaultdict[int, list[Store]](list)
    for store, number in zip(stores, numbers, strict=True):
        written = {other.target: other.element for other in nests[number] if other.how == "set"}
        known = {load: written[load.attr] for load in _loads(store) if load.attr in written}
        nests[number].append(store._replace(element=rewrite([store.element], known)[store.element]))
    return [_finished(nests[number]) for number in sorted(nests)]
