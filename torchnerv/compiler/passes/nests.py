"""Fuses stores into loop nests, within which values stay in registers."""

import math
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


def fuse(stores: Sequence[Store]) -> list[Nest]:
    """Put each store into the first nest that has its loops and does not precede what it reads."""
    nests: list[list[Store]] = []
    writers: dict[Value, list[tuple[int, Store]]] = {}
    for store in stores:
        loads = [value for value in ancestors([store.element]) if value.op == "load"]
        earlier = writers.get(store.target.array, []) if store.how == "add" else []
        earliest = max((number + 1 for number, _ in earlier), default=0)
        in_registers = dict[Value, tuple[int, Value]]()
        for load in loads:
            for number, writer in (own := writers.get(load.attr.array, [])):
                same = (writer.how, writer.sizes, writer.target) == ("set", store.sizes, load.attr)
                if same and len(own) == 1 and not load.args:
                    in_registers[load] = number, writer.element
                earliest = max(earliest, number if load in in_registers else number + 1)

        def fits(nest: list[Store], store: Store = store) -> bool:
            reductions = {other.reduced for other in (*nest, store)} - {()}
            sorts = "argsort" in (nest[0].how, store.how)
            return nest[0].sizes == store.sizes and len(reductions) <= 1 and not sorts

        number = next((k for k in range(earliest, len(nests)) if fits(nests[k])), len(nests))
        known = {load: element for load, (k, element) in in_registers.items() if k == number}
        fused = store._replace(element=rewrite([store.element], known)[store.element])
        nests += [[] for _ in range(number + 1 - len(nests))]
        nests[number].append(fused)
        writers.setdefault(store.target.array, []).append((number, fused))
    return [_finished(nest) for nest in nests]
