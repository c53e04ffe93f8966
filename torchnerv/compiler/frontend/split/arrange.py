"""Finds a step's cycles, and puts them and the work between them into a row of parts."""

from dataclasses import dataclass, field
from enum import Enum

from torchnerv.compiler.frontend.split.dataflow import Dataflow, Node
from torchnerv.compiler.unsupported import Unsupported
from torchnerv.utils.graphs import components


class Way(Enum):
    """How a part runs.

    Attributes:
        TORCH: In torch's operations, for many steps at once. It has no cycle.
        KERNEL: As a kernel that keeps the rows apart.
        WHOLE_BATCH: As a kernel that takes the whole batch for one row.
        STEPPED: In torch's operations, a step at a time.
    """

    TORCH, KERNEL, WHOLE_BATCH, STEPPED = range(4)

    @property
    def is_kernel(self) -> bool:
        return self in (Way.KERNEL, Way.WHOLE_BATCH)


@dataclass(eq=False)
class Group:
    """The nodes of a cycle, or a single node that lies on none.

    Attributes:
        way: None if it may run in torch or in a kernel beside it.
        follows_readers: Whether such a group had better be in the kernel that reads it.
        is_apart: Whether it shares no kernel: a cycle with no other cycle, a node with nothing.
        refusal: Why a cycle is stepped.
    """

    nodes: list[Node]
    is_cycle: bool
    sources: set["Group"] = field(default_factory=set)
    readers: set["Group"] = field(default_factory=set)
    way: Way | None = None
    follows_readers: bool = True
    is_apart: bool = False
    refusal: Unsupported | None = None


def groups_of(flow: Dataflow) -> list[Group]:
    """Return the groups of a step, each after those that it reads."""
    makers = {slot: node for node in flow.nodes for slot in node.makes}
    sources = {
        node: [makers[base] for base in map(flow.base, node.reads) if base in makers]
        for node in flow.nodes
    }
    groups = []
    for nodes in components(sources):
        first = nodes[0]  # a carry that is handed on as it is forms no cycle
        groups.append(
            Group(nodes, len(nodes) > 1 or (first in sources[first] and first.reads != first.makes))
        )
    group_of = {node: group for group in groups for node in group.nodes}
    for node, group in group_of.items():
        for source in {group_of[own] for own in sources[node]} - {group}:
            group.sources.add(source)
            source.readers.add(group)
    return groups


def _takes_guests(way: Way, owner: Group | None) -> bool:
    """Whether work that may run anywhere can join a part, which may be that of one group."""
    return way is not Way.STEPPED and (owner is None or owner.is_cycle)


def arranged(groups: list[Group]) -> list[tuple[Way, list[Group]]]:
    """Return the parts, in the order in which they run."""
    kinds: list[tuple[Way, Group | None]] = [(Way.TORCH, None)]
    places: dict[Group, int] = {}
    for group in groups:  # each as early as it can run
        first = max((places[source] for source in group.sources), default=0)
        if group.way is None and _takes_guests(*kinds[first]):
            places[group] = first
            continue
        kind = group.way or Way.TORCH, group if group.is_apart else None
        if kind not in kinds[first:]:
            kinds.append(kind)
        places[group] = kinds.index(kind, first)

    for place, same in enumerate(kinds):  # a part that nothing waits for joins the next of its kind
        if same in kinds[place + 1 :]:
            own, later = [x for x in groups if places[x] == place], kinds.index(same, place + 1)
            if not any(place < places[reader] < later for x in own for reader in x.readers):
                places |= dict.fromkeys(own, later)

    for group in reversed(groups):
        if group.way is None and group.follows_readers and not kinds[places[group]][0].is_kernel:
            needed = min((places[reader] for reader in group.readers), default=places[group])
            if kinds[needed][0].is_kernel and _takes_guests(*kinds[needed]):
                places[group] = needed

    parts = [(way, [x for x in groups if places[x] == k]) for k, (way, _) in enumerate(kinds)]
    return [part for part in parts if part[1]]
