"""Finds the cycles of a directed graph."""

from collections.abc import Collection, Hashable, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import TypeVar

Vertex = TypeVar("Vertex", bound=Hashable)


def components(sources: Mapping[Vertex, Collection[Vertex]]) -> list[list[Vertex]]:
    """Return the strongly connected components, each after all that it reads.

    Args:
        sources: What each vertex reads. A source that is no key is passed over.
    """
    members = {vertex: [vertex] for vertex in sources}
    leader = {vertex: vertex for vertex in sources}
    position = {vertex: k for k, vertex in enumerate(sources)}
    while True:  # cycles are merged until none is left
        sorter = TopologicalSorter[Vertex]()
        for first, own in members.items():
            read = (leader[x] for vertex in own for x in sources[vertex] if x in leader)
            sorter.add(first, *(other for other in read if other != first))
        try:
            return [sorted(members[x], key=position.__getitem__) for x in sorter.static_order()]
        except CycleError as error:
            first, *others, _ = error.args[1]
            members[first] += (vertex for other in others for vertex in members.pop(other))
            leader |= dict.fromkeys(members[first], first)
