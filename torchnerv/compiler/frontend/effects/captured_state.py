"""The tensors that a step keeps in attributes, buffers or containers, which a kernel carries."""

import gc
from collections import deque
from collections.abc import Container, Iterator, Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from torchnerv._compat.tensors import pytree
from torchnerv.compiler.frontend.effects.snapshot import ABSENT, CACHED_FUNCTION, Change
from torchnerv.compiler.frontend.effects.watch import Watch


class CapturedState(NamedTuple):
    """State that a step has replaced.

    Attributes:
        changes: Each has a tensor or a tree of them, before and after.
        before, after: The distinct tensors.
        in_place: The last of those, which it has written to instead.
        written: All of `before` that it has written to.
        running_statistics: The ids of those among them that a batch norm updates. Its backward
            pass has saved them, and would raise if autograd learnt of a write.
    """

    changes: Sequence[Change] = ()
    before: Sequence[Tensor] = ()
    after: Sequence[Tensor] = ()
    in_place: Sequence[Tensor] = ()
    written: Sequence[Tensor] = ()
    running_statistics: Container[int] = ()

    def with_written(self, tensors: Mapping[Tensor, bool]) -> "CapturedState":
        """Add the tensors that the step has written to, unless it has replaced them too.

        Args:
            tensors: With each is whether it is a running statistic.
        """
        own = [x for x in tensors if id(x) not in map(id, self.before)]
        running = {id(x) for x, is_running in tensors.items() if is_running}
        before, after = [*self.before, *own], [*self.after, *own]
        return CapturedState(self.changes, before, after, own, [*tensors], running)

    def now(self) -> list[Tensor]:
        """Return the state after the step, in tensors that `put` will leave as they are."""
        kept = len(self.after) - len(self.in_place)
        return [*self.after[:kept], *map(Tensor.clone, self.in_place)]

    @property
    def places(self) -> list[tuple[int, Any]]:
        return [(id(change.holder), change.key) for change in self.changes]

    def put(self, tensors: Sequence[Tensor]) -> None:
        """Leave the state as a step would that has made these tensors."""
        new = dict(zip(map(id, self.before), tensors, strict=True))
        for tensor in self.in_place:
            target = tensor.data if id(tensor) in self.running_statistics else tensor
            target.copy_(new[id(tensor)])
        for holder, key, before, _ in self.changes:
            store(holder, key, pytree.tree_map(lambda leaf: new.get(id(leaf), leaf), before))


def load(holder: Any, key: Any) -> Any:
    """Return an entry of a dict, a sequence or a closure cell, or `ABSENT`."""
    try:
        return holder.cell_contents if isinstance(holder, CellType) else holder[key]
    except (LookupError, ValueError):
        return ABSENT


def store(holder: Any, key: Any, value: Any) -> None:
    """Set such an entry."""
    if isinstance(holder, CellType):
        holder.cell_contents = value
    elif value is ABSENT:
        holder.pop(key, None)
    else:
        holder[key] = value


def arrays_in(value: Any, old: dict[int, Any]) -> Iterator[Tensor | np.ndarray]:
    """Yield the tensors and arrays in a value, and in the new objects inside it."""
    pending, done = [value], set[int]()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor | np.ndarray):
            yield item
        elif id(item) not in done and not isinstance(item, type | ModuleType | FunctionType):
            done.add(id(item))
            if item is value or id(item) not in old:
                pending += gc.get_referents(item)


def has_arrays(value: Any, old: dict[int, Any]) -> bool:
    """Whether one of those has an axis."""
    return any(item.ndim for item in arrays_in(value, old))


def fills_cache(change: Change, old: dict[int, Any]) -> bool:
    """Whether a change only remembers something new that is no tensor, as a first call may."""
    is_new = change.before is ABSENT or isinstance(change.holder, CACHED_FUNCTION)
    return is_new and not has_arrays(change.after, old)


def _flattened(tree: Any) -> tuple[list[Any], Any]:
    return ([tree], None) if isinstance(tree, Tensor) else pytree.tree_flatten(tree)


def _containers(tree: Any) -> list[Any]:
    if not isinstance(tree, dict | list | tuple | deque):
        return []
    parts = tree.values() if isinstance(tree, dict) else tree
    return [tree, *(inner for part in parts for inner in _containers(part))]


def _held_elsewhere(changes: Sequence[Change], watch: Watch) -> set[int]:
    """Return the ids of all that the step may have found in another place than those it changed."""
    replaced = {id(own) for change in changes for own in _containers(change.before)}
    changed = {(id(change.holder), change.key) for change in changes}
    places = (place for place in watch.places() if id(place[0]) not in replaced)
    found = {id(x) for holder, key, x in places if (id(holder), key) not in changed}
    tuples = (x for x in watch.seen.values() if isinstance(x, tuple) and id(x) not in replaced)
    return found | {id(x) for own in tuples for x in own}


def captured_state(
    changes: Sequence[Change], watch: Watch, old: Container[int]
) -> CapturedState | None:
    """Return the state that a step's changes amount to, or None if they are more than that.

    A tensor counts only if the step can have found it in no other place.

    Args:
        watch: Of that step.
        old: The ids of all that the first step has seen.
    """
    elsewhere = _held_elsewhere(changes, watch)
    pairs: dict[int, tuple[Tensor, Tensor]] = {}
    for holder, key, before, after in changes:
        (befores, structure), (afters, other) = _flattened(before), _flattened(after)
        is_class = isinstance(holder, dict) and "__module__" in holder and "__doc__" in holder
        if key is None or isinstance(holder, set) or is_class or structure != other:
            return None
        for a, b in zip(befores, afters, strict=True):
            if a is b and not (isinstance(a, Tensor) and id(a) not in old):
                continue
            if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
                return None
            alike = a.shape == b.shape and a.dtype == b.dtype
            if (
                not alike
                or id(a) in old
                or id(a) in elsewhere
                or pairs.setdefault(id(a), (a, b))[1] is not b
            ):
                return None
    return CapturedState(changes, [a for a, _ in pairs.values()], [b for _, b in pairs.values()])
