"""Keeps a trial's hints for a later call, whose variables and objects may be new ones.

A *route* leads from the step's function to the holder of a place, and keeps none of them alive.
"""

from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from operator import attrgetter, itemgetter
from types import CellType, FunctionType, MethodType
from typing import Any, NamedTuple

from torchnerv.autofuse.trial.layouts import Hints, Layout, Place
from torchnerv.compiler.frontend.effects.captured_state import load
from torchnerv.compiler.frontend.effects.snapshot import ABSENT
from torchnerv.compiler.frontend.effects.watch import Watch

Route = tuple[Callable[[Any], Any], ...]

_MEMBERS: dict[type, tuple[str, ...]] = {
    FunctionType: ("__closure__", "__globals__"),
    MethodType: ("__self__", "__func__"),
    partial: ("func", "args", "keywords"),
    CellType: ("cell_contents",),
}


def _links(item: Any, known: set[int]) -> Iterator[tuple[Callable[[Any], Any], Any]]:
    """Yield the ways from an object to others, as far as the step may have taken them."""
    if isinstance(item, dict | list | tuple | deque):
        for key, value in item.items() if isinstance(item, dict) else enumerate(item):
            if type(key) in (str, int) and (id(value) in known or type(value) is CellType):
                yield itemgetter(key), value
    for name in _MEMBERS.get(type(item), ()):
        if type(item) is not CellType or load(item, 0) is not ABSENT:
            yield attrgetter(name), getattr(item, name)
    if type(item).__dictoffset__ and not isinstance(item, type):
        yield vars, vars(item)


def _routes(step: FunctionType, holders: set[int], watch: Watch) -> dict[int, Route]:
    known = {*watch.seen, *(id(holder) for holder, *_ in watch.places()), *holders}
    routes: dict[int, Route] = {id(step): ()}
    pending = deque[Any]([step])
    while pending and not holders <= routes.keys():
        for link, item in _links(parent := pending.popleft(), known):
            if id(item) not in routes:
                routes[id(item)] = *routes[id(parent)], link
                pending.append(item)
    return routes


class KeptHints(NamedTuple):
    """Hints with a route in the place of each holder.

    Attributes:
        needs_paces: Whether `Hints.unpace_attributes` has been tried in vain.
    """

    places: list[tuple[Route, Any, Layout]]
    others: Hints
    needs_paces: bool = False

    @classmethod
    def of(cls, hints: Hints, step: FunctionType, watch: Watch) -> "KeptHints":
        """Keep those of a trial that has been undone. A place that has no route is left out."""
        routes = _routes(step, {holder for holder, _ in hints.places}, watch)
        places = [
            (routes[id(holder)], key, layout)
            for holder, key, layout in hints.places.values()
            if id(holder) in routes
        ]
        return cls(places, Hints({}, hints.written, hints.stacked, hints.guarded))

    def followed(self, step: FunctionType) -> Hints:
        """Return the hints for another call's step, without the places that it lacks."""
        others = self.others
        hints = Hints({}, {*others.written}, {*others.stacked}, {*others.guarded})
        for route, key, layout in self.places:
            holder: Any = step
            try:
                for link in route:
                    holder = link(holder)
            except (LookupError, AttributeError, TypeError, ValueError):
                continue
            if isinstance(holder, dict | list | deque | CellType):
                hints.places[id(holder), key] = Place(holder, key, layout)
        return hints
