"""Takes down the operations that reach PyTorch's dispatcher, and plays them again.

`make_fx` listens at the same place. But it imports torch's compiler, which takes most of the time
that a process may spend on a cached kernel, and it is too slow to check a step at every call.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from torchnerv.ops.fused.cell import subject
from torchnerv.ops.fused.operations import rewriting


def mapped(function: Callable[[Any], Any], kind: type, item: Any) -> Any:
    """`item`, with `function` applied to everything of that kind in it."""
    if isinstance(item, kind):
        return function(item)
    if isinstance(item, list | tuple):
        return [mapped(function, kind, entry) for entry in item]
    if isinstance(item, dict):
        return {key: mapped(function, kind, entry) for key, entry in item.items()}
    return item


@dataclass(eq=False, repr=False)
class Node:
    """A call of `op`, or without one a tensor from outside.

    Attributes:
        example: What it gave when it was recorded.
        origin: The part of the step and the operation that it stems from.
    """

    example: Any
    op: Any = None
    args: list[Any] = field(default_factory=list)
    kwargs: dict[str, Any] = field(default_factory=dict)
    origin: tuple[str, str] = ("the step", "an argument")

    @property
    def inputs(self) -> list["Node"]:
        found: list[Node] = []
        mapped(found.append, Node, (self.args, self.kwargs))
        return found

    def call(self, value_of: Callable[["Node"], Any], function: Any = None) -> Any:
        args, kwargs = mapped(value_of, Node, (self.args, self.kwargs))
        return (function or self.op)(*args, **kwargs)


class Recorder(TorchDispatchMode):
    """
    Attributes:
        nodes: The `sources`, and then all others in order.
    """

    def __init__(self, sources: Iterable[Tensor], rewrite: bool = False) -> None:
        super().__init__()
        self.nodes, self._rewrite = [Node(source) for source in sources], rewrite
        self._known = {id(node.example): node for node in self.nodes}
        self.origin: tuple[str, str] | None = None

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation would import the compiler, to switch it off

    def _add(self, node: Node) -> Node:
        self.nodes.append(node)
        self._known[id(node.example)] = node
        return node

    def node(self, tensor: Tensor) -> Node:
        return self._known.get(id(tensor)) or self._add(Node(tensor))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._rewrite and (function := rewriting(op)):
            with self:
                result = function(*args, **kwargs)
            if result is not NotImplemented:
                return result
        origin = self.origin or (subject(), op.overloadpacket.__name__)
        given = mapped(self.node, Tensor, args), mapped(self.node, Tensor, kwargs)
        node = self._add(Node(op(*args, **kwargs), op, *given, origin))
        for i, part in enumerate(node.example if isinstance(node.example, list | tuple) else ()):
            if part is not None:
                self._add(Node(part, operator.getitem, [node, i], {}, origin))
        return node.example


def needed(nodes: Sequence[Node], results: Any, given: Iterable[Node] = ()) -> list[Node]:
    """Those of `nodes` that the nodes among `results` are computed from, beyond the `given`."""
    live, given = set[Node](), set(given)
    mapped(live.add, Node, results)
    for node in reversed(nodes):
        if node in live and node not in given:
            live.update(node.inputs)
    return [node for node in nodes if node in live and node not in given]


def play(nodes: Iterable[Node], known: dict[Node, Any], recorder: Recorder | None = None) -> None:
    """Add each node's result to `known`. An unknown tensor from outside stands for itself."""
    for node in nodes:
        if recorder:
            recorder.origin = node.origin
        if node not in known:
            known[node] = node.call(known.__getitem__) if node.op else node.example
